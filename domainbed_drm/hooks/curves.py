"""Hooks that send each record's numbers to TensorBoard or to Weights & Biases."""

import os
import secrets
import sys
from collections.abc import Mapping
from typing import Any

from domainbed_drm.algorithms.base import Trainable
from domainbed_drm.core.errors import InputError, describe, import_extra
from domainbed_drm.core.spec.identity import PLACE
from domainbed_drm.core.store.files import read_json, write_json
from domainbed_drm.core.store.records import FORMAT_VERSION, Record, with_metrics_by_name
from domainbed_drm.core.variants import variants_of
from domainbed_drm.hooks.base import Hook
from domainbed_drm.runtime.run_view import RunView

_NO_CURVES = ("step", "start", "format_version", "n_parameters", "inference_time")
_FINISHED, _FAILED, _STOPPED = 0, 1, 255  # the last is wandb's own exit code for an interrupted run


def curve_points(record: Record) -> dict[str, float]:
    """The algorithm's own numbers, and those of the variants that the tables show as VARIANT/KEY."""
    record = with_metrics_by_name(record)
    points = {key: value for key, value in record.items() if key not in _NO_CURVES}
    for variant in variants_of(record, len(record["domains"]) - len(record["args"]["test_envs"])):
        if variant.shown:
            points |= {
                f"{variant.name}/{key}": value for key, value in record["variants"].get(variant.name, {}).items()
            }
    return {key: value for key, value in points.items() if type(value) in (int, float)}


class _Logger(Hook):
    """Its connection opens at the first record that it sees, and is no part of a checkpoint."""

    MODULE: str
    EXTRA: str

    def __init__(self, algorithm: Trainable, hparams: Mapping[str, Any]):
        super().__init__(algorithm, hparams)
        self.library = import_extra(self.MODULE, self.EXTRA)
        self.connection: Any = None


class TensorBoard(_Logger):
    """Writes curves for TensorBoard into the run's folder."""

    MODULE, EXTRA = "torch.utils.tensorboard", "tensorboard"

    def on_record(self, run: RunView, record: Record) -> None:
        if self.connection is None:
            # purge_step hides the points that a killed run wrote after its last checkpoint.
            self.connection = self.library.SummaryWriter(run.output_dir / "tensorboard", purge_step=record["step"])
        for name, value in curve_points(record).items():
            self.connection.add_scalar(name, value, record["step"])
        self.connection.flush()

    def close(self) -> None:
        if self.connection is not None:
            self.connection.close()


class WeightsAndBiases(_Logger):
    """Sends curves to Weights & Biases, under the settings in its environment variables."""

    MODULE = EXTRA = "wandb"

    def __init__(self, algorithm: Trainable, hparams: Mapping[str, Any]):
        super().__init__(algorithm, hparams)
        self.has_last_record = False
        if self.library.run is None:  # else the caller's own run shows that it works
            self._check_login()

    def on_record(self, run: RunView, record: Record) -> None:
        if self.connection is None:
            self.connection = self._connect(run, record)
        self.connection.log(curve_points(record), step=record["step"], commit=True)
        self.has_last_record = run.step == run.total_steps

    def close(self) -> None:
        if self.connection is not None:
            unfinished = _STOPPED if sys.exception() is None else _FAILED
            self.connection.finish(exit_code=_FINISHED if self.has_last_record else unfinished)

    def _check_login(self) -> None:
        """A sweep builds each hook before it starts any job, and a job has no terminal to ask for a key in."""
        wandb, had_service = self.library, "WANDB_SERVICE" in os.environ
        try:
            is_ready = wandb.setup().settings.mode in ("offline", "dryrun", "disabled") or wandb.login(prompt=False)
            fault = "" if is_ready else "it has no API key"
        except wandb.Error as error:
            fault = describe(error)
        finally:
            if not had_service:
                wandb.teardown()  # or jobs would inherit the address of a service on this machine
        if fault:
            raise InputError(f"wandb can't log in ({fault}). Run `wandb login`, or set WANDB_MODE=offline")

    def _connect(self, run: RunView, record: Record) -> Any:
        file, args = run.output_dir / "wandb.json", record["args"]
        stored = read_json(file) or {"format_version": FORMAT_VERSION, "id": secrets.token_hex(8)}
        write_json(file, stored)  # a resumed run goes on under the same id
        held_out = "+".join(record["domains"][domain] for domain in args["test_envs"])
        return self.library.init(
            id=stored["id"],
            resume="allow",
            reinit="create_new",
            dir=run.output_dir,
            project=os.environ.get("WANDB_PROJECT", "domainbed-drm"),
            group=f"{args['algorithm']} on {args['dataset']}",
            name=f"{args['algorithm']}, {held_out} held out, draw {args['hparams_seed']}, trial {args['trial_seed']}",
            config={name: args[name] for name in PLACE} | record["hparams"],
            settings=self.library.Settings(silent=True, console="off"),
        )
