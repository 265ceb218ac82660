import importlib
import json
import os
import sys
import textwrap
import threading
from itertools import product
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from nbclient import NotebookClient

import domainbed_drm as dg
from domainbed_drm.algorithms import ERM
from domainbed_drm.results.tables import TABLES
from helpers import ROOT, build, is_alive, outcome, records, run_folders, spawn, wait_until, workers_of

QUICK = {"datasets": ["Debug28"], "n_hparams": 1, "n_trials": 1, "steps": 2, "single_test_envs": True}
QUICK |= {"hparams": {"backbone": "mlp"}, "workers": 1, "output_dir": "out"}
CELLS = [
    """
import copy
import torch
import domainbed_drm as dg
from domainbed_drm.algorithms import ERM
""",
    """
MARK = 7.0

@dg.register_algorithm
class Marked(ERM):
    def update(self, minibatches, unlabeled=None):
        return super().update(minibatches) | {"mark": MARK}

class Start(dg.Hook):
    def __init__(self, algorithm, hparams):
        super().__init__(algorithm, hparams)
        self.first = copy.deepcopy(algorithm)

    def models(self):
        return {"start": self.first}

@dg.register_adapter("same")
class Same(dg.Adapter):
    pass
""",
    f"""
results = dg.run_sweep(algorithms=["ERM", Marked], hooks=[Start], adapters=["same"], **{QUICK!r})
results.table("benchmark", selection="training_domain").to_csv("table.csv")
""",
]


class Headless(dg.Algorithm):
    pass


def test_classes_from_a_notebook_train_in_the_workers(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    edited = CELLS[1].replace("7.0", "8.0")
    attempt = f"try:{textwrap.indent(CELLS[2], ' ')}except dg.InputError as error:\n print(error)"
    cells = [*CELLS, "# Run again.\n" + CELLS[1], CELLS[2], edited, attempt]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, timeout=300, kernel_name="python3").execute()
    table = pd.read_csv("table.csv", keep_default_na=False)
    assert set(zip(table.algorithm, table.variant, strict=True)) == set(
        product(["ERM", "Marked"], ["", "start", "same"])
    )
    found = dg.load_results("out").records
    assert set(found[found.algorithm == "Marked"].mark) == {7.0}
    again, after_edit = ("".join(output.get("text", "") for output in notebook.cells[n].outputs) for n in (4, 6))
    assert "6 done" in again and "source of" not in again
    assert "3 runs of other code (algorithm:Marked)" in after_edit


@pytest.mark.slow
def test_python_and_the_command_line_give_one_table_and_survive_a_kill(cli, shared):
    options = {"datasets": ["ColoredMNIST"], "algorithms": ["ERM", "DRM"], "hooks": ["sma"], "adapters": ["t3a"]}
    options |= {"data_dir": str(shared / "data"), "steps": 21, "checkpoint_freq": 10, "holdout_fraction": 0.05}
    options |= {"n_hparams": 1, "n_trials": 1, "single_test_envs": True, "eval": "selected", "save_interval": 0}
    options |= {"test_envs": [0], "workers": 1}
    hparams = {"backbone": "mlp", "sma_start": 5, "t3a_supports": -1}
    lines = [f"{key} = {json.dumps(value)}" for key, value in options.items()]
    Path("recipe.toml").write_text("\n".join(lines))
    flags = ["launch", "--recipe", "recipe.toml", "--output_dir", "killed", "--skip_confirmation"]
    flags += ["--hparams", json.dumps(hparams)]
    launcher = spawn("domainbed_drm.sweep", *flags)
    wait_until(lambda: list(Path("killed").glob("*/checkpoint.pt")))
    workers = workers_of(launcher)
    assert workers
    launcher.kill()
    launcher.communicate()
    wait_until(lambda: not any(map(is_alive, workers)))
    printed = cli("sweep", *flags).out
    assert any("Resuming after" in log.read_text() for log in Path("killed").glob("*/out.txt"))

    results = dg.run_sweep(output_dir=Path("whole"), hparams=hparams, **options)
    assert len(run_folders("whole")) == 2
    assert all(outcome(folder) == outcome(Path("killed", folder.name)) for folder in run_folders("whole"))
    assert str(results).partition("\n\n")[0] in printed and "DRM+t3a *" in printed and "ERM+sma " in printed
    as_csv = cli("collect_results", "--input_dir", "killed", "--format", "csv").out
    assert results.table().to_csv(index=False) == as_csv


