"""Reproduces "Activity Regularization for Continual Learning": distil old predictions on a small memory.

examples:
  python activity_reg.py --method sar                     Table 1's SAR, on the bundled MNIST
  python activity_reg.py --quick                          a small Table 1, in about a minute
  python activity_reg.py --experiment all --seeds 0 1 2   the whole paper
  python activity_reg.py --data mnist --setting disjoint  class-incremental Split MNIST
  python activity_reg.py --data my.npz --tasks 5 --tune   your own data
"""

import argparse
import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

import common
import runs
from cl_utils.global_state import use_deterministic_float32
from cl_utils.layers import explain_unsupported_layer, has_forward_hook
from cl_utils.modules import copy_network, make_independent_copy, use_eval_mode
from common import EWC, SI, Config, InputError, Method, Task, compute_distillation_kl, logits_of
from runs import BEATS, CLOSE, MATCHES, NO_BETTER, PASSES, Claim, Experiment, ExperimentResults, Group, Record, Score

# ------------------------------------ §2 Approximated multi-task learning ---------------------------------------------
# The expert (Eq. 1), EWC (Eq. 2 to Eq. 4) and SI are in common.py, because the other paper uses them too.


class BatchEWC(EWC):
    """EWC as this paper's first author later wrote it: the Fisher is the square of one batch's mean gradient.

    Eq. 4 squares each sample's gradient instead. In a mean, gradients of opposite signs cancel before they are squared.
    """

    defaults: ClassVar[dict[str, Any]] = {"lam": 100, "implicit": False}  # Table 1's λ, and plain SGD

    def fisher(self, task: Task) -> Tensor:
        x, y = common.sample_fisher_batch(self.net, task, self.config, self.rng)
        self.net.zero_grad()
        with use_eval_mode(self.net):
            return 2 * self.gradient(self.loss(x, y, task)).square()  # 2, because that code's penalty has no ½


Memory = tuple[Tensor, Tensor, int]  # inputs, their targets, and the index of their task


class Rehearsal(Method):
    """The base of the methods with an episodic memory, or replay buffer: random samples of each task.

    The paper draws them before it trains on the task. We draw them afterwards, when the predictions to store exist.
    """

    uses: ClassVar[tuple[str, ...]] = ("memory", "memory_batch")

    def setup(self) -> None:
        if self.config.memory < 1:
            raise InputError(f"{type(self).__name__} requires config.memory >= 1, got {self.config.memory}.")
        self.memories: list[Memory] = []  # Algorithm 2, line 1

    def targets(self, x: Tensor, y: Tensor, task: Task) -> Tensor:
        """Return what to store beside the inputs x: by default, their labels y."""
        return y

    def select_memory(self, task: Task) -> Tensor:
        """Return the indices of the samples of `task` to store: by default, a uniform draw."""
        rng = self.config.make_rng("memory", task.index)
        return common.sample_permutation(len(task.y), rng, task.y.device)[: self.config.memory]

    def end(self, task: Task) -> None:
        x, y = task.get_batch(self.select_memory(task))
        self.memories.append((x, self.targets(x, y, task), task.index))  # Algorithm 2, line 4

    def recall(self, memory: Memory) -> tuple[Tensor, Tensor, Task]:
        """Return the inputs, targets and task of `memory`: all of it, as in the paper, or a draw of --memory-batch."""
        x, targets, index = memory
        if 0 < self.config.memory_batch < len(x):
            indices = common.sample_permutation(len(x), self.rng, x.device)[: self.config.memory_batch]
            x, targets = x[indices], targets[indices]
        return x, targets, self.get_task(index)


class GEM(Rehearsal):
    """Eq. 5: no step may raise the loss on a past task's memory, to first order."""

    def compute_gradients(self, x: Tensor, y: Tensor, task: Task) -> Tensor:
        """Return a row with the gradient on the batch, and then a row for each memory."""
        gradients = [self.compute_loss_gradient(x, y, task)]
        for x_old, y_old, past_task in map(self.recall, self.memories):
            # Pass copies, because a network may change its input in place.
            gradients.append(self.compute_loss_gradient(x_old.clone(), y_old.clone(), past_task))
        return torch.stack(gradients)

    def step(self, x: Tensor, y: Tensor, task: Task) -> None:
        gradients = self.compute_gradients(x, y, task)
        self.descend(common.gem_project(gradients[0], past=gradients[1:]))


def get_distinct_heads(tasks: Sequence[Task]) -> list[slice]:
    """Return the distinct heads of `tasks`: one for each task if multi-head, and one for all if single-head."""
    return list({task.head.start: task.head for task in tasks}.values())


class LwF(Method):
    """§2: distil the previous model's predictions, in each past head, on the inputs of the new task."""

    uses = ("lam", "temperature")

    def setup(self) -> None:
        # Make a copy now, so that a network which cannot be copied is refused before any training.
        self._previous = make_independent_copy(self.net, common.as_floats(self.tasks[0].x[:2]))

    def begin(self, task: Task) -> Task:
        self._previous = copy_network(self.net)
        self._heads = get_distinct_heads(self.get_past_tasks(task))
        return task

    def loss(self, x: Tensor, y: Tensor, task: Task) -> Tensor:
        old = logits_of(self._previous, x)
        new = self.net(x)
        tau = self.config.temperature
        drift = sum(compute_distillation_kl(old[:, head], new[:, head], tau) for head in self._heads)
        return task.loss(new, y) + self.config.lam * drift

    def floats(self) -> int:
        return len(self.theta)


# ------------------------------------------ §3 Activity regularization ------------------------------------------------


def compute_worked_example() -> tuple[float, float]:
    """§3.1: two models give the label the same likelihood, but make different mistakes.

    Return the rise in the loss, which is all that Eq. 5 and Eq. 6 see, and the KL divergence, which Eq. 7 sees.
    """
    old = torch.tensor([[0.1, 0.8, 0.1]]).log()
    new = torch.tensor([[0.1, 0.1, 0.8]]).log()
    y = torch.tensor([0])
    increase = F.nll_loss(new, y) - F.nll_loss(old, y)
    kl = 3 * compute_distillation_kl(old, new, temperature=1)  # summed over the 3 classes
    return float(increase), float(kl)


