"""What can be checked before any job starts."""

import math
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from domainbed_drm.core.errors import InputError, abridged, counted, describe, log
from domainbed_drm.core.hparams import BACKBONE_HPARAMS
from domainbed_drm.core.plugins.loading import plugin_digests
from domainbed_drm.core.plugins.other_code import changed_code
from domainbed_drm.core.registry import ALGORITHMS, LOGGING_HOOKS
from domainbed_drm.core.run_folder import RunFolder
from domainbed_drm.core.spec.identity import add_ons_of, setting_of
from domainbed_drm.core.spec.run_spec import EVAL_MODES, RunSpec
from domainbed_drm.core.store.files import digest_of
from domainbed_drm.sweep.planning.jobs import Job, distinct_specs, one_of_each_kind
from domainbed_drm.sweep.state.sweep_folder import SweepFolder

_LARGE_ENCODER = 10_000_000  # bytes; the CNN has 1.5 million, and ResNet-18 has 45


def refuse_renamed_data(sweep: SweepFolder, jobs: Sequence[Job]) -> None:
    earlier = sweep.dataset_digests()
    for name, shared in {job.dataset: job.shared for job in jobs}.items():
        if earlier.get(name, shared.info.digest) != shared.info.digest:
            raise InputError(
                f"{sweep.path} holds runs on a different dataset named {name!r}: its samples, classes or domains "
                f"aren't those of {shared.dataset}. Choose another --output_dir"
            )


def refuse_other_copies(sweep: SweepFolder, jobs: Sequence[Job]) -> None:
    """Each of the sweep's runs was checked in this way, so one of them speaks for all."""
    planned = sweep.planned_jobs()
    for name, shared in {job.dataset: job.shared for job in jobs}.items():
        recorded = (sweep.run(job.id).data_of_work() for job in planned.values() if job.dataset == name)
        if earlier := next(filter(None, recorded), None):
            from domainbed_drm.training.batches.run_data import refuse_other_copy

            refuse_other_copy(shared, earlier, f"the sweep in {sweep.path}")


def runs_of_other_code(sweep: SweepFolder, jobs: Sequence[Job]) -> Iterator[tuple[RunFolder, RunSpec, list[str]]]:
    """With what has changed. They include the runs that would share a row with these jobs, as of another trial."""
    specs = [spec for spec in distinct_specs(jobs) if not spec.finished_run]
    rows = {_row_of(spec.args()): (spec, plugin_digests(spec)) for spec in specs}
    names = {(spec.info.name, spec.algorithm) for spec in specs}
    planned = {job.id: job for job in jobs} | sweep.planned_jobs()
    has_plugins = any(now for _, now in rows.values())
    begun = [planned[path.name] for path in sorted(sweep.path.glob("*")) if path.name in planned]
    for folder in (sweep.run(job.id) for job in begun if (job.dataset, job.algorithm) in names):
        header = folder.header()
        if header and (has_plugins or header["plugins"]) and (row := rows.get(_row_of(header["args"]))):
            spec, now = row
            if header["plugins"] != now and (changes := changed_code(folder, spec, now)):
                yield folder, spec, changes


def _row_of(args: Mapping[str, Any]) -> str:
    return digest_of([args["dataset"], args["algorithm"], setting_of(args), add_ons_of(args)])


def warn_of_finished_runs(finished: Sequence[Job]) -> None:
    """Finished runs are kept even where this launch would have made them otherwise, so say when it would."""
    narrower, without_model, changed = 0, 0, Counter[str]()
    current = {id(spec): plugin_digests(spec) for spec in distinct_specs(finished)}
    for job in finished:
        folder = job.folder
        if header := folder.header():
            args, then, now = header["args"], header["plugins"], current[id(job.shared)]
            narrower += EVAL_MODES.index(args["eval"]) < EVAL_MODES.index(job.shared.eval)
            without_model += bool(job.shared.save_best_model) and not args["save_best_model"]
            changed.update(name for name in then.keys() & now if name.startswith("metric:") and then[name] != now[name])
    if narrower:
        log.warning(
            "%s used a narrower --eval, and lack scores that --eval %s asks for. To get them, use another --output_dir",
            counted(narrower, "finished run"),
            finished[0].shared.eval,
        )
    if without_model:
        log.warning("%s kept no model_best.pkl", counted(without_model, "finished run"))
    if changed:
        log.warning(
            "%s recorded another version of %s. Give the new one a name of its own, and add it with sweep evaluate",
            counted(max(changed.values()), "finished run"),
            abridged(list(changed)),
        )


