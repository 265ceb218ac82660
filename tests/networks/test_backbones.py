"""Pretrained backbones, frozen features, and predictions from saved models."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from huggingface_hub import hf_hub_download

from domainbed_drm import load_model
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.registry import dataset_class
from domainbed_drm.core.spec.identity import run_id
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.networks import Featurizer
from domainbed_drm.networks.backbone import Backbone
from domainbed_drm.training.batches.array_cache import CachedArray
from helpers import noise_image, outcome, records, split_domain, train

SMALL = (3, 64, 64)


@pytest.fixture
def frozen(pacs, resnet18):
    hparams = {"backbone": resnet18, "freeze_backbone": True, "image_size": 64}
    return {"dataset": f"folder:{pacs}", "algorithm": "DRM", "hparams": hparams, "steps": 20, "checkpoint_freq": 10}


@pytest.mark.parametrize(
    ("hparams", "name"),
    [
        ({}, "torchvision/resnet50"),
        ({"resnet18": True}, "torchvision/resnet18"),
        ({"resnet50_augmix": True}, "timm/resnet50.ram_in1k"),
    ],
)
def test_domainbeds_switches(hparams, name):
    assert Backbone.of(hparams, (3, 224, 224)).name == name
    assert Backbone.of(hparams, (3, 28, 28)).name == "cnn"


@pytest.mark.parametrize("freeze_bn", [True, False])
def test_a_local_file_of_torchvision_weights_and_freeze_bn(freeze_bn):
    original = torchvision.models.resnet18().eval()
    torch.save(original.state_dict(), "weights.pth")
    hparams = {"resnet18": True, "backbone_weights": "weights.pth", "freeze_bn": freeze_bn, "resnet_dropout": 0.5}
    encoder, x = Featurizer(SMALL, hparams), torch.randn(2, *SMALL)
    original.fc = torch.nn.Identity()
    torch.testing.assert_close(encoder.eval()(x), original(x), atol=1e-4, rtol=1e-4)
    assert (encoder.train()(x) == 0).float().mean() > 0.4
    assert torch.equal(encoder.network.bn1.running_mean, original.bn1.running_mean) == freeze_bn
    with pytest.raises(InputError, match=r"weights\.pth"):
        Featurizer(SMALL, {"backbone_weights": "weights.pth"})


def test_timm_weights_from_the_hub_and_from_a_file(resnet18):
    x, file = torch.randn(2, *SMALL), hf_hub_download(resnet18, "model.safetensors")
    expected = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()(x)
    for weights in ("", file):
        found = Featurizer(SMALL, {"backbone": resnet18, "backbone_weights": weights}).eval()(x)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="can't build timm/resnet34"):
        Featurizer(SMALL, {"backbone": "timm/resnet34", "backbone_weights": file})
    torch.save(timm.create_model("resnet34").state_dict(), "deeper.pth")
    with pytest.raises(InputError, match="can't build timm/resnet18"):
        Featurizer(SMALL, {"backbone": resnet18, "backbone_weights": "deeper.pth"})


def test_a_weights_file_enters_the_id_by_its_content():
    for name, content in (("a", "x"), ("b", "x"), ("c", "y")):
        Path(name).write_text(content)
    a, b, c = (run_id(RunSpec(dataset="PACS", hparams={"backbone_weights": name}).resolved().args()) for name in "abc")
    assert a == b != c


def test_a_vit_with_its_own_normalization_at_another_size(pacs):
    hparams = {"backbone": "timm/vit_tiny_patch16_224.augreg_in21k", "backbone_weights": "random", "image_size": 64}
    x, _ = dataset_class("PACS")("data", [3], hparams)[3][0]
    assert x.max() == 1  # white, under a mean and a deviation of 0.5
    assert Featurizer(SMALL, hparams)(x[None]).shape == (1, 192)


def test_weights_that_cannot_be_had_stop_everything(refused, monkeypatch, pacs):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(torchvision.models._api, "load_state_dict_from_url", offline)
    message = refused("train", "--dataset", "PACS", "--data_dir", "data")
    assert "can't get the pretrained weights of torchvision/resnet50" in message
    assert "Did you mean resnet18" in refused(
        "train", "--dataset", "Debug224", "--hparams", '{"backbone": "timm/resnet_18"}'
    )
    assert not Path("train_output").exists()


def test_fine_tuning_lowers_the_loss_and_the_model_loads_without_its_first_weights(pacs, resnet18):
    shutil.copyfile(hf_hub_download(resnet18, "model.safetensors"), "weights")
    hparams = {"backbone": resnet18, "backbone_weights": "weights", "image_size": 48, "batch_size": 4, "lr": 2e-4}
    train("run", dataset="PACS", data_dir="data", hparams=hparams, steps=13, checkpoint_freq=6, loader_workers=0)
    first, _, last = records("run")
    assert last["loss"] < 0.8 * first["loss"]
    os.remove("weights")
    assert load_model("run").predict(torch.zeros(1, 3, 48, 48)).shape == (1, 2)


def test_frozen_features_are_kept_and_made_again_when_stale_or_damaged(cli, frozen, pacs, caplog):
    def computed(name, **options):
        caplog.clear()
        train(name, **frozen | options)
        return caplog.text.count("computing the frozen features")

    assert computed("first") == 4
    assert records("first")[0]["hparams"]["lr"] == 1e-3
    assert "Features were frozen" in cli("collect_results", "--input_dir", "first").out
    assert computed("copy", dataset=f"folder:{shutil.copytree(pacs, 'copy of PACS')}") == 0

    file = next(Path("cache/features").glob("*.array"))
    file.write_bytes(b"\1" + file.read_bytes()[:-1])
    assert computed("mended") == 1
    assert outcome("first") == outcome("copy") == outcome("mended")

    noise_image(0).save(next(pacs.glob("photo/dog/*")))
    assert computed("edited") == 1
    assert computed("resized", hparams=frozen["hparams"] | {"image_size": 32}) == 4


def test_parallel_jobs_compute_an_array_once_and_a_killed_one_leaves_nothing():
    cached, calls = CachedArray(Path("cache"), "key", (4, 2), np.float32), []

    def dies():
        yield np.ones((2, 2))
        raise KeyboardInterrupt

    def compute():
        calls.append(1)
        yield from np.arange(8).reshape(2, 2, 2)

    with pytest.raises(KeyboardInterrupt):
        cached.get(dies)
    assert not cached.path.exists()
    with ThreadPoolExecutor(4) as threads:
        arrays = list(threads.map(lambda _: cached.get(compute), range(4)))
    assert [array.ravel().tolist() for array in arrays] == [list(range(8))] * 4
    assert len(calls) == 1


def test_predict_repeats_the_runs_own_scores_under_any_selector(cli, refused, frozen, pacs):
    train("run", **frozen)
    files = sorted(pacs.glob("art_painting/*/*"))
    test_split = [files[index] for index in split_domain(6, 0, 0, 0.2, True)["in"]]
    last = records("run")[-1]
    for flags, variant in [
        ([], "pem-sample"),
        (["--selector", "csm", "--scope", "batch", "--gamma", 5], "csm-batch-g5"),
    ]:
        rows = cli("predict", "--model", "run/model.pkl", *flags, *test_split).rows
        assert list(rows[0]) == ["path", "class", "confidence", "weight_cartoon", "weight_photo", "weight_sketch"]
        assert (
            np.mean([row["class"] == Path(row["path"]).parent.name for row in rows])
            == last["variants"][variant]["env0_in_acc"]
        )
        weights = np.array([list(row.values())[3:] for row in rows], dtype=float)
        assert weights.sum(1) == pytest.approx(1, abs=1e-5)
        assert len(np.unique(weights, axis=0)) == 1 if flags else set(weights.ravel()) == {0, 1}
    p = np.array([float(row["confidence"]) for row in cli("predict", "--model", "run/model.pkl", *test_split).rows])
    assert np.mean(-p * np.log(p) - (1 - p) * np.log1p(1e-9 - p)) == pytest.approx(
        last["diagnostics"]["entropy"]["env0_in"], abs=1e-3
    )

    assert len(cli("predict", "--model", "run", pacs / "photo").rows) == 6
    assert "Did you mean csm" in refused("predict", "--model", "run", "--selector", "CSM", files[0])
    assert "can't read the image" in refused("predict", "--model", "run", files[0], "run/out.txt")
    other = json.dumps({"backbone_weights": "random"})
    assert "weights differ" in refused("predict", "--model", "run", "--hparams", other, files[0])


def test_predict_with_a_model_of_digits(cli, refused):
    train("run", dataset="ColoredDigits", steps=1)
    noise_image(0).save("=1.png")
    (row,) = cli("predict", "--model", "run", "=1.png").rows
    assert (list(row), row["path"]) == (["path", "class", "confidence"], "'=1.png")
    assert "has no selector" in refused("predict", "--model", "run", "--gamma", 1, "=1.png")
    assert "not a whole torch file" in refused("predict", "--model", "=1.png", "=1.png")


def test_the_length_of_frozen_features_doesnt_matter():
    x, hparams = torch.randn(4, 384), {"backbone": "timm/resnet18", "freeze_backbone": True}
    neck, unscaled = Featurizer((384,), hparams), Featurizer((384,), hparams | {"scale_features": False})
    unscaled.load_state_dict(neck.state_dict())
    assert torch.allclose(neck(48 * x), unscaled(x / x.norm(dim=1, keepdim=True)), atol=1e-6)
    assert not torch.allclose(unscaled(48 * x), unscaled(x))
