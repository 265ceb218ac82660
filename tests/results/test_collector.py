import json
import re
import shutil
from pathlib import Path

import pytest

from made_up_runs import write_run


@pytest.fixture
def cells(cli):
    def collect(rule, *flags, key="test_env", **where):
        rows = cli("collect_results", "--input_dir", "sweep", "--selection", rule, "--format", "csv", *flags).rows
        return {row[key]: round(float(row["mean"]), 6) for row in rows if where.items() <= row.items()}

    return collect


def test_the_reference_sweep_gives_domainbeds_numbers(cli, shared):
    def erm_rows(text):
        return [line.split() for line in text.splitlines() if line.startswith("ERM")]

    result = cli("collect_results", "--input_dir", shared / "reference/vlcs_sweep")
    theirs = erm_rows((shared / "reference/vlcs_sweep_expected.txt").read_text())
    assert erm_rows(result.out) == theirs[::2]  # the others repeat the one dataset's average
    assert re.search(r"Algorithm +C +L +S +V +Avg", result.out)
    assert "The oracle selects with labels of the held-out domain" in result.out
    assert result.err == ""


def test_csv_and_json_hold_the_same_unrounded_cells(cli, shared):
    flags = ["collect_results", "--input_dir", shared / "reference/vlcs_sweep", "--format"]
    table, objects = cli(*flags, "csv"), json.loads(cli(*flags, "json").out)
    assert table.out.startswith("selection,dataset,algorithm,variant,setting,test_env,mean,stderr,n_trials\n")
    assert table.rows == [{key: str(value) for key, value in row.items()} for row in objects]
    assert len(objects) == 3 * 5
    assert objects[0]["mean"] == pytest.approx(98.0, abs=0.05) and objects[0]["mean"] != 98.0


def test_ties_go_to_the_earliest_step_and_the_highest_draw(cells):
    write_run([0], [(0.9, 0.11), (0.9, 0.12, 0.7)], hparams_seed=2)
    write_run([0], [(0.8, 0.21), (0.9, 0.22), (0.9, 0.23, 0.7)], hparams_seed=10)
    write_run([0], [(0.8, 0.31, 0.99), (0.8, 0.32, 0.6)], hparams_seed=11)
    assert cells("training_domain") == {"a": 22}
    assert cells("oracle") == {"a": 23}


def test_leave_one_out_needs_every_pair(cli, cells):
    for draw, pair_scores in enumerate([[0.6, 0.5], [0.9, 0.9]]):
        write_run([0], [(0.1, 0.11 + draw / 2), (0.9, 0.12)], hparams_seed=draw)
        write_run([0, 1], [(0.5, score) for score in pair_scores], hparams_seed=draw)
    assert cells("leave_one_out") == {}
    write_run([0, 2], [(0.5, 0.5), (0.5, 0.55)])
    assert cells("leave_one_out") == {"a": 11}
    assert "a+c (trial 0, draw 1)" in cli("collect_results", "--input_dir", "sweep").err


def test_a_cell_is_the_mean_and_the_population_error(cli):
    for trial, test in enumerate([0.2, 0.4, 0.9]):
        write_run([0], [(0.5, test)], trial_seed=trial)
    (row,) = cli("collect_results", "--input_dir", "sweep", "--selection", "oracle", "--format", "csv").rows
    assert [float(row[key]) for key in ("mean", "stderr", "n_trials")] == pytest.approx([50, (2600 / 3 / 3) ** 0.5, 3])


def test_each_variant_selects_for_itself_and_auto_breaks_ties_in_order(cells):
    tied = {"uniform": 0.1, "nnm-sample": 0.2, "csm-sample-g1": 0.3, "csm-sample-g5": 0.4, "l2sm-sample": 0.5}
    first = {name: (0.8, test) for name, test in tied.items()} | {"head0": (1.0, 0.6), "pem-batch": (0.1, 0.7)}
    write_run([0], [first, dict.fromkeys(tied, (0.1, 0.0)) | {"head0": (0.1, 0.0), "pem-batch": (0.7, 0.8)}])
    found = cells("training_domain", key="variant")
    assert (found["auto-sample"], found["auto-batch"], found["pem-batch"], found["head0"]) == (40, 10, 80, 60)


@pytest.mark.parametrize("n_domains", [3, 4])
def test_leave_one_out_has_no_single_heads_and_auto_only_with_two_sources(cells, n_domains):
    for test_envs in [[0]] + [[0, other] for other in range(1, n_domains)]:
        write_run(test_envs, [dict.fromkeys(["pem-sample", "head0"], (0.5, 0.5))], domains="abcd"[:n_domains])
    assert set(cells("leave_one_out", key="variant")) == {"", "pem-sample"} | (
        {"auto-sample"} if n_domains > 3 else set()
    )


def test_the_tables_for_reading(cli):
    variants = dict.fromkeys(["", "pem-sample", "pem-batch", "csm-batch", "uniform"], (0.8, 0.6))
    for target in range(3):
        write_run([target], [variants], algorithm="DRM_CORAL", extra={"predict_variant": "pem-sample"})
    flags = ["collect_results", "--input_dir", "sweep", "--selection", "oracle"]
    benchmark = cli(*flags).out
    assert re.findall(r"^DRM.*?(?=  )", benchmark, re.M) == ["DRM_CORAL (pem-sample)", "DRM_CORAL (pem-batch) *"]
    assert "* Transductive" in benchmark
    names = re.findall(r"^(\S+(?: \*)?) +60.0", cli(*flags, "--table", "selectors").out, re.M)
    assert names == ["pem-sample", "auto-sample", "uniform", "pem-batch *", "csm-batch *", "auto-batch *"]