class DAR(Rehearsal):
    """Algorithm 1. Eq. 7: L(θ) + λ Σᵢ KL(old ‖ new), a distillation loss on the memory of every past task i."""

    uses: ClassVar[tuple[str, ...]] = ("lam", "temperature", "memory", "memory_batch")

    def targets(self, x: Tensor, y: Tensor, task: Task) -> Tensor:
        """Return Eq. 7's old predictions: the logits for x of the network that has just learned `task`."""
        return logits_of(self.net, x)[:, task.head].contiguous()

    def tasks_to_rehearse(self) -> list[Memory]:
        """Return the memories that this step's penalty is on: all of them."""
        return self.memories

    def drift(self, logits: Tensor, targets: Tensor, task: Task) -> Tensor:
        """Return Eq. 7's KL for one past `task`, from its stored `targets` to the current `logits`."""
        return compute_distillation_kl(targets, logits[:, task.head], self.config.temperature)

    def loss(self, x: Tensor, y: Tensor, task: Task) -> Tensor:
        if not self.memories:
            return super().loss(x, y, task)
        memories = [self.recall(memory) for memory in self.tasks_to_rehearse()]

        # One pass through the network serves the batch and all the memories.
        inputs = [x] + [x_old for x_old, _, _ in memories]
        logits, *new_logits = self.net(torch.cat(inputs)).split([len(part) for part in inputs])

        penalty: Tensor | float = 0
        for new, (_, old, past_task) in zip(new_logits, memories, strict=True):
            penalty = penalty + self.drift(new, old, past_task)
        return task.loss(logits, y) + self.config.lam * penalty  # Eq. 7, and the loss in Algorithm 2, line 8


class SAR(DAR):
    """Algorithm 2: Eq. 7 on one past task, drawn afresh at every step."""

    def tasks_to_rehearse(self) -> list[Memory]:
        return [self.memories[self.rng.integers(len(self.memories))]]  # Algorithm 2, line 7


class Replay(DAR):
    """A control that the paper lacks: DAR with the true labels in place of the old predictions."""

    uses = ("lam", "memory", "memory_batch")

    def targets(self, x: Tensor, y: Tensor, task: Task) -> Tensor:
        return y

    def drift(self, logits: Tensor, targets: Tensor, task: Task) -> Tensor:
        """Return the cross-entropy, divided by the number of classes as the KL is, so that their λ are comparable."""
        return task.loss(logits, targets) / (task.head.stop - task.head.start)


# ------------------------------------- §4 Variational continual learning ----------------------------------------------

INITIAL_VARIANCE = 1e-6  # as in Appendix A of Nguyen et al.
SHORT_RUN_VARIANCE = math.exp(-6)  # as in their code: 2,500 times as large
TRAINING_SAMPLES = 10  # networks sampled for each step. With only one, VCL forgets much more
TEST_SAMPLES = 100  # networks sampled for a prediction


class GaussianMLP(nn.Module):
    """An MLP with independent Gaussian weights. It samples activations, not weights (local reparameterisation)."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        if type(net) is not nn.Sequential or any(type(m) is not nn.Linear and list(m.parameters()) for m in net):
            raise InputError("VCL is for MLPs only, as in the paper (§5.4). Leave it out of --method here.")
        if any(type(layer) is nn.Linear and (explain_unsupported_layer(layer) or layer.bias is None) for layer in net):
            raise InputError("VCL needs every layer to learn plain weights and a bias. Leave it out of --method here.")
        if any(has_forward_hook(layer) for layer in net.modules()):
            raise InputError("VCL cannot sample through a hook or a wrapped forward. Leave it out of --method here.")
        self.mean = net
        self.log_variance = cast(nn.Sequential, copy_network(net))
        for parameter in self.log_variance.parameters():
            nn.init.constant_(parameter, math.log(INITIAL_VARIANCE))

    def get_output_parameters(self) -> set[nn.Parameter]:
        """Return the means and log-variances of the last linear layer."""
        last = max(i for i, layer in enumerate(self.mean) if isinstance(layer, nn.Linear))
        return {*self.mean[last].parameters(), *self.log_variance[last].parameters()}

    def forward(self, x: Tensor, samples: tuple[int, ...] = ()) -> Tensor:
        """With `samples` = (S,), return the logits of S sampled networks: S x inputs x classes."""
        output_shape = (*samples, len(x))
        for layer, log_variance in zip(self.mean, self.log_variance, strict=True):
            if isinstance(log_variance, nn.Linear):
                std = F.linear(x.square(), log_variance.weight.exp(), log_variance.bias.exp()).sqrt()
                noise = torch.randn(*samples, *std.shape, device=x.device)
                x = layer(x).addcmul(std, noise)  # mean + std · noise
                x = x.flatten(0, len(samples))  # the first linear layer's samples join the batch axis
                samples = ()
            else:
                x = layer(x)
        return x.unflatten(0, output_shape)


class Adam(Method):
    """Plain training with VCL's optimizer."""

    default_optimizer = "adam"


