"""The batches of a network, and the checks on its inputs and logits."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from cl_utils.errors import InputError
from cl_utils.layers import is_plain_sequential


def require_tensor(output: object) -> Tensor:
    """Return `output`, or raise InputError if it is no tensor."""
    if not isinstance(output, Tensor):
        raise InputError(f"The network returns a {type(output).__name__}. Make it return the logits alone.")
    return output


def check_logits_shape(output: object, x: Tensor, outputs: int) -> None:
    logits = require_tensor(output)
    if logits.ndim != 2 or len(logits) != len(x) or logits.shape[1] < outputs:
        raise InputError(
            f"For {len(x)} inputs, the network returns the shape {tuple(logits.shape)}. Make it return a row of "
            f"{outputs} logits for each."
        )


def get_chunk_size(x: Tensor, max_size: int) -> int:
    """Return how many of the inputs x to pass at once: `max_size`, or fewer if each exceeds 128 x 128 numbers."""
    return max(1, min(max_size, max_size * 128**2 // x.shape[1:].numel()))


def is_batch_independent(net: nn.Module) -> bool:
    """Return True if `net` is known to give an input the same logits in any batch."""
    stacks = [net] if isinstance(net, nn.Sequential) else list(net.children())  # VCL's network has two
    return bool(stacks) and all(is_plain_sequential(stack) for stack in stacks)


def make_scoring_batches(net: nn.Module, x: Tensor) -> Sequence[Tensor]:
    """Return the indices of each batch in which to score x. They are shuffled if `net` may normalise by its batch."""
    if is_batch_independent(net):
        return torch.arange(len(x), device=x.device).split(1024)
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(x))).to(x.device)
    return order.tensor_split(math.ceil(len(x) / 256))


def check_input_scale(raw: Tensor, x: Tensor) -> None:
    """Raise InputError if the floats x, which a method made of a task's `raw` bytes, still run from 0 to 255."""
    if raw.dtype == torch.uint8 and x.is_floating_point() and x.shape[1:] == raw.shape[1:]:
        rows = x.flatten(1)
        if any(row.equal(row.round()) for row in rows[rows.amax(1) >= 64]):
            raise InputError(
                "`begin` returned inputs from 0 to 255 as floats, but the network is given pixels from 0 to 1. task.x "
                "holds raw bytes: use task.sample(len(task.y), self.rng), and return permutation=None."
            )
