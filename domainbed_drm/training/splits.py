"""DomainBed's division of each domain into `in`, `out` and `uda`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from domainbed_drm.core.errors import InputError
from domainbed_drm.core.seeding import seed_hash
from domainbed_drm.core.spec import RunSpec


@dataclass(frozen=True, eq=False)
class Split:
    domain: int
    part: str
    indices: np.ndarray
    groups: np.ndarray | None = None  # of those samples, where the dataset has its own

    @property
    def name(self) -> str:
        return f"env{self.domain}_{self.part}"

    def __len__(self) -> int:
        return len(self.indices)


def split_domain(
    size: int, domain: int, trial_seed: int, holdout_fraction: float, held_out: bool, uda_fraction: float = 0.0
) -> dict[str, np.ndarray]:
    def divide(indices: np.ndarray, fraction: float) -> list[np.ndarray]:
        shuffled = np.random.RandomState(seed_hash(trial_seed, domain)).permutation(indices)
        return np.split(shuffled, [int(len(indices) * fraction)])

    out, rest = divide(np.arange(size), holdout_fraction)
    if not held_out:
        return {"in": rest, "out": out}
    uda, rest = divide(rest, uda_fraction)
    return {"in": rest, "out": out} | ({"uda": uda} if len(uda) else {})


def make_splits(spec: RunSpec, sizes: Sequence[int], groups: Sequence[np.ndarray | None] = ()) -> list[Split]:
    splits = []
    for domain, (size, own_groups) in enumerate(zip_longest(sizes, groups)):
        held_out = domain in spec.test_envs
        parts = split_domain(size, domain, spec.trial_seed, spec.holdout_fraction, held_out, spec.uda_holdout_fraction)
        for part, indices in parts.items():
            if not len(indices):
                raise InputError(
                    f"the {part!r} split of domain {spec.info.domains[domain]!r} of {spec.info.name} is empty: "
                    f"the domain has {size} samples, and --holdout_fraction is {spec.holdout_fraction}. "
                    "Give it more samples, or leave it out of the data"
                )
            splits.append(Split(domain, part, indices, None if own_groups is None else own_groups[indices]))
    if spec.task == "domain_adaptation" and not any(split.part == "uda" for split in splits):
        raise InputError(f"--uda_holdout_fraction {spec.uda_holdout_fraction} leaves no unlabelled sample")
    return splits
