"""An algorithm that reads the names of the classes and of its sources."""

import pytest
import torch

from domainbed_drm import load_model, register_algorithm
from domainbed_drm.algorithms import ERM
from domainbed_drm.testing import check_algorithm
from helpers import ROOT, in_pieces, make_images, outcome, train, unavailable

SMALL = {"backbone": "mlp", "image_size": 28, "batch_size": 2}


@pytest.fixture
def told():
    names = []

    @register_algorithm
    class Listening(ERM):
        def setup(self, run):
            names.append((run.classes, run.sources))

    return Listening, names


def test_it_gets_a_benchmarks_sources_in_full_and_not_the_held_out_one(told, pacs):
    train("run", algorithm="Listening", dataset="PACS", data_dir="data", test_envs=(1,), hparams=SMALL, steps=1)
    load_model("run")
    assert told[1] == [(("dog", "house"), ("art_painting", "photo", "sketch"))] * 2


def test_the_check_gives_a_name_for_each_class_and_source(told):
    check_algorithm(told[0])
    assert {(len(classes), len(sources)) for classes, sources in told[1]} == {(4, 3), (4, 1)}


@pytest.mark.slow
def test_the_example_embeds_a_prompt_for_each_source_and_class(cli):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    except Exception as error:
        unavailable(f"the text encoder can't be had: {error}")
    from domainbed_drm.networks.text import TextEncoder

    cli("list", "Prompted", "--plugin", ROOT / "algorithms/prompts.py")
    make_images("images", domains=("cartoon", "oil_painting", "sketch"))
    options = {"algorithm": "Prompted", "dataset": "folder:images", "hparams": SMALL, "steps": 3, "loader_workers": 0}
    train("whole", **options)
    assert in_pieces("pieces", 9, **options) >= 1 and outcome("whole") == outcome("pieces")
    prompts = ["a oil painting of a cat", "a oil painting of a dog", "a sketch of a cat", "a sketch of a dog"]
    expected = torch.from_numpy(TextEncoder("hf/sentence-transformers/all-MiniLM-L6-v2").embed(prompts))
    vectors = load_model("whole").algorithm.vectors
    assert torch.allclose(torch.nn.functional.normalize(vectors.flatten(0, 1)), expected, atol=1e-5)
