import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from domainbed_drm import load_model, register_selector
from domainbed_drm.algorithms import Selector
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.registry import ALGORITHMS, SELECTORS
from helpers import MLP, ROOT, TINY, outcome, records, run_folders, status_counts, train, weights

BASELINE, SELECTOR = ROOT / "algorithms/spectral_decoupling.py", ROOT / "algorithms/confidence_selector.py"
LAUNCHER = """
from domainbed_drm import register_launcher
from domainbed_drm.sweep import JobEnd, Launcher
from domainbed_drm.train import main

@register_launcher("in_turn")
class InTurn(Launcher):
    def run(self, jobs):
        for job in jobs:
            yield JobEnd(job, "it failed" if job.test_envs == (2,) or main(job.command[3:]) else "")
"""


def test_the_examples_reach_the_workers_and_the_tables_need_none_of_them(cli, monkeypatch):
    Path("recipes").mkdir()
    shutil.copyfile(BASELINE, "recipes/my method (v2).txt")
    plugins = ["my method (v2).txt", str(SELECTOR), str(ROOT / "datasets/rotated_moons.py")]
    Path("recipes/r.toml").write_text(f"plugin = {json.dumps(plugins)}\nalgorithms = ['Decoupled', 'DRM']")
    flags = ["sweep", "launch", *TINY[2:], "--recipe", "recipes/r.toml", "--datasets", "RotatedMoons", "--workers", 1]
    cli(*flags, "--steps", 101)

    ended = subprocess.run(
        [sys.executable, "-m", "domainbed_drm.collect_results", "--input_dir", "out", "--format", "json"],
        capture_output=True,
    )
    means = {(row["algorithm"], row["variant"], row["test_env"]): row["mean"] for row in json.loads(ended.stdout)}
    assert means["Decoupled", "", "20"] > 85 and means["DRM", "maxp-batch-g5", "20"] > 70
    hashes = {records(folder)[0]["args"]["algorithm"]: records(folder)[0]["plugins"] for folder in run_folders()}
    assert "my method (v2).txt" in hashes["Decoupled"].keys() - hashes["DRM"].keys()

    with open("recipes/my method (v2).txt", "a") as file:
        file.write("EDITED = True\n")
    assert "3 runs of other code (algorithm:Decoupled)" in cli(*flags, "--steps", 101, expect=2).err


def test_the_example_baseline_is_fit_and_listed(cli):
    assert cli("check", "algorithm", "Decoupled", "--plugin", BASELINE).out.count("  ok  ") == 7
    assert "ERM with a penalty on large logits" in cli("list", "algorithms").out
    assert ["logit_penalty", "0.1", "1e-05", "to", "0.1"] in [
        line.split() for line in cli("list", "Decoupled").out.splitlines()
    ]
    assert all(name in cli("list").out for name in ("WILDSFMoW", "l2sm", "multi_gpu"))
    assert "0 = clip" in cli("list", "DomainNet").out


def test_a_launcher_from_a_module(cli):
    Path("my_launcher.py").write_text(LAUNCHER)
    sys.path.insert(0, str(Path.cwd()))
    result = cli(
        "sweep",
        "launch",
        *TINY,
        "--algorithms",
        "ERM",
        "--plugin",
        "my_launcher",
        "--command_launcher",
        "in_turn",
        expect=1,
    )
    assert "2 done, 1 failed" in result.err
    assert "1 job failed: it failed" in cli("sweep", "status", "--output_dir", "out").out


