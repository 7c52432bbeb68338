"""The meta device holds no values, so a host synchronisation fails on it, and so does a stray CPU tensor."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from conftest import (
    METHODS,
    ROOT,
    SMALL,
    SPLIT,
    build_method,
    get_exit_message,
    learn_task,
    make_arrays,
    make_plan,
    start_process,
    train,
    wait_for_output,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import activity_reg
import common
import runs

CNN = {"network": "fellowship-cnn", "shape": (16, 16)}
CASES = [(name, {}) for name in METHODS] + [(name, CNN) for name in ("ewc", "kfac", "gem", "sar")]


class OneDevice(TorchDispatchMode):
    """Stricter than meta alone, which lets some operations mix devices."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert len({t.device for t in tree_leaves((args, kwargs)) if torch.is_tensor(t) and t.ndim}) <= 1, function
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("name", "options"), CASES)
def test_training_stays_on_the_device(name, options, monkeypatch):
    monkeypatch.setattr(common, "gem_project", lambda gradient, past: gradient + past.sum(0))  # the one exception
    small = {"tasks": 2, "epochs": 1, "batch_size": 200, "memory_batch": 5, "momentum": 0.9, "fisher_labels": "model"}
    method = build_method(name, SPLIT if options else SMALL, "meta", **options, **small)
    with OneDevice():
        for task in method.get_stages():
            learn_task(method, task)
    assert all(t.is_meta for t in tree_leaves([method.theta, method.get_state()]) if torch.is_tensor(t))


def test_the_meta_device_catches_a_stray_tensor_and_a_wait():
    method = build_method("si", device="meta")
    method.anchor = torch.zeros(len(method.theta))
    with pytest.raises(AssertionError), OneDevice():
        learn_task(method, method.tasks[0])
    method = build_method("finetune", device="meta")
    method.descend = lambda gradient: gradient.norm() > 1 and None  # a branch on a value waits for the device
    with pytest.raises((RuntimeError, NotImplementedError)), OneDevice():
        learn_task(method, method.tasks[0])


STRONG = {"ewc": 50, "si": 300, "kfac": 3, "mean-imm": 50, "mode-imm": 50, "lwf": 100, "dar": 100, "sar": 100}


def train_weights(name, options, device, monkeypatch):
    """Few steps, so that rounding has little time to grow, under penalties strong enough to show."""
    draw = torch.randn
    with monkeypatch.context() as patch:  # VCL's noise, from the CPU's generator on any device
        patch.setattr(torch, "randn", lambda *shape, device: draw(*shape).to(device))
        config = replace(SPLIT, setting="disjoint", lr=0.01, epochs=1, lam=STRONG.get(name, 3), optimizer="sgd")
        method = build_method(name, config, device, **options)
        assert train(method).status == "ok"
    plain = method.net.mean if name.startswith("vcl") else method.net
    return torch.nn.utils.parameters_to_vector(plain.parameters()).detach().cpu()


def is_close(one, other):
    return bool((one - other).abs().max() < 2e-5)


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "options"), CASES)
def test_cuda_agrees_with_the_cpu(name, options, monkeypatch):
    cpu, gpu, again = (train_weights(name, options, device, monkeypatch) for device in ("cpu", "cuda", "cuda"))
    assert is_close(cpu, gpu) and gpu.equal(again)


@pytest.mark.parametrize(("name", "options"), [case for case in CASES if case[0] != "finetune"])
def test_the_tolerance_for_cuda_tells_each_method_from_finetuning(name, options, monkeypatch):
    method, control = (train_weights(variant, options, "cpu", monkeypatch) for variant in (name, "finetune"))
    assert not is_close(method / 10, control / 10)  # by a factor of ten


@pytest.mark.cuda
def test_a_command_trains_on_the_card_by_default_and_stores_weights_that_any_machine_opens(small_npz):
    (record,) = activity_reg.run("--data small.npz --epochs 2 --method sar")
    assert record.environment["device"] == "cuda" and record.result.status == "ok"
    assert all(tensor.is_cpu for tensor in torch.load(f"results/weights/{record.name}.pt").values())


