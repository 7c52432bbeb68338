"""Loading the data sets of a command, each once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from cl_utils.errors import DownloadError, InputError
from common import Dataset
from runs.cli.request import Request
from runs.console import log_on_rank_zero
from runs.own_data import read_together

Readers = Mapping[str, Callable[[Path], Dataset]]  # the built-in data sets, by name

# Of the bundled data behind the papers' claims. A replaced file or reader must not pass for it.
OFFICIAL_FINGERPRINTS = {"mnist": "3a3cdf50d5beacf6", "mnist-0-5": "febea0ca689c4184", "mnist-4-9": "0e67a0ace6405b9d"}


class DatasetLoader:
    def __init__(self, readers: Readers, request: Request) -> None:
        self.readers = readers
        self.request = request
        self.datasets: dict[str, Dataset] = {}
        self.download_errors: dict[str, str] = {}

    def load(self, names: Sequence[str]) -> list[Dataset]:
        """Return the data sets of `names`, each built in or a path. One DownloadError names all that are missing."""
        for name in names:
            if name not in self.readers and not Path(name).expanduser().exists():
                raise InputError(f"{name} does not exist. Give a path, or one of: {', '.join(self.readers)}.")
            if name in self.readers and name not in self.datasets | self.download_errors:
                try:
                    self.datasets[name] = self.read_built_in(name)
                except DownloadError as error:
                    self.download_errors[name] = str(error)
        errors = [self.download_errors[name] for name in names if name in self.download_errors]
        if errors:
            raise DownloadError("\n".join(errors))

        paths = [name for name in dict.fromkeys(names) if name not in self.datasets]
        built_in_classes = max((self.datasets[name].classes for name in names if name in self.readers), default=0)
        for path, data in zip(paths, read_together(paths, self.request.max_gb, built_in_classes), strict=True):
            self.datasets[path] = data
            log_on_rank_zero(f"Read {path}: {data.about}.")
        return [self.datasets[name] for name in names]

    def read_built_in(self, name: str) -> Dataset:
        if name in self.request.argv and Path(name).exists():
            log_on_rank_zero(f"{name} is the built-in data set. For your own file or directory, give ./{name}.")
        data = self.readers[name](self.request.data_directory)
        if name in OFFICIAL_FINGERPRINTS and data.fingerprint != OFFICIAL_FINGERPRINTS[name]:
            return replace(data, stand_in=f"edited {name}")
        return data
