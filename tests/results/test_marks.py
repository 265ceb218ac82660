"""What a table must say about its numbers, and which of them it may not give."""

import json
import re
from itertools import product
from pathlib import Path

import pytest

import domainbed_drm as dg
from domainbed_drm.results.figures import draw_figures
from domainbed_drm.results.reading.loading import load_runs
from domainbed_drm.results.report.findings import findings_on
from domainbed_drm.results.selection.cells import signed
from domainbed_drm.results.selection.grouping import group_runs
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import rename
from domainbed_drm.results.tables import TABLES
from made_up_runs import write_run

COLLECT = ["collect_results", "--input_dir", "sweep"]
USUAL = [*COLLECT, "--selection", "training_domain"]
OURS = {"format_version": 3, "hparams": {}}
SMA = OURS | {"variant_info": [{"name": "sma", "family": "hook", "shown": True}]}
SPLITS = [f"env{domain}_{part}" for domain in range(3) for part in ("in", "out")]
MIX = OURS | {
    "variant_info": [{"name": "mix", "family": "mixture", "transductive": True, "shown": True, "recommended": True}],
    "diagnostics": {f"mix_{name}": dict.fromkeys(SPLITS, 0.5) for name in ("weight0", "weight1", "r2")},
}
OF_RUNS = [name for name in TABLES if name != "single_source"]


def write_both(erm=0.5, drm=0.5, targets=range(3), extra=None, **args):
    for target in targets:
        write_run([target], [(0.8, erm)], extra=OURS | (extra or {}), **args)
        write_run(
            [target], [dict.fromkeys(["", "mix"], (0.8, drm))], algorithm="DRM", extra=MIX | (extra or {}), **args
        )


def line_of(text, name):
    return re.search(rf"^{re.escape(name)}  +(.*)", text, re.M)[1].split()


def experiments():
    return group_runs(*load_runs(["sweep"], details=True), include_incomplete=False)


def findings():
    return findings_on(experiments(), "training_domain", Request())


def test_a_halved_hook_beside_a_whole_search_has_only_the_rule_that_halving_serves(cli):
    for target, draw in product(range(3), range(4)):
        own = (0.9 - draw / 10, draw / 10, draw / 10)
        write_run([target], [own], hparams_seed=draw, extra=OURS)
        scores = {"": own} | ({"sma": own} if draw < 2 else {})  # its model may come after the verdict
        folder = write_run(
            [target], [scores], hparams_seed=draw, hooks=["sma"], done=not draw, extra=SMA if draw < 2 else OURS
        )
        if draw:
            (folder / "stopped").touch()
    oracle = cli(*COLLECT, "--selection", "oracle", "--pack", "all.pack").out
    assert line_of(oracle, "ERM") == ["30.0"] * 4 and line_of(oracle, "ERM+sma") == ["X"] * 4
    assert "X on Toy for ERM+sma: halving stopped" in oracle
    assert cli("collect_results", "--input_dir", "all.pack", "--selection", "oracle").out == oracle
    usual = cli(*USUAL).out
    assert line_of(usual, "ERM+sma") == ["0.0"] * 4 and "(ERM+sma: 9 of 12)" in usual and "unequal" not in usual
    assert "before they had a score for ERM+sma" in usual
    assert "X on Toy for ERM+sma" in cli(*USUAL, "--select_by", "worst_class").out
    assert set(dg.load_results("sweep").table(selection="oracle").variant) == {""}


def test_only_finished_draws_and_trials_count(cli):
    write_both()
    write_run([0], [(0.9, 0.9)], hparams_seed=1, done=False)
    write_run([0], [(0.9, 0.9)], trial_seed=1, done=False)
    text = cli(*USUAL).out
    assert "Setting: 1 draw, 1 trial," in text and "unequal" not in text and "a (trial 0, draw 1)" in text


def test_a_hook_from_a_smaller_launch_is_an_unequal_search(cli):
    for draw in range(3):
        write_run([0], [(0.5, 0.5)], hparams_seed=draw, extra=OURS)
    write_run([0], [dict.fromkeys(["", "sma"], (0.5, 0.5))], hooks=["sma"], extra=SMA)
    assert "(ERM: 3 draws; ERM+sma: 1 draw)" in cli(*USUAL).out


