"""EWC, SI, GEM, DAR and SAR in ordinary PyTorch. Copy this file, and use it with your network, optimizer and loaders:

    method = SAR(net, torch.optim.SGD(net.parameters(), lr=0.05))
    for loader in loaders:  # one for each task; its batches are inputs and labels
        for epoch in range(10):
            for x, y in loader:
                method.step(x, y)
        method.end(loader)
    print([accuracy(net, loader) for loader in test_loaders])

A label is the index of its class among all the network's logits. With a head per task, give each of those three calls
the task's logits as `head`, such as slice(2, 4). Give a DataLoader shuffle=True and drop_last=True: a step on a last
batch of a few samples is noisy enough to undo the epoch.

GEM also needs this project's common.gem_project, so install the project for it: pip install path/to/the/project.

The defaults are those of Table 1 in "Activity Regularization for Continual Learning", whose equations are cited.
Its heads have ten classes. For DAR and SAR, λ should grow in proportion to the classes in a head.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

Loader = Iterable[Sequence[Tensor]]
ALL = slice(0, None)  # one head for all classes


@contextmanager
def use_eval_mode(net: nn.Module) -> Iterator[None]:
    """Turn dropout off, and use batch norm's running statistics. Afterwards each layer has its old mode."""
    modes = {layer: layer.training for layer in net.modules()}
    net.eval()
    yield
    for layer, mode in modes.items():
        layer.train(mode)


@torch.no_grad()
def accuracy(net: nn.Module, loader: Loader, head: slice = ALL) -> float:
    device = next(net.parameters()).device
    with use_eval_mode(net):
        right = [net(x.to(device))[:, head].argmax(1) + (head.start or 0) == y.to(device) for x, y in loader]
    return float(torch.cat(right).float().mean())


def cross_entropy(logits: Tensor, y: Tensor, head: slice) -> Tensor:
    return F.cross_entropy(logits[:, head], y - (head.start or 0))


class Finetune:
    """Gradient descent on the current task. The other methods keep what they need of a task in `end`."""

    def __init__(self, net: nn.Module, optimizer: Optimizer) -> None:
        self.net = net
        self.optimizer = optimizer
        self.parameters = [p for p in net.parameters() if p.requires_grad]
        self.device = self.parameters[0].device
        self.past: list[tuple] = []

    def loss(self, x: Tensor, y: Tensor, head: slice) -> Tensor:
        return cross_entropy(self.net(x), y, head)

    def backward(self, x: Tensor, y: Tensor, head: slice) -> None:
        self.loss(x, y, head).backward()

    def step(self, x: Tensor, y: Tensor, head: slice = ALL) -> None:
        self.optimizer.zero_grad()
        self.backward(x.to(self.device), y.to(self.device), head)
        self.optimizer.step()

    def end(self, loader: Loader, head: slice = ALL) -> None:
        pass

    def gradients(self, x: Tensor, y: Tensor, head: slice) -> Sequence[Tensor]:
        return torch.autograd.grad(self.loss(x.clone(), y, head), self.parameters, materialize_grads=True)

    def weights(self) -> list[Tensor]:
        return [p.detach().clone() for p in self.parameters]

    def sample(self, loader: Loader, n: int) -> tuple[Tensor, Tensor]:
        """n random inputs and their labels, even from a loader that is sorted: those that draw the lowest numbers."""
        kept: list[Tensor] = []
        for x, y in loader:
            batch = [x, y, torch.rand(len(y))]
            pool = [torch.cat(pair) for pair in zip(kept, batch, strict=True)] if kept else batch
            lowest = pool[2].argsort()[:n]
            kept = [column[lowest] for column in pool]
        return kept[0].to(self.device), kept[1].to(self.device)


class EWC(Finetune):
    """Eq. 3 and 4: λ/2 Σ F (θ - θ*)² for each past task, where F is its diagonal Fisher."""

    def __init__(self, net: nn.Module, optimizer: Optimizer, lam: float = 100, samples: int = 200) -> None:
        super().__init__(net, optimizer)
        self.lam = lam
        self.samples = samples

    def backward(self, x: Tensor, y: Tensor, head: slice) -> None:
        super().backward(x, y, head)
        self.task_gradients = [p.grad for p in self.parameters]
        rates = {p: group["lr"] for group in self.optimizer.param_groups for p in group["params"]}
        for i, p in enumerate(self.parameters):
            if p.grad is None:  # such as another task's head, which the optimizer then skips
                continue
            pull = sum(importance[i] * (p.detach() - anchors[i]) for importance, anchors in self.past)
            p.grad = p.grad + self.lam * pull  # the penalty's gradient is λ Σ F (θ - θ*)
            if isinstance(self.optimizer, SGD):  # an implicit update: a plain one diverges at the paper's λ
                p.grad /= 1 + rates.get(p, 0) * self.lam * sum(importance[i] for importance, _ in self.past)

    def end(self, loader: Loader, head: slice = ALL) -> None:
        x, y = self.sample(loader, self.samples)
        fisher = [torch.zeros_like(p) for p in self.parameters]
        with use_eval_mode(self.net):
            for sample, label in zip(x.split(1), y.split(1), strict=True):
                for total, g in zip(fisher, self.gradients(sample, label, head), strict=True):
                    total += g**2 / len(x)
        self.past.append((fisher, self.weights()))


