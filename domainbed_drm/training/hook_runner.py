"""Calls a run's hooks, and sees to it that they leave the algorithm's own numbers as they are."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import nn

from domainbed_drm.algorithms.base import Predictor
from domainbed_drm.core.errors import InputError, abridged
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.records import Record
from domainbed_drm.core.seeding import seed_hash
from domainbed_drm.hooks.base import Hook
from domainbed_drm.runtime.fingerprints import differences, fingerprints
from domainbed_drm.runtime.module_state import capture, device_of, restore
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.runtime.run_view import RunView


class HookRunner:
    def __init__(self, classes: Mapping[str, type[Hook]], view: RunView, hparams: Hparams, seed: int):
        self.view, self.seed = view, seed
        self.hooks: dict[str, Hook] = {}
        for name, cls in classes.items():
            with self._apart(name, "init"):
                self.hooks[name] = cls(view.algorithm, copy.deepcopy(hparams)).to(device_of(view.algorithm))

    def after_step(self, *, thorough: bool) -> None:
        for name, hook in self.hooks.items():
            with self._apart(name, "after_step", thorough):
                hook.after_step(self.view)

    def models(self) -> list[tuple[str, Predictor]]:
        offered: list[tuple[str, Predictor]] = []
        for name, hook in self.hooks.items():
            with self._apart(name, "models"):
                offered += hook.models().items()
        return offered

    def on_record(self, record: Record) -> None:
        for name, hook in self.hooks.items():
            with self._apart(name, "on_record"):
                hook.on_record(self.view, copy.deepcopy(record))

    def state_dict(self) -> dict[str, Any]:
        return {name: capture(hook) for name, hook in self.hooks.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, hook in self.hooks.items():
            restore(hook, state[name])

    @contextmanager
    def _apart(self, name: str, moment: str, thorough: bool = True) -> Iterator[None]:
        """On random streams of its own. Reading all weights would slow a step, so most only get a quick look."""
        algorithm = self.view.algorithm
        look = fingerprints if thorough else _edit_counts
        modes = [(module, module.training) for module in algorithm.modules()]
        before = look(algorithm)
        with side_stream(seed_hash(self.seed, self.view.step, name, moment)):
            yield
        for module, mode in modes:
            if module.training != mode:
                module.training = mode
        if changed := differences(before, look(algorithm)):
            raise InputError(
                f"the hook {name} changed the algorithm's {abridged(changed, 3)} in {moment}. A hook must leave the "
                "algorithm as it is, and can work on a copy.deepcopy of it"
            )


def _edit_counts(algorithm: nn.Module) -> dict[str, int]:
    """torch counts each edit of a tensor in place, unless it goes through `.data`."""
    return {name: tensor._version for name, tensor in chain(algorithm.named_parameters(), algorithm.named_buffers())}
