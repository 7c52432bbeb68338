"""Remakes every published table, figure and verdict from docs/records, and copies the tables into the docs.

It goes by the commands in published.sh, but needs no data and trains nothing: python docs/redraw.py
To publish a run, first copy its record into docs/records, and add its command to published.sh.
"""

import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from PIL import Image

DOCS = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS.parent))

import defaults  # noqa: E402
import scoreboard  # noqa: E402
from published import Published, merge_new_records  # noqa: E402

import activity_reg  # noqa: E402
import reg_shortcomings  # noqa: E402
import runs  # noqa: E402
from cl_utils.files import write_file  # noqa: E402
from common import InputError  # noqa: E402
from runs.planning.plan import Plan  # noqa: E402
from runs.reporting.formats import format_csv, format_markdown  # noqa: E402
from runs.reporting.results import ExperimentResults, sort_records  # noqa: E402
from runs.reporting.writer import write_report  # noqa: E402

PAGES = (DOCS.parent / "README.md", DOCS / "results.md", DOCS / "added.md", DOCS / "lambda.md", DOCS / "speed.md")
SCRIPTS = {"activity_reg": activity_reg, "reg_shortcomings": reg_shortcomings}
COMMAND = re.compile(r"^python (\w+)\.py (.*)", re.MULTILINE)
FROM_DATA = Path("reg_shortcomings/figure1/figure1.png")  # no record holds it
# <!-- table: FILE --> or <!-- table: FILE: COLUMN, COLUMN -->, then the table, then <!-- end -->
BLOCK = re.compile(r"(<!-- table: ([^\s:]+)(?:: (.*?))? -->\n).*?(<!-- end -->)", re.DOTALL)
LINK = re.compile(rf"\]\((?:docs/)?((?:{'|'.join(SCRIPTS)})/[^)]+)\)")


@cache
def load_published_records() -> Published:
    return Published()


def parse_commands() -> dict[str, list[tuple[str, str]]]:
    """Return the script and the flags of each command in published.sh, by the directory that it fills."""
    _, *sections = re.split(r"^## ", (DOCS / "published.sh").read_text(), flags=re.MULTILINE)
    entries = {section.split()[0]: COMMAND.findall(section) for section in sections}
    return {directory: lines for directory, lines in entries.items() if lines}  # defaults.py draws its own


def make_plan(script: str, flags: str, more_methods: Sequence[str] = ()) -> Plan:
    try:
        if script not in SCRIPTS:
            raise InputError(f"the scripts are {' and '.join(SCRIPTS)}")
        module = SCRIPTS[script]
        args = runs.parse_args(module.parser(), flags.partition("#")[0])
        args.methods = [*(args.methods or ()), *more_methods]
        name, *others = args.experiment or ["all"]
        if others or name == "all":
            raise InputError("name one experiment, with --experiment")
        request = runs.make_request(script, args, module.METHODS, module.get_default_lambda, {}, {})
        return Plan(name, module.EXPERIMENTS[name], request, original=module.EXPERIMENTS[name])
    except InputError as error:
        raise InputError(f"in published.sh, `python {script}.py {flags}`: {error}") from None


def collect_results() -> dict[str, ExperimentResults]:
    """Return every published experiment's results, by directory. A row has all the seeds that it has."""
    entries = {}
    for directory, (first, *others) in parse_commands().items():
        methods = [method for other in others for method in make_plan(*other).requested_methods]
        entries[directory] = ExperimentResults(make_plan(*first, methods), load_published_records())
    return entries


def write_defaults(directory: Path) -> None:
    records = load_published_records().records
    caption = 'Validation accuracy at seed 0. "Task", "domain" and "class" say what is incremental.'
    write_file(
        directory / "per-class.md",
        format_markdown(caption, defaults.make_sweep_rows(records, list(defaults.PER_CLASS), "λ per class")),
    )
    write_file(
        directory / "penalties.md",
        format_markdown(caption, defaults.make_sweep_rows(records, list(defaults.PENALTIES), "λ")),
    )
    write_file(
        directory / "check.md", format_markdown("Test accuracy over three seeds.", defaults.make_check_rows(records))
    )


def format_runs_csv(entries: Mapping[str, ExperimentResults]) -> str:
    """Return every published run as a CSV, in the order of published.sh, each under its first directory."""
    first_uses: dict[str, tuple[str, runs.Record]] = {}
    for directory, results in entries.items():
        for record in results.table + results.trials:
            first_uses.setdefault(record.name, (directory, record))
    for record in sort_records(load_published_records().records):
        if record.experiment == "custom":
            first_uses[record.name] = "activity_reg/defaults", record
    return format_csv([make_run_row(directory, record) for directory, record in first_uses.values()])


