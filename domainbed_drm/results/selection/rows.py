"""What all tables share: an experiment's rows under a rule, and their names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from domainbed_drm.core.errors import abridged
from domainbed_drm.core.variants import Variant
from domainbed_drm.results.selection.experiments import Experiment
from domainbed_drm.results.selection.rules import ByTrial, Selected, select, survives_halving

COPIES_MARK = "copies kept"
TRANSDUCTIVE_MARK = "*"
TRANSDUCTIVE_NOTE = "Transductive: each group of test samples chooses together, and must come from one domain."
WHOLE_SPLIT_NOTE = "Transductive: it sees the unlabelled inputs of the split that it is scored on."
BY_GROUP_NOTE = "With -batch, each group of test samples chooses together, and must come from one domain."
LABELLED_NOTE = "With @N, it also has N labelled samples of the held-out domain, which aren't among those scored."


@dataclass(frozen=True)
class Row:
    experiment: Experiment
    variant: str
    by_domain: Sequence[ByTrial] = ()  # for each column; without any, a row only gives its name
    source: str = ""  # in the single-source table

    def on(self, domain: int) -> ByTrial:
        targets = self.experiment.targets
        return self.by_domain[targets.index(domain)] if domain in targets else {}

    @property
    def models(self) -> list[Selected]:
        return [selected for by_trial in self.by_domain for selected in by_trial.values()]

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
        if self.described.labels:
            return LABELLED_NOTE
        return TRANSDUCTIVE_NOTE if self.described.is_by_group else WHOLE_SPLIT_NOTE

    @property
    def title(self) -> str:
        return self.marked(self.name)

    def marked(self, name: str) -> str:
        return f"{name} {TRANSDUCTIVE_MARK}" if self.is_marked else name

    @property
    def name(self) -> str:
        return self.new_name or self.usual_name

    @property
    def new_name(self) -> str:
        return self.experiment.new_names.get(self.variant, "")

    @property
    def usual_name(self) -> str:
        title = self.experiment.algorithm
        if self.described.is_add_on:
            title += f"+{self.variant}"
        elif self.predicts_as and not self.source:
            title += f" ({self.predicts_as})"
        return f"{title} [{self.experiment.label}]" if self.experiment.label else title

    @property
    def spellings(self) -> list[str]:
        """What --rows and --rename may call it. The algorithm's name alone stands for its own prediction."""
        return [
            self.marked(self.usual_name),
            self.usual_name,
            *[self.experiment.labelled_algorithm] * (not self.variant),
        ]

    @property
    def is_marked(self) -> bool:
        """With one source, a group has no heads to choose among."""
        return self.is_transductive and not (self.source and self.described.is_by_group)

    @property
    def contest(self) -> tuple[int, bool]:
        """What it had to go on. Rows are ranked only with those that had the same."""
        return self.described.labels, self.is_marked

    @property
    def is_headline(self) -> bool:
        return not self.variant or self.described.shown


def mark_note(rows: Sequence[Row]) -> str:
    """One footnote for all these transductive rows."""
    kinds = {row.transductive_note for row in rows}
    if kinds == {TRANSDUCTIVE_NOTE}:
        return f"{TRANSDUCTIVE_MARK} {TRANSDUCTIVE_NOTE}"
    further = [BY_GROUP_NOTE] * (TRANSDUCTIVE_NOTE in kinds) + [LABELLED_NOTE] * (LABELLED_NOTE in kinds)
    return " ".join([TRANSDUCTIVE_MARK, WHOLE_SPLIT_NOTE, *further])


def rows_of(experiment: Experiment, rule: str) -> list[Row]:
    """The algorithm's own prediction, and each variant that has a cell under the rule or that halving has emptied."""
    chosen = [select(experiment, rule, (target,), target) for target in experiment.targets]
    wanted = {""}.union(*chosen)
    wanted.update(name for name, own in experiment.described.items() if own.labels and any(chosen))  # X, for too few
    if not survives_halving(experiment, rule):
        wanted.update(name for name, own in experiment.described.items() if own.shown and name in experiment.cut_short)
    variants = [name for name in experiment.described if name in wanted]
    return [Row(experiment, variant, [by_variant.get(variant, {}) for by_variant in chosen]) for variant in variants]


def all_rows(experiments: Iterable[Experiment], rule: str) -> list[Row]:
    return [row for experiment in experiments for row in rows_of(experiment, rule)]


def rename(experiments: Iterable[Experiment], renamed: Mapping[str, str]) -> None:
    """Tables, notes and figures all take their names from the experiments."""
    for experiment in experiments:
        rows = [Row(experiment, variant) for variant in experiment.described]
        experiment.new_names = {
            row.variant: new for old, new in renamed.items() for row in rows if old in row.spellings
        }
        experiment.new_name = renamed.get(experiment.labelled_algorithm, "")


def name_of(experiment: Experiment) -> str:
    return experiment.new_name or experiment.labelled_algorithm


def dataset_title(experiments: Sequence[Experiment]) -> str:
    like = experiments[0]
    marks = ["not the published copy"] * any(experiment.data_differences for experiment in experiments)
    marks += [COPIES_MARK] * any(experiment.copies for experiment in experiments)
    marks += [f"only {abridged(like.target_names, 4)} held out"] * like.is_partial
    return like.dataset + "".join(f" ({mark})" for mark in marks)
