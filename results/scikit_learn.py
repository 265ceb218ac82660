"""python results/scikit_learn.py RECIPE

Adds logistic regression and gradient boosting to the sweep of a table. They get its splits, its inputs and as many
draws, and write records into its folder, so that the collector selects among their draws as it does for the others.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

from domainbed_drm import seed_hash
from domainbed_drm.core.records import DONE, RESULTS, accuracy_key
from domainbed_drm.core.spec import RunSpec
from domainbed_drm.core.warm import keep_warm
from domainbed_drm.sweep.jobs import make_jobs
from domainbed_drm.sweep.settling import sweep_options
from domainbed_drm.training.data import open_data


def drawn_models(draw: int, trial: int) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Each with its drawn values. Draw 0 has scikit-learn's defaults."""
    stream = np.random.RandomState(seed_hash(draw, trial))
    linear = {"C": 10 ** stream.uniform(-3, 2)} if draw else {}
    boosting = {"learning_rate": 10 ** stream.uniform(-2, -0.5), "max_depth": int(stream.randint(1, 7))} if draw else {}
    return {
        "LogisticRegression": (LogisticRegression(max_iter=1000, **linear), linear),
        "GradientBoosting": (HistGradientBoostingClassifier(random_state=trial, **boosting), boosting),
    }


def add_runs(like: RunSpec) -> None:
    data = open_data(like, like.space().values())
    samples = {}
    for split in data.splits:
        domain = data.domains[split.domain]
        stored, labels = domain.in_memory()
        samples[split.domain, split.part] = (
            domain.to_input(stored[split.indices]).numpy(),
            labels[split.indices].numpy(),
        )
    x, y = (np.concatenate(parts) for parts in zip(*(samples[source, "in"] for source in like.sources), strict=True))
    for name, (model, hparams) in drawn_models(like.hparams_seed, like.trial_seed).items():
        model.fit(x, y)
        # They take no steps, but the table pairs only runs with the same options.
        record = {"args": like.args() | {"algorithm": name}, "step": like.steps - 1}
        record |= {"hparams": hparams, "domains": like.info.domains}
        record |= {accuracy_key(*split): model.score(*own) for split, own in samples.items()}
        folder = Path(f"{like.output_dir}{name}")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / RESULTS).write_text(json.dumps(record) + "\n")
        (folder / DONE).touch()


if __name__ == "__main__":
    with keep_warm():
        for job in make_jobs(sweep_options({"recipe": sys.argv[1], "algorithms": ["ERM"]})):
            add_runs(job.spec)
