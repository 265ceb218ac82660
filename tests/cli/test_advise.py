import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from domainbed_drm import load_model
from domainbed_drm.results.advice import Evidence, Method, advice, simplest_good

PLUGIN = """
from domainbed_drm import register_dataset
from domainbed_drm.datasets import MultipleDomainDataset, TensorDomain
from domainbed_drm.cli.study.mixture import sample

@register_dataset
class Shifting(MultipleDomainDataset):
    ENVIRONMENTS, SMALL_IMAGES, input_shape, num_classes = ["a", "b", "c"], True, (2,), 2
    AGREEMENTS = [0.9, 0.7, 0.1]

    def __init__(self, *_):
        self.datasets = [TensorDomain(*sample(4000, agreement)) for agreement in self.AGREEMENTS]

@register_dataset
class Steady(Shifting):
    AGREEMENTS = [0.8, 0.8, 0.8]
"""


QUICK = ["--n_trials", 1, "--workers", 1]


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    from domainbed_drm.cli import advise

    settle = advise.sweep_options
    monkeypatch.setattr(advise, "sweep_options", lambda given: settle(given | {"command_launcher": "inline"}))


def method(name, *scores):
    algorithm, _, variant = name.partition("+")
    return Method(algorithm, variant, dict(zip("abcd", scores, strict=False)))


def text_for(*methods):
    evidence = Evidence(methods, method("a constant", 50, 50, 50, 50), "accuracy")
    return " ".join(advice("D", evidence, {own.algorithm: f"fit {own.algorithm}" for own in methods}).split())


def write_table(file, sizes, label):
    domains = np.repeat(list("abcdefgh")[: len(sizes)], sizes)
    x = np.random.RandomState(0).normal(size=len(domains))
    pd.DataFrame({"x": x, "it's": domains, "label": 1 * label(x, domains)}).to_csv(file, index=False)
    return ["advise", "--dataset", f"table:{file}", "--dataset_options", """{"domain": "it's"}""", *QUICK]


@pytest.mark.parametrize(
    ("gains", "chosen"),
    [
        ((2, 2, 3, 2), "complex"),
        ((0.3, 0.3, 0.3, 0.3), "simple"),  # sure, but too small to matter
        ((12, -6, 5, -3), "simple"),  # within the noise between domains
        ((0, 0, -1, 29), "complex"),  # as noisy, but too large to pass up
    ],
)
def test_the_simpler_method_is_named_unless_the_best_leads_across_domains(gains, chosen):
    methods = [method("simple", 70, 70, 70, 70), method("complex", *(70 + gain for gain in gains))]
    assert simplest_good(methods).name == chosen
    assert ("so the simpler method is named" in text_for(*methods)) == (chosen == "simple")


def test_a_narrow_gain_by_adapting_is_told_once():
    text = text_for(method("A", 70, 70, 70, 70), method("A+target_head", 75, 67, 72, 69))
    assert text.count("A+target_head is") == 1 and "with no labels: A+target_head is" in text
    assert "so the simpler method is named" in text


def test_the_uncertainty_is_across_domains():
    text = text_for(method("A", 60, 70, 80, 90), method("B", 50, 50, 50, 50))
    assert "averages 75.0 over 4 held-out domains, from 60.0 on a to 90.0 on d" in text and "a 60% chance" in text
    assert "over 4 domains, the 95% interval of the difference is +4.5 to +45.5" in text  # 25 ± 3.182 · 6.455


def test_it_says_when_nothing_beats_a_constant():
    assert "no method surely beats a constant" in text_for(method("A", 56, 47, 54, 51))
    assert text_for(method("A", 56, 54, 54, 55)).startswith("On D, use A.")


def test_trees_cannot_use_labels_and_gains_are_paired_on_the_domains_that_had_labels():
    linear = [method(name, 70, 70, 70, 60) for name in ("Linear", "Linear+target_head")]
    text = text_for(*linear, method("Trees", 80, 80, 80, 60), method("Linear+target_head@16", 88, 90))
    assert text.startswith("On D, use Trees.") and text.endswith("fit Trees")
    assert "on the 2 large enough to tell: Linear+target_head@16 is 9.0 points better than Trees" in text
    assert "Trees has no linear head" in text and "train Linear: fit Linear" in text
    assert "With 64 labels: the domains are too small to tell" in text


@pytest.mark.slow
def test_the_answer_follows_what_is_measured(cli):
    Path("toy.py").write_text(PLUGIN)
    flags = ["advise", "--plugin", "toy.py", "--steps", 101, *QUICK, "--dataset"]
    assert cli(*flags, "Shifting").out.startswith("On Shifting, use DRM_Residual+target_head.")
    assert re.match(r"On Steady, use (LogisticRegression|GradientBoosting|ERM)\.", cli(*flags, "Steady").out)


def test_two_domains_get_an_answer_whose_command_works_as_printed(cli):
    file = "-a b's $HOME; é.csv"
    Path("model.pkl").write_text("mine")
    flags = write_table(file, [100, 100], lambda x, _: x > 0)
    text = cli(*flags, "--steps", 2, "--hparams", '{"lr": 0.002, "logistic_c": 2}').out
    assert "use LogisticRegression" in " ".join(text.split()) and "needs two domains" in " ".join(text.split())
    cli(*shlex.split(text.splitlines()[-1])[3:])
    model = load_model("model_2.pkl")
    assert list(model.classify(pd.DataFrame({"x": [-1, 1]}))["class"]) == [0, 1] and model.hparams["logistic_c"] == 2
    assert Path("model.pkl").read_text() == "mine"


def test_a_rare_outcome_is_judged_by_auroc_on_the_largest_domains_that_have_it(cli, refused):
    flags = write_table("rare.csv", [60, 150, 150, 150], lambda x, domains: (x > 0.8) & (domains != "c"))
    text = " ".join(cli(*flags, "--steps", 2, "--n_held_out", 3).out.split())
    assert "Its auroc averages 100.0 over 2 held-out domains" in text and "Only the 3 largest of 4" in text
    assert "This leaves out c, whose test data has only one class" in text
    assert "can be the --select_by" in refused(*flags, "--metric", "nll")
