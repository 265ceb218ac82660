"""The guides to reviews, sensor windows and time, followed as they are written, on little data."""

import io
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from domainbed_drm import InputError
from domainbed_drm.core.spec.input_kinds import TEXTS
from domainbed_drm.networks.text import text_encoder
from helpers import (
    INLINE,
    ROOT,
    code_block,
    code_blocks,
    commands_in,
    records,
    run_folders,
    same_tensors,
    unavailable,
    weights,
)


def commands_of(page):
    """Without their redirections."""
    text = code_block(page, "sh")
    for value in re.findall("^OPTIONS=(.*)", text, re.M):
        text = text.replace('"$OPTIONS"', value)
    return [words[: words.index(">")] if ">" in words else words for words in commands_in(text)]


def classes_in(result):
    return pd.read_csv(io.StringIO(result.out))["class"].to_numpy()


@pytest.mark.slow
def test_reviews(cli, shared):
    try:
        text_encoder({"backbone": TEXTS.hparams["backbone"].default})
    except InputError as error:
        unavailable(str(error))
    reviews = pd.read_parquet(shared / "data/suite/reviews.parquet")
    reviews = reviews[reviews.domain.isin(["apparel", "electronics", "health_personal_care", "kitchen_housewares"])]
    reviews = reviews.sort_values("text", key=lambda texts: texts.str.len(), kind="stable")
    reviews = reviews.groupby(["domain", "label"]).head(20)
    Path("datasets/suite").mkdir(parents=True)
    reviews.to_parquet("datasets/suite/reviews.parquet")
    prepare, use = code_blocks("reviews.md", "python")
    exec(prepare, variables := {})
    _, plain, adapted = (cli(*words) for words in commands_of("reviews.md"))
    truth = reviews.label[reviews.domain == "apparel"].to_numpy()
    assert all((classes_in(own) == truth).mean() > 0.7 for own in (plain, adapted))  # chance is a half
    assert "30 labels" in adapted.err and adapted.out != plain.out
    exec(use, variables)
    assert list(variables["model"].classify(list(variables["new"].text))["class"]) == list(classes_in(adapted))


def test_sensor_windows(cli):
    """The class is a frequency, and the new person is quicker at everything."""
    stream, y, person = np.random.RandomState(0), np.arange(240) % 2, np.arange(240) // 60 + 1
    frequency = np.where(y, 0.9, 0.3) + 0.5 * (person == 1)
    x = np.sin(frequency[:, None, None] * np.arange(24) + stream.rand(240, 2, 1) * 6) + stream.randn(240, 2, 24) / 10
    names = np.array(["walking", "running"])[y]
    Path("datasets/suite").mkdir(parents=True)
    np.savez("datasets/suite/activity_windows.npz", x=50 * x + 900, y=names, domain=[f"s{n:02}" for n in person])
    exec(code_block("sensors.md", "python"), {})
    fit, predict, adapt = commands_of("sensors.md")
    cli(*fit, "--steps", 61)
    plain, adapted = cli(*predict), cli(*adapt)
    assert "16 labels" in adapted.err
    assert (classes_in(plain) == names[:60]).mean() < 0.9 < (classes_in(adapted) == names[:60]).mean()
    np.savez("new.npz", x=50 * x[60:] + 900)  # known people, and no y
    assert all((classes_in(cli(*words)) == names[60:]).all() for words in (predict, adapt))


def test_the_sensor_guides_figures_are_those_of_its_pack(cli):
    flags = ["--input_dir", ROOT / "results/activities.pack", "--selection", "training_domain", "--format", "csv"]
    averages = [row for row in cli("collect_results", *flags).rows if row["test_env"].startswith("Avg")]
    names = [f"{row['dataset']} {row['variant'].partition(' ')[0]}".strip() for row in averages]
    assert names == ["activities", "activity_windows", "activity_windows bn", "activity_windows tent"]
    shown = re.findall(r"[\d.]+ ± [\d.]+", (ROOT / "docs/sensors.md").read_text("utf-8"))
    assert shown == [f"{float(row['mean']):.1f} ± {float(row['stderr']):.1f}" for row in averages]


def test_no_later_row_touches_a_model(cli):
    stream = np.random.RandomState(0)
    issued = pd.Series(stream.permutation(pd.date_range("2021-01-01", "2024-12-31", periods=120).normalize()))
    loans = pd.DataFrame({"issued": issued.dt.strftime("%d.%m.%Y"), "amount": stream.randn(120)})
    loans = loans.assign(purpose=stream.choice(["car", "house"], 120), repaid=stream.rand(120) < 0.5)
    check, launch, train = commands_of("future.md")

    def trained(words, altering=None):
        """The selected models, after one year's rows have been given other inputs and labels."""
        other = loans.assign(amount=3 * loans.amount + 1, purpose="boat", repaid=~loans.repaid)
        loans.mask(issued.dt.year == altering, other, axis=0).to_csv("loans.csv", index=False)
        shutil.rmtree(output := words[words.index("--output_dir") + 1], ignore_errors=True)
        cli(*words, "--steps", 4, "--checkpoint_freq", 1)
        runs = run_folders(output) if words[0] == "sweep" else [output]
        return {records(run)[0]["args"]["seed"]: weights(run, "model_best.pkl") for run in runs}

    launch += [*INLINE, "--skip_confirmation", "--n_hparams", 1, "--n_trials", 1]
    for words, first_tested in ((launch, 2024), (train, 2023)):
        models = trained(words)
        for year in range(first_tested - 1, 2025):
            others = trained(words, altering=year)
            assert {same_tensors(own, others[seed]) for seed, own in models.items()} == {year >= first_tested}
    assert re.search("2021 +2022 +2023 +2024", cli(*check).out)
