"""One call of a script, from its Request to its files: plan, check, train, report."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path

from cl_utils.errors import DownloadError, InputError
from runs.cli.request import Request
from runs.console import RESUME_HINT, describe_os_error, log_message, log_on_rank_zero
from runs.execution.devices import check_device, use_threads
from runs.execution.jobs import Job, deduplicate_jobs, describe_jobs, get_pending_jobs, make_job
from runs.execution.runner import Runner
from runs.execution.workers import Workers
from runs.planning import checks, tuning
from runs.planning.datasets import DatasetLoader
from runs.planning.experiment import Experiment
from runs.planning.plan import Plan
from runs.reporting.results import ExperimentResults
from runs.reporting.tables import format_terminal_report
from runs.reporting.writer import Reporter, make_directory_name
from runs.storage.records import Record, uses_custom_code
from runs.storage.source_hash import hash_modified_source
from runs.storage.store import RecordStore
from runs.styles import get_style

Experiments = Mapping[str, Experiment]


class Command:
    def __init__(self, script: Path, request: Request, loader: DatasetLoader) -> None:
        self.script = script
        self.loader = loader
        self.workers = Workers()
        from_python = self.workers.is_called_from_python(script)
        modified_source = hash_modified_source(request.script, script)
        self.request = replace(request, from_python=from_python, modified_source=modified_source)
        command_id = "" if request.resume or request.report else self.workers.command_id
        self.store = RecordStore(request.output_directory, command_id)
        self.runner = Runner(self.request, self.workers, self.store)

    def run(self, experiments: Experiments, originals: Experiments) -> list[Record]:
        """Return the records of the requested runs. `originals` has the `experiments` as the script defines them."""
        request = self.request
        with use_threads(1):
            if not request.report:
                check_device(self.runner.device)
            plans, skip_reasons = self.make_plans(experiments, originals)
            checks.check_flags(plans, request)
            reporter = Reporter(plans, self.store, request.output_directory / request.script)
            if request.report:
                self.check_records_exist(plans)
            else:
                checks.check_writable(request.output_directory)
                possible_jobs = [make_job(plan, config) for plan in plans for config in tuning.list_possible_runs(plan)]
                with self.archive_custom_runs(possible_jobs), closing(self.workers):
                    self.train_plans(plans, possible_jobs, reporter)
                    self.workers.wait_for_workers()
            if self.workers.rank == 0:
                self.log_results(reporter, skip_reasons)

        records: dict[str, Record] = {}
        for results in self.load_results(plans):
            requested = [record for record in results.records if record.config.method in results.requested_methods]
            records |= {record.name: record for record in requested if record.config.seed in request.seeds}
        return list(records.values())

    def load_results(self, plans: Sequence[Plan]) -> list[ExperimentResults]:
        return [ExperimentResults(plan, self.store) for plan in plans]

    def make_plans(self, experiments: Experiments, originals: Experiments) -> tuple[list[Plan], list[str]]:
        """Return the plans that can run, and why the others are skipped. A failed download stops only its own."""
        runs_all = "all" in self.request.experiments
        plans = []
        errors = {}
        for name in experiments if runs_all else dict.fromkeys(self.request.experiments):
            try:
                plan = Plan(name, experiments[name], self.request, self.loader.load, originals.get(name))
                checks.check_grid_size(plan)
                if not self.request.report:
                    checks.check_plan(plan, self.runner.device)
                plans.append(plan)
            except InputError as error:
                if not (runs_all or isinstance(error, DownloadError)):
                    raise
                errors[name] = str(error)
        if not errors:
            return plans, []
        reasons = list(dict.fromkeys(errors.values()))
        if not plans:
            raise InputError("\n".join(reasons))
        if self.workers.rank == 0:
            print(f"Skipping {', '.join(errors)}. The reasons follow at the end.", file=sys.stderr)
        return plans, [f"Skipped {', '.join(errors)}:", *reasons]

    def check_records_exist(self, plans: Sequence[Plan]) -> None:
        """For each of its flags, --report needs a run of a requested method that the flag applies to."""
        expected = [config for plan in plans for config in tuning.list_possible_runs(plan)]
        stored = []
        for results in self.load_results(plans):
            configs = [record.config for record in results.table + results.trials]
            stored += [config for config in configs if config.method in results.requested_methods]

        score_on = "validation" if self.request.tune else "test"
        for name, value in [*self.request.overrides.items(), ("score_on", score_on)]:
            is_expected = any(getattr(config, name, None) == value for config in expected)
            if is_expected and not any(getattr(config, name, None) == value for config in stored):
                raise InputError(
                    f"No records in {self.store.directory} match {' '.join(self.request.argv)}. Give the flags of the "
                    "runs, or drop --report."
                )

    @contextmanager
    def archive_custom_runs(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Unless --resume is given, archive the stored runs of those `jobs` that use custom code."""
        names = [job.name for job in jobs if uses_custom_code(job.config)]
        if self.workers.rank == 0 and not self.request.resume:
            directory = self.store.archive_runs(names)
            if self.request.modified_source or directory:
                cause = "the source is modified" if self.request.modified_source else "a program may patch any code"
                log_message(f"Training every requested run, because {cause}. To reuse stored runs, give --resume.")
            if directory:
                log_message(f"The earlier runs are now in {directory}.")
        self.workers.wait_for_workers()
        try:
            yield
        except BaseException as error:
            if names:
                error.add_note("Add --resume to continue from this command's runs, if you have not changed your code.")
            raise

    def list_final_jobs(self, plans: Sequence[Plan]) -> list[Job]:
        """Return the runs that the tables show: the slow methods last, and else each seed before the next."""
        jobs = []
        for seed, results in product(self.request.seeds, self.load_results(plans)):
            jobs += [make_job(results.plan, config) for config in results.list_final_configs(seed)]
        return sorted(jobs, key=lambda job: job.is_slow)

    def train_plans(self, plans: Sequence[Plan], possible_jobs: Sequence[Job], reporter: Reporter) -> None:
        trials = [job for job in possible_jobs if job.config.score_on == "validation"]
        all_jobs = deduplicate_jobs(trials + self.list_final_jobs(plans))
        pending = get_pending_jobs(all_jobs, self.store)
        log_on_rank_zero(describe_jobs(all_jobs, pending))
        if pending:
            self.runner.start_workers(self.script, possible_jobs, len(pending))
        log_on_rank_zero(f"Tables and figures go to {reporter.directory}.")

        on_progress = reporter.report_if_due if self.workers.rank == 0 else lambda: None
        self.runner.train_jobs(trials, all_jobs, on_progress)
        finished_jobs: list[Job] = []
        jobs = self.list_final_jobs(plans)
        while jobs != finished_jobs:  # again only if tuned settings diverged, and the next best replaced them
            fast_jobs = [job for job in jobs if not job.is_slow]
            self.runner.train_jobs(fast_jobs, trials + jobs, on_progress)
            if fast_jobs and self.workers.rank == 0 and get_pending_jobs(jobs, self.store):
                partial_results = [results for results in reporter.write_reports() if results.experiment.last]
                log_message("".join(map(format_terminal_report, partial_results)))
                log_message(f"Those rows are saved in {reporter.directory}. The slow ones follow.")
            self.runner.train_jobs(jobs, trials + jobs, on_progress)
            finished_jobs = jobs
            jobs = self.list_final_jobs(plans)

    def log_results(self, reporter: Reporter, skip_reasons: Sequence[str]) -> None:
        """Write and print the final reports. Raise InputError for whatever could not be tuned, written or run."""
        errors: list[str] = []
        environments: dict[str, dict[str, object]] = {}
        for results in reporter.write_reports():
            environments |= {record.name: record.environment for record in results.table + results.trials}
            if results.table or results.trials or not results.requested_methods:
                log_message(format_terminal_report(results))
                directory = reporter.directory / results.name
                log_message(f"{results.name} is in {directory}")
                log_message(f"Other flags overwrite it, but not {directory / make_directory_name(results.plan)}")
            for (method, value), choice in results.choices.items():
                if self.request.tune and method in results.requested_methods:
                    row = f"{results.name}, {results.axis} {results.experiment.format_value(value)}"
                    text = f"Tuning {get_style(method).name} ({row}): {choice.describe()}"
                    if choice.settings:
                        log_message(text)
                    else:
                        errors.append(text)

        reused = [entry for entry in environments.values() if entry.get("command") != self.workers.command_id]
        if reused:
            counts = Counter(f"{entry['device']} ({entry['hardware']})" for entry in reused)
            devices = " and ".join(f"{count} on {device}" for device, count in counts.items())
            log_message(f"Reused {len(reused)} of {len(environments)} runs, made earlier: {devices}.")
        errors += [f"{describe_os_error(error)}, and {RESUME_HINT}" for error in reporter.errors.values() if error]
        if errors or skip_reasons:
            raise InputError("\n".join([*errors, *skip_reasons]))