class VCL(Adam):
    """Nguyen et al.: minimise the mean NLL + KL(q ‖ prior) / N. One task's posterior q is the next one's prior.

    θ holds the means of all the weights, and then their log-variances. So does the prior.
    """

    uses: ClassVar[tuple[str, ...]] = ("initial_variance",)
    defaults: ClassVar[dict[str, Any]] = {"lr": 1e-3, "batch_size": 256, "epochs": 40}
    mended_fault = "variance 1e-6"
    net: GaussianMLP

    def __init__(self, net: nn.Module, tasks: Sequence[Task], config: Config) -> None:
        super().__init__(net if isinstance(net, GaussianMLP) else GaussianMLP(net), tasks, config)

    def begin(self, task: Task) -> Task:
        past = self.get_past_tasks(task)
        if not past:
            self.initialize_posterior(task)
        self._prior = self.theta.clone()  # the posterior so far

        # Weights that meet their first data have the prior N(0, 1): a mean and a log-variance of 0.
        # A head that waits for its task stays as it is.
        for parameter, prior in zip(self.net.parameters(), self.unflatten(self._prior), strict=True):
            in_output_layer = parameter in self.net.get_output_parameters()
            if in_output_layer and task.head not in get_distinct_heads(past):
                prior[task.head] = 0
            if not in_output_layer and not past:
                prior.zero_()
        return task

    def initialize_posterior(self, task: Task) -> None:
        """Initialise the means from a deterministic network that has learned the first `task`, and the variances."""
        plain = Adam(copy_network(self.net.mean), self.tasks, self.config)
        steps = sum(1 for _ in common.fit(plain, task))  # this trains the plain network, and counts its steps
        means, log_variances = self.theta.chunk(2)
        means.copy_(plain.theta)

        # Adam raises a log-variance by about lr a step, and SGD hardly at all. A posterior that ends the first task
        # still narrow holds every weight in place, and no later task is learned. So a short run starts wider.
        increase = self.config.lr * steps if self._uses_adam else 0
        is_short_run = increase < math.log(SHORT_RUN_VARIANCE / INITIAL_VARIANCE)
        variance = self.config.initial_variance or (SHORT_RUN_VARIANCE if is_short_run else INITIAL_VARIANCE)
        self.config = replace(self.config, initial_variance=variance)  # for the record
        log_variances.fill_(math.log(variance))

    def loss(self, x: Tensor, y: Tensor, task: Task) -> Tensor:
        sampled = self.net(x, (TRAINING_SAMPLES,))
        return task.loss(sampled.flatten(0, 1), y.repeat(TRAINING_SAMPLES))

    def compute_kl_gradient(self) -> Tensor:
        """Return the gradient of KL(q ‖ prior) = ½ Σ [(σ² + (μ - μ₀)²) / σ₀² - 1 - log(σ² / σ₀²)] by μ and log σ²."""
        mean, log_variance = self.theta.chunk(2)
        prior_mean, prior_log_variance = self._prior.chunk(2)
        by_mean = (mean - prior_mean) / prior_log_variance.exp()
        by_log_variance = ((log_variance - prior_log_variance).exp() - 1) / 2
        return torch.cat([by_mean, by_log_variance])

    def step(self, x: Tensor, y: Tensor, task: Task) -> None:
        gradient = self.compute_loss_gradient(x, y, task)
        self.descend(gradient.add_(self.compute_kl_gradient(), alpha=1 / len(task.y)))

    @torch.no_grad()
    def predict(self, x: Tensor, task: Task) -> Tensor:
        """Return the log of the mean probability over sampled networks. Logits outside the head are minimal."""
        with use_eval_mode(self.net):
            sampled = self.net(x, (TEST_SAMPLES,))
        logits = torch.full_like(sampled[0], torch.finfo(sampled.dtype).min)
        logits[:, task.head] = sampled[..., task.head].log_softmax(2).logsumexp(0)
        return logits


class CoresetVCL(VCL):
    """VCL that trains without its coreset. Before a test, a temporary copy for each head is fitted to the coreset."""

    uses = ("memory", "initial_variance")

    def setup(self) -> None:
        max_memory = min(len(task.y) for task in self.tasks) - 1
        if not 0 < self.config.memory <= max_memory:
            raise InputError(f"A coreset needs a --memory from 1 to {max_memory}, got {self.config.memory}.")
        self.coresets: list[Memory] = []
        self._copies: dict[int, VCL] = {}

    def begin(self, task: Task) -> Task:
        order = common.sample_permutation(len(task.y), self.config.make_rng("memory", task.index), task.y.device)
        coreset_indices, training_indices = order.tensor_split([self.config.memory])
        self.coresets.append((task.permuted(task.x[coreset_indices]), task.y[coreset_indices], task.index))
        self._copies = {}
        return super().begin(replace(task, x=task.x[training_indices], y=task.y[training_indices]))

    def end(self, task: Task) -> None:
        for head in get_distinct_heads([*self.get_past_tasks(task), task]):
            coresets = [(x, y) for x, y, index in self.coresets if self.get_task(index).head == head]
            x = torch.cat([x for x, _ in coresets])
            y = torch.cat([y for _, y in coresets])
            points = replace(task, x=x, y=y, head=head, permutation=None)
            fitted = VCL(copy_network(self.net), self.tasks, replace(self.config, min_steps=0))
            fitted._prior = self.theta.clone()
            for _ in common.fit(fitted, points):
                pass
            self._copies[head.start] = fitted

    def predict(self, x: Tensor, task: Task) -> Tensor:
        fitted = self._copies.get(task.head.start, self)
        return VCL.predict(fitted, x, task)


METHODS: dict[str, type[Method]] = {
    "finetune": common.Finetune,
    "expert": common.Expert,
    "ewc": EWC,
    "ewc-batch": BatchEWC,
    "si": SI,
    "gem": GEM,
    "lwf": LwF,
    "dar": DAR,
    "sar": SAR,
    "replay": Replay,
    "vcl": VCL,
    "vcl-coreset": CoresetVCL,
}

# ------------------------------------------- §5 What the experiments share --------------------------------------------
# Each table and figure below is an Experiment: a protocol, the methods to run on it, their λ, a drawing, and claims.
# A Claim is a sentence of the paper, with the difference between runs that tests it.

PAPER_METHODS = ("dar", "sar")  # the paper's own methods
BASELINES = ("ewc", "si", "gem", "vcl", "vcl-coreset")
ON_ANY_NETWORK = ("finetune", "ewc", "si", "gem", *PAPER_METHODS)  # VCL needs an MLP
NAME = {method: runs.get_style(method).name for method in METHODS}

# λ wherever an experiment lists none. docs/defaults.py chose these on the validation data of several benchmarks.
LAMBDA_PER_CLASS: dict[str, float] = {"sar": 10, "dar": 3, "replay": 0.3, "lwf": 10}
PENALTY_LAMBDAS: dict[str, float] = {"ewc": 1000, "si": 10}


def get_default_lambda(method: str, classes: int) -> float:
    """Return the default λ of `method`. The KL is a mean over a head's `classes`, so λ grows with their number."""
    if method in LAMBDA_PER_CLASS:
        return LAMBDA_PER_CLASS[method] * classes
    return PENALTY_LAMBDAS.get(method, 1)


