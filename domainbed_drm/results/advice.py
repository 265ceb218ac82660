"""In plain words, which method to use on a new domain. So a held-out domain, and not a trial, is one observation."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from tabulate import tabulate

from domainbed_drm.core.errors import InputError, abridged, counted
from domainbed_drm.core.variants import TARGET_HEAD
from domainbed_drm.results.prose.verdict import margin
from domainbed_drm.results.reading.run_scores import IN
from domainbed_drm.results.reading.yardstick import Yardstick
from domainbed_drm.results.rendering.escaping import one_line
from domainbed_drm.results.selection.cells import Difference, signed
from domainbed_drm.results.selection.differences import t_interval
from domainbed_drm.results.selection.experiments import Experiment
from domainbed_drm.results.selection.rows import rows_of

LABEL_COUNTS = (16, 64)
_VARIANTS = ("", TARGET_HEAD, *(f"{TARGET_HEAD}@{count}" for count in LABEL_COUNTS))
_NEVER_MATTERS, _ALWAYS_MATTERS = 0.5, 5.0  # a gap in points, whatever the noise


class Method(NamedTuple):
    algorithm: str
    variant: str
    scores: Mapping[str, float]  # in percent, by held-out domain, as the mean over trials

    @property
    def name(self) -> str:
        return f"{self.algorithm}+{self.variant}" if self.variant else self.algorithm

    @property
    def mean(self) -> float:
        return fmean(self.scores.values())

    def gains_over(self, other: "Method") -> list[float]:
        return [score - other.scores[domain] for domain, score in self.scores.items()]

    def leads(self, other: "Method", standard_errors: int = 1) -> bool:
        gains = self.gains_over(other)
        noise = standard_errors * stdev(gains) / math.sqrt(len(gains)) if len(gains) > 1 else math.inf
        return fmean(gains) > min(max(noise, _NEVER_MATTERS), _ALWAYS_MATTERS)

    def against(self, other: "Method") -> str:
        gains = self.gains_over(other)
        if not any(gains):
            return f"{self.name} scores the same as {other.name}."
        gain = Difference(fmean(gains), None, len(gains), interval=t_interval(gains))
        return f"{self.name} is {margin(gain, other.name, Yardstick(), 'domains')}."


class Evidence(NamedTuple):
    methods: Sequence[Method]  # the simplest first
    constant: Method
    metric: str
    notes: Sequence[str] = ()

    def with_variant(self, *variants: str) -> list[Method]:
        return [method for variant in variants for method in self.methods if method.variant == variant]


def evidence_in(experiments: Sequence[Experiment]) -> Evidence:
    """From the held-out domains on which the metric is defined. That depends on their labels, and on no result."""
    like, metric = experiments[0], experiments[0].yardstick.shown
    undefined = {own for run in like.runs.values() for own in run.test_envs if not run.defines(metric, own, IN)}
    names = {target: like.domains[target] for target in like.targets if target not in undefined}
    if not names:
        raise InputError(f"no held-out domain has a {metric.name}, since each has one class; choose another --metric")
    methods, notes = [], []
    constants: dict[str, float] = {}
    for experiment in experiments:
        rows = [row for row in rows_of(experiment, "training_domain") if row.variant in _VARIANTS]
        if any(model.diverged for row in rows for model in row.models) or not all(map(rows[0].on, names)):
            notes.append(f"{experiment.algorithm} is left out, since its loss diverged; try a lower lr in --hparams.")
            continue
        for row in rows:
            by_domain = {name: row.on(target).values() for target, name in names.items() if row.on(target)}
            scores = {name: 100 * fmean(model.test for model in own) for name, own in by_domain.items()}
            constants |= {name: 100 * fmean(model.constant or 0 for model in own) for name, own in by_domain.items()}
            if scores:
                methods.append(Method(experiment.algorithm, row.variant, scores))
    if not methods:
        raise InputError("the loss of every method diverged; try a lower lr in --hparams")
    if undefined:
        left_out = abridged([like.domains[target] for target in sorted(undefined)], 8)
        notes.append(f"This leaves out {left_out}, whose test data has only one class, and so no {metric.name}.")
    return Evidence(methods, Method("a constant prediction", "", constants), metric.name, notes)


def simplest_good(methods: Sequence[Method]) -> Method:
    """The first that the best doesn't lead. The best of several is flattered, so a narrow lead isn't trusted."""
    best = max(methods, key=lambda method: method.mean)
    return next(method for method in methods if not best.leads(method))


def advice(dataset: str, evidence: Evidence, fit_commands: Mapping[str, str]) -> str:
    """`fit_commands` is by algorithm. The text ends with one of them."""
    chosen = simplest_good(evidence.with_variant("", TARGET_HEAD))
    paragraphs = [_headline(dataset, evidence, chosen), _table(evidence), _rival(evidence, chosen)]
    if adapted := evidence.with_variant(TARGET_HEAD):
        best = max(adapted, key=lambda method: method.mean)
        (plain,) = [method for method in evidence.with_variant("") if method.algorithm == best.algorithm]
        gain, opening = best.against(plain), "Adapting to a new domain's inputs, with no labels:"
        paragraphs.append(f"{opening} {paragraphs.pop() if paragraphs[-1].startswith(gain) else gain}")  # only once
    can_adapt, instead = any(method.algorithm == chosen.algorithm for method in adapted), None
    for count in LABEL_COUNTS if adapted else ():
        labelled = evidence.with_variant(f"{TARGET_HEAD}@{count}")
        if not labelled:
            paragraphs.append(f"With {count} labels: the domains are too small to tell. One needs {5 * count} samples.")
            continue
        best = simplest_good(sorted(labelled, key=lambda method: method.algorithm != chosen.algorithm))
        only = f", on the {len(best.scores)} large enough to tell" * (len(best.scores) < len(chosen.scores))
        paragraphs.append(f"With {count} labels of a new domain{only}: {best.against(chosen)}")
        if best.algorithm != chosen.algorithm and best.leads(chosen):
            instead = best.algorithm
    paragraphs.append(_fine_print(evidence))
    if instead:
        why = "" if can_adapt else f"{chosen.algorithm} has no linear head, so it can't use labels. "
        paragraphs += [f"{why}If you can label some of a new domain, train {instead}:", f"    {fit_commands[instead]}"]
    when = "For each new domain" if chosen.variant else "To adapt to a new domain"
    if can_adapt or instead:
        paragraphs.append(f"{when}, give predict the flags --adapt_to FILE --variant {TARGET_HEAD}.")
    paragraphs += [f"This trains {chosen.algorithm} on all your domains:", f"    {fit_commands[chosen.algorithm]}"]
    return "\n\n".join(map(_wrapped, filter(None, paragraphs)))


def _headline(dataset: str, evidence: Evidence, chosen: Method) -> str:
    answer = f"On {dataset}, use {chosen.name}."
    if not chosen.leads(evidence.constant, standard_errors=2):
        answer = (
            f"On {dataset}, no method surely beats a constant prediction. {chosen.against(evidence.constant)} If you "
            f"need a model all the same, use {chosen.name}."
        )
    scores, count = chosen.scores, len(chosen.scores)
    answer += f" Its {evidence.metric} averages {chosen.mean:.1f} over {counted(count, 'held-out domain')}"
    if count > 1:
        low, high = min(scores, key=scores.__getitem__), max(scores, key=scores.__getitem__)
        # Of n + 1 domains that are alike, each is as likely to be the lowest or the highest.
        answer += (
            f", from {scores[low]:.1f} on {low} to {scores[high]:.1f} on {high}. A new domain that is like these has "
            f"about a {(count - 1) / (count + 1):.0%} chance to lie in that range"
        )
    return f"{answer}."


def _rival(evidence: Evidence, chosen: Method) -> str:
    methods = evidence.with_variant("", TARGET_HEAD)
    best = max(methods, key=lambda method: method.mean)
    if best.mean > chosen.mean:
        return f"{best.against(chosen)} That lead is small or within the noise, so the simpler method is named."
    others = [method for method in methods if method.algorithm != chosen.algorithm]
    return chosen.against(max(others, key=lambda method: method.mean)) if others else ""


def _table(evidence: Evidence) -> str:
    rows = []
    for plain in [*evidence.with_variant(""), evidence.constant]:
        own = [method for method in evidence.methods if method.algorithm == plain.algorithm]
        gains = {method.variant: signed(fmean(method.gains_over(plain)), 1) for method in own}
        scores = [f"{score:.1f}" for score in (plain.mean, min(plain.scores.values()))]
        rows.append([plain.name, *scores, *(gains.get(variant, "") for variant in _VARIANTS[1:])])
    headers = ["", f"Mean {evidence.metric}", "Worst domain", f"Gain by {TARGET_HEAD}"]
    headers += [f"with {count} labels" for count in LABEL_COUNTS]
    return tabulate(rows, headers, disable_numparse=True, colalign=["left", *["right"] * (len(headers) - 1)])


def _fine_print(evidence: Evidence) -> str:
    notes = [
        "The runs were short, with no search of hyperparameters. These same domains chose the method, which flatters "
        "its scores a little."
    ]
    if evidence.metric == "auroc":
        notes.append(
            "auroc judges only how samples are ranked, so it can't show the gain from learning how common a class is "
            "in a new domain. --metric accuracy can, and trains nothing again."
        )
    return " ".join([*evidence.notes, *notes])


def _wrapped(paragraph: str) -> str:
    is_laid_out = paragraph.startswith(" ")  # a command, or the table
    return paragraph if is_laid_out else textwrap.fill(one_line(paragraph), 110, break_on_hyphens=False)
