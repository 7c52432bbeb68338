"""What planning needs to know of a method's class, and how a run's tasks and method are built."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import common
from common import METHOD_FIELDS, Config, Dataset, Method, Task, collect_defaults
from runs.cli.request import Request
from runs.planning.experiment import Experiment
from runs.storage.records import uses_custom_code
from runs.storage.source_hash import hash_definitions
from runs.styles import STYLES


class MethodSpec(NamedTuple):
    method_class: type[Method]
    ancestor: str  # the method whose λ and grid it takes: itself, or the nearest parent of a custom class
    class_hash: str  # of the text of a custom class; empty for a built-in one
    uses: list[str]  # the METHOD_FIELDS that its row shows
    is_resumable: bool  # whether a checkpoint holds all its state
    sets_epochs: bool  # whether a custom class has epochs in its `defaults`

    def reads_setting(self, name: str) -> bool:
        """Return True if the method's runs may depend on the setting `name`."""
        if name in METHOD_FIELDS:
            return name in self.uses
        return name in vars(Config()) or name in collect_defaults(self.method_class)

    def get_value(self, config: Config, name: str) -> Any:
        """Return the setting `name` of `config`, with the method's default optimizer in place of a blank one."""
        value = getattr(config, name)
        return self.method_class.default_optimizer if (name, value) == ("optimizer", "") else value


def make_method_spec(name: str, request: Request, experiment: Experiment) -> MethodSpec:
    method_class = request.method_classes[name]
    names = {parent: key for key, parent in request.script_methods.items()}
    lineage = [name, *(names.get(parent, "") for parent in method_class.__mro__)]
    built_in_classes = {parent for child, key in names.items() if key in STYLES for parent in child.__mro__}
    custom_classes = [parent for parent in method_class.__mro__ if parent not in built_in_classes]
    is_custom = name not in STYLES or name in request.custom_methods
    used = [*method_class.uses, *collect_defaults(method_class)]
    if is_custom:
        used += [*request.overrides, experiment.axis]
    if is_custom and request.tune and not any("uses" in vars(parent) for parent in custom_classes):
        used += request.grid or ["lam"]  # it may read more than the `uses` that it inherits
    return MethodSpec(
        method_class,
        ancestor=next((key for key in lineage if key in STYLES or key in experiment.lambdas), name),
        class_hash=hash_definitions(method_class.__mro__) if is_custom else "",
        uses=[field for field in METHOD_FIELDS if field in used],
        is_resumable=not is_custom or vars(method_class).get("resumable", False),
        sets_epochs=any("epochs" in vars(parent).get("defaults", {}) for parent in custom_classes),
    )


def make_run_tasks(config: Config, datasets: Sequence[Dataset], device: torch.device) -> list[Task]:
    """Return the tasks of one run. Custom code gets a copy of `datasets`, since it may change them in place."""
    return common.make_tasks(config, deepcopy(datasets) if uses_custom_code(config) else datasets, device)


def build_method(config: Config, tasks: Sequence[Task], request: Request, protocol: Config) -> Method:
    """Return the method of `config` with a new network. `protocol` fills the settings that `config` leaves blank."""
    method_class = request.method_classes[config.method]
    if not config.source:  # a program's patch may read them
        blank_fields = [field for field in METHOD_FIELDS if field not in method_class.uses]
        config = replace(config, **{field: getattr(protocol, field) for field in blank_fields})
    config.seed_all("weights")
    if config.network in request.custom_networks:
        net = common.make_custom_network(request.custom_networks[config.network], config, tasks)
    else:
        net = common.make_network(config, tasks)
    return method_class(net, tasks, config)
