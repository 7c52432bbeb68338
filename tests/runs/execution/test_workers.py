"""Several processes: our helpers, torchrun's workers on 127.0.0.1, kill -9, and two commands with one --out."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import joblib
import pytest
import torch
from conftest import ENVIRONMENT, ROOT, read_csv_rows, read_records, read_results, start_process, wait_for_output
from torch import nn

import activity_reg
from runs.execution import workers

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")
FLAGS = ["--data", "small.npz", "--epochs", "2", "--method", "si", "sar", "--seeds", "0", "1", "--tune"]

# activity_reg.py, but the first process to reach SAR's third task at seed 1 is killed there.
CRASHING_SCRIPT = f"""
import os, sys
sys.path.insert(0, {str(ROOT)!r})
import activity_reg, runs
save = runs.storage.checkpoints.save_tensors

def save_and_die(path, saved):
    save(path, saved)
    if "sar-seed1" in path.name and len(saved["result"]["matrix"]) == 2 and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), {int(getattr(signal, "SIGKILL", 9))})

runs.storage.checkpoints.save_tensors = save_and_die
activity_reg.main()
"""


def torchrun(*command):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    address = ["--master-addr", "127.0.0.1", "--master-port", port]
    return start_process("-m", "torch.distributed.run", "--nproc-per-node", 2, *address, *command)


def test_two_workers_equal_one_and_resume_after_a_kill(small_npz):
    activity_reg.run(FLAGS)
    Path("doomed.py").write_text(CRASHING_SCRIPT)
    killed = torchrun("doomed.py", *FLAGS, "--out", "shared")
    before = killed.communicate(timeout=300)[0]
    assert killed.returncode != 0 and os.path.exists("killed"), before
    kept = {path: path.stat().st_mtime_ns for path in Path("shared/records").glob("*.json")}
    after = wait_for_output(torchrun("doomed.py", *FLAGS, "--out", "shared", "--resume"))
    assert read_results("shared") == read_results("results") and len(read_csv_rows("shared/activity_reg/custom")) == 4
    assert len(kept) >= 10 and kept == {path: path.stat().st_mtime_ns for path in kept}
    assert re.search(r"Resuming sar-seed1-\w+ after task 2", after) and after.count("custom is in") == 1
    assert before.count("validation accuracy") + before.count(": diverged") == 10  # each trial ran once


OWN = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
import activity_reg
activity_reg.main(methods=dict(mine=type("Mine", (activity_reg.SAR,), dict())))
"""


def test_torchrun_s_workers_train_own_runs_again_and_once_each(small_npz):
    flags = ["--data", "small.npz", "--epochs", "2", "--method", "mine", "--seeds", "0", "1", "2"]
    activity_reg.run(flags, {"mine": type("Mine", (activity_reg.SAR,), {})})
    Path("own.py").write_text(OWN)
    output = wait_for_output(torchrun("own.py", *flags))
    (earlier,) = Path("results/earlier").iterdir()
    assert output.count("test accuracy 0") + output.count("test accuracy 1") == 3 and "Reused" not in output
    assert read_results("results") == read_results(earlier)


def test_two_commands_share_one_directory(run_cli):
    flags = ["--data", "small.npz", "--epochs", "2", "--seeds", "0", "1", "--method", "gem"]
    both = [
        start_process(ROOT / "activity_reg.py", "--workers", "1", *flags, other, "--out", "shared")
        for other in ("si", "sar")
    ]
    run_cli(*flags, "si", "sar")
    list(map(wait_for_output, both))
    assert read_results("shared") == read_results("results") and len(read_csv_rows("shared/activity_reg/custom")) == 6


UNSET = {name: value for name, value in ENVIRONMENT.items() if not name.endswith("NUM_THREADS")}
ENDLESS = ["--data", "small.npz", "--epochs", "100000", "--method", "si", "--tasks", "2", "--seeds", "0", "1"]
ENDLESS += ["--device", "cpu"]

# A program with no main guard. Its own process is slow, so that the helper gets runs to do.
PROGRAM = f"""
import sys, time
sys.path.insert(0, {str(ROOT)!r})
import activity_reg, runs

print("the program starts")
start_workers = runs.execution.workers.Workers.start_children

def start_and_wait(self, *arguments):
    start_workers(self, *arguments)
    deadline = time.monotonic() + 120
    while not list(activity_reg.Path("shared/records").glob("*.json")):
        assert time.monotonic() < deadline, "no child process stored a record before the timeout"
        time.sleep(0.1)
    activity_reg.Path("child-trained").touch()  # not a print, which a child's output could split

runs.execution.workers.Workers.start_children = start_and_wait
print(len(activity_reg.run(sys.argv[1:])), "returned")
"""