class SI(EWC):
    """c Σ M (θ - θ*)², where M is each weight's share in the fall of the past losses. So 2M stands in for EWC's F."""

    def __init__(self, net: nn.Module, optimizer: Optimizer, c: float = 0.5, xi: float = 0.1) -> None:
        super().__init__(net, optimizer, lam=c)
        self.xi = xi
        self.paths = [torch.zeros_like(p) for p in self.parameters]
        self.past = [([torch.zeros_like(p) for p in self.parameters], self.weights())]

    def step(self, x: Tensor, y: Tensor, head: slice = ALL) -> None:
        before = self.weights()
        super().step(x, y, head)
        for path, g, p, old in zip(self.paths, self.task_gradients, self.parameters, before, strict=True):
            if g is not None:
                path -= g * (p.detach() - old)

    def end(self, loader: Loader, head: slice = ALL) -> None:
        ((importance, anchors),) = self.past
        for total, path, p, anchor in zip(importance, self.paths, self.weights(), anchors, strict=True):
            total.add_(2 * path / ((p - anchor) ** 2 + self.xi)).clamp_(min=0)
            path.zero_()
        self.past = [(importance, self.weights())]


class GEM(Finetune):
    """Eq. 5: project each step so that it raises the loss on no task's memory."""

    def __init__(self, net: nn.Module, optimizer: Optimizer, memory: int = 200) -> None:
        super().__init__(net, optimizer)
        self.memory = memory

    def backward(self, x: Tensor, y: Tensor, head: slice) -> None:
        from common import gem_project

        batches = [(x, y, head), *self.past]
        gradients = torch.stack([torch.cat([g.flatten() for g in self.gradients(*batch)]) for batch in batches])
        gradient = gem_project(gradients[0], gradients[1:])
        for p, g in zip(self.parameters, gradient.split([p.numel() for p in self.parameters]), strict=True):
            p.grad = g.view_as(p) if g.any() else None  # the optimizer skips an unused head

    def end(self, loader: Loader, head: slice = ALL) -> None:
        self.past.append((*self.sample(loader, self.memory), head))


class DAR(Finetune):
    """Eq. 7: the KL from the stored predictions to the present ones, on every past task's memory."""

    def __init__(
        self, net: nn.Module, optimizer: Optimizer, lam: float = 10, memory: int = 200, tau: float = 5
    ) -> None:
        super().__init__(net, optimizer)
        self.lam = lam
        self.memory = memory
        self.tau = tau

    def tasks_to_rehearse(self) -> list[tuple]:
        return self.past

    def loss(self, x: Tensor, y: Tensor, head: slice) -> Tensor:
        memories = self.tasks_to_rehearse()
        inputs = [x] + [x_old for x_old, _, _ in memories]

        # The batch and the memories share one pass, so that batch norm keeps statistics that fit all the tasks.
        logits, *new_logits = self.net(torch.cat(inputs)).split([len(part) for part in inputs])
        loss = cross_entropy(logits, y, head)
        for new, (_, old, old_head) in zip(new_logits, memories, strict=True):
            kl = F.kl_div(F.log_softmax(new[:, old_head] / self.tau, 1), old, reduction="none")
            loss = loss + self.lam * kl.mean()  # over samples and classes: the scale at which the paper's λ works
        return loss

    def end(self, loader: Loader, head: slice = ALL) -> None:
        x, _ = self.sample(loader, self.memory)
        with torch.no_grad(), use_eval_mode(self.net):
            self.past.append((x, F.softmax(self.net(x.clone())[:, head] / self.tau, 1), head))


class SAR(DAR):
    """Eq. 7 on the memory of one past task, drawn afresh at every step."""

    def __init__(
        self, net: nn.Module, optimizer: Optimizer, lam: float = 100, memory: int = 200, tau: float = 5
    ) -> None:
        super().__init__(net, optimizer, lam, memory, tau)

    def tasks_to_rehearse(self) -> list[tuple]:
        return [self.past[torch.randint(len(self.past), ())]] if self.past else []
