"""What both papers share: tasks, networks, the Fisher, the KL, GEM's program, EWC, SI, the training loop, and the data.

RS is "Regularization Shortcomings for Continual Learning"; AR is "Activity Regularization for Continual Learning".
"""

import hashlib
import math
import random
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from scipy.optimize import nnls

from cl_utils import batches, gradients, layers, modules
from cl_utils.batches import get_chunk_size, require_tensor
from cl_utils.datasets import ARRAYS, read_cifar_archive, read_cifar_npz, read_idx_arrays, read_notmnist, sort_by_class
from cl_utils.errors import DivergenceError, InputError
from cl_utils.global_state import keep_freed_memory, preserve_rng_state, use_deterministic_float32
from cl_utils.gradients import clear_gradients, compute_flat_gradient, has_gradient
from cl_utils.layers import Pixels, get_trainable_parameters, is_plain_sequential
from cl_utils.modules import use_eval_mode
from cl_utils.progress import RunBar, read_clock


@dataclass(frozen=True)
class Config:
    """All that determines a run, beside its data. Each script defines the protocols of its paper."""

    method: str = "finetune"
    seed: int = 0
    benchmark: str = "permuted-mnist"
    datasets: tuple[str, ...] = ("mnist",)
    split: str = "permute"  # a task is a permutation ("permute"), a group of "classes", or one of the "datasets"
    setting: str = "joint"  # RS §5: "disjoint", "task-label" or "joint": class-, task- or domain-incremental
    tasks: int = 10
    classes_per_task: int = 0  # 0: share all the classes out evenly
    label_noise: float = 0.0  # the share of training labels moved to another class of their task
    held_out: float = 0.0  # the share of the training set kept for validation
    score_on: str = "test"  # or "validation", to choose hyperparameters
    network: str = "mlp"
    epochs: int = 10  # per task
    batch_size: int = 128
    lr: float = 0.05
    momentum: float = 0.0  # SGD's, or Adam's β₁ if it is not 0
    detailed: bool = False  # also score after every epoch and just after a switch, and keep the confusion matrix
    snapshots: bool = False  # keep θ from before and after each task, to draw a tiny model

    # The methods' hyperparameters. Each method names those that it reads, in its `uses`.
    lam: float = 1.0  # λ, or SI's c
    memory: int = 200  # the replay buffer's samples per task
    memory_batch: int = 0  # how many of a task's stored samples a step uses (0: all)
    temperature: float = 5.0  # τ
    fisher_samples: int = 200  # N
    fisher_labels: str = "true"  # AR Eq. 4 takes the "true" labels; RS Eq. 17 samples the "model"
    implicit: bool = True  # under SGD, take the step of EWC's and SI's penalty implicitly
    xi: float = 0.1  # SI's ξ
    initial_variance: float = 0.0  # of VCL's weights (0: chosen by the length of the first task)

    # Settings that neither paper varies.
    min_steps: int = 0  # a task gets more epochs, if it needs them to reach this many steps
    optimizer: str = ""  # "sgd" or "adam"; by default, the method's own
    class_order: str = "sorted"  # or "shuffled", by the seed
    background: float = 0.0  # the median pixel of a user's images, which our networks subtract from their inputs
    own: tuple[tuple[str, Any], ...] = ()  # a method's own settings, from its `defaults`. Each is read like a field

    # Fields that change no training, and only keep the records of different code apart.
    source: str = ""  # a hash of modified source, and of the text of a user's class
    network_source: str = ""  # a hash of the text of a user's network builder
    from_python: bool = False  # a program trained it, and may have patched the method
    corrections: str = ""  # IDs of result-changing bug fixes; hashed into the run name

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                allowed = " or ".join(repr(choice) for choice in choices if choice)
                raise InputError(f"config.{name} must be {allowed}, got {getattr(self, name)!r}.")
        for name, limit in LIMITS.items():
            if not 0 <= getattr(self, name) <= limit:
                raise InputError(f"config.{name} must be from 0 to {limit}, got {getattr(self, name)!r}.")

    def __getattr__(self, name: str) -> Any:
        """Look up a name that is no field among the method's own settings."""
        if name not in dict(self.own):
            raise AttributeError(f"Config has no {name!r}. Declare a method's own setting in its `defaults`.")
        return dict(self.own)[name]

    def make_rng(self, purpose: str, task: int = 0) -> np.random.Generator:
        """Return the generator of one `purpose` and `task`: methods are paired by seed, and resuming needs no state."""
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode()), task])

    def seed_torch(self, purpose: str, task: int = 0) -> None:
        torch.manual_seed(int(self.make_rng(purpose, task).integers(2**63)))

    def seed_all(self, purpose: str, task: int = 0) -> None:
        """Seed the global generators of PyTorch, NumPy and Python, from which a user's code may draw."""
        self.seed_torch(purpose, task)
        np.random.seed(self.make_rng(purpose, task).integers(2**32))
        random.seed(int(self.make_rng(purpose, task).integers(2**32)))


CHOICES = {
    "split": ("permute", "classes", "datasets"),
    "setting": ("disjoint", "task-label", "joint"),
    "score_on": ("test", "validation"),
    "fisher_labels": ("true", "model", ""),
    "optimizer": ("sgd", "adam", ""),
    "class_order": ("sorted", "shuffled"),
}
LIMITS = {"tasks": 1000, "batch_size": 10**9, "label_noise": 1, "held_out": 1, "momentum": 1, "lr": 1e30}
LIMITS |= dict.fromkeys(("epochs", "min_steps", "xi"), math.inf)
PENALTY_FIELDS = ("fisher_samples", "fisher_labels", "implicit")
METHOD_FIELDS = ("lam", "memory", "memory_batch", "temperature", "xi", "initial_variance", *PENALTY_FIELDS)

# The protocol of RS §5 and of its Appendices E and F, which both scripts run.
FELLOWSHIP = Config(
    benchmark="mnist-fellowship",
    datasets=("mnist", "fashion-mnist", "kmnist"),
    split="datasets",
    setting="disjoint",
    tasks=3,
    held_out=0.2,
    network="fellowship-cnn",
    epochs=5,
    batch_size=64,
    lr=0.01,
    momentum=0.9,
    detailed=True,
    fisher_samples=5000,
    fisher_labels="model",
    implicit=False,
    xi=0.1,
)
FELLOWSHIP_GRID = (0.1, 1, 2, 5, 10, 20, 100, 1000)  # the values of λ that RS §5 tries
# What --quick changes in that protocol.
QUICK_FELLOWSHIP = dict(
    benchmark="mnist-and-fashion-samples",
    datasets=("mnist-sample", "fashion-mnist-sample"),
    tasks=2,
    epochs=2,
    fisher_samples=500,
)


# ---------------------------------------------------- Tasks -----------------------------------------------------------

# A score in place of accuracy. It is given the model, as a function from inputs to classes, and the test inputs.
Scorer = Callable[[Callable[[Tensor], Tensor], Tensor], float]


@dataclass(frozen=True)
class Dataset:
    """Images (N x C x H x W) or vectors (N x D), as bytes or floats, with labels from 0."""

    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor
    stand_in: str = ""  # how it differs from the official data set of its name, if it does
    scorer: Scorer | None = None

    # Where samples are related, a validation set's x and y, and a mask of the training samples that are not in it.
    validation: tuple[Tensor, Tensor, Tensor] | None = None

    # What is known only of a user's own data.
    about: str = ""  # how it was read
    labels: tuple[Any, ...] = ()  # what its file calls each class
    background: float = 0.0  # its median pixel

    @property
    def classes(self) -> int:
        return int(self.y.max()) + 1

    @cached_property
    def fingerprint(self) -> str:
        return compute_fingerprint(self.x, self.y, self.x_test, self.y_test)


