"""Search spaces, grids and single held-out domains."""

import json
from itertools import product
from pathlib import Path

import pytest

from domainbed_drm.cli.sweep import read_options
from domainbed_drm.sweep.planning.jobs import make_jobs
from helpers import INLINE, MLP, TINY
from made_up_runs import write_run


def jobs_of(*flags, recipe=""):
    Path("recipe.toml").write_text(recipe)
    flags += ("--recipe", "recipe.toml") * bool(recipe)
    return make_jobs(read_options("launch", None, ["--output_dir", "out", *map(str, flags)]))


def drawn(job):
    return job.spec.space().for_run(job.hparams_seed, job.trial_seed)


def test_a_search_changes_only_its_own_draws():
    flags = ["--algorithms", "CORAL", "ERM", "--test_envs", 0, "--single_test_envs", "--n_hparams", 10]
    recipe = """[search]
        lr = { log_uniform = [1e-7, 1e-5] }
        batch_size = { uniform = [4, 6] }
        optimizer = { choice = ["sgd", "adamw"] }
        mmd_gamma = { uniform = [20, 30] }"""
    usual, ours = jobs_of(*flags, "--datasets", "PACS"), jobs_of(*flags, "--datasets", "PACS", recipe=recipe)
    searched = {"lr", "batch_size", "optimizer", "mmd_gamma"}
    for before, after in zip(usual, ours, strict=True):
        changed = {name for name, value in drawn(before).items() if drawn(after)[name] != value}
        assert changed == (searched & drawn(before).keys() if before.hparams_seed else set())
        assert before.id != after.id and before.seed == after.seed
    values = [drawn(job) for job in ours if job.hparams_seed and job.algorithm == "CORAL"]
    assert {own["batch_size"] for own in values} == {4, 5, 6} and len({own["optimizer"] for own in values}) == 2
    assert all(1e-7 <= own["lr"] <= 1e-5 and 20 <= own["mmd_gamma"] <= 30 for own in values)
    assert 0.3 < sum(own["lr"] < 1e-6 for own in values) / len(values) < 0.7


def test_a_grid_has_the_jobs_of_its_values_and_spares_other_algorithms():
    flags = ["--algorithms", "ERM", "CORAL", "--n_hparams", 2]
    apart = {job.id for value in (0.1, 1) for job in jobs_of(*flags, "--hparams", json.dumps({"mmd_gamma": value}))}
    together = [job.id for job in jobs_of(*flags, recipe="[grid]\nmmd_gamma = [0.1, 1, 1.0]")]
    assert sorted(together) == sorted(apart)
    fixed = jobs_of(*flags, "--hparams", '{"mmd_gamma": 1}', recipe="[grid]\nmmd_gamma = [0.1, 1]")
    assert len(fixed) == len(together) * 2 // 3


def test_one_held_out_domain_keeps_its_ids_and_its_pairs():
    flags = ["--datasets", "PACS", "--algorithms", "ERM", "--n_hparams", 2]
    assert [job.id for job in jobs_of(*flags, "--test_envs", 2)] == [j.id for j in jobs_of(*flags) if 2 in j.test_envs]
    assert {job.test_envs for job in jobs_of(*flags, "--single_test_envs", recipe="test_envs = [3, 1]")} == {(1,), (3,)}


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("[search]\nlr = 0.1", "lr needs one of uniform, log_uniform, choice"),
        ("[search]\nlr = { loguniform = [1, 2] }", "Did you mean log_uniform"),
        ("[search]\nlr = { uniform = [2, 1] }", "the lower first"),
        ("[search]\nlr = { uniform = [0, 1] }", "must be above 0"),
        ("[search]\nweight_decay = { log_uniform = [0, 1] }", "needs numbers above 0"),
        ("[search]\nlr = { choice = [] }", "needs a list"),
        ("[search]\nimage_size = { choice = [28] }", "put it in grid"),
        ("[search]\nLR = { choice = [1] }", "Did you mean lr"),
        ("[search]\nlr = { choice = [1] }\n[hparams]\nlr = 1", "both fixed and in search"),
        ("[grid]\nlr = 0.1", "needs a list"),
        ("[grid]\nlr = [1]\n[hparams]\nlr = 1", "keep one"),
        ("[grid]\nlr = ['high']", "must be a number"),
        (f"[grid]\nlr = {list(range(1, 2000))}\nweight_decay = {list(range(2000))}", "the limit is 200,000"),
        ("test_envs = [3]", "out of range"),
    ],
    ids=lambda value: value[:40],
)
def test_mistakes_are_named(refused, recipe, message):
    Path("recipe.toml").write_text(recipe)
    assert message in refused("sweep", "launch", "--recipe", "recipe.toml", "--output_dir", "out")


def test_an_ablations_rows_say_what_differs_in_every_table(cli):
    grid = ["--grid", '{"nonlinear_classifier": [false, true]}', "--search", '{"lr": {"choice": [0.01]}}']
    cli("sweep", "launch", *TINY, *INLINE, "--algorithms", "ERM", "DRM", "--test_envs", 1, *grid, "--hparams", MLP)
    for table in ("benchmark", "summary", "train_test", "compare", "selectors", "mixture", "complexity", "hparams"):
        text = cli("collect_results", "--input_dir", "out", "--table", table).out
        assert "[nonlinear_classifier=false]" in text and "[nonlinear_classifier=true]" in text, table
        assert "default" not in text and "DRM, DRM" not in text
    flags = ["collect_results", "--input_dir", "out", "--table", "compare", "--format", "csv"]
    pairs = {(row["algorithm"], row["setting"][21:], row["baseline"][26:-1]) for row in cli(*flags).rows}
    assert pairs == {("ERM", "true", "false"), ("DRM", "true", "true"), ("DRM", "false", "false")}
    chosen = cli(*flags, "--baseline", "ERM [nonlinear_classifier=true]")
    assert {row["baseline"] for row in chosen.rows} == {"ERM [nonlinear_classifier=true]"}
    assert "differs from ERM [nonlinear_classifier=true] in nonlinear_classifier too" in chosen.err


def test_a_searched_value_is_not_called_a_default(cli):
    for draw in (0, 1):
        write_run([0], [(0.5, 0.5)], hparams_seed=draw, extra={"hparams": {"lam": draw}})
        write_run([0], [(0.5, 0.5)], hparams_seed=draw, hparams='{"lam": 3}', extra={"hparams": {"lam": 3}})
    text = cli("collect_results", "--input_dir", "sweep").out
    assert "ERM [lam=searched]" in text and "ERM [lam=3]" in text


def test_an_ablation_over_two_datasets_keeps_its_rows_of_averages(cli):
    for dataset, default in (("One", 1), ("Two", 2)):
        for domain, (given, lr) in product(range(3), [(None, default), ('{"lr": 9}', 9)]):
            write_run([domain], [(0.5, 0.5)], dataset=dataset, hparams=given, extra={"hparams": {"lr": lr}})
    text = cli("collect_results", "--input_dir", "sweep", "--selection", "oracle").out
    assert " X" not in text and text.count("ERM [lr=default]") == 3
