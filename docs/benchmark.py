"""Our speed beside the FLOP lower bound and a plain PyTorch loop, on one thread. It takes about 35 minutes.

    python docs/benchmark.py [training] [fellowship] [scaling] [memory] [monitor] [images] [workers] [busy] [profile]
    python docs/benchmark.py --device cuda   (the CUDA tests, then gpu and workers)

The default is all of those parts. speed.md describes the workloads.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import plain_loop  # noqa: E402

import activity_reg  # noqa: E402
import common  # noqa: E402
import runs  # noqa: E402
from cl_utils.global_state import use_deterministic_float32  # noqa: E402
from cl_utils.progress import read_clock  # noqa: E402
from common import Config, Method, Task  # noqa: E402

DEVICE = torch.device("cpu")
LAMBDAS = {"ewc": 1, "si": 0.1, "dar": 10, "sar": 100}  # low enough for Avalanche's plain step; they cost no time
PLAIN = {name.lower(): getattr(plain_loop, name) for name in ("Finetune", "EWC", "SI", "GEM", "DAR", "SAR")}


def measure_seconds(function: Callable[..., object], *args: Any) -> float:
    start = read_clock(DEVICE)
    function(*args)
    return read_clock(DEVICE) - start


def require_linux(part: str) -> bool:
    """Return True if this is Linux. If not, it says that the part is left out."""
    if sys.platform != "linux":
        print(f"The part `{part}` needs Linux.")
    return sys.platform == "linux"


def build_method(name: str, count: int = 10) -> Method:
    """Table 1's method, for one epoch a task."""
    config = replace(activity_reg.PERMUTED_MNIST, method=name, epochs=1, tasks=count, lam=LAMBDAS.get(name, 0))
    tasks = common.make_tasks(config, [common.bundled("mnist")], DEVICE)
    return activity_reg.METHODS[name](common.make_network(config, tasks), tasks, config)


def train(method: Method) -> None:
    assert common.train(method, progress={"disable": True}).status == "ok"


# ------------------------------------------------------ Training ------------------------------------------------------


def count_flops(name: str) -> int:
    """Return the FLOPs of a run's matrix products: forward, to the weights, and to the hidden layers' inputs."""
    first, later = 2 * 784 * 100, 2 * (100 * 100 + 100 * 10)
    memories = {"gem": sum(range(10)), "dar": sum(range(10)), "sar": 9}.get(name, 0)
    trained = 10 * 60_000 + memories * 200 * 469
    scored = 11 * 10 * 10_000
    return trained * (2 * first + 3 * later) + scored * (first + later)


def measure_flop_rate() -> float:
    square = torch.randn(1024, 1024, device=DEVICE)
    return 2 * 1024**3 / statistics.median(measure_seconds(torch.mm, square, square) for _ in range(30))


def train_in_plain_loop(name: str, net: nn.Module, tasks: Sequence[Task], config: Config) -> None:
    """Train with plain_loop.py, and score every task at the start and after each, as common.train does."""
    method = PLAIN[name](net, torch.optim.SGD(net.parameters(), config.lr))
    tests = [[(common.as_floats(task.permuted(task.x_test)), task.y_test)] for task in tasks]
    for task in (None, *tasks):
        if task:
            x = common.as_floats(task.permuted(task.x))
            for batch in torch.randperm(len(x), device=x.device).split(config.batch_size):
                method.step(x[batch], task.y[batch])
            method.end([(x, task.y)])
        for test in tests:
            plain_loop.accuracy(net, test)


def time_plain_loop(name: str) -> float:
    ours = build_method(name)
    return measure_seconds(train_in_plain_loop, name, ours.net, ours.tasks, ours.config)


def time_training() -> None:
    """Time each method, the plain loop and the FLOP rate in alternation, because a machine's speed drifts."""
    rows = []
    rates = []
    for name in PLAIN:
        pairs = []
        around = [measure_flop_rate()]
        for _ in range(3):
            pairs.append((measure_seconds(train, build_method(name)), time_plain_loop(name)))
            around.append(measure_flop_rate())
        rates += around
        ours, plain = (statistics.median(column) for column in zip(*pairs, strict=True))
        bound = count_flops(name) / statistics.median(around)
        row = {"Method": runs.get_style(name).name, "Ours": f"{ours:.1f} s", "FLOP bound": f"{bound:.1f} s"}
        row |= {"Ours / bound": f"{ours / bound:.2f}", "Plain loop": f"{plain:.1f} s"}
        rows.append(row)
    print(
        runs.reporting.formats.format_markdown(
            f"Products ran at {min(rates) / 1e9:.0f} to {max(rates) / 1e9:.0f} GFLOP/s.", rows
        )
    )