def test_one_run_its_records_and_every_table(cli):
    stream = torch.get_rng_state()
    options = {"dataset": "Debug28", "steps": 3, "hparams": {"backbone": "mlp", "lr": np.float64(0.01)}}
    Path("out").mkdir()
    for algorithm, test_envs in product([ERM, "DRM"], [[0], (1, 2)]):
        results = dg.train_run(
            algorithm=algorithm, test_envs=test_envs, output_dir=f"out/{len(os.listdir('out'))}", **options
        )
    assert torch.equal(stream, torch.get_rng_state())
    frame = results.records
    assert frame[["algorithm", "test_envs", "step", "hparams.lr"]].values.tolist() == [
        ["DRM", (1, 2), s, 0.01] for s in (0, 2)
    ]
    assert frame["variants.uniform.env1_in_acc"].tolist() == [
        r["variants"]["uniform"]["env1_in_acc"] for r in records("out/3")
    ]

    cli("collect_results", "--input_dir", "out", "--pack", "pack")
    for name in TABLES:
        rows = json.loads(cli("collect_results", "--input_dir", "out", "--table", name, "--format", "json").out)
        if name == "gains":  # it needs every domain held out
            assert not rows and dg.load_results("pack").table(name).empty
            continue
        assert rows
        pd.testing.assert_frame_equal(dg.load_results("pack").table(name), pd.DataFrame(rows))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: dg.run_sweep(**QUICK, n_trails=2), "Did you mean n_trials"),
        (lambda: dg.run_sweep(**QUICK | {"steps": 2.5}), "steps must be a whole number"),
        (lambda: dg.run_sweep(**QUICK | {"hparams": [1]}), "JSON object"),
        (lambda: dg.run_sweep(**QUICK, algorithms=[list]), "has no update"),
        (lambda: dg.run_sweep(**QUICK, algorithms=[build("ERM")]), "algorithms must be a name"),
        (lambda: dg.run_sweep(**QUICK, algorithms=[type("Twin", (ERM,), {}) for _ in "ab"]), "2 different classes"),
        (lambda: dg.run_sweep(**QUICK, algorithms=[Headless], adapters=["t3a"]), "has no `classifier`"),
        (lambda: dg.run_sweep(datasets="Debug28"), "output_dir is required"),
        (lambda: dg.train_run(algorithms=["ERM"]), "Did you mean algorithm"),
        (lambda: dg.train_run(test_envs=[7]), "out of range"),
        (lambda: dg.load_results(), "one or more"),
        (lambda: dg.load_results("nowhere"), "can't read the input folder"),
        (lambda: dg.load_results(ROOT / "tests/stored/1/out").table("bench"), "Did you mean benchmark"),
        (lambda: dg.load_results(ROOT / "tests/stored/1/out").table(selection="best"), "selection must be one of"),
        (lambda: dg.load_results(ROOT / "tests/stored/1/out").table(metric="f1"), "unknown metric"),
    ],
)
def test_bad_input_raises_and_changes_nothing(call, cause):
    with pytest.raises(dg.InputError, match=cause):
        call()
    assert not list(Path().iterdir())


def test_a_class_that_cannot_reach_its_jobs_is_refused_before_any_is_queued():
    class Locked(ERM):
        lock = threading.Lock()

    with pytest.raises(dg.InputError, match="Locked can't be sent to the workers"):
        dg.run_sweep(algorithms=[Locked], **QUICK)
    for launcher in ("slurm", "dummy"):
        with pytest.raises(dg.InputError, match="would not know Locked"):
            dg.run_sweep(algorithms=[Locked], command_launcher=launcher, **QUICK)
    assert not list(Path().iterdir())


def test_a_failure_raises_with_its_cause():
    class Fails(ERM):
        def update(self, minibatches, unlabeled=None):
            raise KeyError("oops")

    with pytest.raises(dg.Unfinished, match=r"3 done, 3 failed, 0 left.*KeyError: 'oops'"):
        dg.run_sweep(algorithms=[Fails, "ERM"], retries=0, **QUICK)


MODULE = """
from types import SimpleNamespace
from domainbed_drm import register_algorithm
from domainbed_drm.algorithms import ERM

import my_settings

settings = SimpleNamespace(mark=1.0)

@register_algorithm
class Marked(ERM):
    def update(self, minibatches, unlabeled=None):
        return super().update(minibatches) | {"mark": settings.mark * my_settings.scale()}
"""


def test_a_modules_class_trains_as_it_is_in_memory_and_may_be_reloaded(monkeypatch):
    Path("my_methods.py").write_text(MODULE)
    Path("my_settings.py").write_text("SCALE = 1\ndef scale(): return SCALE")
    monkeypatch.syspath_prepend(Path.cwd())
    module = importlib.import_module("my_methods")
    module.settings.mark, module.my_settings.SCALE = 0.5, 4
    assert set(dg.run_sweep(algorithms=[module.Marked], **QUICK).records.mark) == {2.0}
    one = {"algorithm": "Marked", "dataset": "Debug28", "steps": 1, "hparams": QUICK["hparams"], "output_dir": "one"}
    dg.train_run(**one)
    dg.run_sweep(algorithms=[module.Marked], **QUICK)
    importlib.reload(module)
    for call in (lambda: dg.run_sweep(algorithms=[module.Marked], **QUICK), lambda: dg.train_run(**one)):
        with pytest.raises(dg.InputError, match="other code"):
            call()
