"""The runs of a command, in the order of training."""

from collections.abc import Sequence
from typing import NamedTuple

from common import Config, count_epochs
from runs.planning.plan import Plan
from runs.storage.records import make_run_name
from runs.storage.store import RecordStore
from runs.styles import get_display_name


class Job(NamedTuple):
    name: str
    config: Config
    plan: Plan  # the first that requests it
    is_slow: bool


def make_job(plan: Plan, config: Config) -> Job:
    return Job(make_run_name(config, plan.fingerprint), config, plan, config.method in plan.experiment.last)


def deduplicate_jobs(jobs: Sequence[Job]) -> list[Job]:
    by_name: dict[str, Job] = {}
    for job in jobs:
        by_name.setdefault(job.name, job)
    return list(by_name.values())


def get_pending_jobs(jobs: Sequence[Job], store: RecordStore) -> list[Job]:
    return [job for job in deduplicate_jobs(jobs) if not store.find(job.config, job.plan.fingerprint)]


def describe_jobs(jobs: Sequence[Job], pending: Sequence[Job]) -> str:
    """Return how many of the `jobs` are `pending` and how many reused, and what makes them slow."""
    total = "1 run" if len(jobs) == 1 else f"{len(jobs)} runs"
    text = f"{total} in all: {len(pending)} to train, {len(jobs) - len(pending)} reused."
    slow_methods = [get_display_name(job.config) for job in pending if job.is_slow]
    if 0 < len(slow_methods) < len(pending):
        text += f"\nThe slow ones come last: {', '.join(dict.fromkeys(slow_methods))}."
    lengthened = next((job for job in pending if job.config.min_steps), None)
    if lengthened:
        config = lengthened.config
        epochs = count_epochs(config, lengthened.plan.get_task_sizes(config).min_sample_count)
        text += f"\nA task gets at least {config.min_steps} steps, in up to {epochs} epochs. --epochs gives fewer."
    return text
