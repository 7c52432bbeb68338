"""Logging, and how a command exits."""

import argparse
import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

from cl_utils.errors import InputError, is_out_of_memory
from cl_utils.progress import clear_bar

RESUME_HINT = "run the same command again: finished runs are kept."


class UsageError(InputError):
    """A command line that does not parse."""

    def __init__(self, parser: argparse.ArgumentParser, message: str) -> None:
        super().__init__(message)
        self.parser = parser


class BrokenPipeSafeStream:
    """An output stream that may lose its reader, as when it is piped to `head`, without stopping the training."""

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream or io.StringIO()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)


def log_message(text: str) -> None:
    """Print `text` clear of the progress bar. A character that stdout cannot encode, such as λ, becomes "?"."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    clear_bar()
    print(f"{text}\n".encode(encoding, "replace").decode(encoding), end="", flush=True)  # one write, for all of it


def get_rank() -> int:
    """Return the index of this process among the workers of its command."""
    return int(os.environ.get("RANK", 0)) if int(os.environ.get("WORLD_SIZE", 1)) > 1 else 0


def log_on_rank_zero(text: str) -> None:
    if get_rank() == 0:
        log_message(text)


def describe_os_error(error: OSError) -> str:
    """Return the cause of `error`, and how to fix it."""
    path = error.filename2 or error.filename  # of a failed renaming, the file that was to be replaced
    cause = f"{path}: {error.strerror}" if path else str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{cause}. Free some space"
    if isinstance(error, PermissionError):
        return f"{cause}. Close any program that has it open, or check its permissions"
    return f"{cause}. Check that path, --out and --data-dir"


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Turn any error that a user can fix into one message and a non-zero exit, without a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # not every terminal has a λ
    stdout, stderr = (cast(TextIO, BrokenPipeSafeStream(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            yield
        except UsageError as error:
            argparse.ArgumentParser.error(error.parser, str(error))
        except (InputError, OSError, MemoryError, RuntimeError, KeyboardInterrupt) as error:
            clear_bar()
            notes = " ".join(["", *getattr(error, "__notes__", ())])
            if isinstance(error, KeyboardInterrupt):
                print(f"\nInterrupted. To continue, {RESUME_HINT}{notes}", file=sys.stderr)
                sys.exit(130)
            if isinstance(error, InputError):
                sys.exit(f"error: {error}{notes}")
            if isinstance(error, OSError):
                sys.exit(f"error: {describe_os_error(error)}, and {RESUME_HINT}{notes}")
            if is_out_of_memory(error):
                sys.exit(f"error: out of memory. Use fewer --workers or a smaller batch, and {RESUME_HINT}{notes}")
            raise
