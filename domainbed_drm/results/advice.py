"""In plain words, whether DRM helped in a sweep of ERM and DRM_Residual."""

import math
import textwrap
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from tabulate import tabulate

from domainbed_drm.core.errors import InputError, abridged
from domainbed_drm.core.variants import LOW_R2, Family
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
        return _verdict_on(self.average)


def evidence_in(erm: Experiment, drm: Experiment) -> Evidence:
    baseline = rows_of(erm, _RULE)[0]
    mixed = next(row for row in mixture_rows(rows_of(drm, _RULE)) if row.described.recommended)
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
        "yes": "Yes. It gains {} points over ERM, averaged over the held-out domains.",
        "no": f"No. It gains {{}} points over ERM, where {WORTHWHILE:g} would be worth having.",
        "unclear": "Unclear. It gains {} points over ERM, which may or may not be worth having.",
    }
    next_steps = {
        "yes": "confirm it with a search of hyperparameters, and deploy with predict --adapt_to",
        "no": "stay with ERM, and try weight averaging and test-time templates",
        "unclear": "run more trials",
    }
    differently = {"yes": "Yes", "no": "Little or not at all", "unclear": "Perhaps"}
    if evidence.average.diverged:
        answers["unclear"] = "Unclear. It gains {} points over ERM, but a loss diverged; try a lower lr in --hparams."
    own = evidence.own_head_gain
    rows = [[one_line(domain), _points(gain), f"{evidence.r2[domain]:.2f}"] for domain, gain in evidence.gains.items()]
    poor = [one_line(domain) for domain, r2 in evidence.r2.items() if r2 < LOW_R2]
    fit = f"It fits poorly (below {LOW_R2}) for {abridged(poor, 8)}." if poor else "It fits every domain well."
    paragraphs = [
        f"Will DRM help on {one_line(dataset)}? " + answers[evidence.verdict].format(_points(evidence.average)),
        f"Do the domains label alike inputs differently? {differently[_verdict_on(own)]}: on its "
        f"own domain, a domain's own classifier gains {_points(own)} points over one that all domains share.",
        tabulate(rows, ["Held-out domain", "Gain over ERM", "Fit (R2)"], disable_numparse=True),
        "The gain is that of DRM_Residual with mix, which fits a mixture of the other domains to the held-out domain's "
        f"unlabelled inputs. The fit says how much of that domain the mixture explains, from 0 to 1. {fit}",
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
