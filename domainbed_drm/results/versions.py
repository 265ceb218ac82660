"""Keeps apart the runs whose options are equal, but whose data, code or search space isn't.

What tells them apart joins their setting, and only where the inputs have more than one version.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from domainbed_drm.core.errors import InputError, abridged, log
from domainbed_drm.core.identity import Setting, hparam_key
from domainbed_drm.core.registry import ALGORITHMS
from domainbed_drm.results.loading import RunScores
from domainbed_drm.results.portable import without_paths

CODE = "code"  # the version of its plugins
COPY = "copy"  # of its dataset
SWEEP = "sweep"


def with_copies_apart(runs: Sequence[RunScores]) -> list[RunScores]:
    """Across algorithms too. A run that didn't record its copy joins the others if they have but one."""
    digests = defaultdict(set)
    for run in runs:
        if run.data:
            digests[run.dataset, run.setting.get("data")].add(run.data["digest"])
    several = {key for key, found in digests.items() if len(found) > 1}
    for dataset in sorted({dataset for dataset, _ in several}):
        log.warning("the runs used different copies of %s, so each copy has rows of its own", dataset)
    return [
        _with(run, {COPY: run.data.get("digest", "unknown")[:8]})
        if (run.dataset, run.setting.get("data")) in several
        else run
        for run in runs
    ]


def by_code(runs: list[RunScores]) -> list[list[RunScores]]:
    """Apart by the version of their plugins. A run with a further plugin, such as a hook's, joins those without it."""
    distinct = {frozenset(run.plugins.items()) for run in runs}
    if len(distinct) == 1:
        return [runs]
    digests_of = defaultdict(set)
    for name, digest in chain.from_iterable(distinct):
        digests_of[name].add(digest)
    # A plugin's algorithm is in the fewest files that any run had, though they may have been renamed since.
    file_sets = sorted({tuple(sorted(digest for _, digest in own)) for own in distinct}, key=lambda s: (len(s), s))
    if runs[0].algorithm in ALGORITHMS.builtins:
        file_sets = [()]
    versions = defaultdict(list)
    for run in runs:
        own = next(files for files in file_sets if set(files) <= set(run.plugins.values()))
        edited = [digest for name, digest in run.plugins.items() if len(digests_of[name]) > 1]
        versions["+".join(digest[:6] for digest in sorted({*own, *edited})) or "none"].append(run)
    if len(versions) == 1:
        return [runs]
    return [[_with(run, {CODE: code}) for run in own] for code, own in versions.items()]


def by_search_space(runs: list[RunScores]) -> list[list[RunScores]]:
    """One draw of one trial has the same hyperparameters in each run, unless their defaults or ranges were edited."""
    names = _edited_hparams(runs)
    if not names:
        return [runs]
    ways: list[Callable[[RunScores], Setting]] = [
        lambda run: {SWEEP: Path(run.recorded_dir).parent.name},
        lambda run: without_paths({SWEEP: str(Path(run.path).parent)}),
    ]
    if _are_fixed(names, runs):
        ways.insert(0, lambda run: without_paths({hparam_key(name): run.hparams.get(name) for name in names}))
    for label_of in ways:
        versions = defaultdict(list)
        for run in runs:
            versions[repr(label_of(run))].append(_with(run, label_of(run)))
        if not any(map(_edited_hparams, versions.values())):
            return list(versions.values())
    raise InputError(
        f"some runs of {runs[0].algorithm} on {runs[0].dataset} have the same seeds and different values of "
        f"{abridged(names)}, so they are from two searches. Put each search's runs into a folder of its own"
    )


def _edited_hparams(runs: Sequence[RunScores]) -> list[str]:
    first_of_draw: dict[tuple[int, int], RunScores] = {}
    names: set[str] = set()
    for run in runs:
        theirs = first_of_draw.setdefault((run.trial, run.draw), run).hparams
        if run.hparams != theirs:
            ours, theirs = without_paths(run.hparams), without_paths(theirs)  # one of them may be from a pack
            names.update(name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name])
    return sorted(names - {"backbone_weights"})  # a path, whose content is in the setting


def _are_fixed(names: Sequence[str], runs: Sequence[RunScores]) -> bool:
    """A value that is drawn would be another in the next draw."""
    values = defaultdict(set)
    for run in runs:
        values[run.trial, run.draw].add(repr([run.hparams.get(name) for name in names]))
    return len(set().union(*values.values())) == max(map(len, values.values()))


def _with(run: RunScores, setting: Setting) -> RunScores:
    return replace(run, setting=run.setting | setting)
