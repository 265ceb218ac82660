"""Our algorithms in the real DomainBed and its algorithms here, at commit b93c22a. DOMAINBED_DIR names the clone."""

import json
import re
import sys
from pathlib import Path

import pytest

from domainbed_drm.compat import __main__ as command
from helpers import MLP, ROOT, TINY, StopAt, finish, outcome, records, run_folders, search_space, spawn, train

# Why each of the others fails on a CPU is in docs/domainbed.md.
DO_NOT_RUN = {"TRM", "RDM", "Fishr"}
needs_clone = pytest.mark.domainbed


def test_without_a_clone_a_message_says_what_to_do(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "domainbed", None)
    assert "PYTHONPATH" in refused("train", "--algorithm", "domainbed:NotYetLoaded")


def test_its_script_keeps_its_variables_and_its_exit_status():
    Path("domainbed/scripts").mkdir(parents=True)
    script = "import argparse, sys, weakref\nloader = argparse.ArgumentParser()\nloader.parse_args()\n"
    Path("domainbed/scripts/train.py").write_text(script + "sys.loader = weakref.ref(loader)")
    program = """
import gc, sys
import domainbed_drm.compat.__main__ as command
command.install = lambda plugins: None
statuses = [command.main(["train", *flags]) for flags in (["--help"], ["--unknown"], [])]
gc.collect()
print(statuses, sys.loader() is not None)
"""
    Path("program.py").write_text(program)
    result = finish(spawn("program"))
    assert result.out.endswith("[0, 2, 0] True\n") and "plugin" not in result.err


def test_an_exit_with_words_inside_its_script_gives_one_message(monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(command, "install", lambda plugins: None)
    monkeypatch.setattr(command.runpy, "run_module", lambda *args, **options: sys.exit("no data"))
    assert command.main(["train"]) == 1
    assert "sys.exit('no data')" in capfd.readouterr().err


@needs_clone
def test_its_collector_prints_our_numbers_for_our_sweep(cli, clone):
    flags = ["--algorithms", "ERM", "DRM", "--n_hparams", 3, "--n_trials", 2, "--steps", 5, "--checkpoint_freq", 2]
    flags += ["--datasets", "Debug28", "Debug224", "--hparams", '{"backbone": "mlp", "batch_size": 2}']
    ours = cli("sweep", "launch", *TINY, *flags, "--no_single_test_envs").out
    theirs = finish(spawn("domainbed_drm.compat", "collect_results", "--input_dir", "out")).out

    def numbers(text):
        return [
            re.findall(r"\d+\.\d", line)
            for line in text.splitlines()
            if re.match(r"ERM|DRM(?! \((pem-batch|mix))", line)
        ]

    # Under each of three rules, two algorithms in each dataset's table and in that of the averages.
    assert numbers(ours) == numbers(theirs) and len(numbers(ours)) == 18


@needs_clone
@pytest.mark.parametrize(("launcher", "algorithm"), [("local", "DRM_CORAL"), ("multi_gpu", "Decoupled")])
def test_our_algorithms_in_its_sweep(cli, clone, monkeypatch, launcher, algorithm):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "8,9")
    flags = [*TINY, "--algorithms", algorithm, "--data_dir", ".", "--command_launcher", launcher]
    flags += [
        "--hparams",
        '{"batch_size": 4}',
        "--n_hparams_from",
        1,
        "--n_hparams",
        2,
        "--plugin",
        ROOT / "algorithms/spectral_decoupling.py",
    ]
    finish(spawn("domainbed_drm.compat", "sweep", "launch", *flags))
    assert len(list(Path("out").glob("*/done"))) == 3
    record = records(run_folders()[0])[-1]
    assert "format_version" not in record
    drawn = (
        search_space(algorithm, "Debug28").values(clone("lib.misc").seed_hash(1, 0)) if launcher == "local" else None
    )
    assert record["hparams"]["mmd_gamma"] == drawn["mmd_gamma"] if drawn else record["hparams"]["logit_penalty"] < 0.1
    assert len(cli("collect_results", "--input_dir", "out", "--format", "csv").rows) == 8


@needs_clone
def test_a_batch_that_would_hang_its_loader_is_refused(clone):
    process = spawn("domainbed_drm.compat", "train", "--dataset", "Debug28", "--algorithm", "DRM")
    assert "batch_size 64" in finish(process, expect=2).err


@needs_clone
def test_install_adds_and_never_replaces(clone):
    program = """
import json
from domainbed_drm.compat import install
from domainbed import algorithms, hparams_registry
before = dict(vars(algorithms)), hparams_registry.random_hparams("IRM", "PACS", 1)
install()
print(json.dumps(install()))
assert all(getattr(algorithms, name) is value for name, value in before[0].items())
assert hparams_registry.random_hparams("IRM", "PACS", 1) == before[1]
assert algorithms.ALGORITHMS.count("DRM") == 1
assert hparams_registry.default_hparams("DRM", "PACS").items() > hparams_registry.default_hparams("ERM", "PACS").items()
assert hparams_registry.default_hparams("ERM", "ColoredDigits")["lr"] == 1e-3
"""
    Path("script.py").write_text(program)
    assert json.loads(finish(spawn("script")).out) == [
        "MIRO",
        "DRM",
        "DRM_CORAL",
        "DRM_MIRO",
        "DRM_Separate",
        "DRM_Pooled",
        "DRM_Residual",
        "ERM_Gray",
    ]


@needs_clone
def test_a_borrowed_algorithm_has_its_own_space_and_our_defaults(clone, refused, caplog):
    theirs = clone("hparams_registry").random_hparams("ARM", "PACS", 4)
    assert (
        search_space("domainbed:ARM", "PACS").values(4).items()
        >= (theirs | {"resnet50_augmix": False, "freeze_bn": True}).items()
    )
    assert "can't honour" in refused(
        "sweep", "launch", *TINY, "--algorithms", "ERM", "domainbed:Fish", "--hparams", MLP
    )
    assert "Did you mean Fish" in refused("train", "--algorithm", "domainbed:fish")

    options = {"algorithm": "domainbed:Fish", "hparams": {"batch_size": 2}, "steps": 3, "save_interval": 0}
    train("whole", **options)
    assert not train("run", StopAt(7), **options)
    assert train("run", **options)
    assert "starts again from step 0" in caplog.text
    assert outcome("run") == outcome("whole")


@needs_clone
def test_which_of_its_algorithms_run(clone):
    failing = {}
    for name in clone("algorithms").ALGORITHMS:
        try:
            train(name, algorithm=f"domainbed:{name}", hparams={"batch_size": 4}, steps=3, checkpoint_freq=5)
        except Exception as error:
            failing[name] = repr(error)[:200]
    assert set(failing) == DO_NOT_RUN, failing