def compute_fingerprint(*tensors: Tensor) -> str:
    """Return a hash of a data set's `tensors`, given as inputs, labels, inputs, labels."""
    digest = hashlib.sha256(str(tuple(tuple(x.shape) for x in tensors[::2])).encode())
    for tensor in tensors:
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Task:
    """One task, on the device. Permuted tasks share one copy of the bytes, and each holds its own permutation."""

    index: int
    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor
    classes: slice  # the logits of its own classes
    head: slice  # the logits that its loss and its prediction see: `classes` with the task label, else all of them
    permutation: Tensor | None = None
    scorer: Scorer | None = None

    def permuted(self, x: Tensor) -> Tensor:
        """Return the inputs x, with their pixels in this task's order."""
        if self.permutation is None:
            return x
        return x.flatten(1).gather(1, self.permutation.expand(len(x), -1)).view_as(x)

    def sample(self, n: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return n random training inputs, ready for the network, and their labels."""
        return self.get_batch(sample_permutation(len(self.y), rng, self.y.device)[:n])

    def get_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the training inputs at `indices`, ready for the network, and their labels."""
        return as_floats(self.permuted(self.x[indices])), self.y[indices]

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the mean cross-entropy among the logits of this task's head. y has labels, or class probabilities."""
        if not y.is_floating_point():
            y = y - self.head.start
        elif y.shape[1] > self.head.stop - self.head.start:  # probabilities of the classes of all heads
            y = y[:, self.head]
        return F.cross_entropy(logits[:, self.head], y)


def as_floats(x: Tensor) -> Tensor:
    """RS E.1: return the bytes x as pixels from 0 to 1. Floats are returned unchanged."""
    return x.float().div_(255) if x.dtype == torch.uint8 else x


def sample_permutation(n: int, rng: np.random.Generator, device: torch.device | str = "cpu") -> Tensor:
    """Return a random permutation of n indices. NumPy's `rng` draws it, so a CPU and a GPU get the same."""
    return torch.from_numpy(rng.permutation(n)).to(device, non_blocking=True)


def make_tasks(config: Config, datasets: Sequence[Dataset], device: torch.device | str = "cpu") -> list[Task]:
    """Return the sequence of tasks that `config` describes, made from `datasets`, on `device`."""
    if config.score_on == "validation":
        datasets = [use_validation_set(data) for data in datasets]
    parts = split_data(config, datasets)
    widths = [part.classes for part in parts]
    tasks = []
    for t, part in enumerate(parts):
        part = add_label_noise(part, config, t)
        part = hold_out_validation(part, config, t)
        if not len(part.y_test):
            raise InputError(f"Task {t + 1} of {config.benchmark} has no {config.score_on} samples. Give it more data.")

        # RS §5: joint tasks share their outputs, and disjoint ones each have their own.
        if config.setting == "joint":
            first, outputs = 0, max(widths)
        else:
            first, outputs = sum(widths[:t]), sum(widths)
        classes = slice(first, first + widths[t])

        # RS's one variable: the logits that a task's loss and its prediction see. With the task label, they are its
        # own. Without it they are all the logits, so training on this task pushes down those of every earlier one.
        head = classes if config.setting == "task-label" else slice(0, outputs)
        task = Task(
            index=t,
            x=part.x.to(device),
            y=part.y.to(device) + first,
            x_test=part.x_test.to(device),
            y_test=part.y_test.to(device) + first,
            classes=classes,
            head=head,
            scorer=part.scorer,
        )
        tasks.append(task)

    if config.split == "permute":  # AR §5.2
        pixels = tasks[0].x[0].numel()
        orders = [sample_permutation(pixels, config.make_rng("permute", t), device) for t in range(config.tasks)]
        return [replace(tasks[0], index=t, permutation=order) for t, order in enumerate(orders)]
    return tasks


def split_data(config: Config, datasets: Sequence[Dataset]) -> list[Dataset]:
    """Return the data of each task, with labels from 0. Permuted tasks all use the first."""
    if config.split == "classes":
        parts = split_classes(datasets[0], config)
    else:
        parts = match_shapes(datasets)[: config.tasks]
    if config.split != "permute" and len(parts) < config.tasks:
        raise InputError(f"{config.benchmark} has only {len(parts)} tasks. Lower --tasks.")
    return parts


def split_classes(data: Dataset, config: Config) -> list[Dataset]:
    """Return `data` split into consecutive groups of classes, each with labels from 0."""
    count = data.classes // config.classes_per_task if config.classes_per_task else config.tasks
    min_classes = 2 if config.setting == "task-label" else 1  # with its label, a task of one class is trivial
    if count * min_classes > data.classes:
        raise InputError(
            f"{config.benchmark} has {data.classes} classes: too few for {count} tasks of at least {min_classes} each. "
            f"Use --tasks {max(1, data.classes // min_classes)} or fewer, another --setting, or --split permute."
        )
    if config.class_order == "shuffled":
        new_label = sample_class_order(config, data).argsort()
        data = replace(data, y=new_label[data.y], y_test=new_label[data.y_test])
    parts = []
    for group in torch.arange(data.classes).tensor_split(count)[: config.tasks]:
        train = torch.isin(data.y, group)
        test = torch.isin(data.y_test, group)
        part = replace(data, x=select_rows(data.x, train), y=data.y[train] - group[0])
        parts.append(replace(part, x_test=select_rows(data.x_test, test), y_test=data.y_test[test] - group[0]))
    return parts


def sample_class_order(config: Config, data: Dataset) -> Tensor:
    """Return the classes of `data`, in the order that config.seed draws."""
    return sample_permutation(data.classes, config.make_rng("classes")).argsort()


def select_rows(x: Tensor, mask: Tensor) -> Tensor:
    """Return x[mask], without a copy if those rows are contiguous."""
    (indices,) = mask.nonzero(as_tuple=True)
    if len(indices) and indices[-1] - indices[0] + 1 == len(indices):
        return x[indices[0] : indices[-1] + 1]
    return x[indices]


def match_shapes(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Return `datasets` in one shape: images get the size of the first, and colour if any has it."""
    shapes = [tuple(data.x.shape[1:]) for data in datasets]
    dtypes = [data.x.dtype for data in datasets]
    if len(set(shapes)) == 1 and len(set(dtypes)) == 1:
        return list(datasets)
    channels = {shape[0] for shape in shapes}
    resizable = all(len(shape) == 3 for shape in shapes) and len(channels - {1}) <= 1
    if len(set(shapes)) > 1 and not resizable:
        raise InputError(f"One network cannot take inputs of the shapes {shapes}. Save the data sets in one shape.")

    def resize_inputs(x: Tensor) -> Tensor:
        x = as_floats(x)
        if x.ndim != 4:
            return x
        x = F.interpolate(x, shapes[0][1:], mode="bilinear", antialias=True)
        return x.expand(-1, max(channels), -1, -1)

    return [replace(data, x=resize_inputs(data.x), x_test=resize_inputs(data.x_test)) for data in datasets]


def add_label_noise(data: Dataset, config: Config, t: int) -> Dataset:
    """AR §3.1: return `data` with a share config.label_noise of task t's training labels moved to another class."""
    if not config.label_noise:
        return data
    rng = config.make_rng("noise", t)
    is_flipped = rng.random(len(data.y)) < config.label_noise
    shift = np.where(is_flipped, rng.integers(1, max(2, data.classes), len(data.y)), 0)
    return replace(data, y=(data.y + torch.from_numpy(shift)) % data.classes)


def hold_out_validation(data: Dataset, config: Config, t: int) -> Dataset:
    """RS E.2: return `data` without task t's validation samples. A tuning trial is scored on those."""
    if not config.held_out or (data.validation and config.score_on == "validation"):
        return data
    order = sample_permutation(len(data.y), config.make_rng("validation", t))
    held_out, training_indices = order.tensor_split([int(config.held_out * len(order))])
    if config.score_on == "validation":
        data = replace(data, x_test=data.x[held_out], y_test=data.y[held_out])
    return replace(data, x=data.x[training_indices], y=data.y[training_indices])


def use_validation_set(data: Dataset) -> Dataset:
    """Return `data` with its own validation set as the test set. A random one would leak if samples are related."""
    if not data.validation:
        return data
    x, y, rest = data.validation
    return replace(data, x=data.x[rest], y=data.y[rest], x_test=x, y_test=y)


def count_outputs(tasks: Sequence[Task]) -> int:
    return max(task.head.stop for task in tasks)


# --------------------------------------------------- Networks ---------------------------------------------------------
# A network is built from the shape of one input and the number of outputs. Multi-head outputs are slices of one layer.
# Saved weights name each layer by its position, so inserting a layer keeps them from loading.

Builder = Callable[[tuple[int, ...], int], nn.Module]


def build_fellowship_cnn(shape: tuple[int, ...], outputs: int) -> nn.Sequential:
    """Return the CNN of RS Table 1."""
    return nn.Sequential(
        Pixels(),
        nn.Conv2d(shape[0], 10, 5),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Conv2d(10, 20, 5),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(20 * compute_pooled_area(shape, border=12), 50),
        nn.ReLU(inplace=True),
        nn.Linear(50, outputs),
    )


def build_cifar_cnn(shape: tuple[int, ...], outputs: int) -> nn.Sequential:
    """Return the CNN of AR §5.4, from Zenke et al. A ReLU after the pooling equals one before it, and is cheaper."""
    return nn.Sequential(
        Pixels(0.478, 0.268),
        nn.Conv2d(shape[0], 32, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 32, 3),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Dropout(0.25),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(64, 64, 3),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(64 * compute_pooled_area(shape, border=6), 512),
        nn.ReLU(inplace=True),
        nn.Dropout(0.5),
        nn.Linear(512, outputs),
    )


def compute_pooled_area(shape: tuple[int, ...], border: int) -> int:
    """Return the positions left of an image of `shape`, after cutting `border` pixels and pooling twice."""
    if len(shape) != 3 or not border + 4 <= min(shape[1:]) or math.prod(shape[1:]) > 320**2:
        raise InputError(
            f"This CNN takes images from {border + 4} to 320 pixels a side, not inputs of the shape {shape}. Resize "
            "them, or choose another --network."
        )
    return math.prod((side - border) // 4 for side in shape[1:])


def build_mlp(hidden: Sequence[int], shape: tuple[int, ...], outputs: int) -> nn.Sequential:
    """Return the MLP of AR §5.2 and §5.3, with layers of the `hidden` widths."""
    widths = [math.prod(shape), *hidden]
    stack: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise(widths):
        stack += [nn.Linear(before, after), nn.ReLU(inplace=True)]
    return nn.Sequential(*stack, nn.Linear(widths[-1], outputs))


def build_bottleneck(shape: tuple[int, ...], outputs: int) -> nn.Sequential:
    """Return an MLP whose last hidden layer has two units, so that RS Figures 5 and 6 can draw its features."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), 32),
        nn.ReLU(inplace=True),
        nn.Linear(32, 2),
        nn.Linear(2, outputs),
    )


NETWORKS: dict[str, Builder] = {
    "mlp": partial(build_mlp, (100, 100)),  # AR §5.2
    "deep-mlp": partial(build_mlp, (150, 150, 150, 150)),  # AR §5.3
    "linear": partial(build_mlp, ()),
    "bottleneck": build_bottleneck,
    "fellowship-cnn": build_fellowship_cnn,
    "cifar-cnn": build_cifar_cnn,
}


@preserve_rng_state()
def make_network(config: Config, tasks: Sequence[Task]) -> nn.Sequential:
    """Return the network that `config` names, sized for `tasks`. Ours start from Xavier's weights (RS Table 1)."""
    if config.network not in NETWORKS:
        raise InputError(f"There is no network {config.network!r}. Use one of {', '.join(NETWORKS)}.")
    build = NETWORKS[config.network]
    if getattr(build, "func", build) in (build_mlp, build_bottleneck, build_fellowship_cnn, build_cifar_cnn):
        net = build(tuple(tasks[0].x.shape[1:]), count_outputs(tasks))
        config.seed_torch("weights")
        for layer in net.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.xavier_uniform_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
    else:
        net = make_custom_network(build, config, tasks)
    if config.background and isinstance(net, nn.Sequential) and config.network != "cifar-cnn":
        # Dark ink on white then trains as well as light ink on black. The CIFAR CNN centres its inputs by itself.
        net[0] = nn.Sequential(Pixels(mean=config.background), net[0])
    return cast(nn.Sequential, net.to(tasks[0].x.device))


@preserve_rng_state()
def make_custom_network(build: Builder, config: Config, tasks: Sequence[Task]) -> nn.Module:
    """Return the network of `build`, with the weights that it loads, or draws from the run's seed."""
    config.seed_all("weights")
    x = as_floats(tasks[0].x[:2].clone())
    return modules.build_unshared_network(partial(build, tuple(x.shape[1:]), count_outputs(tasks)), x)


@torch.no_grad()
def logits_of(net: nn.Module, x: Tensor) -> Tensor:
    """Return the logits of `net` in evaluation mode, without a gradient. It gets a copy of x, which it may change."""
    with use_eval_mode(net):
        return torch.cat([require_tensor(net(chunk.clone())) for chunk in x.split(get_chunk_size(x, 256))])


# -------------------------------------------------- Mathematics -------------------------------------------------------


def sample_fisher_batch(net: nn.Module, task: Task, config: Config, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return N inputs of `task`, with the "true" labels (AR Eq. 4) or labels drawn from the "model" (RS Eq. 17)."""
    if not config.fisher_labels:
        raise InputError('config.fisher_labels must be "true" or "model", got "".')
    x, y = task.sample(config.fisher_samples, rng)
    if config.fisher_labels == "model":
        # Draw a class by counting the cumulative probabilities below a uniform number.
        probabilities = logits_of(net, x)[:, task.head].softmax(1)
        cumulative = probabilities.cumsum(1)[:, :-1]
        uniform = torch.from_numpy(rng.random((len(x), 1))).to(cumulative)
        y = task.head.start + (cumulative < uniform).sum(1)
    return x, y


def compute_diagonal_fisher(net: nn.Module, task: Task, x: Tensor, y: Tensor) -> Tensor:
    """AR Eq. 4, RS Eq. 17: return F = meanₙ (∇ log p(yₙ | xₙ))² as a vector like θ. Each sample is squared alone."""
    if is_plain_sequential(net):
        return compute_layerwise_fisher(net, task, x, y)
    parameters = get_trainable_parameters(net)
    clear_gradients(parameters)
    total = parameters[0].new_zeros(sum(p.numel() for p in parameters))
    with use_eval_mode(net):
        for sample, label in zip(x.split(1), y.split(1), strict=True):
            total += compute_flat_gradient(task.loss(net(sample), label), parameters).square()
    return total / len(x)


def compute_layerwise_fisher(net: nn.Module, task: Task, x: Tensor, y: Tensor) -> Tensor:
    """Return the diagonal Fisher from many samples at a time: a sample's gradient for a layer is gᵀa."""
    totals: dict[str, Any] = defaultdict(int)
    for name, a, g in iter_activations_and_gradients(net, task, x, y):
        if a.shape[1] == 1:  # at a single position, (gᵀa)² is (g²)ᵀ(a²)
            totals[name] += g[:, 0].square().T @ a[:, 0].square()
        else:
            totals[name] += (g.mT @ a).square().sum(0)
    pieces = []
    for total in totals.values():
        pieces += [total[:, :-1].flatten(), total[:, -1]]  # the weights, then the bias
    return torch.cat(pieces) / len(x)


def compute_kfac_factors(net: nn.Module, task: Task, x: Tensor, y: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """RS Appendix D: return each layer's A = E[a aᵀ] and G = E[g gᵀ]. Over positions, A sums and G averages."""
    A: dict[str, Any] = defaultdict(int)
    G: dict[str, Any] = defaultdict(int)
    for name, a, g in iter_activations_and_gradients(net, task, x, y):
        positions = a.shape[1]
        a = a.flatten(0, 1)
        g = g.flatten(0, 1)
        A[name] += a.T @ a / len(x)
        G[name] += g.T @ g / (len(x) * positions)
    return {name: (A[name], G[name]) for name in A}


def iter_activations_and_gradients(
    net: nn.Module, task: Task, x: Tensor, y: Tensor
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield for each chunk of x and each layer: its name, its inputs a, and the gradients g at its outputs.

    Both are samples x positions x units, and a ends in a 1 for the bias. So a sample's gradient for [W b] is gᵀa.
    """
    linear_layers = layers.get_linear_layers(net)
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}

    def record_layer(name: str, layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if name in outputs:
            raise InputError(f'K-FAC cannot handle the layer "{name}", which runs twice. Use diagonal EWC.')
        inputs[name] = arguments[0].detach()
        outputs[name] = output
        return output.clone()  # the next layer may work in place

    size = get_chunk_size(x, 64)
    for chunk, labels in zip(x.split(size), y.split(size), strict=True):
        outputs.clear()
        with use_eval_mode(net), ExitStack() as hooks:
            for name, layer in linear_layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(record_layer, name), prepend=True))
            loss = task.loss(net(chunk), labels) * len(labels)  # a sum, so that each sample gets its own gradient
        output_gradients = torch.autograd.grad(loss, list(outputs.values()), retain_graph=True, materialize_grads=True)

        layer_tensors = {}
        for name, g in zip(outputs, output_gradients, strict=True):
            layer = linear_layers[name]
            a = inputs[name].to(layer.weight.dtype)  # under autocast, it may have fewer bits
            if isinstance(layer, nn.Conv2d):  # a convolution is a linear layer on each patch of the image
                a = F.unfold(a, layer.kernel_size, layer.dilation, cast(Any, layer.padding), layer.stride).mT
                g = g.flatten(2).mT
            if layer.bias is not None:
                a = F.pad(a, (0, 1), value=1)
            layer_tensors[name] = a.reshape(len(labels), -1, a.shape[-1]), g.reshape(len(labels), -1, g.shape[-1]).to(a)
        if not is_plain_sequential(net):
            layers.check_layer_gradients(loss, linear_layers, layer_tensors, outputs.values())
        yield from ((name, a, g) for name, (a, g) in layer_tensors.items())


def compute_distillation_kl(old: Tensor, new: Tensor, temperature: float) -> Tensor:
    """AR Eq. 7: return KL(softmax(old / τ) ‖ softmax(new / τ)), averaged over samples and classes. The paper sums."""
    log_p = (old / temperature).log_softmax(1)
    log_q = (new / temperature).log_softmax(1)
    return (log_p.exp() * (log_p - log_q)).mean()


def gem_project(gradient: Tensor, past: Tensor, margin: float = 0.5, ridge: float = 1e-3) -> Tensor:
    """GEM's program for AR Eq. 5. If g conflicts with a row of M = `past`, return g + Mᵀv, where

    v minimises ½ vᵀPv + (Mg)ᵀv over v ≥ margin, and P = MMᵀ + ridge·I.
    """
    if not len(past):
        return gradient
    M = past.double()
    g = gradient.double()
    dot_products = (M @ g).cpu().numpy()
    if not np.isfinite(dot_products).all():
        raise DivergenceError
    if (dot_products >= 0).all():
        return gradient
    P = (M @ M.T).cpu().numpy() + ridge * np.eye(len(M))
    v = margin + minimise_quadratic(P, dot_products + margin * P.sum(1))  # the same program, in u = v - margin
    return (g + torch.from_numpy(v).to(g.device) @ M).to(gradient.dtype)


def minimise_quadratic(P: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Return the u ≥ 0 that minimises ½ uᵀPu + qᵀu. With P = RᵀR, that is the least-squares problem Ru ≈ -R⁻ᵀq."""
    # A unit diagonal puts tiny and huge gradients on one footing.
    scale = np.sqrt(P.diagonal())
    P = P / np.outer(scale, scale)
    q = q / scale

    # R from eigenvalues, because duplicate gradients make Cholesky fail.
    values, vectors = np.linalg.eigh(P)
    roots = np.sqrt(values.clip(1e-14))
    R = roots[:, None] * vectors.T
    target = -vectors.T @ q / roots

    u, _ = nnls(R, target, maxiter=10_000)
    return cast(np.ndarray, u / scale)


# ---------------------------------------------------- Methods ---------------------------------------------------------


class Method:
    """Gradient descent on the current task. A method overrides `loss` or `step`, and keeps what it needs in `end`.

    The trainable weights are views of one vector, `theta`, so a penalty reads as it does in the papers.

    What a method keeps in its attributes is its memory, which is counted and saved in checkpoints. An attribute whose
    name starts with "_" is neither counted nor saved, so it must be one that `setup` or `begin` makes anew.
    """

    uses: ClassVar[tuple[str, ...]] = METHOD_FIELDS  # the methods' settings in Config that this one reads
    defaults: ClassVar[dict[str, Any]] = {}  # its own settings, and any fields of Config that it sets for itself
    default_optimizer: ClassVar[str] = "sgd"
    mended_fault: ClassVar[str] = ""  # the ID of a result-changing bug fix; hashed into the run name
    resumable: ClassVar[bool] = False  # set it in your class if a checkpoint holds all that it needs of past tasks

    def __init__(self, net: nn.Module, tasks: Sequence[Task], config: Config) -> None:
        if len({task.index for task in tasks}) < len(tasks):  # from several calls of make_tasks
            tasks = [replace(task, index=t) for t, task in enumerate(tasks)]
        self.net = net
        self.tasks = tasks
        self.config = replace(config, own=tuple((get_own_settings(type(self), config) | dict(config.own)).items()))
        self.rng = config.make_rng("method")
        self._positions = {task.index: t for t, task in enumerate(tasks)}
        self._parameters = get_trainable_parameters(net)
        self._on_loss: Callable[[Tensor], None] = lambda loss: None  # Monitor records the losses through this hook
        if not self._parameters:
            raise InputError("net has no parameter with requires_grad=True. Unfreeze a layer.")
        self.theta = torch.cat([p.detach().flatten() for p in self._parameters])
        self.attach_weights()
        self.restart_optimizer()
        with preserve_rng_state():
            config.seed_all("setup")
            self.setup()

    def attach_weights(self) -> None:
        """Make each trainable parameter a view of θ, so that an update of θ is an update of the network."""
        gradients.check_types(self._parameters, self.theta)
        for parameter, view in zip(self._parameters, self.unflatten(self.theta), strict=True):
            view.copy_(parameter.detach())
            parameter.data = view

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        """Return views of `vector`, which is like θ: one for each trainable parameter."""
        pieces = vector.split([p.numel() for p in self._parameters])
        return [piece.view(p.shape) for piece, p in zip(pieces, self._parameters, strict=True)]

    # What a method may override, in the order of the training loop.

    def setup(self) -> None:
        """Create what the method will store."""

    def get_stages(self) -> Sequence[Task]:
        """Return the training sets, in order: usually the tasks themselves."""
        return self.tasks

    def get_epoch_count(self, task: Task) -> int:
        """Return how many epochs to train on a task."""
        return count_epochs(self.config, len(task.y))

    def begin(self, task: Task) -> Task:
        """Prepare for `task`, and return the data to train on."""
        return task

    def loss(self, x: Tensor, y: Tensor, task: Task) -> Tensor:
        """Return the loss of the batch x, y of `task`."""
        return task.loss(self.net(x), y)

    def step(self, x: Tensor, y: Tensor, task: Task) -> None:
        """Update θ once, on the batch x, y of `task`."""
        self.descend(self.compute_loss_gradient(x, y, task))

    def compute_loss_gradient(self, x: Tensor, y: Tensor, task: Task) -> Tensor:
        """Return the gradient of self.loss on the batch x, y of `task`, as a vector like θ."""
        return self.gradient(self.loss(x, y, task))  # Algorithm 2, line 8

    def end(self, task: Task) -> None:
        """Store what the method needs of `task`, which has just been learned."""

    def predict(self, x: Tensor, task: Task) -> Tensor:
        """Return the logits by which the inputs x of `task` are scored. Every network is in evaluation mode."""
        return logits_of(self.net, x)

    # The optimizer.

    def gradient(self, loss: Tensor) -> Tensor:
        """Call loss.backward(), and return the accumulated .grad as a vector like θ. It then resets .grad."""
        self._on_loss(loss)
        return compute_flat_gradient(loss, self._parameters)

    def descend(self, gradient: Tensor) -> Tensor:
        """θ ← θ - lr·d. Return d: the `gradient` after any momentum, or Adam's direction."""
        if self._uses_adam:
            return self.take_adam_step(gradient)
        if self.config.momentum:
            gradient = self._velocity.mul_(self.config.momentum).add_(gradient)
        self.theta.sub_(gradient, alpha=self.config.lr)  # Algorithm 2, line 9: the weights are views of θ
        return gradient

    def take_adam_step(self, gradient: Tensor) -> Tensor:
        """Take a step of Adam with the current self.config, which a schedule may change. Return its direction."""
        self._adam.param_groups[0].update(lr=self.config.lr, betas=(self.config.momentum or 0.9, 0.999))
        before = self.theta.clone()
        self.theta.grad = gradient
        self._adam.step()
        return (before - self.theta) / (self.config.lr or 1)

    def restart_optimizer(self) -> None:
        """Reset the optimizer, so that no momentum carries over from one task to the next."""
        self._uses_adam = (self.config.optimizer or self.default_optimizer) == "adam"
        self._velocity = torch.zeros_like(self.theta)
        clear_gradients(self._parameters)
        if self._uses_adam:
            self._adam = torch.optim.Adam([self.theta])

    # Look-ups.

    def get_task(self, index: int) -> Task:
        return self.tasks[self._positions[index]]

    def get_past_tasks(self, task: Task) -> Sequence[Task]:
        return self.tasks[: self._positions[task.index]]

    def get_state(self) -> dict[str, Any]:
        """Return the attributes that are the method's memory, by name."""
        excluded_names = ["net", "tasks", "config", "rng", "theta"]
        excluded_names += ["begin", "compute_loss_gradient", "add_penalty_gradient"]  # which CUDA graphs wrap
        return {name: value for name, value in vars(self).items() if name[0] != "_" and name not in excluded_names}

    def floats(self) -> int:
        """AR §5.1: return how many numbers the method stores."""
        return modules.count_numbers(self.get_state(), excluded=(self.net, self.theta, self.tasks, self._velocity))


def collect_defaults(method_class: type[Method]) -> dict[str, Any]:
    """Return the `defaults` of `method_class`, with those that it inherits."""
    inherited = [vars(parent).get("defaults", {}) for parent in reversed(method_class.__mro__)]
    return {name: value for defaults in inherited for name, value in defaults.items()}


def get_own_settings(method_class: type[Method], config: Config) -> dict[str, Any]:
    """Return the `defaults` of `method_class` that are no fields of `config`."""
    return {name: value for name, value in collect_defaults(method_class).items() if name not in vars(config)}


class Finetune(Method):
    """The lower bound of both papers: nothing prevents catastrophic forgetting."""

    uses = ()


class Expert(Method):
    """Joint training, the upper bound (RS §5, AR Eq. 1): all tasks at once, for as many steps as in sequence."""

    uses = ()

    def get_stages(self) -> Sequence[Task]:
        x = torch.cat([task.permuted(task.x) for task in self.tasks])
        y = torch.cat([task.y for task in self.tasks])
        return [replace(self.tasks[0], x=x, y=y, permutation=None)]

    def get_epoch_count(self, task: Task) -> int:
        """Return the epochs that show it as many samples as the tasks would in sequence."""
        sample_count = sum(len(part.y) * count_epochs(self.config, len(part.y)) for part in self.tasks)
        return math.ceil(sample_count / sum(len(part.y) for part in self.tasks))

    def begin(self, task: Task) -> Task:
        # A batch mixes heads. So each label gets a mask for the logits: 0 on the head of its task, and -∞ elsewhere.
        outputs = count_outputs(self.tasks)
        self._masks = self.theta.new_full((outputs, outputs), -math.inf)
        for other in self.tasks:
            self._masks[other.classes, other.head] = 0
        return task

    def loss(self, x: Tensor, y: Tensor, task: Task) -> Tensor:
        logits = self.net(x)[:, : len(self._masks)]
        return F.cross_entropy(logits + self._masks[y], y)


class Quadratic(Method):
    """RS Eq. 1 and 2: minimise loss + λΩ, where Ω = ½ Σ importance · (θ - anchor)².

    `loss` is the task's loss alone, and `step` adds λΩ. In a loop of your own, add λ * method.penalty() yourself.
    """

    def setup(self) -> None:
        self.importance = torch.zeros_like(self.theta)
        self.anchor = self.theta.clone()

    def begin(self, task: Task) -> Task:
        self._damped_at = math.nan  # the lr · λ for which `_damping` was computed
        return task

    def penalty(self) -> Tensor:
        """Return Ω (RS Eq. 16, 20 and 21)."""
        theta = torch.cat([p.flatten() for p in self._parameters])  # unlike self.theta, autograd tracks this copy
        return self.importance.dot((theta - self.anchor).square()) / 2

    def step(self, x: Tensor, y: Tensor, task: Task) -> None:
        gradient = self.compute_loss_gradient(x, y, task)
        self.descend(self.add_penalty_gradient(gradient))

    def add_penalty_gradient(self, gradient: Tensor) -> Tensor:
        """Return the gradient of loss + λΩ (RS Eq. 1), given the `gradient` of the loss."""
        penalty = self.config.lam * self.penalty()
        if not has_gradient(penalty):
            return gradient
        gradient = self.gradient(penalty).add_(gradient)
        if self.config.implicit and not self._uses_adam:
            gradient /= self.get_implicit_damping(self.config.lr * self.config.lam)
        return gradient

    def get_implicit_damping(self, rate: float) -> Tensor:
        """Return 1 + lr · λ · Ω″, which is computed again only for a new task or a new `rate` = lr · λ.

        Plain SGD diverges where lr · λ · Ω″ > 2. Divided by this, it has the same fixed points, and is stable.
        """
        if rate != self._damped_at:
            self._damped_at = rate
            self._damping = 1 + rate * gradients.compute_curvature(self.penalty(), self._parameters)
        return self._damping

    def fisher(self, task: Task) -> Tensor:
        x, y = sample_fisher_batch(self.net, task, self.config, self.rng)
        return compute_diagonal_fisher(self.net, task, x, y)


class EWC(Quadratic):
    """AR Eq. 3, RS Eq. 15-16: λ/2 Σᵢ Fᵢ (θ - θᵢ*)², one term per past task.

    Up to a constant, that is one quadratic: its importance is Σ Fᵢ, and its anchor is the Fᵢ-weighted mean of the θᵢ*.
    """

    uses = ("lam", "fisher_samples", "fisher_labels", "implicit")

    def end(self, task: Task) -> None:
        fisher = self.fisher(task)  # RS Eq. 17
        self.importance += fisher
        share = torch.where(self.importance > 0, fisher / self.importance, 1)
        self.anchor.lerp_(self.theta, share)  # the weighted mean moves towards θ*, by this task's share of Σ Fᵢ


class SI(Quadratic):
    """RS Eq. 21-23: c Σ M (θ - θ*)², where M is each weight's contribution to the decrease of the past losses."""

    uses = ("lam", "xi", "implicit")

    def begin(self, task: Task) -> Task:
        self._path = torch.zeros_like(self.theta)
        self._start = self.theta.clone()
        return super().begin(task)

    def step(self, x: Tensor, y: Tensor, task: Task) -> None:
        gradient = self.compute_loss_gradient(x, y, task)
        direction = self.descend(self.add_penalty_gradient(gradient))
        self._path.addcmul_(gradient, direction, value=self.config.lr)  # Eq. 23: -(the task's gradient) · (the step)

    def end(self, task: Task) -> None:
        share = self._path / ((self.theta - self._start).square() + self.config.xi)  # Eq. 22
        self.importance.add_(share, alpha=2).clamp_(min=0)  # 2M, because Eq. 21 has no ½
        self.anchor.copy_(self.theta)


# ----------------------------------------------- The training loop ----------------------------------------------------


def train(
    method: Method,
    result: Result | None = None,
    after_task: Callable[[Result], None] = lambda result: None,
    progress: dict[str, Any] | None = None,
) -> Result:
    """Learn the tasks in turn, and score the network after each. Every method is trained by this loop.

    The comments number its lines as AR does in Algorithm 2. Algorithm 1 is the same without line 7.
    Given the `result` of an unfinished run, it continues from there. `progress` has options for the progress bar.
    """
    monitor = Monitor(method, result, progress)
    with monitor.supervise():
        for task in monitor.iter_remaining_tasks():  # Algorithm 2, line 2
            method.config.seed_all("dropout", task.index)  # a task's randomness depends on no earlier task
            method.rng = method.config.make_rng("method", task.index)
            data = method.begin(task)  # Algorithm 2, line 3
            monitor.on_task_start(data)
            for step in fit(method, data):  # Algorithm 2, lines 5 to 9
                monitor.on_step_end(step, data)
            method.end(task)  # Algorithm 2, line 4: store a memory, or the importance of each weight
            monitor.on_task_end()
            after_task(monitor.result)
    return monitor.result  # Algorithm 2, line 10: θ is in method.net


def fit(method: Method, task: Task) -> Iterator[int]:
    """Train `method` on `task`. After each step, yield the number of steps so far."""
    config = method.config
    order = config.make_rng("batches", task.index)
    x = task.permuted(task.x)
    sizes = get_batch_sizes(len(x), config.batch_size)
    method.restart_optimizer()
    steps = 0
    for _ in range(method.get_epoch_count(task)):  # Algorithm 2, line 5
        for batch in sample_permutation(len(x), order, x.device).split(sizes):  # Algorithm 2, line 6
            method.step(as_floats(x.index_select(0, batch)), task.y[batch], task)  # Algorithm 2, lines 7 to 9
            steps += 1
            yield steps


def count_epochs(config: Config, samples: int) -> int:
    """Return the epochs for a task of `samples` training samples: config.epochs, or enough for config.min_steps."""
    steps_per_epoch = max(1, len(get_batch_sizes(samples, config.batch_size)))
    return max(config.epochs, math.ceil(config.min_steps / steps_per_epoch))


def get_batch_sizes(samples: int, batch_size: int) -> list[int]:
    """Return the sizes of an epoch's batches. A remainder under half a batch, or of 1, joins the batch before it.

    A full-sized step on a few samples is noisy enough to undo the epoch, just before the model is scored and stored.
    """
    full, remainder = divmod(samples, batch_size)
    sizes = [batch_size] * full
    if merges_last_batch(samples, batch_size):
        sizes[-1] += remainder
    elif remainder:
        sizes.append(remainder)
    return sizes


def merges_last_batch(samples: int, batch_size: int) -> bool:
    return samples > batch_size and 0 < samples % batch_size < max(batch_size / 2, 2)


# ------------------------------------------------------ Scoring -------------------------------------------------------

STEPS_AFTER_SWITCH = (3, 10, 30, 100, 300)  # the steps into a task at which a detailed run is scored


@dataclass
class Result:
    """All that is measured of one run."""

    status: str = "ok"  # or "diverged", or "collapsed" to one prediction for all inputs
    matrix: list[list[float]] = field(default_factory=list)  # [i][j]: the accuracy on task j after learning task i
    curve: list[list[float]] = field(default_factory=list)  # rows of [tasks learned so far, each task's accuracy...]
    confusion: list[list[int]] = field(default_factory=list)  # [true][predicted], at the end, without the task label
    classes: list[int] = field(default_factory=list)  # the number of classes in each task
    snapshots: list[list[float]] = field(default_factory=list)  # θ before and after each task, if Config requests it
    floats: int = 0  # the size of the method's memory
    seconds: float = 0.0
    losses: list[list[float | None]] = field(default_factory=list)  # [task][epoch]: the mean training loss
    steps: list[int] = field(default_factory=list)  # taken on each task; the expert's are shared out among the tasks
    initial_variance: float = 0.0  # the one that VCL used
    diverged_in_epoch: int = 0  # counted from 1, in the first task that `matrix` lacks

    # A detailed run of single-head disjoint tasks is also scored with the task label: among a task's own logits.
    with_label: list[float] = field(default_factory=list)  # each task's final accuracy
    curve_with_label: list[list[float]] = field(default_factory=list)  # rows like those of `curve`

    @property
    def diverged(self) -> bool:
        return self.status == "diverged"

    @property
    def accuracy(self) -> float:
        """The final accuracy, averaged over the tasks. It is NaN for a run that diverged."""
        return math.nan if self.diverged else float(np.mean(self.matrix[-1]))

    @property
    def incremental_accuracy(self) -> float | None:
        """The mean, over the stages, of the accuracy on the tasks learned so far. The expert has no stages."""
        if self.diverged or len(self.matrix) < len(self.matrix[0]):
            return None
        return float(np.mean([np.mean(row[: t + 1]) for t, row in enumerate(self.matrix)]))

    @property
    def forgetting(self) -> float | None:
        """The mean, over all tasks but the last, of its best accuracy after it was learned less its final one."""
        if self.diverged or len(self.matrix) < 2:
            return None
        *earlier, final = self.matrix
        return float(np.mean([max(row[t] for row in earlier[t:]) - final[t] for t in range(len(earlier))]))

    @property
    def backward_transfer(self) -> float | None:
        """The mean change in a task's accuracy, from just after it was learned to the end."""
        if self.diverged or len(self.matrix) < 2:
            return None
        change = self.matrix[-1] - np.diagonal(self.matrix)
        return float(change[:-1].mean())

    @property
    def forward_transfer(self) -> float | None:
        """The mean accuracy on a task just before it is learned, above that of the untrained network."""
        if self.diverged or len(self.matrix) < 2:
            return None
        untrained = self.curve[0][2:]  # from the second task on
        return float((np.diagonal(self.matrix, 1) - untrained).mean())


def evaluate(method: Method, result: Result, progress: float) -> list[Tensor]:
    """Append each task's accuracy to result.curve, at `progress` tasks learned. Return the predicted classes."""
    outputs = count_outputs(method.tasks)
    scores = []
    predicted = []
    with_label = []
    confusion_indices = []  # of the confusion matrix, one for each test sample
    for number, (task, logits) in enumerate(zip(method.tasks, iter_test_logits(method), strict=True), 1):
        if number <= progress and logits.amax(1).isneginf().any():  # a learned task has no finite logit
            raise DivergenceError
        predicted.append(logits[:, task.head].argmax(1) + task.head.start)  # RS Eq. 3
        if task.scorer:
            scores.append(task.scorer(partial(predict_classes, method, task), task.x_test))
        else:
            scores.append(int((predicted[-1] == task.y_test).sum()) / len(task.y_test))
        within_task_classes = logits[:, task.classes].argmax(1) + task.classes.start  # RS Eq. 4
        with_label.append(round(int((within_task_classes == task.y_test).sum()) / len(task.y_test), 6))
        # Among all classes, for RS Eq. 5.
        confusion_indices.append(task.y_test * outputs + logits[:, :outputs].argmax(1))
    method.net.zero_grad()  # no gradient that `predict` computes on test data may reach the next step
    result.curve.append([round(float(value), 6) for value in (progress, *scores)])
    if method.config.detailed and method.config.setting == "disjoint":  # single-head, scored with the task label
        result.with_label = with_label
        result.curve_with_label.append([result.curve[-1][0], *with_label])
    if method.config.detailed:
        result.confusion = torch.cat(confusion_indices).bincount(minlength=outputs**2).view(outputs, outputs).tolist()
    return predicted


def iter_test_logits(method: Method) -> Iterator[Tensor]:
    """Yield each task's test logits. Tasks that share a head share their batches, or a batch would reveal its task."""
    first, *others = method.tasks
    is_single_head = all(task.head == first.head for task in others)
    if is_single_head and type(method).predict is Method.predict and not batches.is_batch_independent(method.net):
        x = torch.cat([task.permuted(task.x_test) for task in method.tasks])
        logits = compute_checked_logits(method, replace(first, permutation=None), x)
        yield from logits.split([len(task.y_test) for task in method.tasks])
    else:
        yield from (compute_checked_logits(method, task, task.x_test) for task in method.tasks)


def compute_checked_logits(method: Method, task: Task, x: Tensor) -> Tensor:
    """Return the logits of `method` for the raw inputs x of `task`. Raise DivergenceError for a NaN or +∞."""
    batch_indices = batches.make_scoring_batches(method.net, x)
    with modules.use_eval_mode_for_all(method, excluded=method.tasks):
        inputs = (as_floats(task.permuted(x.index_select(0, batch))) for batch in batch_indices)
        logits = torch.cat([method.predict(batch, task) for batch in inputs])
    batches.check_logits_shape(logits, x, task.head.stop)
    if not (logits < math.inf).all():
        raise DivergenceError
    return logits[torch.cat(list(batch_indices)).argsort()]


def has_collapsed(predicted: Sequence[Tensor], last: Task) -> bool:
    """Return True if every tensor in `predicted` is constant, and the `last` task has more than one class."""
    return len(last.y_test.unique()) > 1 and all(len(classes.unique()) == 1 for classes in predicted)


def predict_classes(method: Method, task: Task, x: Tensor) -> Tensor:
    """Return the predicted classes of the raw inputs x, counted from the start of the head of `task`."""
    return compute_checked_logits(method, task, x)[:, task.head].argmax(1)


class Monitor:
    """All that surrounds the training loop: evaluation, the clock, the progress bar, and the checks on the weights."""

    def __init__(self, method: Method, result: Result | None, progress: dict[str, Any] | None) -> None:
        self.method = method
        self.config = method.config
        self.result = result or Result(classes=[task.classes.stop - task.classes.start for task in method.tasks])
        self.stages = method.get_stages()
        self.span = len(method.tasks) // len(self.stages)  # the expert's one stage spans all the tasks
        self.start = read_clock(method.theta.device) - self.result.seconds
        self.uses_default_predict = type(method).predict is Method.predict
        self.epoch = 1  # the one in progress
        self.checker = gradients.GradientChecker(method)
        lengths = [method.get_epoch_count(task) * self.count_epoch_steps(task) for task in self.stages]
        self.bar = RunBar(lengths, len(self.result.matrix), **({"desc": type(method).__name__} | (progress or {})))

    def count_epoch_steps(self, task: Task) -> int:
        return len(get_batch_sizes(len(task.y), self.method.config.batch_size))

    @contextmanager
    def supervise(self) -> Iterator[None]:
        """Train in deterministic float32. A DivergenceError inside ends the run, and becomes its status."""
        keep_freed_memory()
        try:
            with self.bar.line, use_deterministic_float32():
                yield
        except DivergenceError:
            self.result.status = "diverged"
            self.result.diverged_in_epoch = self.epoch
            self.result.seconds = read_clock(self.method.theta.device) - self.start
        finally:
            self.method._on_loss = lambda loss: None  # or a reference cycle would keep the run's data in memory

    def iter_remaining_tasks(self) -> Iterator[Task]:
        """Yield each task that is still to be learned, in training mode. A new run is first scored once."""
        frozen_modes = modules.get_frozen_modes(self.method.net)
        self.method.attach_weights()
        if not self.result.curve:
            self.config.seed_all("untrained")
            self.evaluate_with_snapshot(0)
        for task in self.stages[len(self.result.matrix) :]:
            modules.start_training(self.method.net, frozen_modes)
            yield task

    def on_task_start(self, task: Task) -> None:
        if self.uses_default_predict:
            batches.check_input_scale(self.stages[len(self.result.matrix)].x, task.x)
        self.epoch = 1
        self.epochs = self.method.get_epoch_count(task)
        self.epoch_steps = self.count_epoch_steps(task)
        self.result.steps.append(0)
        while len(self.result.losses) <= len(self.result.matrix):  # an older checkpoint has none for its tasks
            self.result.losses.append([])
        self.bar.start_task(len(self.result.matrix), self.epochs, self.epoch_steps)
        self.checker.start_epoch()

    def on_step_end(self, step: int, task: Task) -> None:
        self.result.steps[-1] = step // self.span
        self.checker.on_step_end()
        if self.checker.losses and self.method.theta.is_cpu and step % 100 == 1:  # a GPU would be kept waiting
            self.bar.describe(self.epoch, self.get_training_loss(task))
        self.bar.line.update()

        ends_epoch = step % self.epoch_steps == 0
        if ends_epoch and not self.method.theta.abs().max() < 1e6:  # a NaN fails this too
            raise DivergenceError
        if self.config.detailed:
            self.evaluate_if_due(step)
        if ends_epoch:
            self.result.losses[-1].append(self.get_training_loss(task))
            self.epoch = min(self.epoch + 1, self.epochs)
            self.bar.describe(self.epoch, self.result.losses[-1][-1])
            self.checker.end_epoch()
            self.checker.start_epoch()

    def get_training_loss(self, task: Task) -> float | None:
        """Return the mean loss of this epoch's steps or, if none reached `gradient`, the loss of a sample of `task`."""
        if self.checker.losses:
            loss = float(torch.stack(self.checker.losses).mean())
        elif self.uses_default_predict:
            x, y = task.sample(256, self.config.make_rng("loss", task.index))
            with torch.random.fork_rng([x.device] if x.is_cuda else []):  # the network may draw random numbers
                loss = float(task.loss(logits_of(self.method.net, x), y))
        else:
            return None
        return float(f"{loss:.4g}")

    def evaluate_if_due(self, step: int) -> None:
        """Evaluate if `step` ends one of config.epochs equal parts of a task, or is in STEPS_AFTER_SWITCH."""
        last = self.epochs * self.epoch_steps
        finished_tasks = len(self.result.matrix)
        is_regular = step % math.ceil(last / (self.config.epochs * self.span)) == 0
        if step < last and (is_regular or (finished_tasks > 0 and step in STEPS_AFTER_SWITCH)):
            evaluate(self.method, self.result, self.span * (finished_tasks + step / last))

    def on_task_end(self) -> None:
        self.method.attach_weights()
        if self.uses_default_predict and not self.result.matrix:
            self.checker.check_theta_changed()
        predicted = self.evaluate_with_snapshot(self.span * (len(self.result.matrix) + 1))
        self.result.matrix.append(self.result.curve[-1][1:])
        if len(self.result.matrix) == len(self.stages) and has_collapsed(predicted, self.method.tasks[-1]):
            self.result.status = "collapsed"
        self.result.floats = self.method.floats()
        if "initial_variance" in self.method.uses:
            self.result.initial_variance = self.method.config.initial_variance
        self.result.seconds = read_clock(self.method.theta.device) - self.start

    def evaluate_with_snapshot(self, progress: float) -> list[Tensor]:
        predicted = evaluate(self.method, self.result, progress)
        if self.config.snapshots:
            self.result.snapshots.append(self.method.theta.tolist())
        return predicted


# ----------------------------------------------- The papers' data -----------------------------------------------------


def make_dataset(*arrays: np.ndarray, stand_in: str = "") -> Dataset:
    """Return the Dataset of `arrays`: x, y, x_test and y_test. Greyscale images may lack their channel axis."""
    x, y, x_test, y_test = (torch.from_numpy(np.require(array, requirements=["C", "W"])) for array in arrays)
    if x.ndim == 3:
        x = x[:, None]
    if x_test.ndim == 3:
        x_test = x_test[:, None]
    return Dataset(x, y.long(), x_test, y_test.long(), stand_in)


def bundled(name: str, train: int | None = None, test: int | None = None) -> Dataset:
    """Return the bundled data set `name`, or its first `train` and `test` samples."""
    directory = Path(__file__).with_name("continual_regularization_data")  # where pyproject.toml installs data/
    if not directory.is_dir():
        directory = Path(__file__).with_name("data")
    with np.load(directory / f"{name}.npz") as file:
        x, y, x_test, y_test = (file[key] for key in ARRAYS)
    return make_dataset(x[:train], y[:train], x_test[:test], y_test[:test])


NOTMNIST_TRAINING_SIZE = 400_000


def load_notmnist(directory: Path) -> Dataset:
    """AR §5.3: return 400,000 images of the large, noisy notMNIST for training, and the small, clean one for testing.

    The classes come in the order of the five tasks: A/F, B/G, C/H, D/I and E/J.
    """
    x, y, large_note = read_notmnist(directory, "notMNIST_large")
    x_test, y_test, small_note = read_notmnist(directory, "notMNIST_small")
    indices = np.random.default_rng(0).permutation(len(x))[:NOTMNIST_TRAINING_SIZE]
    stand_in = ", ".join(note for note in (large_note, small_note) if note)
    return make_dataset(x[indices], y[indices], x_test, y_test, stand_in=stand_in)


def load_notmnist_small(directory: Path) -> Dataset:
    """Return the distinct images of the small notMNIST, split 80/20."""
    x, y, note = read_notmnist(directory, "notMNIST_small")
    distinct = {image.tobytes(): i for i, image in enumerate(x)}
    order = np.random.default_rng(0).permutation(list(distinct.values()))
    test, train = np.split(order, [len(order) // 5])
    return make_dataset(x[train], y[train], x[test], y[test], stand_in=note)


def load_notmnist_shifted(directory: Path) -> Dataset:
    """Return the small notMNIST with each training image in 25 positions: about as many samples as the large one has.

    Test and validation images are not shifted, and a run sees no shift of those that it is scored on.
    """
    small = load_notmnist_small(directory)
    height, width = small.x.shape[2:]
    padded = F.pad(small.x, (2, 2, 2, 2))
    shifts = [padded[..., top : top + height, left : left + width] for top, left in product(range(5), repeat=2)]
    held_out = torch.arange(len(small.y)) % 10 == 0  # the images are in a random order
    return replace(
        small,
        x=torch.stack(shifts, dim=1).flatten(0, 1),
        y=small.y.repeat_interleave(len(shifts)),
        validation=(small.x[held_out], small.y[held_out], (~held_out).repeat_interleave(len(shifts))),
    )


def load_cifar100(directory: Path) -> Dataset:
    """AR §5.4: return CIFAR-100, from a cifar100.npz in `directory`, or else from torchvision's archive."""
    if not (directory / "cifar100.npz").exists():
        return make_dataset(*sort_by_class(*read_cifar_archive(directory)))
    data = make_dataset(*sort_by_class(*read_cifar_npz(directory / "cifar100.npz")))
    if (data.x.shape, len(data.x_test), data.classes) == ((50_000, 3, 32, 32), 10_000, 100):
        return data
    return replace(data, stand_in=f"a substitute for CIFAR-100, of {len(data.x):,} images")


DATASETS: dict[str, Callable[[Path], Dataset]] = {  # each takes the data directory
    "mnist": lambda _: bundled("mnist"),
    "mnist-sample": lambda _: bundled("mnist", 6000, 1000),
    "fashion-mnist": lambda directory: make_dataset(*read_idx_arrays("FashionMNIST", directory)),
    "fashion-mnist-sample": lambda _: bundled("fashion-mnist-sample"),
    "kmnist": lambda directory: make_dataset(*read_idx_arrays("KMNIST", directory)),
    "notmnist": load_notmnist,
    "notmnist-small": load_notmnist_small,
    "notmnist-shifted": load_notmnist_shifted,
    "cifar100": load_cifar100,
}