def get_cudnn_settings():
    return torch.backends.cudnn.enabled, torch.backends.cudnn.deterministic, torch.backends.cudnn.rnn.fp32_precision


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.seen = torch.nn.LSTM(6, 6, batch_first=True), set()

    def forward(self, x):
        self.seen.add((self.training, *get_cudnn_settings()))
        return self.lstm(x[:, 0])[0][:, -1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_cudnn_is_exact_in_training_and_off_for_the_fisher_of_an_lstm(device):
    before, net = get_cudnn_settings(), Recurrent().to(device)
    assert train(common.EWC(net, build_method("finetune", device=device).tasks, SMALL)).status == "ok"
    assert (
        net.seen == {(True, True, True, "ieee"), (False, False, True, "ieee")}
        and get_cudnn_settings()[:2] == before[:2]
    )


PRECISIONS = """
import sys, torch
sys.path[:0] = sys.argv[1:]
from conftest import build_method, train
b = torch.backends
def read_allow_tf32():
    try:
        return b.cudnn.allow_tf32
    except RuntimeError:
        return None
def get_precisions():
    return [x.fp32_precision for x in (b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn.matmul, b.mkldnn.conv)]
def uses_flags(*_):
    with b.cudnn.flags(enabled=False):
        pass
for way in ("pass", "b.fp32_precision = 'tf32'", "b.fp32_precision = 'ieee'", "b.fp32_precision = 'none'",
            "b.cudnn.conv.fp32_precision = 'ieee'",
            "torch.set_float32_matmul_precision('medium')", "b.cudnn.allow_tf32 = b.cudnn.benchmark = True"):
    exec(way)
    before, allowed, method, seen = get_precisions(), read_allow_tf32(), build_method("ewc", epochs=1), set()
    method.net.register_forward_pre_hook(uses_flags)
    method.net.register_forward_hook(lambda *_: seen.update([*get_precisions(), b.cudnn.benchmark]))
    assert train(method).status == "ok" and seen == {"ieee", False}, (way, seen)
    assert get_precisions() == before and allowed in (None, read_allow_tf32()), (way, before, get_precisions())
assert b.cudnn.benchmark
"""


def test_however_the_user_set_the_precision_training_is_exact_and_gives_it_back():
    wait_for_output(
        start_process("-c", PRECISIONS, ROOT, ROOT / "tests")
    )  # in a process of its own, since not all can be undone


@contextmanager
def set_to(setter, value, default):
    setter(value)
    try:
        yield
    finally:
        setter(default)


CALLERS = {
    "autocast": lambda: torch.autocast("cpu"),
    "no_grad": torch.no_grad,
    "inference mode": torch.inference_mode,
    "doubles": lambda: set_to(torch.set_default_dtype, torch.float64, torch.float32),
    "a default device": lambda: set_to(torch.set_default_device, "meta", None),
    "a device context": lambda: torch.device("meta"),
    "no oneDNN": lambda: set_to(partial(setattr, torch.backends.mkldnn, "enabled"), False, True),
}


@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
def test_the_caller_s_settings_do_not_reach_a_run_and_come_back(caller, no_figures):
    def settings():
        made = torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)
        return made.dtype, made.device, made.requires_grad, torch.backends.mkldnn.enabled

    np.savez("small.npz", **make_arrays(shape=(16, 16)))
    line = "--data small.npz --epochs 1 --method sar --network fellowship-cnn --device cpu --out"
    (record,) = activity_reg.run(f"{line} plain")
    with caller():
        before = settings()
        activity_reg.run(f"{line} inside")
        assert settings() == before
    plain, inside = (torch.load(f"{out}/weights/{record.name}.pt") for out in ("plain", "inside"))
    torch.testing.assert_close(inside, plain, atol=0, rtol=0)


@pytest.mark.parametrize("caller", [CALLERS["autocast"], torch.no_grad])
def test_the_caller_s_settings_do_not_reach_the_loop_alone(caller):
    plain, inside = build_method("sar"), build_method("sar")
    with caller():
        train(inside)
    assert train(plain).status == "ok" and inside.theta.equal(plain.theta)


class MixedLoss(common.Finetune):
    def loss(self, x, y, task):
        with torch.autocast("cpu"):
            return super().loss(x, y, task)


