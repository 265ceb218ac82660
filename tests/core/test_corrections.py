import pytest

from domainbed_drm import Hparam, register_algorithm, register_dataset
from domainbed_drm.algorithms import ERM
from domainbed_drm.algorithms.miro import MIRO
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.datasets.images.domain import ImageDataset


def corrections(**options):
    return RunSpec(**{"dataset": "PACS"} | options).resolved().args().get("corrections", [])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"hooks": ("sma",)}, []),
        ({"hooks": ("swad",)}, ["unaugmented_swad"]),
        ({"hooks": ("swad",), "dataset": "WILDSCamelyon"}, ["unaugmented_swad"]),
        ({"hooks": ("swad",), "dataset": "Photos"}, ["unaugmented_swad"]),
        ({"hooks": ("swad",), "dataset": "ColoredMNIST"}, []),
        ({"hooks": ("swad",), "dataset": "Debug224"}, []),
        ({"hooks": ("swad",), "hparams": {"data_augmentation": False}}, []),
        ({"hooks": ("swad",), "hparams": {"freeze_backbone": True}}, ["scaled_features"]),
        ({"algorithm": "Probe"}, ["scaled_features"]),
        ({"algorithm": "Probe", "hparams": {"scale_features": False}}, []),
        ({"dataset": "Frozen"}, ["scaled_features"]),
        ({"algorithm": "MIRO"}, []),
        ({"hparams": {"freeze_bn": False}}, []),
        ({"algorithm": "DRM_MIRO", "hparams": {"freeze_bn": False}}, ["miro_batch_norm"]),
        ({"algorithm": "Mine", "hparams": {"freeze_bn": False}}, ["miro_batch_norm"]),
        ({"algorithm": "MIRO", "search": {"freeze_bn": {"choice": [True, False]}}}, ["miro_batch_norm"]),
    ],
)
def test_only_runs_whose_numbers_changed_get_new_ids(options, expected):
    register_algorithm(type("Mine", (MIRO,), {}))
    register_dataset(type("Photos", (ImageDataset,), {"ENVIRONMENTS": ["a", "b"]}))
    frozen = {"HPARAMS": {"freeze_backbone": Hparam(True)}}
    register_algorithm(type("Probe", (ERM,), frozen))
    register_dataset(type("Frozen", (ImageDataset,), frozen | {"ENVIRONMENTS": ["a", "b"]}))
    assert corrections(**options) == expected
