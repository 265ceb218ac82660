"""Reads run folders, ours or DomainBed's, and keeps only what tables need."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from domainbed_drm.datasets.catalogue import CATALOGUE
from domainbed_drm.errors import InputError, describe, log
from domainbed_drm.records import DONE, RESULTS, Record, accuracy_key, read_records
from domainbed_drm.settings import Setting, hparam_key, setting_of

IN, OUT = 0, 1


@dataclass(slots=True, eq=False)
class RunScores:
    path: str
    dataset: str
    algorithm: str
    test_envs: tuple[int, ...]
    trial: int
    draw: int
    seed: int | None
    setting: Setting
    domains: tuple[str, ...]
    steps: np.ndarray
    variants: tuple[str, ...]  # "" first, for the algorithm's own predict
    accuracies: np.ndarray  # (variant, step, domain, IN or OUT), NaN where not scored
    predict_variant: str
    finished: bool
    has_last_step: bool
    diverged: bool
    single_source: bool

    @property
    def sources(self) -> list[int]:
        return [domain for domain in range(len(self.domains)) if domain not in self.test_envs]


def load_runs(inputs: Sequence[str | Path]) -> tuple[list[RunScores], list[str]]:
    """The runs in these sweep or run folders, and the paths of those that ended before their first record."""
    runs: list[RunScores] = []
    unrecorded: list[str] = []
    for root in dict.fromkeys(Path(given) for given in inputs):
        before = len(runs)
        for folder in run_folders(root):
            if found := _read_folder(folder):
                runs += found
            else:
                unrecorded.append(str(folder))
        if len(runs) == before:
            raise InputError(
                f"the input folder {root} has no records: no {RESULTS} with any, in it or in its subfolders"
            )
    return runs, unrecorded


def run_folders(root: Path) -> Iterator[Path]:
    try:
        names = sorted(name for name in os.listdir(root) if not name.startswith("."))
    except OSError as error:
        raise InputError(f"can't read the input folder {root}: {error.strerror}") from error
    for folder in (root, *(root / name for name in names)):
        if os.path.isfile(f"{folder}/{RESULTS}") or os.path.isfile(f"{folder}/failure.json"):
            yield folder


def _read_folder(folder: Path) -> list[RunScores]:
    # DomainBed appends, so one file may hold several attempts, even at different runs.
    attempts: list[list[Record]] = []
    damaged: list[int] = []
    try:
        for record in read_records(folder / RESULTS, damaged):
            latest = attempts[-1][-1] if attempts else None
            if latest is None or record["step"] < latest["step"] or not _same_run(record, latest):
                attempts.append([record])
            elif record["step"] == latest["step"]:
                attempts[-1][-1] = record
            else:
                attempts[-1].append(record)
        is_done = os.path.exists(f"{folder}/{DONE}")
        runs = [_scores(str(folder), records, is_done, bool(damaged), len(attempts) > 1) for records in attempts]
    except FileNotFoundError:
        return []
    except InputError:
        raise
    except (OSError, KeyError, TypeError, ValueError, AttributeError) as error:
        log.warning("%s: skipped, since its records can't be read (%s)", folder / RESULTS, describe(error))
        return []
    return runs[::-1]  # the latest attempt takes precedence


def _same_run(a: Record, b: Record) -> bool:
    def identity(record: Record) -> object:
        args = record["args"]
        names = ("dataset", "algorithm", "test_envs", "hparams_seed", "trial_seed", "seed")
        return [args.get(name) for name in names], setting_of(args)

    return a["args"] == b["args"] or identity(a) == identity(b)


def _scores(path: str, records: list[Record], is_done: bool, is_damaged: bool, is_shared: bool) -> RunScores:
    last = records[-1]
    args = last["args"]
    domains = _domains(last)
    test_envs = tuple(sorted(set(args["test_envs"])))
    if not test_envs or not all(domain in range(len(domains)) for domain in test_envs):
        raise ValueError(f"test_envs {args['test_envs']} is out of range")

    keys = [accuracy_key(domain, part) for domain in range(len(domains)) for part in ("in", "out")]
    # A variant that only some records have could not be selected as the others are.
    variants = [name for name in last.get("variants") or () if all(name in r["variants"] for r in records)]
    tables = [records, *([record["variants"][name] for record in records] for name in variants)]
    accuracies = np.array([[list(map(scores.get, keys)) for scores in table] for table in tables], dtype=float)

    setting = setting_of(args) | ({"data": args["dataset_digest"][:8]} if args.get("dataset_digest") else {})
    if "format_version" not in last:
        setting |= _later_domainbed_defaults(last)
    reached_end = not setting["steps"] or last["step"] >= setting["steps"] - 1
    return RunScores(
        path=path,
        dataset=str(args["dataset"]),
        algorithm=str(args["algorithm"]),
        test_envs=test_envs,
        trial=int(args["trial_seed"]),
        draw=int(args["hparams_seed"]),
        seed=args.get("seed"),
        setting=setting,
        domains=domains,
        steps=np.array([record["step"] for record in records]),
        variants=("", *variants),
        accuracies=accuracies.reshape(len(tables), len(records), len(domains), 2),
        predict_variant=last.get("predict_variant", ""),
        finished=is_done and (reached_end or not is_shared),
        has_last_step=reached_end or not (is_damaged and is_done),
        diverged=last["diverged"] if "diverged" in last else any(map(_has_lost_its_loss, records)),
        single_source=bool(args.get("single_source")),
    )


def _domains(record: Record) -> tuple[str, ...]:
    if record.get("domains"):
        return tuple(map(str, record["domains"]))
    count = 0
    while accuracy_key(count, "out") in record:
        count += 1
    info = CATALOGUE.get(record["args"]["dataset"])
    return info.domains if info and len(info.domains) == count else tuple(f"env{i}" for i in range(count))


def _later_domainbed_defaults(record: Record) -> Setting:
    """DomainBed changed its default backbone in 2024, and no flag of a run shows it."""
    info = CATALOGUE.get(record["args"]["dataset"])
    hparams = {} if info and info.small_images else record.get("hparams") or {}
    later = {"resnet50_augmix": True, "freeze_bn": False}
    return {hparam_key(name): value for name, value in later.items() if hparams.get(name) is value}


def _has_lost_its_loss(record: Record) -> bool:
    losses = (record.get(name, 0.0) for name in ("loss", "gen_loss", "disc_loss", "penalty"))
    return any(loss is None or not math.isfinite(loss) for loss in losses)
