"""Training from graphs must give the bits of training without them. On a CPU, a list of operators plays the graph."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from conftest import METHODS, SMALL, SPLIT, build_method, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import activity_reg
import common
from runs.execution import graphs


class Operators(TorchDispatchMode):
    """Like a CUDA graph: a capture changes no tensor, and a replay repeats the operators without the Python."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.overwritten = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a graph cannot wait for a value"
        if function._schema.is_mutable:
            self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(args) if torch.is_tensor(tensor)]
        output = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.calls.append((function, args, kwargs or {}, output))
        return output

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, output in self.calls:
            for old, new in zip(tree_leaves(output), tree_leaves(function(*args, **kwargs)), strict=True):
                if old is not None:
                    old.data.copy_(new)


@contextmanager
def capture_operators(graph, pool, stream):
    try:
        with torch.random.fork_rng([]), graph:
            yield
    finally:
        for tensor, value in reversed(graph.overwritten):
            tensor.data.copy_(value)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr(graphs.GraphCache, "capture_failed", False)
    if request.param == "cpu":
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Operators)
        monkeypatch.setattr(torch.cuda, "graph", capture_operators)
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        monkeypatch.setattr(torch.cuda, "Stream", mock.Mock)
        monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    return request.param


def is_equal_with_graphs(make):
    outcomes = []
    for steps in (nullcontext, graphs.replay_steps):
        method = make()
        with steps(method):
            result = train(method)
        assert result.status != "diverged" and None not in result.losses[-1]
        outcomes.append((method.theta.tolist(), replace(result, seconds=0)))
    return outcomes[0] == outcomes[1]


@pytest.mark.parametrize("name", METHODS)
def test_each_method_gives_the_same_weights_scores_and_losses(name, device):
    """An epoch has two sizes of batch, and GEM's memories have one of them."""
    options = {"lr": 0.01, "momentum": 0.5, "detailed": True}
    assert is_equal_with_graphs(lambda: build_method(name, SPLIT, device, **options))
    assert not graphs.GraphCache.capture_failed


def test_a_failed_capture_is_reported_once_and_training_continues_eagerly(device, monkeypatch, capsys):
    compute_gradient = common.Method.gradient

    def read_on_host(method, loss):
        gradient = compute_gradient(method, loss)
        if device == "cpu" and torch.utils._python_dispatch.is_in_torch_dispatch_mode():
            raise RuntimeError("operation not permitted when stream is capturing")
        gradient.sum().item()
        return gradient

    monkeypatch.setattr(common.Method, "gradient", read_on_host)
    for name in ("ewc", "sar"):
        assert is_equal_with_graphs(
            partial(build_method, name, SPLIT, device, network="cifar-cnn", shape=(10, 10), lr=0.01)
        )
    assert capsys.readouterr().out.count("capture failed") == 1


@pytest.mark.parametrize("name", ["ewc-batch", "gem", "sar"])
def test_dropout_draws_the_same_masks(name, device):
    options = {"network": "cifar-cnn", "shape": (10, 10), "epochs": 2, "fisher_samples": 12, "lr": 0.01}
    assert is_equal_with_graphs(lambda: build_method(name, SPLIT, device, **options))


def test_a_memory_batch_would_freeze_in_a_graph():
    config = replace(SMALL, memory_batch=5)
    assert graphs.can_replay(SMALL, torch.device("cuda")) and not graphs.can_replay(config, torch.device("cuda"))


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_the_comparison_sees_a_draw_that_is_frozen(device):
    assert not is_equal_with_graphs(lambda: build_method("dar", SPLIT, device, memory_batch=5))


@pytest.mark.parametrize("change", [{"source": "edit-1"}, {"network_source": "1"}, {"from_python": True}])
def test_code_that_may_not_be_ours_is_never_replayed(change):
    assert not graphs.can_replay(replace(SMALL, **change), torch.device("cuda"))


@pytest.mark.cuda
def test_a_shell_command_replays_and_gives_a_program_s_result(small_npz, request, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    line = "--data small.npz --epochs 5 --method sar"
    (program,) = activity_reg.run(line)
    assert not replays
    request.getfixturevalue("shell")
    (command,) = activity_reg.run(line)
    assert 0 < len(replays) < sum(command.result.steps)
    assert replace(command.result, seconds=0) == replace(program.result, seconds=0)
