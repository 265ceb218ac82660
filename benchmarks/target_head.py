"""The time and memory of target_head, on made-up features: python benchmarks/target_head.py [TARGETS]

It has DomainNet's 345 classes and five sources, and 2,048 features. By default it has DomainNet's 170,000 targets too.
"""

import resource
import sys
import time

import torch

from domainbed_drm.adapters.base import Sources
from domainbed_drm.adapters.heads.methods import TargetHead
from domainbed_drm.adapters.heads.readout import read_sources, read_target
from domainbed_drm.algorithms.base import Trainable

CLASSES, SOURCES, FEATURES, BATCH_SIZE = 345, 5, 2048, 128
MEANS = torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(0))
OFFSET = 2.0  # the costly step runs only for a target that differs from the sources


class NearestMean(Trainable):
    def __init__(self) -> None:
        super().__init__()
        self.classifier = torch.nn.Linear(FEATURES, CLASSES, bias=False)
        self.classifier.weight.data = MEANS / FEATURES**0.5

    def predict(self, x: torch.Tensor) -> torch.Tensor:
        return self.classifier(x)


def batches(count: int):
    for start in range(0, count, BATCH_SIZE):
        y = torch.randint(CLASSES, (min(BATCH_SIZE, count - start),))
        yield MEANS[y] + 10 * torch.randn(len(y), FEATURES), y


@torch.no_grad()
def main(targets: int) -> None:
    model, start = NearestMean(), time.perf_counter()
    training, validation = ([batches(10**6) for _ in range(SOURCES)] for _ in range(2))
    sources = read_sources(model, Sources(training, validation, CLASSES))
    middle = time.perf_counter()
    target = read_target(model, (x + OFFSET for x, _ in batches(targets)))
    head = TargetHead.fitted_head(sources, target)
    assert head.on_direction.any()
    for block in target.blocks:
        head(block.z, block.logits)
    print(f"The sources: {middle - start:.1f} s. {targets:,} targets: {time.perf_counter() - middle:.1f} s.")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"Threads: {torch.get_num_threads()}. Processor time: {time.process_time():.1f} s. Peak: {peak:,.0f} MB.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 170_000)