def write_plan(name, targets, dataset="Toy"):
    Path("sweep/.sweep").mkdir(exist_ok=True)
    jobs = [["id", dataset, "ERM", [target], 0, 0, 10] for target in targets]
    Path(f"sweep/.sweep/plan.{name}.json").write_text(json.dumps({"jobs": jobs}))


def test_a_sweep_of_some_domains_has_their_columns_and_their_average(cli):
    write_both(0.2, 0.3, [1])
    write_both(0.4, 0.7, [2])
    write_plan("some", [1, 2])
    text = cli(*USUAL, "--pack", "some.pack").out
    assert re.search(r"Algorithm +b +c +Avg \(2 of 3\)\n", text) and line_of(text, "ERM") == ["20.0", "40.0", "30.0"]
    assert "Missing" not in text and cli("collect_results", "--input_dir", "some.pack", *USUAL[3:]).out == text
    for table in OF_RUNS:
        assert not re.search(r"\d +X|Missing", cli(*USUAL, "--table", table).out.partition("× ERM")[0])
    gains = dg.load_results("some.pack").table("compare", "training_domain").query("variant == ''")
    assert dict(zip(gains.test_env, gains["mean"].round(), strict=True)) == {"b": 10, "c": 30, "Avg (2 of 3)": 20}
    assert {row["test_env"]: row["test"] for row in cli(*USUAL, "--table", "mixture", "--format", "csv").rows} == {
        "b": "30.0",
        "c": "70.0",
    }
    assert "DRM does best, with an average accuracy of 50.0 on b, c." in findings().sentences[0]
    curves, *_, draws = draw_figures(experiments(), ["training_domain"])
    assert [panel.get_title() for panel in curves.figure.axes[:2]] == ["b held out", "c held out"]
    assert "only b, c held out" in draws.caption and draws.figure.axes[0].lines[0].get_ydata() == pytest.approx([30])

    write_plan("all", range(3))  # a domain that was asked for is missed
    assert line_of(cli(*USUAL).out, "ERM") == ["X", "20.0", "40.0", "X"]


def test_quoted_rows_are_averaged_over_the_same_domains(cli):
    write_run([3], [(0.5, 0.5)], dataset="PACS", domains=list("ACPS"))
    write_plan("sketch", [3], "PACS")
    text = cli(*USUAL, "--quoted").out
    assert line_of(text, "ERM (quoted)") == ["79.3", "+/-", "1.0", "79.3"] and "SWAD" not in text


def test_no_variant_is_recommended(cli):
    write_both(0.6, 0.5)
    assert not any("recommend" in cli(*USUAL, "--table", table).out for table in OF_RUNS)


def test_a_row_is_renamed_everywhere(cli, refused):
    write_both()
    write_run([0], [(0.1, 0.1)], hparams_seed=1, extra=OURS)  # so that notes name the rows
    names = {"ERM": "Plain", "DRM": "Heads", "DRM (mix)": "Ours"}
    flags = [word for pair in names.items() for word in ("--rename", *pair)]
    for table in OF_RUNS:
        text = cli(*USUAL, *flags, "--table", table).out
        assert not re.search("ERM|DRM", re.sub("python -m.*", "", text)), table
    rename(renamed := experiments(), names)
    for drawing in draw_figures(renamed, ["training_domain"]):
        texts = " ".join(text.get_text() for text in drawing.figure.findobj(lambda part: hasattr(part, "get_text")))
        assert "Ours" in texts and not re.search("ERM|DRM", texts)
    assert "of its own" in refused(*USUAL, "--rename", "DRM", "ERM")


def test_a_name_may_be_latex_on_request(cli, refused):
    write_both()
    for format in ("--fragment", "--latex"):
        text = cli(*USUAL, format, "--rename_latex", "DRM (mix)", r"\emph{λ}, $p=1$", "--rename", "ERM", "$5").out
        assert "\n\\emph{λ}, $p=1$ {*} &" in text and "\n\\$5 &" in text
    assert "needs --latex" in refused(*USUAL, "--rename_latex", "ERM", "$p$")


