import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from domainbed_drm import load_model, register_algorithm, register_dataset
from domainbed_drm.algorithms import ERM
from domainbed_drm.core.errors import InputError
from domainbed_drm.datasets import Debug28, MultipleDomainDataset, TensorDomain
from domainbed_drm.training.evaluation import evaluator as evaluation
from helpers import MLP, ON_ANY_BACKBONE, outcome, records, same_tensors, split_domain, train, weights


def accuracy_keys(record):
    return {key.removesuffix("_acc") for key in record if key.endswith("_acc")}


def test_a_run_from_start_to_end(cli):
    result = cli(
        "train", "--algorithm", "DRM", "--steps", 52, "--checkpoint-freq", 25, "--hparams", MLP, "--test_envs", 2
    )
    first, *_, last = found = records("train_output")
    assert [record["step"] for record in found] == [0, 25, 50, 51]
    assert {path.name for path in Path("train_output").iterdir()} >= {"done", "out.txt", "err.txt", "model.pkl"}
    assert accuracy_keys(first) == {"env0_out", "env1_out", "env2_out", "env2_in"}
    assert accuracy_keys(last) == accuracy_keys(first) | {"env0_in", "env1_in"}
    assert accuracy_keys(last["variants"]["csm-batch"]) == accuracy_keys(last)
    assert len(last["variants"]) == 4 * 2 * 3 + 1 + 2 + 2
    assert last["env2_in_acc"] == last["variants"]["pem-sample"]["env2_in_acc"] < 0.3 < 0.7 < last["env0_out_acc"]
    assert last["diagnostics"].keys() > {"entropy", "head0_entropy", "head1_entropy", "head0_chosen", "head1_chosen"}
    assert sum(last["diagnostics"][f"head{k}_chosen"]["env2_in"] for k in (0, 1)) == pytest.approx(1)
    assert (last["format_version"], last["domains"], last["epoch"]) == (3, ["+90%", "+80%", "-90%"], 51 / (4313 / 64))
    assert last["versions"]["torch"] == torch.__version__
    assert last["n_parameters"] == sum(p.numel() for p in load_model("train_output").parameters())
    assert last["inference_time"] > 0
    assert "n_parameters" not in first

    assert "-90%      held out  4,313 test" in result.out
    assert "+90%      source    4,313 train (in), 1,078 validation" in result.out
    best = max(found, key=lambda record: record["env0_out_acc"] + record["env1_out_acc"])
    assert f"{best['env2_in_acc']:.1%} on -90% (step {best['step']}," in result.out.splitlines()[-1]


def test_the_same_run_twice_is_the_same_and_another_seed_is_not():
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        train(name, seed=seed, algorithm="DRM", steps=2, hparams={"batch_size": 4})
    assert outcome("a") == outcome("b") != outcome("c")


def test_eval_and_its_batch_size_change_no_accuracy(monkeypatch):
    options = {"dataset": "ColoredDigits", "algorithm": "DRM", "steps": 21, "checkpoint_freq": 10}
    train("needed", **options)
    monkeypatch.setattr(evaluation, "eval_batch_size", lambda model, *_: model.eval_batch_size(200))
    train("all", eval="all", **options)
    for some, every in zip(records("needed"), records("all"), strict=True):
        assert len(accuracy_keys(every)) == 6
        assert some["loss"] == every["loss"]
        for name, scores in some["variants"].items():
            assert scores.items() <= every["variants"][name].items()


@pytest.mark.parametrize("algorithm", ON_ANY_BACKBONE)
def test_training_and_validation_never_read_a_held_out_label(algorithm):
    @register_dataset
    class Relabelled(Debug28):
        def __init__(self, *args):
            super().__init__(*args)
            self.datasets[0].labels = torch.zeros(16, dtype=torch.long)

    options = {"algorithm": algorithm, "task": "domain_adaptation", "uda_holdout_fraction": 0.3, "steps": 3}
    options["hparams"] = {"backbone": "mlp", "class_balanced": True}
    train("true", **options)
    train("false", dataset="Relabelled", **options)
    assert same_tensors(weights("true"), weights("false"))
    for true, false in zip(records("true"), records("false"), strict=True):
        assert [true[f"env{i}_out_acc"] for i in (1, 2)] == [false[f"env{i}_out_acc"] for i in (1, 2)]
        assert true["env0_in_acc"] != false["env0_in_acc"] or true["env0_out_acc"] != false["env0_out_acc"]


@pytest.fixture
def seen():
    """What an algorithm is given on a dataset whose inputs are (domain, index), and whose class 1 is rare."""
    log = {"update": [], "unlabeled": [], "calibrate": []}

    @register_dataset
    class Numbered(MultipleDomainDataset):
        ENVIRONMENTS = ["a", "b", "c"]
        input_shape, num_classes = (2,), 2

        def __init__(self, *_):
            index = torch.arange(6000.0)
            labels = (index % 10 == 0).long()
            self.datasets = [TensorDomain(torch.stack([index * 0 + d, index], 1), labels) for d in range(3)]

    @register_algorithm
    class Watcher(ERM):
        def update(self, minibatches, unlabeled=None):
            log["update"].append(minibatches)
            log["unlabeled"].append(unlabeled)
            return {"count": len(log["update"])}

        def calibrate(self, sources):
            log["calibrate"].append([torch.cat(list(batches)) for batches in sources])

    return log


