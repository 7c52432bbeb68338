"""Reproduces "Regularization Shortcomings for Continual Learning": weight penalties cannot tell tasks apart.

examples:
  python reg_shortcomings.py --seeds 0                                Figures 1 to 6, from one seed
  python reg_shortcomings.py --quick                                  the same, small and offline, in about a minute
  python reg_shortcomings.py --experiment partial one-class policies  what sections 4.2 and 6 argue, put to the test
  python reg_shortcomings.py --method si mean-imm mode-imm            the methods of Appendix D
  python reg_shortcomings.py --datasets mnist my.npz                  your own tasks
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from torch import Tensor, nn

import common
import runs
from cl_utils.global_state import use_deterministic_float32
from cl_utils.layers import get_linear_layers
from common import EWC, FELLOWSHIP, QUICK_FELLOWSHIP, SI, Config, Dataset, InputError, Method, Task
from runs import CLOSE, FAR_BELOW, NO_BETTER, PASSES, Claim, Experiment, ExperimentResults, Record, Score

Metric = Callable[[Record], float | None]  # None: the record does not hold it

# ----------------------------------------------- §4 Propositions ------------------------------------------------------
# Lemmas 4.1 and 4.2 need no training. tests/papers/test_lemmas.py has the constructions that prove them.


def compute_accuracy_split(record: Record) -> np.ndarray:
    """Proposition 4.3, measured. Without the task label, a prediction is correct if it is in the right task (Eq. 5),
    and the right class in that task (Eq. 4). Return a row for each task: the shares of its test images that get the
    right class, and the right task.
    """
    confusion = np.array(record.result.confusion)  # [true][predicted]
    edges = np.cumsum([0, *record.result.classes])
    rows = []
    for start, stop in pairwise(edges):
        images = confusion[start:stop].sum()
        within_task = confusion[start:stop, start:stop]
        rows.append((within_task.trace() / images, within_task.sum() / images))
    return np.array(rows)


def get_accuracy_without_label(record: Record) -> float:
    """Return the final accuracy of `record` among the classes of all tasks: class-incremental evaluation."""
    if len(record.result.confusion) < sum(record.result.classes):  # joint classes: there is no label to take away
        return record.result.accuracy
    return float(compute_accuracy_split(record)[:, 0].mean())


# ------------------------------------- Appendix D: regularization methods ---------------------------------------------
# EWC (Eq. 15-17) and SI (Eq. 21-23) are in common.py, because the other paper uses them too.


class KFAC(Method):
    """EWC with a Kronecker-factored Fisher: Ω = ½ ⟨Δ, GΔA⟩ for each past task and layer, where Δ = [W b] - [W* b*]."""

    uses = ("lam", "fisher_samples", "fisher_labels")

    def setup(self) -> None:
        self._layers = get_linear_layers(self.net)
        self.terms: list[tuple[str, Tensor, Tensor, Tensor]] = []  # a layer's name, its [W* b*], A and G

        # Try the factors on a few samples, so that a network which they do not fit is refused before any training.
        first = self.tasks[0]
        common.compute_kfac_factors(self.net, first, *first.sample(8, self.config.make_rng("check")))

    def get_weight_matrix(self, name: str) -> Tensor:
        """Return [W b]: the weights of the layer `name`, with the bias as one more column."""
        layer = self._layers[name]
        columns = [layer.weight.flatten(1)]
        if layer.bias is not None:
            columns.append(layer.bias[:, None])
        return torch.cat(columns, 1)

    def penalty(self) -> Tensor:
        """Return Ω, summed over the past tasks and the layers."""
        omega = self.theta.new_zeros(())
        for name, anchor, A, G in self.terms:
            delta = self.get_weight_matrix(name) - anchor
            omega = omega + (delta * (G @ delta @ A)).sum() / 2
        return omega

    def loss(self, x: Tensor, y: Tensor, task: Task) -> Tensor:
        return self.config.lam * self.penalty() + super().loss(x, y, task)  # Eq. 1

    def end(self, task: Task) -> None:
        x, y = common.sample_fisher_batch(self.net, task, self.config, self.rng)
        for name, (A, G) in common.compute_kfac_factors(self.net, task, x, y).items():
            self.terms.append((name, self.get_weight_matrix(name).detach(), A, G))


class MeanIMM(common.Quadratic):
    """Eq. 20 as a penalty, around a Gaussian merged from those of the past tasks, N(θᵢ*, 1 / Fᵢ), with equal α.

    The paper's σ is both a variance (Eq. 18) and the Fisher (Eq. 20). Here the Fisher is a precision throughout.
    """

    uses: ClassVar[tuple[str, ...]] = ("lam", "fisher_samples", "fisher_labels")

    def setup(self) -> None:
        super().setup()
        self.optima: list[Tensor] = []
        self.precisions: list[Tensor] = []

    def merge(self, optima: Tensor, precisions: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 18: return the mean and the precision of the merged Gaussian."""
        mean = optima.mean(0)
        variance = (1 / precisions + (optima - mean).square()).mean(0)
        return mean, 1 / variance

    def end(self, task: Task) -> None:
        self.optima.append(self.theta.clone())
        self.precisions.append(self.fisher(task) + 1e-8)  # the offset keeps a variance finite
        self.anchor, self.importance = self.merge(torch.stack(self.optima), torch.stack(self.precisions))