def make_run_row(directory: str, record: runs.Record) -> dict[str, object]:
    config = record.config
    result = record.result
    return {
        "run": record.name,
        "folder": directory,
        **{field: getattr(config, field) for field in ("benchmark", "setting", "tasks", "label_noise", "method")},
        "lambda": config.lam,
        **{field: getattr(config, field) for field in ("memory", "memory_batch", "seed", "score_on")},
        "status": result.status,
        "accuracy": None if result.diverged else round(result.accuracy, 6),
        "processor": record.environment["hardware"],
        "threads": record.environment["threads"],
        "torch": record.environment["torch"],
    }


def make_gpu_rows() -> list[dict[str, str]]:
    """Return each GPU run beside the CPU's run of its Config. They share a name, so each has its own directory."""
    rows = []
    for gpu_run in sort_records(Published(DOCS / "gpu-records").records):
        cpu_run = load_published_records().find(gpu_run.config, "")
        assert cpu_run, f"{gpu_run.name} is not in docs/records"
        row = {"Method": runs.get_style(gpu_run.config.method).name, "Seconds": f"{gpu_run.result.seconds:.0f}"}
        rows.append(row | {"GPU": f"{gpu_run.result.accuracy:.3f}", "CPU": f"{cpu_run.result.accuracy:.3f}"})
    return rows


def write_reports(output_directory: Path) -> None:
    entries = collect_results()
    for directory, results in entries.items():
        error = write_report(results, output_directory / directory)
        if error:
            raise error
    write_defaults(output_directory / "activity_reg/defaults")
    for name, rows in scoreboard.make_tables(entries).items():
        write_file(output_directory / f"scoreboard/{name}.md", format_markdown("", rows).lstrip())
    caption = "Table 1 at seed 0: the seconds on an NVIDIA H100, and the final test accuracy there and on a CPU."
    write_file(output_directory / "activity_reg/table1/gpu.md", format_markdown(caption, make_gpu_rows()))
    caption = (
        "Figure 2's single-head runs around each switch of task: mean test accuracy, without the label and with it."
    )
    write_file(
        output_directory / "reg_shortcomings/figure2/switch.md",
        format_markdown(caption, scoreboard.make_switch_rows(entries)),
    )
    write_file(output_directory / "runs.csv", format_runs_csv(entries))


def select_columns(table: str, columns: Sequence[str]) -> str:
    """Return the named columns of a Markdown table, without its caption."""
    rows = [line.split("|")[1:-1] for line in table.splitlines() if line.startswith("|")]
    kept = [[name.strip() for name in rows[0]].index(column) for column in columns]
    return "".join(f"|{'|'.join(row[i] for i in kept)}|\n" for row in rows)


def fill_tables(page: str, output_directory: Path) -> str:
    def replace_block(match: re.Match[str]) -> str:
        table = (output_directory / match[2]).read_text()
        if match[3]:
            table = select_columns(table, match[3].split(", "))
        return f"{match[1]}{table}\n{match[4]}"

    return BLOCK.sub(replace_block, page)


def list_linked_files() -> set[Path]:
    """Return the generated files that the pages show or link. Only those are kept."""
    return {Path(target) for page in PAGES for target in LINK.findall(page.read_text())} - {FROM_DATA}


def list_generated_files() -> set[Path]:
    return {path.relative_to(DOCS) for script in SCRIPTS for path in (DOCS / script).rglob("*.*")} - {FROM_DATA}


def have_equal_pixels(old: Path, new: Path) -> bool:
    """Return True if two PNG files have the same pixels. Their bytes depend on the machine that compressed them."""
    if old.suffix != ".png" or not old.exists():
        return False
    with Image.open(old) as one, Image.open(new) as other:
        return one.size == other.size and one.tobytes() == other.tobytes()


def redraw() -> None:
    merge_new_records()
    with tempfile.TemporaryDirectory() as scratch:
        write_reports(Path(scratch))
        for path in PAGES:
            path.write_text(fill_tables(path.read_text(), Path(scratch)))
        for path in (*list_linked_files(), Path("runs.csv")):
            if not have_equal_pixels(DOCS / path, scratch / path):
                write_file(DOCS / path, (scratch / path).read_bytes())
    for path in list_generated_files() - list_linked_files():
        (DOCS / path).unlink()


if __name__ == "__main__":
    with runs.exit_on_user_error():
        redraw()
