"""`--precision` and `--compile`: faster arithmetic that rounds differently. Both act on an algorithm's encoders."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn

from domainbed_drm.core.errors import InputError
from domainbed_drm.networks.encoder import encoders_of

# Past its own limit torch would run eagerly without a word, and a job's rounding would depend on the jobs before it.
_MOST_GRAPHS = 256
_MOST_SHAPES = 24
_MOST_MODELS = 16  # kernels are reused, but each model's weights record new CUDA graphs, and the old ones stay
_compiled_for: list[object] = []  # the shapes of each model since the last reset


def set_precision(algorithm: nn.Module, precision: str) -> None:
    """`torch_settings` undoes the process-wide part."""
    if precision == "tf32":
        torch.set_float32_matmul_precision("high")
    elif precision == "bf16":
        if not encoders_of(algorithm):
            raise InputError(f"--precision bf16 needs our Featurizer, which {type(algorithm).__name__} doesn't use")
        for encoder in encoders_of(algorithm):
            encoder.autocast = torch.bfloat16


def compile_encoders(algorithm: nn.Module, device: torch.device, shapes: object) -> None:
    """Weights are inputs of the graphs, so a later job with the same `shapes` compiles no kernel."""
    if not encoders_of(algorithm):
        raise ValueError("it doesn't use our Featurizer")
    if len({*_compiled_for, shapes}) > _MOST_SHAPES or (device.type == "cuda" and len(_compiled_for) >= _MOST_MODELS):
        torch.compiler.reset()
        _compiled.cache_clear()
        _compiled_for.clear()
    _compiled_for.append(shapes)
    for encoder in encoders_of(algorithm):
        encoder.compiled = _compiled(type(encoder).encode, device.type == "cuda")


@cache
def _compiled(encode: Callable[..., Any], cuda_graphs: bool) -> Callable[..., Any]:
    from torch._dynamo import config

    config.recompile_limit = config.accumulated_recompile_limit = _MOST_GRAPHS
    config.skip_nnmodule_hook_guards = False  # or a model with hooks on its layers would get an earlier job's graph
    return torch.compile(encode, dynamic=False, mode="reduce-overhead" if cuda_graphs else None)
