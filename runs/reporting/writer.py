"""Writes an experiment's files, and keeps them up to date while its runs finish."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

from cl_utils.files import compute_md5, write_file
from runs.console import describe_os_error, log_message
from runs.planning.plan import Plan
from runs.planning.tuning import list_trials
from runs.reporting import figures, tables
from runs.reporting.formats import format_csv, format_markdown
from runs.reporting.results import ExperimentResults
from runs.storage.records import uses_custom_code
from runs.storage.store import RecordStore

REPORT_INTERVAL = 30  # seconds


def make_directory_name(plan: Plan) -> str:
    """Return the name of the directory that keeps the files of `plan`: its benchmark, flags and a hash of its runs."""
    request = plan.request
    words = [plan.protocol.benchmark[:60], *(["quick"] if request.quick else [])]
    words += [f"{key}-{value}".replace("_", "-") for key, value in sorted(plan.overrides.items())]
    rows = plan.list_rows(sorted(plan.shown_methods))
    configs = [plan.make_config(*row) for row in rows]
    identity: list[object] = [plan.fingerprint, configs]
    if request.tune:
        words.append("tuned")
        identity += [list_trials(plan, row) for row in rows]
    if any(map(uses_custom_code, configs)):  # its table has only the requested rows and seeds
        identity += [sorted(plan.requested_methods), sorted(request.seeds)]
    name = re.sub(r"[^\w.+-]", "_", "_".join(words)).encode()[:150]  # a file system limits a name's bytes
    return f"{name.decode(errors='ignore')}_{compute_md5(repr(identity).encode())[:6]}"


def write_report(results: ExperimentResults, directory: Path) -> OSError | None:
    """Write the files of `results` into `directory`, and into a subdirectory that other flags do not overwrite.

    Return the first error. A file that cannot be replaced does not stop the others.
    """
    csv_rows = [tables.make_csv_row(results, record) for record in results.table]
    files: dict[str, str | bytes] = {"results.csv": format_csv(csv_rows)} if csv_rows else {}
    for name, (caption, rows) in tables.make_tables(results).items():
        files[f"{name}.md"] = format_markdown(caption, rows)
        files[f"{name}.tex"] = tables.format_article_table(results, name, caption, rows)
    files |= figures.render_figures(results)
    if not files:
        return None
    try:
        subdirectory = directory / make_directory_name(results.plan)
        for name, content in files.items():
            write_file(subdirectory / name, content)
    except OSError as error:
        return error

    names = ["results.csv"]
    names += [f"{stem}.{suffix}" for stem in ("table", "claims", "tuning") for suffix in ("md", "tex")]
    names += [f"{stem}.{suffix}" for stem in (results.name, f"{results.name}-extras") for suffix in ("png", "pdf")]
    first_error = None
    for name in names:
        try:
            if name in files:
                write_file(directory / name, files[name])
            else:
                (directory / name).unlink(missing_ok=True)
        except OSError as error:
            first_error = first_error or error
    return first_error


class Reporter:
    """Writes the files of `plans` under `directory`. One that cannot be written stops no training, and is retried."""

    def __init__(self, plans: Sequence[Plan], store: RecordStore, directory: Path) -> None:
        self.plans = plans
        self.store = store
        self.directory = directory
        self.written_runs: dict[str, list[str]] = {}  # the runs that each plan's files show
        self.errors: dict[str, OSError | None] = {}
        self.next_report_time = 0.0

    def report_if_due(self) -> None:
        if time.monotonic() > self.next_report_time:
            self.write_reports()

    def write_reports(self) -> list[ExperimentResults]:
        all_results = [self.write_plan_report(plan) for plan in self.plans]
        self.next_report_time = time.monotonic() + REPORT_INTERVAL
        return all_results

    def write_plan_report(self, plan: Plan) -> ExperimentResults:
        """Write the files of `plan`, again if another process finishes a run in that time. Return what they show."""
        if self.errors.get(plan.name):
            del self.written_runs[plan.name]
        while True:
            results = ExperimentResults(plan, self.store)
            run_names = [record.name for record in results.table + results.trials]
            if self.written_runs.get(plan.name) == run_names:
                return results
            error = write_report(results, self.directory / plan.name)
            if error and not self.errors.get(plan.name):
                log_message(f"Not written: {describe_os_error(error)}.")
            self.errors[plan.name] = error
            self.written_runs[plan.name] = run_names
