"""What makes runs faster must change no result, or else be recorded."""

import functools
import importlib
import os
import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision import transforms
from torchvision.transforms import functional

from domainbed_drm import register_algorithm
from domainbed_drm.algorithms import ERM
from domainbed_drm.core.registry import dataset_class
from domainbed_drm.datasets.images import domain as images
from domainbed_drm.datasets.images.augmentation import Augmentation
from domainbed_drm.runtime.device import torch_settings
from domainbed_drm.training import numerics
from domainbed_drm.training.batches.cached_images import attach_pixels
from domainbed_drm.training.batches.loader import Loader
from helpers import (
    MLP,
    ON_ANY_BACKBONE,
    ROOT,
    build,
    in_pieces,
    make_images,
    noise_image,
    outcome,
    records,
    same_tensors,
    train,
    weights,
)

OWN = {"dataset": "folder:data", "loader_workers": 0}
SMALL = {"backbone": "mlp", "batch_size": 2, "image_size": 28}


@pytest.mark.usefixtures("few_digits")
def test_eval_selected_scores_less_and_gives_the_same_tables(cli):
    for mode in ("selected", "needed"):
        Path(mode).mkdir()
        for number, (algorithm, target, draw) in enumerate(
            [("DRM", 0, 0), ("DRM", 0, 1), ("ERM", 2, 0), ("ERM", 2, 1)]
        ):
            options = {"algorithm": algorithm, "test_envs": (target,), "hparams_seed": draw, "eval": mode}
            train(f"{mode}/{number}", dataset="ColoredDigits", steps=41, checkpoint_freq=5, **options)
    assert sum("env2_in_acc" in record for record in records("selected/2")) < len(records("needed/2"))
    # Under the oracle, train_test has the training accuracy only if that was scored.
    for asked in (["benchmark"], ["selectors"], ["train_test", "--selection", "training_domain"]):
        narrow, usual = (
            cli("collect_results", "--input_dir", m, "--table", *asked, "--format", "csv").out
            for m in ("selected", "needed")
        )
        assert narrow == usual and "training_domain" in usual and ("oracle" in usual) == (len(asked) == 1)


def test_cached_images_are_bit_identical_and_decoded_once(pacs, monkeypatch):
    def read():
        with closing(Loader(domains, torch.device("cpu"), 0)) as loader:
            before = torch.cat([x for x, _ in loader.in_order(0, np.array([4, 0, 2]), 2, ())])
            attach_pixels(loader, Path("cache"), 1)
        return before

    domains = dataset_class("PACS")("data", [0], {}).datasets
    decoded = read()
    assert [domain.pixels is not None for domain in domains] == [True, False, False, False]
    monkeypatch.setattr(images, "decode", None)
    assert torch.equal(read(), decoded)
    assert torch.equal(read(), decoded)  # reading didn't change what is stored


def test_the_image_cache_changes_no_record_when_off_full_damaged_or_stale(caplog):
    make_images("data", count=5)
    train("off", image_cache_gb=0, hparams=SMALL, **OWN)
    assert not Path("cache/images").exists()
    train("full", image_cache_gb=1e-6, hparams=SMALL, **OWN)
    assert "--image_cache_gb" in caplog.text
    Path("file").touch()
    train("unwritable", cache_dir="file/cache", hparams=SMALL, **OWN)
    train("on", hparams=SMALL, **OWN)
    (array,) = Path("cache/images").glob("*.array")
    array.write_bytes(bytes(array.stat().st_size))
    train("damaged", hparams=SMALL, **OWN)
    assert all(outcome(name) == outcome("off") for name in ("full", "unwritable", "on", "damaged"))

    noise_image(1000).save("data/a/cat/0.png")
    room_for_one = 1.5e-9 * array.stat().st_size
    train("crowded", image_cache_gb=room_for_one, hparams=SMALL, **OWN)
    assert list(Path("cache/images").glob("*.array")) == [array]
    os.utime(array.with_suffix(".used"), (0, time.time() - 8 * 86400))
    train("stale", image_cache_gb=room_for_one, hparams=SMALL, **OWN)
    assert not array.exists() and len(list(Path("cache/images").glob("*.array"))) == 1
    assert outcome("stale") == outcome("crowded") != outcome("off")


