"""Records, models and algorithms from DomainBed and its forks."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch

import domainbed_drm as dg
from domainbed_drm.core import console
from helpers import TINY, run_folders
from made_up_runs import write_run

REFERENCE = [98.0, 64.2, 74.1, 77.1, 78.3]


def rows_of(cli, *inputs, rule="training_domain"):
    result = cli("collect_results", "--input_dir", *inputs, "--format", "csv")
    rows = {}
    for row in result.rows:
        if row["selection"] == rule:
            rows.setdefault(row["setting"], []).append(round(float(row["mean"]), 1))
    return rows, result.err


def test_an_edited_default_gives_a_row_and_a_copy_gives_none(cli, cases):
    before, after = (cases / "fork_edited_hparams" / name for name in ("before", "after"))
    rows, err = rows_of(cli, after, before, shutil.copytree(before, "copy"))
    assert rows == {"resnet18=false": REFERENCE, "resnet18=true": [88.2, 57.8, 66.7, 69.4, 70.5]}
    assert "counted once 40 runs" in err


@pytest.mark.parametrize(("edited", "labels"), [("width", ["width=1", "width=2"]), ("lr", ["sweep=new", "sweep=old"])])
def test_any_edit_of_the_search_space_keeps_two_sweeps_apart(cli, edited, labels):
    for root, test in (("old", 0.1), ("new", 0.2)):
        for draw in range(3):
            hparams = {"width": 1, "lr": draw + 1}
            hparams[edited] *= 2 if root == "new" else 1
            write_run(
                [0], [(0.5, test)], root=root, hparams_seed=draw, output_dir=f"{root}/x", extra={"hparams": hparams}
            )
    cli("collect_results", "--input_dir", "old", "new", "--pack", "both.pack")
    rows, _ = rows_of(cli, "both.pack")
    assert sorted(rows) == labels and sorted(rows.values()) == [[10.0], [20.0]]


def test_files_of_an_adaptation_are_named_as_unread(cli, cases):
    rows, err = rows_of(cli, cases / "adaptation_records")
    assert rows == {"": REFERENCE} and re.search(r"40 files .* not read.*results_T3A.jsonl", err)


def test_swads_records(cli, cases):
    rows, err = rows_of(cli, cases / "swad_style_records")
    assert rows == {"": [97.5, 64.4, 73.1, 77.1, 78.0]} and "averaged model's score isn't in" in err
    assert "1 draw, 2 trials" in err and "incomplete" not in err
    file = Path(shutil.copytree(cases / "swad_style_records/erm0", "cut"), "results.jsonl")
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-1]))
    rows, err = rows_of(cli, "cut")
    assert len(rows[""]) == 3 and "left out 1 incomplete run" in err


def test_a_fork_that_scores_fewer_splits(cli, cases):
    expected = {"training_domain": {"": REFERENCE}, "leave_one_out": {"": [96.9, 64.4, 70.5, 76.7, 77.1]}, "oracle": {}}
    for rule, cells in expected.items():
        rows, err = rows_of(cli, cases / "fork_unscored_domains", rule=rule)
        assert rows == cells
    assert [line for line in err.splitlines() if line.startswith("warning")] == [
        "warning: The oracle needs the held-out domain's out split, which runs on VLCS didn't score."
    ]


def test_nested_sweeps_and_a_single_file(cli, refused, cases):
    place = cases / "nested_or_file_input"
    assert rows_of(cli, place / "sweeps")[0] == {"": REFERENCE}
    assert rows_of(cli, place / "one_run/results.jsonl")[0] == rows_of(cli, place / "one_run")[0] == {"": [76.5]}
    assert "is no sweep, but holds some" in refused("sweep", "trim", "--output_dir", place / "sweeps")


def test_a_backup_inside_a_sweep_stays_out_of_its_table(cli):
    write_run([0], [(0.5, 0.1)])
    write_run([0], [(0.9, 0.9)], root="sweep/backup", hparams_seed=1)
    rows, err = rows_of(cli, "sweep")
    assert rows == {"": [10.0]} and "sweep/backup" in err


@pytest.mark.parametrize("draw", ["draw0", "draw1"])
def test_domainbeds_model_predicts_as_it_does_there(cli, cases, draw):
    folder = cases / "domainbed_model"
    (row,) = cli("predict", "--model", folder / draw / "model.pkl", folder / "stripes.pgm").rows
    assert (row["class"], round(float(row["confidence"]), 4)) == ("5", 0.4626)


def test_a_model_of_domainbed_that_we_cant_build_or_that_holds_code(refused, cases):
    class Code:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    saved = torch.load(cases / "domainbed_model/draw0/model.pkl", weights_only=True)
    image = cases / "domainbed_model/stripes.pgm"
    torch.save(saved | {"args": saved["args"] | {"algorithm": "SagNet"}}, "model.pkl")
    assert "is DomainBed's model of SagNet" in refused("predict", "--model", "model.pkl", image)
    torch.save(saved | {"extra": Code()}, "model.pkl")
    assert "more than tensors" in refused("predict", "--model", "model.pkl", image) and not Path("ran").exists()


def test_a_pasted_algorithm_is_told_once_what_to_declare(cli, refused, cases):
    plugin = ["--plugin", cases / "pasted_algorithm/loss_gap.py"]
    train = ["train", "--dataset", "Debug28", "--algorithm", "LossGap", "--steps", 2, *plugin]
    given = ["--hparams", '{"gap_weight": 1}']
    messages = [
        cli(*train, expect=2).err,
        refused(*train, *given),
        refused("sweep", "launch", *TINY, *given, "--algorithms", "LossGap"),
    ]
    for text in (*messages, cli("check", "algorithm", "LossGap", *plugin, expect=1).out):
        assert text.count("LossGap doesn't declare the hyperparameter gap_weight") == 1
        assert 'HPARAMS = {"gap_weight": Hparam(' in text
    assert "Did you mean batch_size" in refused(*train, "--hparams", '{"batchsize": 1}')
    with pytest.raises(KeyError, match="Adapter doesn't declare"):  # which released plugins may catch
        dg.Adapter(None, {}).hparams["gap_weight"]


def test_one_target_keeps_the_ids_of_the_whole_sweep(cli):
    def listed(*flags):
        launch = ["sweep", "launch", *TINY, "--no_single_test_envs", "--algorithms", "ERM", "--dry_run", *flags]
        return dict(re.findall(r"^(\w+) .*test_envs ([\d ]+)", cli(*launch).out, re.M))

    assert sorted(listed("--test_envs", 2).values()) == ["0 2", "1 2", "2"]
    assert listed("--test_envs", 2).items() < listed().items() and not run_folders()
    assert list(listed("--test_envs", 2, "--single_test_envs").values()) == ["2"]


def test_only_a_long_evaluation_shows_its_progress(cli, monkeypatch):
    train = ["train", "--dataset", "ColoredDigits", "--steps", 1, "--hparams", json.dumps({"backbone": "mlp"})]
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 1000)
    assert "Scoring" not in cli(*train, "--output_dir", "short").err
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 1e-6)
    err = cli(*train, "--output_dir", "long").err
    assert re.search(r"^Scoring -90% \(in\): .* 16173/16173 \[\d\d:\d\d<\d\d:\d\d", err, re.M) and "\r" not in err
