import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ttest_rel

from domainbed_drm.results.selection.differences import bootstrap_interval, t_interval
from helpers import ROOT, TINY, outcome, records, run_folders
from made_up_runs import write_run

COLOURS = ("+90%", "+80%", "-90%")


@pytest.fixture
def table(cli):
    def collect(name, *flags, rule="oracle", format="csv"):
        flags = ["--table", name, "--selection", rule, "--format", format, *flags]
        return cli("collect_results", "--input_dir", "sweep", *flags)

    return collect


def write_cells(tests, **args):
    """`tests` is by trial, then by held-out domain."""
    for trial, by_domain in enumerate(tests):
        for target, test in enumerate(by_domain):
            if test is not None:
                write_run([target], [test if isinstance(test, dict) else (0.8, test)], trial_seed=trial, **args)


def test_quoted_rows_are_domainbeds_published_figures_and_say_so(cli, shared):
    with (shared / "reference/domainbed_2020.csv").open() as file:
        published = [row for row in csv.DictReader(file) if row["algorithm"] in ("ERM", "IRM", "CORAL")]
    for dataset in {row["dataset"] for row in published}:
        domains = list(dict.fromkeys(row["test_env"] for row in published if row["dataset"] == dataset))[:-1]
        write_run([0], [(0.5, 0.5)], dataset=dataset, domains=domains)
    flags = ["collect_results", "--input_dir", "sweep"]
    quoted = [row for row in cli(*flags, "--quoted", "--format", "csv").rows if row["setting"]]
    assert {row["setting"] for row in quoted} == {"quoted: DomainBed 2020", "quoted: its authors"}
    quoted = [row for row in quoted if "DomainBed" in row["setting"]]
    assert sorted([row[key] for key in published[0]] for row in quoted) == sorted([*row.values()] for row in published)
    text = cli(*flags, "--quoted").out
    assert re.search(r"ERM \(quoted\) +71.7 \+/- 0.1 +72.9", text) and "not run here. Its setting: 20 draws" in text
    assert "quoted" not in cli(*flags).out


def test_own_data_with_a_benchmarks_name_gets_no_quoted_rows(table):
    write_run([0], [(0.5, 0.5)], dataset="PACS", domains=["art", "cartoon", "photo", "sketch"])
    result = table("benchmark", "--quoted")
    assert len(result.rows) == 1 and "no published figures" in result.err


def test_table_1_has_the_theory_rows_and_on_request_the_papers(table):
    trained = {f"env{domain}_in_acc": 0.9 for domain in range(3)}
    write_cells([[0.7, 0.7, 0.1]], dataset="ColoredMNIST", domains=COLOURS, extra=trained)
    text = table("train_test", format="text").out
    assert re.search(r"Random guess \(theory\)( +50.0){8}\nOptimal invariant model \(theory\)( +75.0){8}\n", text)
    assert "quoted" not in text
    rows = [row for row in table("train_test", "--quoted").rows if row["algorithm"] == "DRM"]
    assert {row["setting"] for row in rows} == {"quoted: DRM paper"}
    assert [row["mean"] for row in rows] == ["81.8", "90.2", "88.0", "86.7", "86.7", "80.6", "43.1", "70.1"]


def test_the_papers_training_accuracy_never_stands_as_validation(table):
    write_cells([[0.7, 0.7, 0.1]], dataset="ColoredMNIST", domains=COLOURS)
    assert {row["split"] for row in table("train_test", "--quoted").rows if row["algorithm"] == "DRM"} == {"test"}
    write_cells([[0.7, 0.7, 0.1]], dataset="Other")
    assert not [row for row in table("train_test").rows if row["dataset"] == "Other" and row["setting"]]


def test_selectors_are_set_against_the_uniform_ensemble(table):
    write_cells([[{"pem-batch": (0.8, 0.7), "uniform": (0.8, 0.6), "head0": (0.8, 0.45)}] * 3], algorithm="DRM")
    text = table("selectors", format="text").out
    assert re.search(r"pem-batch \*.* 70.0 +\+10.0\n", text) and re.search(r"head0.* 45.0 +-15.0\n", text)


