"""Which layers and networks are plain matrix products, as the fast Fisher, K-FAC and VCL need them to be."""

from collections.abc import Iterable, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from cl_utils.errors import InputError

LayerTensors = Mapping[str, tuple[Tensor, Tensor]]  # each layer's inputs, and the gradients at its outputs


class Pixels(nn.Module):
    """A layer that standardises images. On a CPU it stores them channels last, where convolutions run fastest."""

    def __init__(self, mean: float = 0.0, std: float = 1.0) -> None:
        super().__init__()
        self.mean = mean
        self.std = std

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.mean) / self.std
        return x.to(memory_format=torch.channels_last) if x.ndim == 4 and x.is_cpu else x


def get_trainable_parameters(net: nn.Module) -> list[nn.Parameter]:
    return [p for p in net.parameters() if p.requires_grad]


def get_linear_layers(net: nn.Module) -> dict[str, nn.Linear | nn.Conv2d]:
    """Return the trainable layers of `net` by name. Raise InputError for one that is no matrix product."""
    layers = {}
    for name, layer in net.named_modules():
        if any(p.requires_grad for p in layer.parameters(recurse=False)):
            reason = explain_unsupported_layer(layer)
            if reason:
                raise InputError(f'K-FAC cannot handle the layer "{name}": {reason}. Freeze it, or use diagonal EWC.')
            layers[name] = cast(nn.Linear | nn.Conv2d, layer)
    return layers


def check_layer_gradients(
    loss: Tensor, layers: Mapping[str, nn.Module], layer_tensors: LayerTensors, outputs: Iterable[Tensor]
) -> None:
    """Raise InputError unless the gradient of `loss` for each of the `layers` is gᵀa, from its `layer_tensors`."""
    rounding = max([1e-4, *(2 * torch.finfo(output.dtype).eps for output in outputs)])  # autocast rounds coarsely
    for name, layer in layers.items():
        gradients = torch.autograd.grad(loss, list(layer.parameters()), retain_graph=True, materialize_grads=True)
        residual = torch.cat([gradient.reshape(len(gradient), -1) for gradient in gradients], 1)
        tolerance: Tensor | float = 0
        if name in layer_tensors:
            a, g = (tensor.flatten(0, 1) for tensor in layer_tensors[name])
            residual = residual - g.T @ a
            tolerance = rounding * (g.abs().T @ a.abs()).max() + 1e-30
        if residual.abs().max() > tolerance:
            raise InputError(
                f'K-FAC cannot handle the layer "{name}": its weights are also used outside its one call, or are '
                "shared with another layer. Use them only by calling that layer, or use diagonal EWC."
            )


def explain_unsupported_layer(layer: nn.Module) -> str:
    """Return why `layer` is not a fully trainable [W b] times its inputs, or "" if it is."""
    parameters = dict(layer.named_parameters())
    if type(layer) not in (nn.Linear, nn.Conv2d):
        return f"it is a {type(layer).__name__}, not a Linear or a Conv2d"
    if not parameters.keys() <= {"weight", "bias"}:
        return "its weights are computed from others, as in pruning"
    if not all(p.requires_grad for p in parameters.values()):
        return "it is only partly frozen"
    if isinstance(layer, nn.Conv2d):
        if isinstance(layer.padding, str):
            return f'its padding is "{layer.padding}", where a number is needed'
        if layer.groups != 1 or layer.padding_mode != "zeros":
            return "it has groups, or pads with more than zeros"
    return ""


def has_forward_hook(layer: nn.Module) -> bool:
    """Return True if a hook or a replaced `forward` may change what `layer` computes."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


def is_plain_sequential(net: nn.Module) -> bool:
    """Return True if `net` is a Sequential without hooks, whose trainable layers run once and have a bias."""
    if type(net) is not nn.Sequential:
        return False
    if any(has_forward_hook(layer) for layer in net.modules()):
        return False
    passive = (nn.Sequential, Pixels, nn.Flatten, nn.ReLU, nn.MaxPool2d, nn.Dropout)
    active = [layer for layer in net if any(type(part) not in passive for part in layer.modules())]
    if any(explain_unsupported_layer(layer) for layer in active):
        return False
    expected = [id(p) for layer in active for p in (layer.weight, layer.bias)]
    return expected == [id(p) for p in get_trainable_parameters(net)]
