import json
import re
import runpy
from pathlib import Path

import pandas as pd
import pytest
from scipy.stats import ttest_1samp

import domainbed_drm as dg
from helpers import INLINE, ROOT, TINY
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
    """Without intervals."""
    return re.split("  +", re.sub(r" \[[+-].*?\]", "", re.search(rf"^{re.escape(name)}  +(.*)", text, re.M)[1]))


@pytest.fixture
def sweep():
    for dataset, erm, t3a, coral in [("A", 0.5, 0.6, 0.56), ("B", 0.7, 0.72, 0.67), ("C", 0.6, 0.63, 0.6)]:
        write(dataset, "ERM", erm, t3a=t3a)
        write(dataset, "CORAL", coral)


def test_gains_their_mean_the_worst_and_the_wins(cli, sweep):
    text = cli(*GAINS).out
    assert line_of(text, "Algorithm") == ["A", "B", "C", "Mean", "Worst", "Wins"]
    assert line_of(text, "Score of ERM") == ["50.0", "70.0", "60.0", "60.0", "-", "-"]
    assert line_of(text, "CORAL") == ["+6.0", "-3.0", "+0.0", "+1.0", "-3.0", "1 of 3"]
    assert line_of(text, "ERM+t3a *") == ["+10.0", "+2.0", "+3.0", "+5.0", "+2.0", "3 of 3"]
    assert line_of(cli(*GAINS, "--baseline", "CORAL").out, "ERM") == ["-6.0", "+3.0", "+0.0", "-1.0", "-6.0", "1 of 3"]
    assert re.search(r"CORAL +\| +\*\*\+6.0.*Transductive.*t3a", cli(*GAINS, "--format", "markdown").out, re.S)


def test_the_long_form(cli, sweep):
    frame = dg.load_results("sweep").table("gains", "training_domain")
    pd.testing.assert_frame_equal(frame, pd.DataFrame(json.loads(cli(*GAINS, "--format", "json").out)))
    assert list(frame[frame.statistic == "score"].value) == pytest.approx([50, 70, 60])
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
    for backbone, erm in [("hf/them/big", 0.8), ("timm/small.a1_in1k", 0.5)]:
        for algorithm, test in [("ERM", erm), ("CORAL", 0.7)]:
            extra = {"hparams": json.dumps({"backbone": backbone})}
            write("A", algorithm, test, **extra)
    text = cli(*GAINS, "--rows", "CORAL", "--rename", "CORAL", "Theirs").out
    assert line_of(text, "Algorithm")[:2] == ["A [big]", "A [small]"]
    assert line_of(text, "Theirs") == ["-10.0", "+20.0", "+5.0", "-10.0", "1 of 2"]


def test_rows_with_labels_stand_apart_and_every_row_is_summed_up_where_they_can_be_given(cli, sweep):
    info = [{"name": "own@64", "family": "adapter", "transductive": True, "shown": True, "labels": 64}]
    for dataset, test in [("A", 0.9), ("B", 0.9)]:
        for trial in range(2):
            for target in range(3):
                extra = {"format_version": 2, "variant_info": info}
                scores = {"": (0.8, 0.5), "own@64": (0.8, test)}
                write_run([target], [scores], dataset=dataset, algorithm="Mine", trial_seed=trial, extra=extra)
    text = cli(*GAINS).out
    assert line_of(text, "Algorithm")[3:] == ["Mean", "Worst", "Wins", "Mean of 2", "Worst of 2", "Wins of 2"]
    assert line_of(text, "Mine+own@64 *") == ["+40.0", "+20.0", *"XXXX", "+30.0", "+20.0", "2 of 2"]
    assert line_of(text, "ERM+t3a *")[3:] == ["+5.0", "+2.0", "3 of 3", "+6.0", "+2.0", "2 of 2"]
    assert "The rows with 64 labels lack C" in text and text.count("\n* ") == 1
    lines = [row for row in cli(*GAINS, "--format", "csv").rows if row["variant"] == "own@64"]
    assert [row["statistic"] for row in lines] == ["gain", "gain", "mean@64", "worst@64", "wins@64"]
    markdown = cli(*GAINS, "--format", "markdown").out
    assert re.search(r"Transductive.*t3a[^\n]*\*\*\+10.0.*\n\| \*[^\n]*64.*\n\| Mine\+own", markdown, re.S)


def test_the_means_interval_is_over_trials(cli):
    by_trial = [(0.52, 0.56), (0.55, 0.57), (0.5, 0.54)]
    for trial, tests in enumerate(by_trial):
        for dataset, test in zip("AB", tests, strict=True):
            for target in range(3):
                for algorithm, score in (("ERM", 0.5), ("CORAL", test)):
                    write_run([target], [(0.8, score)], dataset=dataset, algorithm=algorithm, trial_seed=trial)
    mean = dg.load_results("sweep").table("gains", "training_domain").query("statistic == 'mean'").iloc[0]
    assert (mean.low, mean.high) == pytest.approx(ttest_1samp([4, 6, 2], 0).confidence_interval())
    assert "+4.0 [-1.0, +9.0]" in cli(*GAINS).out


def test_notes_of_one_kind_are_one(cli):
    for dataset in "ABC":
        for algorithm in ("ERM", "CORAL"):
            extra = {"format_version": 2, "asked_domains": [0]}
            write_run([0], [(0.8, 0.5)], dataset=dataset, algorithm=algorithm, extra=extra)
    result = cli(*GAINS, "leave_one_out")
    assert result.out.count("holds out only") == 1 and "A (1 of 3), B (1 of 3), C (1 of 3)" in result.out
    assert all(
        text.count("pairs of domains") == 1 and "on A, B, C: the runs" in text for text in (result.out, result.err)
    )


def test_a_readme_shows_chosen_rows_and_columns(cli, sweep):
    cli(*GAINS, "--pack", "some.pack", "--slim")
    fresh = runpy.run_path(str(ROOT / "results/rebuild.py"))["with_fresh_tables"]
    fresh.__globals__["HERE"] = Path.cwd()
    options = {"rows": ["CORAL"], "renamed": {"CORAL": "Theirs"}, "datasets": ["A", "B"], "columns": ["Worst", "Wins"]}
    text = fresh(f"<!-- gains of some {json.dumps(options)} -->\n<!-- end -->")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| ")]
    assert rows == [["Algorithm", "Worst", "Wins"], ["Score of ERM", "-", "-"], ["Theirs", "-3.0", "1 of 2"]]
    assert fresh(text) == text


def test_a_launch_without_the_baseline_ends_with_the_summary(cli):
    result = cli("sweep", "launch", *TINY, *INLINE, "--algorithms", "CORAL", "--table", "gains")
    assert "CORAL" in result.out and "For the full tables" in result.err
