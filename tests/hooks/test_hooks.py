import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from domainbed_drm import Hook, InputError, load_model, register_algorithm, register_hook
from domainbed_drm.algorithms import ERM
from domainbed_drm.core.registry import dataset_class
from domainbed_drm.core.store.records import with_metrics_by_name
from domainbed_drm.testing import Unfit, check_hook
from helpers import ROOT, StopAt, in_pieces, outcome, records, same_tensors, split_domain, train, weights

DIGITS = {"dataset": "ColoredDigits", "steps": 12, "checkpoint_freq": 4}


def own_numbers(folder):
    added = ("variants", "variant_info", "hparams")
    named = map(with_metrics_by_name, outcome(folder))
    return [{key: value for key, value in record.items() if key not in added} for record in named]


def test_sma_is_the_mean_of_the_weights_and_statistics_since_its_start():
    @register_algorithm
    class Normed(ERM):
        def __init__(self, *args):
            super().__init__(*args)
            self.network.insert(1, nn.BatchNorm1d(256))

    options = {"dataset": "ColoredDigits", "hparams": {"backbone": "mlp", "sma_start": 3}, "checkpoint_freq": 1}
    train("run", algorithm="Normed", hooks=("sma",), save_model_every_checkpoint=True, **options)
    assert same_tensors(weights("run", "model_step1+sma.pkl"), weights("run", "model_step1.pkl"))
    live = [weights("run", f"model_step{step}.pkl") for step in range(2, 6)]
    for name in ("classifier.weight", "network.1.running_var"):
        torch.testing.assert_close(weights("run", "model+sma.pkl")[name], torch.stack([w[name] for w in live]).mean(0))

    torch.manual_seed(0)
    domain, rows = dataset_class("ColoredDigits")(None, [0], {})[0], split_domain(5391, 0, 0, 0.2, True)["in"]
    correct = (
        load_model("run/model+sma.pkl").predict(domain.to_input(domain.inputs[rows])).argmax(1) == domain.labels[rows]
    )
    last = records("run")[-1]
    assert (
        last["variants"]["sma"]["env0_in_acc"]
        == pytest.approx(correct.float().mean().item(), abs=1e-3)
        != last["env0_in_acc"]
    )


@pytest.mark.parametrize("algorithm", ["Dropping", "DRM"])
def test_a_hook_changes_none_of_the_algorithms_numbers_and_resumes(algorithm):
    @register_algorithm
    class Dropping(ERM):
        def predict(self, x):
            return self.network(F.dropout(x, 0.5, self.training))

    @register_hook("meddler")
    class Meddler(Hook):
        def __init__(self, algorithm, hparams):
            super().__init__(algorithm, hparams)
            self.head = nn.Linear(2, 2)

        def after_step(self, run):
            torch.rand(3), np.random.rand(), run.validation_loss()
            run.algorithm.eval()

        def on_record(self, run, record):
            record["hparams"]["batch_size"] = 1

    hooked = {"hooks": ("meddler", "sma"), "hparams": {"backbone": "mlp", "sma_start": 3}, "save_best_model": True}
    train("plain", algorithm=algorithm, **DIGITS)
    train("whole", algorithm=algorithm, **hooked, **DIGITS)
    assert own_numbers("whole") == own_numbers("plain") and same_tensors(weights("whole"), weights("plain"))
    plain, whole = records("plain")[-1], records("whole")[-1]
    assert whole["variants"] == plain["variants"] | {"sma": whole["variants"]["sma"]}

    stops = in_pieces("pieces", 47, algorithm=algorithm, **hooked, **DIGITS)
    assert stops >= 2 and outcome("pieces") == outcome("whole")
    assert same_tensors(weights("pieces", "model_best+sma.pkl"), weights("whole", "model_best+sma.pkl"))


def test_what_a_hook_sees():
    seen = []

    @register_hook("watcher")
    class Watcher(Hook):
        def after_step(self, run):
            seen.append((run.step, run.total_steps, run.validation_loss()))

        def on_record(self, run, record):
            seen.append(record)

    train("run", hooks=("watcher",), steps=3)
    assert [item[:2] if isinstance(item, tuple) else item["step"] for item in seen] == [(1, 3), 0, (2, 3), (3, 3), 2]
    assert json.loads(json.dumps(seen[-1]), parse_constant=lambda _: None) == records("run")[-1]
    torch.manual_seed(0)
    dataset, model, losses = dataset_class("Debug28")(None, [0], {}), load_model("run/model.pkl"), []
    for source in (1, 2):
        rows = split_domain(16, source, 0, 0.2, False)["out"]
        losses.append(F.cross_entropy(model.predict(dataset[source].inputs[rows]), dataset[source].labels[rows]).item())
    assert seen[-2][2] == pytest.approx(np.mean(losses), abs=1e-5)


@pytest.mark.parametrize(
    "edit",
    [
        lambda run: run.step == 25 and run.algorithm.classifier.bias.data.add_(1).any(),
        lambda run: run.step == 24 and run.algorithm.featurizer.requires_grad_(False),
        lambda run: run.algorithm.optimizer.state.clear(),
        lambda run: run.step == 22 and run.algorithm.classifier.bias.detach().add_(1),
        lambda run: run.step == 23 and run.algorithm.optimizer.param_groups[0].update(lr=1),
    ],
)
def test_a_hook_that_edits_the_algorithm_is_stopped(edit):
    register_hook("editor")(type("Editor", (Hook,), {"after_step": lambda self, run: edit(run)}))
    with pytest.raises(InputError, match="the hook editor changed the algorithm's"):
        train("run", hooks=("editor",), steps=27, checkpoint_freq=100)


