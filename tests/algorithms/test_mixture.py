import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from domainbed_drm import InputError, load_model, register_dataset
from domainbed_drm.algorithms.drm.mixture import fit_mixture, source_moments
from domainbed_drm.algorithms.drm.model import DRM
from domainbed_drm.core.registry import dataset_class, register_algorithm
from domainbed_drm.datasets import ColoredDigits
from helpers import ROOT, SHAPE, build, make_images, minibatches, records, same_tensors, split_domain, train, weights


def made_up_sources(count=3, size=400, seed=0, heads=3, classes=4):
    generator = torch.Generator().manual_seed(seed)
    width = heads * classes
    return [
        (torch.randn(size, width, generator=generator) @ torch.randn(width, width, generator=generator) + k).view(
            size, heads, classes
        )
        for k in range(count)
    ]


def fitted(sources, target):
    return fit_mixture(source_moments([source.split(64) for source in sources]), target.split(50))


def by_the_formulas(sources, target):
    def joined(logits):
        logits = logits.double().numpy()
        return (logits - logits.mean(2, keepdims=True)).reshape(len(logits), -1)

    zs = [joined(source) for source in sources]
    centre = np.mean([z.mean(0) for z in zs], axis=0)
    variances, axes = np.linalg.eigh(np.mean([(z - centre).T @ (z - centre) / len(z) for z in zs], axis=0))
    kept = [i for i in np.argsort(-variances)[:16] if variances[i] >= 1e-6 * variances.max()]

    def products(z):
        u = np.column_stack([(z - centre) @ axes[:, kept] / np.sqrt(variances[kept]), np.ones(len(z))])
        return np.einsum("ni,nj->nij", u, u).reshape(len(z), -1)

    m = np.array([products(z).mean(0) for z in zs])
    noise = np.mean([products(z).var(0).sum() / len(z) for z in zs])
    d = products(joined(target)).mean(0) - m.mean(0)
    U, s, Vt = np.linalg.svd((m - m.mean(0)).T, full_matrices=False)
    U, s, Vt = U[:, :-1], s[:-1], Vt[:-1]
    return Vt.T @ (s / np.maximum(s**2 - noise, s**2 / 2) * (U.T @ d)), ((U.T @ d) ** 2).sum() / (d**2).sum()


