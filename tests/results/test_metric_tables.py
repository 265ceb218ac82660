import json

import pytest

from made_up_runs import write_run

INFO = [{"name": "worst_group", "by_worst_domain": True}, {"name": "nll", "higher_is_better": False}]
INFO[1]["is_fraction"] = False


def write(steps, **args):
    """Each step is (validation accuracy, worst group on each source, validation NLL, test NLL)."""
    folder = write_run([0], [(step[0], 0.5) for step in steps], extra={"format_version": 2}, **args)
    lines = []
    for line, (_, groups, nll, test_nll) in zip(
        (folder / "results.jsonl").read_text().splitlines(), steps, strict=True
    ):
        values = {f"env{d}_out": [groups[d - 1], nll] for d in (1, 2)}
        values |= {"env0_in": [0.1, test_nll], "env0_out": [0.1, nll]} if test_nll else {}
        lines.append(json.dumps(json.loads(line) | {"metrics": {"info": INFO, "values": {"": values}}}))
    (folder / "results.jsonl").write_text("\n".join(lines))


def shown(cli, *flags, rule="training_domain"):
    result = cli("collect_results", "--input_dir", "sweep", "--selection", rule, "--format", "csv", *flags)
    return [round(float(row["mean"]), 6) for row in result.rows if row["test_env"] == "a"], result.err


def test_one_metric_is_shown_and_another_selects(cli):
    write([(0.9, (0.1, 0.9), 3.0, 1.25), (0.6, (0.4, 0.4), 2.5, 1.5), (0.7, (0.3, 0.6), 2.75, 1.75)])
    write([(0.5, (0.2, 0.2), 2.0, 2.25), (0.5, (0.2, 0.2), 2.875, 2.5)], hparams_seed=1)
    assert shown(cli, "--metric", "nll")[0] == [1.25]
    assert shown(cli, "--metric", "nll", "--select_by", "nll")[0] == [2.25]
    assert shown(cli, "--metric", "nll", "--select_by", "worst_group")[0] == [1.5]  # the mean would take the first
    assert shown(cli, "--metric", "nll", "--select_by", "nll", rule="oracle")[0] == [1.75]
    assert shown(cli, "--metric", "worst_group")[0] == [10]
    text = cli("collect_results", "--input_dir", "sweep", "--metric", "nll").out
    assert " 1.250 " in text and "Shown: nll, where lower is better. Selected by accuracy." in text


def test_a_winner_without_a_score_gives_way_to_no_other(cli):
    write([(0.9, (0.5, 0.5), 3.0, 1.0), (0.6, (0.5, 0.5), 1.0, None)])  # as under --eval selected
    write([(0.5, (0.5, 0.5), 2.0, 2.0)], hparams_seed=1)
    cells, messages = shown(cli, "--metric", "nll", "--select_by", "nll")
    assert cells == [] and "have no nll, so their cells are empty: ERM (1)" in messages


def test_runs_without_metrics_say_so(cli, refused):
    write_run([0], [(0.9, 0.5)])
    cells, messages = shown(cli, "--metric", "ece")
    assert cells == [] and "sweep evaluate scores those that were kept" in messages
    assert "leaves out 1 run of ERM on Toy that recorded no ece" in shown(cli, "--select_by", "ece")[1]
    assert "Did you mean macro_f1" in refused("collect_results", "--input_dir", "sweep", "--metric", "macro-F1")
    assert "are accuracies" in refused("collect_results", "--input_dir", "sweep", "--metric", "ece", "--quoted")


def test_fmow_reports_its_worst_region_without_other(cli):
    domains = [f"region_{k}" for k in range(6)]
    for trial, tests in enumerate([(0.5, 0.3, 0.6, 0.7, 0.8, 0.1), (0.4, 0.5, 0.6, 0.7, 0.8, 0.1)]):
        for region, test in enumerate(tests):
            write_run([region], [(0.5, test)], dataset="WILDSFMoW", domains=domains, trial_seed=trial)
    flags = ["collect_results", "--input_dir", "sweep", "--selection", "training_domain"]
    (worst,) = [row for row in cli(*flags, "--format", "csv").rows if row["test_env"] == "Worst region"]
    assert float(worst["mean"]) == pytest.approx(35)
    assert "WILDS's official metric" in cli(*flags).out


def test_later_methods_are_quoted_by_their_averages(cli):
    for domain in range(4):
        write_run([domain], [(0.5, 0.5)], dataset="PACS", domains=list("ACPS"))
    rows = cli("collect_results", "--input_dir", "sweep", "--quoted", "--format", "csv").rows
    quoted = {r["algorithm"]: (r["selection"], r["test_env"], r["mean"]) for r in rows if "authors" in r["setting"]}
    assert len(quoted) == 6 and quoted["SWAD"] == ("training_domain", "Avg", "88.1")
