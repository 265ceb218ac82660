"""An algorithm that asks for several augmented views of each sample."""

import pytest
import torch
from torch.utils.data import TensorDataset

from domainbed_drm import InputError, load_model, register_algorithm, register_dataset
from domainbed_drm.algorithms import ERM
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.training.run import Run
from helpers import ROOT, TINY, in_pieces, make_images, outcome, records, same_tensors, train, weights

EXAMPLE = ROOT / "algorithms/consistency.py"
SMALL = {"backbone": "mlp", "image_size": 28, "batch_size": 4}


@pytest.fixture
def photos():
    make_images("photos", domains="abc", count=5)
    register_algorithm(type("Triple", (ERM,), {"VIEWS": 3}))
    return "folder:photos"


def second_step(algorithm, dataset, hparams=SMALL, **options):
    with Run(RunSpec(dataset=dataset, algorithm=algorithm, hparams=hparams, output_dir="unused", **options)) as run:
        return list(run.batches(range(2)))[1], next(run.learner.view.training_inputs(1))


@pytest.mark.parametrize("batched", [False, True])
def test_the_first_view_is_the_usual_batch_and_all_others_differ(photos, batched):
    options = {"hparams": SMALL | {"batched_augmentation": batched}, "loader_workers": 0}
    options |= {"task": "domain_adaptation", "uda_holdout_fraction": 0.5}
    (usual, unlabelled), inputs = second_step("ERM", photos, **options)
    (viewed, unlabelled_too), inputs_too = second_step("Triple", photos, **options)
    assert torch.equal(unlabelled[0], unlabelled_too[0]) and torch.equal(inputs, inputs_too)
    for (x, y), (views, labels) in zip(usual, viewed, strict=True):
        assert views.shape == (4, 3, 3, 28, 28) and torch.equal(views[:, 0], x) and torch.equal(labels, y)
        assert len(views.flatten(0, 1).unique(dim=0)) == 12


@pytest.mark.parametrize("batched", [False, True])
def test_the_example_resumes_exactly_with_or_without_workers(cli, photos, batched):
    cli("list", "Consistent", "--plugin", EXAMPLE)
    hparams = SMALL | {"batched_augmentation": batched}
    options = {"algorithm": "Consistent", "dataset": photos, "hparams": hparams, "steps": 4, "checkpoint_freq": 3}
    train("whole", loader_workers=0, **options)
    assert in_pieces("pieces", 9, loader_workers=2, **options) >= 1
    assert outcome("whole") == outcome("pieces") and same_tensors(weights("whole"), weights("pieces"))
    assert all(record["disagreement"] > 0 for record in records("whole"))
    assert load_model("whole").predict(torch.zeros(1, 3, 28, 28)).shape == (1, 2)


def test_a_plugins_own_transform_gives_views_of_the_same_samples(photos):
    class SeldomShifted(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + torch.rand(1) * (torch.rand(1) < 0.2), y

    @register_dataset
    class Numbers:
        ENVIRONMENTS, SMALL_IMAGES, input_shape, num_classes = ["a", "b"], True, (1,), 20

        def __init__(self, root, test_envs, hparams):
            pass

        def __getitem__(self, domain):
            return SeldomShifted(torch.arange(20.0)[:, None], torch.arange(20))

    ([(views, y)], _), _ = second_step("Triple", "Numbers", {}, loader_workers=0)
    assert (views.floor() == y[:, None, None]).all() and (views[:, 1] != views[:, 2]).any()


def test_views_that_would_be_equal_are_refused(photos, refused):
    frozen = {"backbone": "timm/test_resnet", "backbone_weights": "random", "freeze_backbone": True}
    for hparams, reason in ((frozen, "freeze_backbone"), ({"data_augmentation": False}, "data_augmentation is false")):
        with pytest.raises(InputError, match=f"3 views of each sample, and they would be equal: {reason}"):
            train("run", algorithm="Triple", dataset=photos, hparams=SMALL | hparams, loader_workers=0)
    flags = ["sweep", "launch", *TINY[2:], "--plugin", EXAMPLE, "--algorithms", "Consistent", "--datasets"]
    assert "would be equal: Debug28 isn't augmented" in refused(*flags, "Debug28")
    with open("rows.csv", "w") as file:
        file.write("x,label,domain\n" + "".join(f"{n * 7 % 61 / 3},{n % 2},{'abc'[n % 3]}\n" for n in range(60)))
    assert "rows isn't augmented" in refused(*flags, "table:rows.csv")


def test_the_check_brings_views(cli):
    flags = ["--plugin", EXAMPLE, "--hparams", '{"batch_size": 4}']
    assert cli("check", "algorithm", "Consistent", *flags).out.count("  ok  ") == 7
