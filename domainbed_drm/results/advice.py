"""In plain words, whether DRM helped in a sweep of ERM and DRM_Residual."""

import math
import textwrap
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from tabulate import tabulate

from domainbed_drm.core.errors import InputError, abridged
from domainbed_drm.core.variants import LOW_R2, MOST_LOGITS, Family
from domainbed_drm.results.cells import Difference, test_accuracy
from domainbed_drm.results.escaping import one_line
from domainbed_drm.results.experiments import Experiment
from domainbed_drm.results.loading import OUT
from domainbed_drm.results.mixtures import fitted_mixture, mixture_rows
from domainbed_drm.results.rows import rows_of
from domainbed_drm.results.selection import Selected
from domainbed_drm.results.tables.compare import differences_of

WORTHWHILE = 2.0  # points of accuracy; a smaller gain doesn't pay for needing the target's inputs
_RULE = "training_domain"


class Evidence(NamedTuple):
    own_head_gain: Difference  # on the sources' validation data, over the pooled head
    gains: dict[str, Difference]  # of the mixture over ERM, for each held-out domain
    average: Difference
    r2: dict[str, float]

    @property
    def verdict(self) -> str:
        if self.average.diverged:
            return "diverged"
        by_gain = _verdict_on(self.average)
        if by_gain == "unclear" and self.average.mean < WORTHWHILE and self.has_nothing_to_use:
            return "no"
        return by_gain

    @property
    def has_nothing_to_use(self) -> bool:
        """A gain needs heads that differ, or a fit that lets the weights reach beyond them."""
        return _verdict_on(self.own_head_gain) == "no" and all(r2 < LOW_R2 for r2 in self.r2.values())


def evidence_in(erm: Experiment, drm: Experiment) -> Evidence:
    baseline = rows_of(erm, _RULE)[0]
    mixed = next((row for row in mixture_rows(rows_of(drm, _RULE)) if row.described.recommended), None)
    if mixed is None:
        raise InputError(f"the runs scored no mixture: its source domains × classes may be {MOST_LOGITS:,} at most")
    *gains, average = differences_of(mixed, baseline, test_accuracy)
    pooled = next(row for row in rows_of(drm, _RULE) if row.described.family == Family.ENSEMBLE)
    # On its own source a mixture is that source's head.
    own_head_gain = differences_of(mixed, pooled, partial(Selected.on_sources, part=OUT))[-1]
    fits = [fitted_mixture(mixed, target) for target in range(len(drm.domains))]
    if not (average and own_head_gain):
        raise InputError("no trial has finished runs of both algorithms for every domain")
    return Evidence(
        own_head_gain,
        {domain: gain for domain, gain in zip(drm.domains, gains, strict=True) if gain},
        average,
        {domain: fit.r2.mean for domain, fit in zip(drm.domains, fits, strict=True) if fit},
    )


def advice(dataset: str, evidence: Evidence, commands: Mapping[str, str]) -> str:
    """`commands` has the sweep to run next, by verdict."""
    answers = {
        "yes": "Yes. It differs from ERM by {} points, averaged over the held-out domains.",
        "no": f"No. It differs from ERM by {{}} points, where a gain of {WORTHWHILE:g} would be worth having.",
        "unclear": f"Unclear. It differs from ERM by {{}} points, so it may or may not gain {WORTHWHILE:g}.",
        "diverged": "Unclear. It differs from ERM by {} points, but a loss diverged.",
    }
    next_steps = {
        "yes": "confirm it with a search of hyperparameters, and deploy with predict --adapt_to",
        "no": "stay with ERM, and try weight averaging and test-time templates",
        "unclear": "run more trials",
        "diverged": "search the hyperparameters, with any lr of your own taken out of --hparams",
    }
    differently = {"yes": "Yes", "no": "Little or not at all", "unclear": "Perhaps"}
    if _verdict_on(evidence.average) == "unclear":
        answers["no"] += " That interval is wide, but the domains label alike, and no mixture fits any of them."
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
        f"Will DRM help on {one_line(dataset)}? " + answers[evidence.verdict].format(_points(evidence.average)),
        f"Do the domains label alike inputs differently? {differently[_verdict_on(own)]}: on its "
        f"own domain, a domain's own classifier gains {_points(own)} points over one that all domains share. A class "
        "that is more common in one domain counts toward this too.",
        tabulate(rows, ["Held-out domain", "Gain over ERM", "Fit (R2)"], disable_numparse=True),
        "The gain is that of DRM_Residual with mix, which fits a mixture of the other domains to the held-out domain's "
        f"unlabelled inputs. The fit says how much of what sets it apart the mixture explains, from 0 to 1. {fit}",
        f"Brackets are 95% t intervals over {own.n_trials} trials. The runs were short, and had no search of "
        "hyperparameters.",
        f"Next, {next_steps[evidence.verdict]}:",
    ]
    wrapped = [text if "\n" in text else textwrap.fill(text, 110, break_on_hyphens=False) for text in paragraphs]
    return "\n\n".join([*wrapped, f"    {commands[evidence.verdict]}"])


def _verdict_on(gain: Difference) -> str:
    if gain.diverged or gain.interval is None:
        return "unclear"
    low, high = gain.interval
    if gain.mean >= WORTHWHILE and low > 0:
        return "yes"
    return "no" if high < WORTHWHILE else "unclear"


def _points(gain: Difference) -> str:
    low, high = gain.interval or (math.nan, math.nan)
    return f"{gain.mean:+z.1f} [{low:+z.1f}, {high:+z.1f}]"