def test_a_difference_that_rounds_to_zero_keeps_its_sign(cli):
    assert [signed(value, 1) for value in (-0.04, 0.04, -0.0, -1e-14, -0.06)] == [
        "-0.0",
        "+0.0",
        "+0.0",
        "+0.0",
        "-0.1",
    ]
    for trial in range(3):
        write_both(0.5, 0.4996, trial_seed=trial)
    compared = [*USUAL, "--table", "compare"]
    assert "-0.0 [-0.0, -0.0]" in cli(*compared).out and "& $-$0.0 [$-$0.0, $-$0.0]" in cli(*compared, "--latex").out
    assert {bar.text for bar in findings().bars} == {"-0.0"} and "is -0.0 to -0.0" in findings().sentences[1]


def test_the_mixtures_table_has_the_usual_accuracy_and_no_empty_section(cli):
    write_both(drm=0.6789)
    result = cli(*COLLECT, "--table", "mixture")
    assert line_of(result.out, "DRM (mix) *") == ["a", "-", "0.50", "0.50", "0.50", "67.9"]
    assert "leave-one" not in result.out.lower() and "hold out pairs" in result.err


def constant(**scores):
    return {"constant": dict.fromkeys(SPLITS, scores)}


@pytest.mark.parametrize(
    ("majority", "by_trial", "is_noted"),
    [
        (0.96, [0.96], True),
        (0.96, [0.962], True),
        (0.96, [0.97], False),
        (0.995, [0.999], False),
        (0.01, [0.05], False),
        (0.5, [0.45, 0.6], True),
        (0.5, [0.55, 0.6], False),
    ],
)
def test_a_table_says_when_no_row_beats_a_constant(cli, majority, by_trial, is_noted):
    for trial, best in enumerate(by_trial):
        write_both(0.0, best, extra=constant(accuracy=majority), trial_seed=trial)
    assert ("beats a constant" in cli(*USUAL).out) == is_noted


def test_every_table_names_the_constants_score_and_a_better_metric(cli):
    write_both(0.96, 0.96, extra=constant(accuracy=0.96))
    for table in set(OF_RUNS) - {"complexity"}:
        for text in (cli(*USUAL, "--table", table).out, cli(*USUAL, "--table", table, "--format", "csv").err):
            assert "accuracy of 96.0. Where a class is rare, --metric auroc --select_by auroc" in text, table
    assert "beats a constant" in findings().caveats[0]
    assert any("beats a constant" in note for note in dg.load_results("sweep").table().attrs["notes"])
    for target in range(3):
        write_run([target], [(0.8, 0.99)], algorithm="Old")
    assert "constant" not in cli(*USUAL).out


def test_kept_copies_mark_every_table_in_every_format(cli, capfd):
    write_both(extra={"data": {"digest": "a" * 32, "differences": [], "copies": 303}})
    cli(*USUAL, "--pack", "kept.pack")
    for table, format in product(OF_RUNS, ("text", "markdown", "latex", "csv", "json")):
        result = cli("collect_results", "--input_dir", "kept.pack", "--table", table, "--format", format)
        assert "copies kept" in result.out and "303 samples" in result.out + result.err, (table, format)
    assert "copies kept" in re.sub("%.*", "", cli(*USUAL, "--fragment").out)
    assert "303 samples" in findings().caveats[0]
    assert all("copies kept" in drawing.caption for drawing in draw_figures(experiments(), ["oracle"]))
    assert set(dg.load_results("kept.pack").table().setting) == {"copies kept"}
    assert "303 samples" in capfd.readouterr().err


