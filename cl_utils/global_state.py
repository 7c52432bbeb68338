"""PyTorch's global settings and the global generators, for the duration of a run."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and PyTorch on exit, so that the caller's own draws continue."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
            yield


@contextmanager
def use_deterministic_float32() -> Iterator[None]:
    """Compute in full float32, with gradients, whatever the caller has set. Restore its settings on exit."""
    with ExitStack() as stack:
        stack.enter_context(preserve_rng_state())
        stack.enter_context(use_full_precision())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if torch.get_default_device().type != "cpu":  # only then, because this context slows every operation
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = True  # type: ignore[assignment]

        # PyTorch caches cast weights until the outermost autocast block ends, even a disabled one. So count no block
        # as open: a method's or a network's own must be the outermost, or every pass would see the first weights.
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.autocast("cuda", enabled=False))
        stack.callback(torch.autocast_increment_nesting)
        while torch.autocast_decrement_nesting():
            stack.callback(torch.autocast_increment_nesting)
        torch.clear_autocast_cache()
        yield


@contextmanager
def use_full_precision() -> Iterator[None]:
    """Turn off TF32 and bfloat16 inside float32 operations, and make cuDNN deterministic."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with ExitStack() as stack:
        try:
            cudnn.allow_tf32  # noqa: B018
        except RuntimeError:  # it contradicts the caller's fp32_precision, and `flags` would fail on reading it
            for backend in (cudnn.conv, cudnn.rnn):
                stack.callback(restore_precision, backend, backend.fp32_precision)
            cudnn.allow_tf32 = cudnn.fp32_precision == "tf32"
        for backend in (backends.cuda.matmul, mkldnn.matmul, mkldnn.conv, mkldnn.rnn):
            stack.callback(restore_precision, backend, backend.fp32_precision)
            backend.fp32_precision = "ieee"
        stack.enter_context(cudnn.flags(cudnn.enabled, deterministic=True, allow_tf32=False, fp32_precision="ieee"))
        yield


def restore_precision(backend: Any, precision: str) -> None:
    backend.fp32_precision = "none"  # so that it inherits from the level above it again, if it did
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


def keep_freed_memory() -> None:
    """Make Linux's allocator reuse a step's buffers, where it would ask the system for fresh pages at every step.

    glibc keeps freed blocks up to the size of the largest that it has freed so far, if that is under 32 MB.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)
