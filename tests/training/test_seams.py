"""What a run offers an algorithm: setup, checkpoints of its attributes, optimizers and whole-split variants."""

from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from domainbed_drm import InputError, Prediction, load_model, register_algorithm
from domainbed_drm.algorithms import ERM, IRM, SplitRule
from domainbed_drm.core.registry import dataset_class
from domainbed_drm.runtime import kept_batches as kept
from domainbed_drm.testing import Unfit, check_algorithm
from domainbed_drm.testing.algorithm import run_checks
from helpers import StopAt, build, in_pieces, outcome, records, same_tensors, split_domain, train, weights


def resumes_exactly(algorithm, **options):
    train("whole", algorithm=algorithm, steps=9, **options)
    stops = in_pieces("pieces", 8, algorithm=algorithm, steps=9, **options)
    assert stops >= 3 and "Resuming after" in Path("pieces/out.txt").read_text()
    return outcome("whole") == outcome("pieces") and same_tensors(weights("whole"), weights("pieces"))


class Tally:
    def __init__(self):
        self.counts = np.zeros(2)

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


class Schedules:
    def setup(self, run):
        self.run = run
        self.gain = nn.Parameter(torch.ones(()))
        self.schedulers = [
            lr_scheduler.CosineAnnealingLR(self.optimizer, run.total_steps),
            lr_scheduler.MultiStepLR(self.optimizer, [2, 6], gamma=0.9),
        ]
        self.extras = {"tally": Tally()}

    def update(self, minibatches, unlabeled=None):
        self.extras["tally"].counts += 1
        scale = float(self.extras["tally"].counts[0]) / (1 + self.run.step)
        metrics = super().update([(x * scale, y) for x, y in minibatches])
        for scheduler in self.schedulers:
            scheduler.step()
        return metrics | {"lr": self.optimizer.param_groups[0]["lr"]}


@pytest.mark.parametrize("base", [ERM, IRM])
def test_every_attribute_with_a_state_dict_resumes(base, caplog):
    cls = register_algorithm(type("Scheduled", (Schedules, base), {}))
    early = {"irm_penalty_anneal_iters": 3} if base is IRM else {}  # where it replaces its optimizer
    assert resumes_exactly("Scheduled", hparams={"backbone": "mlp"} | early)
    assert not caplog.text
    assert records("whole")[-1]["lr"] == pytest.approx(1e-3 if base is IRM else 1.2e-5, rel=0.05)
    assert load_model("whole").gain == 1
    if base is ERM:
        check_algorithm(cls)


def test_a_scheduler_that_is_made_in_mid_course_restarts_the_run_and_fails_the_check(caplog):
    @register_algorithm
    class Lazy(ERM):
        scheduler = None

        def update(self, minibatches, unlabeled=None):
            self.scheduler = self.scheduler or lr_scheduler.StepLR(self.optimizer, 2)
            metrics = super().update(minibatches)
            self.scheduler.step()
            return metrics

    train("whole", algorithm="Lazy")
    assert not train("run", StopAt(9), algorithm="Lazy")
    train("run", algorithm="Lazy")
    assert outcome("run") == outcome("whole") and "must be made in __init__ or setup" in caplog.text
    with pytest.raises(Unfit, match="resumes exactly"):
        check_algorithm(Lazy)


class Box:
    count = 0


HIDING_PLACES = {
    "an object": (Box, lambda box: setattr(box, "count", box.count + 1)),
    "a wrapping counter": (lambda: [0], lambda cell: cell.append((cell.pop() + 1) % 5)),
    "a deque": (deque, lambda queue: queue.append(1)),
    "a set": (set, lambda seen: seen.add(len(seen))),
    "torch's generator": (lambda: torch.Generator().manual_seed(0), lambda g: torch.rand(1, generator=g)),
    "numpy's generator": (lambda: np.random.default_rng(0), lambda g: g.random()),
}


def hiding(place):
    make, advance = HIDING_PLACES[place]

    class Hides(ERM):
        def setup(self, run):
            self.hidden = make()

        def update(self, minibatches, unlabeled=None):
            advance(self.hidden)
            return super().update(minibatches)

    return Hides


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_the_check_finds_state_that_a_resume_loses(place):
    assert "difference in hidden" in dict(run_checks(hiding(place)))["resumes exactly"]


def test_a_run_whose_checkpoint_lacks_state_starts_again(caplog):
    register_algorithm(hiding("an object"))
    train("run", StopAt(9), algorithm="Hides")
    train("run", algorithm="Hides")
    assert "lacks hidden of Hides" in caplog.text and "Resuming" not in Path("run/out.txt").read_text()
    assert [record["step"] for record in records("run")] == [0, 2, 4, 5]


def test_a_plain_counter_resumes():
    @register_algorithm
    class Anneals(ERM):
        count = 0

        def update(self, minibatches, unlabeled=None):
            self.count += 1
            return super().update([(x / self.count, y) for x, y in minibatches])

    assert resumes_exactly("Anneals", hparams={"backbone": "mlp"})
    assert load_model("pieces/model.pkl").count == 9


