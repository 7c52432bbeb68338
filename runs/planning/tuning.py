"""--tune: the grid of a row, its trials on validation data, and the settings that they choose."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from common import Config, collect_defaults
from runs.planning.plan import Plan, Row, Settings, apply_changes, round_lambda
from runs.storage.records import Origin, Record, describe_failures, get_accuracies

LAMBDA_FACTORS = (0.1, 0.3, 1, 3, 10)  # the multiples of a default λ that --tune tries

Grid = Mapping[str, Sequence[Any]]  # the values of each tuned setting
RecordLookup = Callable[[Settings], Sequence[Record]]


def has_listed_lambda(plan: Plan, row: Row) -> bool:
    method, value = row
    setting = apply_changes(plan.protocol, {plan.experiment.axis: value}).setting
    return plan.experiment.get_listed_lambda(plan.method_specs[method].ancestor, setting, value) is not None


def make_grid(plan: Plan, row: Row) -> Grid:
    """Return the grid of `row`: the request's, or the one that its λ came from, or values around its default λ."""
    spec = plan.method_specs[row[0]]
    requested_names = plan.request.grid or ["lam"]
    names = [name for name in requested_names if spec.reads_setting(name) and plan.experiment.can_tune(name)]
    if plan.request.grid or not names:
        return {name: plan.request.grid[name] for name in names}
    if has_listed_lambda(plan, row) and "lam" not in collect_defaults(spec.method_class):
        return {"lam": sorted(plan.experiment.grid(spec.ancestor))}
    return {"lam": [round_lambda(factor * (plan.make_config(*row).lam or 1)) for factor in LAMBDA_FACTORS]}


def list_candidates(grid: Grid) -> list[Settings]:
    """Return each point of `grid`. An empty grid has one, which changes nothing."""
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def make_trials(plan: Plan, row: Row, settings: Settings, origin: Origin | None = None) -> list[Config]:
    """Return the runs that score `settings` on validation data, one for each tuning seed."""
    validation: Settings = {"score_on": "validation", "held_out": plan.protocol.held_out or 0.1, "detailed": False}
    seeds = plan.request.seeds[: plan.experiment.tuning_seeds] if settings else ()
    return [plan.make_config(*row, origin, **settings, **validation, seed=seed) for seed in seeds]


def list_trials(plan: Plan, row: Row, origin: Origin | None = None) -> list[Config]:
    candidates = list_candidates(make_grid(plan, row))
    return [trial for settings in candidates for trial in make_trials(plan, row, settings, origin)]


def list_probe_trials(plan: Plan, row: Row) -> list[Config]:
    """Return a few trials of `row` that together have each tuned value but those of λ, which cannot be invalid."""
    grid = make_grid(plan, row)
    count = max((len(values) for name, values in grid.items() if name != "lam"), default=1)
    candidates = [{name: values[index % len(values)] for name, values in grid.items()} for index in range(count)]
    return [trial for settings in candidates for trial in make_trials(plan, row, settings)[:1]]


def count_trials(plan: Plan) -> int:
    grids = [make_grid(plan, row) for row in plan.list_rows(plan.requested_methods)]
    seed_count = len(plan.request.seeds[: plan.experiment.tuning_seeds])
    return seed_count * sum(math.prod(map(len, grid.values())) for grid in grids if grid)


def list_possible_runs(plan: Plan) -> list[Config]:
    """Return all the runs that `plan` may train, whichever settings --tune chooses."""
    configs = []
    for row in plan.list_rows(plan.requested_methods):
        for settings in list_candidates(make_grid(plan, row) if plan.request.tune else {}):
            configs += make_trials(plan, row, settings)
            configs += [plan.make_config(*row, **settings, seed=seed) for seed in plan.request.seeds]
    return configs


@dataclass(frozen=True)
class Choice:
    settings: Settings | None  # None: every candidate diverged or collapsed
    grid: Grid
    rejected: Sequence[Settings]  # better on validation data, but they failed in a final run

    def list_edge_settings(self) -> list[str]:
        """Return the settings whose choice is the lowest or highest tried, so that one beyond may be better."""
        return [name for name, value in (self.settings or {}).items() if value and is_at_edge(self.grid[name], value)]

    def get_mark(self, name: str) -> str:
        """Return what a table says beside the chosen value of the setting `name`."""
        mark = "next best" if self.rejected else "tuned"
        return f"{mark}, at the grid's edge" if name in self.list_edge_settings() else mark

    def describe(self) -> str:
        if self.settings is None:
            return "every value diverged or collapsed. Give --tune other ones, or lower --lr."
        text = f"chose {format_settings(self.settings)}."
        if self.rejected:
            rejected = "; ".join(map(format_settings, self.rejected))
            text += f" It is the next best after {rejected}, which failed in a final run."
        if self.list_edge_settings():
            text += f" That is at the edge of the grid of {' and '.join(self.list_edge_settings())}: widen it."
        return text


def is_at_edge(values: Sequence[Any], value: Any) -> bool:
    return not isinstance(value, str | bool) and value in (min(values), max(values))


def format_settings(settings: Settings) -> str:
    return ", ".join(f"{name} = {value:{'g' if isinstance(value, float) else ''}}" for name, value in settings.items())


def choose_settings(grid: Grid, get_trials: RecordLookup, get_final_runs: RecordLookup) -> Choice:
    """Return the point of `grid` with the best mean over its trials, of those that fail in no trial or final run.

    A tie goes to the lowest value inside the grid: a plateau is no reason to widen it.
    """

    def get_rank(settings: Settings) -> tuple[float, int]:
        edge_count = sum(is_at_edge(grid[name], value) for name, value in settings.items())
        return -float(np.mean(get_accuracies(get_trials(settings)))), edge_count

    stable = [settings for settings in list_candidates(grid) if not describe_failures(get_trials(settings))]
    rejected: list[Settings] = []
    for settings in sorted(stable, key=get_rank):
        if not describe_failures(get_final_runs(settings)):
            return Choice(settings, grid, rejected)
        rejected.append(settings)
    return Choice(None, grid, rejected)