def make_paper_columns(paper: Mapping[str, float], results: ExperimentResults, group: Group) -> dict[str, str]:
    """Return more columns for the row `group`: the accuracy in the `paper`, and its memory's type and size (§5.1)."""
    config = group[0].config
    differs = runs.is_custom_method(config) or results.describe_config_differences(group)

    floats = max(record.result.floats for record in group)
    size = f"{floats / 1e6:.3g}M floats" if floats else "0"
    if config.method == "ewc":  # the paper counts a Fisher and an anchor for each task
        size = f"{config.tasks * floats / 1e6:.3g}M floats ({floats / 1e6:.3g}M after merging the per-task terms)"
    memory_type = "sample" if "memory" in group[0].uses else "model"
    if not floats:
        is_unknown = runs.is_custom_method(config)  # a user's method may store data where `floats` cannot count it
        memory_type, size = ("", "") if is_unknown else ("none", size)
    return {
        "Paper's accuracy": f"{paper[config.method]:.3f}" if config.method in paper and not differs else "",
        "Memory type": memory_type,
        "Memory size": size,
    }


def draw_accuracy_by_task(results: ExperimentResults, figure: Figure) -> None:
    """Draw after each task the mean accuracy on the tasks so far. The paper's tables give the last point."""
    figure.set_size_inches(6.5, 4.2)
    counts = range(1, results.protocol.tasks + 1)
    groups = {method: runs.get_non_diverged_results(group) for method, group in results.get_groups().items()}
    final_means = [np.mean([result.accuracy for result in group]) for group in groups.values() if group]
    # A second panel enlarges the top 0.06, if three or more curves end there and another ends 0.1 below that.
    zoom_limit = max(final_means) - 0.06
    has_zoom = sum(mean > zoom_limit for mean in final_means) > 2 and min(final_means) < zoom_limit - 0.1
    axes = figure.subplots(1, 2 if has_zoom else 1, squeeze=False)[0]
    for ax, (index, (method, group)) in product(axes, enumerate(groups.items())):
        if group:
            last_row = len(group[0].matrix) - 1  # the expert learns in one stage, so it has only one
            means = [[np.mean(result.matrix[min(t - 1, last_row)][:t]) for result in group] for t in counts]
            shift = len(counts) / 200 * (index - (len(groups) - 1) / 2)  # so that no marker covers another
            runs.draw_band(ax, method, np.add(counts, shift), means)
        ax.set_xlabel("Tasks learned")
        ax.locator_params("x", integer=True)
    axes[0].set_ylabel(f"Mean test accuracy on those tasks\n({results.setting})")
    if has_zoom:
        axes[1].set(title="The top, enlarged", ylim=(zoom_limit, axes[1].dataLim.ymax + 0.003))


def describe_vcl_epochs(methods: Sequence[str]) -> str:
    text = f"VCL's default is {VCL.defaults['epochs']} epochs a task, where Nguyen et al. train for 100."
    return text if {"vcl", "vcl-coreset"} & {*methods} else ""


def claim_matches(section: str, method: str, paper: float) -> Claim:
    """Return the claim that `method` reaches the accuracy in the `paper`. score(method) is one seed's accuracy."""
    text = f"{NAME[method]} matches the paper's {paper:.3f}"
    return Claim(section, text, MATCHES, lambda score: score(method) - paper, "matches", (method,))


def claim_beats(section: str, one: str, other: str, at: Any = None, when: str = "") -> Claim:
    """Return the claim that `one` method ends above the `other`, `at` a value on the axis that `when` describes."""
    text = f"{NAME[one]} beats {NAME[other]} {when}".strip()
    return Claim(section, text, BEATS, lambda score: score(one, at) - score(other, at), "beats", (one, other))


def make_table_claims(section: str, paper: Mapping[str, float]) -> list[Claim]:
    """Return what Tables 1 and 2 both say, given the `paper`'s accuracy of each method."""
    return [
        *(claim_matches(section, method, accuracy) for method, accuracy in paper.items()),
        *(claim_beats(section, method, other) for method in PAPER_METHODS for other in BASELINES),
        *(claim_beats("ours", method, "replay") for method in PAPER_METHODS),
    ]


# ------------------------------------------- §5.2, Table 1: permuted MNIST --------------------------------------------

PERMUTED_MNIST = Config(
    benchmark="permuted-mnist",
    datasets=("mnist",),
    split="permute",
    setting="joint",  # single-head
    tasks=10,
    network="mlp",
    epochs=10,
    batch_size=128,
    lr=0.05,
    momentum=0.0,
    memory=200,
    temperature=5.0,
    fisher_samples=200,
    fisher_labels="true",
    implicit=True,
    xi=0.1,
)
# What --quick changes in that protocol.
QUICK_PERMUTED = dict(benchmark="permuted-mnist-sample", datasets=("mnist-sample",), tasks=5, epochs=5)
# The paper's λ. It has no replay or LwF, so their λ are what --tune chose.
PERMUTED_LAMBDAS: dict[str, float] = {"ewc": 100, "si": 0.5, "dar": 10, "sar": 100, "replay": 1, "lwf": 100}
# The paper's accuracies. It quotes those of VCL from Nguyen et al.
PAPER_TABLE1 = {"ewc": 0.795, "si": 0.86, "gem": 0.918, "vcl": 0.9, "vcl-coreset": 0.93, "dar": 0.949, "sar": 0.948}
# The paper's memory sizes, in millions of floats.
PAPER_SIZES = {"ewc": 1.8, "si": 0.2, "gem": 1.5, "vcl": 0, "vcl-coreset": 1.5, "dar": 1.5, "sar": 1.5}


def get_permuted_grid(method: str) -> Sequence[float]:
    """Return the values of λ that §5.2 tries. Replay's best was the lowest of them, so we added three post hoc."""
    grids = {"si": (0.5, 1), "replay": (0.03, 0.1, 0.3, 1, 10, 100, 300)}
    return grids.get(method, (1, 10, 100, 300))


def make_table1_columns(results: ExperimentResults, group: Group) -> dict[str, str]:
    """Return more columns for a method's row, with the paper's memory size wherever they have the paper's accuracy."""
    columns = make_paper_columns(PAPER_TABLE1, results, group)
    size = f"{PAPER_SIZES[group[0].config.method]}M" if columns["Paper's accuracy"] else ""
    return columns | {"Paper's memory size": size}