def time_fellowship() -> None:
    config = replace(common.FELLOWSHIP, tasks=1)
    (task,) = common.make_tasks(config, [common.bundled("mnist")], DEVICE)
    method = common.Finetune(common.make_network(config, [task]), [task], config)
    net = common.make_network(config, [task])[1:]
    channels_first = plain_loop.Finetune(net, torch.optim.SGD(net.parameters(), config.lr, config.momentum))
    x, y = task.sample(64, config.make_rng("benchmark"))
    pairs = [(measure_seconds(method.step, x, y, task), measure_seconds(channels_first.step, x, y)) for _ in range(500)]
    ours, theirs = (1000 * statistics.median(column) for column in zip(*pairs, strict=True))
    print(f"A Fellowship step: {ours:.1f} ms; a plain nn.Sequential step: {theirs:.1f} ms ({theirs / ours:.2f} times).")


def time_scaling() -> None:
    for name in ("ewc", "si", "sar"):
        steps = []
        for count in (2, 100):
            method = build_method(name, count)
            for task in method.tasks[:-1]:  # a few steps of each, then all that the method keeps of it
                list(islice(common.fit(method, method.begin(replace(task, x=task.x[:640], y=task.y[:640]))), 5))
                method.end(task)
            steps.append(common.fit(method, method.begin(method.tasks[-1])))
        pairs = [[measure_seconds(next, step) for step in steps] for _ in range(450)]
        early, late = (1000 * statistics.median(column) for column in zip(*pairs, strict=True))
        print(f"A step of {name}: {early:.2f} ms at task 2, {late:.2f} ms at task 100.")


def measure_memory() -> None:
    if not require_linux("memory"):
        return
    few, many = (int(subprocess.check_output([sys.executable, __file__, "--peak", n])) / 1e6 for n in ("10", "100"))
    print(f"SAR's peak memory beyond the stored samples: {few:.0f} MB for 10 tasks, {many:.0f} MB for 100.")


def print_peak_memory(count: int) -> None:
    """Print SAR's peak memory for `count` tasks, with checkpoints as in a real run. Call it in a fresh process."""
    method = build_method("sar", count)
    method.tasks = [replace(t, x_test=t.x_test[:1], y_test=t.y_test[:1]) for t in method.tasks]
    with tempfile.TemporaryDirectory() as directory:
        result = runs.storage.checkpoints.train_with_checkpoints(
            method, None, Path(directory, "run.pt"), {"disable": True}
        )
    high = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    print(high - 4 * result.floats)


def time_monitor() -> None:
    """What the progress bar and the record of the loss add to the cheapest step."""
    method = build_method("finetune", 1)
    method.config = replace(method.config, epochs=20)
    (task,) = method.tasks
    monitor = common.Monitor(method, None, None)
    monitor.on_task_start(task)
    steps = common.fit(method, task)
    stepping = watching = 0.0
    with monitor.supervise():
        for step in range(1, 20 * monitor.epoch_steps + 1):
            stepping += measure_seconds(next, steps)
            watching += measure_seconds(monitor.on_step_end, step, task)
    print(f"The bar, the loss and the check for divergence add {watching / stepping:.1%} to a step of finetuning.")


def profile_steps() -> None:
    """Where a step's time goes with five tasks in the memory, by PyTorch operator."""
    for name in ("sar", "dar", "gem"):
        method = build_method(name, 5)
        train(method)
        with torch.profiler.profile() as profiler:
            total = measure_seconds(list, common.fit(method, method.tasks[-1]))
        shares: dict[str, float] = defaultdict(float)
        for event in profiler.key_averages():
            operator = event.key.removeprefix("aten::")
            operator = "matrix products" if operator in ("mm", "addmm", "addmv_") else operator
            shares[operator] += event.self_cpu_time_total / 1e6 / total
        shares["outside operators"] = 1 - sum(shares.values())
        largest = sorted(shares, key=shares.__getitem__, reverse=True)[:7]
        print(f"A step of {name}:", ", ".join(f"{operator} {shares[operator]:.0%}" for operator in largest))


