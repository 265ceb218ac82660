"""DomainBed's division of each domain into `in`, `out` and `uda`, which parts no samples that are tied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from domainbed_drm.core.errors import InputError, counted
from domainbed_drm.core.seeding import seed_hash
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.records import split_key

if TYPE_CHECKING:
    from domainbed_drm.datasets.ties import Ties

Samples = dict[int, np.ndarray]  # indices, by domain


@dataclass(frozen=True, eq=False)
class Split:
    domain: int
    part: str
    indices: np.ndarray
    groups: np.ndarray | None = None  # of those samples, where the dataset has its own

    @property
    def name(self) -> str:
        return split_key(self.domain, self.part)

    def __len__(self) -> int:
        return len(self.indices)


def make_splits(
    spec: RunSpec, sizes: Sequence[int], groups: Sequence[np.ndarray | None] = (), ties: "Ties | None" = None
) -> list[Split]:
    samples, bundles = {domain: np.arange(size) for domain, size in enumerate(sizes)}, {}
    if ties:
        ties.refuse_unsettled_copies(spec.info.name, spec.info.domains)
    if ties and ties.corrections:
        dropped = ties.dropped(spec.test_envs)
        for domain in samples:
            own = ties.domains == domain
            samples[domain], bundles[domain] = np.flatnonzero(~dropped[own]), ties.bundles[own]
    parts: dict[int, dict[str, np.ndarray]] = {}
    for domains, uda_fraction in ((spec.sources, None), (spec.test_envs, spec.uda_holdout_fraction)):
        own_samples = {domain: samples[domain] for domain in domains}
        parts |= _divide(own_samples, bundles, spec.trial_seed, spec.holdout_fraction, uda_fraction)
    _refuse_empty(spec, parts, sizes)
    if spec.trains_on_all:
        parts = {domain: own | {"in": np.concatenate([own["in"], own["out"]])} for domain, own in parts.items()}
    splits = []
    for domain in samples:
        own_groups = groups[domain] if groups else None
        for part, indices in parts[domain].items():
            splits.append(Split(domain, part, indices, None if own_groups is None else own_groups[indices]))
    if spec.task == "domain_adaptation" and not any(split.part == "uda" for split in splits):
        raise InputError(f"--uda_holdout_fraction {spec.uda_holdout_fraction} leaves no unlabelled sample")
    return splits


def _divide(
    samples: Samples, bundles: Samples, trial_seed: int, holdout_fraction: float, uda_fraction: float | None
) -> dict[int, dict[str, np.ndarray]]:
    """`uda_fraction` is None for sources."""
    out, rest = _cut(samples, bundles, trial_seed, holdout_fraction)
    uda, rest = ({}, rest) if uda_fraction is None else _cut(rest, bundles, trial_seed, uda_fraction)
    return {d: {"in": rest[d], "out": out[d]} | ({"uda": uda[d]} if len(uda.get(d, ())) else {}) for d in samples}


def _cut(samples: Samples, bundles: Samples, trial_seed: int, fraction: float) -> tuple[Samples, Samples]:
    """That fraction of each domain, and the rest. A bundle that spans these domains takes one side in all of them."""
    taken: Samples = {}
    rest: Samples = {}
    sides = np.zeros(max((own.max() + 1 for own in bundles.values()), default=0), dtype=np.int8)
    for domain in sorted(samples, key=lambda domain: len(samples[domain])):  # a small one has the least choice
        shuffled = np.random.RandomState(seed_hash(trial_seed, domain)).permutation(samples[domain])
        wanted = int(len(shuffled) * fraction)
        is_taken = np.arange(len(shuffled)) < wanted
        if bundles:
            _choose_sides(sides, shuffled, bundles[domain], wanted)
            is_taken = sides[bundles[domain][shuffled]] > 0
        taken[domain], rest[domain] = shuffled[is_taken], shuffled[~is_taken]
    return taken, rest


def _choose_sides(sides: np.ndarray, shuffled: np.ndarray, bundle_of: np.ndarray, wanted: int) -> None:
    """Sets 1 for the bundles to take and -1 for the others, where `sides` has 0. It takes each that still fits."""
    in_order = np.sort(shuffled)
    bundles, first, sizes = np.unique(bundle_of[in_order], return_index=True, return_counts=True)
    # A bundle has the place of its first sample. The earliest of its samples' places would favour large bundles.
    order = np.argsort(np.argsort(shuffled)[first])
    bundles, sizes = bundles[order], sizes[order]
    room = wanted - sizes[sides[bundles] > 0].sum()
    while len(fitting := np.flatnonzero((sides[bundles] == 0) & (sizes <= room))):
        chosen = fitting[np.cumsum(sizes[fitting]) <= room]
        sides[bundles[chosen]] = 1
        room -= sizes[chosen].sum()
    free = np.flatnonzero(sides[bundles] == 0)
    if 0 < room == wanted and len(bundles) > 1 and len(free):  # each is too large, and a split can't be empty
        sides[bundles[free[sizes[free].argmin()]]] = 1
    sides[bundles[sides[bundles] == 0]] = -1


def _refuse_empty(spec: RunSpec, parts: Mapping[int, Mapping[str, np.ndarray]], sizes: Sequence[int]) -> None:
    names, small = spec.info.domains, []
    for domain, size in enumerate(sizes):
        kept = sum(map(len, parts[domain].values()))
        if all(map(len, parts[domain].values())):
            continue
        if int(size * spec.holdout_fraction) and kept < size:
            raise InputError(
                f"with {' and '.join(names[held_out] for held_out in spec.test_envs)} held out, the source "
                f"{names[domain]!r} of {spec.info.name} keeps only {kept:,} of its {counted(size, 'sample')}, since "
                "the others are copies. Remove the copies from the data, or hold out other domains with --test_envs"
            )
        tied = ", all repeats or of one subject" if int(size * spec.holdout_fraction) else ""
        small.append(f"{names[domain]!r} ({counted(size, 'sample')}{tied})")
    if small:
        raise InputError(
            f"{spec.info.name} has {counted(len(small), 'domain')} too small to split with --holdout_fraction "
            f"{spec.holdout_fraction}: {', '.join(small)}. Give each more samples, merge it with another, or leave it "
            "out of the data"
        )
