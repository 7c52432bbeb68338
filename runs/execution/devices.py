"""The machine's devices, cores and memory."""

import os
import platform
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import psutil
import scipy
import torch

from cl_utils.errors import InputError, is_out_of_memory

MIN_PARAMETERS_FOR_THREADS = 1_000_000  # with fewer, threads gain little, and on a busy machine wait on each other
WORKER_BYTES = 1.5e9  # what a worker needs, beside its data


def choose_device(name: str | None, local_rank: int) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    name = (name or ("cuda" if gpus else "cpu")).lower()
    if name == "cuda" and gpus:
        name = f"cuda:{local_rank % gpus}"
    available = ["cpu", *(f"cuda:{i}" for i in range(gpus))]
    if name not in available:
        raise InputError(f"--device {name} is not available: PyTorch finds {gpus} GPUs. Use {' or '.join(available)}.")
    return torch.device(name)


def check_device(device: torch.device) -> None:
    """Try one operation, because PyTorch calls a card available even if its build has no code for it."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"PyTorch {torch.__version__} cannot compute on {device}: {str(error).splitlines()[0]}. It needs a Turing "
            "or newer card (compute capability 7.5) and a driver for CUDA 13. Else use --device cpu."
        ) from None


def count_idle_cores() -> int:
    """Return the cores that this process may use, less those that other programs kept busy over the last minute."""
    busy = round(os.getloadavg()[0]) if hasattr(os, "getloadavg") else 0  # Windows does not say
    return min(joblib.cpu_count(), (os.cpu_count() or 1) - busy)


def read_memory_limits(root: Path) -> list[int]:
    """Linux's limits on this process's control groups and on all above them. Slurm limits the job, not the task."""
    directories = [root / "sys/fs/cgroup"]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(controllers, name.lstrip("/"))
            directories += [root / "sys/fs/cgroup" / directory for directory in (group, *group.parents)]
    limits = []
    for directory, name in product(directories, ("memory.max", "memory.limit_in_bytes")):
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            limits.append(int((directory / name).read_text()))
    return limits


def get_usable_memory(root: Path = Path("/")) -> int:
    """Return the bytes that are free, within any limit of a job or a container."""
    return min([psutil.virtual_memory().available, *read_memory_limits(root)])


def is_thread_count_set() -> bool:
    return bool(os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"))


def get_default_worker_count(device_name: str | None, device: torch.device, data_bytes: int) -> int:
    """Return the number of workers to start: one for each core, or for each GPU, as far as the memory goes."""
    count = joblib.cpu_count() // (torch.get_num_threads() if is_thread_count_set() else 1)
    if device.type == "cuda":
        count = min(count, 1 if ":" in (device_name or "") else torch.cuda.device_count())
    return max(1, min(count, int(get_usable_memory() / (WORKER_BYTES + 4 * data_bytes))))


@contextmanager
def use_threads(count: int) -> Iterator[None]:
    """Use `count` threads for a while, unless the user has set the number of threads."""
    before = torch.get_num_threads()
    if not is_thread_count_set():
        torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def get_processor_name(listing: Path = Path("/proc/cpuinfo")) -> str:
    """Return the processor's model, where Linux lists it, or else its architecture."""
    models = []
    with suppress(OSError):
        models = re.findall(r"^model name\s*: (.+)", listing.read_text(errors="replace"), re.MULTILINE)
    return models[0] if models else platform.machine()


def describe_environment(device: torch.device) -> dict[str, Any]:
    return {
        "finished": round(time.time()),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "scipy": scipy.__version__,
        "device": device.type,
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else get_processor_name(),
        "threads": torch.get_num_threads(),
    }
