"""Tables go by what records say of their variants, and not by names."""

import re
from pathlib import Path

import pytest

import domainbed_drm as dg
from domainbed_drm.algorithms import ERM
from domainbed_drm.algorithms.base import Prediction
from domainbed_drm.core.registry import ADAPTERS, ALGORITHMS, HOOKS, SELECTORS
from domainbed_drm.core.summaries import built_in_summary, summary_of
from domainbed_drm.core.variants import variants_of
from domainbed_drm.results.prose.glossary import meanings_in
from domainbed_drm.results.reading.loading import load_runs
from domainbed_drm.results.selection.grouping import group_runs
from domainbed_drm.results.selection.rows import all_rows
from helpers import ROOT, records, train
from made_up_runs import write_run


def test_descriptions_outrank_the_name_patterns(cli):
    info = [
        {"name": "head0", "shown": True, "transductive": True},
        {"name": "pem-batch"},
        {"name": "numbered", "comparable": False},
        {"name": "best", "picks_from": ["head0", "pem-batch"], "shown": True},
    ]
    scores = {"": (0.5, 0.1), "head0": (0.6, 0.2), "pem-batch": (0.7, 0.3), "numbered": (0.9, 0.4)}
    for test_envs in ([0], [0, 1], [0, 2]):
        write_run(test_envs, [scores], extra={"format_version": 2, "variant_info": info})
    flags = ["collect_results", "--input_dir", "sweep", "--selection"]
    text = cli(*flags, "training_domain").out
    assert re.findall(r"^(ERM.*?)  +(\d+)", text, re.M) == [
        ("ERM", "10"),
        ("ERM (best)", "30"),
        ("ERM (head0) *", "20"),
    ]
    assert "it sees the unlabelled inputs" in text
    rows = cli(*flags, "leave_one_out", "--format", "csv").rows
    assert [row["variant"] for row in rows] == ["", "head0", "pem-batch", "best"]


@pytest.mark.parametrize("hparams", [{}, {"drm_scope": "batch", "drm_gamma": 5}, {"drm_gamma": 0}])
def test_drm_describes_its_variants_as_version_1_named_them(hparams):
    train("run", algorithm="DRM_Pooled", hparams={"backbone": "mlp"} | hparams, steps=1)
    (record,) = records("run")
    described, named = variants_of(record, 2), variants_of(record | {"variant_info": []}, 2)
    assert [v for v in described if "mix" not in v.name] == [v for v in named if "mix" not in v.name]


def test_runs_with_and_without_add_ons_share_their_rows(cli):
    Path("out").mkdir()
    add_ons = {"plain": {}, "hook": {"hooks": ("sma",)}, "adapter": {"adapters": ("t3a",)}}
    for target in range(3):
        for name, options in add_ons.items():
            train(f"out/{name}{target}", test_envs=(target,), **options)
    flags = ["collect_results", "--input_dir", "out", "--selection", "oracle"]
    result = cli(*flags)
    assert sorted(set(re.findall(r"^(ERM.*?)  ", result.out, re.M))) == ["ERM", "ERM+sma", "ERM+t3a *"]
    assert result.err == ""
    assert {row["baseline_variant"] for row in cli(*flags, "--table", "compare", "--format", "csv").rows} == {""}
    assert "--hooks sma --adapters t3a" in cli(*flags, "--table", "hparams").out


@pytest.mark.usefixtures("few_digits")
def test_eval_selected_gives_each_add_on_its_own_best_step(cli):
    options = {"dataset": "ColoredDigits", "steps": 25, "checkpoint_freq": 3, "hooks": ("sma",), "adapters": ("t3a",)}
    for mode in ("selected", "needed"):
        train(mode, eval=mode, hparams={"backbone": "mlp", "sma_start": 2}, **options)
    assert any("env0_in_acc" not in record["variants"]["t3a"] for record in records("selected"))
    narrow, usual = (cli("collect_results", "--input_dir", m, "--format", "csv").rows for m in ("selected", "needed"))
    assert narrow == usual and len(usual) == 6


def meanings(folder):
    experiments = group_runs(*load_runs([folder]), include_incomplete=False)
    return meanings_in(all_rows(experiments, "training_domain"), with_algorithms=True)


@pytest.mark.parametrize("registry", [ALGORITHMS, HOOKS, ADAPTERS, SELECTORS], ids=lambda registry: registry.kind)
def test_every_built_in_is_described_by_its_docstring(registry):
    for name in registry.builtins:
        assert built_in_summary(registry, name) == summary_of(registry[name]) != ""


def test_the_first_releases_records_have_every_name_explained():
    found = meanings(ROOT / "tests/stored/1/every_algorithm.pack")
    assert found.keys() >= {"ERM", "VREx", "DRM_Pooled", "uniform", "head0", "auto-batch", "csm-sample-g5"}
    assert found["pem-batch"].startswith("Each group") and "entropy" in found["pem-batch"]


def test_a_plugin_brings_its_own_description():
    @dg.register_algorithm
    class Mine(ERM):
        """My own method.

        Notes to myself.
        """

        def infer(self, x):
            return Prediction(self.predict(x), {"twice": 2 * self.predict(x)})

        def describe_variants(self):
            return [dg.Variant("twice", summary="Surer.")]

    @dg.register_adapter("idle")
    class Idle(dg.Adapter):
        """It changes nothing."""

    train("run", algorithm="Mine", adapters=("idle",))
    assert meanings("run") == {"Mine": "My own method.", "twice": "Surer.", "idle": "It changes nothing."}
    train("plain")
    assert "summaries" not in records("plain")[-1]
