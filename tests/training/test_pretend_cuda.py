"""The CUDA path on a pretend device. It computes on the CPU, so the numbers must be the CPU's."""

from pathlib import Path

import numpy as np
import pytest
import torch

import domainbed_drm as dg
from domainbed_drm.algorithms import ERM
from domainbed_drm.core.registry import ADAPTERS, HOOKS, LOGGING_HOOKS
from domainbed_drm.runtime import gpu
from domainbed_drm.testing import machine
from helpers import INLINE, ON_ANY_BACKBONE, TINY, make_images, records, train
from pretend_cuda import pretend_cuda

RESNET = {"backbone": "timm/test_resnet", "backbone_weights": "random", "freeze_bn": False, "batch_size": 2}


def agrees_and_resumes(**options):
    options = {"steps": 3, "hparams": {"backbone": "mlp", "batch_size": 4}} | options
    train("cpu", device="cpu", **options)
    with pretend_cuda():
        assert not train("gpu", device="cuda", pause_at=0, **options)
        assert train("gpu", device="cuda", **options)
    assert "Resuming" in (Path("gpu") / "out.txt").read_text()
    for on_cpu, on_gpu in zip(records("cpu"), records("gpu"), strict=True):
        assert on_gpu["mem_gb"] > 0 and on_gpu["variants"] == on_cpu["variants"]
        assert on_gpu["diagnostics"]["entropy"] == pytest.approx(on_cpu["diagnostics"]["entropy"], abs=1e-4)


@pytest.mark.parametrize("algorithm", ON_ANY_BACKBONE)
def test_every_algorithm(algorithm):
    agrees_and_resumes(algorithm=algorithm)


@pytest.mark.parametrize("algorithm", ["MIRO", "DRM_MIRO"])
def test_miro_with_every_hook_and_adapter(algorithm, monkeypatch):
    monkeypatch.setattr("domainbed_drm.hooks.swad.STATISTICS_BATCHES", 2)
    adapters = [name for name in ADAPTERS if name != "retrain" or "DRM" in algorithm]
    hooks = [name for name in HOOKS if name not in LOGGING_HOOKS]
    hparams = RESNET | {"sma_start": 1, "swad_frequency": 1, "t3a_supports": 5, "tent_lr_factor": 1, "tent_steps": 1}
    hparams |= {"retrain_threshold": 0.1, "retrain_lr_factor": 1} if "retrain" in adapters else {}
    add_ons = {"hooks": tuple(hooks), "adapters": tuple(adapters), "target_labels": (2,)}
    agrees_and_resumes(algorithm=algorithm, hparams=hparams, steps=2, **add_ons)


@pytest.mark.parametrize(
    "hparams",
    [
        {"backbone": "mlp"},
        {"backbone": "mlp", "batched_augmentation": True},
        RESNET | {"freeze_backbone": True, "freeze_bn": True},
    ],
)
def test_images_and_predictions(cli, hparams):
    make_images("data", "abc")
    agrees_and_resumes(dataset="folder:data", algorithm="DRM", hparams=hparams | {"batch_size": 2, "image_size": 28})
    predict = ["predict", "--model", "gpu/model.pkl", "data/a", "--adapt_to", "data/a", "--device"]
    with pretend_cuda():
        on_gpu = cli(*predict, "cuda").out
    assert on_gpu == cli(*predict, "cpu").out


def test_a_table_and_the_evaluation_of_its_sweep(cli):
    x = np.where(np.eye(30, 3), np.nan, np.random.RandomState(0).rand(30, 3))
    np.savez("own.npz", x=x, y=np.arange(30) % 2, domain=np.arange(30) // 10)
    with pretend_cuda():
        flags = [
            "--datasets",
            "arrays:own.npz",
            "--algorithms",
            "DRM",
            "--test_envs",
            0,
            "--n_hparams",
            2,
            "--shared_start",
        ]
        cli("sweep", "launch", *TINY[2:], *flags, *INLINE, "--device", "cuda")
        table = cli(
            "sweep", "evaluate", "--output_dir", "out", "--ensembles", "eoa", "diwa", *INLINE, "--device", "cuda"
        ).out
    assert "DRM+diwa" in table and "DRM+eoa" in table


@pytest.mark.parametrize(
    ("slip", "message"),
    [(lambda logits: logits + torch.zeros(2), "same device"), (lambda logits: logits.detach().numpy(), "to numpy")],
)
def test_it_catches_a_misplaced_tensor(slip, message):
    @dg.register_algorithm
    class Slips(ERM):
        def predict(self, x):
            slip(logits := super().predict(x))
            return logits

    assert train("cpu", algorithm="Slips", steps=1)
    with pretend_cuda(), pytest.raises((RuntimeError, TypeError), match=message):
        train("gpu", algorithm="Slips", device="cuda")


@pytest.mark.slow
def test_check_machine(cli, monkeypatch):
    monkeypatch.setattr(machine, "SECONDS_TIMED", 0)
    with pretend_cuda():
        findings = machine.check_device("cuda")
    assert [problem for _, problem in findings] == [""] * 4 and "a second on a pretend GPU" in findings[-1][0]
    report = cli("check", "machine").out
    assert report.count("  ok  ") == 5 and "steps a second" in report and str(Path.cwd()) not in report

    Path("file").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "63")
    report = cli("check", "machine", "--cache_dir", "file", expect=1).out
    assert "FAILED  locks work in the cache folder" in report and "GPU 63\n  FAILED  runs a kernel" in report


def test_a_card_that_is_too_old_is_told_which_build_to_install(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", no_kernel)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_120", "compute_120"])
    with pretend_cuda(), pytest.raises(dg.InputError, match=r"sm_70.* built for sm_75 to sm_120.* an earlier CUDA"):
        gpu.require_gpu()
