"""From an Experiment and a Request to the Config of each run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import common
from cl_utils.errors import InputError
from common import Config, Dataset
from runs.cli.request import RECORD_FIELDS, Request
from runs.planning import naming
from runs.planning.experiment import Experiment
from runs.planning.methods import make_method_spec
from runs.planning.task_sizes import SIZE_FIELDS, TaskSizes, measure_tasks
from runs.storage.records import Origin, get_origin

ADAM_LR = 1e-3  # with --optimizer adam and no --lr

Settings = dict[str, Any]  # values of Config's fields, or of a method's own settings
Row = tuple[str, Any]  # a method, and a value on the experiment's axis


class Plan:
    """Makes the Configs of `experiment` under `request`. `original` is that experiment as its script defines it."""

    def __init__(
        self,
        name: str,
        experiment: Experiment,
        request: Request,
        load_datasets: Callable[[Sequence[str]], list[Dataset]] = lambda names: [],
        original: Experiment | None = None,
    ) -> None:
        if experiment.paths or not original:  # there is nothing to compare its runs with
            stand_in = experiment.stand_in or ("custom experiment" if experiment.claims else "")
            original = experiment = replace(experiment, stand_in=stand_in)
        self.name = name
        self.request = request
        self.experiment = experiment.apply_quick() if request.quick else experiment
        self.original = original.apply_quick() if request.quick else original

        self.method_specs = {method: make_method_spec(method, request, experiment) for method in request.method_classes}
        requested = request.methods or [*experiment.methods, *request.custom_methods]
        self.requested_methods = list(dict.fromkeys(requested)) if experiment.methods else []  # else it only draws
        self.shown_methods = list(dict.fromkeys([*experiment.methods, *self.requested_methods]))

        # The protocol is the experiment's, changed by --quick and then by the other flags.
        axis = experiment.axis
        self.check_axis()
        self.overrides = {field: value for field, value in request.overrides.items() if experiment.accepts_flag(field)}
        self.changes = experiment.get_quick_fields(request.quick) | self.overrides
        self.values = (self.overrides[axis],) if axis in self.overrides else self.experiment.get_axis_values()
        self.protocol = apply_changes(experiment.protocol, add_implied_changes(self.changes))

        self.datasets = load_datasets(experiment.paths or self.protocol.datasets[: self.protocol.tasks])
        self.fingerprint = "+".join(data.fingerprint for data in self.datasets)
        self._validation = [common.compute_fingerprint(*data.validation) for data in self.datasets if data.validation]
        self._measure_tasks = cache(partial(measure_tasks, datasets=self.datasets))
        self._make_origin = cache(partial(naming.make_origin, request))

    def check_axis(self) -> None:
        axis = self.experiment.axis
        if axis in ("method", "seed", "benchmark", "datasets", "own", *RECORD_FIELDS):
            raise InputError(
                f"The axis of {self.name} must be a hyperparameter or a part of the protocol, got {axis!r}."
            )
        if axis in vars(Config()):
            return
        if not any(self.method_specs[method].reads_setting(axis) for method in self.shown_methods):
            raise InputError(f"The axis {axis!r} of {self.name} is neither in Config nor in its methods' `defaults`.")
        if not self.experiment.values:
            raise InputError(f"The axis {axis!r} of {self.name} has no `values`. List them in the Experiment.")

    def list_rows(self, methods: Sequence[str]) -> list[Row]:
        return [(method, value) for value in self.values for method in methods]

    def list_varied_settings(self, method: str) -> list[str]:
        """Return the hyperparameters of `method` that the experiment's axis or --tune varies."""
        names = [name for name in (self.experiment.axis, *self.request.grid) if name != "setting"]
        return [name for name in names if self.method_specs[method].reads_setting(name)]

    def get_task_sizes(self, config: Config) -> TaskSizes:
        return self._measure_tasks(Config(**{field: getattr(config, field) for field in SIZE_FIELDS}))

    def make_config(self, method: str, value: Any, origin: Origin | None = None, /, **changes: Any) -> Config:
        """Return the run of `method` at `value` on the axis, with more `changes`. By default, it is this command's."""
        changes = self.changes | changes | {self.experiment.axis: value}
        return self.resolve_config(self.experiment, method, changes, origin)

    def make_original_config(self, config: Config) -> Config:
        """Return the run that corresponds to `config` in the original experiment, with no flag but --quick."""
        original = self.original
        value = getattr(config, original.axis, None)
        if original.axis == "setting" and value not in original.get_axis_values():
            value = original.get_axis_values()[0]
        changes = original.get_quick_fields(self.request.quick) | {original.axis: value}
        return self.resolve_config(original, config.method, changes, get_origin(config))

    def resolve_config(self, experiment: Experiment, method: str, changes: Settings, origin: Origin | None) -> Config:
        """Return the protocol of `experiment` with the λ and the `defaults` of `method`, and then with `changes`."""
        spec = self.method_specs[method]
        own_settings = common.get_own_settings(spec.method_class, experiment.protocol)
        config = replace(experiment.protocol, method=method, own=tuple(sorted(own_settings.items())))

        benchmark = apply_changes(self.protocol, {experiment.axis: changes[experiment.axis]})
        lam = experiment.get_listed_lambda(spec.ancestor, benchmark.setting, changes[experiment.axis])
        if lam is None:
            class_counts = self.get_task_sizes(benchmark).class_counts
            head_size = sum(class_counts) if benchmark.setting == "disjoint" else max(class_counts, default=0)
            lam = round_lambda(self.request.get_default_lambda(spec.ancestor, head_size))

        defaults = {"lam": lam, **({"min_steps": 0} if spec.sets_epochs else {})}
        defaults |= common.collect_defaults(spec.method_class)
        config = apply_changes(config, defaults | add_implied_changes(changes))
        command_origin = self._make_origin(spec.class_hash, config.network)
        if origin and "network" in self.request.grid:  # each candidate has its own builder
            origin = origin._replace(network_source=command_origin.network_source)
        config = replace(config, **(origin or command_origin)._asdict())
        sizes = self.get_task_sizes(config)
        config = naming.drop_redundant_settings(config, spec.method_class, sizes)
        return naming.add_corrections(config, spec.method_class, sizes, self._validation)


def add_implied_changes(changes: Settings) -> Settings:
    """Return `changes` with the defaults that they imply: epochs are taken as given, and Adam has its own rate."""
    implied: Settings = {}
    if "epochs" in changes:
        implied["min_steps"] = 0
    if changes.get("optimizer") == "adam":
        implied["lr"] = ADAM_LR
    return implied | changes


def apply_changes(config: Config, changes: Settings) -> Config:
    """Return `config` with those `changes` that name one of its fields or of its method's own settings."""
    fields = {name: value for name, value in changes.items() if name in vars(config)}
    return replace(config, **fields, own=tuple((name, changes.get(name, value)) for name, value in config.own))


def round_lambda(lam: float) -> float:
    """Return `lam` without its rounding error, so that 0.3 x 3 is the run that --lambda 0.9 names."""
    return float(f"{lam:.6g}")