# ------------------------------------------------------- A GPU --------------------------------------------------------


def iter_our_steps(method: Method, stored: int) -> Iterator[object]:
    """Yield the steps of a method that has kept what it needs of `stored` tasks."""
    for task in method.tasks[:stored]:
        method.begin(task)
        method.end(task)
    return common.fit(method, method.begin(method.tasks[stored]))


def iter_plain_steps(ours: Method, stored: int) -> Iterator[object]:
    """Yield the same steps, by plain_loop.py."""
    config = ours.config
    method = PLAIN[config.method](ours.net, torch.optim.SGD(ours.net.parameters(), config.lr, config.momentum))
    for task in ours.tasks[:stored]:
        method.end([task.sample(200, ours.rng)], task.head)
    task = ours.tasks[stored]
    x = common.as_floats(task.permuted(task.x))
    batches = torch.randperm(len(x), device=x.device).split(config.batch_size)
    return (method.step(x[batch], task.y[batch], task.head) for batch in batches)


def time_steps(steps: Iterator[object], count: int) -> str:
    """Return the mean time of `count` steps, after 30 that are not timed."""
    list(islice(steps, 30))
    return f"{1000 * measure_seconds(list, islice(steps, count)) / count:.2f} ms"


def make_gpu_row(config: Config, datasets: Sequence[common.Dataset], stored: int, count: int) -> dict[str, str]:
    tasks = common.make_tasks(config, datasets, DEVICE)
    method_class = activity_reg.METHODS[config.method]
    graphed, eager, other = (method_class(common.make_network(config, tasks), tasks, config) for _ in range(3))
    row = {"Network": config.network, "Method": runs.get_style(config.method).name}
    with runs.execution.graphs.replay_steps(graphed):
        row["With graphs"] = time_steps(iter_our_steps(graphed, stored), count)
    row["Without"] = time_steps(iter_our_steps(eager, stored), count)
    return row | {"Plain loop": time_steps(iter_plain_steps(other, stored), count)}


@use_deterministic_float32()
def time_gpu() -> None:
    """A step of each network on a GPU. MNIST stands in for the Fellowship, and random pixels for CIFAR-100."""
    mnist = common.bundled("mnist")
    pixels = np.random.default_rng(0).integers(0, 256, (50_000, 3, 32, 32), np.uint8)
    labels = np.arange(50_000) // 500
    cifar = common.make_dataset(pixels, labels, pixels[::500], labels[::500])
    workloads = [  # a protocol, its data, the methods, the tasks stored, and the steps to time
        (activity_reg.PERMUTED_MNIST, [mnist], list(PLAIN), 5, 300),
        (replace(common.FELLOWSHIP, fisher_samples=200), [mnist] * 3, ["ewc"], 2, 300),
        (activity_reg.SPLIT_CIFAR, [cifar], ["gem", "dar", "sar"], 5, 40),
    ]
    rows = []
    for protocol, datasets, names, stored, count in workloads:
        rows += [
            make_gpu_row(replace(protocol, method=name, lam=LAMBDAS.get(name, 0)), datasets, stored, count)
            for name in names
        ]
    print(runs.reporting.formats.format_markdown("The mean time of a step.", rows))


# ----------------------------------------------- Directories of images ------------------------------------------------


def write_images(directory: Path, count: int, size: tuple[int, int], suffix: str) -> None:
    """Write smooth images with noise, in ten classes. A JPEG of 12 megapixels takes about 3 MB, as a phone's does."""
    rng = np.random.default_rng(0)
    grain = rng.integers(0, 20, (size[1], size[0], 3), np.uint8)
    for i in range(count):
        smooth = Image.fromarray(rng.integers(0, 236, (6, 8, 3), np.uint8)).resize(size, Image.Resampling.BILINEAR)
        (directory / str(i % 10)).mkdir(exist_ok=True)
        Image.fromarray(np.asarray(smooth) + grain).save(directory / str(i % 10) / f"{i}.{suffix}", quality=90)


