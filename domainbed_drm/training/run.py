"""One run, from its spec to its `done` file."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

import torch

from domainbed_drm import __version__
from domainbed_drm.errors import InputError, describe, log
from domainbed_drm.files import remove_partials
from domainbed_drm.networks.backbone import Backbone
from domainbed_drm.plugins import plugin_digests
from domainbed_drm.processes import StopRequest, keep_freed_memory, usable_cores
from domainbed_drm.randomness import get_streams, seed_everything, set_streams
from domainbed_drm.records import FORMAT_VERSION, Record, append_record
from domainbed_drm.registry import ALGORITHMS
from domainbed_drm.run_folder import RunFolder
from domainbed_drm.settings import run_id
from domainbed_drm.spec import RunSpec
from domainbed_drm.training import report
from domainbed_drm.training.checkpoint import Position, load_checkpoint, save_checkpoint
from domainbed_drm.training.data import open_data
from domainbed_drm.training.device import choose_device, peak_memory_gb, torch_settings, wait_for
from domainbed_drm.training.evaluation import Evaluator, Interrupted
from domainbed_drm.training.features import feature_domains
from domainbed_drm.training.image_cache import attach_pixels, is_cacheable
from domainbed_drm.training.loader import Loader
from domainbed_drm.training.model_file import write_model_file
from domainbed_drm.training.numerics import compile_encoders, set_precision
from domainbed_drm.training.sampling import training_batches
from domainbed_drm.training.state import cpu_copy
from domainbed_drm.training.tensor_files import Unreadable
from domainbed_drm.warm import keep_warm

MOST_LOADER_WORKERS = 8
TRIAL_STEPS = 8  # enough for methods that take turns, as DANN does


class Run:
    """Entering it builds the data and the algorithm, and writes nothing in the run's folder. `train` does the rest."""

    def __init__(self, spec: RunSpec, cores: int | None = None, *, check_images: bool = False):
        self.spec = spec = spec.resolved()
        self.args = spec.args()
        self.check_images = check_images
        self.folder = RunFolder(Path(spec.output_dir))
        self.hparams = spec.space().for_run(spec.hparams_seed, spec.trial_seed)
        self.device = choose_device(spec.device)
        self.cores = cores or torch.get_num_threads()
        self.plugins = plugin_digests(spec.algorithm, spec.dataset)

    def __enter__(self) -> Self:
        spec = self.spec
        keep_freed_memory()
        with ExitStack() as stack:
            stack.enter_context(keep_warm())
            stack.enter_context(torch_settings(self.device))
            torch.set_num_threads(self.cores)
            seed_everything(spec.seed)
            self.data = open_data(spec, self.hparams)
            if self.check_images:
                self.data.check_images()
            workers = min(self.cores, MOST_LOADER_WORKERS) if spec.loader_workers is None else spec.loader_workers
            self._use_caches(workers)
            self.loader = stack.enter_context(closing(Loader(self.data.domains, self.device, workers)))
            # A light network gains little from threads, and on one its rounding is the same on any share of cores.
            self.is_light = Backbone.of(self.hparams, self.data.input_shape).is_light
            torch.set_num_threads(1 if self.is_light else self.cores)
            self._first_streams = get_streams()
            self.compiled = spec.compile and self._compiles()
            self.algorithm = self._new_algorithm(self.compiled)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def train(self, stop: StopRequest, on_record: Callable[[str, int], None] = lambda line, steps: None) -> bool:
        """Train from the checkpoint, if any. False if told to stop. The caller holds the folder's claim."""
        spec = self.spec
        self.position = position = self._resume() or self._begin()
        evaluator = Evaluator(spec, self.algorithm, self.data, self.loader, self.is_light, stop)
        batches = self._batches(range(position.steps_done, spec.steps))
        self._clock = last_save = time.perf_counter()
        try:
            while position.steps_recorded < spec.steps:
                if stop:
                    raise Interrupted
                if not self._record_is_due():
                    position.add(self._update(self.algorithm, next(batches)))
                    position.steps_done += 1
                    continue
                on_record(self._record(evaluator), position.steps_done)
                if position.steps_done < spec.steps and time.perf_counter() - last_save >= spec.save_interval:
                    self._save()
                    last_save = time.perf_counter()
                self._lap()
        except Interrupted:
            if not self._record_is_due():
                position.step_seconds += self._lap()
            self._save()
            self.folder.write_progress(position.steps_done, position.total_seconds)
            return False
        self._save_model("model.pkl", self._snapshot())
        if position.best_model:
            self._save_model("model_best.pkl", position.best_model)
        self.folder.mark_done()
        return True

    def _use_caches(self, workers: int) -> None:
        spec, data = self.spec, self.data
        if data.frozen or (spec.image_cache_gb and any(map(is_cacheable, data.domains))):
            with closing(Loader(data.domains, self.device, workers)) as images:
                if data.frozen:
                    data.domains = [*feature_domains(images, data.frozen, spec.cache_path)]
                else:
                    attach_pixels(images, spec.cache_path, spec.image_cache_gb)

    def _compiles(self) -> bool:
        """Tried on a model that is thrown away, so that a failure leaves no half-made step."""
        try:
            trial = self._new_algorithm(compiled=True)
            for batch in self._batches(range(TRIAL_STEPS)):
                self._update(trial, batch)
        except (InputError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            log.warning("%s can't be compiled, and runs eagerly: %s", self.spec.algorithm, describe(error))
            return False
        return True

    def _update(self, algorithm: Any, batch: tuple[Any, Any]) -> dict[str, Any]:
        if self.spec.compile:
            torch.compiler.cudagraph_mark_step_begin()
        return algorithm.update(*batch)

    def _new_algorithm(self, compiled: bool) -> Any:
        set_streams(self._first_streams)
        cls, data = ALGORITHMS[self.spec.algorithm], self.data
        algorithm = cls(data.input_shape, len(data.classes), len(self.spec.sources), copy.deepcopy(self.hparams))
        algorithm.to(self.device)
        set_precision(algorithm, self.spec.precision)
        if compiled:
            shapes = (self.spec.algorithm, data.input_shape, self.hparams["batch_size"], len(self.spec.sources))
            compile_encoders(algorithm, self.device, shapes)
        return algorithm

    @property
    def _resumable(self) -> bool:
        return getattr(self.algorithm, "RESUMABLE", True)

    def _resume(self) -> Position | None:
        folder = self.folder
        remove_partials(folder.path)
        folder.clear_failure()
        header = folder.header()
        if header and not self._resumable:
            log.warning(
                "%s starts again from step 0: %s may keep state that we can't save", folder.path, self.spec.algorithm
            )
        if not (header and self._resumable and folder.checkpoint.exists()):
            return None
        if header["plugins"] != self.plugins:
            log.warning("%s resumes with a plugin that has changed since the run began", folder.path)
        try:
            position = load_checkpoint(folder, run_id(self.args), self.algorithm)
        except Unreadable as error:
            log.warning("the checkpoint %s is damaged (%s); the run starts again", folder.checkpoint, error)
            self.algorithm = self._new_algorithm(self.compiled)
            return None
        if position.threads <= usable_cores():
            torch.set_num_threads(position.threads)  # sums are rounded alike only on as many threads
        self.args["eval"] = position.eval
        self._log(f"Resuming after {position.steps_done:,} steps.")
        return position

    def _begin(self) -> Position:
        self.folder.write_header(self.args, self.plugins)
        self.folder.checkpoint.unlink(missing_ok=True)
        self.folder.results.write_bytes(b"")
        self.folder.err_log.touch()
        self.folder.write_progress(0, 0.0)
        self._log(report.domains_table(self.spec, self.data.splits))
        return Position(self.spec.eval, torch.get_num_threads())

    def _batches(self, steps: range) -> Iterator[tuple[Any, Any]]:
        """The arguments of each step's `update`."""
        spec, hparams = self.spec, self.hparams
        splits = [self.data.split(domain, "in") for domain in spec.sources]
        adapting = spec.task == "domain_adaptation"
        splits += [split for split in self.data.splits if adapting and split.part == "uda"]
        balanced = hparams.get("class_balanced", False)
        for batches in training_batches(self.loader, splits, hparams["batch_size"], balanced, spec.seed, steps):
            labelled, unlabelled = batches[: len(spec.sources)], batches[len(spec.sources) :]
            yield labelled, [x for x, _ in unlabelled] if adapting else None

    def _record_is_due(self) -> bool:
        done = self.position.steps_done
        is_checkpoint = (done - 1) % self.spec.checkpoint_freq == 0 or done == self.spec.steps
        return is_checkpoint and done > self.position.steps_recorded

    def _lap(self) -> float:
        wait_for(self.device)
        previous, self._clock = self._clock, time.perf_counter()
        self.position.total_seconds += self._clock - previous
        return self._clock - previous

    def _record(self, evaluator: Evaluator) -> str:
        """Evaluate and write a record. Returns the line that sums it up."""
        spec, position = self.spec, self.position
        step = position.steps_done - 1
        position.step_seconds += self._lap()
        if not position.calibrated:
            evaluator.calibrate(step)
            position.calibrated = True
        scores, improved = evaluator.evaluate(step, position.eval, position.best_validation)

        metrics = position.means()
        position.diverged |= not all(map(math.isfinite, metrics.values()))
        smallest = min(len(split) for split in self.data.splits if split.part == "in")
        record: Record = metrics | scores
        record |= {
            "format_version": FORMAT_VERSION,
            "args": self.args,
            "hparams": self.hparams,
            "domains": spec.info.domains,
            "step": step,
            "epoch": step / (smallest / self.hparams["batch_size"]),
            "step_time": position.step_seconds / (position.steps_done - position.steps_recorded),
            "mem_gb": peak_memory_gb(self.device),
            "diverged": position.diverged,
            "compiled": self.compiled,
            "plugins": self.plugins,
            "versions": {"domainbed_drm": __version__, "torch": str(torch.__version__)},
        }
        append_record(self.folder.results, record)

        position.best_validation |= improved
        position.steps_recorded, position.calibrated = position.steps_done, False
        position.sums, position.counts, position.step_seconds = {}, {}, 0.0
        if spec.save_best_model and "" in improved:
            position.best_model = self._snapshot()
        if spec.save_model_every_checkpoint:
            self._save_model(f"model_step{step}.pkl", self._snapshot())
        self._lap()
        self.folder.write_progress(position.steps_done, position.total_seconds)
        line = report.checkpoint_line(spec, metrics | scores, step, list(metrics))
        self._log(line)
        return line

    def _save(self) -> None:
        if self._resumable:
            save_checkpoint(self.folder, run_id(self.args), self.algorithm, self.position)

    def _snapshot(self) -> dict[str, Any]:
        return {"step": self.position.steps_done - 1, "model_dict": cpu_copy(self.algorithm.state_dict())}

    def _save_model(self, name: str, snapshot: dict[str, Any]) -> None:
        if not self.spec.skip_model_save:
            write_model_file(self.folder.path / name, snapshot, self.spec, self.args, self.hparams, self.data)

    def _log(self, text: str) -> None:
        with self.folder.out_log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(text, file=file)
