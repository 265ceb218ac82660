import json
from pathlib import Path

import pytest
import torch
from torch import nn

from domainbed_drm import InputError, load_model, register_backbone
from domainbed_drm.networks import Featurizer
from domainbed_drm.networks.backbone import Backbone
from domainbed_drm.networks.blocks import with_block_outputs
from helpers import TINY, build, minibatches, records, train, unavailable

SMALL = {"hidden_size": 8, "num_hidden_layers": 6, "num_attention_heads": 2, "intermediate_size": 8, "patch_size": 7}


def at_hand(name):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "model.safetensors")
    except Exception as error:
        unavailable(f"the weights of {name} can't be had: {error}")
    return name


@pytest.mark.parametrize(
    ("name", "mean", "small"), [("facebook/dinov2-small", 0.485, 28), ("google/vit-base-patch16-224", 0.5, 32)]
)
def test_a_real_model_gives_its_class_token_under_its_own_normalization(name, mean, small):
    from transformers import AutoModel

    hparams = {"backbone": f"hf/{at_hand(name)}"}
    x = torch.randn(2, 3, small, small)
    with torch.no_grad():
        theirs = AutoModel.from_pretrained(name)(x, interpolate_pos_encoding=True).last_hidden_state[:, 0]
        features, blocks = with_block_outputs(Featurizer(x.shape[1:], hparams).eval(), x)
    assert torch.allclose(features, theirs, atol=1e-4) and len(blocks) == 5
    assert Backbone.of(hparams).normalization()[0][0] == mean


def test_frozen_dinov2_from_images_to_predictions(pacs, cli, refused):
    hparams = {"backbone": f"hf/{at_hand('facebook/dinov2-small')}", "freeze_backbone": True, "image_size": 28}
    train("run", dataset=f"folder:{pacs}", hparams=hparams, steps=2)
    assert len(cli("predict", "--model", "run/model.pkl", pacs / "photo").rows) == 6
    flags = ["--datasets", f"folder:{pacs}", "--hparams", json.dumps(hparams | {"image_size": 96}), "--output_dir", "o"]
    assert "patches of 14 pixels" in (message := refused("sweep", "launch", *flags)) and "84 or 98" in message


@pytest.fixture
def clip():
    """A folder with both towers of a small, untrained CLIP."""
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel

    config = CLIPConfig(vision_config=SMALL | {"image_size": 14}, text_config=SMALL | {"vocab_size": 9})
    CLIPModel(config).save_pretrained("clip")
    CLIPImageProcessor().save_pretrained("clip")
    return {"backbone": "hf/openai/clip", "backbone_weights": "clip"}


def test_a_folder_gives_clips_vision_tower_which_fine_tunes_and_loads(clip):
    from transformers import CLIPModel

    x = torch.randn(2, 3, 14, 14)
    theirs = CLIPModel.from_pretrained("clip").vision_model(x).pooler_output
    assert torch.allclose(Featurizer((3, 14, 14), clip).eval()(x), theirs, atol=1e-5)
    assert Backbone.of(clip).normalization()[0][0] == pytest.approx(0.4815, abs=1e-4)
    miro = build("MIRO", **clip)
    losses = [miro.update(minibatches(0))["nll"] for _ in range(5)]
    assert losses[-1] < losses[0] and len(miro.penalty.betas) == 3
    train("run", hparams=clip, steps=1)
    assert "weights_digest" in records("run")[0]["args"]
    assert load_model("run/model.pkl").predict(torch.zeros(1, 3, 28, 28)).shape == (1, 2)


def test_a_models_own_code_never_runs(clip):
    Path("clip/config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}))
    Path("clip/mine.py").write_text("open('ran', 'w')")
    with pytest.raises(InputError, match="custom code"):
        Featurizer((3, 14, 14), clip)
    assert not Path("ran").exists()


def test_weights_that_would_be_random_are_refused(clip):
    from safetensors.torch import load_file, save_file

    state = load_file("clip/model.safetensors")
    save_file({key: value for key, value in state.items() if "post_layernorm" not in key}, "clip/model.safetensors")
    with pytest.raises(InputError, match=r"lacks .*post_layernorm"):
        Featurizer((3, 14, 14), clip)


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.999])
@pytest.mark.parametrize("form", ["safetensors", "zip", "legacy", "folder"])
def test_weights_that_are_cut_short_say_so(form, kept, request):
    from safetensors.torch import save_file

    state, file, hparams = {"weight": torch.zeros(9000)}, Path("weights"), {"resnet18": True}
    if form == "folder":
        file, hparams = Path("clip/model.safetensors"), request.getfixturevalue("clip")
    elif form == "safetensors":
        save_file(state, file)
    else:
        torch.save(state, file, _use_new_zipfile_serialization=form == "zip")
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(InputError, match="cut short"):
        Featurizer((3, 42, 42), {"backbone_weights": str(file)} | hparams)


def test_timms_patches_must_fit_too(refused):
    hparams = json.dumps({"backbone": "timm/test_vit", "backbone_weights": "random"})
    assert "image_size of 16 or 32" in refused("sweep", "launch", *TINY, "--hparams", hparams)
    assert "image_size of 16 or 32" in refused("train", "--dataset", "Debug28", "--hparams", hparams)


def test_a_registered_backbone_takes_weights_and_its_own_normalization():
    @register_backbone("mine")
    class Mine(nn.Module):
        MEAN, STD = (0, 0, 0), (1, 1, 1)

        def __init__(self, input_shape):
            super().__init__()
            self.layer = nn.Linear(input_shape[0] * input_shape[1] * input_shape[2], 6)

        def forward(self, x):
            return self.layer(x.view(len(x), -1))

    original, x = Mine((3, 28, 28)), torch.randn(2, 3, 28, 28)
    torch.save(original.state_dict(), "mine.pt")
    hparams = {"backbone": "mine", "backbone_weights": "mine.pt"}
    assert torch.equal(Featurizer((3, 28, 28), hparams)(x), original(x))
    assert Backbone.of(hparams).normalization() == ((0, 0, 0), (1, 1, 1))
    train("run", hparams=hparams | {"freeze_backbone": True})
    assert list(records("run")[0]["plugins"]) == ["backbone:mine"] and load_model("run/model.pkl").predict(x).shape == (
        2,
        2,
    )

    register_backbone("maps")(type("Maps", (nn.Identity,), {}))
    with pytest.raises(InputError, match=r"must give \(samples, features\), and gives \(1, 3, 28, 28\)"):
        Featurizer((3, 28, 28), {"backbone": "maps"})