@pytest.mark.parametrize(("balanced", "share"), [(False, 0.1), (True, 0.5)])
def test_batches_come_from_the_sources_in_splits(seen, balanced, share):
    hparams = {"class_balanced": balanced, "batch_size": 16}
    train(
        "run", dataset="Numbered", algorithm="Watcher", test_envs=(1,), steps=203, checkpoint_freq=200, hparams=hparams
    )
    for position, domain in enumerate([0, 2]):
        x, y = map(torch.cat, zip(*(step[position] for step in seen["update"]), strict=True))
        allowed = split_domain(6000, domain, 0, 0.2, False)["in"]
        assert set(x[:, 0].tolist()) == {domain}
        assert set(x[:, 1].tolist()) <= set(allowed)
        assert y.float().mean().item() == pytest.approx(share, abs=0.03)
        assert not torch.equal(x[:1600], x[1600:3200])
        assert [sources[position][:, 1].tolist() for sources in seen["calibrate"]] == [allowed[:4096].tolist()] * 3
    assert set(seen["unlabeled"]) == {None}
    assert [record["count"] for record in records("run")] == [1, np.mean(range(2, 202)), 202.5]


def test_domain_adaptation_gets_the_unlabelled_split(seen):
    train("run", dataset="Numbered", algorithm="Watcher", task="domain_adaptation", uda_holdout_fraction=0.1, steps=2)
    x = torch.cat([x for (x,) in seen["unlabeled"]])
    assert set(x[:, 0].tolist()) == {0}
    assert set(x[:, 1].tolist()) <= set(split_domain(6000, 0, 0, 0.2, True, 0.1)["uda"])


def test_a_diverged_run_records_to_its_end_in_strict_json(cli):
    train("run", algorithm="DRM", hparams={"backbone": "mlp", "lr": 1e30})
    last = records("run")[-1]
    assert (last["step"], last["loss"], last["diverged"]) == (5, None, True)
    assert "diverged was selected" in cli("collect_results", "--input_dir", "run").out


@pytest.mark.parametrize("algorithm", ON_ANY_BACKBONE)
def test_load_model_gives_the_last_steps_accuracy(algorithm):
    train("run", algorithm=algorithm, steps=3)
    torch.manual_seed(0)
    domain = Debug28(None, [0], {})[0]
    indices = split_domain(16, 0, 0, 0.2, True)["in"]
    logits = load_model("run/model.pkl").predict(domain.inputs[indices])
    last = records("run")[-1]
    assert (logits.argmax(1) == domain.labels[indices]).sum().item() / 13 == last["env0_in_acc"]
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean().item()
    assert entropy == pytest.approx(last["diagnostics"]["entropy"]["env0_in"], abs=1e-5)


def test_the_best_model_is_that_of_the_best_validation_step():
    @register_algorithm
    class Decays(ERM):
        def update(self, minibatches, unlabeled=None):
            self.steps = getattr(self, "steps", 0) + 1
            return super().update([(x, y if self.steps < 20 else 1 - y) for x, y in minibatches])

    options = {"dataset": "ColoredDigits", "algorithm": "Decays", "steps": 60, "checkpoint_freq": 10}
    train("run", save_best_model=True, save_model_every_checkpoint=True, **options)
    best = max(records("run"), key=lambda record: record["env1_out_acc"] + record["env2_out_acc"])["step"]
    assert 0 < best < 59
    assert same_tensors(weights("run", "model_best.pkl"), weights("run", f"model_step{best}.pkl"))
    train("none", skip_model_save=True)
    assert not list(Path("none").glob("*.pkl"))


def test_load_model_runs_no_code_from_the_file():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"format_version": 1, "model_dict": Payload()}, "evil.pkl")
    with pytest.raises(InputError, match="more than tensors"):
        load_model("evil.pkl")
    assert not Path("ran").exists()


def test_a_folder_with_a_different_run_is_left_alone(cli, refused):
    flags = ["train", "--dataset", "Debug28", "--hparams", MLP, "--steps"]
    first = cli(*flags, 2)
    before = {path: path.read_bytes() for path in Path("train_output").iterdir()}
    assert "steps=2 there, steps=3 here" in refused(*flags, 3)
    assert cli(*flags, 2).out.splitlines() == first.out.splitlines()[-1:]
    assert {path: path.read_bytes() for path in Path("train_output").iterdir()} == before
    Path("theirs").mkdir()
    Path("theirs/results.jsonl").write_text(json.dumps({"step": 0}))
    assert "holds a different run" in refused(*flags, 2, "--output_dir", "theirs")
