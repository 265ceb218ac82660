"""The backbones' blocks, and a method that works between them."""

import pytest
import torch
import transformers

from domainbed_drm import InputError, load_model
from domainbed_drm.algorithms import ERM
from domainbed_drm.core.spec.input_kinds import InputShape
from domainbed_drm.networks import Featurizer, after_blocks, blocks_of
from domainbed_drm.testing import run_checks
from helpers import ROOT, TINY, build, in_pieces, minibatches, outcome, records, same_tensors, train, weights

EXAMPLE = ROOT / "algorithms/mixstyle.py"
IMAGE = (3, 32, 32)
RESNET = {"backbone": "timm/test_resnet", "backbone_weights": "random"}


def assert_each_block_can_be_changed(featurizer, x, count):
    """Returns the shapes of the blocks' outputs."""
    seen = {}
    with torch.no_grad():
        plain = featurizer.eval()(x)
        with after_blocks(featurizer, lambda block, output: seen.update({len(seen): (block, output.shape[1:])})):
            assert torch.equal(featurizer(x), plain)
        assert [block for block, _ in seen.values()] == list(range(count)) and len(blocks_of(featurizer)) == count
        for chosen in range(count):  # with all samples swapped after a block, so are the features
            with after_blocks(featurizer, lambda block, output, own=chosen: output.flip(0) if block == own else None):
                assert torch.equal(featurizer(x), plain.flip(0)) and not torch.equal(plain, plain.flip(0))
        assert torch.equal(featurizer(x), plain)
    return [shape for _, shape in seen.values()]


@pytest.mark.parametrize(
    ("backbone", "shape", "count"),
    [
        ("cnn", IMAGE, 4),
        ("cnn1d", InputShape((2, 100), "series"), 4),
        ("timm/test_resnet", IMAGE, 5),
        ("timm/test_vit", IMAGE, 3),
        ("timm/test_convnext", IMAGE, 4),
        ("timm/test_efficientnet", IMAGE, 5),
        ("timm/mobilenetv3_small_050", IMAGE, 5),
        ("timm/regnetx_002", IMAGE, 5),
    ],
)
def test_all_that_a_backbone_computes_passes_each_block_once(backbone, shape, count):
    torch.manual_seed(0)
    featurizer = Featurizer(shape, {"backbone": backbone, "backbone_weights": "random"})
    assert_each_block_can_be_changed(featurizer, torch.randn(2, *shape), count)


@pytest.mark.parametrize(
    ("family", "sizes", "shapes"),
    [
        (
            "ResNet",
            {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 1]},
            [(4, 8, 8), (8, 8, 8), (16, 4, 4)],
        ),
        ("RegNet", {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}, [(4, 16, 16), (8, 8, 8)]),
        ("ConvNext", {"num_stages": 1, "hidden_sizes": [8], "depths": [1]}, [(8, 8, 8), (8, 8, 8)]),
        ("ViT", {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}, [(5, 8), (5, 8)]),
    ],
)
def test_so_it_is_for_hugging_face(family, sizes, shapes):
    torch.manual_seed(0)
    getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**sizes)).save_pretrained("model")
    featurizer = Featurizer(IMAGE, {"backbone": "hf/owner/model", "backbone_weights": "model"})
    assert assert_each_block_can_be_changed(featurizer, torch.randn(2, *IMAGE), len(shapes)) == shapes


def test_mixstyle_keeps_the_content_and_blends_the_statistics(cli):
    cli("list", "MixStyle", "--plugin", EXAMPLE)
    mixstyle = build("MixStyle", backbone="cnn", style_chance=1.0, style_alpha=1e6)  # shares of a half
    content = torch.tensor([[-1.0, 1.0], [1.0, -1.0]])
    x = torch.stack([content * (1 + n) + 10 * n for n in range(8)])[:, None]
    mixed = mixstyle.mix(1, x)
    partners = mixed.mean(dim=(1, 2, 3)) / 5 - torch.arange(8)
    assert partners.round().sort().values.tolist() == list(range(8)) != partners.round().tolist()
    halfway = (partners + torch.arange(8))[:, None, None, None] / 2
    assert torch.allclose(mixed, content * (1 + halfway) + 10 * halfway, atol=1e-3) and mixstyle.mix(0, x) is None

    batches = minibatches(0, size=2)
    never, erm = build("MixStyle", backbone="cnn", style_chance=0.0), build("ERM", backbone="cnn")
    assert never.update(batches)["loss"] == erm.update(batches)["loss"] != mixstyle.update(batches)["loss"]


def test_mixstyle_resumes_exactly_with_sma_and_its_models_mix_nothing(cli, caplog):
    cli("list", "MixStyle", "--plugin", EXAMPLE)
    options = {"algorithm": "MixStyle", "hooks": ("sma",), "hparams": RESNET | {"batch_size": 4, "sma_start": 1}}
    options |= {"steps": 4, "checkpoint_freq": 3}
    train("whole", compile=True, **options)
    assert "works between the blocks" in caplog.text and not records("whole")[0]["compiled"]
    assert in_pieces("pieces", 20, **options) >= 1 and outcome("whole") == outcome("pieces")
    assert same_tensors(weights("whole", "model+sma.pkl"), weights("pieces", "model+sma.pkl"))
    erm, x = ERM((3, 28, 28), 2, 2, RESNET).eval(), torch.randn(4, 3, 28, 28)
    erm.load_state_dict(weights("whole", "model+sma.pkl"))
    assert torch.equal(load_model("whole/model+sma.pkl").predict(x), erm.predict(x))


def test_a_backbone_without_blocks_is_refused_before_any_job(refused):
    flags = ["sweep", "launch", *TINY, "--plugin", EXAMPLE, "--algorithms", "MixStyle"]
    assert "the backbone mlp has no known blocks" in refused(*flags)
    with pytest.raises(InputError, match="with freeze_backbone, training sees only cached features"):
        train("run", algorithm="MixStyle", hparams=RESNET | {"freeze_backbone": True})


def test_the_check_says_how_to_get_a_backbone_with_blocks():
    class Forgetful(ERM):
        def update(self, minibatches, unlabeled=None):
            with after_blocks(self.featurizer, lambda block, output: None):
                return super().update(minibatches)

    (problem,) = [problem for _, problem in run_checks(Forgetful) if problem]
    assert "has no known blocks" in problem and "READS_BLOCKS = True" in problem


def test_a_hook_on_a_block_isnt_lost_to_the_compiled_graph_of_an_earlier_job(monkeypatch):
    from domainbed_drm.training import numerics

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend="eager"))
    monkeypatch.setattr(numerics, "_compiled", numerics._compiled.__wrapped__)
    plain, hooked = (Featurizer((1, 4, 4), {"backbone": "cnn"}) for _ in range(2))
    blocks_of(hooked)[-1].register_forward_hook(lambda block, inputs, output: 0 * output)
    for featurizer in (plain, hooked):
        numerics.compile_encoders(featurizer, torch.device("cpu"), "hooked")
    assert plain(torch.randn(2, 1, 4, 4)).any() and not hooked(torch.randn(2, 1, 4, 4)).any()
    torch.compiler.reset()
