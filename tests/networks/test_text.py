import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from domainbed_drm import InputError, load_model
from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.registry import ADAPTERS, ALGORITHMS
from domainbed_drm.core.spec.input_kinds import INPUT_KINDS, InputShape
from domainbed_drm.core.spec.search import SearchSpace
from domainbed_drm.core.warm import keep_warm
from domainbed_drm.networks import Featurizer, SmallMLP
from domainbed_drm.networks.pretrained import architecture_only
from domainbed_drm.networks.text import text_encoder
from domainbed_drm.training.batches.cached_texts import cached_vectors
from helpers import records, train, unavailable

TEXTS = ["a b", "c a b a", "", "b a", "a b", "c " * 20]
TINY = {"backbone": "hf/mine", "backbone_weights": "tiny"}
REVIEWS = {"dataset": "table:reviews.csv", "dataset_options": {"text": "review", "duplicates": "keep"}, "hparams": TINY}


@pytest.fixture
def tiny():
    from transformers import BertConfig, BertModel, BertTokenizer

    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = BertModel(BertConfig(vocab_size=8, max_position_embeddings=12, **sizes), add_pooling_layer=False).eval()
    model.save_pretrained("tiny")
    BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained("tiny")
    return model


def configure(pooling, *further):
    steps = [{"path": kind, "type": f"sentence_transformers.{kind}"} for kind in ("Transformer", "Pooling", *further)]
    Path("tiny/modules.json").write_text(json.dumps(steps))
    Path("tiny/Pooling").mkdir(exist_ok=True)
    Path("tiny/Pooling/config.json").write_text(json.dumps(pooling))


def test_the_default_encoder_gives_what_sentence_transformers_does():
    try:
        encoder = text_encoder({"backbone": INPUT_KINDS["texts"].hparams["backbone"].default})
        vectors = encoder.embed(["The battery died after a week.", "", "très bien " * 200])
    except InputError as error:
        unavailable(str(error))
    theirs = [
        [-0.042571, 0.018012, -0.017039],
        [-0.118838, 0.048299, -0.002548],
        [0.011767, 0.046085, 0.015916],
    ]  # from its version 6.3
    assert vectors[:, :3] == pytest.approx(np.array(theirs), abs=1e-5)
    assert vectors.shape == (3, 384) and encoder.max_tokens == 256


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        (None, lambda tokens: tokens.mean(0) / tokens.mean(0).norm()),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda tokens: tokens[0]),
        ({"pooling_mode": ["lasttoken", "max"]}, lambda tokens: torch.cat([tokens[-1], tokens.amax(0)])),
    ],
)
def test_it_pools_as_the_model_says_whatever_the_batch(tiny, pooling, expected):
    if pooling:
        configure(pooling)
    encoder = text_encoder(TINY)
    vectors = encoder.embed(TEXTS)
    tokens = tiny(torch.tensor([[2, 5, 6, 3]])).last_hidden_state[0].detach()
    assert vectors[0] == pytest.approx(expected(tokens).numpy(), abs=1e-6)
    assert vectors == pytest.approx(np.concatenate([encoder.embed([text]) for text in TEXTS]), abs=1e-6)
    assert [encoder.count_cut(["c " * count]) for count in (10, 11)] == [0, 1]


def test_steps_that_we_would_skip_are_refused(tiny):
    configure({"pooling_mode": "mean"}, "Dense")
    with pytest.raises(InputError, match="has the steps Transformer, Pooling, Dense"):
        text_encoder(TINY)
    configure({"pooling_mode": "weightedmean"})
    with pytest.raises(InputError, match="must pool all its tokens"):
        text_encoder(TINY)


def test_vectors_are_kept_for_these_texts_and_this_encoder(tiny, caplog):
    def is_computed(texts, hparams=TINY):
        caplog.clear()
        assert np.array_equal(cached_vectors(hparams, texts, Path("cache")), text_encoder(hparams).embed(texts))
        assert "cut 1 of 6 texts short at 12 tokens" in caplog.text  # also where the vectors were kept
        return "embedding" in caplog.text

    with architecture_only():
        assert cached_vectors(TINY, TEXTS, Path("cache")).shape == (6, 8) and not Path("cache").exists()
    assert is_computed(TEXTS)
    assert not is_computed(TEXTS, TINY | {"backbone_weights": shutil.copytree("tiny", "moved")})
    assert is_computed(TEXTS[::-1])
    digest = text_encoder(TINY).digest
    torch.nn.init.normal_(tiny.embeddings.word_embeddings.weight)
    tiny.save_pretrained("tiny")
    assert is_computed(TEXTS)
    with pytest.raises(InputError, match="differs from the one that this model was trained on"):
        text_encoder(TINY, digest)


@pytest.fixture
def reviews(tiny):
    stream = np.random.RandomState(0)
    texts = [" ".join(["ab"[row % 2], *stream.choice(["ab"[row % 2], "c"], 9)]) for row in range(60)]
    table = pd.DataFrame({"review": texts, "label": np.arange(60) % 2, "domain": np.arange(60) % 3})
    table.to_csv("reviews.csv", index=False)
    return table


def test_a_table_of_texts_trains_and_its_model_classifies_them(reviews):
    train("run", **REVIEWS, steps=30, checkpoint_freq=30)
    assert (load_model("run").classify(reviews)["class"] == reviews.label).mean() > 0.9


def test_all_algorithms_and_adapters_take_texts_or_say_what_they_need(reviews):
    needs = {"MIRO": "fine-tunes", "DRM_MIRO": "fine-tunes", "ERM_Gray": "pixels"}
    needs |= dict.fromkeys(["bn", "tent"], "BatchNorm")
    adapters = [name for name in ADAPTERS if name not in needs]
    with keep_warm():
        for name in (name for name in ALGORITHMS if name not in needs):
            train(name, **REVIEWS, algorithm=name, steps=1)
            assert load_model(name).predict_proba(["a b", "c"]).sum(axis=1) == pytest.approx([1, 1])
        train("adapted", **REVIEWS, algorithm="DRM", adapters=adapters, target_labels=(2,), steps=1)
        assert {name.partition("@")[0] for name in records("adapted")[0]["variants"]} >= set(adapters)
        for name, need in needs.items():
            with pytest.raises(InputError, match=need):
                train(name, **REVIEWS, **{"adapters": [name]} if name in ADAPTERS else {"algorithm": name})


def test_an_mlp_trains_on_the_vectors():
    def values(algorithm="ERM", **overrides):
        info = DatasetInfo("reviews", ("a", "b"), small_images=True, hparams=INPUT_KINDS["texts"].hparams)
        return SearchSpace(ALGORITHMS[algorithm], info, overrides).for_run(0, 0)

    assert type(Featurizer(InputShape((384,), "texts"), values(**TINY))) is SmallMLP
    for wrong in ({"backbone": "mlp"}, {"freeze_backbone": False}, {"algorithm": "MIRO"}):
        with pytest.raises(InputError, match="backbone"):
            values(**wrong)
    with pytest.raises(InputError, match="needs images"):
        Featurizer((384,), TINY)