# How §5.2 ranks the baselines.
BASELINE_CLAIMS = [
    claim_beats("§5.2", "si", "ewc"),
    *(claim_beats("§5.2", "gem", other) for other in ("ewc", "si", "vcl")),
    claim_beats("§5.2", "vcl-coreset", "vcl"),
]
TABLE1 = Experiment(
    title="Table 1: permuted MNIST",
    protocol=PERMUTED_MNIST,
    methods=(*ON_ANY_NETWORK, "vcl", "vcl-coreset"),
    last=("vcl", "vcl-coreset"),  # they are slow, and the paper only quotes them
    lambdas=PERMUTED_LAMBDAS,
    grid=get_permuted_grid,
    quick=QUICK_PERMUTED,
    draw=draw_accuracy_by_task,
    columns=make_table1_columns,
    latex_columns=("Method", "Memory type", "Memory size", "Parameters", "Accuracy"),
    claims=[*make_table_claims("§5.2", PAPER_TABLE1), *BASELINE_CLAIMS],
    remark=describe_vcl_epochs,
)


# -------------------------------------------- §5.2, Figure 1: memory size ---------------------------------------------
# The protocol and λ are those of Table 1.

MEMORY_METHODS = ("gem", *PAPER_METHODS)
SIZES = (200, 500, 1000, 2500)  # samples stored per task


def draw_along_axis(results: ExperimentResults, figure: Figure) -> None:
    """Draw the final accuracy against the setting that the experiment varies, such as the memory size."""
    figure.set_size_inches(6.5, 4.2)
    ax = figure.subplots()
    values = [value for value in results.values if results.get_groups(value)]  # those that have been run
    is_numeric = not any(isinstance(value, str | bool) for value in values)
    positions = {value: value if is_numeric else index for index, value in enumerate(values)}
    names = {"memory": "Replay buffer: samples per task", "label_noise": "Share of training labels that are wrong"}
    ax.set_xlabel(names.get(results.axis, results.axis.replace("_", " ").capitalize()))
    ax.set_xscale("log" if min(positions.values()) > 0 else "linear")
    methods = results.methods
    for index, method in enumerate(methods):
        scores = {positions[value]: runs.get_accuracies(results.get_group(method, value)) for value in values}
        points = {position: scores[position] for position in sorted(scores) if scores[position]}
        style = {} if is_numeric else {"linestyle": ""}
        if len(results.values) > 1 and not results.method_specs[method].reads_setting(results.axis):
            style = {"marker": ""} if len(points) > 1 else {}  # one run, as a reference line
        runs.draw_error_bars(ax, method, list(points), points.values(), 4 * (index - (len(methods) - 1) / 2), **style)
    ax.set_ylabel("Final mean test accuracy" + ("" if results.axis == "setting" else f"\n({results.setting})"))
    labels = [f"{value:g}" if is_numeric else results.experiment.format_value(value) for value in values]
    ax.set_xticks(list(positions.values()), labels)
    ax.minorticks_off()


def claim_beats_across_sizes(one: str, size: int, other: str, other_size: int) -> Claim:
    def compute_lead(score: Score) -> float:
        return score(one, at=size) - score(other, at=other_size)

    text = f"{NAME[one]} with {size} stored beats {NAME[other]} with {other_size}"
    return Claim("§5.2", text, BEATS, compute_lead, "beats across sizes", (one, other))


def claim_passes(method: str) -> Claim:
    text = f"{NAME[method]} passes 0.96 with 2500 stored"
    return Claim("§5.2", text, PASSES, lambda score: score(method, at=2500) - 0.96)


FIGURE1_CLAIMS = [
    *(claim_beats("§5.2", method, "gem", n, when=f"with {n} stored") for method in PAPER_METHODS for n in SIZES),
    *(claim_passes(method) for method in PAPER_METHODS),
    *(claim_beats_across_sizes(name, more, name, fewer) for name in MEMORY_METHODS for fewer, more in pairwise(SIZES)),
    *(claim_beats_across_sizes("gem", 2500, method, 200) for method in PAPER_METHODS),
    *(claim_beats_across_sizes(method, 200, "gem", 1000) for method in PAPER_METHODS),
]
FIGURE1 = Experiment(
    title="Figure 1: memory size on permuted MNIST",
    protocol=PERMUTED_MNIST,
    methods=MEMORY_METHODS,
    axis="memory",
    values=SIZES,
    lambdas=PERMUTED_LAMBDAS,
    grid=get_permuted_grid,
    quick=QUICK_PERMUTED | {"values": (20, 50, 200)},
    draw=draw_along_axis,
    claims=FIGURE1_CLAIMS,
)


# ------------------------------------------- §5.3, Table 2: split notMNIST --------------------------------------------

# Both split benchmarks have a head for each task, and Zenke et al.'s ξ. All else is as in Table 1, unless it is named.
SPLIT = replace(PERMUTED_MNIST, split="classes", setting="task-label", xi=1e-3)
SPLIT_NOTMNIST = replace(
    SPLIT,
    benchmark="split-notmnist",
    datasets=("notmnist",),
    tasks=5,
    classes_per_task=2,
    network="deep-mlp",
)
# What --quick changes. The bundled Fashion-MNIST sample is a substitute for the data.
QUICK_SPLIT = dict(
    benchmark="split-fashion-mnist-sample",
    datasets=("fashion-mnist-sample",),
    tasks=5,
    classes_per_task=2,
    epochs=5,
    lambdas={},
)
# The paper gives no λ. These are what --tune chose on our substitute for this benchmark, TABLE2_SMALL.
NOTMNIST_LAMBDAS: dict[str, float] = {"ewc": 1000, "si": 0.1, "dar": 10, "sar": 10}
# The paper's accuracies. It quotes those of VCL from Nguyen et al.
PAPER_TABLE2 = {"ewc": 0.71, "si": 0.94, "gem": 0.81, "vcl": 0.92, "vcl-coreset": 0.96, "dar": 0.976, "sar": 0.977}