def test_train_is_shown_only_where_every_eligible_step_has_it(cli, cells):
    folder = write_run([0], [(0.8, 0.6), (0.7, 0.5)])
    first, last = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    (folder / "results.jsonl").write_text(
        f"{json.dumps(first)}\n{json.dumps(last | {'env1_in_acc': 1, 'env2_in_acc': 0.9})}\n"
    )
    assert cells("oracle", "--table", "train_test", key="split") == {"train": 95, "test": 50}
    assert cells("training_domain", "--table", "train_test", key="split") == {"source_val": 80, "test": 60}
    assert "a source val" in cli("collect_results", "--input_dir", "sweep", "--table", "train_test").out


def test_dead_runs_are_left_out_and_listed(cli, cells):
    write_run([0], [(0.5, 0.1)])
    dead = write_run([0], [(0.9, 0.2, 0.9)], hparams_seed=1, done=False)
    assert cells("oracle") == {"a": 10}
    assert cells("oracle", "--include_incomplete") == {"a": 20}
    assert str(dead) in cli("collect_results", "--input_dir", "sweep").err


def test_there_is_no_average_over_a_missing_domain(cli, cells):
    for target in (0, 1):
        write_run([target], [(0.5, 0.1)])
    assert "Avg" not in cells("oracle")
    text = cli("collect_results", "--input_dir", "sweep", "--selection", "oracle").out
    assert re.search(r"10.0 +X +X", text)
    assert "no run on Toy holds out c alone" in text

    write_run([2], [(0.5, 0.4)])
    write_run([0], [(0.5, 0.9)], trial_seed=1)
    write_run([0], [(0.5, 0.9)], dataset="Second")
    averages = cli("collect_results", "--input_dir", "sweep", "--selection", "oracle").out.partition("Averages")[2]
    assert re.search(r"ERM +X +20.0 +X", averages)  # trial 1 lacks domains


def test_damaged_lines_and_stray_files(cli, cells):
    folder = write_run([0], [(0.5, 0.1), (0.6, 0.2)])
    text = (folder / "results.jsonl").read_text()
    (folder / "results.jsonl").write_bytes(
        b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").encode() + b'{"args": {"da\xff'
    )
    for stray in ("notes.txt", "results.tex", ".DS_Store", "logs/slurm.out", "__MACOSX/x"):
        Path("sweep", stray).parent.mkdir(exist_ok=True)
        Path("sweep", stray).write_text("x")
    assert cells("training_domain") == {"a": 20}
    assert f"{folder}/results.jsonl: skipped line 5" in cli("collect_results", "--input_dir", "sweep").err
    assert cells("oracle") == {}  # the lost line may have been the last step


@pytest.mark.parametrize(
    ("a", "b", "labels"),
    [
        ({"steps": 10}, {"steps": 20}, ["steps=10", "steps=20"]),
        ({"hparams": '{"lr": 1}'}, {}, ["lr=1", "lr=default"]),
        ({"holdout_fraction": 0.3}, {"holdout_fraction": 0.2}, ["holdout_fraction=0.3", "holdout_fraction=0.2"]),
        ({"seed": 1}, {"seed": 2}, ["seed=1", "seed=2"]),
        ({"hparams": '{"a": 1, "b": 2}', "data_dir": "x"}, {"hparams": '{"b":2.0,"a":1}', "eval": "all"}, ["", ""]),
    ],
)
def test_settings_are_told_apart(cells, a, b, labels):
    write_run([0], [(0.9, 0.1)], **a)
    write_run([0], [(0.9, 0.1 if labels[0] == labels[1] else 0.2)], **b)
    assert cells("oracle", key="setting") == {labels[1]: 20} | {labels[0]: 10}


def test_domainbeds_later_backbone_is_another_setting(cells):
    for augmix in (False, True):
        extra = {"hparams": {"resnet50_augmix": augmix}, "domains": None}
        write_run([0], [(0.9, 0.1)], dataset="PACS", domains="wxyz", extra=extra)
    assert set(cells("oracle", key="setting", test_env="A")) == {"resnet50_augmix=false", "resnet50_augmix=true"}


def test_unknown_datasets_and_diverged_runs_of_domainbed(cli, cells):
    write_run([1], [(0.9, 0.1)], extra={"domains": None, "loss": float("nan")})
    assert cells("oracle") == {"env1": 10}
    assert "10.0 !" in cli("collect_results", "--input_dir", "sweep").out


def test_several_folders_count_a_run_once(cli):
    write_run([0], [(0.9, 0.1)])
    shutil.copytree("sweep", "copy")
    write_run([0], [(0.9, 0.3)], root="more", trial_seed=1)
    result = cli("collect_results", "--input_dir", "sweep", "copy", "more", "--selection", "oracle", "--format", "csv")
    assert [(row["mean"], row["n_trials"]) for row in result.rows] == [("20.0", "2")]
    assert "came twice" in result.err


def test_a_later_format_is_refused(refused):
    write_run([0], [(0.9, 0.1)], extra={"format_version": 4})
    assert "format version 4" in refused("collect_results", "--input_dir", "sweep")


def test_single_source_runs_give_source_by_target(cli):
    for source in range(4):
        targets = [domain for domain in range(4) if domain != source]
        write_run(targets, [(0.9, 0.1 * (source + 1)), (0.1, 0.9)], domains="abcd")
    rows = cli("collect_results", "--input_dir", "sweep", "--format", "csv", "--selection", "training_domain").rows
    assert {(row["source_env"], row["test_env"]): round(float(row["mean"])) for row in rows} == {
        (source, target): 10 * (1 + "abcd".index(source))
        for source in "abcd"
        for target in [*"abcd", "Avg"]
        if target != source
    }
    assert re.search(r"ERM +b +20.0 +- +20.0", cli("collect_results", "--input_dir", "sweep").out)
