"""The directory that holds records, weights and checkpoints."""

import io
import json
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cl_utils.files import write_file
from common import Config
from runs.console import log_on_rank_zero
from runs.storage.records import Origin, Record, get_origin, make_run_name, read_record, sanitize_name, uses_custom_code


class RunPaths(NamedTuple):
    record: Path
    weights: Path
    checkpoint: Path


def save_tensors(path: Path, tensors: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()  # through memory, so that a full disk is a plain OSError
    torch.save(tensors, buffer)
    write_file(path, buffer.getvalue())


class RecordStore:
    """The files of the runs under --out, where other processes may write too.

    Two commands may give one name to different custom runs. So given a `command_id`, the store finds only the custom
    runs of that command. Without one, as for --resume and --report, it finds those of any command.
    """

    def __init__(self, directory: Path, command_id: str = "") -> None:
        self.directory = directory
        self.command_id = command_id
        self.cache: dict[str, Record | None] = {}  # None: it was damaged when it was last read

    def get_paths(self, name: str) -> RunPaths:
        relative_paths = f"records/{name}.json", f"weights/{name}.pt", f"checkpoints/{name}.pt"
        return RunPaths(*(self.directory / path for path in relative_paths))

    def find(self, config: Config, data: str) -> Record | None:
        name = make_run_name(config, data)
        path, _, _ = self.get_paths(name)
        if not self.cache.get(name) and path.exists():
            record = read_record(path)
            if not record and name not in self.cache:
                log_on_rank_zero(f"{path} is damaged: it is left out, and run again when it is requested.")
            if record and uses_custom_code(config) and self.command_id not in ("", record.environment.get("command")):
                return None
            self.cache[name] = record
        return self.cache.get(name)

    def list_origins(self, method: str) -> list[Origin]:
        """Return the origins of the stored runs of `method`, the most recent first."""
        paths = self.directory.glob(f"records/{sanitize_name(method)}-seed*.json")
        records = sorted(filter(None, map(read_record, paths)), key=lambda run: -run.environment.get("finished", 0))
        return list(dict.fromkeys(get_origin(record.config) for record in records))

    def list_seeds(self) -> dict[str, set[int]]:
        """Return the seeds that are worth looking up for each method, from the names of the files."""
        seeds = defaultdict(set)
        for path in self.directory.glob("records/*.json"):
            match = re.fullmatch(r"(.+)-seed(\d+)-\w+", path.stem)
            if match:
                seeds[match[1]].add(int(match[2]))
        return seeds

    def add(self, record: Record, weights: Mapping[str, torch.Tensor]) -> None:
        """Store a run: its weights, then its record. Its checkpoint goes last, so that a crash loses nothing."""
        record_path, weights_path, checkpoint = self.get_paths(record.name)
        if uses_custom_code(record.config) and record_path.exists():  # another command has made it meanwhile
            self.archive_runs([record.name])
        if not record.result.diverged:
            save_tensors(weights_path, {key: tensor.cpu().clone() for key, tensor in weights.items()})
        write_file(record_path, json.dumps({"format": record.format, **asdict(record)}) + "\n")
        self.cache[record.name] = record
        checkpoint.unlink(missing_ok=True)

    def archive_runs(self, names: Iterable[str]) -> Path | None:
        """Move any files of these runs to a new directory that is laid out like this one, and return it."""
        paths = [path for name in dict.fromkeys(names) for path in self.get_paths(name) if path.exists()]
        if not paths:
            return None
        directory = self.directory / "earlier" / f"{time.strftime('%Y-%m-%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        for path in paths:
            (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
            path.replace(directory / path.parent.name / path.name)
        return directory
