"""The fork server imports this, and nothing else may. Each worker then begins with all that it has loaded.

Nothing here may start CUDA or compute with torch: neither a CUDA context nor OpenMP's threads survive a fork.
"""

import gc
import os
import signal
from contextlib import suppress
from functools import partial
from importlib import import_module

from domainbed_drm.core.processes import STOP_SIGNALS, exit_when

_FOR_EVERY_JOB = ("domainbed_drm.sweep.launchers.pool.worker", "torch._dynamo")  # any optimizer imports the second

# A terminal or Slurm signals all our processes at once, and the workers need their server until they have saved.
_blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
os.register_at_fork(after_in_child=partial(signal.pthread_sigmask, signal.SIG_SETMASK, _blocked_before))
_launcher = os.getppid()
exit_when(lambda: os.getppid() != _launcher)

for _module in _FOR_EVERY_JOB:
    with suppress(Exception):  # the worker meets the same error, and its job reports it
        import_module(_module)
gc.freeze()  # so that the collection after each job needn't walk through torch
