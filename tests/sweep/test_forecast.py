"""What a launch says of its time, and of bf16."""

import re
from pathlib import Path

import numpy as np
import pytest

from domainbed_drm import register_hook
from domainbed_drm.core.processes import StopRequest
from domainbed_drm.hooks.base import Hook
from domainbed_drm.runtime import device
from domainbed_drm.sweep.state import status, time_left
from domainbed_drm.sweep.state.sweep_folder import SweepFolder
from domainbed_drm.training import forecast
from domainbed_drm.training.forecast import Forecast
from helpers import INLINE, TINY, wait_until


def test_a_forecast_leaves_out_the_first_step_and_spreads_the_evaluations():
    run = Forecast(record_steps=(0, 300, 600, 900, 999))
    run.add_step(50)
    run.add_record(100)
    assert run.report() is None
    run.add_step(1)
    run.add_step(3)
    assert run.report() == 2 + 5 * 100 / 1000


def test_launch_says_how_long_it_will_take_before_any_job_has_ended(cli, monkeypatch):
    said = []
    monkeypatch.setattr(time_left, "say", said.append)
    monkeypatch.setattr(time_left, "FIRST_LOOK", 0.01)
    monkeypatch.setattr(forecast, "_SECONDS_BETWEEN_REPORTS", 0)
    monkeypatch.setattr(Forecast, "report", lambda self: 36 if self._steps_seen > 1 else None)
    monkeypatch.setattr(StopRequest, "__bool__", lambda self: bool(said))

    @register_hook("waits")
    class Waits(Hook):
        def after_step(self, run):
            if run.step == 3:
                wait_until(lambda: said, seconds=30)

    cli("sweep", "launch", *TINY, *INLINE, "--algorithms", "ERM", "--hooks", "waits", "--steps", 1001, expect=1)
    assert said == ["Time left: about 30 h, with 1 running."] and not list(Path("out").glob("*/done"))


def test_a_kind_of_job_that_is_yet_to_be_timed_goes_by_those_most_like_it(cli):
    for name in ("one", "two"):
        np.savez(name, x=np.random.RandomState(0).rand(60, 2), y=np.arange(60) % 2, domain=np.arange(60) % 3)
    flags = ["--datasets", "arrays:one.npz", "arrays:two.npz", "--algorithms", "LogisticRegression", "ERM", "IRM"]
    cli("sweep", "launch", *TINY[2:], *flags, "--steps", 101, "--test_envs", 0, "--command_launcher", "dummy")
    sweep = SweepFolder("out")
    folders = {(job.dataset, job.algorithm): sweep.run(job.id) for job in sweep.planned_jobs().values()}

    def seconds_left(dataset, algorithm, seconds, pace):
        folder = folders[dataset, algorithm]
        folder.path.mkdir(exist_ok=True)
        folder.start_anew({}, {})
        folder.write_progress(1, seconds, pace)
        if not pace:
            folder.mark_done()
        return status.summarise(sweep)["seconds_left"]

    assert seconds_left("one", "LogisticRegression", 50, None) is None  # a fit says nothing about a step
    assert seconds_left("one", "ERM", 9, 1) == 50 + 100 + 3 * 101
    assert seconds_left("two", "ERM", 9, 10) == 50 + (100 + 101) * (1 + 10)


def test_the_time_left_is_said_again_only_if_it_has_changed_much():
    cases = {(30, -1e9): False, (90, -1e9): True, (1000, 600): False, (2000, 600): True, (20, 600): True}
    assert {case: time_left._is_news(*case) for case in cases} == cases


@pytest.mark.parametrize(
    ("has_bf16", "hparams", "precision", "expected"),
    [
        (True, '{"resnet18": true}', "fp32", ["has bf16"]),
        (True, '{"resnet18": true}', "bf16", []),
        (True, '{"resnet18": true, "freeze_backbone": true}', "fp32", []),
        (True, '{"backbone": "mlp", "image_size": 28}', "fp32", []),
        (False, '{"resnet18": true}', "fp32", []),
        (False, '{"resnet18": true}', "bf16", ["emulates bf16"]),
    ],
)
def test_bf16_is_pointed_out_where_it_pays(cli, pacs, monkeypatch, has_bf16, hparams, precision, expected):
    monkeypatch.setattr(device, "cpu_has_bf16", lambda: has_bf16)
    flags = ["--datasets", "PACS", "--data_dir", "data", "--algorithms", "ERM", "--n_hparams", 1, "--n_trials", 1]
    result = cli(
        "sweep", "launch", *flags, "--hparams", hparams, "--precision", precision, "--output_dir", "out", "--dry_run"
    )
    assert re.findall(r"\w+s bf16", result.err) == expected


def test_the_cpus_bf16_is_what_linux_says():
    assert device.cpu_has_bf16() == ("bf16" in Path("/proc/cpuinfo").read_text())
