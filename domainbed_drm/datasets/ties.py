"""Samples of the user's own data that belong together: equal ones, and those of one subject. Imports no torch."""

import hashlib
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from domainbed_drm.core.errors import InputError, abridged, counted

SUBJECT_NAME = re.compile(r"(?i)(subj(ect)?|patient|person|participant|speaker|user|customer|mrn)[\W_]*(id|no|nr)?s?")
_FEWEST_SUBJECTS = 10


@dataclass(frozen=True, eq=False)
class Ties:
    """Each array has a number for each sample. A domain's samples stand in the order in which the domain has them."""

    domains: np.ndarray
    contents: np.ndarray  # the same for equal samples; -1 is equal to none
    subjects: np.ndarray | None = None  # -1 where it is unknown
    duplicates: str | None = None  # the dataset option
    names: Sequence[str] = ()  # of the samples, for messages

    @cached_property
    def corrections(self) -> tuple[str, ...]:
        """What makes the splits other than DomainBed's."""
        names = []
        if self.subjects is not None:
            numbered = pd.factorize(_completed(self.subjects))[0].astype(np.int64)
            names.append(f"subject_{hashlib.sha256(numbered.tobytes()).hexdigest()[:6]}")
        if self.duplicates:
            names.append(f"duplicates_{self.duplicates}")
        if not names and pd.DataFrame({0: self.domains, 1: self.contents})[self.contents >= 0].duplicated().any():
            names.append("repeats_together")
        return tuple(names)

    @staticmethod
    def among(corrections: Iterable[str]) -> set[str]:
        """Those of a run's corrections that came from its ties."""
        return {name for name in corrections if name.startswith(("subject_", "duplicates_", "repeats_together"))}

    @cached_property
    def bundles(self) -> np.ndarray:
        """The same number for samples that no cut may part, even if only a chain of others ties them."""
        if self.subjects is None:
            return _completed(self.contents)
        from scipy.sparse import coo_array, csgraph

        subjects, contents = _completed(self.subjects), _completed(self.contents)
        contents += subjects.max() + 1
        links = coo_array((np.ones(len(subjects)), (subjects, contents)), shape=(contents.max() + 1,) * 2)
        return csgraph.connected_components(links, directed=False)[1][subjects]

    @cached_property
    def copies(self) -> np.ndarray:
        """Whether each sample, or its subject, is in another domain too."""
        return np.any([in_several_domains(keys, self.domains) for keys in self._keys], axis=0)

    def dropped(self, test_envs: Collection[int]) -> np.ndarray:
        """Whether a run that holds out these domains leaves each sample out."""
        held_out = np.isin(self.domains, list(test_envs))
        if self.duplicates != "drop":
            return np.zeros_like(held_out)
        return ~held_out & np.any([np.isin(keys, keys[held_out & (keys >= 0)]) for keys in self._keys], axis=0)

    def refuse_unsettled_copies(self, dataset: str, domains: Sequence[str]) -> None:
        if self.duplicates or not self.copies.any():
            return
        counts = np.bincount(self.domains[self.copies])
        where = abridged([f"{count:,} in {domains[domain]}" for domain, count in enumerate(counts) if count], 10)
        if self.names:
            first = int(self.copies.argmax())
            equal = np.any([(keys == keys[first]) & (keys >= 0) for keys in self._keys], axis=0)
            other = int((equal & (self.domains != self.domains[first])).argmax())
            where += f"; such as {self.names[first]} and {self.names[other]}"
        what = (
            "are in another domain too" if self.subjects is None else "have a copy or their subject in another domain"
        )
        raise InputError(
            f"{counted(counts.sum(), 'sample')} of {dataset} {what} ({where}), so training would see test samples. "
            'Remove the copies, or set the dataset option duplicates: "drop" leaves those of held-out samples out of '
            'the sources, and "keep" trains on them and marks the results'
            + ". If each domain numbers its own subjects, put its name before the numbers"
            * (self.subjects is not None)
        )

    @property
    def _keys(self) -> list[np.ndarray]:
        return [self.contents] if self.subjects is None else [self.contents, self.subjects]


def in_several_domains(keys: np.ndarray, domains: np.ndarray) -> np.ndarray:
    """For each sample, whether another domain has its key. -1 is no key."""
    some_domain = np.zeros(int(keys.max()) + 2, dtype=domains.dtype)
    some_domain[keys] = domains
    is_shared = np.zeros(len(some_domain), dtype=bool)
    is_shared[keys[some_domain[keys] != domains]] = True
    return is_shared[keys] & (keys >= 0)


def subject_hint(name: str, codes: np.ndarray, domains: np.ndarray) -> str:
    """A sentence, if the column has many values that recur, each within one domain or under a telling name."""
    codes, domains = codes[codes >= 0], domains[codes >= 0]
    sizes = np.bincount(codes)
    if np.count_nonzero(sizes > 1) < _FEWEST_SUBJECTS:
        return ""
    if not SUBJECT_NAME.fullmatch(name):
        if np.count_nonzero(sizes) < 3 * len(pd.unique(domains)) or np.mean(sizes[codes] > 1) < 0.5:
            return ""
        by_chance = in_several_domains(codes, np.random.RandomState(0).permutation(domains)).sum()
        if by_chance < 2 * _FEWEST_SUBJECTS or in_several_domains(codes, domains).sum() > 0.2 * by_chance:
            return ""
    return (
        f"the column {name!r} looks like a subject, such as a patient, whose samples would land in both training and "
        "validation. If it is one, name it in the dataset option subject"
    )


def _completed(keys: np.ndarray) -> np.ndarray:
    """With a key of its own for each sample that has none."""
    return np.where(keys >= 0, keys, int(keys.max()) + 1 + np.arange(len(keys)))
