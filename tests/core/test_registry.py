import subprocess
import sys

import numpy as np
import pytest

from domainbed_drm import register_algorithm, register_dataset, register_selector
from domainbed_drm.algorithms import ERM
from domainbed_drm.core.errors import InputError
from domainbed_drm.core.hparams import Hparam
from domainbed_drm.core.registry import ALGORITHMS, REGISTRIES
from domainbed_drm.datasets import MultipleDomainDataset
from helpers import search_space


def test_every_built_in_loads():
    for registry in REGISTRIES.values():
        assert [name for name in registry if isinstance(registry[name], type)] == list(registry.builtins)


def test_a_duplicate_name_is_refused():
    register_algorithm(type("Mine", (ERM,), {}))
    for name in ("Mine", "IRM"):
        with pytest.raises(InputError, match=f"'{name}' is already registered"):
            register_algorithm(type(name, (ERM,), {}))


def test_a_selector_needs_a_name():
    with pytest.raises(InputError, match=r'register_selector\("name"\)'):
        register_selector(ERM)


@pytest.mark.parametrize("typed", ["drm_coral", "DRM-Coral", "DRM+CORAL"])
def test_an_unknown_name_gets_a_suggestion(typed):
    with pytest.raises(InputError, match="Did you mean DRM_CORAL"):
        ALGORITHMS[typed]


def test_hyperparameters_are_inherited_and_move_no_other_draw():
    @register_algorithm
    class Parent(ERM):
        HPARAMS = {"depth": Hparam(np.int64(2), lambda r: r.choice([3, 4]), small_images=Hparam(1))}

    @register_algorithm
    class Child(Parent):
        HPARAMS = {"fixed": Hparam("x")}

    drawn = search_space("Child", "PACS").values(5)
    assert type(drawn["depth"]) is int
    assert drawn == search_space("ERM", "PACS").values(5) | {"depth": drawn["depth"], "fixed": "x"}
    assert (search_space("Child", "PACS").values()["depth"], search_space("Child", "Debug28").values()["depth"]) == (
        2,
        1,
    )


def test_a_dataset_replaces_a_hyperparameter_and_keeps_its_check():
    @register_dataset
    class Huge(MultipleDomainDataset):
        ENVIRONMENTS = ["a", "b"]
        HPARAMS = {"batch_size": Hparam(3)}

    assert search_space("IRM", "Huge").values(1)["batch_size"] == 3
    with pytest.raises(InputError, match="batch_size"):
        search_space("ERM", "Huge", {"batch_size": 0})


@pytest.mark.parametrize("check", [lambda value: value > 0, lambda value: np.float64(value) > 0])
def test_a_check_may_refuse_by_returning_false(check):
    cls = type("Checked", (ERM,), {"HPARAMS": {"x": Hparam(1, lambda r: r.uniform(), check=check)}})
    assert search_space(cls, "Debug28", {"x": 0.5}).values()["x"] == 0.5
    with pytest.raises(InputError, match="x = -1"):
        search_space(cls, "Debug28", {"x": -1})


def test_frozen_features_take_the_small_image_learning_rate_and_nothing_else():
    frozen = search_space("DANN", "PACS", {"freeze_backbone": True})
    for seed in (None, 7):
        small, large = (search_space("DANN", dataset).values(seed) for dataset in ("ColoredMNIST", "PACS"))
        assert frozen.values(seed) == large | {name: small[name] for name in ("lr", "lr_g", "lr_d")} | {
            "freeze_backbone": True
        }


def test_help_and_reporting_import_no_torch(shared):
    sweep = str(shared / "reference/vlcs_sweep")
    commands = [["collect_results", "--input_dir", sweep], ["sweep", "status", "--output_dir", sweep]]
    commands += [
        [*words.split(), "--help"] for words in ("train", "sweep launch", "predict", "download", "list", "check")
    ]
    program = f"""
import contextlib, sys
from domainbed_drm.__main__ import main
for words in {commands!r}:
    with contextlib.suppress(SystemExit):
        assert main(words) == 0
    assert "torch" not in sys.modules, words
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
