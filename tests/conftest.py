import csv
import json
import math
import os
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import activity_reg
import common
import reg_shortcomings
import runs
from cl_utils import downloads

ROOT = Path(__file__).resolve().parent.parent
METHODS = {**activity_reg.METHODS, **reg_shortcomings.METHODS}
SMALL = common.Config(tasks=3, epochs=2, batch_size=16, memory=12, fisher_samples=20)
SPLIT = replace(SMALL, split="classes", setting="task-label")
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Every test runs in an empty directory, and can reach no host but this one."""
    urlopen = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    def loopback_only(request, **options):
        if not request.full_url.startswith("http://127.0.0.1:"):
            raise OSError("no network")
        return urlopen(request, **options)

    monkeypatch.setattr(urllib.request, "urlopen", loopback_only)
    monkeypatch.setattr(downloads, "TIMEOUT", 0.01)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)  # for the networks that a test makes itself


@pytest.fixture(autouse=True)
def cpu_only(request, monkeypatch):
    """A test finds no GPU, unless it is marked `cuda`."""
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def unmodified_source(tmp_path_factory):
    """The source under test counts as unmodified, so that a stale hash fails one test instead of many."""
    path = tmp_path_factory.mktemp("source") / "source_hashes.json"
    path.write_text(json.dumps(compute_source_hashes()))
    with mock.patch.object(runs.storage.source_hash, "STORED_HASHES", path):
        yield


def compute_source_hashes():
    scripts = (activity_reg, reg_shortcomings)
    return {script.__name__: runs.storage.source_hash.compute_source_hash(script.SCRIPT) for script in scripts}


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes longer than these small runs."""
    monkeypatch.setattr(runs.reporting.figures, "render_figures", lambda results: {})


@pytest.fixture
def shell(monkeypatch):
    """Calls in this process count as shell commands on one core. Without this they are calls from Python."""
    monkeypatch.setattr(runs.execution.workers, "is_shell_command", lambda script: True)
    monkeypatch.setattr(runs.execution.devices, "get_default_worker_count", lambda *arguments: 1)


@pytest.fixture
def trained_configs(monkeypatch):
    """The configuration of each run that is trained."""
    seen, add = [], runs.storage.store.RecordStore.add
    monkeypatch.setattr(runs.storage.store.RecordStore, "add", lambda *args: seen.append(args[1].config) or add(*args))
    return seen


@contextmanager
def interrupt_after(steps=math.inf, runs=math.inf):
    """Ctrl-C, at the first step beyond that many steps or runs."""
    bars = []

    def update(bar):
        bars.append(bar)
        if len(bars) > steps or len({id(bar) for bar in bars}) > runs:
            raise KeyboardInterrupt

    with mock.patch("tqdm.tqdm.update", update):
        yield


class InMemoryStore(runs.storage.store.RecordStore):
    """Records that are on no disk."""

    def __init__(self, plan, results):
        """`results` has the Result of each Config."""
        self.made = {}
        for config, result in results.items():
            self.made[config] = runs.Record(
                config, "data", plan.name, plan.method_specs[config.method].uses, "", {"device": "cpu"}, result
            )

    def find(self, config, data):
        return self.made.get(config)

    def list_seeds(self):
        return dict.fromkeys(METHODS, {config.seed for config in self.made})


def make_plan(script, name, load=lambda names: [], requested_methods=(), **options):
    request = runs.Request(
        Path(script.__file__).stem, script.METHODS, script.get_default_lambda, methods=requested_methods, **options
    )
    return runs.planning.plan.Plan(name, script.EXPERIMENTS[name], request, load, script.ORIGINAL_EXPERIMENTS[name])


def make_arrays(classes=6, shape=(6, 6), train=30, test=10, seed=0):
    """Bytes that are easy to learn: a pattern for each class, under noise."""
    rng = np.random.default_rng(seed)
    patterns, result = rng.integers(0, 2, (classes, *shape)) * 160, {}
    for part, count in (("train", train), ("test", test)):
        y = np.arange(classes * count) % classes
        result[f"x_{part}"] = (patterns[y] + rng.integers(0, 96, (len(y), *shape))).astype(np.uint8)
        result[f"y_{part}"] = y
    return result


def build_method(name, config=SMALL, device="cpu", shape=(6, 6), **changes):
    config = replace(config, method=name, **changes)
    tasks = common.make_tasks(config, [common.make_dataset(*make_arrays(shape=shape).values())], device)
    return METHODS[name](common.make_network(config, tasks), tasks, config)


def learn_task(method, task):
    for _ in common.fit(method, method.begin(task)):
        pass
    method.end(task)


def train(method):
    return common.train(method, progress={"disable": True})


@pytest.fixture
def small_npz(no_figures):
    np.savez("small.npz", **make_arrays())


@pytest.fixture
def run_cli(small_npz, shell):
    """Runs activity_reg.py on a small file, as from a shell, and returns the rows of its results.csv."""

    def run(*flags, **options):
        activity_reg.main(["--data", "small.npz", "--epochs", "2", "--device", "cpu", *flags], **options)
        return read_csv_rows("results/activity_reg/custom")

    return run


@pytest.fixture
def stub_training(monkeypatch, run_cli):
    """Replaces training by a function from a run's configuration to its accuracy, or to None if it diverges."""

    def set_accuracy(accuracy):
        def make_result(method, *args):
            score = accuracy(method.config)
            return common.Result("diverged") if score is None else common.Result(matrix=[[score]])

        monkeypatch.setattr(runs.storage.checkpoints, "train_with_checkpoints", make_result)

    return set_accuracy


def read_csv_rows(directory):
    with open(Path(directory, "results.csv")) as file:
        return list(csv.DictReader(file))


def read_records(out="results"):
    return [runs.read_record(path) for path in sorted(Path(out, "records").glob("*.json"))]


def read_results(out):
    """Each record's result, but for its time."""
    return {record.name: replace(record.result, seconds=0) for record in read_records(out)}


def get_exit_message(main, *flags):
    with pytest.raises(SystemExit) as stop:
        main(list(flags))
    assert stop.value.code not in (0, None)
    return str(stop.value.code)


def compile_latex(tables):
    """They must fit a plain article."""
    inputs = "".join(rf"\input{{{path.as_posix()}}}\clearpage" for path in tables)
    Path("paper.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{inputs}\end{{document}}")
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], capture_output=True, errors="replace")
    assert done.returncode == 0 and "Overfull" not in done.stdout and "too large" not in done.stdout, done.stdout


def start_process(*command, **more):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
    return subprocess.Popen([sys.executable, *map(str, command)], **{"env": ENVIRONMENT} | options | more)


def wait_for_output(process):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.terminate()
    assert process.returncode == 0, output
    return output
