"""What all tables share: an experiment's rows under a rule, their names, and the notes that explain them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

from domainbed_drm.errors import abridged, counted
from domainbed_drm.registry import SELECTORS
from domainbed_drm.results.experiments import Experiment
from domainbed_drm.results.selection import ByTrial, select
from domainbed_drm.settings import describe_setting, differing_keys, hparam_key
from domainbed_drm.variants import SCOPES, Choice, is_transductive, other_scope, variant_order

PRINTED_NAMES = {"DRM_CORAL": "DRM+CORAL", "ERM_Gray": "ERM (gray)"}
TRANSDUCTIVE_MARK = "*"
TRANSDUCTIVE_NOTE = "Transductive: each group of test samples chooses together, and must come from one domain."
ORACLE_NOTE = "The oracle selects with labels of the held-out domain, so it is not a domain-generalization result."


@dataclass(frozen=True)
class Row:
    experiment: Experiment
    variant: str
    by_domain: Sequence[ByTrial]
    source: str = ""  # in the single-source table

    @property
    def predicts_as(self) -> str:
        return self.variant or self.experiment.predict_variant

    @property
    def is_transductive(self) -> bool:
        return is_transductive(self.predicts_as)

    @property
    def title(self) -> str:
        experiment = self.experiment
        parts = [PRINTED_NAMES.get(experiment.algorithm, experiment.algorithm)]
        parts += [f"({self.predicts_as})"] * bool(self.predicts_as and not self.source)
        parts += [f"[{experiment.label}]"] * bool(experiment.label)
        return " ".join(parts + [TRANSDUCTIVE_MARK] * (self.is_transductive and not self.source))

    @property
    def is_headline(self) -> bool:
        """The algorithm's own prediction, and the same rule in the other scope."""
        own = self.experiment.predict_variant
        if self.experiment.variants == [""] or own:
            return self.variant in ("", other_scope(own))
        return self.variant in ("", Choice(next(iter(SELECTORS)), SCOPES[1]).name)


def rows_of(experiment: Experiment, rule: str) -> list[Row]:
    """A row for the algorithm's own prediction, and one for each variant that has any cell under the rule."""
    chosen = [select(experiment, rule, (target,), target) for target in range(len(experiment.domains))]
    variants = sorted({""}.union(*chosen), key=variant_order)
    return [Row(experiment, variant, [by_variant.get(variant, {}) for by_variant in chosen]) for variant in variants]


def all_rows(experiments: Iterable[Experiment], rule: str) -> list[Row]:
    return [row for experiment in experiments for row in rows_of(experiment, rule)]


def name_of(experiment: Experiment) -> str:
    label = f" [{experiment.label}]" * bool(experiment.label)
    return PRINTED_NAMES.get(experiment.algorithm, experiment.algorithm) + label


def setting_notes(experiments: Sequence[Experiment]) -> list[str]:
    """What these experiments of one dataset were run with, and where they aren't like for like."""
    settings = [experiment.setting for experiment in experiments]
    differing = differing_keys(settings)
    shared = [key for key in settings[0] if key not in differing and settings[0][key] is not None]
    sizes = {e: f"{counted(len(e.draws), 'draw')}, {counted(len(e.trials), 'trial')}" for e in experiments}
    same_size = len(set(sizes.values())) == 1
    facts = [sizes[experiments[0]] if same_size else "", describe_setting(settings[0], shared)]
    notes = [f"Setting: {', '.join(filter(None, facts))}."] if any(facts) else []

    own: dict[str, list[str]] = {}
    for experiment in experiments:
        given = describe_setting(experiment.setting, [key for key in differing if key in experiment.setting])
        given = "" if given == experiment.label else given
        if facts := [fact for fact in ("" if same_size else sizes[experiment], given) if fact]:
            own.setdefault(", ".join(facts), []).append(experiment.algorithm)
    if own:
        notes.append("Rows differ: " + "; ".join(f"{', '.join(names)}: {fact}" for fact, names in own.items()) + ".")
    frozen = [e.algorithm for e in experiments if e.setting.get(hparam_key("freeze_backbone"))]
    if frozen:
        whose = "" if len(frozen) == len(experiments) else f" in the freeze_backbone rows of {', '.join(frozen)}"
        notes.append(f"Features were frozen{whose}: only a neck and the heads were trained.")
    return notes


def missing_notes(experiments: Iterable[Experiment], rule: str) -> list[str]:
    """Why a cell is empty, or rests on fewer runs than its neighbours."""
    notes = []
    without_pairs = []
    for experiment in experiments:
        domains = range(len(experiment.domains))
        needed: list[tuple[int, ...]] = [(domain,) for domain in domains]
        if rule == "leave_one_out" and not experiment.holds_out(2):
            without_pairs.append(experiment)
            continue
        if rule == "leave_one_out":
            needed += combinations(domains, 2)
        notes += missing_note(experiment, needed)
        variants = {run.variants for run in experiment.runs.values() if len(run.test_envs) == 1}
        if partial := [name for name in experiment.variants if variants and any(name not in v for v in variants)]:
            notes.append(f"Only some runs of {experiment.name} scored {abridged(partial, 3)}.")
    if without_pairs:
        names = abridged(list(dict.fromkeys(experiment.algorithm for experiment in without_pairs)), 8)
        notes.append(
            f"Missing for {names} on {without_pairs[0].dataset}: the runs that hold out pairs of domains. "
            "Leave-one-out needs three domains or more, and a sweep without --single_test_envs."
        )
    return notes


def missing_note(experiment: Experiment, needed: Iterable[tuple[int, ...]]) -> list[str]:
    missing = experiment.missing(needed)
    if not missing:
        return []
    runs = f"{counted(len(missing), 'run')} of {experiment.name}"
    return [f"Missing or unfinished: {runs}, holding out {abridged(missing, 6)}."]