def test_helpers_give_the_results_of_one_process(small_npz):
    activity_reg.run(FLAGS)
    Path("program.py").write_text(PROGRAM)
    output = wait_for_output(start_process("program.py", *FLAGS, "--out", "shared", "--workers", "2", env=UNSET))
    assert output.count("the program starts") == 1 and Path("child-trained").exists()
    assert "without any patch from your program" in output
    assert "4 returned" in output and output.count("validation accuracy") == 10 and output.count("Read small") == 1
    assert read_results("shared") == read_results("results")
    assert {record.environment["threads"] for record in read_records("shared")} == {1}


def test_the_helpers_of_a_copy_of_the_script_train_the_copy_s_runs(run_cli):
    """The copy's own process waits for a record, so only its helper can make the first."""
    text = (ROOT / "activity_reg.py").read_text().replace("lam * penalty", "lam * 2 * penalty")
    Path("my_activity_reg.py").write_text(text)
    program = PROGRAM.replace("import activity_reg, runs", "import my_activity_reg as activity_reg, runs")
    Path("my-activity-reg").write_text(program)  # like an installed command
    flags = ["--data", "small.npz", "--epochs", "2", "--method", "sar", "--seeds", "0", "1", "--workers", "2"]
    wait_for_output(start_process("my-activity-reg", *flags, "--out", "shared"))
    assert Path("child-trained").exists()
    assert [record.config.source[:5] for record in read_records("shared")] == ["edit-", "edit-"]


def list_group_processes(group):
    """The living processes of a process group, and their command lines."""
    listing = subprocess.check_output(["ps", "-A", "-ww", "-o", "pid=,pgid=,stat=,args="], text=True)
    lines = [line.split(None, 3) for line in listing.splitlines()]
    return {int(pid): command for pid, pgid, state, command in lines if int(pgid) == group and state[0] != "Z"}


@pytest.mark.skipif(joblib.cpu_count() < 2, reason="needs two cores")
@pytest.mark.parametrize("how", ["ctrl-c", "kill -9"])
def test_a_command_spreads_by_itself_and_leaves_no_worker_behind(run_cli, how):
    def hear_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    process = start_process(
        ROOT / "activity_reg.py", *ENDLESS, env=UNSET, start_new_session=True, preexec_fn=hear_ctrl_c
    )
    try:
        assert "with 2 workers" in next(line for line in process.stdout if line.startswith("Training on cpu"))
        assert any("spawn_main" in command for command in list_group_processes(process.pid).values())
        if how == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        else:
            process.kill()
        output = process.communicate(timeout=120)[0]  # the pipe closes when the last process has gone
        assert "Traceback" not in output and "leaked" not in output
        assert (process.returncode == 130) == (how == "ctrl-c")
        deadline = time.monotonic() + 30
        while list_group_processes(process.pid) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not list_group_processes(process.pid)
    finally:
        for pid in list_group_processes(process.pid):
            os.kill(pid, signal.SIGKILL)


def test_a_dead_helper_ends_the_command_with_a_message(run_cli, monkeypatch):
    start_workers = workers.Workers.start_children

    def start_and_kill(self, *arguments):
        start_workers(self, *arguments)
        self.children[0].kill()
        self.children[0].join()

    monkeypatch.setattr(workers.Workers, "start_children", start_and_kill)
    with pytest.raises(SystemExit, match="A worker stopped.*fewer --workers"):
        run_cli("--method", "si", "sar", "--workers", "2")


def test_only_a_large_network_or_the_user_gets_more_threads(small_npz, monkeypatch, capsys):
    def threads(*flags):
        wide = {"wide": lambda shape, outputs: nn.Sequential(nn.Flatten(), nn.Linear(36, 30_000))}
        line = ["--data", "small.npz", "--method", "finetune", "--epochs", "1", "--device", "cpu", *flags]
        return activity_reg.run(line, networks=wide)[0].environment["threads"]

    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(os, "getloadavg", lambda: (0.1, 0, 0))
    torch.set_num_threads(2)
    try:
        assert (threads(), threads("--network", "wide", "--workers", "2"), torch.get_num_threads()) == (1, 2, 2)
        assert "stay in this process" in capsys.readouterr().out
        monkeypatch.setattr(os, "getloadavg", lambda: (2.1, 0, 0))
        assert threads("--network", "wide", "--seeds", "1") == 1
        monkeypatch.setenv("OMP_NUM_THREADS", "2")
        assert threads("--seeds", "1") == 2
    finally:
        torch.set_num_threads(1)


def test_training_goes_on_when_the_output_has_no_reader(run_cli):
    process = start_process(ROOT / "activity_reg.py", *FLAGS, "--workers", "1")
    process.stdout.close()
    assert process.wait(300) == 0 and len(read_csv_rows("results/activity_reg/custom")) == 4
