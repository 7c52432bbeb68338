"""Stores the hash of the source as that of the release, if the code still gives its stored weights.

To change a method's result on purpose, give it a new `mended_fault`. That renames its runs, and lets this store its new
weights. A change to the loop or to a network needs one in each method.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from conftest import METHODS, SMALL, SPLIT, compute_source_hashes, make_arrays, train

import common
import reg_shortcomings
from runs.storage import source_hash

STORED = Path(__file__).parent / "papers" / "weights.pt"
TOLERANCE = 2e-5  # far above the rounding of any processor, and far below what any penalty here does
STRONG = {"ewc": 50, "ewc-batch": 50, "si": 300, "kfac": 3, "mean-imm": 50, "mode-imm": 50}
STRONG |= {"lwf": 100, "dar": 100, "sar": 100}
FEW_STEPS = replace(SPLIT, setting="disjoint", lr=0.01, epochs=1, optimizer="sgd")


def list_cases():
    """Each method as both papers train, and then each network and each branch of the tasks and the optimiser."""
    found = {}
    for name in METHODS:
        config = replace(FEW_STEPS, method=name, lam=STRONG.get(name, 3))
        found[name] = config
        other = dict(setting="task-label", momentum=0.5, implicit=False, fisher_labels="model", memory_batch=5)
        found[f"{name}, with the other settings"] = replace(config, **other)
    for network in common.NETWORKS:
        found[network] = replace(found["ewc"], network=network, lam=1)
    found["permuted"] = replace(SMALL, method="sar", lr=0.01, epochs=1)
    found["held out"] = replace(FEW_STEPS, label_noise=0.2, held_out=0.2, class_order="shuffled", setting="joint")
    found["adam"] = replace(FEW_STEPS, network="linear", optimizer="adam", lr=0.001)
    walking = dict(datasets=("gridworld",), split="datasets", tasks=1, network="linear", batch_size=500, lr=1)
    found["episodes"] = replace(FEW_STEPS, **walking)
    return found


def compute_outcome(config, method_class=None):
    """At most a thousand of the final weights, evenly spaced, and the final accuracies."""
    shape = (16, 16) if config.network.endswith("cnn") else (6, 6)
    data = common.make_dataset(*make_arrays(shape=shape).values())
    if config.datasets == ("gridworld",):
        data = reg_shortcomings.make_gridworld(0)
    tasks = common.make_tasks(config, [data])
    method = (method_class or METHODS[config.method])(common.make_network(config, tasks), tasks, config)
    with mock.patch("torch.nn.functional.dropout", lambda x, p, *_: (1 - p) * x):  # its masks differ by processor
        result = train(method)
    assert result.status != "diverged", f"{config.method} has diverged, so it has no weights to compare"
    weights = method.theta[:: len(method.theta) // 1000 + 1].clone()
    return {"weights": weights, "accuracy": result.accuracy, "mended_fault": method.mended_fault}


def is_close(one, other):
    if one["weights"].shape != other["weights"].shape:
        return False
    close = (one["weights"] - other["weights"]).abs().max() < TOLERANCE
    return bool(close) and abs(one["accuracy"] - other["accuracy"]) < 0.02  # one test sample may lie on a boundary


def main():
    stored = torch.load(STORED)
    now = {name: compute_outcome(config) for name, config in list_cases().items()}
    kept = {
        name: old for name, old in stored.items() if name in now and old["mended_fault"] == now[name]["mended_fault"]
    }
    changed = [name for name in kept if not is_close(kept[name], now[name])]
    if changed:
        sys.exit(f"The source hash is not updated. These no longer give their stored weights: {'; '.join(changed)}.")
    if kept.keys() != now.keys():
        torch.save(now | kept, STORED)
    source_hash.STORED_HASHES.write_text(json.dumps(compute_source_hashes(), indent=1) + "\n")


if __name__ == "__main__":
    main()