class Preflight:
    """Opens each dataset and builds each backbone once. That also fetches weights before workers race for them."""

    def __init__(self, jobs: Sequence[Job], *, fetch_weights: bool):
        self.jobs, self.fetch_weights = jobs, fetch_weights
        self._encoder_bytes: dict[object, int] = {}
        self._kinds = one_of_each_kind(jobs)

    def checks(self) -> Iterator[Callable[[], None]]:
        for needs, job in {_needs(job.shared): job for job in self._kinds}.items():
            yield partial(self._check, needs, job.spec)
        for job in self._kinds:
            cls = _class_of(job.shared)
            may_not_fit = job.shared.adapters or job.shared.hooks or cls.READS_BLOCKS or cls.VIEWS != 1
            if (may_not_fit or job.shared.fits_once) and _needs(job.shared) in self._encoder_bytes:
                yield partial(self._check_method, job.spec)

    @staticmethod
    def _check_method(spec: RunSpec) -> None:
        from domainbed_drm.training.readiness import check_method

        try:
            check_method(spec)
        except Exception as error:
            add_ons = "".join(f" with {name}" for name in (*spec.hooks, *spec.adapters))
            raise InputError(f"can't build {spec.algorithm}{add_ons}: {describe(error)}") from error

    def _check(self, needs: object, spec: RunSpec) -> None:
        from domainbed_drm.training.readiness import check_held_out, check_readiness

        try:
            self._encoder_bytes[needs] = check_readiness(spec, fetch_weights=self.fetch_weights)
            check_held_out(spec, {job.test_envs for job in self.jobs if job.dataset == spec.info.name})
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"can't open the dataset {spec.info.name}: {describe(error)}") from error

    def precision_note(self, has_bf16: bool | None) -> str:
        """Where a large encoder trains, and the launcher knows its hardware."""
        specs = [job.shared for job in self._kinds if not job.shared.fits_once]
        precisions = {spec.precision for spec in specs if self._encoder_bytes.get(_needs(spec), 0) >= _LARGE_ENCODER}
        if has_bf16 and precisions - {"bf16"}:
            return "\nThis hardware has bf16, so --precision bf16 should be much faster. It rounds differently."
        if has_bf16 is False and "bf16" in precisions:
            log.warning("this hardware only emulates bf16, so --precision bf16 will be slower than fp32")
        return ""

    def disk_note(self, output_dir: Path, halving: bool = False) -> str:
        """How much the jobs' models will take, going by the size of their encoders."""
        total, counts = 0, Counter(id(job.shared) for job in self.jobs)
        for spec in (job.shared for job in self._kinds):
            if spec.fits_once or _needs(spec) not in self._encoder_bytes:
                continue
            every = math.ceil((spec.steps - 1) / spec.checkpoint_freq) + 1 if spec.save_model_every_checkpoint else 0
            models = 1 + len([name for name in spec.hooks if name not in LOGGING_HOOKS])
            files = 0 if spec.skip_model_save else models * (1 + spec.keeps_best_model + every)
            files += spec.keeps_best_model * _class_of(spec).RECOMMENDED_VARIANTS
            if halving:  # a checkpoint holds as much as the model files, and Adam's two moments
                files = max(files, models) + 2
            encoders = len(spec.info.domains) - 1 if _class_of(spec).ENCODER_PER_DOMAIN else 1
            total += counts[id(spec)] * files * encoders * self._encoder_bytes[_needs(spec)]
        if not total:
            return ""
        existing = next(path for path in (output_dir, *output_dir.absolute().parents) if path.exists())
        if total > (free := shutil.disk_usage(existing).free):
            log.warning("the models won't fit: %s has only %s free", existing, size_text(free))
        if halving:
            return f"Their models, and the checkpoints of stopped draws, will take up to {size_text(total)} of disk."
        advice = "--skip_model_save writes none, and sweep trim later removes those that no table selects"
        return f"Their models will take about {size_text(total)} of disk; {advice}."


def _class_of(spec: RunSpec) -> Any:
    from domainbed_drm.algorithms.building import trainable

    return trainable(ALGORITHMS[spec.algorithm])


def _needs(spec: RunSpec) -> object:
    return spec.dataset, *(spec.hparams.get(name) for name in BACKBONE_HPARAMS)


def size_text(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
