"""docs/plain_loop.py can be copied, and gives what our methods give."""

import copy
import shutil
import textwrap
from dataclasses import replace
from pathlib import Path
from unittest import mock

import plain_loop
import pytest
import torch
from benchmark import PLAIN
from conftest import METHODS, SPLIT, make_arrays, start_process, train, wait_for_output
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import activity_reg
import common

NETWORKS = {
    "plain": lambda: [nn.Linear(36, 16), nn.Tanh()],
    "batch norm": lambda: [nn.Linear(36, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh()],
    "frozen": lambda: [nn.Linear(36, 16), nn.Sequential(nn.BatchNorm1d(16), nn.Dropout()).requires_grad_(False).eval()],
}


def train_in_plain_loop(name, net, tasks, config):
    """With its default settings, and our order of the batches and of SAR's draws. A memory holds the whole task."""
    if config.optimizer == "adam":
        optimizer = torch.optim.Adam(net.parameters(), config.lr)
    else:
        optimizer = torch.optim.SGD(net.parameters(), config.lr, config.momentum)
    method = PLAIN[name](net, optimizer)
    for task in tasks:
        optimizer.state.clear()
        x, order, rng = (
            common.as_floats(task.x),
            config.make_rng("batches", task.index),
            config.make_rng("method", task.index),
        )
        with mock.patch("torch.randint", lambda high, size, rng=rng: rng.integers(high)):
            for _ in range(config.epochs):
                for batch in common.sample_permutation(len(x), order).split(config.batch_size):
                    method.step(x[batch], task.y[batch], task.head)
        method.end(DataLoader(TensorDataset(x, task.y), 7), task.head)
    return [plain_loop.accuracy(net, [(common.as_floats(task.x_test), task.y_test)], task.head) for task in tasks]


CASES = [
    ("plain", {"setting": "disjoint"}),
    ("batch norm", {"setting": "disjoint", "lr": 0.02}),
    ("batch norm", {"momentum": 0.5, "lr": 0.01}),
    ("frozen", {"lr": 0.2}),
]
# Adam magnifies the rounding error in a gradient of zero, which DAR and SAR start with. So it is for penalties.
WITH_ADAM = [(name, "plain", {"optimizer": "adam", "lr": 0.003}) for name in ("ewc", "si")]


@pytest.mark.parametrize(
    ("name", "network", "changes"), [(name, *case) for name in PLAIN for case in CASES] + WITH_ADAM
)
def test_it_ends_with_our_weights_and_scores(name, network, changes):
    lam = activity_reg.PERMUTED_LAMBDAS.get(name, 0)
    config = replace(SPLIT, batch_size=15, memory=200, fisher_samples=200, lam=lam, **changes)
    tasks = common.make_tasks(config, [common.make_dataset(*make_arrays().values())])
    net = nn.Sequential(nn.Flatten(), *NETWORKS[network](), nn.Linear(16, 6))
    ours, unguarded = (METHODS[key](copy.deepcopy(net), tasks, config) for key in (name, "finetune"))
    assert train_in_plain_loop(name, net, tasks, config) == pytest.approx(train(ours).matrix[-1], abs=0.051)
    torch.testing.assert_close(net.state_dict(), ours.net.state_dict(), atol=5e-5, rtol=1e-4)
    train(unguarded)
    assert name == "finetune" or (ours.theta - unguarded.theta).abs().max() > 2e-4


def test_its_memory_is_drawn_evenly_from_a_sorted_loader():
    method = plain_loop.Finetune(nn.Linear(1, 1), None)
    x, y = method.sample(DataLoader(TensorDataset(torch.arange(5000.0), torch.arange(5000) // 1000), 64), 500)
    assert len(x.unique()) == 500 and y.equal(x.long() // 1000) and y.bincount().min() > 70


@pytest.mark.parametrize("name", PLAIN)
def test_it_takes_every_step(name):
    net = nn.Linear(3, 2)
    method = PLAIN[name](net, torch.optim.SGD(net.parameters(), 0.1))
    for batch_size in (128, 60, 128, 1):
        before = net.weight.clone()
        method.step(torch.randn(batch_size, 3), torch.arange(batch_size) % 2)
        assert not net.weight.equal(before)


class MultiHead(nn.ModuleList):
    active_head = 0

    def forward(self, x):
        return self[self.active_head](x)


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("name", PLAIN)
def test_weight_decay_skips_an_unused_head(name, optimizer_class):
    net, batch = MultiHead(nn.Linear(3, 2) for _ in range(2)), (torch.randn(8, 3), torch.arange(8) % 2)
    method = PLAIN[name](net, optimizer_class(net.parameters(), 0.1, weight_decay=0.1))
    for net.active_head in (0, 1):
        unused = net[1 - net.active_head].weight
        before = unused.clone()
        method.step(*batch)
        method.end([batch])
        assert unused.grad is None and unused.equal(before)


@pytest.mark.parametrize("name", PLAIN)
def test_a_head_may_omit_its_start(name):
    batch, results = (torch.randn(8, 3), torch.arange(8) % 2), []
    for head in (slice(2), slice(0, 2)):
        torch.manual_seed(0)
        net = nn.Linear(3, 4)
        method = PLAIN[name](net, torch.optim.SGD(net.parameters(), 0.1))
        method.end([batch], head)
        method.step(*batch, head)
        results.append((net.weight.tolist(), plain_loop.accuracy(net, [batch], head)))
    assert results[0] == results[1]


SETUP = """
import sys, torch
from plain_loop import *
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
y = torch.arange(400) // 100
x = torch.eye(4)[y] + 0.1 * torch.randn(400, 4)
loaders = test_loaders = [DataLoader(TensorDataset(x[y // 2 == t], y[y // 2 == t]), 16, True) for t in range(2)]
net = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))
"""
OTHERS = """
for kind in (EWC, SI, DAR):
    method = kind(net, torch.optim.AdamW(net.parameters()))
    for loader in loaders:
        method.step(*next(iter(loader)))
        method.end(loader)
assert "common" not in sys.modules
"""


def test_a_copy_in_an_empty_directory_runs_its_own_example():
    shutil.copy(plain_loop.__file__, ".")
    Path("mine.py").write_text(SETUP + textwrap.dedent(plain_loop.__doc__.split("\n\n")[1]) + OTHERS)
    assert min(eval(wait_for_output(start_process("mine.py")))) > 0.9
