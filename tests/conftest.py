import gc
import os
import runpy
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from domainbed_drm.core.plugins import loading as plugins
from domainbed_drm.core.registry import REGISTRIES
from helpers import ROOT, SHARED, Result, has_traceback, unavailable

torch.set_num_threads(1)  # two test processes share the cores
# For the processes that tests start, whose idle threads would otherwise spin on the other test's core.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
        if item.get_closest_marker("domainbed") and not os.environ.get("DOMAINBED_DIR"):
            item.add_marker(pytest.mark.skip(reason="DOMAINBED_DIR doesn't name a clone of DomainBed"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through torch and pandas, for half a second


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(test.longrepr[2].removeprefix("Skipped: ") for test in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.line(f"Skipped {count}: {reason}")


@pytest.fixture(autouse=True)
def isolation(tmp_path, monkeypatch, request):
    """Each test has its own working folder, cache and registries. Only CUDA tests see a GPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOMAINBED_DRM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(plugins, "_loaded", {})
    for registry in REGISTRIES.values():
        monkeypatch.setattr(registry, "_added", {})
    if torch.cuda.is_available() and not request.node.get_closest_marker("cuda"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    yield
    files = {str(file) for plugin in plugins._loaded.values() for file in [*plugin.texts][:1]}
    for name, module in list(sys.modules.items()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        if file in files or file.startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def cli(capfd):
    """Runs `python -m domainbed_drm WORDS` in this process, which spares it the import of torch."""
    from domainbed_drm.cli.main import main

    def run(*words, expect=0):
        capfd.readouterr()
        result = Result(main([str(word) for word in words]), *capfd.readouterr())
        assert result.status == expect, result.err
        assert not has_traceback(result.err), result.err
        return result

    return run


@pytest.fixture
def refused(cli):
    """The one message with which a command exits with 2."""

    def run(*words):
        result = cli(*words, expect=2)
        (message,) = [line for line in result.err.splitlines() if line.startswith("error: ")]
        assert result.out == ""
        return message

    return run


@pytest.fixture
def few_digits(monkeypatch):
    """ColoredDigits without its shifted copies, in this process: a ninth as much to evaluate."""
    monkeypatch.setattr("domainbed_drm.datasets.digits._SHIFTS", [(0, 0)])


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        unavailable(f"the reference data in {SHARED} is absent")
    return SHARED


@pytest.fixture
def pacs(shared):
    """A writable copy of three images of two classes from each PACS domain, in data/PACS."""
    root = Path("data/PACS").absolute()
    for domain in (shared / "data/pacs_sample").iterdir():
        for name in ("dog", "house"):
            (root / domain.name / name).mkdir(parents=True)
            for image in sorted((domain / name).iterdir())[:3]:
                shutil.copyfile(image, root / domain.name / name / image.name)
    return root


@pytest.fixture(scope="session")
def resnet18():
    """The name of a small pretrained backbone, whose weights are at hand."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except Exception as error:
        unavailable(f"the weights of timm/resnet18.a1_in1k can't be had: {error}")
    return "timm/resnet18.a1_in1k"


@pytest.fixture
def clone(monkeypatch):
    from domainbed_drm.compat.clone import domainbed_module

    folder = os.path.abspath(os.path.join(ROOT, os.environ["DOMAINBED_DIR"]))
    monkeypatch.setenv("PYTHONPATH", folder)
    sys.path.insert(0, folder)
    return domainbed_module


@pytest.fixture(scope="session")
def inputs(shared, tmp_path_factory):
    """A folder of small files that have been misread or refused. Tests must not change it."""
    folder = tmp_path_factory.mktemp("inputs")
    subprocess.run([sys.executable, shared / "make_inputs.py", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def cases(shared, tmp_path_factory):
    """A folder for each input that a public project or a bug report has shown."""
    folder = tmp_path_factory.mktemp("cases")
    for build in runpy.run_path(str(shared / "make_cases.py"))["CASES"]:
        build(folder / build.__name__)
    return folder
