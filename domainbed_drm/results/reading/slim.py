"""Slim records, which hold what the main tables need under selection by accuracy. See docs/records.md."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from domainbed_drm.core.errors import InputError
from domainbed_drm.core.store.records import Record, StoredRun, accuracy_key
from domainbed_drm.core.variants import variants_of
from domainbed_drm.results.reading.inputs import ASKED_DOMAINS
from domainbed_drm.results.reading.metric_values import recorded_metrics
from domainbed_drm.results.reading.run_scores import IN, OUT, RunScores, split_name

SLIM = "slim"  # each record bears the mark, so it survives in any further pack
_AS_THEY_ARE = (
    *("format_version", "args", "hparams", "step", "domains", ASKED_DOMAINS, "backbone", "data", "start"),
    *("variant_info", "predict_variant", "evaluation", "chosen_by_validation"),
    *("diverged", "not_finite", "caveats", "versions", "plugins", "summaries"),
)


def slimmed(run: StoredRun) -> StoredRun:
    """What is kept depends on the run alone, so it is still enough among further runs. DomainBed's stay whole."""
    if not all("format_version" in record and record.get("domains") for record in run.records):
        return run
    return run._replace(records=[_slim_record(record, record is run.records[-1]) for record in run.records])


def _slim_record(record: Record, is_last: bool) -> Record:
    held_out, domains = record["args"]["test_envs"], range(len(record["domains"]))
    tests = [split_name(domain, IN) for domain in held_out]
    accuracies = [*(accuracy_key(d, "out") for d in domains), *(accuracy_key(d, "in") for d in held_out)]
    slim = _only(record, [*_AS_THEY_ARE, *accuracies, *["loss"] * is_last]) | {SLIM: True}
    if "variants" in record:
        slim["variants"] = {name: _only(scores, accuracies) for name, scores in record["variants"].items()}
    if "constant" in record:
        slim["constant"] = _only(record["constant"], tests)
    if recorded_metrics(record):
        values = {name: _only(by_split, tests) for name, by_split in record["metrics"]["values"].items()}
        # Tables know that a domain had too few labels by a variant that has other scores, and no test score.
        for variant in variants_of(record, len(domains) - len(held_out)) if is_last else ():
            if variant.labels and values.get(variant.name) == {}:
                values[variant.name] = _only(
                    record["metrics"]["values"][variant.name], (split_name(d, OUT) for d in domains)
                )
        slim["metrics"] = record["metrics"] | {"values": values}
    return slim


def _only(values: Record, keys: Iterable[str]) -> Record:
    return {key: values[key] for key in keys if key in values}


def without_slim_twins(runs: Sequence[RunScores]) -> list[RunScores]:
    """A slim run or evaluation gives way to its whole self."""

    def identity(run: RunScores) -> tuple[object, ...]:
        return Path(run.path).name, run.key, str(run.outcome), run.finished

    whole = {identity(run) for run in runs if not run.slim} if any(run.slim for run in runs) else ()
    return [run for run in runs if not (run.slim and identity(run) in whole)]


def refuse_slim(runs: Iterable[RunScores], wanted: str) -> None:
    if slim := next((run for run in runs if run.slim), None):
        raise InputError(
            f"{wanted} needs records that the slim pack {slim.slim} leaves out; give the sweep's folder, or a pack "
            "that was written without --slim"
        )
