"""The exceptions that stop a command or a run."""

import torch


class InputError(Exception):
    """An error that the user can fix. Its message names the cause and the fix."""


class DownloadError(InputError):
    """Data that is missing and cannot be downloaded. A command still runs whatever does not need it."""


class DivergenceError(Exception):
    """The weights or the logits are too large, or NaN."""


def is_out_of_memory(error: Exception) -> bool:
    """Return True if `error` reports exhausted memory. Only PyTorch's GPU allocator has a class for that."""
    markers = ("DefaultCPUAllocator", "out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(marker in str(error) for marker in markers)
