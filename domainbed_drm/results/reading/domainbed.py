"""The records of DomainBed and its forks, where they depart from ours."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from domainbed_drm.core.catalogue import CATALOGUE
from domainbed_drm.core.errors import abridged, counted, log, note
from domainbed_drm.core.spec.identity import Setting, hparam_key
from domainbed_drm.core.store.records import RESULTS, Record, StoredRun

# Never drawn, and no flag of a run shows that they were edited. These are the values of DomainBed's 2020 tables.
_FOR_ALL = {"class_balanced": False, "nonlinear_classifier": False}
_FOR_LARGE_IMAGES = dict.fromkeys(["resnet18", "resnet50_augmix", "vit", "dinov2"], False)
_FOR_LARGE_IMAGES |= {"freeze_bn": True, "data_augmentation": True}
_SWAD_ACCURACY = re.compile(r"env\d+_(in|out)")


def edited_defaults(record: Record) -> Setting:
    """DomainBed changed its default backbone in 2024, and its users edit hparams_registry.py."""
    info, hparams = CATALOGUE.get(record["args"]["dataset"]), record.get("hparams") or {}
    usual = _FOR_ALL if info and info.small_images else _FOR_ALL | _FOR_LARGE_IMAGES
    return {hparam_key(name): not value for name, value in usual.items() if hparams.get(name) is (not value)}


def in_our_format(stored: StoredRun) -> list[StoredRun]:
    """SWAD's file (khanrc/swad) holds a run for each held-out domain, one after the other, and has no `done`."""
    if "real_test_envs" not in stored.records[0]["args"]:
        return [stored]
    note("SWAD's results.jsonl has the plain algorithm's scores; the averaged model's score isn't in that file")
    by_target = defaultdict(list)
    for record in stored.records:
        args = {"hparams_seed": 0} | record["args"] | {"test_envs": record["args"]["real_test_envs"]}
        renamed = {f"{key}_acc" if _SWAD_ACCURACY.fullmatch(key) else key: value for key, value in record.items()}
        by_target[str(args["test_envs"])].append(renamed | {"args": args})
    *earlier, last = by_target.values()
    # It may stop a run early, so a run has surely finished only if another follows it.
    reached_end = last[-1]["step"] >= (last[-1]["args"].get("steps") or last[-1]["args"].get("n_steps") or 5001) - 1
    if any(records[-1]["step"] < max(own[-1]["step"] for own in by_target.values()) for records in earlier):
        note("some of SWAD's runs ended early, so the oracle takes an earlier step of theirs")
    runs = [stored._replace(records=records, done=True) for records in earlier]
    return [*runs, stored._replace(records=last, done=stored.done or reached_end)]


def warn_of_unread(folders: Sequence[str]) -> None:
    """Such as T3A's results_T3A.jsonl (matsuolab/T3A), which has a record for each setting and none for a step."""
    found = [name for folder in set(folders) if os.path.isdir(folder) for name in os.listdir(folder)]
    if unread := [name for name in found if name.startswith("results") and name.endswith(".jsonl") and name != RESULTS]:
        names = abridged(sorted(set(unread)))
        log.warning(
            "%s beside %s were not read, so they are in no table: %s", counted(len(unread), "file"), RESULTS, names
        )
