"""What a run takes of the machine, and what it does without."""

import json
import multiprocessing
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from domainbed_drm import InputError, load_model
from domainbed_drm.core.processes import most_threads
from domainbed_drm.runtime.device import choose_device
from helpers import TINY, make_images, outcome, train

COUNTS_THREADS = """
import json, os, pathlib, torch
from domainbed_drm import Hook, register_hook

@register_hook("threads")
class Threads(Hook):
    def after_step(self, run):
        pathlib.Path("threads.json").write_text(json.dumps([torch.get_num_threads(), os.environ["OMP_NUM_THREADS"]]))
"""


def test_the_users_threads_are_a_ceiling_in_a_worker(cli, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("domainbed_drm.sweep.launchers.pool.scheduler.usable_cores", lambda: 4)
    Path("threads.py").write_text(COUNTS_THREADS)
    flags = ["--algorithms", "ERM", "--test_envs", 0, "--steps", 1, "--hparams", '{"batch_size": 2}', "--workers", 1]
    common = [word for word in TINY if word != "--single_test_envs"]
    cli("sweep", "launch", *common, *flags, "--plugin", "threads.py", "--hooks", "threads")
    assert json.loads(Path("threads.json").read_text()) == [1, "1"]


@pytest.mark.parametrize(("written", "most"), [("3", 3), (" 4,2", 4), ("", sys.maxsize), ("0", sys.maxsize)])
def test_other_spellings_of_the_ceiling(written, most, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", written)
    assert most_threads() == most


def test_a_mac_forks_nothing_and_gets_the_same_numbers(monkeypatch):
    make_images("images", count=5)
    options = {"dataset": "folder:images", "steps": 2, "loader_workers": 1}
    options["hparams"] = {"backbone": "mlp", "image_size": 14, "batch_size": 2}
    train("linux", **options)
    monkeypatch.setattr("domainbed_drm.core.processes.sys", SimpleNamespace(platform="darwin", maxsize=sys.maxsize))
    monkeypatch.delattr(multiprocessing, "get_context")
    train("mac", **options)
    assert outcome("mac") == outcome("linux")


def test_apples_gpu_is_refused_with_the_reason():
    train("run", steps=1)
    for ask in (lambda: choose_device("mps"), lambda: load_model("run", "mps:0")):
        with pytest.raises(InputError, match="has no float64"):
            ask()
