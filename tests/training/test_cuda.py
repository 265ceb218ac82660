import json

import pytest
import torch

from domainbed_drm import load_model
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.datasets.images.augmentation import Augmentation
from domainbed_drm.training.run import Run
from helpers import ON_ANY_BACKBONE, TINY, StopAt, make_images, records, run_folders, train

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("algorithm", ON_ANY_BACKBONE)
def test_a_gpu_agrees_with_the_cpu_and_resumes(algorithm):
    options = {"algorithm": algorithm, "hparams": {"batch_size": 8}, "steps": 4}
    train("cpu", device="cpu", **options)
    assert not train("gpu", StopAt(8), device="cuda", **options)
    assert train("gpu", device="cuda", **options)
    for cpu, gpu in zip(records("cpu"), records("gpu"), strict=True):
        assert gpu["diagnostics"]["entropy"] == pytest.approx(cpu["diagnostics"]["entropy"], abs=0.05)
        assert gpu["mem_gb"] > 0
    assert load_model("gpu").predict(torch.zeros(1, 3, 28, 28)).device.type == "cpu"


def test_images_reach_the_gpu_as_they_reach_the_cpu():
    make_images("data", count=6)
    options = {"dataset": "folder:data", "hparams": {"backbone": "mlp", "batch_size": 4}, "loader_workers": 2}
    for device in ("cpu", "cuda"):
        train(device, device=device, **options)
    assert [r["loss"] for r in records("cuda")] == pytest.approx([r["loss"] for r in records("cpu")], abs=0.02)


def test_a_sweep_on_real_gpus(cli):
    cli("sweep", "launch", *TINY, "--command_launcher", "multi_gpu", "--jobs_per_gpu", "auto")
    assert [records(folder)[-1]["mem_gb"] > 0 for folder in run_folders()] == [True] * 12
    assert json.loads(cli("sweep", "status", "--output_dir", "out", "--format", "json").out)["done"] == 12


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
@pytest.mark.parametrize("algorithm", ["DRM", "Mixup"])
def test_precisions_and_cuda_graphs_stay_close_to_the_default(algorithm, precision):
    options = {"algorithm": algorithm, "hparams": {"batch_size": 8}, "device": "cuda"}
    train("usual", **options)
    train("fast", precision=precision, compile=True, **options)
    assert records("fast")[0]["compiled"]
    assert [r["loss"] for r in records("fast")] == pytest.approx([r["loss"] for r in records("usual")], abs=0.1)


@pytest.mark.parametrize("algorithm", ON_ANY_BACKBONE)
def test_a_step_makes_no_host_synchronisation(algorithm):
    with Run(RunSpec(algorithm=algorithm, device="cuda")) as run:
        batches = run.batches(range(4))
        run.algorithm.update(*next(batches))
        torch.cuda.set_sync_debug_mode("error")
        try:
            losses = [loss for batch in batches for loss in run.algorithm.update(*batch).values()]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert losses and all(loss.is_cuda for loss in losses)


def test_batched_augmentation_on_the_gpu_is_that_on_the_cpu():
    pixels, drawn = torch.randint(256, (16, 3, 32, 32), dtype=torch.uint8), Augmentation.drawn(0, 0, 16)
    torch.testing.assert_close(drawn.apply(pixels.cuda()).cpu(), drawn.apply(pixels), atol=0.05, rtol=0)


def test_hooks_and_adapters_on_the_gpu_agree_with_the_cpu_and_resume():
    options = {"algorithm": "DRM", "dataset": "ColoredDigits", "hooks": ("sma",), "adapters": ("t3a",)}
    options["hparams"] = {"backbone": "mlp", "sma_start": 2}
    train("cpu", device="cpu", **options)
    assert not train("gpu", StopAt(8), device="cuda", **options)
    assert train("gpu", device="cuda", **options)
    for name in ("sma", "t3a"):
        assert records("gpu")[-1]["variants"][name] == pytest.approx(records("cpu")[-1]["variants"][name], abs=0.05)