class ModeIMM(MeanIMM):
    """Eq. 20 as a penalty, around the mode of the product of the past tasks' Gaussians."""

    def merge(self, optima: Tensor, precisions: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 19: return the mean and the precision of the merged Gaussian."""
        precision = precisions.mean(0)
        mean = (precisions * optima).mean(0) / precision
        return mean, precision


METHODS: dict[str, type[Method]] = {
    "finetune": common.Finetune,
    "expert": common.Expert,
    "ewc": EWC,
    "kfac": KFAC,
    "si": SI,
    "mean-imm": MeanIMM,
    "mode-imm": ModeIMM,
}

# ------------------------------------------- §5 What the experiments share --------------------------------------------
# Each figure below is an Experiment: a protocol, the methods to run on it, their λ, a drawing, and claims. A Claim
# is a sentence of the paper, with the difference between runs that tests it.
# §5's protocol is common.FELLOWSHIP, and its grid of λ is common.FELLOWSHIP_GRID, because both scripts run them.

PENALTIES = ("ewc", "kfac")
COMPARED = ("finetune", "expert", *PENALTIES)
NAME = {method: runs.get_style(method).name for method in METHODS}
SETTINGS = {"disjoint": "single-head, no task label", "task-label": "multi-head, task label", "joint": "joint classes"}
# λ wherever an experiment lists none. These are low and untuned, because a tuned λ can diverge on other data.
DEFAULT_LAMBDAS = {"ewc": 20, "kfac": 2, "si": 1, "mean-imm": 100, "mode-imm": 100}


def get_default_lambda(method: str, classes: int) -> float:
    return DEFAULT_LAMBDAS.get(method, 1)


def make_metric_columns(**metrics: Metric) -> runs.Columns:
    """Return more columns for an experiment's table: one for each metric, under the metric's name."""

    def columns(results: ExperimentResults, group: Sequence[Record]) -> dict[str, str]:
        records = [record for record in group if not record.result.diverged]
        values = {name: [metric(record) for record in records] for name, metric in metrics.items()}
        return {name.replace("_", " "): runs.format_mean_and_std(values[name]) for name in metrics}

    return columns


# ---------------------------------------------- §5, Figure 1: the tasks -----------------------------------------------


def draw_datasets(results: ExperimentResults, figure: Figure) -> None:
    """Draw a row for each data set, with the first image of each of its first ten classes."""
    figure.set_size_inches(6.5, 0.5 + 0.9 * len(results.datasets))
    axes = figure.subplots(len(results.datasets), squeeze=False)[:, 0]
    for t, (ax, data) in enumerate(zip(axes, results.datasets, strict=True)):
        first_images = [data.x[data.y == k][0] for k in data.y.unique()[:10]]
        images = common.as_floats(torch.stack(first_images))
        if images.ndim == 2:  # a vector is drawn as a strip
            images = images[:, None, None]
        framed = nn.functional.pad(images[:, :3], (1, 1), value=1)
        row = torch.cat(list(framed), 2).permute(1, 2, 0).squeeze(2)  # side by side, with the channels last
        ax.imshow(row.clamp(0, 1).numpy(), cmap="gray", aspect="equal" if len(row) > 1 else "auto")
        ax.set_title(f"Task {t}: {results.protocol.datasets[t]}", loc="left")
        ax.axis("off")


FIGURE1 = Experiment(
    title="Figure 1: the tasks", protocol=FELLOWSHIP, methods=(), quick=QUICK_FELLOWSHIP, draw=draw_datasets
)


# ------------------------------------------- §5, Figure 2: disjoint classes -------------------------------------------

# λ for each setting, as --tune chose it from the paper's grid. Figure 3 takes those for "joint".
# --quick ignores these, and takes DEFAULT_LAMBDAS.
LAMBDAS = {
    "ewc": {"disjoint": 100, "task-label": 20, "joint": 20},
    "kfac": {"disjoint": 10, "task-label": 2, "joint": 5},  # 10 is the next best after 20, which diverged at a seed
    "si": {"disjoint": 2, "task-label": 2, "joint": 1},  # disjoint: the next best after 20, which diverged at 3 seeds
    "mean-imm": {"disjoint": 1000, "task-label": 5, "joint": 5},
    "mode-imm": {"disjoint": 100, "task-label": 100, "joint": 20},
}


def annotate_spike(ax: Axes, x: np.ndarray, accuracy: np.ndarray, task_length: float) -> None:
    """Label a rise of over 0.3 in the first task's `accuracy` just after a task switch, once in `ax`."""
    is_after_switch = (x[1:] > task_length) & (x[1:] % task_length < task_length / 100)
    spikes = 1 + np.flatnonzero(is_after_switch & (np.diff(accuracy) > 0.3))
    if len(spikes) and not ax.texts:
        point = x[spikes[0]], accuracy[spikes[0]]
        ax.annotate("a transient, for\na few steps", point, (4, -14), textcoords="offset points", fontsize=8)


def draw_curves(results: ExperimentResults, figure: Figure) -> None:
    """Draw the accuracy during training: on all tasks at the left, and on the first at the right, by setting."""
    # With min_steps, tasks may differ in their epochs. The x axis then counts tasks.
    unit, per_task = ("Tasks", 1) if results.protocol.min_steps else ("Epochs", results.protocol.epochs)
    tasks = results.protocol.tasks
    views = [(setting, "curve", SETTINGS[setting]) for setting in results.values]
    if results.values[0] == "disjoint":
        views.insert(1, ("disjoint", "curve_with_label", "the same models, task label"))
    figure.set_size_inches(6.5, 1.1 + 2.1 * len(views))
    rows = figure.subplots(len(views), 2, sharex=True, sharey=True, squeeze=False)
    for (setting, curve, title), (mean, first) in zip(views, rows, strict=True):
        for method, group in results.get_groups(setting).items():
            finished = runs.get_non_diverged_results(group)
            complete = [result for result in finished if len(getattr(result, curve)) == len(result.curve)]
            if complete:  # a record of version 0.3 was not scored with the label
                progress, *scores = np.array([getattr(result, curve) for result in complete]).T  # each is [point][seed]
                runs.draw_band(mean, method, per_task * progress[:, 0], np.mean(scores, 0), marker="")
                runs.draw_band(first, method, per_task * progress[:, 0], scores[0], marker="")
                annotate_spike(first, per_task * progress[:, 0], scores[0].mean(1), per_task)
        mean.set(title=f"All {tasks} tasks\n{title}", ylabel="Test accuracy")
        first.set(title=f"The first task\n{title}")
    for ax in rows.flat:
        ax.set(xlim=(0, per_task * tasks), ylim=(-0.02, 1.02))
        ax.vlines(per_task * np.arange(1, tasks), 0, 1, "#444444", linewidth=0.5, zorder=0)
        ax.set_xticks(per_task * np.arange(0, tasks + 1, 1 + tasks // 10))
    for ax in rows[-1]:
        ax.set_xlabel(unit)
        if tasks <= 3:  # more names would overlap
            names = [name[:14] for name in results.protocol.datasets[:tasks]]
            ax.set_xticks(per_task * (np.arange(len(names)) + 0.5), names, minor=True, fontsize=8)
            ax.tick_params("x", which="minor", length=0, pad=16)


def get_first_task_accuracy(record: Record) -> float:
    """Return the final accuracy on the first task."""
    return record.result.matrix[-1][0]


def get_accuracy_with_task_label(record: Record) -> float | None:
    """Return the final accuracy of a single-head `record` among each task's logits: task-incremental evaluation."""
    return float(np.mean(record.result.with_label)) if record.result.with_label else None


def get_first_task_accuracy_with_label(record: Record) -> float | None:
    """Return the final accuracy of a single-head `record` on the first task, with the task label at test time."""
    return record.result.with_label[0] if record.result.with_label else None


def get_first_task_drop(record: Record) -> float:
    """Return how much accuracy the first task has lost by the end."""
    return record.result.matrix[0][0] - get_first_task_accuracy(record)


def get_drop_below_half(record: Record) -> float:
    """Return how far the first task falls below half of its accuracy, within the first epoch of the next."""
    end_of_first_epoch = 1 + 1 / record.config.epochs + 1e-6
    lowest = min(first for progress, first, *_ in record.result.curve if 1 <= progress <= end_of_first_epoch)
    return record.result.matrix[0][0] / 2 - lowest


def make_figure2_claims(method: str) -> list[Claim]:
    """Return Figure 2's claims on `method`. score(method, setting, metric) is one seed's accuracy, or its `metric`."""
    name = NAME[method]
    gap = "is far worse without the task label at test time than with it"
    claim = partial(Claim, methods=(method,))

    def compute_gap_to_multi_head(score: Score) -> float:
        return score(method, at="task-label") - score(method, at="disjoint")

    def compute_single_head_gap(score: Score) -> float:
        return score(method, "disjoint", get_accuracy_with_task_label) - score(method, "disjoint")

    def compute_multi_head_gap(score: Score) -> float:
        return score(method, "task-label") - score(method, "task-label", get_accuracy_without_label)

    def score_sudden_drop(score: Score) -> float:
        return score(method, at="disjoint", metric=get_drop_below_half)

    def score_drop(score: Score) -> float:
        return score(method, at="task-label", metric=get_first_task_drop)

    return [
        claim("§5", f"{name} is far worse single-head than multi-head", FAR_BELOW, compute_gap_to_multi_head, "heads"),
        claim("§5", f"Single-head {name} {gap}", FAR_BELOW, compute_single_head_gap, "wrong task"),
        claim("ours", f"Multi-head {name} {gap}", FAR_BELOW, compute_multi_head_gap),
        claim("§5", f"{name} forgets the first task at once without the label", PASSES, score_sudden_drop, "forgets"),
        claim("§5", f"{name} retains the first task with the label", CLOSE, score_drop, "retains"),
    ]


# §6: a model that arrives without its data or its Ω can only be finetuned. Figure 2's first task is its pre-training.
PRETRAINED_CLAIM = Claim(
    "§6",
    "A pre-trained model without its Ω ends far below its accuracy on its first classes",
    FAR_BELOW,
    lambda score: score("finetune", at="disjoint", metric=get_first_task_drop),
)
FIGURE2 = Experiment(
    title="Figure 2: disjoint classes, without and with the task label",
    protocol=FELLOWSHIP,
    methods=COMPARED,
    values=("disjoint", "task-label"),
    lambdas=LAMBDAS,
    quick=QUICK_FELLOWSHIP | {"lambdas": DEFAULT_LAMBDAS},
    draw=draw_curves,
    columns=make_metric_columns(
        First_task=get_first_task_accuracy,
        With_task_label=get_accuracy_with_task_label,
        First_task_with_label=get_first_task_accuracy_with_label,
    ),
    first_papers_terms=True,
    claims=[*make_figure2_claims("ewc"), *make_figure2_claims("kfac"), PRETRAINED_CLAIM],
)


# -------------------------------------------- §5, Figure 3: joint classes ---------------------------------------------


def make_figure3_claim(method: str) -> Claim:
    text = f"{NAME[method]} stays well below the expert"
    return Claim("§5", text, FAR_BELOW, lambda score: score("expert") - score(method), "below the expert", (method,))


FIGURE3 = replace(
    FIGURE2,
    title="Figure 3: joint classes",
    values=("joint",),
    fixed=("setting",),
    claims=[make_figure3_claim("ewc"), make_figure3_claim("kfac")],
)


# --------------------------------------- Appendix A: what Figures 4 to 6 share ----------------------------------------

# Each class's colour and marker. The hue is the task's, and the first class is the lighter, as a white pet is.
POINTS = [("#F5A623", "o"), ("#7A2E00", "o"), ("#56B4E9", "s"), ("#0B2A6B", "s")]


def make_toy_dataset(*centres: tuple[float, float]) -> Dataset:
    """Return points in the plane. Each class is a cloud around its centre."""
    y = np.arange(1200) % len(centres)
    x = (np.array(centres)[y] + np.random.default_rng(0).normal(0, 0.25, (1200, 2))).astype(np.float32)
    return common.make_dataset(x[:800], y[:800], x[800:], y[800:])


def make_pets_dataset() -> Dataset:
    """§1's example: white and black cats, then white and black dogs.

    One number is the coat and one the species, so a line separates any two classes. Eight more vary at random.
    """
    points = make_toy_dataset((-1, -1), (1, -1), (-1, 1), (1, 1))
    others = torch.from_numpy(np.random.default_rng(1).normal(0, 1, (1200, 8))).float()
    x = torch.cat([points.x, others[:800]], 1)
    x_test = torch.cat([points.x_test, others[800:]], 1)
    return replace(points, x=x, x_test=x_test)


TOYS: dict[str, Callable[[Any], Dataset]] = {
    # A line separates any two of these classes. We chose them to show the paper's case: on others, EWC can succeed.
    "separable": lambda _: make_toy_dataset((0.5, 3), (2.5, 3), (3.5, 1.8), (3.5, 0)),
    # Two features must be learned from ten numbers, and neither task needs the one that tells the tasks apart.
    "toy-pets": lambda _: make_pets_dataset(),
}

LINES = [("#999999", 4, "-"), ("black", 1.5, "--")]  # the colour, width and dashes of Q₀ and Q₁
PETS = ("White cats", "Black cats", "White dogs", "Black dogs")


def draw_space(ax: Axes, record: Record, learned: int, shown: int) -> None:
    """Draw the features after `learned` tasks: the points of `shown` tasks, and the lines Q learned so far."""
    tasks = common.make_tasks(record.config, [TOYS[record.config.datasets[0]](None)])
    net = common.make_network(record.config, tasks)
    snapshots = record.result.snapshots  # the expert has only a first and a last
    nn.utils.vector_to_parameters(torch.tensor(snapshots[min(learned, len(snapshots) - 1)]), net.parameters())
    net.double()  # computing in doubles and rounding to floats gives the same pixels on every processor
    features = common.logits_of(net[:-1], torch.cat([task.x_test for task in tasks]).double()).float().numpy()
    y = torch.cat([2 * task.index + task.y_test - task.classes.start for task in tasks]).numpy()

    is_expert = record.config.method == "expert"
    names = [PETS[k] if "toy-pets" in record.config.datasets else f"Class {k}" for k in record.class_order or range(4)]
    for k, (colour, marker) in enumerate(POINTS[: 2 * shown]):
        is_past = k // 2 < shown - 1 and not is_expert  # the points of a past task are pale
        marker_style: Any = {"c": colour, "marker": marker, "alpha": 0.5 if is_past else 0.9, "s": 12, "linewidths": 0}
        ax.scatter(*features[y == k].T, label=f"{names[k]} (task {k // 2})", **marker_style)

    margin = np.ptp(features, 0) / 6
    grid = np.meshgrid(*np.linspace(features.min(0) - margin, features.max(0) + margin, 200).T)
    logits = common.logits_of(net[-1], torch.from_numpy(np.stack(grid, 2)).double()).float().numpy()
    if learned == 2:  # shade each region by its prediction without the task label
        colours = ListedColormap([colour for colour, _ in POINTS])
        ax.pcolormesh(*grid, logits.argmax(2), cmap=colours, vmin=0, vmax=3, alpha=0.15, zorder=0, rasterized=True)
    for t in range(0 if is_expert else learned):  # Qₜ is where the two logits of task t are equal
        difference = logits[..., tasks[t].classes.start] - logits[..., tasks[t].classes.start + 1]
        colour, width, dashes = LINES[t]
        ax.contour(*grid, difference, [0], colors=colour, linewidths=width, linestyles=dashes)
        ax.plot([], [], dashes, color=colour, linewidth=width, label=f"Q{t}, task {t}'s boundary")
    ax.set(xlabel="Feature 1", xticks=[], yticks=[])


def make_space_drawing(*panels: tuple[str, int, int]) -> Callable[[ExperimentResults, Figure], str]:
    """Return a drawing of one run and the expert. Each of `panels` is a title, the tasks learned and those shown."""

    def draw(results: ExperimentResults, figure: Figure) -> str:
        trained = [record for record in results.records if not record.result.diverged]
        penalised = [run for run in trained if "lam" in run.uses and run.config.method in results.requested_methods]
        method = (penalised or trained)[0].config.method
        seeds = sorted((run for run in trained if run.config.method == method), key=get_accuracy_without_label)
        median = seeds[len(seeds) // 2]
        name = runs.get_display_name(median.config)
        views = [(median, f"{name}, {title}", learned, shown) for title, learned, shown in panels]
        experts = [run for run in trained if (run.config.method, run.config.seed) == ("expert", median.config.seed)]
        views += [(expert, "The expert, on both at once", 2, 2) for expert in experts]

        figure.set_size_inches(max(6.5, 3 * len(views)), 4.4)
        for ax, (record, title, learned, shown) in zip(figure.subplots(1, len(views)), views, strict=True):
            draw_space(ax, record, learned, shown)
            with_label = get_accuracy_with_task_label(record) or record.result.accuracy
            scores = f"\nNo label: {get_accuracy_without_label(record):.2f}. Task label: {with_label:.2f}"
            ax.set_title(title + (scores if learned == 2 else ""))
        figure.axes[0].set_ylabel("Feature 2")
        description = f"{results.make_label(median)}, seed {median.config.seed}"
        description += f" (the median of {len(seeds)} seeds)" if len(seeds) > 1 else ""
        return f"{description}. Shading: the prediction without the task label" if panels[-1][1] == 2 else description

    return draw


# -------------------------------------- Appendix A, Figure 4: task separability ---------------------------------------

TOY = Config(
    benchmark="separable-points",
    datasets=("separable",),
    split="classes",
    setting="disjoint",  # single-head
    tasks=2,
    network="linear",
    epochs=20,
    batch_size=64,
    lr=0.01,
    momentum=0.9,
    detailed=True,
    snapshots=True,
    fisher_samples=400,
    fisher_labels="model",
    implicit=False,
)
FIGURE4 = Experiment(
    title="Figure 4: the task separability problem",
    protocol=TOY,
    methods=("finetune", "expert", "ewc"),
    fixed=("network",),
    lambdas=DEFAULT_LAMBDAS | {"ewc": 10, "kfac": 100},  # EWC's is what --tune chose
    draw=make_space_drawing(("after task 0", 1, 1), ("after task 1", 2, 2)),
    columns=make_metric_columns(
        Without_task_label=get_accuracy_without_label, With_task_label=get_accuracy_with_task_label
    ),
    first_papers_terms=True,
)

# ------------------------------------ Appendix A, Figures 5 and 6: latent features ------------------------------------

LATENT_TOY = replace(TOY, benchmark="cats-then-dogs", datasets=("toy-pets",), network="bottleneck", epochs=50)
FIGURE6 = replace(
    FIGURE4,
    title="Figure 6: the latent features problem",
    protocol=LATENT_TOY,
    lambdas=DEFAULT_LAMBDAS | {"ewc": 100, "kfac": 100},  # EWC's is what --tune chose
    draw=make_space_drawing(("before task 1", 1, 2), ("after task 1", 2, 2)),
)
FIGURE5 = replace(  # Figure 6's runs, during their first task
    FIGURE6,
    title="Figure 5: the feature space of task 0",
    methods=("ewc",),
    draw=make_space_drawing(("before task 0", 0, 1), ("after task 0", 1, 1)),
    columns=make_metric_columns(),
)

# ==================================== The paper ends here. What follows, we added =====================================

# --------------------------------------- Proposition 4.3, on Figure 2's models ----------------------------------------


def get_task_prediction_accuracy(record: Record) -> float:
    """Return the share of the predictions, without the task label, that are a class of the right task."""
    return float(compute_accuracy_split(record)[:, 1].mean())


def get_within_task_accuracy(record: Record) -> float:
    """Return the accuracy among the predictions that are in the right task."""
    return get_accuracy_without_label(record) / (get_task_prediction_accuracy(record) or 1)


def draw_confusion(results: ExperimentResults, figure: Figure) -> None:
    """Draw the confusion matrix of each model of Figure 2, tested without the task label."""
    methods = results.methods
    figure.set_size_inches(max(6.5, 1.3 + 1.4 * len(methods)), 0.7 + 1.8 * len(results.values))
    axes = figure.subplots(len(results.values), len(methods), sharex=True, sharey=True, squeeze=False)
    for setting, row in zip(results.values, axes, strict=True):
        row[0].set_ylabel("Multi-head" if setting == "task-label" else "Single-head")
        for method, ax in zip(methods, row, strict=True):
            group = results.get_group(method, setting)
            finished = runs.get_non_diverged_results(group)
            if not finished:
                ax.axis("off")
                continue
            counts = np.sum([result.confusion for result in finished], 0)
            image = ax.imshow(counts / counts.sum(1, keepdims=True).clip(1), cmap="Blues", vmin=0, vmax=1)
            edges = np.cumsum(finished[0].classes)[:-1]
            for edge in edges:
                ax.axhline(edge - 0.5, color="black", linewidth=0.5)
                ax.axvline(edge - 0.5, color="black", linewidth=0.5)
            ax.set(title=runs.get_display_name(group[0].config), xticks=[0, *edges], yticks=[0, *edges])
    figure.supxlabel("Predicted class", fontsize=10)
    figure.supylabel("True class", fontsize=10)
    figure.colorbar(image, ax=axes, label="Share of the true class", shrink=0.7)


DIAGNOSIS = replace(
    FIGURE2,
    title="Diagnosis: the models of Figure 2, tested without the task label",
    fixed=("setting",),
    draw=draw_confusion,
    columns=make_metric_columns(
        Without_task_label=get_accuracy_without_label,
        Right_task=get_task_prediction_accuracy,
        Right_within_it=get_within_task_accuracy,
    ),
    claims=(),
)


# ------------------------------------------ §4.2 Partly disjoint tasks ------------------------------------------------
# The paper argues this and §6 without an experiment. Ours train as its §5 does, but with an MLP, so they take minutes.

ON_DIGITS = replace(FELLOWSHIP, network="mlp", xi=1e-3)
FIRST_ONLY = [0, 1, 2, 3]
SHARED = [4, 5]
SECOND_ONLY = [6, 7, 8, 9]


def get_decade_grid(method: str) -> Sequence[float]:
    """Return the values of λ to try in the experiments that we added."""
    return (0.1, 1, 10, 100, 1000)


# The λ of EWC and K-FAC are what --tune chose. The others are untuned.
PARTIAL_LAMBDAS = DEFAULT_LAMBDAS | {"ewc": 100, "kfac": 100}


def load_overlapping_digits(name: str, t: int, directory: Path) -> Dataset:
    """Return the data of task t: its own digits, and every other image of the shared digits."""
    data = common.DATASETS[name](directory)

    def select_samples(y: Tensor) -> Tensor:
        own = torch.isin(y, torch.tensor((FIRST_ONLY, SECOND_ONLY)[t]))
        shared = torch.isin(y, torch.tensor(SHARED))
        return own | (shared & (shared.cumsum(0) % 2 == t))

    rows = select_samples(data.y)
    test_rows = select_samples(data.y_test)
    return Dataset(data.x[rows], data.y[rows], data.x_test[test_rows], data.y_test[test_rows])


def make_digit_metric(digits: list[int]) -> Metric:
    """Return the metric that gives a run's final accuracy on some digits."""

    def metric(record: Record) -> float:
        confusion = np.array(record.result.confusion)
        return float(confusion.diagonal()[digits].sum() / confusion[digits].sum())

    return metric


def get_cross_task_error_rate(record: Record) -> float:
    """Return the share of the images of FIRST_ONLY that are predicted as a digit of SECOND_ONLY."""
    rows = np.array(record.result.confusion)[FIRST_ONLY]
    return float(rows[:, SECOND_ONLY].sum() / rows.sum())


Cluster = tuple[Any, Metric]  # of bars: a value on the experiment's axis, and a metric
DIGIT_GROUPS = {
    "First_task_only": make_digit_metric(FIRST_ONLY),
    "Shared": make_digit_metric(SHARED),
    "Second_task_only": make_digit_metric(SECOND_ONLY),
}


def draw_bars(results: ExperimentResults, figure: Figure, clusters: Mapping[str, Cluster], ylabel: str) -> None:
    """Draw the `clusters` of bars, with a bar for each method."""
    ax = figure.subplots()
    methods = results.methods
    width = 0.85 / len(methods)
    for k, method in enumerate(methods):
        name, colour, _ = runs.get_style(method)
        for position, (value, metric) in enumerate(clusters.values()):
            scores: list[Any] = [metric(run) for run in results.get_group(method, value) if not run.result.diverged]
            if scores:
                x = position + width * (k - (len(methods) - 1) / 2)
                error_bar: Any = {"yerr": runs.compute_std(scores), "error_kw": {"gid": runs.STD_GID}}
                bar = ax.bar(x, np.mean(scores), width, color=colour, label=name, **error_bar)
                ax.bar_label(bar, fmt="%.2f", padding=2, fontsize=9)
    ax.set(xticks=range(len(clusters)), xticklabels=list(clusters), ylabel=ylabel, ylim=(0, 1.1))


def draw_partial(results: ExperimentResults, figure: Figure) -> None:
    titles = ("First task only (0 to 3)", "Shared (4 and 5)", "Second task only (6 to 9)")
    clusters = {title: (None, metric) for title, metric in zip(titles, DIGIT_GROUPS.values(), strict=True)}
    draw_bars(results, figure, clusters, "Final test accuracy on these digits")


def make_partial_claims(method: str) -> list[Claim]:
    shared, errors = make_digit_metric(SHARED), get_cross_task_error_rate
    return [
        Claim(
            "§4.2",
            f"{NAME[method]} confuses classes that never meet far more than the expert does",
            FAR_BELOW,
            lambda score: score(method, metric=errors) - score("expert", metric=errors),
            topic="confuses",
            methods=(method,),
        ),
        Claim(
            "§4.2",
            f"{NAME[method]} keeps the shared classes as the expert does",
            CLOSE,
            lambda score: score("expert", metric=shared) - score(method, metric=shared),
        ),
    ]


PARTIAL = Experiment(
    title="Partly disjoint tasks: digits 0 to 5, then 4 to 9",
    protocol=replace(
        ON_DIGITS,
        benchmark="overlapping-mnist",
        datasets=("mnist-0-5", "mnist-4-9"),
        setting="joint",  # one output for each digit, and no task label
        tasks=2,
    ),
    methods=COMPARED,
    fixed=("setting",),
    lambdas=PARTIAL_LAMBDAS,
    grid=get_decade_grid,
    quick=dict(
        benchmark="overlapping-mnist-sample",
        datasets=("mnist-sample-0-5", "mnist-sample-4-9"),
        fisher_samples=500,
        lambdas=DEFAULT_LAMBDAS,
    ),
    draw=draw_partial,
    columns=make_metric_columns(**DIGIT_GROUPS),
    claims=[*make_partial_claims("ewc"), *make_partial_claims("kfac")],
)

# ------------------------------------------ §6 Learning from one class ------------------------------------------------

# The λ of EWC and K-FAC are what --tune chose, for each number of tasks. The others are untuned.
ONE_CLASS_LAMBDAS = DEFAULT_LAMBDAS | {"ewc": {10: 1, 5: 100, 2: 100}, "kfac": {10: 10, 5: 1, 2: 100}}


def get_accuracy(record: Record) -> float:
    return record.result.accuracy


def draw_one_class(results: ExperimentResults, figure: Figure) -> None:
    clusters = {f"{tasks} tasks of {10 // tasks}": (tasks, get_accuracy) for tasks in results.values}
    draw_bars(results, figure, clusters, f"Final mean test accuracy\n({results.setting})")


def make_one_class_claim(method: str) -> Claim:
    def compute_lead(score: Score) -> float:
        return score(method, at=10) - score("finetune", at=10)

    text = f"With one class a task, {NAME[method]} does no better than finetuning"
    return Claim("§6", text, NO_BETTER, compute_lead, "no better", (method,))


ONE_CLASS = Experiment(
    title="Split MNIST with one, two and five classes a task",
    protocol=replace(ON_DIGITS, benchmark="split-mnist", datasets=("mnist",), split="classes", detailed=False),
    methods=COMPARED,
    axis="tasks",
    values=(10, 5, 2),
    lambdas=ONE_CLASS_LAMBDAS,
    grid=get_decade_grid,
    quick=dict(benchmark="split-mnist-sample", datasets=("mnist-sample",), fisher_samples=500, lambdas=DEFAULT_LAMBDAS),
    draw=draw_one_class,
    claims=[make_one_class_claim(method) for method in PENALTIES],
)

# ----------------------------------------- §6 Policies, distilled in turn ---------------------------------------------
# A gridworld with an agent and three objects. Task t is to walk to object t, and its floor has stripes of its own.
# A state is five planes of 5 x 5 cells: one for the agent, one for each object, and the floor.

SIDE = 5
CELLS = SIDE * SIDE
EPISODE_STEPS = 8  # the longest way that there is


def make_transition_table() -> Tensor:
    """Return [cell][action]: where up, down, left and right lead. A wall leaves the agent in its cell."""
    grid = torch.arange(CELLS).view(SIDE, SIDE)
    back = (torch.arange(SIDE) - 1).clamp(min=0)
    forth = (torch.arange(SIDE) + 1).clamp(max=SIDE - 1)
    return torch.stack([grid[back], grid[forth], grid[:, back], grid[:, forth]], 2).view(CELLS, 4)


def compute_teacher_policy() -> Tensor:
    """Return [goal][cell]: the best action, by value iteration. The only reward is for reaching the goal."""
    at_goal = torch.eye(CELLS, dtype=torch.bool)
    values = at_goal.float()
    for _ in range(EPISODE_STEPS):
        Q = 0.9 * values[:, make_transition_table()]  # [goal][cell][action]
        values = torch.where(at_goal, 1, Q.amax(2))
    return Q.argmax(2)


def make_gridworld(t: int, directory: Path | None = None) -> Dataset:
    """Return distinct states of task t with the teacher's actions: 20,000 for training, and 1,000 to start tests."""
    rng = np.random.default_rng(t)
    drawn = rng.random((25_000, CELLS)).argsort(1)[:, :4]  # the cells of the agent, then of the three objects
    cells = torch.from_numpy(rng.permutation(np.unique(drawn, axis=0))[:21_000])
    floor = (torch.arange(CELLS) % 3 == t).expand(len(cells), 1, CELLS)
    x = torch.cat([nn.functional.one_hot(cells, CELLS), floor], 1).view(-1, 5, SIDE, SIDE).float()
    y = compute_teacher_policy()[cells[:, 1 + t], cells[:, 0]]
    return Dataset(x[1000:], y[1000:], x[:1000], y[:1000], scorer=partial(compute_success_rate, t))


def compute_success_rate(t: int, policy: Callable[[Tensor], Tensor], starts: Tensor) -> float:
    """Play an episode from each of the states `starts`. Return the share that reach object t in time."""
    states = starts.flatten(2).clone()
    agent = states[:, 0].argmax(1)
    goal = states[:, 1 + t].argmax(1)
    leads_to = make_transition_table().to(starts.device)
    for _ in range(EPISODE_STEPS):
        action = policy(states.view_as(starts))
        agent = torch.where(agent == goal, goal, leads_to[agent, action])
        states[:, 0] = nn.functional.one_hot(agent, CELLS)
    return float((agent == goal).float().mean())


def draw_policies(results: ExperimentResults, figure: Figure) -> None:
    titles = {"joint": "Single-head, no task label", "task-label": "Multi-head, task label"}
    clusters = {titles[setting]: (setting, get_accuracy) for setting in results.values}
    draw_bars(results, figure, clusters, "Share of episodes that reach the goal")


def make_policy_claims(method: str) -> list[Claim]:
    def compute_gap_to_expert(score: Score) -> float:
        return score("expert", at="joint") - score(method, at="joint")

    def compute_gap_to_task_label(score: Score) -> float:
        return score(method, at="task-label") - score(method, at="joint")

    text = f"Without the label, {NAME[method]} is far below"
    return [
        Claim("§6", f"{text} the expert", FAR_BELOW, compute_gap_to_expert),
        Claim("§6", f"{text} multi-head", FAR_BELOW, compute_gap_to_task_label, "needs the label", (method,)),
    ]


def get_policy_grid(method: str) -> Sequence[float]:
    """Return the values of λ to try. EWC needs larger ones here than in the other experiments."""
    return (10, 100, 1000, 10_000, 100_000, 1_000_000) if method == "ewc" else get_decade_grid(method)


POLICY_LAMBDAS = {"ewc": 100_000, "kfac": 10}  # what --tune chose, in both settings
EXPERT_CLAIM = Claim("ours", "The expert passes 0.9 without the label", PASSES, lambda score: score("expert") - 0.9)
POLICIES = Experiment(
    title="Three policies, distilled one after another",
    protocol=replace(
        ON_DIGITS,
        benchmark="gridworld",
        datasets=("gridworld-0", "gridworld-1", "gridworld-2"),
        setting="joint",  # one output for each action
        epochs=10,
        detailed=False,
        implicit=True,  # with §5's plain step, EWC diverges before its λ is large enough
    ),
    methods=COMPARED,
    values=("joint", "task-label"),
    fixed=("setting",),
    lambdas=POLICY_LAMBDAS,
    grid=get_policy_grid,
    quick=dict(epochs=2, fisher_samples=500, lambdas=dict.fromkeys(DEFAULT_LAMBDAS, 1)),
    draw=draw_policies,
    claims=[EXPERT_CLAIM, *make_policy_claims("ewc"), *make_policy_claims("kfac")],
    remark=lambda _: "Here, accuracy is the share of episodes that reach the goal.",
)

# ------------------------------------------------- A user's own data --------------------------------------------------

MAX_TOTAL_CLASSES = 2000  # classes in all tasks together, since each run keeps a confusion matrix


def check_limits(datasets: Sequence[Dataset], max_gb: float) -> None:
    """Refuse data sets that together have too many classes, or would take too much memory."""
    classes = sum(data.classes for data in datasets)
    if classes > MAX_TOTAL_CLASSES:
        raise InputError(f"{classes:,} classes are over the limit of {MAX_TOTAL_CLASSES:,}. Use activity_reg.py.")
    if len({data.x.shape[1:] for data in datasets}) > 1:  # all become floats, at the first one's size
        samples = sum(len(data.y) + len(data.y_test) for data in datasets)
        size = 4 * samples * max(data.x.shape[1] for data in datasets) * datasets[0].x.shape[2:].numel() / 1e9
        if size > max_gb:
            raise InputError(
                f"At the first one's size, these would take {size:.3g} GB, over the limit of {max_gb:g} GB. Name one "
                "with smaller images first, or raise --max-gb."
            )


def make_dataset_experiments(paths: tuple[str, ...], loader: runs.DatasetLoader) -> dict[str, Experiment]:
    """Return the Fellowship's experiments, with the data sets of --datasets as their tasks."""
    if paths == FELLOWSHIP.datasets and not loader.request.quick:
        return {}
    names = tuple(path if path in common.DATASETS else Path(path).resolve().stem for path in paths)
    datasets = loader.load(paths)
    check_limits(datasets, loader.request.max_gb)
    shape = common.match_shapes(datasets)[0].x.shape
    network = "fellowship-cnn" if len(shape) == 4 and min(shape[2:]) >= 28 else "mlp"
    protocol = replace(FELLOWSHIP, benchmark="+".join(names), datasets=names, tasks=len(names), network=network)
    background = float(np.median([data.background for data in datasets]))
    protocol = replace(protocol, background=background, min_steps=runs.MIN_STEPS_ON_USER_DATA)
    return {
        name: replace(
            experiment,
            protocol=protocol,
            paths=paths,
            stand_in=f"on {protocol.benchmark}",
            lambdas={method: dict.fromkeys(SETTINGS, lam) for method, lam in DEFAULT_LAMBDAS.items()},
            quick={"epochs": 1},
        )
        for name, experiment in EXPERIMENTS.items()
        if experiment.protocol is FELLOWSHIP
    }


# ------------------------------------------------ The command line ----------------------------------------------------

SCRIPT = Path(__file__)
EXPERIMENTS = {
    "figure1": FIGURE1,
    "figure2": FIGURE2,
    "figure3": FIGURE3,
    "figure4": FIGURE4,
    "figure5": FIGURE5,
    "figure6": FIGURE6,
    "diagnosis": DIAGNOSIS,
    "partial": PARTIAL,
    "one-class": ONE_CLASS,
    "policies": POLICIES,
}
ORIGINAL_EXPERIMENTS = deepcopy(EXPERIMENTS)  # so that a table names what a program changes in them
DATASETS: dict[str, Callable[[Path], Dataset]] = {
    **common.DATASETS,
    **TOYS,
    "mnist-0-5": partial(load_overlapping_digits, "mnist", 0),
    "mnist-4-9": partial(load_overlapping_digits, "mnist", 1),
    "mnist-sample-0-5": partial(load_overlapping_digits, "mnist-sample", 0),
    "mnist-sample-4-9": partial(load_overlapping_digits, "mnist-sample", 1),
    "gridworld-0": partial(make_gridworld, 0),
    "gridworld-1": partial(make_gridworld, 1),
    "gridworld-2": partial(make_gridworld, 2),
}


def parser(methods: runs.CustomCode = None, networks: runs.CustomCode = None) -> argparse.ArgumentParser:
    """Return this script's parser. A flag that is named for a field of Config sets that field."""
    default = [name for name in EXPERIMENTS if name.startswith("figure")]
    defaults = FIGURE2.describe_defaults("figure2", METHODS)
    cli = runs.make_parser(__doc__, EXPERIMENTS, default, METHODS, methods, networks, range(5), defaults)
    help_text = "the Fellowship's tasks, by name, .npz file or image directory (default: mnist fashion-mnist kmnist)"
    cli.add_argument("--datasets", "--dataset", dest="paths", nargs="+", metavar="NAME", help=help_text)
    return cli


@use_deterministic_float32()
def run(argv: runs.Argv = None, methods: runs.CustomCode = None, networks: runs.CustomCode = None) -> list[Record]:
    """Run the command line `argv`, and return its records. `methods` and `networks` add your own, by name."""
    args = runs.parse_args(parser(methods, networks), argv)
    request = runs.make_request("reg_shortcomings", args, METHODS, get_default_lambda, methods, networks)
    loader = runs.DatasetLoader(DATASETS, request)
    custom = make_dataset_experiments(tuple(args.paths), loader) if args.paths else {}
    return runs.Command(SCRIPT, request, loader).run(EXPERIMENTS | custom, ORIGINAL_EXPERIMENTS)


def main(argv: runs.Argv = None, methods: runs.CustomCode = None, networks: runs.CustomCode = None) -> None:
    """Like `run`, but bad input gives one message and an exit."""
    with runs.exit_on_user_error():
        run(argv, methods, networks)


if __name__ == "__main__":
    main()
