"""What all tables share: an experiment's rows under a rule, and their names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from domainbed_drm.core.variants import Variant
from domainbed_drm.results.experiments import Experiment
from domainbed_drm.results.selection import ByTrial, select

PRINTED_NAMES: dict[str, str] = {}  # by algorithm, for a program to fill. Ours are printed as they are typed.
TRANSDUCTIVE_MARK = "*"
TRANSDUCTIVE_NOTE = "Transductive: each group of test samples chooses together, and must come from one domain."
WHOLE_SPLIT_NOTE = "Transductive: it sees the unlabelled inputs of the split that it is scored on."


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
    def described(self) -> Variant:
        return self.experiment.described[self.variant]

    @property
    def is_transductive(self) -> bool:
        return self.described.transductive

    @property
    def transductive_note(self) -> str:
        return TRANSDUCTIVE_NOTE if self.described.is_by_group else WHOLE_SPLIT_NOTE

    @property
    def title(self) -> str:
        return f"{self.name} {TRANSDUCTIVE_MARK}" if self.is_marked else self.name

    @property
    def name(self) -> str:
        title = PRINTED_NAMES.get(self.experiment.algorithm, self.experiment.algorithm)
        if self.described.is_add_on:
            title += f"+{self.variant}"
        elif self.predicts_as and not self.source:
            title += f" ({self.predicts_as})"
        return f"{title} [{self.experiment.label}]" if self.experiment.label else title

    @property
    def spellings(self) -> list[str]:
        """What --rows and --rename may call it. The algorithm's name alone stands for its own prediction."""
        return [self.title, self.name, *[name_of(self.experiment)] * (not self.variant)]

    @property
    def is_marked(self) -> bool:
        """With one source, a group has no heads to choose among."""
        return self.is_transductive and not (self.source and self.described.is_by_group)

    @property
    def is_headline(self) -> bool:
        return not self.variant or self.described.shown


def rows_of(experiment: Experiment, rule: str) -> list[Row]:
    """A row for the algorithm's own prediction, and one for each variant that has any cell under the rule."""
    chosen = [select(experiment, rule, (target,), target) for target in range(len(experiment.domains))]
    variants = [name for name in experiment.described if not name or any(name in by_variant for by_variant in chosen)]
    return [Row(experiment, variant, [by_variant.get(variant, {}) for by_variant in chosen]) for variant in variants]


def all_rows(experiments: Iterable[Experiment], rule: str) -> list[Row]:
    return [row for experiment in experiments for row in rows_of(experiment, rule)]


def name_of(experiment: Experiment) -> str:
    label = f" [{experiment.label}]" if experiment.label else ""
    return PRINTED_NAMES.get(experiment.algorithm, experiment.algorithm) + label


def dataset_title(experiments: Sequence[Experiment]) -> str:
    is_altered = any(experiment.data_differences for experiment in experiments)
    return experiments[0].dataset + " (not the published copy)" * is_altered