class MixedNetwork(torch.nn.Sequential):
    @torch.autocast("cpu")
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("caller", [nullcontext, CALLERS["autocast"]])
@pytest.mark.parametrize(("variant", "stack"), [(MixedLoss, torch.nn.Sequential), (common.Finetune, MixedNetwork)])
def test_mixed_precision_of_one_s_own_trains_as_in_a_plain_loop(caller, variant, stack):
    plain, ours = (
        variant(stack(*m.net), m.tasks, m.config) for m in (build_method("finetune"), build_method("finetune"))
    )
    for task in plain.tasks:
        learn_task(plain, task)
    with caller():
        assert train(ours).accuracy > 0.8
        assert torch.is_autocast_enabled("cpu") == (caller is not nullcontext)
    assert ours.theta.equal(plain.theta)
    assert torch.autocast_increment_nesting() == 1 and torch.autocast_decrement_nesting() == 0


@pytest.mark.parametrize(
    ("error", "hint"),
    [
        ("CUDA error: no kernel image is available for execution on the device\nMore", "Turing or newer"),
        ("CUDA error: out of memory", "fewer --workers"),
    ],
)
def test_a_card_that_cannot_compute_gives_one_message(monkeypatch, error, hint):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError(error)))
    message = get_exit_message(activity_reg.main, "--quick")
    assert hint in message and "\n" not in message


@pytest.mark.parametrize(
    "error", ["CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED"]
)
def test_every_way_that_a_card_runs_out_gives_the_message_on_memory(run_cli, error):
    networks = {"mine": mock.Mock(side_effect=RuntimeError(error))}
    assert "error: out of memory" in get_exit_message(
        lambda flags: run_cli(*flags, networks=networks), "--network", "mine"
    )


def test_a_user_s_network_is_checked_on_its_device(monkeypatch):
    seen = []
    monkeypatch.setattr(
        runs.planning.checks, "check_network", lambda build, config, tasks: seen.append(tasks[0].x.device.type)
    )
    request = {"custom_networks": {"mine": common.build_bottleneck}, "overrides": {"network": "mine"}}
    plan = make_plan(activity_reg, "table1", lambda names: [common.bundled("mnist", 300, 10)], ["sar"], **request)
    runs.planning.checks.check_plan(plan, torch.device("meta"))
    assert seen == ["meta"]


@pytest.mark.parametrize("on_gpu", [True, False])
def test_each_tensor_of_a_checkpoint_comes_back_where_it_was(monkeypatch, on_gpu):
    """Tensors are labelled as a card's when they are saved, and the meta device plays the card that resumes."""
    method = build_method("si")
    with monkeypatch.context() as patch:
        host = method.anchor.untyped_storage().data_ptr()
        patch.setattr(
            torch.serialization, "location_tag", lambda s: "cuda:1" if on_gpu and s.data_ptr() != host else "cpu"
        )
        saved = {"net": method.net.state_dict(), "method": method.get_state(), "result": {}, "on_gpu": on_gpu}
        torch.save(saved, "run.pt")
    resumed = build_method("si", device="meta")
    runs.storage.checkpoints.restore_checkpoint(resumed, Path("run.pt"))
    assert resumed.importance.is_meta and resumed.anchor.is_cpu == on_gpu


def test_the_device_is_reported_before_training(run_cli, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    activity_reg.main(["--data", "small.npz", "--method", "finetune", "--epochs", "1"])
    line = next(line for line in capsys.readouterr().out.splitlines() if "Training on" in line or "accuracy" in line)
    assert line.startswith("Training on cpu") and "finds no GPU" in line


def test_the_cpu_s_allocator_gives_the_message_on_memory():
    with pytest.raises(SystemExit, match="out of memory"), runs.exit_on_user_error():
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError), runs.exit_on_user_error():
        torch.ones(2) @ torch.ones(3)


def test_local_ranks_share_the_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [runs.execution.devices.choose_device(None, rank).index for rank in range(4)] == [0, 1, 0, 1]
    assert runs.execution.devices.choose_device("cpu", 1).type == "cpu"
