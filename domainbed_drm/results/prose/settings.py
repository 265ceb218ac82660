"""Notes on what a table's rows were run with, and on what makes them unlike."""

from collections import defaultdict
from collections.abc import Sequence

from domainbed_drm.core.errors import abridged, counted
from domainbed_drm.core.spec.identity import describe_setting, differing_keys, hparam_key
from domainbed_drm.results.prose.gaps import halved_rows
from domainbed_drm.results.prose.notes import Note
from domainbed_drm.results.selection.experiments import Experiment, edited_plugins
from domainbed_drm.results.selection.rows import Row, name_of
from domainbed_drm.results.selection.versions import COPY


def setting_notes(experiments: Sequence[Experiment]) -> list[str]:
    """What these experiments of one dataset were run with, and where they aren't like for like."""
    settings = [experiment.setting for experiment in experiments]
    differing = differing_keys(settings)
    shared = [key for key in settings[0] if key not in differing and settings[0][key] is not None]
    sizes = {e: f"{counted(e.search_size(), 'draw')}, {counted(len(e.trials), 'trial')}" for e in experiments}
    is_same_size = len(set(sizes.values())) == 1
    notes = []
    if common := _joined(sizes[experiments[0]] if is_same_size else "", describe_setting(settings[0], shared)):
        notes.append(f"Setting: {common}.")

    algorithms_with: dict[str, list[str]] = defaultdict(list)
    for experiment in experiments:
        given = [describe_setting(experiment.setting, [key]) for key in sorted(differing) if key in experiment.setting]
        unlabelled = [fact for fact in given if f", {fact}, " not in f", {experiment.label}, "]
        if own := _joined("" if is_same_size else sizes[experiment], *unlabelled):
            algorithms_with[own].append(name_of(experiment))
    if algorithms_with:
        groups = [f"{', '.join(names)}: {own}" for own, names in algorithms_with.items()]
        notes.append(f"Rows differ: {'; '.join(groups)}.")
    if edited := edited_plugins(experiments):
        notes.append(f"Rows differ in their version of the plugin {abridged(edited)}.")
    return notes + fairness_notes(experiments) + frozen_notes(experiments)


def fairness_notes(experiments: Sequence[Experiment]) -> list[str]:
    """What makes these rows of one dataset unfit to compare, with each other or with published ones."""
    notes = _unequal_search_notes(experiments) + _halving_notes(experiments)
    dataset, names_with = experiments[0].dataset, defaultdict(list)
    for experiment in experiments:
        names_with[abridged(experiment.data_differences, 8)].append(name_of(experiment))
    for differences, names in names_with.items():
        whose = "this copy" if len(names) == len(experiments) else f"the copy of {', '.join(names)}"
        notes += [f"Not the published {dataset}: {whose} has {differences}."] * bool(differences)
    if len({(e.setting.get(COPY), e.setting.get("data")) for e in experiments}) > 1:
        notes.append(f"The rows are from different copies of {dataset}, and can't be compared.")
    if (like := experiments[0]).is_partial:
        text = (
            f"The sweep holds out only {abridged(like.target_names, 8)}, so its average can't be compared with "
            f"one over all {len(like.domains)} domains of {dataset}."
        )
        kind = "The sweep holds out only some domains of {}, so those averages can't be compared with ones over all."
        notes.append(Note.of(text, kind, f"{dataset} ({len(like.targets)} of {len(like.domains)})"))
    return notes


def _halving_notes(experiments: Sequence[Experiment]) -> list[str]:
    halved = [f"{name}: {count:,} of {len(e.begun):,}" for e in experiments for name, count in halved_rows(e).items()]
    where = f"on {experiments[0].dataset} early, by source validation"
    notes = [f"Successive halving stopped runs {where} ({'; '.join(halved)})."] if halved else []
    late = [Row(e, name).name for e in experiments for name in e.described if name in e.unheard]
    if late:
        notes.append(f"Draws were stopped before they had a score for {', '.join(late)}, which had no say in that.")
    return notes


def _unequal_search_notes(experiments: Sequence[Experiment]) -> list[str]:
    names_with: dict[int, list[str]] = defaultdict(list)
    for experiment in experiments:
        sizes = {name_of(experiment): (own := experiment.search_size())}
        for name, variant in experiment.described.items():  # a hook or an adapter may be from another launch
            if variant.is_add_on and not variant.afterwards and (size := experiment.search_size(name)) != own:
                sizes[Row(experiment, name).name] = size
        for name in filter(sizes.get, sizes):
            names_with[sizes[name]].append(name)
    if len(names_with) < 2:
        return []
    listed = "; ".join(f"{', '.join(names)}: {counted(count, 'draw')}" for count, names in names_with.items())
    return [Note.on(experiments[0].dataset, f"The searches on {{}} are unequal, which favours the larger ({listed}).")]


def frozen_notes(experiments: Sequence[Experiment]) -> list[str]:
    frozen = [name_of(e) for e in experiments if e.setting.get(hparam_key("freeze_backbone"))]
    if not frozen:
        return []
    whose = "" if len(frozen) == len(experiments) else f" in the freeze_backbone rows of {', '.join(frozen)}"
    return [f"Features were frozen{whose}: only a neck and the heads were trained."]


def _joined(*facts: str) -> str:
    return ", ".join(filter(None, facts))
