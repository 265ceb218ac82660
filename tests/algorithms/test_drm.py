import math

import numpy as np
import pytest
import torch

from domainbed_drm.algorithms.drm.weighting import group_means, head_weights
from helpers import SHAPE, build, minibatches, same_tensors

FAMILY = ["DRM", "DRM_CORAL", "DRM_Separate", "DRM_Pooled"]
SELECTORS = ["pem", "csm", "l2sm", "nnm"]


def trained(name="DRM", domains=3, **hparams):
    model = build(name, domains, **hparams)
    for step in range(4):
        model.update(minibatches(step, domains))
    return model.eval()


def inputs(count, seed=9):
    return 2 * torch.randn(count, *SHAPE, generator=torch.Generator().manual_seed(seed)) + 1


def softmax(z):
    exponentials = np.exp(z - z.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


@pytest.mark.parametrize("seed", range(5))
def test_weights(seed):
    scores = torch.rand(4, 50, generator=torch.Generator().manual_seed(seed), dtype=torch.double)
    scores[seed % 4, :3] = 0
    for gamma in (0, 0.5, 5, 1e300, math.inf):
        torch.testing.assert_close(head_weights(scores, gamma).sum(0), torch.ones(50, dtype=torch.double))
    assert (head_weights(scores, 0) == 0.25).all()
    torch.testing.assert_close(head_weights(scores, 1e9), head_weights(scores, math.inf))
    powers = scores[:, 3:] ** -2
    torch.testing.assert_close(head_weights(scores, 2)[:, 3:], powers / powers.sum(0))


def test_one_hot_choice_is_unclamped_and_takes_the_first_on_a_tie():
    scores = torch.tensor([[1e-20, 0.5], [1e-30, 0.5], [1.0, 0.5]])
    assert head_weights(scores, math.inf).T.tolist() == [[0, 1, 0], [1, 0, 0]]


def test_the_last_group_may_be_short():
    assert group_means(torch.arange(5.0)[None], 3).tolist() == [[1, 1, 1, 3.5, 3.5]]


@pytest.mark.parametrize("name", FAMILY)
@torch.no_grad()
def test_every_variant_follows_its_formula(name):
    with torch.enable_grad():
        model = trained(name, drm_group_size=4)
    sources = [[x[:5], x[5:]] for x, _ in minibatches(50)]
    model.calibrate(sources)
    x = inputs(10)

    def features(batch, head):
        encoder = model.featurizer.encoders[head] if name == "DRM_Separate" else model.featurizer
        return encoder(batch).double().numpy()

    logits = model.head_logits(x).double().numpy()
    centroids = [features(torch.cat(batches), k).mean(0) for k, batches in enumerate(sources)]
    domain = list(softmax(model.selectors["nnm"].network(model.featurizer(x)).double().numpy()).T)
    if name == "DRM_Pooled":
        centroids, domain = [*centroids, np.mean(centroids, axis=0)], [*domain, np.full(10, 1 / 3)]
    pairs = [(features(x, k), centroid) for k, centroid in enumerate(centroids)]
    scores = {
        "pem": -(softmax(logits) * np.log(softmax(logits))).sum(-1),
        "csm": np.array([1 - f @ c / np.linalg.norm(f, axis=1) / np.linalg.norm(c) for f, c in pairs]),
        "l2sm": np.array([np.linalg.norm(f - c, axis=1) for f, c in pairs]),
        "nnm": 1 - np.array(domain),
    }
    expected = {"uniform": logits.mean(0)} | {f"head{k}": own for k, own in enumerate(logits)}
    for selector, by_sample in scores.items():
        by_batch = np.stack([by_sample[:, i // 4 * 4 : i // 4 * 4 + 4].mean(1) for i in range(10)], axis=1)
        for scope, h in (("sample", by_sample), ("batch", by_batch)):
            expected[f"{selector}-{scope}"] = logits[h.argmin(0), np.arange(10)]
            for gamma in (1, 5):
                w = h**-gamma / (h**-gamma).sum(0)
                expected[f"{selector}-{scope}-g{gamma}"] = (w[:, :, None] * logits).sum(0)

    prediction = model.infer(x)
    assert prediction.variants.keys() == expected.keys()
    for variant, values in expected.items():
        np.testing.assert_allclose(prediction.variants[variant], values, atol=1e-4, err_msg=variant)
    for k in range(len(logits)):
        np.testing.assert_allclose(prediction.diagnostics[f"head{k}_entropy"], scores["pem"][k], atol=1e-6)
        assert prediction.diagnostics[f"head{k}_chosen"].tolist() == (scores["pem"].argmin(0) == k).tolist()


@pytest.mark.parametrize(
    ("hparams", "variant"),
    [
        ({}, "pem-sample"),
        ({"drm_selector": "csm", "drm_scope": "batch"}, "csm-batch"),
        ({"drm_selector": "nnm", "drm_gamma": 5}, "nnm-sample-g5"),
        ({"drm_gamma": 0}, "uniform"),
    ],
)
def test_predict_is_the_chosen_variant_and_the_choice_changes_no_weight(hparams, variant):
    model, x = trained(**hparams), inputs(9)
    prediction = model.infer(x)
    assert prediction.same_as == variant
    assert torch.equal(model.predict(x), prediction.logits)
    torch.testing.assert_close(prediction.logits, prediction.variants[variant])
    assert same_tensors(model.state_dict(), trained().state_dict())


def test_all_variants_come_from_one_forward_pass():
    model, calls = trained(), []
    model.featurizer.register_forward_hook(lambda *_: calls.append(1))
    model.infer(inputs(3))
    assert len(calls) == 1


@pytest.mark.parametrize("selector", SELECTORS)
def test_sample_scope_does_not_depend_on_the_batch(selector):
    model, x = trained(drm_selector=selector), inputs(12)
    torch.testing.assert_close(model.predict(x), torch.cat([model.predict(one[None]) for one in x]))


def test_groups_do_not_depend_on_the_batch_size():
    model, x = trained(drm_scope="batch", drm_gamma=50, drm_group_size=5), inputs(23)
    assert [model.eval_batch_size(size) for size in (3, 12)] == [5, 10]
    torch.testing.assert_close(model.predict(x), torch.cat([model.predict(part) for part in x.split(10)]))


@pytest.mark.parametrize("name", ["DRM", "DRM_Separate", "DRM_Pooled"])
def test_a_head_gets_gradient_from_its_own_domain_alone(name):
    def gradients(batches):
        model = build(name)
        model.update(batches)
        return [head.weight.grad for head in model.heads]

    batches = minibatches(0)
    changed = [batches[0], minibatches(1)[1], batches[2]]
    unaffected = [torch.allclose(a, b, atol=1e-7) for a, b in zip(gradients(batches), gradients(changed), strict=True)]
    assert unaffected == [True, False, True] + [False] * (name == "DRM_Pooled")


def test_the_loss_is_the_mean_over_domains():
    model, batches = build("DRM"), minibatches(0)
    losses = [torch.nn.functional.cross_entropy(model.head_logits(x)[k], y) for k, (x, y) in enumerate(batches)]
    assert model.update(batches)["loss"].item() == pytest.approx(sum(losses).item() / 3)


def test_with_one_source_every_variant_is_that_head():
    model, x = trained(domains=1), inputs(6)
    for logits in model.infer(x).variants.values():
        torch.testing.assert_close(logits, model.head_logits(x)[0])


def test_update_keeps_centroids_as_a_moving_average():
    model, means = build("DRM"), []
    for step in range(2):
        means.append(torch.stack([model.featurizer(x).mean(0) for x, _ in minibatches(step)]))
        model.update(minibatches(step))
    torch.testing.assert_close(model.selectors["csm"].centroids, 0.9 * means[0] + 0.1 * means[1])


def test_the_discriminator_learns_and_leaves_the_rest_alone():
    model, without = (build("DRM", lr=1e-6) for _ in range(2))  # random labels would soon erase the features
    del without.selectors.members["nnm_selector"]
    stream = torch.get_rng_state()
    for step in range(200):
        model.update(minibatches(step))
        without.update(minibatches(step))
    assert torch.equal(stream, torch.get_rng_state())
    assert torch.equal(model.head_logits(inputs(4)), without.head_logits(inputs(4)))
    for k, (x, _) in enumerate(minibatches(99, size=40)):
        assert model.selectors["nnm"](model.featurizer(x), None).mean(1).argmin() == k


def test_a_subclass_keeps_its_own_predict():
    class FirstHead(type(build("DRM"))):
        def predict(self, x):
            return self.head_logits(x)[0]

    model, x = FirstHead(SHAPE, 4, 3, {"backbone": "mlp"}), inputs(9)
    assert torch.equal(model.infer(x).logits, model.predict(x))