def test_setup_learns_the_steps_and_may_not_read_data():
    @register_algorithm
    class Eager(ERM):
        def setup(self, view, warm_up=10):
            assert view.total_steps == 6
            view.validation_loss()

    with pytest.raises(InputError, match="only once training has begun"):
        train("run", algorithm="Eager")


def test_what_is_frozen_resumes_and_an_attribute_may_have_any_strides():
    @register_algorithm
    class HeadFirst(ERM):
        def setup(self, run):
            self.run, self.column = run, torch.ones(1, 5)[:, 0]
            self.featurizer.requires_grad_(False)

        def update(self, minibatches, unlabeled=None):
            if self.run.step == 1:
                self.featurizer.requires_grad_(True)
            return super().update(minibatches)

    assert resumes_exactly("HeadFirst")


def gathers(self, x):
    self.seen = [*getattr(self, "seen", []), x]


CONTAMINATIONS = {
    "a weight": lambda self, x: self.classifier.bias.data.add_(1e-6),
    "a list": gathers,
    "a counter": lambda self, x: setattr(self, "calls", getattr(self, "calls", 0) + 1),
}


@pytest.mark.parametrize("what", CONTAMINATIONS)
def test_a_predict_that_changes_its_model_is_stopped_before_any_record(what):
    @register_algorithm
    class Adapts(ERM):
        def predict(self, x):
            if not self.training:
                CONTAMINATIONS[what](self, x)
            return self.network(x)

    with pytest.raises(InputError, match="as an adapter"):
        train("run", algorithm="Adapts")
    assert records("run") == []


def test_a_predict_that_leans_on_its_last_batch_is_stopped_and_one_that_only_notes_it_is_not():
    @register_algorithm
    class Notes(ERM):
        last = torch.zeros(())

        def predict(self, x):
            self.last = self.featurizer(x)
            return self.classifier(self.last)

    @register_algorithm
    class Leans(Notes):
        def predict(self, x):
            shift = 100 * self.last.detach().mean()
            return super().predict(x) + shift

    assert train("notes", algorithm="Notes", hooks=("sma",))
    with pytest.raises(InputError, match="its later predictions"):
        train("leans", algorithm="Leans")


@pytest.mark.parametrize("algorithm", ["ERM", "IRM", "DANN", "DRM"])
@pytest.mark.parametrize(("name", "kind"), [("adamw", torch.optim.AdamW), ("sgd", torch.optim.SGD)])
def test_the_optimizer_is_a_hyperparameter(algorithm, name, kind):
    model = build(algorithm, optimizer=name)
    assert type(model.gen_opt if algorithm == "DANN" else model.optimizer) is kind
    assert resumes_exactly(algorithm, hparams={"backbone": "mlp", "optimizer": name})


def test_an_algorithm_with_its_own_optimizer_refuses_another():
    register_algorithm(type("Own", (ERM,), {"new_optimizer": lambda self: torch.optim.Adam(self.parameters())}))
    with pytest.raises(InputError, match="can't honour"):
        train("run", algorithm="Own", hparams={"backbone": "mlp", "optimizer": "sgd"})


@pytest.mark.parametrize("in_memory", [1, 2**25])
def test_a_whole_split_variant_costs_no_further_pass(cli, monkeypatch, in_memory):
    monkeypatch.setattr(kept, "MOST_BYTES_IN_MEMORY", in_memory)
    encoded, observed = [], []

    @register_algorithm
    class Centres(ERM):
        def infer(self, x):
            encoded.append(len(x))
            logits = self.predict(x)
            return Prediction(logits, kept=logits)

        def observe_validation(self, sources):
            observed.append([len(torch.cat(list(batches))) for batches in sources])

        def infer_split(self, kept, source):
            mean = torch.cat(list(kept)).mean(0)
            return SplitRule(lambda logits: {"centred": logits - mean}, {"source": -1 if source is None else source})

    train("run", dataset="ColoredDigits", algorithm="Centres", steps=1)
    assert sum(size for size in encoded if size != 8) == 16173 and observed == [[1078, 1078]]
    torch.manual_seed(0)
    domain = dataset_class("ColoredDigits")(None, [0], {})[0]
    rows = split_domain(len(domain), 0, 0, 0.2, True)["in"]
    logits = load_model("run").predict(domain.to_input(domain.inputs[rows]))
    expected = ((logits - logits.mean(0)).argmax(1) == domain.labels[rows]).float().mean().item()
    (record,) = records("run")
    assert record["variants"]["centred"]["env0_in_acc"] == pytest.approx(expected, abs=1e-3) != record["env0_in_acc"]
    assert [record["diagnostics"]["source"][f"env{domain}_out"] for domain in range(3)] == [-1, 0, 1]
    assert "Centres (centred) *" in cli("collect_results", "--input_dir", "run").out
