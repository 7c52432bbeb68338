"""The runs behind the default λ of activity_reg.py: python docs/defaults.py

It sweeps each method on validation data, and then tries the defaults on three other benchmarks. Records go to
results/defaults; the published ones are in docs/records.
"""

import subprocess
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import activity_reg
import runs
from runs.planning.plan import round_lambda
from runs.reporting.tables import format_accuracy


class Benchmark(NamedTuple):
    title: str
    data: str
    setting: str
    classes: int  # in a head
    network: str = "mlp"
    optimizer: str = ""
    more: str = ""

    def make_argv(self, flags: str) -> list[str]:
        tasks = "--split permute" if "permuted" in self.title else f"--setting {self.setting}"
        line = f"--data {self.data} {tasks} --network {self.network} --optimizer {self.optimizer or 'sgd'} {self.more}"
        line += " --epochs 10"  # also on the small benchmarks, which would get more by default
        return f"{line} {flags} --out results/defaults".split()

    def run(self, flags: str) -> None:
        """Run it as a shell command, which reuses finished runs and gives them their published names."""
        status = subprocess.call([sys.executable, activity_reg.SCRIPT, *self.make_argv(flags)])
        if status:
            sys.exit(status)

    def select_records(self, records: Sequence[runs.Record], method: str, score_on: str) -> list[runs.Record]:
        expected = self.data, self.setting, self.network, self.optimizer, method, score_on
        fields = "benchmark", "setting", "network", "optimizer", "method", "score_on"
        return [record for record in records if tuple(getattr(record.config, field) for field in fields) == expected]


KMNIST = Benchmark("KMNIST, task", "kmnist", "task-label", 2)
FASHION = Benchmark("Fashion, domain", "fashion-mnist", "joint", 2)
FOR_PREDICTIONS = [
    KMNIST,
    FASHION,
    Benchmark("Fashion, class", "fashion-mnist", "disjoint", 10),
    Benchmark("Fashion sample, class, CNN", "fashion-mnist-sample", "disjoint", 10, network="fellowship-cnn"),
    Benchmark("MNIST, class, Adam", "mnist", "disjoint", 10, optimizer="adam"),
    Benchmark("CIFAR-100, class", "cifar100", "disjoint", 100, more="--tasks 10 --memory-batch 32"),
]
# A penalty on weights keeps next to nothing of a class-incremental benchmark, so none of those can choose its λ.
FOR_PENALTIES = [
    KMNIST,
    FASHION,
    Benchmark("Fashion sample, task, CNN", "fashion-mnist-sample", "task-label", 2, network="fellowship-cnn"),
    Benchmark("MNIST, domain, Adam", "mnist", "joint", 2, optimizer="adam"),
    Benchmark("CIFAR-100, task", "cifar100", "task-label", 10, more="--tasks 10"),
]
UNSEEN = [
    Benchmark("KMNIST, class", "kmnist", "disjoint", 10),
    Benchmark("small notMNIST, class, Adam", "notmnist-small", "disjoint", 10, optimizer="adam"),
    Benchmark("MNIST sample, permuted", "mnist-sample", "joint", 10, more="--tasks 5"),
]
PER_CLASS = {
    "sar": (1, 3, 10, 30, 100),
    "dar": (1, 3, 10, 30, 100),
    "replay": (0.1, 0.3, 1, 3, 10),
    "lwf": (0.1, 0.3, 1, 3, 10, 30, 100),
}
PENALTIES = {"ewc": (10, 100, 1000, 10_000), "si": (0.1, 1, 10, 100)}
TUNED = ("sar", "dar", "replay")


def get_lambda(method: str, value: float, benchmark: Benchmark) -> float:
    return round_lambda(value * benchmark.classes) if method in PER_CLASS else value


def get_sweep(records: Sequence[runs.Record], method: str) -> dict[float, dict[str, runs.Record]]:
    """Return the trial on each benchmark, for each value."""
    found: dict[float, dict[str, runs.Record]] = {value: {} for value in (PER_CLASS | PENALTIES)[method]}
    for benchmark in FOR_PREDICTIONS if method in PER_CLASS else FOR_PENALTIES:
        trials = {record.config.lam: record for record in benchmark.select_records(records, method, "validation")}
        for value, row in found.items():
            row[benchmark.title] = trials[get_lambda(method, value, benchmark)]
    return found


def compute_means(records: Sequence[runs.Record], method: str) -> dict[float, float]:
    """Return the mean accuracy over the benchmarks, for each value that diverges on none of them."""
    all_means = {
        value: np.mean([r.result.accuracy for r in row.values()]) for value, row in get_sweep(records, method).items()
    }
    return {value: float(mean) for value, mean in all_means.items() if not np.isnan(mean)}


def choose_default(records: Sequence[runs.Record], method: str) -> float:
    """Return the lowest value within 0.005 of the best. A value is too risky if the next one up diverges anywhere."""
    mean = compute_means(records, method)
    safe = [value for value, higher in pairwise((PER_CLASS | PENALTIES)[method]) if value in mean and higher in mean]
    return min(value for value in safe if mean[value] > max(mean[other] for other in safe) - 0.005)


def make_sweep_rows(records: Sequence[runs.Record], methods: Sequence[str], heading: str) -> list[dict[str, str]]:
    rows = []
    for method in methods:
        mean = compute_means(records, method)
        for value, trials in get_sweep(records, method).items():
            row = {"Method": runs.get_style(method).name, heading: f"{value:g}"}
            row |= {title: format_accuracy([record]) for title, record in trials.items()}
            rows.append(row | {"Mean": f"{mean[value]:.3f}" if value in mean else ""})
    return rows


def make_check_rows(records: Sequence[runs.Record]) -> list[dict[str, str]]:
    """Return each default beside the λ that --tune chose, over three seeds."""
    rows = []
    for benchmark in UNSEEN:
        for method in (*PER_CLASS, *PENALTIES):
            finals = benchmark.select_records(records, method, "test")
            default = round_lambda(activity_reg.get_default_lambda(method, benchmark.classes))
            row = {"Benchmark": benchmark.title, "Method": runs.get_style(method).name, "Default λ": f"{default:g}"}
            row |= {
                "Accuracy": format_accuracy([r for r in finals if r.config.lam == default]),
                "Tuned λ": "",
                "Tuned": "",
            }
            if method in TUNED:
                trials = benchmark.select_records(records, method, "validation")
                tuned = max(trials, key=lambda trial: np.nan_to_num(trial.result.accuracy)).config.lam
                row |= {"Tuned λ": f"{tuned:g}", "Tuned": format_accuracy([r for r in finals if r.config.lam == tuned])}
            rows.append(row)
    return rows


if __name__ == "__main__":
    with runs.exit_on_user_error():
        for method, values in (PER_CLASS | PENALTIES).items():
            for benchmark in FOR_PREDICTIONS if method in PER_CLASS else FOR_PENALTIES:
                grid = " ".join(str(get_lambda(method, value, benchmark)) for value in values)
                benchmark.run(f"--method {method} --tune {grid}")
        for benchmark in UNSEEN:
            benchmark.run(f"--seeds 0 1 2 --method {' '.join([*PER_CLASS, *PENALTIES])}")
            benchmark.run(f"--seeds 0 1 2 --method {' '.join(TUNED)} --tune")