def test_differences_are_paired_by_trial_and_domain(table):
    erm = np.array([[0.1, 0.5, 0.2], [0.8, 0.2, 0.6], [0.4, 0.7, 0.1], [0.3, 0.3, 0.3]])
    gains = np.array([[0.01, 0.02, 0.03], [0.02, 0.02, 0.05], [0.06, 0.02, 0.07]])
    write_cells(erm.tolist())
    write_cells([*(erm[:3] + gains).tolist(), [0.33, None, None]], algorithm="IRM")
    result = table("compare", "--interval", "bootstrap")
    found = {row["test_env"]: [float(row[key]) for key in ("mean", "low", "high", "n_trials")] for row in result.rows}
    assert found["b"] == pytest.approx([2, 2, 2, 3])  # unpaired, its spread would be tens of points
    assert found["a"][::3] == pytest.approx([3, 4])
    assert found["Avg"] == pytest.approx([10 / 3, 2, 5, 3])
    assert "too narrow" in result.err
    assert table("compare", "--interval", "bootstrap").out == result.out
    usual = table("compare", format="text")
    low, high = ttest_rel(100 * (erm[:3] + gains).mean(axis=1), 100 * erm[:3].mean(axis=1)).confidence_interval()
    assert f"+3.3 [{low:+.1f}, {high:+.1f}]" in usual.out and "too narrow" not in usual.err


@pytest.mark.parametrize(("interval", "trials"), [("t", 1), ("bootstrap", 2)])
def test_too_few_trials_give_a_warning_and_no_interval(table, interval, trials):
    write_cells([[0.5] * 3] * trials)
    write_cells([[0.4] * 3] * trials, algorithm="IRM")
    result = table("compare", "--interval", interval)
    assert {(round(float(row["mean"])), row["low"], row["high"]) for row in result.rows} == {(-10, "", "")}
    assert f"too few trials for an interval ({trials} paired trial" in result.err


def test_a_method_is_compared_with_the_erm_of_its_setting(table):
    names = {"hparams": {"lr": 1}}
    write_cells([[0.1] * 3], steps=10, extra=names)
    write_cells([[0.2] * 3], steps=20, extra=names)
    own = {"hparams": {"lr": 1, "irm_lambda": 5}}
    write_cells([[0.5] * 3], algorithm="IRM", steps=20, hparams='{"irm_lambda": 5}', extra=own)
    write_cells([[0.5] * 3], algorithm="CORAL", steps=20, hparams='{"lr": 5}', extra=names)
    write_cells([[0.5] * 3], algorithm="MMD", steps=30, extra=names)
    result = table("compare")
    assert {(row["algorithm"], round(float(row["mean"]))) for row in result.rows} == {("IRM", 30), ("CORAL", 30)}
    assert "MMD on Toy is left out" in result.err and "CORAL on Toy differs from ERM [steps=20] in lr" in result.err


def test_another_baseline_and_its_variants(table, refused):
    for algorithm, shift in (("DRM", 0), ("DRM_CORAL", 0.05)):
        scores = {"": (0.8, 0.5 + shift), "pem-batch": (0.9, 0.7 + shift), "uniform": (0.8, 0.4 + shift)}
        write_cells([[scores] * 3], algorithm=algorithm)

    def gains(*flags):
        rows = [row for row in table("compare", "--baseline", "DRM", *flags).rows if row["variant"] == "pem-batch"]
        return {row["algorithm"]: (round(float(row["mean"])), round(float(row["source_mean"]))) for row in rows}

    assert gains() == {"DRM_CORAL": (5, 0)}
    assert gains("--baseline_variant", "uniform") == {"DRM": (30, 10), "DRM_CORAL": (35, 10)}
    flags = ["collect_results", "--input_dir", "sweep", "--table", "compare"]
    assert "no runs of ERM" in refused(*flags)
    assert "Did you mean uniform" in refused(*flags, "--baseline", "DRM", "--baseline_variant", "unifrom")


