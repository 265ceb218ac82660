"""In plain words, whether DRM helped in a sweep of ERM and DRM_Residual."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tabulate import tabulate

from domainbed_drm.core.errors import InputError, abridged
from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.core.variants import LOW_R2, MOST_LOGITS, UNIFORM, Family
from domainbed_drm.results.prose.cautions import no_better_than_a_constant
from domainbed_drm.results.prose.verdict import margin
from domainbed_drm.results.reading.run_scores import IN
from domainbed_drm.results.reading.yardstick import Yardstick
from domainbed_drm.results.rendering.escaping import one_line
from domainbed_drm.results.selection.cells import Difference, on_test, on_validation, signed
from domainbed_drm.results.selection.differences import differences_of
from domainbed_drm.results.selection.experiments import Experiment
from domainbed_drm.results.selection.mixtures import fitted_mixture
from domainbed_drm.results.selection.rows import rows_of

WORTHWHILE = 2.0  # points; a smaller gain doesn't pay for needing the target's inputs
_RULE = "training_domain"
# By verdict: the answer, its reason, and what to do next.
_ANSWERS = {
    "yes": (
        "Yes.",
        f"A gain of {WORTHWHILE:g} is worth having.",
        "confirm it with a search of hyperparameters, and deploy with predict --adapt_to",
    ),
    "no": (
        "No.",
        f"It would take a gain of {WORTHWHILE:g} to be worth having.",
        "stay with ERM, and try weight averaging and test-time templates",
    ),
    "unclear": ("Unclear.", f"It may or may not gain {WORTHWHILE:g}, which would be worth having.", "run more trials"),
    "diverged": (
        "Unclear.",
        "But a loss diverged.",
        "search the hyperparameters, with any lr of your own taken out of --hparams",
    ),
    "constant": (
        "There is no telling.",
        "But neither beats a constant prediction.",
        "see whether a search of hyperparameters learns anything",
    ),
}
_DIFFERENTLY = {"yes": "Yes", "no": "Little or not at all", "unclear": "Perhaps"}


class Evidence(NamedTuple):
    own_head_gain: Difference  # on the sources' validation data, over the pooled head
    gains: dict[str, Difference]  # of the mixture over ERM, for each held-out domain
    average: Difference
    r2: dict[str, float]
    metric: str = ACCURACY
    beats_constant: bool = True  # whether either method does, on the held-out domains
    left_out: Sequence[str] = ()  # the held-out domains on which the metric is undefined

    @property
    def verdict(self) -> str:
        if self.average.diverged:
            return "diverged"
        if not self.beats_constant:
            return "constant"
        by_gain = _is_worthwhile(self.average)
        if by_gain == "unclear" and self.average.mean < WORTHWHILE and self.has_nothing_to_use:
            return "no"
        return by_gain

    @property
    def has_nothing_to_use(self) -> bool:
        """A gain needs heads that differ, or a fit that lets the weights reach beyond them."""
        return _is_worthwhile(self.own_head_gain) == "no" and all(r2 < LOW_R2 for r2 in self.r2.values())


def evidence_in(erm: Experiment, drm: Experiment) -> Evidence:
    """From the held-out domains on which the metric is defined. That depends on their labels, and on no result."""
    mixture = next((v for v in drm.described.values() if v.family == Family.MIXTURE and v.recommended), None)
    if mixture is None:
        raise InputError(f"the runs scored no mixture: its source domains × classes may be {MOST_LOGITS:,} at most")
    metric = erm.yardstick.shown
    undefined = {own for run in erm.runs.values() for own in run.test_envs if not run.defines(metric, own, IN)}
    targets = [target for target in erm.targets if target not in undefined]
    baseline = rows_of(replace(erm, targets=targets), _RULE)[0]
    rows = {row.variant: row for row in rows_of(replace(drm, targets=targets), _RULE)}
    mixed, pooled = rows.get(mixture.name), rows.get(UNIFORM)
    too_little = InputError(
        f"no trial has the {metric.name} of both algorithms, since too many splits hold only one class. Merge the "
        "domains that have few samples of a class, or choose another --metric"
    )
    if not (mixed and pooled):
        raise too_little
    *gains, average = differences_of(mixed, baseline, on_test)
    # On its own source a mixture is that source's head.
    own_head_gain = differences_of(mixed, pooled, on_validation)[-1]
    if not (average and own_head_gain):
        raise too_little
    return Evidence(
        own_head_gain,
        {drm.domains[target]: gain for target, gain in zip(targets, gains, strict=True) if gain},
        average,
        {drm.domains[target]: fit.r2.mean for target in targets if (fit := fitted_mixture(mixed, target))},
        metric.name,
        not no_better_than_a_constant([baseline, mixed], _RULE),
        [drm.domains[target] for target in sorted(undefined)],
    )


def advice(dataset: str, evidence: Evidence, commands: Mapping[str, str], reading: str = "") -> str:
    """`commands` has what to run next, by verdict. `reading` shows such a sweep, if its own table wouldn't do."""
    answer, reason, next_step = _ANSWERS[evidence.verdict]
    if evidence.verdict == "no" and _is_worthwhile(evidence.average) == "unclear":
        reason += " That interval is wide, but the domains label alike, and no mixture fits any of them."
    outcome = f"Averaged over the held-out domains, it is {margin(evidence.average, 'ERM', Yardstick())}."
    if evidence.left_out:
        reason += (
            f" This leaves out {one_line(abridged(evidence.left_out, 8))}, whose test data has only one class in some "
            f"or all trials, and so no {evidence.metric}."
        )
    own = evidence.own_head_gain
    rows = [[one_line(domain), _points(gain), f"{evidence.r2[domain]:.2f}"] for domain, gain in evidence.gains.items()]
    poor = [one_line(domain) for domain, r2 in evidence.r2.items() if r2 < LOW_R2]
    fit = "It fits every domain well."
    if poor:
        fit = (
            f"It is low (below {LOW_R2}) for {abridged(poor, 8)}. Such a domain is unlike any mixture of the others, "
            "or just like all of them together."
        )
    paragraphs = [
        f"Will DRM help on {one_line(dataset)}? {answer} {outcome} {reason}",
        f"Do the domains label alike inputs differently? {_DIFFERENTLY[_is_worthwhile(own)]}: on its "
        f"own domain, a domain's own classifier gains {_points(own)} points over one that all domains share. A class "
        "that is more common in one domain counts toward this too.",
        tabulate(rows, ["Held-out domain", "Gain over ERM", "Fit (R2)"], disable_numparse=True),
        "The gain is that of DRM_Residual with mix, which fits a mixture of the other domains to the held-out domain's "
        f"unlabelled inputs. The fit says how much of what sets it apart the mixture explains, from 0 to 1. {fit}",
        f"Gains are in points of {evidence.metric}, and brackets are 95% t intervals over {own.n_trials} trials. The "
        "runs were short, and had no search of hyperparameters.",
    ]
    if reading and evidence.verdict != "unclear":
        paragraphs.append(f"The sweep below ends with a table of accuracy. To judge it as here, run:\n\n    {reading}")
    paragraphs.append(f"Next, {next_step}:")
    wrapped = [text if "\n" in text else textwrap.fill(text, 110, break_on_hyphens=False) for text in paragraphs]
    return "\n\n".join([*wrapped, f"    {commands[evidence.verdict]}"])


def _is_worthwhile(gain: Difference) -> str:
    if gain.diverged or gain.interval is None:
        return "unclear"
    _, high = gain.interval
    if gain.mean >= WORTHWHILE and gain.is_clear:
        return "yes"
    return "no" if high < WORTHWHILE else "unclear"


def _points(gain: Difference) -> str:
    low, high = gain.interval or (math.nan, math.nan)
    return f"{signed(gain.mean, 1)} [{signed(low, 1)}, {signed(high, 1)}]"
