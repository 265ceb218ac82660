import json
import re

import pytest

import domainbed_drm as dg
from made_up_runs import write_run

GAINS = ("collect_results", "--input_dir", "sweep", "--table", "gains", "--selection", "training_domain")
T3A = {"format_version": 2, "variant_info": [{"name": "t3a", "family": "adapter", "transductive": True, "shown": True}]}


def write(dataset, algorithm, test, *, t3a=None, nll=None, **args):
    """Two trials of three domains, whose scores average `test`."""
    for trial in range(2):
        for target in range(3):
            scores = {"": (0.8, test + (target - 1) / 10 + (trial - 0.5) / 50)}
            extra = {"format_version": 2}
            if t3a:
                scores["t3a"], extra = (0.8, t3a), dict(T3A)
            if nll:
                values = {f"env{domain}_{part}": [nll] for domain in range(3) for part in ("in", "out")}
                info = [{"name": "nll", "higher_is_better": False, "is_fraction": False}]
                extra["metrics"] = {"info": info, "values": {"": values}}
            write_run([target], [scores], dataset=dataset, algorithm=algorithm, trial_seed=trial, extra=extra, **args)


def line_of(text, name):
    return re.split("  +", re.search(rf"^{re.escape(name)}  +(.*)", text, re.M)[1])


@pytest.fixture
def sweep():
    for dataset, erm, t3a, coral in [("A", 0.5, 0.6, 0.56), ("B", 0.7, 0.72, 0.67), ("C", 0.6, 0.63, 0.6)]:
        write(dataset, "ERM", erm, t3a=t3a)
        write(dataset, "CORAL", coral)


def test_gains_their_mean_the_worst_and_the_wins(cli, sweep):
    text = cli(*GAINS).out
    assert line_of(text, "Algorithm") == ["A", "B", "C", "Mean", "Worst", "Wins"]
    assert line_of(text, "CORAL") == ["+6.0", "-3.0", "+0.0", "+1.0", "-3.0", "1 of 3"]
    assert line_of(text, "ERM+t3a *") == ["+10.0", "+2.0", "+3.0", "+5.0", "+2.0", "3 of 3"]
    assert line_of(cli(*GAINS, "--baseline", "CORAL").out, "ERM") == ["-6.0", "+3.0", "+0.0", "-1.0", "-6.0", "1 of 3"]
    assert re.search(r"CORAL +\| +\*\*\+6.0.*Transductive.*t3a", cli(*GAINS, "--format", "markdown").out, re.S)


def test_the_long_form(cli, sweep):
    frame = dg.load_results("sweep").table("gains", "training_domain")
    assert frame.to_dict("records") == json.loads(cli(*GAINS, "--format", "json").out)
    coral = frame[frame.algorithm == "CORAL"]
    assert list(coral.dataset + coral.statistic) == ["Again", "Bgain", "Cgain", "mean", "worst", "wins"]
    assert list(coral.value) == pytest.approx([6, -3, 0, 1, -3, 1])
    assert list(coral.n_datasets) == [1, 1, 1, 3, 3, 3] and set(coral.n_trials) == {2}


def test_a_row_that_lacks_a_dataset_isnt_summed_up(cli, sweep):
    write("A", "IRM", 0.9)
    write_run([0], [(0.8, 0.9)], dataset="B", algorithm="IRM", extra={"format_version": 2})
    assert line_of(cli(*GAINS).out, "IRM") == ["+40.0", *"XXXXX"]
    assert [row["statistic"] for row in cli(*GAINS, "--format", "csv").rows if row["algorithm"] == "IRM"] == ["gain"]


def test_lower_may_be_better_and_a_dataset_without_the_metric_is_left_out(cli):
    for dataset, erm, coral in [("A", 1.0, 0.5), ("B", 1.0, 1.25), ("C", 2.0, 1.5), ("Old", None, None)]:
        write(dataset, "ERM", 0.5, nll=erm)
        write(dataset, "CORAL", 0.5, nll=coral)
    result = cli(*GAINS, "--metric", "nll")
    assert line_of(result.out, "CORAL") == ["-0.500", "+0.250", "-0.500", "-0.250", "+0.250", "2 of 3"]
    assert all("Left out under training_domain: Old" in text for text in (result.out, result.err))
    assert "Left out under training_domain: A, B, C, Old" in cli(*GAINS, "--metric", "auroc").out


def test_each_backbone_has_a_column(cli):
    for backbone, erm in [("big", 0.8), ("small", 0.5)]:
        for algorithm, test in [("ERM", erm), ("CORAL", 0.7)]:
            extra = {"hparams": json.dumps({"backbone": backbone})}
            write("A", algorithm, test, **extra)
    text = cli(*GAINS, "--rows", "CORAL", "--rename", "CORAL", "Theirs").out
    assert line_of(text, "Algorithm")[:2] == ["A [backbone=big]", "A [backbone=small]"]
    assert line_of(text, "Theirs") == ["-10.0", "+20.0", "+5.0", "-10.0", "1 of 2"]


def test_rows_with_labels_stand_apart_and_sum_up_the_datasets_that_can_give_them(cli, sweep):
    info = [{"name": "own@64", "family": "adapter", "transductive": True, "shown": True, "labels": 64}]
    for dataset, test in [("A", 0.9), ("B", 0.9)]:
        for trial in range(2):
            for target in range(3):
                extra = {"format_version": 2, "variant_info": info}
                scores = {"": (0.8, 0.5), "own@64": (0.8, test)}
                write_run([target], [scores], dataset=dataset, algorithm="Mine", trial_seed=trial, extra=extra)
    text = cli(*GAINS).out
    assert line_of(text, "Mine+own@64 *") == ["+40.0", "+20.0", "X", "+30.0", "+20.0", "2 of 2"]
    assert line_of(text, "Mine")[2:] == [*"XXXX"] and "rest on only 2 of the 3 datasets" in text
    markdown = cli(*GAINS, "--format", "markdown").out
    assert re.search(r"Transductive.*t3a[^\n]*\*\*\+10.0.*\n\| \*[^\n]*64.*\n\| Mine\+own", markdown, re.S)