def get_notmnist_grid(method: str) -> Sequence[float]:
    """Return the values of λ to try: powers of ten, widened until the best lay inside them or on a plateau."""
    grids = {"ewc": (100, 1000, 10_000, 100_000, 1_000_000, 10_000_000), "si": (0.01, 0.1, 1, 10, 100)}
    return grids.get(method, (1, 10, 100, 1000))


TABLE2 = Experiment(
    title="Table 2: split notMNIST",
    protocol=SPLIT_NOTMNIST,
    methods=(*ON_ANY_NETWORK, "vcl", "vcl-coreset"),
    last=("vcl", "vcl-coreset"),
    lambdas=NOTMNIST_LAMBDAS,
    grid=get_notmnist_grid,
    quick=QUICK_SPLIT,
    draw=draw_accuracy_by_task,
    columns=partial(make_paper_columns, PAPER_TABLE2),
    latex_columns=("Method", "Parameters", "Accuracy"),
    claims=make_table_claims("§5.3", PAPER_TABLE2),
    remark=lambda methods: f"The default λ are those tuned on table2-small. {describe_vcl_epochs(methods)}",
)


# ------------------------------------------ §5.4, Figure 2: split CIFAR-100 -------------------------------------------

SPLIT_CIFAR = replace(
    SPLIT,
    benchmark="split-cifar100",
    datasets=("cifar100",),
    tasks=10,
    classes_per_task=10,
    network="cifar-cnn",
    epochs=30,
    batch_size=64,
)
# The paper gives no λ. These are what --tune chose on the first three tasks, at a reduced scale.
CIFAR_LAMBDAS: dict[str, float] = {"ewc": 100, "si": 0.1, "dar": 100, "sar": 100}


def get_cifar_grid(method: str) -> Sequence[float]:
    """Return the values of λ to try: powers of ten."""
    grids = {"ewc": (10, 100, 1000, 10_000), "si": (0.001, 0.01, 0.1, 1)}
    return grids.get(method, (10, 100, 1000))


def draw_figure2(results: ExperimentResults, figure: Figure) -> None:
    """Draw (a) the final accuracy of each method, and (b) its accuracy on each task just after learning it."""
    final, new = figure.subplots(1, 2)
    for method, group in results.get_groups().items():
        finished = runs.get_non_diverged_results(group)
        if not finished:
            continue
        name = runs.get_display_name(group[0].config)
        _, colour, _ = runs.get_style(method)
        scores = runs.get_accuracies(group)
        std = runs.compute_std(scores)
        bar = final.barh(name, np.mean(scores), color=colour, xerr=std, error_kw={"gid": runs.STD_GID})
        final.bar_label(bar, fmt="%.3f", padding=2)
        if method != "expert":
            learned = np.transpose([np.diagonal(result.matrix) for result in finished])
            runs.draw_band(new, method, range(1, len(learned) + 1), learned)
    final.set(title="(a) After all tasks", xlabel=f"Mean test accuracy\n({results.setting})")
    final.margins(x=0.25)
    final.invert_yaxis()
    new.set(title="(b) Each task, just after it", xlabel="Task", ylabel="Test accuracy")
    new.locator_params("x", integer=True)


def compute_sar_win_margin(score: Score) -> float:
    """Return the share of the tasks after the first that SAR learns better than DAR, less a half."""

    def get_new_task_accuracies(record: Record) -> list[float]:
        return list(np.diagonal(record.result.matrix)[1:]) or [0]

    wins = np.greater(score("sar", metric=get_new_task_accuracies), score("dar", metric=get_new_task_accuracies))
    return float(wins.mean()) - 0.5


FIGURE2_CLAIMS = [
    claim_beats("§5.4", "dar", "gem"),
    claim_beats("§5.4", "sar", "gem"),
    claim_beats("§5.4", "gem", "ewc"),
    claim_beats("§5.4", "gem", "si"),
    claim_beats("§5.4", "sar", "dar"),
    Claim("§5.4", "SAR learns most new tasks better than DAR (paper: 6 of 9)", BEATS, compute_sar_win_margin),
    *(claim_beats("§5.4", method, other) for method in PAPER_METHODS for other in ("ewc", "si")),
]
FIGURE2 = Experiment(
    title="Figure 2: split CIFAR-100",
    protocol=SPLIT_CIFAR,
    methods=ON_ANY_NETWORK,
    lambdas=CIFAR_LAMBDAS,
    grid=get_cifar_grid,
    quick=QUICK_SPLIT | {"tasks": 3, "epochs": 1, "memory": 20},
    draw=draw_figure2,
    claims=FIGURE2_CLAIMS,
    remark=lambda _: "The default λ were tuned on three CIFAR-100 tasks, at 10 epochs and a memory batch of 32.",
)


# ==================================== The paper ends here. What follows, we added =====================================

# ------------------------------------------------- §5.1's temperature -------------------------------------------------


def compute_gap_to_best(score: Score) -> float:
    return max(score("sar", at=tau) for tau in TEMPERATURE.values) - score("sar", at=5)


TEMPERATURE = Experiment(
    title="SAR's temperature on permuted MNIST",
    protocol=PERMUTED_MNIST,
    methods=("sar",),
    axis="temperature",  # or any other field of Config, or a setting in a method's `defaults`
    values=(1, 2, 5, 10),
    lambdas={"sar": {1: 30, 2: 100, 5: 300, 10: 300}},  # what --tune chose for each τ
    grid=lambda method: (1, 3, 10, 30, 100, 300, 1000, 3000),
    quick=QUICK_PERMUTED,
    draw=draw_along_axis,
    claims=[Claim("§5.1", "τ = 5 is within 0.02 of the best", NO_BETTER, compute_gap_to_best)],
)

# --------------------------------------------- A substitute for Table 2 -----------------------------------------------

NOISY = 0.065  # the share of wrong labels in the large notMNIST
# The small notMNIST in 25 shifts has about as many samples as the large one. Its labels are clean, so we flip some.
SHIFTED_NOTMNIST = replace(
    SPLIT_NOTMNIST,
    benchmark="split-notmnist-shifted",
    datasets=("notmnist-shifted",),
    label_noise=NOISY,
)
TABLE2_SMALL = replace(
    TABLE2,
    title="Split notMNIST-small in 25 shifts, in place of Table 2",
    protocol=SHIFTED_NOTMNIST,
    stand_in="substitute data set",
    tuning_seeds=3,
    remark=describe_vcl_epochs,
)


