"""Each fast form against a literal one."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import SPLIT, build_method
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import activity_reg
import common
import reg_shortcomings


class Awkward(nn.Module):
    """Batch norm, dropout, a frozen layer, a weight used twice, an unused one, and a branch on the input."""

    def __init__(self):
        super().__init__()
        self.frozen, self.norm, self.drop = nn.Linear(128, 6).requires_grad_(False), nn.BatchNorm1d(6), nn.Dropout()
        self.twice, self.unused = nn.Linear(6, 6), nn.Linear(2, 2)

    def forward(self, x):
        x = self.twice(self.drop(self.norm(self.frozen(x.flatten(1)))))
        return self.twice(x.tanh() if x.sum() > 0 else x)


def build_tied_network():
    net = nn.Sequential(nn.Flatten(), nn.Linear(128, 6), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 6))
    net[4].weight = net[2].weight
    return net


def build_altered_network(change):
    """A plain stack, after `change` has had its first linear layer."""
    net = nn.Sequential(nn.Flatten(), nn.Linear(128, 9), nn.ReLU(), nn.Linear(9, 6))
    change(net[1])
    return net


NETWORKS = {
    "pruned": lambda: build_altered_network(lambda layer: prune.identity(layer, "weight")),
    "half pruned": lambda: build_altered_network(lambda layer: prune.random_unstructured(layer, "weight", 0.5)),
    "once pruned": lambda: build_altered_network(lambda layer: prune.remove(prune.identity(layer, "weight"), "weight")),
    "weight norm": lambda: build_altered_network(parametrizations.weight_norm),
    "hooked": lambda: build_altered_network(lambda layer: layer.register_forward_hook(lambda _, x, y: 3 * y)),
    "no bias": lambda: build_altered_network(lambda layer: setattr(layer, "bias", None)),
    "frozen bias": lambda: build_altered_network(lambda layer: layer.bias.requires_grad_(False)),
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(128, 9), nn.ReLU(True), nn.Dropout(), nn.Linear(9, 6)),
    "conv": lambda: nn.Sequential(
        common.Pixels(), nn.Conv2d(2, 3, 3, padding=1), nn.MaxPool2d(2), nn.ReLU(True),
        nn.Conv2d(3, 4, 2, stride=2), nn.Flatten(), nn.Linear(16, 6),
    ),
    "tied": build_tied_network,
    "awkward": Awkward,
}  # fmt: skip


def make_problem(variant, n):
    torch.manual_seed(n)
    x, y = torch.randn(n, 2, 8, 8).double(), torch.randint(2, 5, (n,))
    return NETWORKS[variant]().double(), common.Task(0, x, y, x, y, slice(2, 5), slice(2, 5)), x, y


@pytest.mark.parametrize("n", [1, 7, 70])
@pytest.mark.parametrize("variant", NETWORKS)
def test_fisher_equals_a_loop_over_samples(variant, n):
    net, task, x, y = make_problem(variant, n)
    assert common.is_plain_sequential(net) == (variant in ("linear", "conv"))
    fisher, expected = common.compute_diagonal_fisher(net, task, x, y), 0
    net.eval()
    for sample, label in zip(x, y, strict=True):
        net.zero_grad()
        net(sample[None])[0, 2:5].softmax(0)[label - 2].log().backward()
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in net.parameters() if p.requires_grad]
        expected = expected + torch.cat([g.flatten() for g in gradients]) ** 2 / n
    assert_close(fisher, expected)


def test_fisher_and_targets_leave_modes_and_batch_norm_alone():
    net, task, x, y = make_problem("awkward", 9)
    net.twice.eval()
    assert_close(common.logits_of(net, x), common.logits_of(net, x))
    common.compute_diagonal_fisher(net, task, x, y)
    assert net.norm.num_batches_tracked == 0 and net.drop.training and net.norm.training and not net.twice.training


def test_fisher_labels_are_true_or_drawn_from_the_model():
    x, y = torch.zeros(20_000, 1), torch.full((20_000,), 1)
    net, task = nn.Linear(1, 5), common.Task(0, x, y, x, y, slice(1, 4), slice(1, 4))
    net.bias.data = torch.tensor([9, 0.2, 0.3, 0.5, 9]).log()
    drawn = {
        k: common.sample_fisher_batch(
            net, task, common.Config(fisher_samples=len(x), fisher_labels=k), np.random.default_rng(0)
        )[1]
        for k in ("true", "model")
    }
    assert drawn["true"].equal(y)
    assert_close(drawn["model"].bincount(minlength=5) / len(x), torch.tensor([0, 0.2, 0.3, 0.5, 0]), atol=0.01, rtol=0)
    with pytest.raises(common.InputError, match="true"):
        common.sample_fisher_batch(net, task, common.Config(fisher_labels=""), np.random.default_rng(0))


@pytest.mark.parametrize("n", [1, 70])
def test_kfac_factors_equal_a_loop_over_samples_and_positions(n):
    net, task, x, y = make_problem("conv", n)
    factors, A, G = common.compute_kfac_factors(net, task, x, y), 0, 0
    for sample, label in zip(x, y, strict=True):
        inputs = net[:4](sample[None])
        outputs = net[4](inputs)
        (g,) = torch.autograd.grad(net[5:](outputs)[0, 2:5].log_softmax(0)[label - 2], outputs)
        for i, j in itertools.product(range(2), repeat=2):
            a = F.pad(inputs[0, :, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2].flatten(), (0, 1), value=1)
            A, G = A + a.outer(a) / n, G + g[0, :, i, j].outer(g[0, :, i, j]) / (4 * n)
    assert_close(factors["4"], (A, G))


def test_kfac_is_exact_for_one_sample_of_a_linear_layer():
    net, task, x, y = make_problem("linear", 1)
    A, G = common.compute_kfac_factors(net, task, x, y)["4"]
    weight, bias = torch.autograd.grad(task.loss(net.eval()(x), y), net[4].parameters())
    gradient = torch.cat([weight, bias[:, None]], 1).flatten()
    assert_close(torch.kron(G, A), gradient.outer(gradient))


def test_kfac_names_the_layer_it_cannot_handle():
    net, task, x, y = make_problem("awkward", 4)
    with pytest.raises(common.InputError, match='"norm"'):
        reg_shortcomings.KFAC(net, [task], SPLIT)
    net.norm.requires_grad_(False)
    with pytest.raises(common.InputError, match='"twice"'):
        common.compute_kfac_factors(net, task, x, y)


@pytest.mark.parametrize("seed", range(10))
def test_kl_is_equation_7_averaged(seed):
    rng = np.random.default_rng(seed)
    (old, new), temperature = rng.normal(0, 8, (2, 5, 4)), rng.uniform(0.5, 6)
    p, q = (np.exp(z / temperature) / np.exp(z / temperature).sum(1, keepdims=True) for z in (old, new))
    kl = common.compute_distillation_kl(torch.tensor(old), torch.tensor(new), temperature)
    assert kl > 0 and kl.item() == pytest.approx((p * np.log(p / q)).sum() / 20)
    assert common.compute_distillation_kl(
        torch.tensor(old), torch.tensor(old + 3), temperature
    ).item() == pytest.approx(0)


def test_the_worked_example_escapes_gem_but_not_the_kl():
    rise, kl = activity_reg.compute_worked_example()
    assert rise == 0 and kl == pytest.approx(0.8 * np.log(8) + 0.1 * np.log(1 / 8))


@pytest.mark.parametrize("seed", range(30))
def test_gem_equals_a_search_over_active_sets(seed):
    rng = np.random.default_rng(seed)
    M, g = rng.normal(size=(4, 7)), rng.normal(size=7) * rng.uniform(0.1, 10)
    P, q, candidates = M @ M.T + 1e-3 * np.eye(4), M @ g, []
    for free in map(np.array, itertools.product([False, True], repeat=4)):
        v = np.full(4, 0.5)
        v[free] = np.linalg.solve(P[free][:, free], -q[free] - P[free][:, ~free] @ v[~free])
        candidates += [v] if (v >= 0.5).all() else []
    best = min(candidates, key=lambda v: v @ P @ v / 2 + q @ v)
    expected = g if (q >= 0).all() else g + M.T @ best
    assert_close(common.gem_project(torch.tensor(g), torch.tensor(M)), torch.tensor(expected))


@pytest.mark.parametrize("scales", [(1, 1, 1), (0, 1, 1), (1e-20, 1, 1e-20), (1e12, 1e12, 1), (1e20, 1e-20, 0)])
def test_gem_projects_duplicate_zero_tiny_and_huge_gradients(scales):
    torch.manual_seed(0)
    g, other = torch.randn(2, 50)
    past = torch.stack([other - g, other - g, torch.randn(50) - g]) * torch.tensor(scales)[:, None]
    projected = common.gem_project(g, past).double()
    assert projected.isfinite().all() and not projected.equal(g.double())
    assert (past.double() @ projected >= -1e-5 * past.double().norm(dim=1) * projected.norm() - 2e-3).all()


def test_gem_leaves_an_agreeing_gradient_and_reports_a_broken_one():
    g = torch.ones(3)
    assert common.gem_project(g, torch.eye(3)) is g
    with pytest.raises(common.DivergenceError):
        common.gem_project(g * torch.nan, torch.eye(3))


def test_transfer_follows_its_definitions():
    result = common.Result(matrix=[[0.9, 0.2, 0.1], [0.7, 0.8, 0.4], [0.6, 0.7, 0.95]], curve=[[0, 0.1, 0.15, 0.05]])
    assert result.accuracy == pytest.approx(0.75)
    assert result.backward_transfer == pytest.approx((0.6 - 0.9 + 0.7 - 0.8) / 2)
    assert result.forward_transfer == pytest.approx((0.2 - 0.15 + 0.4 - 0.05) / 2)
    assert replace(result, status="diverged").backward_transfer is None


def test_networks_have_the_papers_sizes():
    def size(network, shape, config=SPLIT):
        return len(build_method("finetune", config, shape=shape, network=network).theta)

    assert size("mlp", (28, 28)) == 785 * 100 + 101 * 100 + 101 * 6
    assert size("deep-mlp", (28, 28)) == 785 * 150 + 3 * 151 * 150 + 151 * 6
    assert size("fellowship-cnn", (28, 28)) == 26 * 10 + 251 * 20 + 321 * 50 + 51 * 6
    assert size("cifar-cnn", (3, 32, 32)) == 28 * 32 + 289 * 32 + 289 * 64 + 577 * 64 + 2305 * 512 + 513 * 6
