"""The published run records: docs/records has a JSON Lines file for each benchmark, sorted by the runs' names."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from cl_utils.files import write_file
from common import Config, InputError
from runs.storage.records import Record, parse_record, read_record
from runs.storage.store import RecordStore

DIRECTORY = Path(__file__).resolve().with_name("records")


def read_record_lines(directory: Path) -> list[tuple[Record, str]]:
    """Return each published record, with its line."""
    found = []
    for path in sorted(directory.glob("*.jsonl")):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            record = parse_record(line, path)
            if not record:
                raise InputError(f"Line {number} of {path} is damaged. Restore the file from git.")
            found.append((record, line))
    return found


def merge_new_records(directory: Path = DIRECTORY) -> None:
    """Move each .json record in the directory into its benchmark's file, in place of any earlier record of that run."""
    found = read_record_lines(directory)
    new = sorted(directory.glob("*.json"))
    for path in new:
        record = read_record(path)
        if not record:
            raise InputError(f"{path} is damaged or renamed. Copy it in again, under its own name.")
        found.append((record, " ".join(path.read_text().splitlines())))

    benchmarks: dict[str, dict[str, str]] = defaultdict(dict)
    for record, line in found:
        benchmarks[record.config.benchmark][record.name] = line
    for benchmark, lines in benchmarks.items():
        write_file(directory / f"{benchmark}.jsonl", "".join(f"{lines[name]}\n" for name in sorted(lines)))
    for path in new:
        path.unlink()


class Published(RecordStore):
    """The published records, looked up by Config, because a run's name would need its data."""

    def __init__(self, directory: Path = DIRECTORY) -> None:
        super().__init__(directory)
        self.records = sorted((record for record, _ in read_record_lines(directory)), key=lambda record: record.name)
        self.by_config = {replace(record.config, corrections=""): record for record in self.records}

    def find(self, config: Config, data: str) -> Record | None:
        return self.by_config.get(replace(config, corrections=""))

    def list_seeds(self) -> dict[str, set[int]]:
        seeds = defaultdict(set)
        for record in self.records:
            seeds[record.config.method].add(record.config.seed)
        return seeds