# --------------------------------------- §5.3's label noise, on that substitute ---------------------------------------

SENSITIVE = ("ewc", "gem")  # the methods that wrong labels should hurt most, as §3.1 argues
# λ for each rate of label noise. --tune chose the same at both, except for EWC, whose Fisher is smaller without noise.
NOISE_LAMBDAS = NOTMNIST_LAMBDAS | {"ewc": {0: 10_000_000, NOISY: NOTMNIST_LAMBDAS["ewc"]}}


def claim_hurt_more(section: str, one: str, other: str, rate: float) -> Claim:
    """Return the claim that a `rate` of wrong labels costs `one` method more accuracy than the `other`."""

    def compare_drops(score: Score) -> float:
        return (score(one, at=0) - score(one, at=rate)) - (score(other, at=0) - score(other, at=rate))

    text = f"Label noise of {rate} hurts {NAME[one]} more than {NAME[other]}"
    return Claim(section, text, BEATS, compare_drops, "hurt more", (one, other))


def claim_beats_under_noise(section: str, one: str, other: str, rate: float) -> Claim:
    return claim_beats(section, one, other, rate, when=f"at a label noise of {rate}")


NOISE_CLAIMS = [
    *(claim_hurt_more("§5.3", one, other, NOISY) for one in SENSITIVE for other in ("si", *PAPER_METHODS)),
    *(claim_beats_under_noise("§5.3", "si", other, NOISY) for other in SENSITIVE),
]
NOISE = Experiment(
    title="Label noise on split notMNIST-small in 25 shifts",
    protocol=SHIFTED_NOTMNIST,
    stand_in="substitute data set",
    methods=("ewc", "si", "gem", "replay", *PAPER_METHODS),
    axis="label_noise",
    values=(0, NOISY),
    lambdas=NOISE_LAMBDAS,
    grid=get_notmnist_grid,
    tuning_seeds=3,
    quick=QUICK_SPLIT,
    draw=draw_along_axis,
    claims=NOISE_CLAIMS,
)


# --------------------------------------- §3.1's label noise, on permuted MNIST ----------------------------------------
# §3.1's example, of the same likelihood but another mistake, needs more than the two classes of a notMNIST head.

VERY_NOISY = 0.2
# λ for each rate of label noise, as --tune chose it.
NOISY_PERMUTED_LAMBDAS: dict[str, Any] = {
    "ewc": {0: 30, VERY_NOISY: 10},
    "si": {0: 0.5, VERY_NOISY: 0.1},
    "dar": {0: 100, VERY_NOISY: 1000},
    "sar": {0: 300, VERY_NOISY: 1000},
}


def get_noisy_grid(method: str) -> Sequence[float]:
    """Return the values of λ to try at both rates: those of Table 1, with more wherever the best might lie."""
    grids = {
        "ewc": (1, 3, 10, 30, 100, 300),
        "si": (0.01, 0.1, 0.5, 1, 5),
        "dar": (1, 10, 100, 300, 1000, 3000),
        "sar": (1, 10, 100, 300, 1000, 3000),
    }
    return grids.get(method, get_permuted_grid(method))


def describe_worked_example(methods: Sequence[str]) -> str:
    increase, kl = compute_worked_example()
    return f"In §3.1's example the loss rises by {increase:.2f}, so GEM sees no violation, but the KL is {kl:.2f}."


SECTION3_CLAIMS = [
    *(claim_hurt_more("§3.1", one, other, VERY_NOISY) for one in SENSITIVE for other in ("si", *PAPER_METHODS)),
    *(claim_beats_under_noise("§3.1", method, other, VERY_NOISY) for method in PAPER_METHODS for other in SENSITIVE),
]
NOISE_PERMUTED = Experiment(
    title="Label noise on permuted MNIST",
    protocol=PERMUTED_MNIST,
    methods=("ewc", "si", "gem", *PAPER_METHODS),
    axis="label_noise",
    values=(0, VERY_NOISY),
    lambdas=NOISY_PERMUTED_LAMBDAS,
    grid=get_noisy_grid,
    quick=QUICK_PERMUTED,
    draw=draw_along_axis,
    claims=SECTION3_CLAIMS,
    remark=describe_worked_example,
)
# The paper does not tune λ again under noise. Here EWC and SI keep Table 1's at both rates.
NOISE_PAPER_LAMBDA = replace(
    NOISE_PERMUTED,
    title="Label noise on permuted MNIST, with EWC and SI at the paper's λ",
    lambdas=NOISY_PERMUTED_LAMBDAS | {method: PERMUTED_LAMBDAS[method] for method in ("ewc", "si")},
)


# ---------------------------------------- Table 2's weak EWC, with two Fishers ----------------------------------------

WEAK_EWC_CLAIMS = [
    *(claim_beats_under_noise("ours", "ewc", "ewc-batch", rate) for rate in (0, NOISY)),
    claim_hurt_more("ours", "ewc-batch", "ewc", NOISY),
]
WEAK_EWC = replace(
    NOISE,
    title="EWC with two Fishers, on split notMNIST-small in 25 shifts",
    methods=("ewc", "ewc-batch"),
    lambdas={"ewc": PERMUTED_LAMBDAS["ewc"]},  # §5.3 keeps Table 1's settings
    grid=get_permuted_grid,
    tuning_seeds=1,
    claims=WEAK_EWC_CLAIMS,
)


# -------------------------------------- A memory on the other paper's benchmark ---------------------------------------

# What --tune chose, by memory size.
FELLOWSHIP_LAMBDAS = {
    "ewc": 100,
    "si": 2,
    "replay": {10: 20, 50: 100, 200: 100},
    "dar": {10: 1000, 50: 1000, 200: 100},
    "sar": {10: 1000, 50: 1000, 200: 100},
}


def get_fellowship_grid(method: str) -> Sequence[float]:
    """Return the values of λ to try: the other paper's, and one more for the methods whose best lay at their edge."""
    return (*common.FELLOWSHIP_GRID, 10_000) if method in PAPER_METHODS else common.FELLOWSHIP_GRID


