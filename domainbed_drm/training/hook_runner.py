"""Calls a run's hooks, and sees to it that they leave the algorithm's own numbers as they are."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from domainbed_drm.algorithms.base import Predictor
from domainbed_drm.core.errors import InputError, abridged
from domainbed_drm.core.hparams import Hparams
from domainbed_drm.core.registry import HOOKS, LOGGING_HOOKS
from domainbed_drm.core.seeding import seed_hash
from domainbed_drm.core.store.records import Record
from domainbed_drm.hooks.base import Hook
from domainbed_drm.runtime.fingerprints import checksum, differences, fingerprints, lost_since
from domainbed_drm.runtime.module_state import capture, device_of, plain_attributes, restore
from domainbed_drm.runtime.randomness import side_stream
from domainbed_drm.runtime.run_view import RunView


class HookRunner:
    def __init__(self, classes: Mapping[str, type[Hook]], view: RunView, hparams: Hparams, seed: int):
        self.view, self.seed = view, seed
        self.hooks: dict[str, Hook] = {}
        self.lost: list[str] = []  # the attributes that a resume couldn't bring back
        self._before_models: dict[str, Any] | None = None
        for name, cls in classes.items():
            with self._apart(name, "init"):
                hook = cls(view.algorithm, copy.deepcopy(hparams))
                if "training" not in vars(hook):
                    raise InputError(f"{cls.__name__}.__init__ must call super().__init__(algorithm, hparams)")
                self.hooks[name] = hook.to(device_of(view.algorithm))

    def after_step(self, *, is_before_record: bool) -> None:
        for name, hook in self.hooks.items():
            if type(hook).after_step is not Hook.after_step:
                with self._apart(name, "after_step", thorough=is_before_record):
                    hook.after_step(self.view)

    def models(self) -> list[tuple[str, Predictor]]:
        self._before_models = copy.deepcopy(self.state_dict())  # an interrupted evaluation will ask for them again
        offered: list[tuple[str, Predictor]] = []
        for name, hook in self.hooks.items():
            with self._apart(name, "models"):
                offered += (hook.models() or {}).items()
        return offered

    def caveats(self) -> Record:
        """A record's part."""
        found = {variant: text for hook in self.hooks.values() for variant, text in hook.caveats().items()}
        return {"caveats": found} if found else {}

    def on_record(self, record: Record) -> None:
        self._before_models = None
        for name, hook in self.hooks.items():
            with self._apart(name, "on_record"):
                hook.on_record(self.view, copy.deepcopy(record))

    def state_dict(self) -> dict[str, Any]:
        return self._before_models or {name: self._captured(hook) for name, hook in self._with_state().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, hook in self._with_state().items():
            _remake_copies(hook, state[name], self.view.algorithm)
            restore(hook, state[name])
            self.lost += [f"{name}.{path}" for path in lost_since(state[name]["fingerprints"], hook)]

    def close(self) -> None:
        for hook in self.hooks.values():
            hook.close()

    def _with_state(self) -> dict[str, Hook]:
        """A run may resume with other logging hooks than it began with."""
        return {name: hook for name, hook in self.hooks.items() if name not in LOGGING_HOOKS}

    def _captured(self, hook: Hook) -> dict[str, Any]:
        kinds = {path: type(module).__name__ for path, module in hook.named_modules()}
        state: dict[str, Any] = capture(hook) | {"fingerprints": fingerprints(hook), "kinds": kinds}
        if vars(hook).get("algorithm") is self.view.algorithm:  # the learner saves it
            del state["attributes"]["algorithm"], state["fingerprints"]["algorithm"]
        return state

    @contextmanager
    def _apart(self, name: str, moment: str, thorough: bool = True) -> Iterator[None]:
        """On random streams of its own. Around a plugin's hook, it looks at the algorithm before and after."""
        algorithm = self.view.algorithm
        look = fingerprints if thorough else _quick_look
        is_watched = name not in HOOKS.builtins
        modes = [(module, module.training) for module in algorithm.modules()]
        before = look(algorithm) if is_watched else {}
        with side_stream(seed_hash(self.seed, self.view.step, name, moment)):
            yield
        for module, mode in modes:
            if module.training != mode:
                module.training = mode
        if is_watched and (changed := differences(before, look(algorithm))):
            raise InputError(
                f"the hook {name} changed the algorithm's {abridged(changed, 3)} in {moment}. A hook must leave the "
                "algorithm as it is, and can work on a copy.deepcopy of it"
            )


def _remake_copies(hook: Hook, state: Mapping[str, Any], algorithm: nn.Module) -> None:
    """A hook may have copied the algorithm, or a part of it, in mid-run. A new hook has no such submodule yet."""
    for path, kind in state["kinds"].items():
        if path in dict(hook.named_modules()):
            continue
        saved = _shapes({key: value for key, value in state["model"].items() if key.startswith(f"{path}.")})
        parts = (part for part in algorithm.modules() if type(part).__name__ == kind)
        like = [part for part in parts if _shapes(part.state_dict(prefix=f"{path}.")) == saved]
        if not like:
            raise ValueError(f"{type(hook).__name__} must make its {path} in __init__ for it to be restored")
        parent, _, name = path.rpartition(".")
        setattr(hook.get_submodule(parent), name, copy.deepcopy(like[0]))


def _shapes(weights: Mapping[str, Any]) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in weights.items() if isinstance(value, torch.Tensor)}


@torch.no_grad()
def _quick_look(algorithm: nn.Module) -> dict[str, Any]:
    """torch counts each edit of a tensor in place, unless it goes through `.data`; then the weights' sums tell."""
    tensors = chain(algorithm.named_parameters(), algorithm.named_buffers())
    found: dict[str, Any] = {name: (tensor._version, tensor.requires_grad) for name, tensor in tensors}
    sums = [own.sum() for own in chain(algorithm.parameters(), algorithm.buffers())]
    found["weights"] = checksum(torch.stack([own.to(sums[0]) for own in sums]))
    return found | {path: checksum(value) for path, value in plain_attributes(algorithm) if _is_small(value)}


def _is_small(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() < 10_000
    return isinstance(value, int | float | str | dict | torch.optim.Optimizer | None)
