import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from domainbed_drm import load_model, register_backbone
from domainbed_drm.algorithms.parts import pooled
from domainbed_drm.hooks.swad import SWAD, loss_valley
from helpers import in_pieces, outcome, records, same_tensors, train, weights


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
        hook.after_step(SimpleNamespace(validation_loss=losses[step].item, **view))

    ends = sorted({*range(0, steps, frequency), steps - 1})
    segments = [part.mean() for part in np.split(positions, [end + 1 for end in ends[:-1]])]
    valley = loss_valley(losses[ends].tolist(), *patiences.values(), 0.3)
    assert hook.models()["swad"].weight.item() == pytest.approx(np.mean(segments[valley.start : valley.stop]), abs=1e-5)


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