def test_batched_augmentation_computes_torchvisions_transforms():
    pixels = torch.randint(256, (40, 3, 20, 20), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    drawn = Augmentation.drawn(0, 0, len(pixels))
    drawn.box[:] = np.array([2, 1, 16, 18]) / 20
    steps = [
        functional.adjust_brightness,
        functional.adjust_contrast,
        functional.adjust_saturation,
        functional.adjust_hue,
    ]
    for k, found in enumerate(drawn.apply(pixels)):
        image = functional.resized_crop(pixels[k] / 255, 1, 2, 18, 16, [20, 20], antialias=False)
        image = image.flip(2) if drawn.flip[k] else image
        for step in drawn.order[k]:
            image = steps[step](image, drawn.jitter[k, step])
        image = functional.rgb_to_grayscale(image, 3) if drawn.grey[k] else image
        # At the edge we read the pixels beyond the crop, which also moves the mean that contrast uses.
        torch.testing.assert_close(found[:, 1:-1, 1:-1] / 255, image[:, 1:-1, 1:-1], atol=0.005, rtol=0)
    assert drawn.grey.any() and len({tuple(order) for order in drawn.order}) > 12


def test_batched_augmentation_draws_as_torchvision_does_and_for_each_image():
    drawn = Augmentation.drawn(1, 0, 4000)
    torch.manual_seed(0)
    boxes = [
        transforms.RandomResizedCrop.get_params(torch.empty(3, 500, 500), (0.7, 1), (3 / 4, 4 / 3)) for _ in range(2000)
    ]
    expected = np.array(boxes)[:, [1, 0, 3, 2]] / 500
    for quantile in (0.1, 0.5, 0.9):
        assert np.quantile(drawn.box, quantile, axis=0) == pytest.approx(
            np.quantile(expected, quantile, axis=0), abs=0.012
        )
    assert [drawn.flip.mean(), drawn.grey.mean()] == pytest.approx([0.5, 0.1], abs=0.02)
    assert [*drawn.jitter.min(0), *drawn.jitter.max(0)] == pytest.approx(
        [0.7] * 3 + [-0.3] + [1.3] * 3 + [0.3], abs=0.01
    )
    assert np.array_equal(Augmentation.drawn(1, 7, 3).jitter, drawn.jitter[7:10])


def test_batched_augmentation_is_recorded_and_resumes_with_or_without_the_cache():
    make_images("data", count=5)
    batched = SMALL | {"batched_augmentation": True}
    train("cached", hparams=batched, **OWN)
    in_pieces("pieces", 9, hparams=batched, dataset="folder:data", loader_workers=2, image_cache_gb=0)
    train("plain", hparams=SMALL | {"data_augmentation": False}, **OWN)
    assert outcome("cached") == outcome("pieces")
    assert records("cached")[0]["loss"] != records("plain")[0]["loss"]
    assert "batched_augmentation" in records("cached")[0]["args"]["hparams"]


class Waits(TorchDispatchMode):
    """Counts the operations for which a host would have to wait for its GPU."""

    PATTERN = r"aten\.(_local_scalar_dense|item|is_nonzero|nonzero|equal|bincount|masked_select|_?unique\w*)\."

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if re.match(self.PATTERN, str(function)):
            self.counts[str(function)] += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("algorithm", [*ON_ANY_BACKBONE, "Impatient"])
def test_a_step_never_waits_for_the_device(algorithm):
    @register_algorithm
    class Impatient(ERM):
        def update(self, minibatches, unlabeled=None):
            return {"loss": super().update(minibatches)["loss"].item()}

    def waits(steps):
        with Waits() as mode:
            train(
                f"run{steps}",
                algorithm=algorithm,
                steps=steps,
                hparams={"backbone": "mlp", "batch_size": 4},
                checkpoint_freq=99,
            )
        return mode.counts.total()

    assert waits(8) - waits(4) == (4 if algorithm == "Impatient" else 0)


def test_precision_is_recorded_and_is_a_setting_of_its_own(cli):
    Path("out").mkdir()
    for precision in ("fp32", "bf16", "tf32"):
        train(f"out/{precision}", algorithm="DRM_CORAL", precision=precision)
    assert torch.get_float32_matmul_precision() == "highest"
    exact, rounded = ([record["loss"] for record in records(f"out/{name}")] for name in ("fp32", "bf16"))
    assert rounded != exact and rounded == pytest.approx(exact, abs=0.02)
    assert weights("out/bf16")["heads.0.weight"].dtype == torch.float32
    rows = cli("collect_results", "--input_dir", "out", "--format", "csv").rows
    assert {row["setting"] for row in rows} == {"precision=fp32", "precision=bf16", "precision=tf32"}


@pytest.mark.slow
def test_a_compiled_graph_serves_later_jobs_and_resumes():
    train("eager", algorithm="DRM")
    train("compiled", algorithm="DRM", compile=True)
    graphs = counters["stats"]["unique_graphs"]
    in_pieces("pieces", 12, algorithm="DRM", compile=True)
    assert counters["stats"]["unique_graphs"] == graphs > 0
    assert outcome("pieces") == outcome("compiled") and records("compiled")[0]["compiled"]
    assert [r["loss"] for r in records("compiled")] == pytest.approx([r["loss"] for r in records("eager")], abs=1e-4)


@pytest.mark.slow
def test_a_method_that_cant_be_compiled_runs_eagerly(caplog):
    @register_algorithm
    class SecondOrder(ERM):
        def update(self, minibatches, unlabeled=None):
            x = torch.cat([x for x, _ in minibatches])
            slopes = torch.autograd.grad(self.predict(x).square().sum(), self.parameters(), create_graph=True)
            sum(slope.square().sum() for slope in slopes).backward()
            return super().update(minibatches)

    train("asked", algorithm="SecondOrder", compile=True)
    train("eager", algorithm="SecondOrder")
    assert "SecondOrder can't be compiled, and runs eagerly" in caplog.text
    assert outcome("asked") == outcome("eager") and same_tensors(weights("asked"), weights("eager"))


def test_contradictions_are_refused(refused):
    hparams = '{"batched_augmentation": true, "data_augmentation": false}'
    assert "augments nothing" in refused("train", "--dataset", "Debug224", "--hparams", hparams)
    assert "single held-out" in refused("train", "--eval", "selected", "--test_envs", 0, 1, "--hparams", MLP)


@pytest.mark.slow
def test_the_benchmark_runs_without_a_clone(monkeypatch):
    monkeypatch.delenv("DOMAINBED_DIR", raising=False)
    command = [sys.executable, ROOT / "benchmarks/compare.py", "--only", "coral", "--repeats", "1"]
    assert re.search(r"CORAL's penalty +\| [\d.]+ m?s, [\d,]+ MB +\| +\|", subprocess.check_output(command, text=True))


def test_a_job_leaves_no_setting_of_tf32_behind():
    backends = torch.backends

    def settings():
        new = [
            own.fp32_precision for own in (backends, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
        ]
        return torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32, new

    before = settings()
    for holder, name, value in [
        (backends.cuda.matmul, "fp32_precision", "tf32"),
        (backends, "fp32_precision", "tf32"),
        (backends.cudnn.conv, "fp32_precision", "ieee"),
        (backends.cudnn, "allow_tf32", False),
        (backends.cuda.matmul, "allow_tf32", True),
    ]:
        with torch_settings(torch.device("cpu")):
            setattr(holder, name, value)
        assert settings() == before, name


def test_a_worker_forgets_its_cuda_graphs_after_a_number_of_models(monkeypatch):
    resets = []
    monkeypatch.setattr(torch.compiler, "reset", lambda: resets.append(1))
    monkeypatch.setattr(torch, "compile", lambda encode, **_: encode)
    monkeypatch.setattr(numerics, "_compiled", functools.cache(numerics._compiled.__wrapped__))
    for device, expected in (("cpu", 0), ("cuda", 2)):
        monkeypatch.setattr(numerics, "_compiled_for", [])
        for _ in range(40):
            numerics.compile_encoders(build("ERM"), torch.device(device), "the same shapes")
        assert len(resets) == expected


def test_a_run_that_names_its_selectors_gives_their_numbers_and_no_others(refused):
    train("all", algorithm="DRM")
    train("few", algorithm="DRM", hparams={"backbone": "mlp", "drm_selectors": ["pem"]})
    for whole, few in zip(records("all"), records("few"), strict=True):
        assert few["variants"] == {
            k: v for k, v in whole["variants"].items() if not k.startswith(("csm", "l2sm", "nnm"))
        }
    assert "must include drm_selector" in refused(
        "train", "--algorithm", "DRM", "--hparams", '{"drm_selectors": ["csm"]}'
    )


def test_the_gpu_benchmark_fills_the_image_cache_before_it_times(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark, filling = importlib.import_module("gpu"), [1000]

    def timed_sweep(side, jobs, *flags, **_):  # a job takes a second for each step
        return SimpleNamespace(seconds=jobs * flags[flags.index("--steps") + 1] + (filling.pop() if filling else 0))

    monkeypatch.setattr(benchmark, "timed_sweep", timed_sweep)
    assert benchmark.jobs_an_hour(benchmark.WORK[1], "ours", False, Path(), False) == pytest.approx(3600 / 5001)
