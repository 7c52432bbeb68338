"""A run's name, and its record."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from cl_utils.errors import InputError
from common import Config, Result

FORMAT = 6  # of records and checkpoints. Earlier formats lack some fields, which then take their defaults

# A run is named by its fields that differ from these. Never edit a value: add each new field of Config, with the value
# that earlier runs had in effect.
NAMING_DEFAULTS: dict[str, Any] = {
    "method": "finetune",
    "seed": 0,
    "benchmark": "permuted-mnist",
    "datasets": ("mnist",),
    "split": "permute",
    "setting": "joint",
    "tasks": 10,
    "classes_per_task": 0,
    "label_noise": 0.0,
    "held_out": 0.0,
    "score_on": "test",
    "network": "mlp",
    "epochs": 10,
    "batch_size": 128,
    "lr": 0.05,
    "momentum": 0.0,
    "detailed": False,
    "snapshots": False,
    "source": "",
    "lam": 1.0,
    "memory": 200,
    "memory_batch": 0,
    "temperature": 5.0,
    "fisher_samples": 200,
    "fisher_labels": "true",
    "implicit": True,
    "xi": 0.1,
    "optimizer": "",
    "class_order": "sorted",
    "network_source": "",
    "corrections": "",
    "background": 0.0,
    "own": (),
    "min_steps": 0,
    "from_python": False,
    "initial_variance": 0.0,
}


def make_run_name(config: Config, data: str) -> str:
    """Return a run's method and seed, and a hash of its Config and of `data`, the fingerprint of its data."""
    fields = {}
    for key, value in vars(config).items():
        if value != NAMING_DEFAULTS.get(key, getattr(Config, key, None)):
            fields[key] = int(value) if isinstance(value, float) and value.is_integer() else value
    digest = hashlib.sha256(json.dumps([fields, data], sort_keys=True).encode()).hexdigest()[:16]
    return f"{sanitize_name(config.method)}-seed{config.seed}-{digest}"


def sanitize_name(method: str) -> str:
    return re.sub(r"[^\w-]", "_", method)


MODIFIED_PREFIX = "edit-"  # starts Config.source if the source is modified


class Origin(NamedTuple):
    """The fields of Config that identify the code behind a run. The defaults: a shell command on unmodified source."""

    source: str = ""
    network_source: str = ""
    from_python: bool = False


def get_origin(config: Config) -> Origin:
    return Origin(config.source, config.network_source, config.from_python)


def uses_custom_code(config: Config) -> bool:
    """Return False only for a run of a shell command on unmodified source."""
    return any(get_origin(config))


@dataclass(frozen=True)
class Record:
    """What is stored of one finished run."""

    config: Config
    data: str  # the fingerprint of its data
    experiment: str  # the one that first requested it
    uses: list[str]  # the settings that its row shows
    stand_in: str  # how its data differs from the official data, if it does
    environment: dict[str, Any]  # the machine, and the versions of the libraries
    result: Result
    format: int = FORMAT
    class_order: list[Any] = field(default_factory=list)  # the labels as they were learned, if the seed drew that
    labels: list[Any] = field(default_factory=list)  # the label of each output; a list, by task, if tasks share it

    @cached_property
    def name(self) -> str:
        return make_run_name(self.config, self.data)


Group = Sequence[Record]  # the seeds of one row


def get_accuracies(group: Iterable[Record]) -> list[float]:
    """Return the final accuracies of the runs that did not diverge."""
    return [result.accuracy for result in get_non_diverged_results(group)]


def get_non_diverged_results(group: Iterable[Record]) -> list[Result]:
    return [record.result for record in group if not record.result.diverged]


def describe_failures(group: Sequence[Record]) -> str:
    """Return how many runs of `group` failed, such as "1 of 3 diverged", or "" if none did."""
    counts = Counter(record.result.status for record in group if record.result.status != "ok")
    return ", ".join(f"{count} of {len(group)} {status}" for status, count in sorted(counts.items()))


def describe_outcome(record: Record) -> str:
    """Return the accuracy of `record`, or how it failed. Before the second task, λ cannot cause a divergence."""
    result = record.result
    if result.status == "collapsed":
        return "collapsed to one prediction for all inputs"
    if not result.diverged:
        return f"{record.config.score_on} accuracy {result.accuracy:.4f}"
    task = len(result.matrix) + 1
    epoch = f", epoch {result.diverged_in_epoch}" if result.diverged_in_epoch else ""  # older records lack it
    flags = "--lambda or --lr" if task > 1 and "lam" in record.uses else "--lr"
    return f"diverged in task {task}{epoch}: lower {flags}"


def group_by_config(records: Iterable[Record]) -> list[list[Record]]:
    """Group the records that differ only in their seed."""
    groups: dict[Config, list[Record]] = {}
    for record in records:
        groups.setdefault(replace(record.config, seed=0), []).append(record)
    return list(groups.values())


def parse_record(text: str | bytes, where: Path) -> Record | None:
    """Return the record in some JSON of any format, or None if it is damaged. `where` is its file, for a message."""
    try:
        fields = json.loads(text)
        if fields["format"] <= FORMAT:
            settings = NAMING_DEFAULTS | fields["config"]
            settings["datasets"] = tuple(settings["datasets"])
            settings["own"] = tuple(map(tuple, settings["own"]))
            fields["config"] = object.__new__(Config)  # skips __init__, whose fields and choices may have changed
            vars(fields["config"]).update(settings)
            fields["result"] = Result(**fields["result"])
            return Record(**fields)
    except ValueError, KeyError, TypeError, AttributeError:
        return None
    raise InputError(f"{where} was written by a newer version. Upgrade, or choose another --out.")


def read_record(path: str | Path) -> Record | None:
    """Return the record in the file `path`, or None if it is damaged or the file is named for another run."""
    path = Path(path)
    record = parse_record(path.read_bytes(), path)
    if record and vars(record.config).keys() - NAMING_DEFAULTS.keys():
        vars(record)["name"] = path.stem  # the hash of a user's field depends on a default that is not stored
    return record if record and record.name == path.stem else None
