"""The modes and copies of any network."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from cl_utils.errors import InputError
from cl_utils.layers import get_trainable_parameters


def set_modes(modes: dict[nn.Module, bool]) -> None:
    """Put each layer of `modes` in its mode, parents first. It calls train(), which a layer may override."""
    for layer, mode in modes.items():
        if layer.training != mode:
            layer.train(mode)


def get_frozen_modes(net: nn.Module) -> dict[nn.Module, bool]:
    """Return the mode of each layer in the parts of `net` that are frozen and in evaluation mode."""
    in_eval_mode = [part for part in net.modules() if not part.training]
    frozen = [part for part in in_eval_mode if list(part.parameters()) and not get_trainable_parameters(part)]
    return {layer: layer.training for part in frozen for layer in part.modules()}


def start_training(net: nn.Module, frozen_modes: dict[nn.Module, bool]) -> None:
    """Put `net` in training mode, except for the layers in `frozen_modes`."""
    net.train()
    set_modes(frozen_modes)


@contextmanager
def use_eval_mode(net: nn.Module) -> Iterator[None]:
    """Put `net` in evaluation mode: no dropout, and fixed batch-norm statistics. Restore each layer's mode on exit."""
    modes = {layer: layer.training for layer in net.modules()}
    cudnn = torch.backends.cudnn.enabled
    if any(isinstance(layer, nn.RNNBase) for layer in modes):
        torch.backends.cudnn.enabled = False  # its recurrent layers have no gradient in evaluation mode
    if torch.is_grad_enabled():  # in eval(), a layer may fold its trainable weights into others, as LoRA does
        for layer in modes:
            layer.training = False
    else:
        net.eval()
    try:
        yield
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise InputError(
            "Batch norm without running statistics cannot take a single sample, as the Fisher needs. Use "
            "track_running_stats=True, or layer norm."
        ) from None
    finally:
        torch.backends.cudnn.enabled = cudnn
        set_modes(modes)


@contextmanager
def use_eval_mode_for_all(holder: object, excluded: object) -> Iterator[None]:
    """Put every network that is reachable from `holder`, except through `excluded`, in evaluation mode."""
    with ExitStack() as modes:
        with torch.no_grad():  # so that `use_eval_mode` calls each network's own eval()
            nets = [item for item in iter_reachable(holder, {id(excluded)}) if isinstance(item, nn.Module)]
            layers = {layer for net in nets for layer in net.children()}
            for net in nets:
                if net not in layers:
                    modes.enter_context(use_eval_mode(net))
        yield


def iter_reachable(value: object, visited_ids: set[int]) -> Iterator[object]:
    """Yield `value` and all that its containers and attributes hold, except for the objects with `visited_ids`."""
    if id(value) in visited_ids or isinstance(value, type | ModuleType | int | float | str):
        return
    visited_ids.add(id(value))
    yield value
    if isinstance(value, Mapping):
        children: Iterable[object] = value.values()
    elif isinstance(value, list | tuple | set | deque):
        children = value
    else:
        children = getattr(value, "__dict__", {}).values()
    for child in children:
        yield from iter_reachable(child, visited_ids)


def count_numbers(value: object, excluded: object) -> int:
    """Return the size of the tensors, arrays and lists of numbers in `value`, except for those in `excluded`."""
    count = 0
    for item in iter_reachable(value, {id(item) for item in iter_reachable(excluded, set())}):
        if isinstance(item, Tensor | np.ndarray):
            count += math.prod(item.shape)
        elif isinstance(item, list | deque):
            count += sum(isinstance(entry, int | float) for entry in item)
    return count


def copy_network(net: nn.Module) -> nn.Module:
    """Return a deep copy of `net`. It shares only the weights that a layer recomputes at each call, as in pruning."""
    attributes = [value for layer in net.modules() for value in vars(layer).values()]
    computed = {id(value): value for value in attributes if isinstance(value, Tensor) and not value.is_leaf}
    return copy.deepcopy(net, computed)


def make_independent_copy(net: nn.Module, x: Tensor) -> nn.Module:
    """Return a copy of `net`, after checking on the inputs x that it does not call the original.

    Python does not copy functions, so a hook or a wrapped `forward` may still run the original's layers.
    """
    try:
        clone = copy_network(net)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"This run needs a copy of the network, which fails: {error}. Remove that from it.") from None
    with use_eval_mode(clone):
        output = clone(x.clone())
    originals = [p for p in get_trainable_parameters(net) if not isinstance(p, nn.UninitializedParameter)]
    if originals and isinstance(output, Tensor) and output.requires_grad:
        gradients = torch.autograd.grad(output.sum(), originals, allow_unused=True)
        if any(gradient is not None for gradient in gradients):
            raise InputError(
                "This run needs a copy of the network, but the copy calls the original through a function or a hook. "
                "Move that code into the forward method of a class."
            )
    return clone


def build_unshared_network(build: Callable[[], nn.Module], x: Tensor) -> nn.Module:
    """Return a network from `build`, initialised for the inputs x, that shares no tensor with another run."""
    net = build()
    if not isinstance(net, nn.Module):
        raise InputError(f"The network builder returned a {type(net).__name__}. Return an nn.Module.")
    net.to(x.device)
    second_net = build()
    if {*net.parameters(), *net.buffers()} & {*second_net.parameters(), *second_net.buffers()}:
        net = make_independent_copy(net, x)
    if any(isinstance(p, nn.UninitializedParameter) for p in net.parameters()):
        with torch.no_grad(), use_eval_mode(net):
            net(x)
    return net
