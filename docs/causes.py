"""The checks behind the causes that added.md gives.

    python docs/causes.py [answers] [batch] [fisher] [margin] [memorised]   (default: all)

Each prints a measurement. `answers` and `margin` need runs of noise-permuted, and train those that results/ lacks.
"""

import argparse
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import activity_reg
import common
import runs
from common import Config, Dataset, Task


class GEMWithoutMargin(activity_reg.GEM):
    """Eq. 5 alone. The margin, which AR leaves to GEM's defaults, also descends on every memory after a conflict."""

    def step(self, x: Tensor, y: Tensor, task: Task) -> None:
        gradients = self.compute_gradients(x, y, task)
        self.descend(common.gem_project(gradients[0], gradients[1:], margin=0))


def train_first_task[M: common.Method](method_class: type[M], config: Config, data: Dataset) -> M:
    """Return a method that has learned the first task only. Every method ends that task with the same weights."""
    tasks = common.make_tasks(config, [data])
    method = method_class(common.make_network(config, tasks), tasks[:1], config)
    common.train(method, progress={"disable": True})
    return method


def count_changed_predictions(old: Tensor, new: Tensor, labels: Tensor) -> Counter[str]:
    """Return what has become of the answers on some stored samples."""
    wrong = old != labels
    changed = old != new
    kinds = {
        "wrong": wrong,
        "wrong, and the same now": wrong & ~changed,
        "wrong, and the stored label now": wrong & (new == labels),
        "wrong, and another mistake now": wrong & changed & (new != labels),
        "right": ~wrong,
        "right, and wrong now": ~wrong & changed,
    }
    return Counter({name: int(mask.sum()) for name, mask in kinds.items()})


def print_predictions(flags: str = "--method gem dar --seeds 0 1 2 3 4") -> None:
    """AR §3.1's mechanism, on the first task's memory: the answers just after that task, and after the last."""
    line = f"--experiment noise-permuted --label-noise 0.2 --out results --resume {flags}"
    records = activity_reg.run(line, {"gem-no-margin": GEMWithoutMargin})
    data = common.DATASETS[records[0].config.datasets[0]](Path("data"))
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for record in records:
        gem = train_first_task(activity_reg.GEM, record.config, data)  # DAR stores the same samples
        ((x, labels, _),) = gem.memories
        old = common.logits_of(gem.net, x).argmax(1)
        gem.net.load_state_dict(torch.load(f"results/weights/{record.name}.pt"))
        new = common.logits_of(gem.net, x).argmax(1)
        print(f"{record.config.method}, seed {record.config.seed}: accuracy {record.result.accuracy:.3f}")
        counts[record.config.method].update(count_changed_predictions(old, new, labels))
    for method, count in counts.items():
        print(f"{method}, summed over the seeds:", "; ".join(f"{name}: {n}" for name, n in count.items()))


def print_batch_fisher() -> None:
    """The two Fishers of one model, on the same samples, after Table 1's first task."""
    data = common.bundled("mnist")
    for seed in range(5):
        config = replace(activity_reg.PERMUTED_MNIST, seed=seed)
        batch = train_first_task(activity_reg.BatchEWC, config, data)
        batch.rng = config.make_rng("method", 0)
        per_sample = common.EWC.fisher(batch, batch.tasks[0])
        ratio = per_sample.sum() / batch.importance.sum()
        print(f"Seed {seed}: EWC's penalty has {ratio:.0f} times the trace of ewc-batch's")


def compute_fisher_trace(config: Config, data: Dataset) -> float:
    """Return the trace of EWC's Fisher after the first task."""
    return float(train_first_task(common.EWC, config, data).importance.sum())


def print_fisher_sizes() -> None:
    data = common.load_notmnist_shifted(Path("data"))
    for rate in activity_reg.NOISE.values:
        configs = [replace(activity_reg.SHIFTED_NOTMNIST, label_noise=rate, seed=seed) for seed in range(5)]
        sizes = ", ".join(f"{size:.3g}" for size in sorted(compute_fisher_trace(config, data) for config in configs))
        print(f"Label noise {rate}: the Fisher's trace at five seeds is {sizes}")


def compute_memorised_share(config: Config, data: Dataset) -> float:
    """Return the share of the first task's wrong labels that the model answers with, once it has learned that task."""
    method = train_first_task(common.Finetune, config, data)
    (task,) = method.tasks
    wrong = task.y != common.make_tasks(replace(config, label_noise=0), [data])[0].y
    return float((common.predict_classes(method, task, task.x[wrong]) == task.y[wrong]).float().mean())


def print_memorised() -> None:
    data = common.load_notmnist_shifted(Path("data"))
    configs = [replace(activity_reg.SHIFTED_NOTMNIST, seed=seed) for seed in range(3)]
    print(
        "Wrong labels memorised, at three seeds:",
        ", ".join(f"{compute_memorised_share(config, data):.1%}" for config in configs),
    )


MEASUREMENTS: dict[str, Callable[[], None]] = {
    "answers": print_predictions,
    "batch": print_batch_fisher,
    "fisher": print_fisher_sizes,
    "margin": partial(print_predictions, "--method gem-no-margin --seeds 0"),
    "memorised": print_memorised,
}

if __name__ == "__main__":
    known = list(MEASUREMENTS)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", default=known)
    checks = parser.parse_args().checks
    if not set(checks) <= set(known):
        parser.error(f"the checks are {', '.join(known)}")
    torch.set_num_threads(1)
    with runs.exit_on_user_error():
        for name in checks:
            MEASUREMENTS[name]()
