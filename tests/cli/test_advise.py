import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from domainbed_drm.results.advice import Evidence, advice
from domainbed_drm.results.selection.cells import Difference
from helpers import make_images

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


@pytest.mark.slow
def test_the_answer_follows_what_is_measured(cli):
    Path("toy.py").write_text(PLUGIN)
    flags = ["advise", "--plugin", "toy.py", "--steps", 101, "--n_trials", 3, "--workers", 1, "--dataset"]
    shifting, steady = (cli(*flags, name).out for name in ("Shifting", "Steady"))
    assert shifting.startswith("Will DRM help on Shifting? Yes.") and "differently? Yes" in shifting
    assert steady.startswith("Will DRM help on Steady? No.") and "differently? Little or not at all" in steady
    assert float(re.search(r"^c +([+-][\d.]+) \[", shifting, re.M)[1]) > 20  # beyond both sources
    for text in (shifting, steady):
        assert "--steps 101" in text.splitlines()[-1]
        assert cli("sweep", *shlex.split(text.splitlines()[-1])[3:], "--dry_run").out


@pytest.mark.parametrize(
    ("mean", "interval", "verdict"),
    [
        (5, (1, 9), "yes"),
        (5, (-1, 9), "unclear"),
        (1, (0.5, 1.5), "no"),
        (1, (0.5, 3), "unclear"),
        (-4, (-9, -1), "no"),
    ],
)
def test_a_gain_must_be_both_sure_and_worth_having(mean, interval, verdict):
    gain = Difference(mean, None, 5, interval=interval)
    assert Evidence(gain, {}, gain, {"a": 0.9}).verdict == verdict
    assert Evidence(gain, {}, replace(gain, diverged=True), {"a": 0.9}).verdict == "diverged"


@pytest.mark.parametrize(
    ("mean", "own_head_gain", "r2", "answer"),
    [(0, 0.5, 0.2, "No"), (3, 0.5, 0.2, "Unclear"), (0, 5, 0.2, "Unclear"), (0, 0.5, 0.8, "Unclear")],
)
def test_a_noisy_gain_is_a_no_only_where_the_mixture_has_nothing_to_use(mean, own_head_gain, r2, answer):
    gain = Difference(mean, None, 5, interval=(mean - 4, mean + 4))
    own = Difference(own_head_gain, None, 5, interval=(own_head_gain - 0.1, own_head_gain + 0.1))
    text = advice("D", Evidence(own, {"a": gain}, gain, {"a": 0.1, "b": r2}), {"no": "", "unclear": ""})
    assert text.startswith(f"Will DRM help on D? {answer}.") and ("wide" in text) == (answer == "No")


def test_two_domains_are_too_few(refused):
    make_images("data")
    assert "two source domains" in refused("advise", "--dataset", "folder:data")


def test_too_many_classes_are_refused_before_any_run(refused):
    rows = [f"{label},{domain},1" for label in range(1000) for domain in "abcdef"]
    Path("wide.csv").write_text("\n".join(["label,domain,x", *rows]))
    assert "wide has 5 × 1,000" in refused("advise", "--dataset", "table:wide.csv")
    assert not Path("advise_output").exists()


def test_a_rare_outcome_is_judged_by_a_metric_that_tells_models_apart(cli, inputs, refused):
    flags = ["advise", "--dataset", f"table:{inputs / 'rare_outcome.csv'}", "--steps", 51, "--n_trials", 3]
    assert "points of auroc" in " ".join(cli(*flags, "--workers", 1).out.split())
    assert "neither beats a constant" in " ".join(cli(*flags, "--metric", "accuracy", "--workers", 1).out.split())
    assert "can be the --select_by" in refused(*flags, "--metric", "nll")


def test_a_domain_without_the_rare_outcome_is_left_out_and_the_metric_is_passed_on(cli, monkeypatch):
    monkeypatch.setattr(Evidence, "verdict", "yes")  # such short runs are unclear, and lead to no sweep
    chance = np.random.RandomState(0)
    x, domains = chance.normal(size=1200), np.repeat(list("abcd"), 300)
    pd.DataFrame({"x": x, "domain": domains, "label": 1 * ((x > 1) & (domains != "c"))}).to_csv("rare.csv", index=False)
    text = cli("advise", "--dataset", "table:rare.csv", "--steps", 26, "--n_trials", 3, "--workers", 1).out
    assert re.findall(r"^(\w) +[+-]\d", text, re.M) == ["a", "b", "d"]
    assert "This leaves out c, whose test data has only one class" in " ".join(text.split())
    reading, launch = (shlex.split(line) for line in text.splitlines() if line.startswith("    python"))
    assert launch[3] == "launch" and text.splitlines()[-1] == f"    {shlex.join(launch)}"
    assert reading[4] == launch[launch.index("--output_dir") + 1]
    assert (
        "auroc in percent, where higher is better. Selected by auroc"
        in cli("collect_results", "--input_dir", "advise_output", *reading[5:]).out
    )