@pytest.mark.parametrize(("classes", "size"), [(2, 400), (9, 400), (9, 12)])
def test_the_fit_follows_its_formulas(classes, size):
    *sources, target = made_up_sources(4, size, classes=classes)
    sources[1] = sources[1][: size // 2]
    shift, r2 = by_the_formulas(sources, target)
    fit = fitted(sources, target)
    assert fit.r2 == pytest.approx(r2) and 0 < r2 < 1
    assert fit.weights(full=True).tolist() == pytest.approx(1 / 3 + shift)
    assert fit.weights().tolist() == pytest.approx(1 / 3 + r2 * shift)


@pytest.mark.parametrize("weights", [(0.2, 0.3, 0.5), (1, 0, 0), (-1, 0.5, 1.5), (2, -0.5, -0.5)])
def test_known_weights_are_recovered(weights):
    """Each source holds three kinds of sample, in shares of its own. The target's shares are a mixture of those."""
    kinds = made_up_sources(size=300)
    shares = torch.tensor([[12, 8, 8], [8, 12, 8], [8, 8, 12]]) * 5

    def holding(copies):
        return torch.cat([kind.repeat(round(n), 1, 1) for kind, n in zip(kinds, copies.tolist(), strict=True)])

    fit = fitted([holding(own) for own in shares], holding(torch.tensor(weights).double() @ shares.double()))
    assert fit.r2 == pytest.approx(1)
    assert fit.weights().tolist() == pytest.approx(weights, abs=0.06)  # the correction expects noise, and there is none


def test_the_order_of_samples_and_sources_does_not_matter():
    *sources, target = made_up_sources(4, classes=9)
    usual = fitted(sources, target)
    shuffled = [logits[torch.randperm(400)][:, [2, 0, 1]] for logits in (sources[2], sources[0], sources[1], target)]
    fit = fitted(shuffled[:3], shuffled[3])
    assert [fit.r2, *fit.shift.tolist()] == pytest.approx([usual.r2, *usual.shift[[2, 0, 1]].tolist()])


SOURCE, OTHER = made_up_sources(2)
CONSTANT = torch.full((10, 3, 4), 0.3).cumsum(2)


@pytest.mark.parametrize(
    ("sources", "target", "r2"),
    [
        ([SOURCE, SOURCE.flip(0), SOURCE], OTHER, 0),
        ([SOURCE] * 3, SOURCE.flip(0), 1),
        ([SOURCE], OTHER, 0),
        ([CONSTANT, CONSTANT[:7], CONSTANT[:3]], OTHER, 1),
        ([0 * CONSTANT] * 2, 0 * CONSTANT, 1),
        ([SOURCE, OTHER], CONSTANT * math.nan, 0),
        ([SOURCE, CONSTANT * math.inf], OTHER, 0),
        ([CONSTANT * math.nan] * 2, CONSTANT * math.nan, 0),
    ],
    ids=["identical", "all identical", "one", "constant", "zero", "nan target", "infinite source", "all nan"],
)
def test_where_nothing_tells_the_sources_apart_they_weigh_alike(sources, target, r2):
    fit = fitted(sources, target)
    assert fit.r2 == r2 and fit.weights(full=True).tolist() == [1 / len(sources)] * len(sources)


def test_samples_that_are_not_finite_are_left_out_and_one_sample_is_enough():
    *sources, target = made_up_sources(4)
    spoilt = [torch.cat([logits, CONSTANT[:1] * math.nan, CONSTANT[:1] * math.inf]) for logits in (*sources, target)]
    torch.testing.assert_close(fitted(spoilt[:3], spoilt[3]).weights(), fitted(sources, target).weights())
    weights = fitted([source[:1] for source in sources], target[:1]).weights(full=True)
    assert weights.isfinite().all() and weights.sum().item() == pytest.approx(1)


def test_residual_heads_begin_as_the_pooled_head_and_keep_it_as_their_mean():
    model, x, batches = build("DRM_Residual"), torch.randn(5, *SHAPE), minibatches(9)
    assert torch.equal(model.head_logits(x), model.heads.pooled(model.featurizer(x)).expand(3, -1, -1))
    for step in range(5):
        model.update(minibatches(step))
    heads, pooled = model.head_logits(x), model.heads.pooled(model.featurizer(x))
    assert not torch.allclose(heads[0], heads[1], atol=1e-3)
    torch.testing.assert_close([heads.mean(0), model.predict(x)], [pooled, pooled])
    own = sum(F.cross_entropy(model.head_logits(x)[k], y) for k, (x, y) in enumerate(batches)) / 3
    shared = sum(F.cross_entropy(model.predict(x), y) for x, y in batches) / 3
    assert model.update(batches)["loss"].item() == pytest.approx((own + shared).item() / 2)


DIGITS = {"dataset": "ColoredDigits", "test_envs": (2,), "steps": 41, "checkpoint_freq": 20}


def held_out_digits():
    torch.manual_seed(0)
    domain = ColoredDigits(None, [2], {})[2]
    rows = split_domain(len(domain), 2, 0, 0.2, True)["in"]
    return domain.to_input(domain.inputs[rows]), domain.labels[rows]


@pytest.mark.parametrize("name", ["DRM", "DRM_Pooled", "DRM_Separate", "DRM_Residual"])
def test_a_saved_model_adapts_to_the_weights_and_accuracy_of_its_record(name):
    train("run", algorithm=name, **DIGITS)
    record, (x, y) = records("run")[-1], held_out_digits()
    for variant, inputs in (("mix", x), ("mix-full", DataLoader(TensorDataset(x, y), 100))):
        model = load_model("run/model.pkl")
        weights, r2 = model.adapt(inputs, variant)
        recorded = [record["diagnostics"][f"{variant}_{what}"]["env2_in"] for what in ("weight0", "weight1", "r2")]
        assert [*weights.tolist(), r2] == pytest.approx(recorded, abs=1e-3)
        logits = model.predict(x)
        assert (logits.argmax(1) == y).float().mean() == pytest.approx(
            record["variants"][variant]["env2_in_acc"], abs=1e-3
        )
        torch.testing.assert_close(logits[:1], model.predict(x[:1]), atol=1e-4, rtol=1e-4)
        for k in (0, 1):
            assert record["variants"][variant][f"env{k}_out_acc"] == record["variants"][f"head{k}"][f"env{k}_out_acc"]
    again = load_model("run")
    again.load_state_dict(model.state_dict())
    assert torch.equal(again.predict(x), logits)


def test_the_targets_labels_change_no_weight_and_no_prediction():
    @register_dataset
    class Shuffled(ColoredDigits):
        def __init__(self, *args):
            super().__init__(*args)
            labels = self.datasets[2].labels
            self.datasets[2].labels = labels[torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))]

    train("true", algorithm="DRM_Residual", **DIGITS)
    train("shuffled", algorithm="DRM_Residual", **DIGITS | {"dataset": "Shuffled"})
    assert [r["diagnostics"] for r in records("true")] == [r["diagnostics"] for r in records("shuffled")]
    assert records("true")[-1]["variants"]["mix"] != records("shuffled")[-1]["variants"]["mix"]
    assert same_tensors(weights("true"), weights("shuffled"))