@pytest.mark.parametrize(
    "edit", [lambda own: setattr(own, "scale", 0.0), lambda own: own.classifier.weight.data.neg_()]
)
def test_an_edit_between_two_records_is_stopped(edit):
    register_hook("once")(type("Once", (Hook,), {"after_step": lambda _, run: run.step == 5 and edit(run.algorithm)}))
    with pytest.raises(InputError, match="the hook once changed the algorithm's"):
        train("run", hooks=("once",), steps=9, checkpoint_freq=100)


def test_a_model_may_come_late_and_be_anything_that_predicts(cli):
    class AlwaysOne:
        def predict(self, x):
            return torch.tensor([0.0, 1.0]).expand(len(x), 2)

    @register_hook("late")
    class Late(Hook):
        is_due = False

        def after_step(self, run):
            self.is_due = run.step > 2

        def models(self):
            return {"one": AlwaysOne()} if self.is_due else {}

    train("run", hooks=("late",))
    assert ["one" in record["variants"] for record in records("run")] == [False, True, True, True]
    rows = cli("collect_results", "--input_dir", "run", "--selection", "training_domain", "--format", "csv").rows
    assert float(rows[1]["mean"]) == pytest.approx(100 * records("run")[1]["variants"]["one"]["env0_in_acc"])


@pytest.mark.parametrize(
    ("name", "cause"), [("uniform", "named 'uniform'"), ("", "needs a name"), ("../x", "needs a name")]
)
def test_a_model_needs_a_name_of_its_own(name, cause):
    register_hook("clash")(type("Clash", (Hook,), {"models": lambda self: {name: self.algorithm}}))
    with pytest.raises(InputError, match=cause):
        train("run", algorithm="DRM", hooks=("clash",))


@pytest.mark.slow
def test_the_built_in_and_the_example_are_fit(cli):
    flags = ["--plugin", ROOT / "algorithms/ema_hook.py"]
    assert cli("check", "hook", "sma", "ema", *flags).out.count("  ok  ") == 10
    assert "ema_decay" in cli("list", "ema").out


class Counts(Hook):
    seen = ()

    def after_step(self, run):
        self.seen += (run.step,)


class Shrinks(Hook):
    def after_step(self, run):
        run.algorithm.classifier.weight.data *= 0.99


class Flat(Hook):
    def models(self):
        return {"flat": self}

    def predict(self, x):
        return x.flatten(1)


@pytest.mark.parametrize(
    ("cls", "check"),
    [(Counts, "resumes exactly"), (Shrinks, "leaves the algorithm as it is"), (Flat, "its models predict")],
)
def test_each_check_catches_its_fault(cls, check):
    with pytest.raises(Unfit, match=f"\n  {check}"):
        check_hook(cls)


@pytest.mark.usefixtures("few_digits")
def test_a_copy_is_apart_from_the_live_model_even_through_a_lambda():
    @register_algorithm
    class Indirect(ERM):
        def __init__(self, *args):
            super().__init__(*args)
            self.logits_of = lambda x: self.network(x)

        def predict(self, x):
            return self.logits_of(x)

    for name in ("ERM", "Indirect"):
        train(name, algorithm=name, hooks=("sma",), hparams={"backbone": "mlp", "sma_start": 1}, **DIGITS)
    assert outcome("ERM") == outcome("Indirect")


def test_a_stop_within_an_evaluation_repeats_nothing_and_a_list_may_grow(caplog):
    @register_hook("segments")
    class Segments(Hook):
        def __init__(self, *args):
            super().__init__(*args)
            self.biases = []

        def get_extra_state(self):
            return self.biases

        def set_extra_state(self, state):
            self.biases = state

        def models(self):
            self.biases.append(self.algorithm.classifier.bias.detach().clone())
            model = copy.deepcopy(self.algorithm)
            model.classifier.bias.data = sum(self.biases)
            return {"summed": model}

    train("whole", hooks=("segments",))
    in_pieces("pieces", 15, hooks=("segments",))
    assert same_tensors(weights("whole", "model+summed.pkl"), weights("pieces", "model+summed.pkl"))
    assert Path("pieces/out.txt").read_text().count("Resuming") >= 3 and not caplog.text


def test_a_run_whose_checkpoint_lacks_a_hooks_state_starts_again(caplog):
    register_hook("counts")(Counts)
    train("run", StopAt(9), hooks=("counts",))
    train("run", hooks=("counts",))
    assert "lacks counts.seen" in caplog.text and "Resuming" not in Path("run/out.txt").read_text()


def test_copies_that_are_made_in_mid_run_resume(caplog):
    @register_hook("late")
    class Late(Hook):
        def __init__(self, *args):
            super().__init__(*args)
            self.average, self.segments = None, nn.ModuleList()

        def after_step(self, run):
            self.segments.append(copy.deepcopy(run.algorithm.classifier))
            self.average = self.average or copy.deepcopy(run.algorithm)
            self.average.classifier.weight.data = torch.stack([head.weight for head in self.segments]).mean(0).detach()

        def models(self):
            return {"late": self.average}

    train("whole", hooks=("late",))
    in_pieces("pieces", 15, hooks=("late",))
    assert same_tensors(weights("whole", "model+late.pkl"), weights("pieces", "model+late.pkl"))
    assert "Resuming" in Path("pieces/out.txt").read_text() and not caplog.text
