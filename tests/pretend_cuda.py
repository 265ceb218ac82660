"""A CUDA device that is really the CPU. It finds tensors on the wrong device, and nothing else that a GPU would."""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
MAY_MIX = {"copy_", "_foreach_copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}


def is_marked(tensor):
    return getattr(tensor.untyped_storage(), "on_cuda", False)


def mark(tensor, on_cuda=True):
    tensor.untyped_storage().on_cuda = on_cuda
    return tensor


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


class PretendCuda(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        name = func.__self__.__name__ if name == "__get__" else name
        inputs = tensors_in([*args, *kwargs.values()])
        on_cuda = any(map(is_marked, inputs))
        if name in ("device", "is_cuda", "is_cpu") and on_cuda:
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[name]
        if name in ("to", "cuda", "cpu", "type_as"):
            return self.moved(name, *args, **kwargs)
        if on_cuda and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert a cuda:0 tensor to numpy")
        if name == "__getitem__":  # a CUDA tensor takes indices on the CPU, and not the reverse
            inputs = inputs[:1] if is_marked(inputs[0]) else inputs
        if name not in ("__setitem__", *MAY_MIX) and on_cuda and any(t.dim() and not is_marked(t) for t in inputs):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")
        if kwargs.get("device") is not None and name != "_parse_to":
            on_cuda, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", CPU
        result = func(*args, **kwargs)
        for output in tensors_in([result]) if on_cuda else ():
            if not any(output.untyped_storage() is tensor.untyped_storage() for tensor in inputs):
                mark(output)
        return result

    @staticmethod
    def moved(name, tensor, *args, **kwargs):
        if name in ("cuda", "cpu"):
            args, kwargs = [name], {}
        copy, like = kwargs.pop("copy", False), args[0] if args and isinstance(args[0], Tensor) else None
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        on_cuda = is_marked(like) if like is not None else device.type == "cuda" if device else is_marked(tensor)
        options = {"memory_format": layout} if layout else {}
        return mark(tensor.to(dtype or tensor.dtype, copy=copy or on_cuda != is_marked(tensor), **options), on_cuda)


@contextmanager
def pretend_cuda():
    stream = SimpleNamespace(wait_stream=lambda other: None)
    answers = dict.fromkeys(["set_device", "reset_peak_memory_stats", "synchronize", "manual_seed", "manual_seed_all"])
    answers |= {"is_available": True, "device_count": 1, "get_device_name": "a pretend GPU", "max_memory_allocated": 1}
    answers |= {
        "Stream": stream,
        "current_stream": stream,
        "stream": nullcontext(),
        "is_current_stream_capturing": False,
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        stack.enter_context(mock.patch.object(torch.accelerator, "current_accelerator", lambda **_: None))
        stack.enter_context(mock.patch.object(Tensor, "pin_memory", lambda tensor: tensor))  # loader threads call it
        stack.enter_context(mock.patch.object(Tensor, "record_stream", lambda tensor, stream: None))
        stack.enter_context(PretendCuda())
        yield
