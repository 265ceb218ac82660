import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

from domainbed_drm import load_model, register_backbone
from domainbed_drm.algorithms.parts import pooled
from domainbed_drm.core.processes import StopRequest
from domainbed_drm.core.registry import dataset_class
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.hooks.swad import SWAD, loss_valley
from domainbed_drm.results.reading.loading import load_runs
from domainbed_drm.results.selection.grouping import group_runs
from domainbed_drm.training.run import Run
from helpers import in_pieces, make_images, outcome, records, same_tensors, train, weights


@pytest.mark.parametrize(
    ("losses", "valley"),
    [
        ([9, 5, 1, 2, 3, 2.5, 2.7, 2.7, 2.7, 1], range(2, 6)),  # the threshold is 1.3 × 2
        ([9, 5, 1, 2, 3, 2.5, 2.7, 2.7, 2.5, 9], range(2, 9)),  # the last window has one segment
        ([4, 3, 2, 1], range(3, 4)),
        ([1, 1, 1, 1], range(4)),
        ([2, 1, math.inf], range(1, 3)),
    ],
)
def test_the_valley_of_worked_examples(losses, valley):
    assert loss_valley(losses, 3, 3, 0.3) == valley


@pytest.mark.parametrize("seed", range(12))
def test_the_hook_gives_the_mean_that_keeping_every_step_would(seed):
    stream = np.random.RandomState(seed)
    steps, frequency = stream.randint(1, 70), stream.randint(1, 4)
    patiences = {"swad_start_patience": stream.randint(1, 5), "swad_end_patience": stream.randint(1, 7)}
    positions = stream.randn(steps)
    losses = 1 + ((np.arange(steps) - 15) / 12) ** 2 + stream.rand(steps)

    model = nn.Linear(1, 1, bias=False)
    hook = SWAD(model, patiences | {"swad_frequency": frequency})
    for step in range(steps):
        assert not hook.models()
        nn.init.constant_(model.weight, positions[step])
        view = {"step": step + 1, "total_steps": steps, "training_inputs": lambda count: ()}
        hook.after_step(SimpleNamespace(validation_loss=lambda augmented, loss=losses[step]: loss.item(), **view))

    ends = sorted({*range(0, steps, frequency), steps - 1})
    segments = [part.mean() for part in np.split(positions, [end + 1 for end in ends[:-1]])]
    valley = loss_valley(losses[ends].tolist(), *patiences.values(), 0.3)
    assert hook.models()["swad"].weight.item() == pytest.approx(np.mean(segments[valley.start : valley.stop]), abs=1e-5)


@pytest.mark.parametrize(
    ("losses", "converged"), [([4, 3, 2, 1], False), ([4, 3, 1, 2], False), ([1, 2], False), ([4, 1, 2, 3], True)]
)
def test_it_says_when_no_whole_window_bears_out_the_valley(losses, converged):
    hook = SWAD(nn.Linear(1, 1), {"swad_frequency": 1})
    for step, loss in enumerate(losses, 1):
        assert not hook.caveats()
        view = {"step": step, "total_steps": len(losses), "training_inputs": lambda count: ()}
        hook.after_step(SimpleNamespace(validation_loss=lambda augmented, loss=loss: loss, **view))
    assert ("swad" in hook.caveats()) != converged


def test_the_table_says_when_there_was_no_valley(cli):
    train("run", hooks=("swad",))
    assert "found no loss valley" in cli("collect_results", "--input_dir", "run").out


@pytest.mark.parametrize(("batched", "workers"), [(False, 0), (False, 1), (True, 0)])
def test_its_loss_is_taken_without_augmentation_and_the_accuracy_with_it(batched, workers, monkeypatch):
    make_images("images", count=10)
    options = {"dataset": "folder:images", "steps": 1, "loader_workers": workers, "holdout_fraction": 0.5}
    hparams = {"backbone": "mlp", "image_size": 14, "batch_size": 2, "batched_augmentation": batched}
    with Run(RunSpec(output_dir=".", hooks=("swad",), hparams=hparams, **options)) as run:
        run.train(StopRequest())
        (split,) = run.evaluator.validation_splits
        augmented = run.learner.view.validation_loss()
    held_out = dataset_class("folder:images")("", [0, 1], hparams)[split.domain]
    x, y = default_collate([held_out[index] for index in split.indices])
    expected = nn.functional.cross_entropy(run.algorithm.predict(x), y).item()
    assert run.hooks.hooks["swad"].losses == pytest.approx([expected], rel=1e-5)
    assert augmented != pytest.approx(expected, rel=1e-4)
    train("plain", hparams=hparams, **options)
    assert records("plain")[0]["env1_out_acc"] == records(".")[0]["env1_out_acc"]


def test_the_algorithms_row_joins_plain_runs_and_released_swad_runs_stay_apart(monkeypatch):
    def labels(*folders):
        return [(e.label, e.trials) for e in group_runs(*load_runs(folders), include_incomplete=False)]

    make_images("images", count=5)
    options = {"dataset": "folder:images", "steps": 1, "loader_workers": 0}
    options["hparams"] = {"backbone": "mlp", "image_size": 14, "batch_size": 2}
    train("plain", **options)
    train("new", hooks=("swad",), trial_seed=1, **options)
    monkeypatch.setattr("domainbed_drm.core.spec.corrections._is_augmented", lambda info: False)
    train("released", hooks=("swad",), trial_seed=2, **options)
    assert labels("plain", "new") == [("", [0, 1])]
    assert labels("plain", "new", "released") == [("corrections=none", [0, 2]), ("corrections=unaugmented_swad", [1])]


def test_it_resumes_exactly_with_drm_and_is_scored_only_at_the_end():
    options = {"algorithm": "DRM", "steps": 14, "checkpoint_freq": 7, "hooks": ("swad",)}
    options["hparams"] = {"backbone": "mlp", "swad_frequency": 2, "swad_end_patience": 2}
    train("whole", **options)
    assert in_pieces("pieces", 15, **options) > 1
    assert outcome("whole") == outcome("pieces")
    assert same_tensors(weights("whole", "model+swad.pkl"), weights("pieces", "model+swad.pkl"))
    assert ["swad" in record["variants"] for record in records("whole")] == [False, False, True]


@pytest.mark.parametrize("frozen", [True, False])
def test_live_batch_norm_gets_the_statistics_of_the_averaged_weights(frozen, monkeypatch):
    @register_backbone("normed")
    class Normed(nn.Sequential):
        def __init__(self, shape):
            super().__init__(nn.Flatten(), nn.Linear(math.prod(shape), 4), nn.BatchNorm1d(4, momentum=1e-3))

    seen = []
    monkeypatch.setattr("domainbed_drm.hooks.swad.STATISTICS_BATCHES", 3)
    monkeypatch.setattr("domainbed_drm.algorithms.erm.pooled", spy(seen))
    train("run", hooks=("swad",), hparams={"backbone": "normed", "freeze_bn": frozen, "swad_frequency": 1})
    network = load_model("run/model+swad.pkl").featurizer.network
    expected = network[1](torch.cat(seen[:3]).flatten(1)).mean(dim=0) * (not frozen)
    assert torch.allclose(network[2].running_mean, expected, atol=1e-5)


def spy(seen):
    def joined(minibatches):
        seen.append(pooled(minibatches)[0])
        return pooled(minibatches)

    return joined
