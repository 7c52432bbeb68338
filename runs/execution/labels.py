"""Which of the data's labels each output of a run's network stands for."""

from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from typing import Any

import common
from common import Config, Dataset, Task


def get_labels_by_task(config: Config, datasets: Sequence[Dataset], tasks: Sequence[Task]) -> list[list[Any]]:
    """Return each task's labels, in the order of its logits."""
    widths = [task.classes.stop - task.classes.start for task in tasks]
    names = [list(data.labels or range(data.classes)) for data in datasets]  # a built-in data set numbers its classes
    if config.split == "datasets":
        return [labels[:width] for labels, width in zip(names, widths, strict=False)]
    labels = names[0]
    if config.split == "permute":
        return [labels]  # one list serves all the tasks
    if config.class_order == "shuffled":
        labels = [labels[k] for k in common.sample_class_order(config, datasets[0]).tolist()]
    remaining = iter(labels)
    return [list(islice(remaining, width)) for width in widths]


def get_output_labels(by_task: Sequence[Sequence[Any]], config: Config) -> list[Any]:
    """Return the label of each output. An output that tasks share has a list, with its label in each task, or None."""
    if config.setting != "joint" or config.split == "permute":
        return list(chain(*by_task))
    return [list(labels) for labels in zip_longest(*by_task)]
