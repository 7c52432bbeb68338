"""A run explains itself: its plan, its progress, its loss, and where it diverged."""

import gc
import os
import re
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
import torch
from conftest import METHODS, SPLIT, build_method, interrupt_after, read_records, train
from torch.utils._python_dispatch import TorchDispatchMode

import activity_reg
import common
import reg_shortcomings
import runs
from cl_utils.progress import RunBar, make_progress_bar

SMALL = "--data small.npz --epochs 2 --device cpu"


def test_the_opening_counts_all_the_runs_and_names_the_slow_ones(shell, no_figures, capsys):
    line = "--quick --tasks 2 --epochs 1 --batch-size 3000 --network linear --device cpu --method"
    activity_reg.run(f"{line} ewc")
    capsys.readouterr()
    activity_reg.run(f"{line} vcl ewc sar")
    output = capsys.readouterr().out
    runs, slow, device, directory = output.splitlines()[:4]
    assert (runs, slow) == ("3 runs in all: 2 to train, 1 reused.", "The slow ones come last: VCL.")
    assert re.fullmatch(r"Training on cpu \(.*\), with 1 worker.", device)
    assert str(Path("results/quick/activity_reg")) in directory
    assert re.findall(r"^\[(\d/\d)\] .*?: (\w+)", output, re.MULTILINE) == [("2/3", "SAR"), ("3/3", "VCL")]


def test_it_counts_the_final_runs_before_their_lambda_is_chosen(run_cli, trained_configs, capsys):
    for expected in ("8 to train, 0 reused", "0 to train, 8 reused"):
        activity_reg.run(f"{SMALL} --method sar gem --tune 1 2 --seeds 0 1 2")
        assert f"8 runs in all: {expected}" in capsys.readouterr().out and len(trained_configs) == 8


@pytest.fixture
def slow_clock(monkeypatch):
    """Each step seems to take half a minute, so each is shown."""
    monkeypatch.setattr("tqdm.std.time", count(step=30).__next__)


@pytest.mark.skipif(sys.platform == "win32", reason="uses a pseudo-terminal")
@pytest.mark.parametrize("size", [(24, 80), (0, 0)], ids=["usual", "Colab's"])
def test_a_terminal_gets_one_bar_on_one_line_without_cursor_codes(small_npz, slow_clock, monkeypatch, size):
    import termios

    reader, writer = os.openpty()
    termios.tcsetwinsize(writer, size)
    monkeypatch.setattr(os, "environ", {})
    name = "a-method-with-quite-a-long-name"
    with open(writer, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        patch.setattr(sys, "__stdout__", terminal)
        activity_reg.run(f"{SMALL} --method {name}", {name: common.Finetune})
        text = os.read(reader, 10_000).decode()
    os.close(reader)
    bars = re.findall(r"\r([^\r]*\|([^\r]*)\|[^\r]*)", text)
    assert len(bars) == 6 and all(len(line) < 80 and len(bar) >= 10 for line, bar in bars)
    assert re.search(r"task 2/3, epoch 2/2, loss 0\.\d+ ", text) and "\x1b" not in text and "\n" not in text


class Logger:
    text = ""

    def write(self, text):
        self.text += text

    def flush(self):
        pass


@pytest.mark.parametrize("call", [activity_reg.run, activity_reg.main])
def test_a_log_gets_plain_lines_and_no_stream_at_all_is_no_fault(
    small_npz, slow_clock, trained_configs, monkeypatch, call
):
    monkeypatch.setattr(sys, "stderr", log := Logger())
    call(f"{SMALL} --method si".split())
    assert "task 2/3, epoch 2/2, loss 0." in log.text and "\r" not in log.text and log.text.count("\n") == 6
    monkeypatch.setattr(sys, "stderr", None)
    monkeypatch.setattr(sys, "stdout", None)
    call(f"{SMALL} --method si".split())
    assert len(trained_configs) == 2


def test_a_log_line_is_one_write_so_that_another_worker_cannot_split_it(small_npz, slow_clock, monkeypatch):
    writes = []
    monkeypatch.setattr(sys, "stdout", mock.Mock(write=writes.append, encoding="utf-8", isatty=lambda: False))
    monkeypatch.setattr(sys, "stderr", sys.stdout)
    activity_reg.run(f"{SMALL} --method si")
    assert any("task 2/3, epoch 2/2" in text for text in writes) and any("test accuracy" in text for text in writes)
    assert all(text.endswith("\n") for text in writes if text)


def test_a_further_worker_prints_only_its_finished_runs(small_npz, slow_clock, monkeypatch, capsys):
    for module in (runs.console, runs.execution.workers):
        monkeypatch.setattr(module, "get_rank", lambda: 1)
    activity_reg.run(f"{SMALL} --method si")
    output = capsys.readouterr()
    assert not output.err and re.fullmatch(r"\[1/1\] .*test accuracy.*\n", output.out)


class Noting(common.Finetune):
    def setup(self):
        self._seen = []

    def loss(self, x, y, task):
        loss = 3 * super().loss(x, y, task)
        self._seen.append(loss.item())
        return loss

    def end(self, task):
        self.gradient(1000 * super().loss(*task.sample(5, self.rng), task))  # no step's loss


def test_the_record_keeps_the_mean_loss_of_each_epoch():
    plain = build_method("finetune")
    method = Noting(plain.net, plain.tasks, plain.config)
    losses = torch.tensor(train(method).losses)
    torch.testing.assert_close(losses, torch.tensor(method._seen).view(3, 2, -1).mean(2), rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", METHODS)
def test_every_method_has_a_loss_for_each_epoch(name):
    losses = train(build_method(name, SPLIT, epochs=3, lr=0.01)).losses
    assert [len(task) for task in losses] == [3] * (1 if name == "expert" else 3)
    assert all(0 < loss < 5 for task in losses for loss in task)


def test_a_method_with_its_own_optimizer_has_losses_and_measuring_them_changes_no_weight():
    class Backward(common.Finetune):
        def step(self, x, y, task):
            self.net.zero_grad()
            self.loss(x, y, task).backward()
            torch.optim.SGD(self.net.parameters(), self.config.lr).step()

    plain = build_method("finetune")
    method = Backward(build_method("finetune").net, plain.tasks, plain.config)
    assert all(second < first for first, second in train(method).losses)
    assert train(plain).status == "ok" and method.theta.equal(plain.theta)


def test_a_resumed_run_keeps_its_earlier_losses(run_cli):
    (whole,) = activity_reg.run(f"{SMALL} --method sar --out whole")
    with pytest.raises(KeyboardInterrupt), interrupt_after(steps=3):
        activity_reg.run(f"{SMALL} --method sar")
    activity_reg.run(f"{SMALL} --method sar")
    assert read_records()[0].result.losses == whole.result.losses and len(whole.result.losses) == 3


def test_on_a_gpu_no_step_reads_a_value_back(monkeypatch):
    """A value is read back at the ends of epochs and tasks, so more steps in an epoch must add no reads."""

    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **(kwargs or {}))

    def reads(batch_size):
        with Reads() as seen:
            train(build_method("sar", batch_size=batch_size, tasks=2, epochs=1))
        return seen.count

    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert reads(1) == reads(90) > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method sar --lambda 1e20", "diverged in task 2, epoch 1: lower --lambda or --lr"),
        ("--method sar --lr 1e20", "diverged in task 1, epoch 1: lower --lr"),
    ],
)
def test_a_divergence_reports_where_it_came_and_what_to_lower(run_cli, capsys, flags, message):
    for times in (2, 1):  # as it trains and under the table, and then only under the table
        activity_reg.run(f"{SMALL} {flags}")
        assert capsys.readouterr().out.count(message) == times


