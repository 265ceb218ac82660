"""A sweep's grid of jobs."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path

from domainbed_drm.core.errors import InputError, log, unknown
from domainbed_drm.core.files import digest_of
from domainbed_drm.core.identity import identity_of
from domainbed_drm.core.registry import absolute_reference, dataset_info, is_own_data
from domainbed_drm.core.run_folder import RunFolder
from domainbed_drm.core.seeding import run_seed
from domainbed_drm.core.spec import RunSpec
from domainbed_drm.sweep.options import SweepOptions

MAX_JOBS = 200_000
SWEEP_FILES = ".sweep"  # beside the jobs' folders: hidden, and with no records, so that collectors pass it by


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    id: str
    shared: RunSpec  # what the jobs of one dataset and algorithm have in common
    dataset: str  # the name
    test_envs: tuple[int, ...]
    hparams_seed: int
    trial_seed: int
    seed: int
    batch_size: int

    @property
    def algorithm(self) -> str:
        return self.shared.algorithm

    @property
    def output_dir(self) -> str:
        return os.path.join(self.shared.output_dir, self.id)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.output_dir))

    @property
    def spec(self) -> RunSpec:
        return replace(
            self.shared,
            test_envs=self.test_envs,
            hparams_seed=self.hparams_seed,
            trial_seed=self.trial_seed,
            seed=self.seed,
            output_dir=self.output_dir,
        )

    @property
    def command(self) -> list[str]:
        """The words of a command that runs, or resumes, this job."""
        return self.spec.command()

    def __str__(self) -> str:
        held_out = " ".join(map(str, self.test_envs))
        place = f"test_envs {held_out}, draw {self.hparams_seed}, trial {self.trial_seed}"
        return f"{self.algorithm} on {self.dataset}, {place}"


def distinct_specs(jobs: Iterable[Job]) -> list[RunSpec]:
    """One for each dataset and algorithm."""
    return list({(job.dataset, job.algorithm): job.shared for job in jobs}.values())


def make_jobs(options: SweepOptions, *, skip_missing_data: bool = False) -> list[Job]:
    """Every job of the sweep, checked. Algorithms alternate, so early failures and early tables concern them all."""
    datasets = _distinct_datasets(options, skip_missing_data)
    algorithms = list(dict.fromkeys(options.algorithms))
    draws, trials = range(options.n_hparams_from, options.n_hparams), range(options.n_trials)
    count = sum(_count_held_out(len(dataset_info(d).domains), options) for d in datasets)
    count *= len(algorithms) * len(draws) * len(trials)
    if count > MAX_JOBS:
        raise InputError(f"this sweep has {count:,} jobs, and the limit is {MAX_JOBS:,}; launch it in parts")

    declared = {}
    for dataset, algorithm in product(datasets, algorithms):
        declared[dataset, algorithm] = (
            replace(options.run, dataset=dataset, algorithm=algorithm, hparams={}).space().entries
        )
    for name in options.run.hparams:
        if declared and not any(name in names for names in declared.values()):
            raise unknown("hyperparameter", name, (known for names in declared.values() for known in names))
    paths = {name: getattr(options.run, name) for name in ("data_dir", "output_dir", "cache_dir")}
    common = replace(options.run, **{name: path and os.path.abspath(path) for name, path in paths.items()})

    placed = []
    for (dataset, algorithm), names in declared.items():
        info = dataset_info(dataset)
        held_out = list(_held_out(len(info.domains), options))
        hparams = {name: value for name, value in common.hparams.items() if name in names}
        widest = max(held_out, key=len)
        shared = replace(common, dataset=dataset, algorithm=algorithm, hparams=hparams, test_envs=widest).resolved()
        space, identity = shared.space(), identity_of(shared.args())
        for trial, draw in product(trials, draws):
            batch_size = space.for_run(draw, trial)["batch_size"]
            for position, test_envs in enumerate(held_out):
                seed = run_seed(info.name, algorithm, test_envs, draw, trial)
                own = {"test_envs": test_envs, "hparams_seed": draw, "trial_seed": trial, "seed": seed}
                job = Job(digest_of(identity | own), shared, info.name, test_envs, draw, trial, seed, batch_size)
                placed.append(((trial, draw, position), job))
    return [job for _, job in sorted(placed, key=lambda pair: pair[0])]


def _distinct_datasets(options: SweepOptions, skip_missing_data: bool) -> list[str]:
    by_name: dict[str, str] = {}
    for reference in map(absolute_reference, options.datasets):
        if skip_missing_data and is_own_data(reference) and not os.path.exists(reference.partition(":")[2]):
            log.warning("%s doesn't exist, so its domains are unknown and its jobs aren't listed", reference)
            continue
        info = dataset_info(reference)
        other = by_name.setdefault(info.name, reference)
        if dataset_info(other).digest != info.digest:
            raise InputError(f"two different datasets are named {info.name!r}: {other} and {reference}; rename one")
    return list(by_name.values())


def _held_out(n_domains: int, options: SweepOptions) -> Iterator[tuple[int, ...]]:
    domains = range(n_domains)
    if options.single_source:
        yield from (tuple(domain for domain in domains if domain != source) for source in domains)
        return
    yield from combinations(domains, 1)
    if _count_held_out(n_domains, options) > n_domains:
        yield from combinations(domains, 2)


def _count_held_out(n_domains: int, options: SweepOptions) -> int:
    with_pairs = n_domains > 2 and not (options.single_test_envs or options.single_source)
    return n_domains + with_pairs * math.comb(n_domains, 2)
