"""A sweep's grid of jobs."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path
from typing import Any

from domainbed_drm.core.catalogue import DatasetInfo
from domainbed_drm.core.errors import InputError, log
from domainbed_drm.core.hparams import unknown_hparam
from domainbed_drm.core.registry import ALGORITHMS, absolute_reference, is_own_data
from domainbed_drm.core.run_folder import RunFolder
from domainbed_drm.core.seeding import run_seed
from domainbed_drm.core.spec.identity import identity_of
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.files import digest_of
from domainbed_drm.sweep.planning.sweep_options import SweepOptions

MAX_JOBS = 200_000


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    id: str
    shared: RunSpec  # what the jobs of one dataset, algorithm and point of the grid have in common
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
        place = f"test_envs {' '.join(map(str, self.test_envs))}, draw {self.hparams_seed}, trial {self.trial_seed}"
        return ", ".join(filter(None, [f"{self.algorithm} on {self.dataset}", place, self.shared.purpose]))


def distinct_specs(jobs: Iterable[Job]) -> list[RunSpec]:
    """One for each dataset, algorithm and point of the grid."""
    return [job.shared for job in one_of_each_kind(jobs)]


def one_of_each_kind(jobs: Iterable[Job]) -> list[Job]:
    return list({id(job.shared): job for job in jobs}.values())


def make_jobs(options: SweepOptions, *, skip_missing_data: bool = False) -> list[Job]:
    """Every job of the sweep, checked. Algorithms alternate, so early failures and early tables concern them all."""
    parts = {dataset: _part(options, dataset) for dataset in _distinct_datasets(options, skip_missing_data)}
    draws, trials = range(options.n_hparams_from, options.n_hparams), range(options.n_trials)
    declared = _declared_hparams(options, parts)
    count = len(draws) * len(trials) * sum(_count_in_a_draw(parts[d], names) for (d, _), names in declared.items())
    if count > MAX_JOBS:
        raise InputError(f"this sweep has {count:,} jobs, and the limit is {MAX_JOBS:,}; launch it in parts")

    placed = {}  # by id, since two values of a grid may mean the same
    for (dataset, algorithm), names in declared.items():
        info = parts[dataset].run.info
        held_out = list(_held_out(info, parts[dataset]))
        for shared in _shared_specs(parts[dataset], algorithm, names, widest=max(held_out, key=len)):
            space, identity = shared.space(), identity_of(shared.args())
            for trial, draw in product(trials, draws):
                batch_size = space.for_run(draw, trial).get("batch_size", 1)
                for position, test_envs in enumerate(held_out):
                    seed = run_seed(info.name, algorithm, test_envs, draw, trial)
                    own = {"test_envs": test_envs, "hparams_seed": draw, "trial_seed": trial, "seed": seed}
                    job = Job(digest_of(identity | own), shared, info.name, test_envs, draw, trial, seed, batch_size)
                    placed[job.id] = ((trial, draw, position), job)
    return [job for _, job in sorted(placed.values(), key=lambda pair: pair[0])]


def _declared_hparams(
    options: SweepOptions, parts: Mapping[str, SweepOptions]
) -> dict[tuple[str, str], Collection[str]]:
    """By dataset and algorithm. Each name that the options give must belong to some algorithm."""
    declared: dict[tuple[str, str], Collection[str]] = {}
    for dataset, algorithm in product(parts, options.algorithms):
        plain = replace(parts[dataset].run, algorithm=algorithm, hparams={}, search={})
        declared[dataset, algorithm] = plain.space().entries
    for name in (name for part in parts.values() for name in (*part.run.hparams, *part.run.search, *part.grid)):
        if not any(name in names for names in declared.values()):
            known = [known for names in declared.values() for known in names]
            raise unknown_hparam(name, known, [ALGORITHMS[algorithm] for algorithm in options.algorithms])
    return declared


def _shared_specs(
    options: SweepOptions, algorithm: str, names: Collection[str], widest: tuple[int, ...]
) -> Iterator[RunSpec]:
    """One for each point of the grid. An algorithm takes only the hyperparameters that it has."""
    run = options.run
    fixed, search, grid = (_only(names, given) for given in (run.hparams, run.search, options.grid))
    paths = {name: getattr(run, name) for name in ("data_dir", "output_dir", "cache_dir")}
    run = replace(run, **{name: path and os.path.abspath(path) for name, path in paths.items()})
    run = replace(run, algorithm=algorithm, search=search, test_envs=widest)
    for values in product(*grid.values()):
        yield replace(run, hparams=fixed | dict(zip(grid, values, strict=True))).resolved()


def _part(options: SweepOptions, dataset: str) -> SweepOptions:
    """Where a sweep has both, the dataset options are for the user's own data and pass the others by."""
    if not is_own_data(dataset) and any(map(is_own_data, options.datasets)):
        options = replace(options, run=replace(options.run, dataset_options={}))
    return options.on(dataset)


def _only(names: Collection[str], given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in names}


def _distinct_datasets(options: SweepOptions, skip_missing_data: bool) -> list[str]:
    by_name: dict[str, str] = {}
    for reference in map(absolute_reference, options.datasets):
        if skip_missing_data and is_own_data(reference) and not os.path.exists(reference.partition(":")[2]):
            log.warning("%s doesn't exist, so its domains are unknown and its jobs aren't listed", reference)
            continue
        info = _part(options, reference).run.info
        other = by_name.setdefault(info.name, reference)
        if _part(options, other).run.info.digest != info.digest:
            raise InputError(f"two different datasets are named {info.name!r}: {other} and {reference}; rename one")
    return list(by_name.values())


def _held_out(info: DatasetInfo, options: SweepOptions) -> Iterator[tuple[int, ...]]:
    domains = range(len(info.domains))
    if options.single_source:
        yield from (tuple(domain for domain in domains if domain != source) for source in domains)
        return
    info.refuse_unknown_domains(options.test_envs)
    wanted = set(options.test_envs or domains)
    for size in (1, 2) if _has_pairs(info, options) else (1,):
        yield from filter(wanted.intersection, combinations(domains, size))


def _has_pairs(info: DatasetInfo, options: SweepOptions) -> bool:
    """Only leave-one-out reads them, and that rule needs every draw."""
    return len(info.domains) > 2 and not (options.single_test_envs or options.single_source or options.halving)


def _count_in_a_draw(options: SweepOptions, names: Collection[str]) -> int:
    """Without listing them, since they may be far too many."""
    info = options.run.info
    total = len(info.domains)
    singles = len(set(options.test_envs)) or total
    pairs = math.comb(total, 2) - math.comb(max(0, total - singles), 2) if _has_pairs(info, options) else 0
    return (singles + pairs) * math.prod(len(values) for name, values in options.grid.items() if name in names)
