"""The clock, and a progress bar: one line in a terminal, and plain lines in a log file."""

import shutil
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm


def read_clock(device: torch.device) -> float:
    """Return the time in seconds, after `device` has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class Bar(tqdm):
    """A progress bar that is closed by its `with` block or the end of its loop, and never by the garbage collector."""

    def __del__(self) -> None:
        """Do nothing. tqdm would close the bar, which prints a traceback if Ctrl-C left it half made."""


class LogLines(Bar):
    """A progress bar that adds a line at each update, and never goes back over one."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:  # tqdm gives an empty message to wipe the bar
            print(f"{self}\n", end="", file=self.fp, flush=True)  # one write, which no other worker can split
        return False


def is_terminal() -> bool:
    """Return True if the bar goes to a terminal. A program may have set sys.stderr to None, or to a logger."""
    return hasattr(sys.stderr, "isatty") and sys.stderr.isatty()


def get_bar_width() -> int:
    """Return the terminal's columns less one, so that the bar never wraps. A size of 0, as in Colab, counts as 80."""
    return shutil.get_terminal_size().columns - 1


def clear_bar() -> None:
    """Erase the bar before a line of text. It is redrawn below that line at its next update."""
    if is_terminal():
        print(f"\r{' ' * get_bar_width()}\r", end="", file=sys.stderr, flush=True)


def make_progress_bar(*arguments: Any, **options: Any) -> tqdm:
    """Return a bar that is erased when it closes. It takes tqdm's `arguments`, and sends no cursor codes."""
    options = {"leave": False, "miniters": 1, "position": 0, "nrows": 2, "disable": sys.stderr is None} | options
    if is_terminal():
        bar_format = "{desc} |{bar}| {remaining} left"
        return Bar(*arguments, bar_format=bar_format, ncols=get_bar_width(), mininterval=0.3, delay=0.3, **options)
    bar_format = "{desc} ({percentage:.0f}%, {remaining} left)"
    return LogLines(*arguments, bar_format=bar_format, ncols=250, mininterval=20, delay=20, **options)


class RunBar:
    """The bar of a run, with its task, epoch and loss. `step_counts` has the expected steps of each task."""

    def __init__(self, step_counts: Sequence[int], task: int, desc: str, **options: Any) -> None:
        self.step_counts = step_counts
        self.first = task
        self.title = desc
        self.line = make_progress_bar(desc=desc, total=sum(step_counts), initial=sum(step_counts[:task]), **options)

    def start_task(self, task: int, epochs: int, epoch_steps: int) -> None:
        if task == self.first:  # the work before the first step, such as VCL's plain network, does not set the pace
            self.line.unpause()
        self.task = task
        self.epochs = epochs
        # A method may train on other data than the task's.
        self.line.total += epochs * epoch_steps - self.step_counts[task]
        self.describe(1, None)

    def describe(self, epoch: int, loss: float | None) -> None:
        text = f"{self.title}: task {self.task + 1}/{len(self.step_counts)}, epoch {epoch}/{self.epochs}"
        self.line.set_description_str(text if loss is None else f"{text}, loss {loss:.3g}", refresh=False)
