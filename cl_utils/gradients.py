"""The gradient as one vector, and the checks that every weight which should learn does."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from cl_utils.errors import InputError

NO_GRADIENT_MESSAGE = (
    "No gradient reaches the network's weights, so it would learn nothing. Look for detach(), no_grad() or argmax "
    "between the weights and the loss, and see that a head has two classes or more."
)
FREEZING_HINT = (
    "To train a layer on some tasks only, leave it trainable from the start, and override `descend` to zero its part "
    "of self.unflatten(gradient) on the others."
)


class FlatParameters(Protocol):
    """What this file needs of a common.Method."""

    theta: Tensor
    _parameters: list[nn.Parameter]
    _on_loss: Callable[[Tensor], None]

    def unflatten(self, vector: Tensor) -> list[Tensor]: ...

    def attach_weights(self) -> None: ...


def compute_flat_gradient(loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Call loss.backward(), return all that `parameters` then hold in .grad as one vector, and reset their .grad."""
    if not all(p.requires_grad for p in parameters):
        raise InputError(f"A parameter has requires_grad=False, but was trainable in __init__. {FREEZING_HINT}")
    if not loss.requires_grad:
        raise InputError(NO_GRADIENT_MESSAGE)
    loss.backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    clear_gradients(parameters)
    return torch.cat([gradient.flatten() for gradient in gradients])


def clear_gradients(parameters: Sequence[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def has_gradient(penalty: Tensor) -> bool:
    """Return False if `penalty` is a constant 0. Any other constant is an error, because it would not train."""
    if isinstance(penalty, Tensor) and penalty.requires_grad:
        return True
    if penalty != 0:
        raise InputError(
            f"penalty() returned {float(penalty):.3g} without a gradient. Compute it from self.net.parameters(): "
            "self.theta is detached from autograd."
        )
    return False


def compute_curvature(penalty: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Return the row sums of the Hessian of `penalty`: its diagonal, if it has a separate term for each weight.

    An entry that is negative or undefined, as at the tip of a norm, becomes 0.
    """
    gradients = torch.autograd.grad(penalty, parameters, create_graph=True, materialize_grads=True)
    total = torch.cat([gradient.flatten() for gradient in gradients]).sum().requires_grad_()  # it may be a constant
    curvature = torch.autograd.grad(total, parameters, materialize_grads=True)
    return torch.cat([part.flatten() for part in curvature]).detach().nan_to_num(0, 0, 0).clamp(min=0)


def check_types(parameters: Sequence[Tensor], theta: Tensor) -> None:
    for p in parameters:
        if (p.dtype, p.device) != (theta.dtype, theta.device):
            raise InputError(
                f"A parameter is {p.dtype} on {p.device}, but theta is {theta.dtype} on {theta.device}. Call net.to() "
                "before constructing the method."
            )


def find_weights_outside_theta(loss: Tensor, method: FlatParameters) -> list[tuple[Tensor, Tensor]]:
    """Return each weight that `loss` has a gradient for but that is not in method.theta, with a copy of it."""
    nodes = [loss.grad_fn] if loss.grad_fn else []
    visited = set(nodes)
    for node in nodes:  # the list grows to the whole graph behind the loss
        children = {child for child, _ in node.next_functions if child} - visited
        nodes += children
        visited |= children

    # An input may have a gradient too. It is neither a Parameter nor an attribute of the method.
    leaves = {node.variable for node in nodes if hasattr(node, "variable")} - set(method._parameters)
    attributes = {id(value) for value in vars(method).values()}
    weights = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter) or id(leaf) in attributes]
    gradients = torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True) if weights else ()
    return [(w, w.detach().clone()) for w, gradient in zip(weights, gradients, strict=True) if gradient.any()]


class GradientChecker:
    """Collects the losses of `method`, and raises InputError if a weight that they depend on is never updated."""

    def __init__(self, method: FlatParameters) -> None:
        self.method = method
        method._on_loss = self.record_loss
        self.initial_theta = self.epoch_start_theta = method.theta.clone()
        self.losses: list[Tensor] = []  # each step's first, in this epoch. They stay on the device, so no step waits
        self.step_has_loss = False
        # The weights that the epoch's first loss uses, but θ lacks.
        self.outside_weights: list[tuple[Tensor, Tensor]] = []

    def start_epoch(self) -> None:
        self.method.attach_weights()
        self.epoch_start_theta = self.method.theta.clone()
        self.losses = []
        self.step_has_loss = False
        self.outside_weights = []

    def record_loss(self, loss: Tensor) -> None:
        if not self.losses:
            self.outside_weights = find_weights_outside_theta(loss, self.method)
        if not self.step_has_loss:
            self.losses.append(loss.detach().sum())  # it may have the shape (1,)
        self.step_has_loss = True

    def on_step_end(self) -> None:
        if self.step_has_loss:  # as zero_grad() would. A step with its own optimizer may accumulate across batches
            clear_gradients(self.method._parameters)
        self.step_has_loss = False

    def end_epoch(self) -> None:
        views = zip(self.method._parameters, self.method.unflatten(self.method.theta), strict=True)
        is_detached = any(p.data_ptr() != view.data_ptr() for p, view in views)  # as after `p.data = ...`
        if is_detached and not self.method.theta.equal(self.epoch_start_theta):
            raise InputError(
                "A step replaced a weight's data, so θ no longer moves it. Change weights in place instead. If a "
                "recurrent layer calls flatten_parameters(), remove that call: on a GPU it replaces their data."
            )
        for weight, old in self.outside_weights:
            if weight.equal(old):
                raise InputError(
                    f"The loss depends on a weight of shape {tuple(weight.shape)} that is not in θ, so it never "
                    "trains. Put its layer in the network before the method is made, or freeze it with "
                    f"requires_grad_(False). {FREEZING_HINT}"
                )

    def check_theta_changed(self) -> None:
        if self.method.theta.equal(self.initial_theta):
            raise InputError(NO_GRADIENT_MESSAGE)
