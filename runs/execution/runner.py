"""Trains the runs that have no record, distributed over the workers."""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from cl_utils.errors import InputError
from cl_utils.progress import is_terminal
from runs.cli.request import Request
from runs.console import log_message, log_on_rank_zero
from runs.execution import devices, graphs
from runs.execution.jobs import Job, deduplicate_jobs, get_pending_jobs
from runs.execution.labels import get_labels_by_task, get_output_labels
from runs.execution.workers import Workers
from runs.planning.methods import build_method, make_run_tasks
from runs.storage import checkpoints
from runs.storage.records import Record, describe_outcome, uses_custom_code
from runs.storage.store import RecordStore
from runs.styles import get_display_name, make_label


class Runner:
    def __init__(self, request: Request, workers: Workers, store: RecordStore) -> None:
        self.request = request
        self.workers = workers
        self.store = store
        self.device = devices.choose_device(request.device, workers.local_rank)
        self.idle_threads = min(torch.get_num_threads(), devices.count_idle_cores())

    def start_workers(self, script: Path, possible_jobs: Sequence[Job], pending_count: int) -> None:
        """Start child processes of `script` for `pending_count` runs, which may train only the `possible_jobs`."""
        request = self.request
        worker_count = request.workers or 1
        if not (request.from_python or request.workers):
            data_bytes = sum({id(data): data.x.nbytes for job in possible_jobs for data in job.plan.datasets}.values())
            worker_count = devices.get_default_worker_count(request.device, self.device, data_bytes)
        needs_this_process = request.from_python and any(
            config.network_source or plan.method_specs[config.method].class_hash for _, config, plan, _ in possible_jobs
        )
        if not needs_this_process:
            self.workers.start_children(min(worker_count, pending_count), script, request, possible_jobs)

        text = f"Training on {self.device} ({devices.describe_environment(self.device)['hardware']}), "
        text += f"with {self.workers.count} workers." if self.workers.count > 1 else "with 1 worker."
        if self.device.type == "cpu" and not request.device:
            text += " PyTorch finds no GPU."
        if needs_this_process and worker_count > self.workers.count:
            text += " Your own classes stay in this process."
            if sys.platform != "win32":  # where torchrun does not start
                text += " For several workers, start it with torchrun."
        if request.from_python and self.workers.children:
            text += " The other workers load the script from its file, without any patch from your program."
        log_on_rank_zero(text)

    def train_jobs(self, jobs: Sequence[Job], all_jobs: Sequence[Job], on_progress: Callable[[], None]) -> None:
        """Train `jobs`, numbered as in `all_jobs`. `on_progress` is called between runs, and while idle."""
        numbers = {job.name: number for number, job in enumerate(deduplicate_jobs(all_jobs), 1)}
        pending = get_pending_jobs(jobs, self.store)
        for job in pending:
            if not self.workers.claim_job(job.name):
                continue
            if get_pending_jobs([job], self.store):  # another command may have trained it by now
                self.train_job(job, f"[{numbers[job.name]}/{len(numbers)}]")
            self.workers.finish_job(job.name)
            on_progress()
        self.workers.wait_for_jobs([job.name for job in pending], on_progress)
        if get_pending_jobs(pending, self.store):
            raise InputError(
                f"Some workers' records are not in {self.store.directory}. Give all nodes one shared --out, and any "
                "other command that trains custom code at the same time another one."
            )

    def train_job(self, job: Job, counter: str) -> None:
        """Train `job`, and store its record. `counter`, such as "[3/8]", starts its lines in the log."""
        name, config, plan, _ = job
        spec = plan.method_specs[config.method]
        setting = plan.experiment.format_value(config.setting)
        varied = [key for key in plan.list_varied_settings(config.method) if key != "lam"]  # the label has λ
        values = "".join(f", {key} = {spec.get_value(config, key)}" for key in varied)
        title = f"{counter} {plan.name}, {setting}: {make_label(config, spec.uses)}{values}, seed {config.seed}"
        short_title = f"{counter} {get_display_name(config)[:13]}"  # so that the bar fits 80 columns
        bar_options: dict[str, Any] = {"desc": short_title if is_terminal() else title}
        if self.workers.rank != 0:
            bar_options = {"disable": True}

        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        tasks = make_run_tasks(config, plan.datasets, self.device)
        checkpoint = self.store.get_paths(name).checkpoint if spec.is_resumable else None
        may_resume = self.request.resume or not uses_custom_code(config)
        build = partial(build_method, config, tasks, self.request, plan.protocol)
        method, result = checkpoints.resume_method(build, checkpoint if may_resume else None)

        is_large = len(method.theta) >= devices.MIN_PARAMETERS_FOR_THREADS
        thread_count = max(1, self.idle_threads // self.workers.count) if is_large else 1
        replay = graphs.replay_steps(method) if graphs.can_replay(config, self.device) else nullcontext()
        with devices.use_threads(thread_count), replay:
            result = checkpoints.train_with_checkpoints(method, result, checkpoint, bar_options)
            environment = devices.describe_environment(self.device) | {"command": self.workers.command_id}

        stand_in = ", ".join(data.stand_in for data in plan.datasets if data.stand_in)
        record = Record(config, plan.fingerprint, plan.name, spec.uses, stand_in, environment, result)
        labels = get_labels_by_task(config, plan.datasets, tasks)
        record.labels.extend(get_output_labels(labels, config))
        if config.class_order == "shuffled":
            record.class_order.extend(chain(*labels))
        self.store.add(record, method.net.state_dict())
        log_message(f"{title}: {describe_outcome(record)} ({result.seconds:.0f} s)")
