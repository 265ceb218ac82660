"""Algorithms that report where they ran, or that fail in some way. They leave their traces in the working folder."""

import json
import os
import signal
import time
import weakref
from pathlib import Path

import torch

from domainbed_drm import register_algorithm
from domainbed_drm.algorithms import ERM
from domainbed_drm.runtime import device


def trace(algorithm, event):
    line = {"algorithm": type(algorithm).__name__, "event": event, "seed": torch.initial_seed(), "pid": os.getpid()}
    with open("traces.jsonl", "a") as file:
        print(json.dumps(line | {"gpu": os.environ.get("CUDA_VISIBLE_DEVICES"), "time": time.time()}), file=file)


def first_time(name):
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


@register_algorithm
class Probe(ERM):
    def __init__(self, *args):
        super().__init__(*args)
        trace(self, "start")

    def update(self, minibatches, unlabeled=None):
        self.misbehave()
        trace(self, "step")
        return super().update(minibatches)

    def misbehave(self):
        pass


@register_algorithm
class Waits(Probe):
    """Crawls until a file named go appears."""

    def misbehave(self):
        if not Path("go").exists():
            time.sleep(0.5)


@register_algorithm
class Hangs(Probe):
    def misbehave(self):
        trace(self, "hangs")
        time.sleep(10_000)


@register_algorithm
class Raises(Probe):
    def misbehave(self):
        if not Path("mended").exists():
            raise ValueError(f"bad luck with seed {torch.initial_seed()}")


@register_algorithm
class RaisesOnDefaults(Probe):
    def misbehave(self):
        assert self.hparams["lr"] != 1e-3


@register_algorithm
class KilledOnce(Probe):
    def misbehave(self):
        if first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)


@register_algorithm
class CudaErrorOnce(Probe):
    def misbehave(self):
        if first_time("cuda_error"):
            trace(self, "error")
            raise RuntimeError("CUDA error: an illegal memory access was encountered")


@register_algorithm
class OutOfMemoryOnce(Probe):
    def misbehave(self):
        if first_time("out_of_memory"):
            trace(self, "error")
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        time.sleep(0.2)


@register_algorithm
class Litters(Probe):
    """Leaves behind all the process-wide state that it can."""

    def predict(self, x):
        self.hparams["lr"] = 1.0
        torch.rand(3)
        if not self.training:
            torch.set_num_threads(2)
            torch.use_deterministic_algorithms(True)
        return super().predict(x)

    def state_dict(self, *args, **kwargs):
        torch.set_default_dtype(torch.float64)
        return super().state_dict(*args, **kwargs)


@register_algorithm
class Lingers(Probe):
    """Refers to itself, so that only the garbage collector frees it, and fails if an earlier job's model is left."""

    alive = weakref.WeakSet()

    def __init__(self, *args):
        super().__init__(*args)
        assert not self.alive, "an earlier model is still in memory"
        self.alive.add(self)
        self.cycle = [self]


@register_algorithm
class Hungry(Probe):
    """Stands in for the measurement of GPU memory: the file `share` says how much a job takes."""

    def misbehave(self):
        device.memory_share = lambda _: float(Path("share").read_text())
        time.sleep(0.1)
