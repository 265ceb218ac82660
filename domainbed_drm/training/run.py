"""One run, from its spec to its `done` file."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

import torch

from domainbed_drm.algorithms.base import Minibatches, Trainable, Unlabeled
from domainbed_drm.algorithms.building import trainable
from domainbed_drm.core.errors import abridged, log
from domainbed_drm.core.plugins.loading import plugin_digests
from domainbed_drm.core.plugins.other_code import changed_code, refuse_other_code
from domainbed_drm.core.processes import StopRequest, keep_freed_memory
from domainbed_drm.core.registry import ALGORITHMS, HOOKS
from domainbed_drm.core.run_folder import RunFolder
from domainbed_drm.core.spec.identity import run_id
from domainbed_drm.core.spec.run_spec import RunSpec
from domainbed_drm.core.store.files import remove_partials
from domainbed_drm.core.store.records import Record, accuracy_key
from domainbed_drm.core.warm import keep_warm
from domainbed_drm.networks.backbone import Backbone
from domainbed_drm.networks.pretrained import refuse_partial_patches
from domainbed_drm.runtime.device import choose_device, peak_memory_gb, torch_settings, wait_for
from domainbed_drm.runtime.fingerprints import checksum
from domainbed_drm.runtime.module_state import Stateful
from domainbed_drm.runtime.randomness import get_streams, seed_everything, set_streams
from domainbed_drm.runtime.run_view import DataAccess, RunView
from domainbed_drm.runtime.tensor_files import Unreadable
from domainbed_drm.training.batches.preparing import prepare_data
from domainbed_drm.training.batches.run_data import copy_on_disk, refuse_other_copy
from domainbed_drm.training.batches.sampling import update_arguments, whole_sources
from domainbed_drm.training.checkpoint import ProcessState, load_checkpoint, save_checkpoint
from domainbed_drm.training.evaluation.evaluator import Evaluator
from domainbed_drm.training.evaluation.split_reader import Interrupted, SplitReader, eval_batch_size
from domainbed_drm.training.forecast import Forecast
from domainbed_drm.training.hook_runner import HookRunner
from domainbed_drm.training.learner import TRIAL_STEPS, Learner, blueprint_of, can_compile
from domainbed_drm.training.model_keeper import ModelKeeper
from domainbed_drm.training.recorder import Meter, Recorder
from domainbed_drm.training.run_log import checkpoint_line, domains_table


class Run:
    """Entering it builds the data and the parts, and writes nothing in the run's folder. `train` does the rest."""

    def __init__(self, spec: RunSpec, cores: int | None = None, *, check_images: bool = False):
        self.spec = spec = spec.resolved()
        self.args = spec.args()
        self.check_images = check_images
        self.folder = RunFolder(Path(spec.output_dir))
        self.hparams = spec.space().for_run(spec.hparams_seed, spec.trial_seed)
        self.views = trainable(ALGORITHMS[spec.algorithm]).VIEWS
        self.device = choose_device(spec.device)
        self.cores = cores or torch.get_num_threads()
        self.plugins = plugin_digests(spec)

    def __enter__(self) -> Self:
        keep_freed_memory()
        with ExitStack() as stack:
            stack.enter_context(keep_warm())
            stack.enter_context(torch_settings(self.device))
            self.data, self.loader = prepare_data(
                self.spec, self.hparams, self.device, self.cores, check_images=self.check_images, views=self.views
            )
            stack.callback(self.loader.close)
            self.backbone = Backbone.of(self.hparams, self.data.sample_shape).name
            if self.hparams.get("backbone") == "cnn":  # the default for small inputs, also where they are no images
                self.hparams["backbone"] = self.backbone
            self.copy = copy_on_disk(self.spec)
            self._first_streams = get_streams()
            may_compile = self.spec.compile and not self.spec.fits_once
            self.compiled = may_compile and can_compile(
                self.spec.algorithm, partial(self._new_learner, True), self.batches(range(TRIAL_STEPS))
            )
            self._build_parts()
            stack.callback(lambda: self.hooks.close())  # a failed resume builds them anew
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def algorithm(self) -> Trainable:
        return self.learner.algorithm

    @property
    def is_paused(self) -> bool:
        return self.spec.pauses_after(self.recorder.steps_recorded)

    def batches(self, steps: range, views: int | None = None) -> Iterator[tuple[Minibatches, Unlabeled]]:
        return update_arguments(self.spec, self.hparams, self.data, self.loader, steps, views or self.views)

    def work(self, stop: StopRequest, at_full_size: Callable[[], None]) -> bool:
        def on_record(line: str, steps_done: int) -> None:
            # A method that takes turns, as DANN does, needs far less memory in its first steps.
            if self.learner.steps_here >= TRIAL_STEPS or steps_done >= self.spec.steps:
                at_full_size()

        return self.train(stop, on_record)

    def train(self, stop: StopRequest, on_record: Callable[[str, int], None] = lambda line, steps: None) -> bool:
        """Train from the checkpoint, if any. False if it stopped or paused. The caller holds the folder's claim."""
        refuse_other_copy(self.spec, self.folder.data_of_work(), self.folder.path)
        refuse_other_code({self.folder: changed_code(self.folder, self.spec, self.plugins)}, self.folder.path)
        if not self._resume():
            self._begin()
        learner, recorder, total = self.learner, self.recorder, self.spec.record_steps[-1] + 1
        batches = self.batches(range(learner.steps_done, total))
        self.meter.start()
        last_save = time.perf_counter()
        try:
            while recorder.steps_recorded < total:
                if stop or self.is_paused:
                    raise Interrupted
                if not recorder.is_due(learner.steps_done):
                    self._learn(batches)
                    continue
                line, is_last = self._record(stop)
                on_record(line, learner.steps_done)
                if is_last:
                    break
                if time.perf_counter() - last_save >= self.spec.save_interval:
                    self._save()
                    last_save = time.perf_counter()
                self.meter.lap(of_steps=False)
        except Interrupted:
            self.meter.lap(of_steps=not recorder.is_due(learner.steps_done))
            self._save()
            self._write_progress()
            return False
        self.folder.mark_done()
        return True

    def _learn(self, batches: Iterator[tuple[Minibatches, Unlabeled]]) -> None:
        """One step, or the one fit."""
        if self.algorithm.FITS_ONCE:
            self.meter.add(self.learner.fit(whole_sources(self.spec, self.data, self.loader)))
        else:
            self.meter.add(self.learner.step(*next(batches)))
        is_before_record = self.recorder.is_due(self.learner.steps_done)
        if is_before_record:
            wait_for(self.device)
            self._announce_early_end()
        seconds = self.meter.lap(of_steps=True)
        self.hooks.after_step(is_before_record=is_before_record)
        self.forecast.add_step(seconds + self.meter.lap(of_steps=False))  # step_time is the algorithm's own
        if self.forecast.is_due():
            self._write_progress()

    def _write_progress(self) -> None:
        self.folder.write_progress(self.learner.steps_done, self.meter.total_seconds, self.forecast.report())

    def _announce_early_end(self) -> None:
        """A hook may wait for the last step, as SWAD does."""
        if self.evaluator.is_last_step:
            self.learner.view.total_steps = self.learner.steps_done

    def _record(self, stop: StopRequest) -> tuple[str, bool]:
        """Evaluate and write a record. Returns the line that sums it up, and whether the run ends with it."""
        self._announce_early_end()  # also after a resume
        steps_done, models = self.learner.steps_done, self.hooks.models()
        evaluation = self.evaluator.evaluate(models, stop)
        for earlier in self.recorder.add_to_earlier(evaluation.of_earlier_steps):
            if accuracy_key(self.spec.test_envs[0], "in") in earlier:  # the log has no variant's scores
                self.folder.log(checkpoint_line(self.spec, earlier, ()))
        metrics, seconds = self.meter.take_means()
        health = {"diverged": self.meter.diverged, "mem_gb": peak_memory_gb(self.device)}
        record = self.recorder.write(steps_done, seconds, metrics | evaluation.fields | health | self.hooks.caveats())
        self.models.after_record(record["step"], {"": self.algorithm} | dict(models), evaluation)
        self.hooks.on_record(record)
        self.forecast.add_record(self.meter.lap(of_steps=False))
        self._write_progress()
        line = checkpoint_line(self.spec, metrics | evaluation.fields | {"step": record["step"]}, metrics)
        self.folder.log(line)
        return line, evaluation.is_last

    def _new_learner(self, compiled: bool) -> Learner:
        spec = self.spec
        set_streams(self._first_streams)
        blueprint = blueprint_of(spec, self.hparams, self.data)
        access = DataAccess(self._validation_loss, partial(self.batches, views=1))
        learner = Learner(blueprint, self.device, spec.precision, compiled, self.folder.path, access)
        if spec.shared_start:
            seed_everything(spec.seed)  # from here on, each draw goes its own way
        return learner

    def _build_parts(self) -> None:
        spec, hparams, data = self.spec, self.hparams, self.data
        self.learner = self._new_learner(self.compiled)
        refuse_partial_patches(self.algorithm, data.input_shape)
        self.evaluator = Evaluator(spec, hparams, data, self.loader, self.learner)
        self.hooks = HookRunner({name: HOOKS[name] for name in spec.hooks}, self.learner.view, hparams, spec.seed)
        self.meter, self.forecast = Meter(), Forecast(spec.record_steps)
        self.models = ModelKeeper(spec, self.args, hparams, data, self.algorithm, self.evaluator.sources)
        facts: Record = {"args": self.args, "compiled": self.compiled, "plugins": self.plugins}
        if "backbone" in hparams and ":" not in spec.algorithm and (data.frozen or not spec.fits_once):
            facts["backbone"] = self.backbone
        if self.copy:
            facts["data"] = self.copy
        if spec.shared_start and not spec.fits_once:
            facts["start"] = checksum(list(self.algorithm.parameters()))  # runs may be averaged only if it is equal
        self.recorder = Recorder(spec, hparams, data, facts)

    def _parts(self) -> dict[str, Stateful]:
        return {
            "learner": self.learner,
            "hooks": self.hooks,
            "meter": self.meter,
            "evaluator": self.evaluator,
            "models": self.models,
            "recorder": self.recorder,
            "process": ProcessState(),
        }

    def _validation_loss(self, view: RunView, augmented: bool) -> float:
        size = eval_batch_size(view.algorithm, self.data, self.device)
        reader = SplitReader(self.spec, self.data, self.loader, size, view.step - 1, augmented=augmented)
        return reader.validation_loss(view.algorithm)

    def _begin(self) -> None:
        self.folder.start_anew(self.args, self.plugins, self.copy)
        self.folder.log(domains_table(self.spec, self.data.splits))

    def _save(self) -> None:
        if self.algorithm.RESUMABLE:
            save_checkpoint(self.folder.checkpoint, run_id(self.args), self._parts())

    def _resume(self) -> bool:
        folder, name = self.folder, self.spec.algorithm
        remove_partials(folder.path)
        folder.clear_failure()
        folder.revive()
        header = folder.header()
        if header and not self.algorithm.RESUMABLE and not self.spec.fits_once:
            log.warning("%s starts again from step 0: %s may keep state that we can't save", folder.path, name)
        if not (header and self.algorithm.RESUMABLE and folder.checkpoint.exists()):
            return False
        try:
            load_checkpoint(folder.checkpoint, run_id(self.args), self._parts())
            if lost := abridged(self.learner.lost + self.hooks.lost, 3):  # going on would give other numbers
                raise Unreadable(f"it lacks {lost} of {name}, which a buffer would keep")
        except Unreadable as error:
            log.warning("the checkpoint %s is damaged or unusable (%s); the run starts again", folder.checkpoint, error)
            self._build_parts()
            return False
        self.args["eval"] = self.evaluator.mode
        folder.log(f"Resuming after {self.learner.steps_done:,} steps.")
        return True
