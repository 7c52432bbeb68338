"""Other machines than this one, by mocks: their cores, their memory, and what Windows lacks."""

import importlib
import io
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import benchmark
import joblib
import matplotlib
import numpy as np
import psutil
import pytest
import torch
from conftest import make_arrays

import activity_reg
import common
import runs
from cl_utils.files import write_file
from runs.execution import devices as machine
from runs.execution import workers

SMALL = "--data small.npz --epochs 1 --method sar"


@pytest.mark.parametrize(("cores", "gigabytes", "expected"), [(8, 64, 8), (8, 4, 2), (8, 1, 1)])
def test_workers_fit_the_cores_and_the_memory(monkeypatch, cores, gigabytes, expected):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(joblib, "cpu_count", lambda: cores)
    monkeypatch.setattr(machine, "get_usable_memory", lambda: gigabytes * 1e9)
    assert machine.get_default_worker_count(None, torch.device("cpu"), 10**8) == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert machine.get_default_worker_count(None, torch.device("cpu"), 10**8) == min(2, expected)


@pytest.mark.parametrize(
    ("listing", "limits"),
    [
        ("0::/slurm/job_1/step_0/task_0", {"slurm/job_1/memory.max": 8e9, "slurm/job_1/step_0/memory.max": "max"}),
        ("4:memory:/slurm/job_1/step_0\n0::/", {"memory/slurm/job_1/memory.limit_in_bytes": 8e9}),
        ("0::/outside/this/container", {"memory.max": 8e9}),
    ],
)
def test_a_job_s_limit_counts_wherever_it_is_set(listing, limits, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=512e9))
    assert machine.get_usable_memory(tmp_path) == 512e9  # as on a Mac or on Windows
    files = {"proc/self/cgroup": listing}
    files |= {f"sys/fs/cgroup/{name}": limit if limit == "max" else int(limit) for name, limit in limits.items()}
    for name, content in files.items():
        write_file(tmp_path / name, f"{content}\n")
    assert machine.get_usable_memory(tmp_path) == 8e9


def test_a_helper_trains_no_run_that_its_parent_does_not_want(tmp_path, monkeypatch):
    (directory := tmp_path / "Łukasz 李").mkdir()
    workers.DirectoryStore(directory).add("allowed-mine", 1)
    monkeypatch.setattr(os, "environ", {workers.STORE_VARIABLE: str(directory), "WORLD_SIZE": "2", "LOCAL_RANK": "1"})
    helper = workers.Workers()
    assert [helper.claim_job(name) for name in ("other", "mine", "mine")] == [False, True, False]


def test_run_prints_to_a_file_in_a_code_page_without_greek(run_cli, monkeypatch):
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    activity_reg.run(SMALL)
    assert b"SAR, ? = 20" in output.buffer.getvalue()


@pytest.mark.parametrize("system", ["win32", "linux"])
def test_torchrun_is_advised_only_where_it_starts(small_npz, capsys, monkeypatch, system):
    monkeypatch.setattr(runs.execution.runner, "sys", SimpleNamespace(**vars(sys) | {"platform": system}))
    activity_reg.run(f"{SMALL} --seeds 0 1 --workers 2", {"sar": common.Finetune})
    output = capsys.readouterr().out
    assert "stay in this process" in output and ("torchrun" in output) == (system == "linux")


def test_the_benchmark_imports_on_windows_and_names_the_parts_that_need_linux(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "resource", None)
    importlib.reload(benchmark)
    monkeypatch.setattr(benchmark, "sys", SimpleNamespace(platform="win32"))
    for part in ("workers", "busy", "memory"):
        benchmark.PARTS[part]()
        assert "needs Linux" in capsys.readouterr().out


def test_a_figure_is_the_same_whatever_the_user_s_matplotlibrc_contains():
    np.savez("small.npz", **make_arrays())
    activity_reg.run(SMALL)
    figure = Path("results/activity_reg/custom/custom.png")
    default_png = figure.read_bytes()
    figure.unlink()
    with matplotlib.rc_context({"axes.formatter.use_mathtext": True, "axes.facecolor": "black", "text.usetex": True}):
        activity_reg.run(f"{SMALL} --report")
        assert matplotlib.rcParams["text.usetex"]
    assert figure.read_bytes() == default_png
