"""The sizes of the tasks of a Config, counted without making the tasks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import common
from common import Config, Dataset

MIN_STEPS_ON_USER_DATA = 500  # for each task. With a few dozen, even the ranking of the methods is wrong
SIZE_FIELDS = ("benchmark", "split", "setting", "tasks", "classes_per_task", "held_out", "score_on", "class_order")


class TaskSizes(NamedTuple):
    class_counts: list[int]
    sample_counts: list[int]  # the training samples of a final run, with the classes in sorted order
    min_sample_count: int  # of any task, at any seed


def measure_tasks(config: Config, datasets: Sequence[Dataset]) -> TaskSizes:
    """Return the sizes of the tasks of `config`, which depend only on its SIZE_FIELDS and on `datasets`."""
    if not datasets:
        return TaskSizes([], [], 0)
    final_run = replace(config, score_on="test", class_order="sorted")
    class_counts = [part.classes for part in split_labels(final_run, datasets)]
    return TaskSizes(class_counts, count_samples(final_run, datasets), count_min_samples(config, datasets))


def split_labels(config: Config, datasets: Sequence[Dataset]) -> list[Dataset]:
    """Return each task's data, with labels in place of its inputs, which counting does not need."""
    labels = [replace(data, x=data.y, x_test=data.y_test) for data in datasets]
    if config.score_on == "validation":
        labels = [common.use_validation_set(data) for data in labels]
        labels = [replace(data, x_test=data.y_test) for data in labels]
    parts = common.split_data(config, labels)
    return parts[:1] * config.tasks if config.split == "permute" else parts


def count_samples(config: Config, datasets: Sequence[Dataset]) -> list[int]:
    return [len(common.hold_out_validation(part, config, t).y) for t, part in enumerate(split_labels(config, datasets))]


def count_min_samples(config: Config, datasets: Sequence[Dataset]) -> int:
    """Return the fewest samples that a task of `config` trains on, at any seed."""
    if config.class_order == "shuffled" and config.split == "classes":
        # Number the classes from the commonest down. The last task has the fewest classes, and then the rarest too.
        (data,) = datasets
        labels = data.y[data.validation[2]] if data.validation and config.score_on == "validation" else data.y
        rank = labels.bincount(minlength=data.classes).argsort(descending=True).argsort()
        datasets = [replace(data, y=rank[data.y])]
        if config.classes_per_task:  # then only the first few tasks may be requested, and they may get any classes
            config = replace(config, tasks=data.classes // config.classes_per_task)
    return min(count_samples(replace(config, class_order="sorted"), datasets))
