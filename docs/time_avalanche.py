"""Avalanche's time on the workload of benchmark.py's part `training`, on one thread.

Avalanche 0.6.0 does not import in Python 3.15. So this file uses none of our code, and runs in its own environment:

    python3.14 -m venv .venv-avalanche && .venv-avalanche/bin/pip install avalanche-lib quadprog
    .venv-avalanche/bin/python docs/time_avalanche.py
"""

import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from avalanche import training
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import _make_taskaware_tensor_classification_dataset as from_tensors
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor, nn

STRATEGIES = {  # with the λ of benchmark.py
    "Finetuning": training.Naive,
    "EWC": partial(training.EWC, ewc_lambda=1),
    "SI": partial(training.SynapticIntelligence, si_lambda=0.1, eps=0.1),
    "GEM": partial(training.GEM, patterns_per_exp=200, memory_strength=0.5),
}


def seconds(name: str, x: Tensor, y: Tensor) -> float:
    """Return the time of the training alone, on ten tasks that were permuted beforehand."""
    torch.manual_seed(0)
    tasks = [from_tensors(x[:, torch.randperm(784)], y, get_task_labels=0) for _ in range(10)]
    stream = benchmark_from_datasets(train=tasks).train_stream
    net = nn.Sequential(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10))
    strategy = STRATEGIES[name](
        model=net,
        optimizer=torch.optim.SGD(net.parameters(), 0.05),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=128,
        train_epochs=1,
        evaluator=EvaluationPlugin(),
    )
    start = time.perf_counter()
    for task in stream:
        strategy.train(task)
    return time.perf_counter() - start


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with np.load(Path(__file__).resolve().parent.parent / "data" / "mnist.npz") as mnist:
        images, labels = torch.from_numpy(mnist["x_train"]).flatten(1) / 255, torch.from_numpy(mnist["y_train"]).long()
    for method in STRATEGIES:
        print(f"{method}: {seconds(method, images, labels):.1f} s")
