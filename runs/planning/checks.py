"""The checks before any training."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch

from cl_utils.batches import check_logits_shape
from cl_utils.errors import InputError, is_out_of_memory
from cl_utils.gradients import NO_GRADIENT_MESSAGE, compute_flat_gradient
from cl_utils.layers import get_trainable_parameters
from cl_utils.modules import get_frozen_modes, start_training
from common import Builder, Config, Task, count_outputs, logits_of, make_custom_network
from runs.cli.request import Request
from runs.console import log_on_rank_zero
from runs.planning.methods import build_method, make_run_tasks
from runs.planning.plan import Plan
from runs.planning.tuning import count_trials, list_probe_trials, make_grid

MAX_TRIAL_COUNT = 1000  # in one experiment


def check_flags(plans: Sequence[Plan], request: Request) -> None:
    """Raise InputError for a flag of `request` that applies to none of the `plans`, and log those that ignore it."""
    training_plans = [plan for plan in plans if plan.requested_methods]
    for field in request.overrides:
        flag = f"--{field.replace('_', '-')}"
        ignoring = [plan.name for plan in training_plans if field not in plan.overrides]
        if ignoring and len(ignoring) == len(training_plans):
            raise InputError(f"{flag} does not apply to {', '.join(ignoring)}. Drop {flag}, or change --experiment.")
        if ignoring:
            log_on_rank_zero(f"{flag} does not apply to {', '.join(ignoring)}.")
    if request.tune:
        check_tuning(plans, request)
    if request.custom_networks and "network" not in request.overrides:
        networks = {plan.make_config(*row).network for plan in plans for row in plan.list_rows(plan.requested_methods)}
        networks.update(request.grid.get("network", ()))
        if networks.isdisjoint(request.custom_networks):
            log_on_rank_zero(f"Your network is not used: add --network {next(iter(request.custom_networks))}.")


def check_grid_size(plan: Plan) -> None:
    count = count_trials(plan) if plan.request.tune else 0
    if count > MAX_TRIAL_COUNT:
        raise InputError(
            f"--tune would train {count:,} runs for {plan.name}, over the limit of {MAX_TRIAL_COUNT:,}. Give fewer "
            "values or methods."
        )


def check_tuning(plans: Sequence[Plan], request: Request) -> None:
    """Raise InputError for a setting that --tune would choose for no run, and log the rows that it skips."""
    tuned_names: set[str] = set()
    untuned_methods = {}
    for plan in plans:
        grids = {row[0]: make_grid(plan, row) for row in plan.list_rows(plan.requested_methods)}
        tuned_names.update(*grids.values())
        untuned_methods[plan.name] = [method for method, grid in grids.items() if not grid]
    cause = "not in the method's `uses` or `defaults`, or the experiment fixes it or has it as its axis"
    unused_names = request.grid.keys() - tuned_names - {"lam"}
    if unused_names:
        raise InputError(f"--tune {min(unused_names)} applies to no requested run: it is {cause}.")
    for experiment, methods in untuned_methods.items():
        if methods or not tuned_names:
            rows = f"{', '.join(methods)} in {experiment}" if methods else experiment
            log_on_rank_zero(f"Nothing to tune for {rows}: {' or '.join(request.grid or ['lam'])} is {cause}.")


def check_writable(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"Cannot write to {directory} ({error.strerror}). Choose another --out.") from None


def check_plan(plan: Plan, device: torch.device) -> None:
    """Build each method of `plan` once on `device`, so that what cannot run is refused before any training."""
    request = plan.request
    seeds = request.seeds if plan.protocol.class_order == "shuffled" else request.seeds[:1]
    for seed, row in product(seeds, plan.list_rows(plan.requested_methods)):
        trials = list_probe_trials(plan, row) if request.tune else []  # a trial has fewer samples to train on
        for config in trials or [plan.make_config(*row)]:
            config = replace(config, seed=seed)
            tasks = make_run_tasks(config, plan.datasets, device)
            if config.network in request.custom_networks and config.method == plan.requested_methods[0]:
                check_network(request.custom_networks[config.network], config, tasks)
            build_method(config, tasks, request, plan.protocol)


def check_network(build: Builder, config: Config, tasks: Sequence[Task]) -> None:
    """Try a temporary network from `build` on a few inputs: in both modes, and with a backward pass."""
    x, y = tasks[0].sample(min(8, config.batch_size), config.make_rng("check"))
    try:
        net = make_custom_network(build, config, tasks)
        check_logits_shape(logits_of(net, x), x, count_outputs(tasks))
        start_training(net, get_frozen_modes(net))
        logits = net(x)
        check_logits_shape(logits, x, count_outputs(tasks))
        parameters = get_trainable_parameters(net)
        if parameters and not compute_flat_gradient(tasks[0].loss(logits, y), parameters).any():
            raise InputError(NO_GRADIENT_MESSAGE)
    except Exception as error:  # a network may reject an input in any way
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"The network {config.network} fails on a batch of the shape {tuple(x.shape)}: {error!r}. Build it for the "
            "input_shape that it is given."
        ) from None
