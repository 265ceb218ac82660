import math

import numpy as np
import pytest
import torch

from domainbed_drm import Adapter, register_adapter
from domainbed_drm.adapters.t3a import T3A
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.registry import dataset_class
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.testing import Unfit, check_adapter
from domainbed_drm.training.evaluation.scorers import AdapterScorer
from domainbed_drm.training.evaluation.split_reader import SplitReader
from domainbed_drm.training.run import Run
from helpers import ROOT, SHAPE, build, records, same_tensors, split_domain, train, weights


def t3a_by_its_definition(weight, bias, batches, most):
    supports, predictions = list(weight), []
    for features in batches:
        supports += list(features)
        logits = torch.stack(supports) @ weight.T + bias
        entropies = torch.distributions.Categorical(logits=logits.double()).entropy()
        templates = []
        for label in range(len(weight)):
            own = sorted(
                (row for row in range(len(supports)) if logits[row].argmax() == label), key=entropies.__getitem__
            )
            total = sum((supports[row] / supports[row].norm() for row in own[:most]), torch.zeros(weight.shape[1]))
            templates.append(total / total.norm() if own else total)
        predictions.append(features @ torch.stack(templates).T)
    return torch.cat(predictions)


@pytest.mark.parametrize("most", [1, 5, -1])
@pytest.mark.parametrize("name", ["ERM", "DRM"])
def test_t3a_follows_its_definition(name, most):
    model = build(name).eval().requires_grad_(False)
    heads = list(model.heads) if name == "DRM" else [model.classifier]
    batches = (9 * torch.randn(70, *SHAPE, generator=torch.Generator().manual_seed(0))).split(32)
    features = [model.featurizer(x).repeat(1, len(heads)) for x in batches]
    weight, bias = torch.cat([h.weight for h in heads], 1) / len(heads), sum(h.bias for h in heads) / len(heads)
    expected = t3a_by_its_definition(weight, bias, features, None if most == -1 else most)
    adapter = T3A(model, {"t3a_supports": most})
    torch.testing.assert_close(torch.cat([adapter.predict(x) for x in batches]), expected, atol=1e-4, rtol=1e-4)


class Learns(Adapter):
    """Trains its model, draws random numbers and spoils its inputs."""

    def fit(self, batches):
        for x in batches:
            x.zero_()

    def predict(self, x):
        with torch.enable_grad():
            self.model.update([(x, torch.randint(2, (len(x),)))])
        return self.model.predict(x)


def test_scoring_a_split_changes_no_other_split_and_no_training():
    register_adapter("learns")(Learns)
    train("plain", algorithm="Mixup")
    for mode in ("needed", "all"):
        train(mode, algorithm="Mixup", adapters=("learns", "t3a"), eval=mode)
    assert same_tensors(weights("plain"), weights("all"))
    for plain, some, every in zip(*map(records, ("plain", "needed", "all")), strict=True):
        assert plain["diagnostics"] == some["diagnostics"] and plain["loss"] == some["loss"]
        assert all(some["variants"][name].items() <= every["variants"][name].items() for name in ("learns", "t3a"))


def test_an_adapter_gets_a_fresh_copy_and_a_splits_inputs_in_a_fixed_shuffled_order():
    made = []

    @register_adapter("spy")
    class Spy(Adapter):
        def fit(self, batches):
            self.looked, self.met = [list(batches), list(batches)], []
            made.append(self)

        def predict(self, x):
            self.met.append(x)
            return self.model.predict(x)

    train("run", dataset="ColoredDigits", adapters=("spy",), steps=1)
    assert len({id(spy.model) for spy in made}) == 6 and not any(spy.model.training for spy in made)
    torch.manual_seed(0)
    domain = dataset_class("ColoredDigits")(None, [0], {})[0]
    expected = domain.to_input(domain.inputs[split_domain(len(domain), 0, 0, 0.2, True)["in"]])
    test = made[2]
    assert all(torch.equal(torch.cat(batches), expected) for batches in (*test.looked, test.met))
    assert [len(x) for x in test.met] == [32] * 134 + [25]
    (record,) = records("run")
    assert record["variants"]["spy"]["env0_in_acc"] == record["env0_in_acc"]


@pytest.mark.parametrize("test_envs", [(0,), (0, 1)])
def test_an_adapter_gets_every_label_of_the_sources_but_those_of_the_split_that_is_scored(test_envs):
    seen = []

    class Greedy(Adapter):
        def observe_sources(self, sources):
            seen.append(torch.cat([y for own in (*sources.training, *sources.validation) for _, y in own]))

    with Run(RunSpec(dataset="Debug28", test_envs=test_envs, holdout_fraction=0.5, hparams={"backbone": "mlp"})) as run:
        reader = SplitReader(run.spec, run.data, run.loader, 1024, 0)

        def given_to_score(split):
            AdapterScorer(reader, "greedy", Greedy, run.algorithm, run.hparams).score(split)
            return seen.pop()

        for shuffled in run.data.splits:
            before = [given_to_score(split) for split in run.data.splits]
            labels = run.data.domains[shuffled.domain].labels
            labels[shuffled.indices] = labels[np.roll(shuffled.indices, 1)]
            for split, earlier in zip(run.data.splits, before, strict=True):
                is_hidden = split is shuffled or shuffled.domain in test_envs
                assert torch.equal(given_to_score(split), earlier) == is_hidden


@pytest.mark.parametrize("name", ["ERM", "DRM", "DRM_Residual", "DRM_Separate"])
def test_features_are_what_the_last_layers_get(name):
    model, x = build(name).eval(), torch.randn(3, *SHAPE)
    assert torch.equal(model.features(x), model.featurizer(x))
    model.features = own = torch.nn.Flatten()  # as torchvision's networks have
    assert model.features is own


def test_the_built_in_and_the_example_are_fit(cli):
    flags = ["--plugin", *(ROOT / f"algorithms/{name}_adapter.py" for name in ("centring", "nearest_mean"))]
    assert cli("check", "adapter", "t3a", "centred", "nearest_mean", *flags).out.count("  ok  ") == 12
    assert cli("check", "adapter", "t3a", "--algorithm", "DRM_Separate").out.count("  ok  ") == 4


class Remembers(Adapter):
    total = torch.zeros(4)

    def predict(self, x):
        self.total += self.model.predict(x).mean(0) / 1000  # in place, and so for the whole class
        return self.model.predict(x) - self.total


class Whitens(Adapter):
    def predict(self, x):
        return self.model.predict(x) / self.model.predict(x).std(0)


class Inverts(Adapter):
    def predict(self, x):
        return -self.model.predict(x)


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(
    ("cls", "check"),
    [(Remembers, "one split changes no other"), (Whitens, "shapes and finite"), (Inverts, "keeps an easy task")],
)
def test_each_check_catches_its_fault(cls, check):
    with pytest.raises(Unfit, match=f"\n  {check}"):
        check_adapter(cls)


def test_meaningless_output_is_not_scored_without_a_word(caplog):
    register_adapter("features")(type("Features", (Adapter,), {"predict": lambda self, x: self.model.featurizer(x)}))
    register_adapter("nan")(type("Nan", (Adapter,), {"predict": lambda self, x: self.model.predict(x) * math.nan}))
    with pytest.raises(InputError, match=r"predict of features must give logits of the shape \(3, 2\)"):
        train("features", adapters=("features",))
    train("nan", adapters=("nan",), steps=1)
    assert "some logits of nan aren't finite" in caplog.text
