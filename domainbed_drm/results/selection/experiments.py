"""An experiment is the runs of one dataset, algorithm and setting, among which a rule selects."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

from domainbed_drm.core.spec.corrections import OF_HOOKS
from domainbed_drm.core.spec.identity import (
    Setting,
)
from domainbed_drm.core.variants import Variant, merge_variants
from domainbed_drm.results.reading.run_scores import RunScores
from domainbed_drm.results.reading.yardstick import Yardstick

Slot = tuple[tuple[int, ...], int, int]  # held-out domains, trial, draw
AVERAGE = "Avg"
CORRECTIONS = "corrections"
_OF_ONE_METHOD = {"miro_batch_norm", *OF_HOOKS}  # the other corrections change the data, its splits or its features


@dataclass(eq=False)
class Experiment:
    dataset: str
    algorithm: str
    domains: tuple[str, ...]
    setting: Setting
    yardstick: Yardstick
    runs: dict[Slot, RunScores] = field(default_factory=dict)
    begun: set[Slot] = field(default_factory=set)  # unfinished runs too
    stopped: dict[Slot, RunScores] = field(default_factory=dict)  # by halving, and finished in no other input
    cut_short: dict[str, set[Slot]] = field(default_factory=dict)  # the same by variant, which a finished twin may lack
    unheard: set[str] = field(default_factory=set)  # the variants that had no score yet in a run that was stopped
    targets: Sequence[int] = ()  # the held-out domains that its dataset's tables have columns for
    predict_variant: str = ""
    hparam_names: frozenset[str] = frozenset()
    label: str = ""  # how its setting differs from that of others of its dataset and algorithm
    new_name: str = ""  # from --rename, for the algorithm
    new_names: Mapping[str, str] = field(default_factory=dict)  # and for its rows, by variant

    @property
    def name(self) -> str:
        if self.new_name:
            return f"{self.new_name} on {self.dataset}"
        return f"{self.algorithm} on {self.dataset}" + (f" [{self.label}]" if self.label else "")

    @property
    def target_names(self) -> list[str]:
        return [self.domains[target] for target in self.targets]

    @property
    def is_partial(self) -> bool:
        """Whether the sweep was to hold out only some of the domains."""
        return len(self.targets) < len(self.domains)

    @property
    def average_name(self) -> str:
        return f"{AVERAGE} ({len(self.targets)} of {len(self.domains)})" if self.is_partial else AVERAGE

    @property
    def columns(self) -> list[str]:
        return [*self.target_names, self.average_name]

    @property
    def corrections(self) -> set[str]:
        """Those that its baseline must have too."""
        return set(self.setting.get(CORRECTIONS, "").split("+")) - {"", *_OF_ONE_METHOD}

    @cached_property
    def copies(self) -> int:
        """Of held-out samples in its sources, which duplicates = "keep" has left there."""
        return max((run.data.get("copies") or 0 for run in self.runs.values()), default=0)

    @property
    def labelled_algorithm(self) -> str:
        return f"{self.algorithm} [{self.label}]" if self.label else self.algorithm

    def is_called(self, name: str) -> bool:
        """As by --baseline: with its label, or without."""
        return name in (self.algorithm, self.labelled_algorithm)

    @cached_property
    def plugins(self) -> set[tuple[str, str]]:
        """The name and the hash of each."""
        return {pair for run in self.runs.values() for pair in run.plugins.items()}

    @cached_property
    def summaries(self) -> dict[str, str]:
        return {key: text for run in self.runs.values() for key, text in run.summaries.items()}

    @cached_property
    def data_differences(self) -> list[str]:
        """Of its copy of the dataset from the published one."""
        return next((run.data["differences"] for run in self.runs.values() if run.data), [])

    @cached_property
    def trials(self) -> list[int]:
        """Those with a run that has ended."""
        return sorted({trial for _, trial, _ in (*self.runs, *self.stopped)})

    @cached_property
    def draws(self) -> list[int]:
        return sorted({draw for _, _, draw in (*self.runs, *self.stopped)})

    def search_size(self, variant: str = "") -> int:
        """The most draws that any of the variant's cells has seen to their end, or to halving's verdict."""
        slots = {slot for slot, run in self.runs.items() if variant in run.variants}
        slots |= self.cut_short.get(variant, set())
        fewest = min((len(test_envs) for test_envs, _, _ in slots), default=0)  # pairs make no cell
        return max(Counter(slot[:2] for slot in slots if len(slot[0]) == fewest).values(), default=0)

    @cached_property
    def described(self) -> dict[str, Variant]:
        """The variants of all its runs, by name, in the order of the tables."""
        descriptions = _distinct_descriptions(self.runs.values())
        descriptions.sort(key=lambda variants: (-len(variants), [variant.name for variant in variants]))
        variants = merge_variants([*descriptions, [Variant("")]]).values()
        # Those of sweep evaluate come last, and not in the order in which they were scored.
        return {v.name: v for v in sorted(variants, key=lambda v: (v.family, v.name) if v.afterwards else ("", ""))}

    @cached_property
    def variants(self) -> list[str]:
        """The names of those that were scored."""
        return [name for name, variant in self.described.items() if not variant.picks_from]

    @cached_property
    def incomparable(self) -> set[str]:
        """The variants for which the runs that hold out pairs can't validate."""
        pairs = (run for run in self.runs.values() if len(run.test_envs) == 2)
        return {v.name for variants in _distinct_descriptions(pairs) for v in variants if not v.comparable}

    def halved_variants(self, test_envs: tuple[int, ...]) -> set[str]:
        return {name for name, slots in self.cut_short.items() if any(slot[0] == test_envs for slot in slots)}

    def holds_out(self, count: int) -> bool:
        return any(len(test_envs) == count for test_envs, _, _ in self.begun)

    def missing(self, held_out: Iterable[tuple[int, ...]]) -> list[str]:
        """Which of the runs that hold out these domains are absent or unfinished."""
        trials, draws = (sorted({slot[place] for slot in self.begun}) for place in (1, 2))
        return [
            f"{'+'.join(self.domains[d] for d in test_envs)} (trial {trial}, draw {draw})"
            for test_envs, trial, draw in product(held_out, trials, draws)
            if (test_envs, trial, draw) not in self.runs and (test_envs, trial, draw) not in self.stopped
        ]


def _distinct_descriptions(runs: Iterable[RunScores]) -> list[tuple[Variant, ...]]:
    return list({id(run.described): run.described for run in runs}.values())


def by_dataset(experiments: Sequence[Experiment]) -> list[list[Experiment]]:
    groups = defaultdict(list)
    for experiment in experiments:
        groups[experiment.dataset, experiment.domains].append(experiment)
    return list(groups.values())


def all_runs(experiments: Iterable[Experiment]) -> list[RunScores]:
    return [run for experiment in experiments for run in experiment.runs.values()]


def edited_plugins(experiments: Iterable[Experiment]) -> list[str]:
    """Those of which these experiments used more than one version."""
    versions = Counter(name for name, _ in set().union(*(experiment.plugins for experiment in experiments)))
    return sorted(name for name, count in versions.items() if count > 1)