def test_an_installed_package_needs_no_flag(cli):
    shutil.copytree(ROOT / "algorithms/example_package", "package")
    install = ["install", "--no-deps", "--no-index", "--no-build-isolation", "--target", "site", "./package"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    sys.path.append(str(Path("site").absolute()))
    cli("train", "--algorithm", "WorstDomain", "--dataset", "Debug28", "--steps", 1, "--hparams", MLP)
    assert list(records("train_output")[0]["plugins"]) == ["algorithm:WorstDomain", "worst_domain"]


@pytest.mark.parametrize(
    ("last_line", "cause"),
    [("import nothing_like_it", "No module named"), ("def f(:", "SyntaxError"), ("exit(3)", "SystemExit")],
)
def test_a_plugin_that_fails_to_import(refused, last_line, cause):
    source = BASELINE.read_text()
    Path("broken.py").write_text(source + last_line)
    message = refused("list", "--plugin", "broken.py")
    assert f"broken.py, line {len(source.splitlines()) + 1}" in message and cause in message
    assert "Decoupled" not in ALGORITHMS


def test_load_model_imports_no_plugin(cli):
    cli(
        "train",
        "--algorithm",
        "Decoupled",
        "--plugin",
        BASELINE,
        "--dataset",
        "Debug28",
        "--steps",
        1,
        "--hparams",
        MLP,
    )
    assert type(load_model("train_output").algorithm).__name__ == "Decoupled"
    ALGORITHMS.remove("Decoupled")
    with pytest.raises(InputError, match="needs the algorithm 'Decoupled'"):
        load_model("train_output")


def test_a_selector_changes_no_training_and_models_load_with_or_without_it():
    options = {"algorithm": "DRM", "dataset": "Debug28", "hparams": {"backbone": "mlp"}}
    train("without", **options)

    @register_selector("type")
    class Meddler(Selector):
        def __init__(self, *args):
            super().__init__(*args)
            self.register_buffer("noise", torch.rand(2))

        def observe(self, features):
            self.noise += torch.rand(2)
            features[0].zero_()

        def forward(self, features, head_logits):
            return self.noise[:, None].expand(head_logits.shape[:2])

    train("with", **options)
    assert all(torch.equal(value, weights("with")[name]) for name, value in weights("without").items())
    assert outcome("with")[-1]["variants"].keys() - outcome("without")[-1]["variants"].keys() >= {
        "type-sample",
        "type-batch-g1",
    }
    assert "type" not in load_model("without").selectors.named()
    SELECTORS.remove("type")
    assert list(load_model("with").selectors.named()) == ["pem", "csm", "l2sm", "nnm"]


QUEUE = """
import json, time
from dataclasses import dataclass
from domainbed_drm import register_launcher
from domainbed_drm.core.spec.options import NAME, option
from domainbed_drm.sweep import Launcher, SweepOptions

@dataclass(frozen=True, kw_only=True)
class Options(SweepOptions):
    queue_name: str = option("short", NAME, "the queue to use")

@register_launcher("tray")
class Tray(Launcher):
    OPTIONS, waits = Options, False

    def run(self, jobs):
        with open(f"{self.options.output_dir}/{self.options.queue_name}.tray", "w") as file:
            json.dump({job.id: time.time() for job in jobs}, file)

    @classmethod
    def queued(cls, output_dir):
        return {id: since for tray in output_dir.glob("*.tray") for id, since in json.loads(tray.read_text()).items()}

    @classmethod
    def cancel(cls, output_dir):
        return len([tray.unlink() for tray in output_dir.glob("*.tray")])
"""


def test_a_launcher_owns_its_options_and_its_queue(cli):
    Path("tray.py").write_text(QUEUE)
    Path("r.toml").write_text("plugin = 'tray.py'\nqueue_name = 'long'\nslurm_time = 60")
    flags = ["sweep", "launch", *TINY, "--algorithms", "ERM", "--recipe", "r.toml", "--command_launcher", "tray"]
    cli(*flags)
    cli(*flags, "--queue-name", "night")
    assert sorted(file.stem for file in Path("out").glob("*.tray")) == ["long", "night"]
    assert status_counts(cli) == {"queued": 3}
    assert "Cancelled 2 Tray tasks" in cli("sweep", "cancel", "--output_dir", "out", "--plugin", "tray.py").err
    assert status_counts(cli) == {"not_launched": 3}