def test_a_hooks_caveat_is_given_for_the_records_that_are_selected(cli):
    for draw, extra in enumerate([{"caveats": {"sma": "found no valley"}}, {}]):
        scores = dict.fromkeys(["", "sma"], (0.9 - draw / 10, 0.5, 0.1 + draw / 10))
        write_run([0], [(0.1, 0.1)], hparams_seed=draw, extra=OURS)
        write_run([0], [scores], hparams_seed=draw, hooks=["sma"], extra=SMA | extra)
    assert "ERM+sma found no valley: on Toy, in 1 of 1 selected model under training_domain." in cli(*USUAL).out
    assert "valley" in cli(*USUAL, "--format", "csv").err
    assert "valley" not in cli(*COLLECT, "--selection", "oracle").out + cli(*USUAL, "--rows", "ERM").out


def write_aurocs(test_envs, steps, **args):
    """Each step has its auroc by split; on the others it is 0.5."""
    folder = write_run(test_envs, [(0.5, 0.5)] * len(steps), extra=OURS, **args)
    lines = []
    for line, own in zip((folder / "results.jsonl").read_text().splitlines(), steps, strict=True):
        values = {split: [own.get(split, 0.5)] for split in SPLITS}
        lines.append(json.dumps(json.loads(line) | {"metrics": {"info": [{"name": "auroc"}], "values": {"": values}}}))
    (folder / "results.jsonl").write_text("\n".join(lines))


def aurocs(cli, rule="training_domain", *flags):
    result = cli(*COLLECT, "--metric", "auroc", "--select_by", "auroc", "--selection", rule, "--format", "json", *flags)
    assert "NaN" not in result.out
    return {line["test_env"]: round(line["mean"]) for line in json.loads(result.out)}, result.err


def test_a_validation_split_with_one_class_has_no_say(cli):
    for algorithm in ("ERM", "IRM"):
        steps = [{"env1_out": None, "env2_out": score, "env0_in": score - 0.1} for score in (0.6, 0.9, 0.7)]
        write_aurocs([0], steps, algorithm=algorithm)
        write_aurocs([0, 1], [{"env1_in": None}] * 3, algorithm=algorithm)
        write_aurocs([0, 2], [{"env2_in": score} for score in (0.1, 0.2, 0.3)], algorithm=algorithm)
    cells, notes = aurocs(cli)
    assert cells == {"a": 80} and "undefined" in notes and "validation data of b (trial 0)" in notes
    assert aurocs(cli, "leave_one_out")[0] == {"a": 60}
    assert aurocs(cli, "training_domain", "--table", "compare")[0] == {"a": 0}


def test_a_cell_with_nothing_to_select_by_or_to_show_is_empty_and_says_why(cli):
    write_aurocs([0], [{"env1_out": None, "env2_out": None}])
    write_aurocs([1], [{"env1_in": None}])
    write_aurocs([2], [{}])
    cells, notes = aurocs(cli)
    assert cells == {"c": 50} and "test data of b (trial 0)" in notes and "the trial is left out" in notes
    assert "sweep evaluate" not in notes and "recorded no" not in notes


def test_runs_from_before_a_metric_stand_beside_newer_ones(cli):
    write_aurocs([0], [{"env0_in": 0.7}], algorithm="IRM")
    write_run([0], [(0.9, 0.9)])
    cells, notes = aurocs(cli)
    assert cells == {"a": 70} and "leaves out 1 run of ERM on Toy that recorded no auroc" in notes
    assert "have no auroc, so their cells are empty: ERM (1)" in cli(*USUAL, "--metric", "auroc").out


def test_a_row_meets_the_baseline_with_its_own_corrections(cli):
    write_both(0.1, 0.2)
    write_both(0.5, 0.8, corrections=["scaled"])
    write_run([0], [(0.8, 0.9)], algorithm="MIRO", corrections=["miro_batch_norm", "scaled"])
    write_run([0], [(0.8, 0.9)], algorithm="IRM", corrections=["duplicates_keep", "scaled"])
    result = cli(*USUAL, "--table", "compare", "--format", "csv")
    assert {(row["algorithm"], row["setting"], round(float(row["mean"]))) for row in result.rows} == {
        ("DRM", "corrections=none", 10),
        ("DRM", "corrections=scaled", 30),
        ("MIRO", "", 40),
    }
    assert "IRM on Toy is left out" in result.err