@pytest.mark.parametrize(("step", "task", "epoch"), [(1, 1, 1), (11, 1, 1), (12, 1, 2), (22, 1, 2), (23, 2, 1)])
def test_the_epoch_is_that_of_the_step_that_blew_up(step, task, epoch):
    method, steps = build_method("finetune"), count(1)  # 11 steps an epoch
    method.descend = lambda gradient: method.theta.add_(1e9 if next(steps) == step else 1e-3)
    result = train(method)
    assert (len(result.matrix) + 1, result.diverged_in_epoch) == (task, epoch)


@pytest.mark.parametrize("terminal", [False, True])
def test_ctrl_c_while_a_bar_is_being_made_prints_no_traceback(monkeypatch, terminal):
    def interrupted(bar, *arguments, **options):
        bar.disable = False
        raise KeyboardInterrupt

    unraisable = []
    monkeypatch.setattr(sys, "unraisablehook", unraisable.append)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with mock.patch("tqdm.tqdm.__init__", interrupted), suppress(KeyboardInterrupt):
        make_progress_bar(total=3)
    gc.collect()
    assert not unraisable


@pytest.mark.parametrize(
    ("script", "flags", "expected"),
    [
        (activity_reg, "--data small.npz", "500 steps, in up to 500 epochs. --epochs"),
        (activity_reg, "--data small.npz --batch-size 6 --set min_steps=200", "200 steps, in up to 20 epochs"),
        (reg_shortcomings, "--datasets small.npz --experiment figure3", "500 steps, in up to 250 epochs"),
        (activity_reg, "--data small.npz --batch-size 1", ""),
        (activity_reg, "--data small.npz --epochs 2", ""),
    ],
)
def test_the_opening_reports_when_the_floor_on_the_steps_makes_a_run_long(small_npz, capsys, script, flags, expected):
    with pytest.raises(KeyboardInterrupt), interrupt_after(steps=0):
        script.run(f"{flags} --method si")
    opening = capsys.readouterr().out.partition("Training on")[0]
    assert expected in opening and ("--epochs" in opening) == bool(expected)


@pytest.mark.parametrize("learned", [0, 1], ids=["new", "resumed"])
def test_the_time_left_leaves_out_what_came_before_the_first_step(monkeypatch, capsys, learned):
    """VCL first trains a plain network. Counted as a part of one step, that would promise days."""
    now = mock.Mock(return_value=0)
    monkeypatch.setattr("tqdm.std.time", now)
    bar = RunBar([11] * (learned + 1), learned, "VCL")
    with bar.line:
        now.return_value = 3600
        bar.start_task(learned, epochs=1, epoch_steps=11)
        now.return_value += 30
        bar.line.update()
    assert re.findall(r"(\S+) left", capsys.readouterr().err) == ["05:00"]
