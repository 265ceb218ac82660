"""The time and memory of the mixture at DomainNet's size, on made-up logits: python benchmarks/mixture.py"""

import resource
import tempfile
import time
from pathlib import Path

import torch

from domainbed_drm.algorithms.drm.head_mixer import HeadMixer
from domainbed_drm.algorithms.drm.selectors import HeadLayout
from domainbed_drm.runtime.kept_batches import KeptBatches
from domainbed_drm.training.evaluation.tally import Scores

CLASSES, SOURCES, VALIDATION, TARGETS, BATCH_SIZE = 345, 5, 20_000, 170_000, 128


def kept(count: int, scale: float, folder: str) -> KeptBatches:
    batches = KeptBatches(Path(folder))
    for start in range(0, count, BATCH_SIZE):
        batches.append(scale * torch.randn(min(BATCH_SIZE, count - start), SOURCES, CLASSES))
    return batches


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    mixer, before = HeadMixer(HeadLayout(SOURCES, SOURCES, 1, 1), CLASSES), peak_megabytes()
    with tempfile.TemporaryDirectory() as folder:
        sources, target = [kept(VALIDATION, 1 + k / 10, folder) for k in range(SOURCES)], kept(TARGETS, 1.5, folder)
        start = time.perf_counter()
        mixer.observe(sources, 0)
        middle = time.perf_counter()
        rule, scores = mixer.rule(target, None), Scores(TARGETS)
        for batch in target:
            scores.count(rule.variants(batch), torch.randint(CLASSES, (len(batch),)))
        end = time.perf_counter()
    print(f"The sources' moments: {middle - start:.0f} s. Fitting and scoring the target: {end - middle:.0f} s.")
    print(f"Peak memory grew by {peak_megabytes() - before:.0f} MB.")
    print(f"The logits took {(SOURCES * VALIDATION + TARGETS) * SOURCES * CLASSES * 4 / 2**20:,.0f} MB of disk.")


if __name__ == "__main__":
    main()