def test_a_model_without_moments_and_a_poor_fit_say_so(caplog):
    with pytest.raises(InputError, match="no moments of its sources"):
        load_model(ROOT / "tests/stored/1/out/9b6a09bef8a013d8245c44933cd8aa17").adapt(torch.zeros(4, 2))
    train("run", algorithm="DRM", hooks=("sma",), **DIGITS | {"hparams": {"backbone": "mlp", "sma_start": 2}})
    with pytest.raises(InputError, match="no moments of its sources"):
        load_model("run/model+sma.pkl").adapt(torch.zeros(4, *SHAPE))
    with pytest.raises(InputError, match="at least one input"):
        load_model("run").adapt([])
    assert load_model("run").adapt(torch.ones(99, *SHAPE)).r2 < 0.5 and "low R²" in caplog.text
    load_model("run").adapt(torch.cat([torch.rand(3, *SHAPE), torch.full((90, *SHAPE), math.nan)]))
    assert "only 3 usable inputs" in caplog.text
    for mistake in (None, torch.rand(SHAPE), (torch.rand(4, *SHAPE), torch.ones(4))):
        with pytest.raises(InputError, match="adapt takes a tensor"):
            load_model("run").adapt(mistake)
    tuned = load_model("run")
    next(tuned.featurizer.parameters()).data *= 1.1
    with pytest.raises(InputError, match="no moments of its sources"):
        tuned.adapt(torch.rand(99, *SHAPE))


def test_predict_adapts_to_a_folder(cli, refused):
    make_images("data", "abc", count=5)
    hparams = {"backbone": "mlp", "image_size": 28, "batch_size": 4}
    for name in ("DRM_Residual", "ERM"):
        train(name, algorithm=name, dataset="folder:data", hparams=hparams, loader_workers=0)
    result = cli("predict", "--model", "DRM_Residual", "--adapt_to", "data/a", "data/a/cat")
    inputs = torch.stack([x for x, _ in map(dataset_class("folder:data")("", [0], hparams)[0].__getitem__, range(10))])
    weights, r2 = load_model("DRM_Residual").adapt(inputs)
    assert [[float(row[f"weight_{d}"]) for d in "bc"] for row in result.rows] == [
        pytest.approx(weights.tolist(), abs=1e-4)
    ] * 5
    assert f"R² = {r2:.2f}" in result.err
    assert "DRM's family" in refused("predict", "--model", "ERM", "--adapt_to", "data/a", "data/a")
    with pytest.raises(InputError, match="DRM's family"):
        load_model("ERM").adapt("data/a")
    assert "no selector" in refused(
        "predict", "--model", "DRM_Residual", "--adapt_to", "data/a", "--gamma", 1, "data/a"
    )


def test_the_best_model_for_the_mixture_is_the_one_that_the_table_scores(cli):
    train("run", algorithm="DRM_Residual", save_best_model=True, **DIGITS)
    rows = cli("collect_results", "--input_dir", "run", "--selection", "training_domain", "--format", "csv").rows
    model, (x, y) = load_model("run/model_best+mix.pkl"), held_out_digits()
    model.adapt(x)
    accuracy = (model.predict(x).argmax(1) == y).float().mean().item()
    assert [float(row["mean"]) for row in rows if row["variant"] == "mix"] == pytest.approx([100 * accuracy], abs=0.1)


def test_a_subclass_that_changes_the_batch_and_a_model_past_the_limit_run_without_a_mixture(monkeypatch, caplog):
    @register_algorithm
    class Doubled(DRM):
        def infer(self, x):
            both = super().infer(torch.cat([x, x.flip(-1)]))
            return replace(both, logits=both.logits[: len(x)], variants={}, diagnostics={})

    train("doubled", algorithm="Doubled", steps=1)
    monkeypatch.setattr("domainbed_drm.algorithms.drm.head_mixer.MOST_LOGITS", 3)
    train("wide", algorithm="DRM", steps=1)
    assert "lacks a row" in caplog.text and "the limit is 3" in caplog.text
    assert "mix" not in records("doubled")[0]["variants"] | records("wide")[0]["variants"]
    with pytest.raises(InputError, match="past the limit of 3"):
        load_model("wide").adapt(torch.zeros(4, *SHAPE))
