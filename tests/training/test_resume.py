import json
import os
import random
import resource
import signal
import time
from pathlib import Path

import pytest
import torch

from domainbed_drm import register_algorithm
from domainbed_drm.algorithms import ERM
from domainbed_drm.core.registry import ALGORITHMS
from helpers import (
    MLP,
    ON_ANY_BACKBONE,
    StopAt,
    finish,
    in_pieces,
    is_alive,
    outcome,
    records,
    run_folders,
    same_tensors,
    spawn,
    train,
    wait_until,
    weights,
    workers_of,
)

EARLY = {"irm_penalty_anneal_iters": 3, "vrex_penalty_anneal_iters": 3, "mlp_dropout": 0.5, "grad_penalty": 0.1}


def same_run(a, b):
    return outcome(a) == outcome(b) and same_tensors(weights(a), weights(b))


@pytest.mark.parametrize("algorithm", ON_ANY_BACKBONE)
def test_a_run_that_is_stopped_again_and_again_equals_an_unbroken_one(algorithm):
    hparams = {name: value for name, value in EARLY.items() if name in ALGORITHMS[algorithm]((2,), 2, 2, {}).hparams}
    options = {"algorithm": algorithm, "hparams": hparams | {"backbone": "mlp"}, "steps": 9, "save_best_model": True}
    train("whole", **options)
    assert in_pieces("pieces", 8, **options) >= 4
    assert same_run("whole", "pieces")
    assert same_tensors(weights("whole", "model_best.pkl"), weights("pieces", "model_best.pkl"))
    assert not Path("pieces/checkpoint.pt").exists()


def test_a_plugin_resumes_with_no_code_of_its_own():
    @register_algorithm
    class Changeable(ERM):
        """It grows a buffer, changes its kind of optimizer, and draws from Python's stream."""

        def __init__(self, *args):
            super().__init__(*args)
            self.register_buffer("history", torch.empty(0))

        def update(self, minibatches, unlabeled=None):
            if len(self.history) == 1:
                self.optimizer = torch.optim.SGD(self.classifier.parameters(), lr=0.05, momentum=0.9)
            metrics = super().update([(x * random.random(), y) for x, y in minibatches])
            self.history = torch.cat([self.history, metrics["loss"][None]])
            return metrics

    train("whole", algorithm="Changeable")
    assert in_pieces("pieces", 8, algorithm="Changeable") >= 2
    assert same_run("whole", "pieces")


def test_checkpoints_are_saved_by_the_interval_and_later_records_are_dropped():
    @register_algorithm
    class Fragile(ERM):
        def update(self, minibatches, unlabeled=None):
            left = int(Path("steps_left").read_text())  # in a file, since a class's values are part of its code
            Path("steps_left").write_text(str(left - 1))
            assert left > 0
            return super().update(minibatches)

    for folder, interval in (("never", 600), ("each", 0)):
        Path("steps_left").write_text("5")
        with pytest.raises(AssertionError):
            train(folder, algorithm="Fragile", save_interval=interval)
        assert Path(folder, "checkpoint.pt").exists() == (interval == 0)
    with open("each/results.jsonl", "a") as file:
        file.write('{"step": 99, "args": {}}\n{"half')
    Path("steps_left").write_text("1")  # only the last step is left to do
    train("each", algorithm="Fragile")
    train("whole")
    assert same_run("whole", "each")


def flip_a_bit(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize("file", ["checkpoint.pt", "results.jsonl"])
@pytest.mark.parametrize("damage", [lambda data: data[:-50], flip_a_bit])
def test_a_damaged_checkpoint_restarts_the_run_and_a_whole_one_mends_the_records(caplog, file, damage):
    train("whole")
    assert not train("run", StopAt(12))
    Path("run", file).write_bytes(damage(Path("run", file).read_bytes()))
    assert train("run")
    assert ("is damaged" in caplog.text) == (file == "checkpoint.pt")
    assert same_run("whole", "run")


@pytest.mark.parametrize("room", [4000, 200_000], ids=["for a record", "for a checkpoint"])
def test_no_room_fails_the_run_and_damages_no_record(cli, room):
    flags = ["train", "--dataset", "Debug28", "--hparams", MLP, "--steps", 6, "--checkpoint_freq", 2]
    assert not train("train_output", StopAt(7))
    before = records("train_output")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large: 'train_output/"):
            train("train_output", save_interval=0 if room > 4000 else 600)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert records("train_output")[: len(before)] == before != []
    assert not [name for name in os.listdir("train_output") if name.endswith(".partial")]
    assert "damaged" not in cli(*flags).err
    train("whole")
    assert same_run("whole", "train_output")


def test_a_sweep_survives_real_kills():
    """Set KILLS for a longer trial, with every algorithm."""
    kills, chance = int(os.environ.get("KILLS", 4)), random.Random(0)
    hparams = EARLY | {"backbone": "mlp", "batch_size": 8, "irm_penalty_anneal_iters": 7}
    algorithms = ON_ANY_BACKBONE if "KILLS" in os.environ else ["IRM", "VREx", "Mixup", "CDANN", "DRM_Residual"]
    flags = ["launch", "--datasets", "Debug28", "--algorithms", *algorithms, "--n_hparams", 1, "--n_trials", 1]
    flags += ["--steps", 13, "--checkpoint_freq", 3, "--hparams", json.dumps(hparams), "--single_test_envs"]
    flags += ["--save_interval", 0, "--skip_confirmation", "--workers", 1, "--retries", 100]

    def records_written():
        return sum(path.read_bytes().count(b"\n") for path in sweep.glob("*/results.jsonl"))

    sweep, launcher = Path("out0"), None
    for number, point in enumerate(sorted(chance.sample(range(1, 5 * 3 * len(algorithms) - 15), kills))):
        launcher = launcher or spawn("domainbed_drm.sweep", *flags, "--output_dir", sweep)
        at_start = records_written()
        wait_until(lambda: records_written() >= max(point, at_start + 1))  # noqa: B023
        time.sleep(chance.uniform(0, 0.03))
        (worker,) = workers_of(launcher)
        os.kill(launcher.pid if number % 4 == 1 else worker, signal.SIGKILL)
        wait_until(lambda: not is_alive(worker), seconds=2)  # noqa: B023
        if number % 4 == 1:
            launcher.communicate()
            sweep, launcher = sweep.rename(f"out{number}"), None
    finish(launcher or spawn("domainbed_drm.sweep", *flags, "--output_dir", sweep))

    assert len(run_folders(sweep)) == 3 * len(algorithms)
    assert sum("Resuming after" in (folder / "out.txt").read_text() for folder in run_folders(sweep)) >= kills // 4
    assert not [*sweep.glob("*/checkpoint.pt"), *sweep.glob("*/*.partial"), *sweep.glob("*/failure.json")]
    for folder in run_folders(sweep):
        args = records(folder)[0]["args"]
        options = {name: args[name] for name in ("algorithm", "seed", "steps", "checkpoint_freq")}
        train(folder.name, test_envs=tuple(args["test_envs"]), hparams=json.loads(args["hparams"]), **options)
        assert same_run(folder, folder.name), args
