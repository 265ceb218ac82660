"""Keeps apart the runs whose options are equal, but whose data, code or search space isn't.

What tells them apart joins their setting, and only where the inputs have more than one version.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from domainbed_drm.core.errors import InputError, abridged, log
from domainbed_drm.core.plugins.code_parts import PATCHES, Digests, has_only_files, has_same_files, parts_of
from domainbed_drm.core.registry import ALGORITHMS
from domainbed_drm.core.spec.corrections import OF_HOOKS
from domainbed_drm.core.spec.identity import Setting, hparam_key
from domainbed_drm.core.store.files import digest_of
from domainbed_drm.core.store.portable import without_paths
from domainbed_drm.core.variants import Family, Variant
from domainbed_drm.results.reading.run_scores import RunScores
from domainbed_drm.results.selection.experiments import CORRECTIONS

CODE = "code"  # the version of its plugins
COPY = "copy"  # of its dataset
SWEEP = "sweep"


def with_versions_apart(runs: Sequence[RunScores]) -> list[RunScores]:
    by_algorithm = defaultdict(list)
    for run in _with_copies_apart(_with_hook_corrections_joined(runs)):
        by_algorithm[run.algorithm].append(run)
    return [run for own in by_algorithm.values() for run in _with_code_apart(own)]


def _with_hook_corrections_joined(runs: Sequence[RunScores]) -> list[RunScores]:
    """A hook's correction stays in a setting only where uncorrected runs of the hook have that setting too."""
    for correction, hook in OF_HOOKS.items():
        uncorrected = {run.experiment_key for run in runs if hook in run.add_ons.get("hooks", ())}
        pairs = [(run, _without(run, correction)) for run in runs]
        runs = [run if uncorrected and plain.experiment_key in uncorrected else plain for run, plain in pairs]
    return list(runs)


def _without(run: RunScores, correction: str) -> RunScores:
    names = run.setting.get(CORRECTIONS, "").split("+")
    if correction not in names:
        return run
    setting = run.setting | {CORRECTIONS: "+".join(name for name in names if name != correction)}
    return replace(run, setting={key: value for key, value in setting.items() if key != CORRECTIONS or value})


def _with_copies_apart(runs: Sequence[RunScores]) -> list[RunScores]:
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


def _with_code_apart(runs: list[RunScores]) -> list[RunScores]:
    """An algorithm's runs. Each is left with the `plugins` that made its own prediction's numbers, or a hook's."""
    if not any(run.plugins for run in runs):
        return runs
    recent = {repr([run.dataset, run.setting, run.add_ons, run.plugins]): run for run in runs if parts_of(run.plugins)}
    if not recent:
        return [replace(run, plugins={name: own for name, own in run.plugins.items() if own}) for run in runs]
    always = {PATCHES: "", f"algorithm:{runs[0].algorithm}": ""}  # to be without one is a version too
    parts = [always | _parts_of(run, [*recent.values()]) for run in runs]
    versions = Counter(name for name, _ in {pair for own in parts for pair in own.items()})
    several = {name for name in versions if versions[name] > 1}
    runs = [_with_variants_apart(run, own, several) for run, own in zip(runs, parts, strict=True)]
    edited = {run.dataset for run in runs if several & run.plugins.keys()}

    def version(run: RunScores) -> str:
        return "+".join(digest[:6] for name, digest in sorted(run.plugins.items()) if digest and name in several)

    return [_with(run, {CODE: version(run) or "none"}) if run.dataset in edited else run for run in runs]


def _parts_of(run: RunScores, recent: Sequence[RunScores]) -> dict[str, str]:
    """A run that recorded only its files has the parts of the later runs with those files, if they agree."""
    if not has_only_files(run.plugins):
        return parts_of(run.plugins)
    alike = [o for o in recent if (o.dataset, o.setting, o.add_ons) == (run.dataset, run.setting, run.add_ons)]
    found = [parts_of(other.plugins) for other in alike if has_same_files(run.plugins, other.plugins)]
    if found and all(found[0][name] == own.get(name, found[0][name]) for own in found for name in found[0]):
        return found[0]
    files = sorted(filter(None, run.plugins.values()))
    return {PATCHES: digest_of(files)} if files else {}


def _with_variants_apart(run: RunScores, parts: Digests, several: Collection[str]) -> RunScores:
    """An adapter or a further selector makes only its own variants, so only those get a row for each version."""
    own_selector = f"selector:{run.hparams.get('drm_selector')}"
    aside = {name for name in parts if name.startswith(("adapter:", "selector:", "metric:")) and name != own_selector}

    def makers(variant: Variant) -> set[str]:
        if variant.picks_from:
            return set().union(*(makers(own) for own in run.described if own.name in variant.picks_from))
        is_adapter = variant.family == Family.ADAPTER
        name = (
            f"adapter:{variant.name.partition('@')[0]}"
            if is_adapter
            else f"selector:{variant.settings.get('selector')}"
        )
        return {parts[name][:6]} if name in aside and name in several and not variant.afterwards else set()

    run = replace(run, plugins={name: digest for name, digest in parts.items() if name not in aside})
    versions = {v.name: "+".join(sorted(makers(v))) for v in run.described if v.name and aside & {*several}}
    names = {name: f"{name} [version {version}]" for name, version in versions.items() if version}
    if not names:
        return run

    def new(name: str) -> str:
        return names.get(name, name)

    return replace(
        run,
        add_ons=run.add_ons | {CODE: [*names.values()]},  # so that it is joined with the same run of another version
        variants=tuple(map(new, run.variants)),
        described=tuple(replace(v, name=new(v.name), picks_from=tuple(map(new, v.picks_from))) for v in run.described),
        not_finite=frozenset((new(name), step) for name, step in run.not_finite),
        details=replace(run.details, chosen={(new(name), at): own for (name, at), own in run.details.chosen.items()}),
    )


def by_code(runs: list[RunScores]) -> list[list[RunScores]]:
    """Runs of formats 1 and 2, apart by their plugins' files. A run with a further plugin joins those without it."""
    distinct = {frozenset(run.plugins.items()) for run in runs}
    if len(distinct) == 1 or PATCHES in runs[0].plugins:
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
    # The weights' content is in the setting, and formats 1 and 2 say "cnn" for a table's MLP.
    return sorted(names - {"backbone", "backbone_weights"})


def _are_fixed(names: Sequence[str], runs: Sequence[RunScores]) -> bool:
    """A value that is drawn would be another in the next draw."""
    values = defaultdict(set)
    for run in runs:
        values[run.trial, run.draw].add(repr([run.hparams.get(name) for name in names]))
    return len(set().union(*values.values())) == max(map(len, values.values()))


def _with(run: RunScores, setting: Setting) -> RunScores:
    return replace(run, setting=run.setting | setting)
