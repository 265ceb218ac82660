"""Each of these once gave a wrong table, with exit status 0."""

import json
import random
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch

import domainbed_drm as dg
from domainbed_drm.algorithms import ERM
from helpers import TINY, outcome, run_folders, train
from made_up_runs import write_run


def collected(cli, *flags, inputs=("sweep",)):
    return cli("collect_results", "--input_dir", *inputs, "--selection", "training_domain", *flags)


@pytest.mark.parametrize("kept", [slice(0, 2), slice(1, 3), slice(0, 0)])
def test_a_finished_run_that_has_lost_records_is_named_and_runs_again(cli, here, kept):
    launch = ["sweep", "launch", *TINY, *here, "--algorithms", "ERM", "--steps", 3, "--checkpoint_freq", 1]
    cli(*launch)
    folder = run_folders()[0]
    whole, file = outcome(folder), folder / "results.jsonl"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[kept]))
    result = collected(cli, "--format", "csv", inputs=["out"])
    assert folder.name in result.err and len(result.rows) == 2
    assert "About to run 1 job," in cli(*launch).err and outcome(folder) == whole
    assert (folder / "results.jsonl.cut").exists()

    file.write_bytes(file.read_bytes().rstrip().replace(b"\n", b" \r\n"))
    assert "About to run" not in cli(*launch).err


@pytest.mark.parametrize("second_name", ["mine.py", "renamed.py"])
def test_each_version_of_a_plugin_has_a_row(cli, second_name):
    for root, name, test in (("a", "mine.py", 0.1), ("b", second_name, 0.2)):
        write_run([0], [(0.5, test)], root=root, algorithm="Mine", extra={"plugins": {name: root * 64}})
    hooked = {"plugins": {"mine.py": "a" * 64, "hook.py": "c" * 64}}
    write_run([0], [(0.9, 0.3)], root="a", algorithm="Mine", hparams_seed=1, extra=hooked)
    write_run([0], [(0.5, 0.1)], root="a")
    for inputs in ("ab", "ba"):
        rows = collected(cli, "--format", "csv", "--table", "compare", inputs=inputs).rows
        assert {row["setting"]: round(float(row["mean"])) for row in rows} == {"code=aaaaaa": 20, "code=bbbbbb": 10}


def test_a_baseline_has_the_same_version_of_a_shared_plugin_or_a_note(cli):
    write_run([0], [(0.5, 0.1)], extra={"plugins": {"data.py": "a" * 64}})
    write_run([0], [(0.5, 0.8)], algorithm="Mine", extra={"plugins": {"data.py": "b" * 64, "mine.py": "c" * 64}})
    assert "Rows differ in their version of the plugin data.py" in collected(cli, "--table", "compare").out
    write_run([0], [(0.5, 0.8)], extra={"plugins": {"data.py": "b" * 64}})
    rows = collected(cli, "--table", "compare", "--format", "csv").rows
    assert [float(row["mean"]) for row in rows if row["algorithm"] == "Mine"] == [0]


def test_leave_one_out_takes_no_other_model_where_its_own_has_no_test_score(cli):
    for trial in (0, 1):
        write_run([0], [(0.9, 0.1), (0.5, None if trial else 0.2)], trial_seed=trial)  # as under --eval selected
        write_run([0], [(0.9, 0.3), (0.5, 0.3)], trial_seed=trial, hparams_seed=1)
        for other, (draw, best) in product((1, 2), enumerate((0.9, 0.6))):
            write_run([0, other], [(0.5, 0.5), (0.5, best)], trial_seed=trial, hparams_seed=draw)
    result = cli("collect_results", "--input_dir", "sweep", "--selection", "leave_one_out", "--format", "csv")
    assert result.rows == [] and "--eval selected scores the test only" in result.err


def test_unequal_searches_and_missing_cells_are_noted_under_the_averages_too(cli):
    for domain in range(3):
        write_run([domain], [(0.5, 0.1)], algorithm="IRM")
        for draw in range(2):
            write_run([domain], [(0.5, 0.2)], hparams_seed=draw)
    write_run([0], [(0.5, 0.8)], trial_seed=1)
    own, averages = collected(cli).out.split("Averages")
    for text in (own, averages, *(collected(cli, "--table", name).out for name in ("summary", "compare"))):
        assert "unequal, which favours the larger (ERM: 2 draws; IRM: 1 draw)" in text
    assert "Missing or unfinished" in averages
    assert {line.split()[-1] for text in (own, averages) for line in text.splitlines() if line[:4] == "ERM "} == {
        "20.0"
    }


def test_predictions_that_arent_finite_are_marked(cli):
    @dg.register_algorithm
    class Blind(ERM):
        def predict(self, x):
            return self.network(x) if self.training else self.network(x) * torch.nan

    @dg.register_adapter("broken")
    class Broken(dg.Adapter):
        def predict(self, x):
            return self.model.predict(x) * torch.inf

    Path("sweep").mkdir()
    train("sweep/blind", algorithm="Blind")
    train("sweep/adapted", adapters=("broken",))
    text = collected(cli).out
    assert [line.split()[0] for line in text.splitlines() if " ! " in line and "+/-" in line] == ["ERM+broken", "Blind"]
    assert "Some logits of predict in Blind on Debug28 weren't finite" in text


@pytest.mark.parametrize("method", ["update", "__init__"])
def test_a_plugin_that_exits_has_failed(cli, method):
    dg.register_algorithm(type("Quits", (ERM,), {method: lambda *_: sys.exit(0)}))
    assert "xit" in cli("train", "--dataset", "Debug28", "--algorithm", "Quits", expect=1).err
    assert not Path("train_output/done").exists()


def test_a_closed_output_is_no_crash():
    write_run([0], [(0.5, 0.1)])
    command = f"{sys.executable} -m domainbed_drm.collect_results --input_dir sweep --pack made.pack >&-"
    ended = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr and Path("made.pack").exists()


@pytest.mark.parametrize("seed", range(4))
def test_splitting_shuffling_doubling_or_packing_the_inputs_changes_no_cell(cli, seed):
    chance = random.Random(seed)
    for algorithm, test_envs, trial, draw in product("AB", ([0], [1], [2], [0, 1], [0, 2], [1, 2]), (0, 1), (0, 1)):
        for _ in range(chance.choice([0, 1, 1, 1, 1, 2])):  # some are missing, and some ran twice with other results
            steps = [[chance.randrange(4) / 4 for _ in range(3)] for _ in range(2)]
            extra = {"plugins": {"b.py": chance.choice("xxxy") * 64}} if algorithm == "B" else {}
            place = {"algorithm": algorithm, "trial_seed": trial, "hparams_seed": draw}
            write_run(test_envs, steps, done=chance.random() < 0.9, extra=extra, **place)

    def cells(*inputs):
        return json.loads(cli("collect_results", "--input_dir", *inputs, "--format", "json").out)

    for folder in run_folders("sweep"):
        for part in chance.sample("pqr", chance.choice([1, 1, 2])):
            shutil.copytree(folder, f"{part}/{chance.random():.9f}")
    cli("collect_results", "--input_dir", "q", "--pack", "q.pack")
    assert cells("p", "q", "r") == cells("r", "q.pack", "p") == cells("sweep", "q") == cells("sweep") != []
