"""Each family against transformers' own classifier and processor."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from domainbed_drm import InputError, load_model
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.datasets.images.domain import Preprocessing, channels_first
from domainbed_drm.networks import Featurizer
from domainbed_drm.networks.backbone import Backbone
from domainbed_drm.networks.frozen import FrozenBackbone
from helpers import ROOT, noise_image

HPARAMS = {"backbone": "hf/owner/model", "backbone_weights": "model"}
VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
VIT |= {"patch_size": 7, "image_size": 28}
STAGE = {"in_channels": [8], "out_channels": [8], "kernel_sizes": [3], "strides": [1], "expand_ratios": [1]}
SIZES = {
    "EfficientNet": STAGE | {"num_block_repeats": [1], "width_coefficient": 0.25, "hidden_dim": 320},
    "MobileViT": {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7},
    "SiglipVision": VIT | {"vision_use_head": False},
}


def saved(family, processor="ViT", **settings):
    config = getattr(transformers, f"{family}Config")(**SIZES.get(family, VIT))
    model = getattr(transformers, f"{family}Model")(config).eval()
    processor = getattr(transformers, f"{processor}ImageProcessor")(**settings)
    model.save_pretrained("model")
    processor.save_pretrained("model")
    return model, processor


def corrections():
    return RunSpec(dataset="Debug28", hparams=HPARAMS).resolved().args().get("corrections")


@pytest.mark.parametrize("side", [28, 42])
def test_a_masked_autoencoder_sees_every_patch_and_draws_nothing(side):
    saved("ViTMAE")
    x, whole = torch.randn(2, 3, side, side), transformers.ViTMAEModel.from_pretrained("model", mask_ratio=0.0)
    theirs = whole(x, interpolate_pos_encoding=True).last_hidden_state
    encoder, stream = Featurizer(x.shape[1:], HPARAMS | {"image_size": side}).eval(), torch.get_rng_state()
    assert theirs.shape[1] == 1 + (side // 7) ** 2 and torch.allclose(encoder(x), theirs[:, 0], atol=1e-5)
    assert torch.equal(encoder(x), encoder(x)) and torch.equal(stream, torch.get_rng_state())
    assert corrections() == ["hf_features"]


@pytest.mark.parametrize(("family", "corrected"), [("IJepa", ["hf_features"]), ("ViTMSN", None), ("DeiT", None)])
def test_the_features_are_what_the_familys_classifier_takes(family, corrected):
    saved(family)
    theirs, x = (
        getattr(transformers, f"{family}ForImageClassification").from_pretrained("model"),
        torch.randn(2, 3, 28, 28),
    )
    theirs.classifier = torch.nn.Identity()
    assert torch.allclose(Featurizer(x.shape[1:], HPARAMS).eval()(x), theirs(x).logits, atol=1e-5)
    assert corrections() == corrected


def test_a_family_that_we_cant_pool_is_refused():
    saved("SiglipVision")
    with pytest.raises(InputError, match=r"^hf/owner/model gives no pooled output"):
        Featurizer((3, 28, 28), HPARAMS)


@pytest.mark.parametrize(
    ("family", "processor", "settings", "corrected"),
    [
        ("EfficientNet", "EfficientNet", {"image_std": [0.4, 0.5, 0.6]}, True),
        ("EfficientNet", "EfficientNet", {"include_top": False, "rescale_offset": True}, True),
        ("EfficientNet", "EfficientNet", {"include_top": False}, False),
        ("MobileViT", "MobileViT", {}, True),
        ("MobileViT", "MobileViT", {"do_flip_channel_order": False}, True),
        ("ViT", "ViT", {"do_normalize": False}, True),
        ("ViT", "ViT", {"do_rescale": False}, True),
        ("ViT", "ViT", {"image_mean": [0.1, 0.2, 0.3]}, False),
    ],
)
def test_the_model_gets_what_its_processor_would_give_it(family, processor, settings, corrected):
    processor, image, seen = saved(family, processor, **settings)[1], noise_image(0, (56, 56)), []
    theirs = processor(image, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
    encoder = Featurizer((3, 56, 56), HPARAMS).eval()
    encoder.network.model.register_forward_pre_hook(lambda _, __, given: seen.append(given), with_kwargs=True)
    steps = Preprocessing(56, *Backbone.of(HPARAMS).normalization(), as_viewed=False)
    encoder(steps.normalised(torch.from_numpy(channels_first(image)))[None])
    assert np.allclose(seen[0]["pixel_values"], theirs, rtol=1e-4, atol=1e-4)
    assert bool(corrections()) == corrected


def test_a_processor_that_does_more_is_refused(monkeypatch):
    saved("ViT")
    theirs = transformers.ViTImageProcessor.rescale_and_normalize
    monkeypatch.setattr(transformers.ViTImageProcessor, "rescale_and_normalize", lambda *a, **k: theirs(*a, **k).relu())
    with pytest.raises(InputError, match="does more to an image"):
        Backbone.of(HPARAMS).normalization()


def test_a_frozen_model_of_version_2_keeps_its_first_token_and_its_unscaled_features(caplog):
    shutil.copytree(ROOT / "tests/stored/2/frozen_model", ".", dirs_exist_ok=True)
    images = torch.linspace(-2, 2, 2 * 3 * 28 * 28).view(2, 3, 28, 28)
    old = load_model("model.pkl")
    assert old.predict(images).flatten().tolist() == pytest.approx(
        [-0.114156, -0.027624, -0.008627, -0.286559], abs=1e-5
    )
    assert "pooled or normalised hf/owner/model wrongly" in caplog.text
    corrected = FrozenBackbone(Backbone.of(HPARAMS), (3, 28, 28))
    assert corrected.digest != old.featurizer.backbone.digest  # so it doesn't take the old features from the cache