def claim_closes_gap(method: str) -> Claim:
    text = f"{NAME[method]} with 200 stored closes the gap to the expert"
    return Claim("ours", text, CLOSE, lambda score: score("expert") - score(method, at=200), "closes gap", (method,))


FELLOWSHIP_CLAIMS = [
    *(claim_closes_gap(method) for method in ("replay", *PAPER_METHODS)),
    *(claim_beats("ours", method, "replay", 200, when="with 200 stored") for method in PAPER_METHODS),
]
FELLOWSHIP = Experiment(
    title="Memory on disjoint MNIST-Fellowship, without task labels",
    protocol=common.FELLOWSHIP,
    methods=("finetune", "expert", "ewc", "replay", *PAPER_METHODS),
    axis="memory",
    values=(10, 50, 200),
    fixed=("setting",),
    lambdas=FELLOWSHIP_LAMBDAS,
    grid=get_fellowship_grid,
    quick=common.QUICK_FELLOWSHIP | {"values": (10, 50), "lambdas": {"ewc": 100, "si": 1}},
    draw=draw_along_axis,
    claims=FELLOWSHIP_CLAIMS,
)


# ------------------------------------------------- A user's own data --------------------------------------------------


def make_custom_experiment(path: str, split: str | None, loader: runs.DatasetLoader) -> Experiment:
    """Return the experiment for --data `path`: the paper's comparison, with Table 1's settings."""
    overrides = loader.request.overrides
    (data,) = loader.load([path])
    name = Path(path).resolve().stem
    if split == "permute":
        protocol = PERMUTED_MNIST
    else:
        task_count = max(1, min(5, data.classes // 2))
        protocol = replace(SPLIT, setting=overrides.get("setting", "task-label"), tasks=task_count)
        large_images = data.x.ndim == 4 and min(data.x.shape[2:]) >= 28
        if large_images and (data.x != data.x[:, :1]).any():  # in colour
            protocol = replace(protocol, network="cifar-cnn", batch_size=64)
    tasks = overrides.get("tasks", protocol.tasks)
    protocol = replace(protocol, benchmark=name, datasets=(name,), tasks=tasks, background=data.background)
    ordered = replace(protocol, class_order=overrides.get("class_order", "sorted"))
    memory = max(1, min(protocol.memory, runs.count_min_samples(ordered, [data]) // 2))  # 200, or half of a task
    return Experiment(
        title=f"{name}, {tasks} tasks",
        protocol=replace(protocol, memory=memory, min_steps=runs.MIN_STEPS_ON_USER_DATA),
        paths=(path,),
        methods=ON_ANY_NETWORK,
        quick={"epochs": 1},
        draw=draw_accuracy_by_task,
        columns=partial(make_paper_columns, {}),
    )


# ------------------------------------------------ The command line ----------------------------------------------------

SCRIPT = Path(__file__)
EXPERIMENTS = {
    "table1": TABLE1,
    "figure1": FIGURE1,
    "table2": TABLE2,
    "figure2": FIGURE2,
    "temperature": TEMPERATURE,
    "table2-small": TABLE2_SMALL,
    "noise": NOISE,
    "noise-permuted": NOISE_PERMUTED,
    "noise-paper-lambda": NOISE_PAPER_LAMBDA,
    "weak-ewc": WEAK_EWC,
    "fellowship": FELLOWSHIP,
}
ORIGINAL_EXPERIMENTS = deepcopy(EXPERIMENTS)  # so that a table names what a program changes in them


def parser(methods: runs.CustomCode = None, networks: runs.CustomCode = None) -> argparse.ArgumentParser:
    """Return this script's parser. A flag that is named for a field of Config sets that field."""
    defaults = TABLE1.describe_defaults("table1", METHODS)
    cli = runs.make_parser(__doc__, [*EXPERIMENTS, "custom"], ["table1"], METHODS, methods, networks, [0], defaults)
    add = cli.add_argument
    types = runs.TYPES
    add("--tasks", type=types["tasks"], help=f"how many tasks {defaults['tasks']}")
    add("--memory", type=types["memory"], help=f"the replay buffer's samples per task {defaults['memory']}")
    add("--memory-batch", type=types["memory_batch"], help="how many of each task's a step draws (default: all)")
    add("--temperature", type=types["temperature"], help="of the KL; lambda should grow with its square (default: 5)")
    add("--label-noise", type=types["label_noise"], help=f"share of wrong labels {defaults['label_noise']}")
    names = ", ".join(common.DATASETS)
    add("--data", "--dataset", metavar="PATH", help=f"run as custom: an .npz file, a directory of images, or {names}")
    help_text = "how --data becomes tasks (default: classes)"
    add("--split", dest="data_split", choices=["classes", "permute"], help=help_text)
    return cli


@use_deterministic_float32()
def run(argv: runs.Argv = None, methods: runs.CustomCode = None, networks: runs.CustomCode = None) -> list[Record]:
    """Run the command line `argv`, and return its records. `methods` and `networks` add your own, by name."""
    args = runs.parse_args(parser(methods, networks), argv)
    if args.data and not args.experiment:
        args.experiment = ["custom"]
    experiments = set(args.experiment or ())
    if not args.data and (args.data_split or "custom" in experiments):
        raise InputError("--split and the experiment custom are for your own data. Add --data PATH.")
    if args.data and not experiments & {"custom", "all"}:
        raise InputError("--data runs as the experiment custom. Drop --experiment, or add custom to it.")

    request = runs.make_request("activity_reg", args, METHODS, get_default_lambda, methods, networks)
    loader = runs.DatasetLoader(common.DATASETS, request)
    custom = {"custom": make_custom_experiment(args.data, args.data_split, loader)} if args.data else {}
    return runs.Command(SCRIPT, request, loader).run(EXPERIMENTS | custom, ORIGINAL_EXPERIMENTS)


def main(argv: runs.Argv = None, methods: runs.CustomCode = None, networks: runs.CustomCode = None) -> None:
    """Like `run`, but bad input gives one message and an exit."""
    with runs.exit_on_user_error():
        run(argv, methods, networks)


if __name__ == "__main__":
    main()
