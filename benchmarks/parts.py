"""Times one part of either program from inside: `parts.py SIDE PART [DATA_DIR]` prints seconds for each item."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import combinations, islice
from typing import Any

import torch

HELD_OUT, BATCH_SIZE, TRAINING_STEPS = 0, 32, 10


def seconds_for_each(work: Callable[[], int], passes: int) -> float:
    """`work` returns how many items it did. Its first pass is left out."""
    work()
    start = time.perf_counter()
    items = sum(work() for _ in range(passes))
    return (time.perf_counter() - start) / items


def coral(ours: bool) -> float:
    features = [torch.randn(BATCH_SIZE, 2048, requires_grad=True) for _ in range(3)]
    if ours:
        from domainbed_drm.algorithms.alignment import coral_penalty as penalty
    else:
        from domainbed.algorithms import CORAL

        method = CORAL((1, 28, 28), 2, 3, {"nonlinear_classifier": False, "lr": 1e-3, "weight_decay": 0})

        def penalty(features: Any) -> Any:
            return sum(method.mmd(a, b) for a, b in combinations(features, 2)) / 3

    def once() -> int:
        penalty(features).backward()
        return 1

    return seconds_for_each(once, 300 if ours else 10)


def our_batches(data_dir: str, stack: ExitStack, batched: bool) -> tuple[Callable[[], Any], Iterator[Any]]:
    from domainbed_drm.core.spec.run_spec import RunSpec
    from domainbed_drm.training.run import Run

    hparams = {"backbone_weights": "random", "batched_augmentation": batched}
    run = stack.enter_context(Run(RunSpec(dataset="PACS", data_dir=data_dir, hparams=hparams, device="cpu")))
    training = (minibatches for minibatches, _ in run.batches(range(run.spec.steps)))
    indices = run.data.split(HELD_OUT, "in").indices
    return lambda: run.loader.in_order(HELD_OUT, indices, run.evaluator.batch_size, ()), training


def their_splits(data_dir: str) -> tuple[list[Any], int]:
    from domainbed.datasets import PACS
    from domainbed.lib.misc import split_dataset

    dataset = PACS(data_dir, [HELD_OUT], {"data_augmentation": True})
    return [split_dataset(domain, int(0.2 * len(domain)))[1] for domain in dataset], dataset.N_WORKERS


def evaluation(ours: bool, data_dir: str) -> float:
    with ExitStack() as stack:
        if ours:
            batches, _ = our_batches(data_dir, stack, batched=False)
        else:
            from domainbed.lib.fast_data_loader import FastDataLoader

            splits, workers = their_splits(data_dir)
            batches = FastDataLoader(splits[HELD_OUT], 64, workers).__iter__
        return seconds_for_each(lambda: sum(len(x) for x, _ in batches()), 5)


def training(ours: bool, data_dir: str) -> float:
    """On one core, where DomainBed is at its fastest without loader processes."""
    with ExitStack() as stack:
        if ours:
            _, steps = our_batches(data_dir, stack, batched=True)
        else:
            from domainbed.lib.fast_data_loader import InfiniteDataLoader

            sources = their_splits(data_dir)[0][HELD_OUT + 1 :]
            steps = zip(*(InfiniteDataLoader(split, None, BATCH_SIZE, 0) for split in sources), strict=False)
        return seconds_for_each(lambda: sum(len(x) for step in islice(steps, TRAINING_STEPS // 2) for x, _ in step), 2)


if __name__ == "__main__":
    side, part, *rest = sys.argv[1:]
    print({"coral": coral, "evaluation": evaluation, "training": training}[part](side == "ours", *rest))