def time_images() -> None:
    """Our reading of a directory, with all its checks, beside torchvision's ImageFolder with a resize."""
    from torchvision import datasets, transforms

    def read_with_torchvision(directory: str, shape: torch.Size) -> None:
        resize = transforms.Compose([transforms.Resize(shape), transforms.PILToTensor()])
        torch.stack([image for image, _ in datasets.ImageFolder(directory, resize)])

    for count, size, suffix in ((50, (4000, 3000), "jpg"), (2000, (32, 32), "png"), (20_000, (32, 32), "png")):
        with tempfile.TemporaryDirectory() as directory:
            write_images(Path(directory), count, size, suffix)
            shape = runs.read_data(directory).x.shape[2:]
            pairs = [
                (measure_seconds(runs.read_data, directory), measure_seconds(read_with_torchvision, directory, shape))
                for _ in range(3)
            ]
        ours, other = (statistics.median(column) for column in zip(*pairs, strict=True))
        print(f"{count:,} {suffix} files of {size[0]} x {size[1]}: {ours:.2f} s; ImageFolder: {other:.2f} s.")


# -------------------------------------------------- Whole commands ----------------------------------------------------


def time_command(seeds: int, *flags: str, cores: int = 0) -> float:
    """Table 1's SAR at three epochs, as a user starts it: with no setting of threads."""
    command = [sys.executable, str(ROOT / "activity_reg.py"), "--method", "sar", "--epochs", "3", *flags]
    unset = {name: value for name, value in os.environ.items() if not name.endswith("NUM_THREADS")}
    with tempfile.TemporaryDirectory() as output_directory:
        command += ["--device", DEVICE.type, "--out", output_directory, "--seeds", *map(str, range(seeds))]
        start = time.perf_counter()
        pin = partial(pin_to, cores) if cores else None
        subprocess.run(command, env=unset, capture_output=True, check=True, preexec_fn=pin)
        return time.perf_counter() - start


def pin_to(cores: int) -> None:
    """Keep this process to the first few cores, on Linux."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


def time_workers() -> None:
    if DEVICE.type == "cuda":
        for count in (1, 4, 8):
            print(f"Eight SAR runs, {count} workers on the GPU: {time_command(8, '--workers', str(count)):.0f} s.")
        return
    if not require_linux("workers"):
        return
    one, two = time_command(4, cores=1), time_command(4, cores=2)
    print(f"Four SAR runs: {one:.0f} s on one core, {two:.0f} s on two ({one / two:.2f} times as fast).")


def time_busy_machine() -> None:
    if not require_linux("busy"):
        return
    alone = time_command(1, cores=2)
    spin = [sys.executable, "-c", "while True: pass"]
    others = [subprocess.Popen(spin, preexec_fn=partial(pin_to, 2)) for _ in range(2)]
    try:
        crowded = time_command(1, cores=2)
    finally:
        for process in others:
            process.kill()
    print(f"One SAR run: {alone:.0f} s alone, {crowded:.0f} s beside two busy processes ({crowded / alone:.2f} times).")


def run_cuda_tests() -> None:
    """The CUDA tests, so that one command checks a GPU and times it."""
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "cuda"], cwd=ROOT, check=True)


PARTS: dict[str, Callable[[], None]] = {
    "training": time_training,
    "fellowship": time_fellowship,
    "scaling": time_scaling,
    "memory": measure_memory,
    "monitor": time_monitor,
    "profile": profile_steps,
    "images": time_images,
    "workers": time_workers,
    "busy": time_busy_machine,
    "check": run_cuda_tests,
    "gpu": time_gpu,
}
DEFAULT_PARTS = {
    "cpu": ["training", "fellowship", "scaling", "memory", "monitor", "images", "profile", "workers", "busy"],
    "cuda": ["check", "gpu", "workers"],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--device", choices=list(DEFAULT_PARTS), default="cpu")
    parser.add_argument("--peak", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not set(args.parts) <= PARTS.keys():
        parser.error(f"the parts are {', '.join(PARTS)}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if args.peak:
        print_peak_memory(args.peak)
    else:
        with runs.exit_on_user_error():
            DEVICE = runs.execution.devices.choose_device(args.device, 0)
        print(
            f"{runs.execution.devices.describe_environment(DEVICE)['hardware']}, one thread, torch "
            f"{torch.__version__}\n"
        )
        for name in args.parts or DEFAULT_PARTS[args.device]:
            PARTS[name]()