@pytest.mark.parametrize(("trials", "coverage"), [(3, 0.75), (10, 0.9)])
def test_intervals_cover_as_the_warning_says(trials, coverage):
    intervals = map(bootstrap_interval, np.random.RandomState(1).normal(size=(600, trials)))
    assert np.mean([low < 0 < high for low, high in intervals]) == pytest.approx(coverage, abs=0.04)


@pytest.mark.parametrize("trials", [2, 3, 5, 10])
@pytest.mark.parametrize(("kind", "coverage"), [("normal", 0.95), ("uniform", 0.93), ("exponential", 0.9)])
def test_the_t_interval_covers_as_the_manual_says(trials, kind, coverage):
    samples = getattr(np.random.RandomState(1), kind)(size=(4000, trials))
    truth = {"normal": 0, "uniform": 0.5, "exponential": 1}[kind]
    found = np.mean([low < truth < high for low, high in map(t_interval, samples)])
    assert found == pytest.approx(coverage, abs=0.01 if kind == "normal" else 0.025)


def test_costs_are_those_of_the_first_draw_and_ratios_are_paired(table):
    for algorithm, factor in (("ERM", 1), ("DRM", 1.5)):
        for draw, seconds in enumerate([0.01, 0.4, 0.03]):
            costs = {"step_time": seconds * factor, "n_parameters": int(100 * factor), "inference_time": 2e-6}
            write_run([0], [(0.5, 0.5)] * 2, algorithm=algorithm, hparams_seed=draw, extra=costs)
    write_run([0], [(0.5, 0.5)], algorithm="Old", extra={"step_time": 0.02})
    _, drm, old = json.loads(table("complexity", format="json").out)
    assert [*drm.values()][3:] == pytest.approx([150, 1.5, 0.015, 1.5, 2e-6, 1])
    assert [*old.values()][3:] == [None, None, 0.02, 2, None, None]
    assert re.search(r"DRM +150 +1.50 +15 +1.50 +0.002 +1.00", table("complexity", format="text").out)


def test_a_winners_command_repeats_its_run(cli, table):
    plugin = Path("my method's.py")
    plugin.write_text((ROOT / "algorithms/spectral_decoupling.py").read_text())
    flags = ["--algorithms", "Decoupled", "--plugin", plugin, "--n_hparams", 2, "--steps", 5, "--checkpoint_freq", 2]
    cli("sweep", "launch", *TINY, *flags, "--holdout_fraction", 0.4, "--workers", 1, "--output_dir", "sweep")
    winners = json.loads(table("hparams", rule="training_domain", format="json").out)
    cells = table("benchmark", rule="training_domain").rows
    assert len(winners) == 3
    assert [winner["test"] for winner in winners] == pytest.approx([float(row["mean"]) for row in cells[:3]])
    for target, winner in enumerate(winners):
        _, _, module, *words = shlex.split(winner["command"])
        cli(module.removeprefix("domainbed_drm."), *words)
        again = Path(words[words.index("--output_dir") + 1])
        assert outcome(again) in map(outcome, run_folders("sweep"))
        (record,) = [record for record in records(again) if record["step"] == winner["step"]]
        assert (100 * record[f"env{target}_in_acc"], record["hparams"]) == (winner["test"], winner["hparams"])
        assert winner["command"] in table("hparams", rule="training_domain", format="text").out


def test_a_run_of_domainbeds_is_repeated_by_its_own_script(cli, shared):
    flags = ["--input_dir", shared / "reference/vlcs_sweep", "--table", "hparams", "--format", "csv"]
    winner = cli("collect_results", *flags).rows[0]
    assert winner["command"].startswith("python -m domainbed_drm.compat train --dataset=VLCS --algorithm=ERM")
    assert f"--hparams_seed={winner['draw']} --trial_seed={winner['trial']} " in winner["command"]
