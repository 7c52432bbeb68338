"""The processes of one command, and which of them does which run."""

import math
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch.multiprocessing import start_processes
from tqdm import tqdm

from cl_utils.errors import InputError
from runs.cli.parser import is_shell_command
from runs.cli.request import Request
from runs.console import RESUME_HINT, get_rank
from runs.execution.jobs import Job

STORE_VARIABLE = "CONTINUAL_REGULARIZATION_STORE"  # tells a child process the directory of its parent's store


class DirectoryStore:
    """What Workers needs of a torch.distributed store, as an empty file for each key. It works on any system."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def add(self, key: str, amount: int) -> int:
        """Return 1 for the first process to add `key`, and 2 for any later one."""
        try:
            (self.directory / key).touch(exist_ok=False)
        except FileExistsError:
            return 2
        return 1

    def check(self, keys: Sequence[str]) -> bool:
        return all((self.directory / key).exists() for key in keys)


class Workers:
    """The processes of one command: those that torchrun started, or this one and its children.

    Each runs the whole command line. They share --out, and a key-value store that assigns each run to one of them.
    """

    def __init__(self) -> None:
        self.rank = get_rank()
        self.count = 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.store: Any = None
        self.is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1  # by torchrun, or as a child process
        self.children: list[Any] = []
        self.command_id = uuid.uuid4().hex  # an id that all the workers of this command share
        self.cleanup = ExitStack()
        if STORE_VARIABLE in os.environ:
            self.count = int(os.environ["WORLD_SIZE"])
            self.store = DirectoryStore(Path(os.environ[STORE_VARIABLE]))
            self.command_id = self.store.directory.name
        elif self.is_launched:
            store, _, self.count = next(dist.rendezvous("env://"))
            self.store = dist.PrefixStore(f"runs/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
            self.command_id = self.store.compare_set("command", "", self.command_id).decode()

    def is_called_from_python(self, script: Path) -> bool:
        """Return True if a program gave this command, and not a shell. A child process goes by its parent."""
        if STORE_VARIABLE in os.environ:
            return self.store.check(["from-python"])
        return not is_shell_command(script)

    def claim_job(self, job: str) -> bool:
        """Return True for the first worker that claims the run `job`."""
        if STORE_VARIABLE in os.environ and not self.store.check([f"allowed-{job}"]):
            return False  # this child process has other code or settings than its parent, as after an edit
        return self.count == 1 or self.store.add(job, 1) == 1

    def finish_job(self, job: str) -> None:
        if self.count > 1:
            self.store.add(f"finished-{job}", 1)
            self.check_children()

    def wait_for_jobs(self, jobs: Collection[str], on_progress: Callable[[], None]) -> None:
        """Wait until these runs are finished. It polls, because a run may outlast any time-out."""
        while self.count > 1 and jobs and not self.store.check([f"finished-{job}" for job in jobs]):
            self.check_children()
            on_progress()
            time.sleep(0.1)

    def wait_for_workers(self) -> None:
        """A barrier for torchrun's workers, one of which may hold the store."""
        if self.is_launched and STORE_VARIABLE not in os.environ:
            arrival_count = math.ceil(self.store.add("arrivals", 1) / self.count) * self.count
            while self.store.add("arrivals", 0) < arrival_count:
                time.sleep(0.1)

    def start_children(self, count: int, script: Path, request: Request, jobs: Sequence[Job]) -> None:
        """Start child processes until there are `count` workers. They may claim only the `jobs`."""
        if self.is_launched or count == 1:
            return
        directory = self.cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self.store = DirectoryStore(Path(directory, self.command_id))
        self.store.directory.mkdir()
        for key in [f"allowed-{job.name}" for job in jobs] + (["from-python"] if request.from_python else []):
            self.store.add(key, 1)
        with isolate_child_processes():
            arguments = count, str(self.store.directory), str(script), request.argv
            self.children = start_processes(run_worker, arguments, count - 1, join=False).processes
        self.count = count

    def check_children(self) -> None:
        for child in self.children:
            if child.exitcode:
                raise InputError(
                    f"A worker stopped with the exit code {child.exitcode}. If it gave no reason, memory probably ran "
                    f"out. Use fewer --workers, and {RESUME_HINT}"
                )

    def close(self) -> None:
        for child in self.children:
            child.kill()
            child.join()
        self.cleanup.close()


@contextmanager
def isolate_child_processes() -> Iterator[None]:
    """Processes started in here do not run the caller's main file again, and leave Ctrl-C to their parent."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    with ExitStack() as restore:
        restore.callback(sys.modules.__setitem__, "__main__", main)
        if threading.current_thread() is threading.main_thread():
            restore.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
        yield


def run_worker(index: int, count: int, store: str, script: str, argv: Sequence[str]) -> None:
    """Run the parent's command line `argv` in a child process, which exits when the parent does."""

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Windows does not pass this on from the parent
    tqdm.set_lock(threading.RLock())  # its usual lock is a semaphore, which leaks when the parent ends this process
    threading.Thread(target=exit_with_parent, daemon=True).start()
    os.environ.update({STORE_VARIABLE: store, "WORLD_SIZE": str(count)}, RANK=str(index + 1), LOCAL_RANK=str(index + 1))
    try:
        sys.argv = [script, *argv]
        runpy.run_path(script, run_name="__main__")
    except Exception:  # the launcher would keep it in a file
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
