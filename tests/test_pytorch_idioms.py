"""Ordinary habits of PyTorch users give the number that a plain loop would."""

import copy
import math
import random
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import SPLIT, build_method, make_arrays, train
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import activity_reg
import common
from common import EWC, Finetune, InputError
from reg_shortcomings import KFAC

SMALL = "--data small.npz --epochs 2"
TABLE = Path("results/activity_reg/custom/table.md")


def make_method(method_class, config=SPLIT, **changes):
    plain = build_method("finetune", config, **changes)
    return method_class(plain.net, plain.tasks, plain.config)


class Noisy(nn.Linear):
    def __init__(self, shape, outputs):
        super().__init__(36, outputs)
        self.bias.data += torch.from_numpy(np.random.rand(outputs)).float()

    def forward(self, x):
        return super().forward(x.flatten(1)) + random.random() * torch.arange(self.out_features)


class Drawing(Finetune):
    def setup(self):
        self.weight = random.random()

    def loss(self, x, y, task):
        kept = np.random.permutation(len(x))[:5]
        return self.weight * super().loss(x[kept], y[kept], task)


def test_the_seed_covers_numpy_and_python_and_the_caller_s_own_draws_go_on(small_npz):
    def run(state, seed):
        random.seed(state), np.random.seed(state)
        line = f"{SMALL} --method mine --network mine --seeds {seed}"
        (record,) = activity_reg.run(line, {"mine": Drawing}, {"mine": Noisy})
        assert (random.random(), np.random.rand()) == (
            random.Random(state).random(),
            np.random.RandomState(state).rand(),
        )
        return record.result.losses

    assert run(state=1, seed=0) == run(state=2, seed=0) != run(state=1, seed=1)


def make_masking_class(low):
    class Masks(Finetune):
        seen = 0

        def end(self, task):
            self.seen = task.classes.stop

        def predict(self, x, task):
            logits = super().predict(x, task)
            logits[:, self.seen :] = logits[:, : task.head.start] = low
            return logits

    return Masks


@pytest.mark.parametrize("setting", ["disjoint", "task-label"])
def test_a_mask_of_minus_infinity_scores_as_a_very_low_one_does(setting):
    infinite, low = (
        train(make_method(make_masking_class(value), setting=setting, detailed=True)) for value in (-math.inf, -1e9)
    )
    assert infinite.status == "ok" and infinite.curve == low.curve


@pytest.mark.parametrize(("value", "columns"), [(math.nan, 1), (math.inf, 1), (-math.inf, 6)])
def test_nan_infinity_and_a_row_without_an_answer_diverge(value, columns):
    class Broken(Finetune):
        def predict(self, x, task):
            logits = super().predict(x, task)
            logits[0, :columns] = value
            return logits

    assert train(make_method(Broken)).diverged


@pytest.mark.parametrize("mode", ["networks=", "NETWORKS", "in place of ours"])
@pytest.mark.parametrize("beforehand", [False, True])
def test_a_pretrained_network_keeps_its_weights_and_runs_do_not_share_it(small_npz, monkeypatch, mode, beforehand):
    def loaded(shape=None, outputs=6):
        net = common.build_mlp((8,), (36,), outputs)
        net[1].requires_grad_(False).weight.copy_(torch.eye(8, 36))
        return net

    shared = loaded()
    before = shared[-1].weight.clone()
    name, builder = "mlp" if mode == "in place of ours" else "mine", (lambda *_: shared) if beforehand else loaded
    if mode != "networks=":
        monkeypatch.setitem(common.NETWORKS, name, builder)
    networks = {name: builder} if mode == "networks=" else {}
    (record,) = activity_reg.run(f"{SMALL} --method ewc --network {name}", networks=networks)
    assert torch.load(f"results/weights/{record.name}.pt")["1.weight"].equal(torch.eye(8, 36))
    assert shared[-1].weight.equal(before) and type(shared[0]) is nn.Flatten


def test_our_builder_at_another_width_still_draws_xavier_s_weights(monkeypatch):
    monkeypatch.setitem(common.NETWORKS, "mine", partial(common.build_mlp, (100, 100)))
    assert build_method("finetune", network="mine").theta.equal(build_method("finetune").theta)


def make_concatenating_class(inputs):
    class Joins(Finetune):
        old = ()

        def begin(self, task):
            parts = [inputs(self, task), *self.old]
            x, y = (torch.cat(column) for column in zip(*parts, strict=True))
            return replace(task, x=x, y=y, permutation=None)

        def end(self, task):
            self.old = [*self.old, task.sample(20, self.rng)]

    return Joins


@pytest.mark.parametrize("raw", [lambda x: x, torch.Tensor.float], ids=["joined", "cast"])
def test_raw_bytes_among_floats_stop_the_run(raw):
    with pytest.raises(InputError, match="task.x holds raw bytes"):
        train(make_method(make_concatenating_class(lambda self, task: (raw(task.x), task.y)), setting="disjoint"))


@pytest.mark.parametrize(
    "change",
    [lambda x: x, torch.round, lambda x: (x - 0.4) / 0.3, lambda x: x + torch.randn_like(x), lambda x: 70.5 * x],
    ids=["as they are", "black and white", "standardised", "noisy", "large"],
)
def test_any_other_floats_pass(change):
    def inputs(self, task):
        x, y = task.sample(len(task.y), self.rng)
        return change(x), y

    assert len(train(make_method(make_concatenating_class(inputs), setting="disjoint", lr=1e-3)).matrix) == 3


@pytest.mark.parametrize(
    ("parent", "defaults", "flags", "steps"),
    [
        (Finetune, {"epochs": 3}, "", "3"),
        (Finetune, {"epochs": 3}, "--epochs 2", "2"),
        (Finetune, {"epochs": 3, "min_steps": 7}, "", "7"),
        (Finetune, {"epochs": 3}, "--set min_steps=5", "5"),
        (activity_reg.VCL, {"epochs": 3}, "", "3"),
        (type("Parent", (Finetune,), {"defaults": {"epochs": 4}}), {}, "", "4"),
    ],
)
def test_a_method_gets_the_epochs_that_it_sets(small_npz, parent, defaults, flags, steps):
    method_class = type("Mine", (parent,), {"defaults": defaults})
    (record,) = activity_reg.run(f"--data small.npz --method mine {flags}", {"mine": method_class})
    assert record.result.steps == [int(steps)] * 3


def test_steps_are_counted_as_they_are_taken_and_a_record_may_lack_them(small_npz):
    method_class = make_concatenating_class(lambda self, task: task.sample(10, self.rng))
    line = f"{SMALL} --method mine --batch-size 10 --setting disjoint"
    (record,) = activity_reg.run(line, {"mine": method_class})
    assert record.result.steps == [2, 6, 10] and "| 2 to 10 " in TABLE.read_text()
    path = Path(f"results/records/{record.name}.json")
    path.write_text(path.read_text().replace('"steps": [2, 6, 10], ', ""))
    assert activity_reg.run(f"{line} --report", {"mine": method_class})[0].result.steps == []
    assert "Steps" not in TABLE.read_text()


@pytest.mark.parametrize("extra", [torch.zeros(1), torch.zeros(1, 1), torch.zeros((), dtype=torch.double)])
def test_a_loss_may_change_its_shape_or_type_from_step_to_step(extra):
    class Sometimes(Finetune):
        def loss(self, x, y, task):
            return super().loss(x, y, task) + (extra if y[0] % 2 else 0)

    assert train(make_method(Sometimes)).matrix == train(make_method(Finetune)).matrix


@pytest.mark.parametrize(("part", "trains"), [(1, False), (1, True), (slice(None), False)])
def test_freezing_or_unfreezing_between_tasks_stops_with_a_hint(part, trains):
    class Switches(Finetune):
        def end(self, task):
            self.net[part].requires_grad_(trains)

    plain = build_method("finetune", SPLIT)
    plain.net[part].requires_grad_(not trains)
    with pytest.raises(InputError, match="override `descend` to zero its part"):
        train(Switches(plain.net, plain.tasks, SPLIT))


@pytest.mark.parametrize("changes", [{"momentum": 0.9}, {"optimizer": "adam", "lr": 1e-3}])
@pytest.mark.parametrize("parent", [Finetune, EWC])
def test_zeroing_its_gradient_holds_a_layer_still_on_some_tasks(parent, changes):
    class Rests(parent):
        def begin(self, task):
            self.resting = task.index == 1
            self.starts = [*getattr(self, "starts", []), self.net[1].weight.clone()]
            return super().begin(task)

        def descend(self, gradient):
            if self.resting:
                for part in self.unflatten(gradient)[:2]:
                    part.zero_()
            return super().descend(gradient)

    method = make_method(Rests, **changes)
    assert train(method).status == "ok"
    first, second, third = method.starts
    assert second.equal(third) and not first.equal(second) and not third.equal(method.net[1].weight)


class Largest(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.numbers = max(self.numbers, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_on_large_images_the_fisher_and_the_logits_need_about_as_much_memory_as_a_step():
    config = replace(SPLIT, network="cifar-cnn", batch_size=64, tasks=1)
    data = common.make_dataset(*make_arrays(2, (3, 224, 224), 1, 1).values())
    (task,) = common.make_tasks(config, [data], "meta")
    x, y = torch.empty(256, 3, 224, 224, device="meta"), task.y[:1].expand(256)
    with torch.device("meta"):
        method = EWC(common.make_network(config, [task]), [task], config)

    def largest(function, *arguments):
        with Largest() as seen:
            function(*arguments)
        return seen.numbers

    step = largest(method.step, x[:64], y[:64], method.begin(task))
    assert largest(common.compute_diagonal_fisher, method.net, task, x[:64], y[:64]) <= step
    assert largest(common.logits_of, method.net, x) <= step


class Mixed(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu"):
            return super().forward(x)


@pytest.mark.parametrize("method_class", [EWC, KFAC, activity_reg.GEM, activity_reg.LwF, activity_reg.SAR])
def test_each_kind_of_method_takes_a_network_in_mixed_precision(method_class):
    plain = build_method("finetune", SPLIT, epochs=4)
    assert train(method_class(Mixed(*plain.net), plain.tasks, plain.config)).accuracy > 0.9


class Centred(nn.Sequential):
    is_in_place = False

    def forward(self, x):
        return super().forward(x.sub_(0.5) if self.is_in_place else x - 0.5)


@pytest.mark.parametrize("name", ["ewc", "ewc-batch", "kfac", "gem", "lwf", "sar", "replay"])
def test_a_network_may_change_its_input_in_place(name):
    weights = []
    for is_in_place in (False, True):
        base = build_method(name, SPLIT, lam=3, fisher_labels="model")
        net = Centred(*base.net)
        net.is_in_place = is_in_place
        tasks = [replace(task, x=task.x / 255, x_test=task.x_test / 255) for task in base.tasks]  # as a table's floats
        method = type(base)(net, tasks, base.config)
        train(method)
        weights.append(method.theta)
    assert weights[0].equal(weights[1])


@pytest.mark.parametrize("hook", ["setup", "begin"])
@pytest.mark.parametrize("field", ["x", "x_test"])
def test_a_method_that_changes_its_data_in_place_affects_no_other_run(small_npz, hook, field):
    def erase(self, task=None):
        getattr(self.tasks[0], field)[:, :, :4] = 0
        return task

    (expected,) = activity_reg.run(f"{SMALL} --method finetune")
    baseline, _ = activity_reg.run(
        f"{SMALL} --method mine finetune", {"mine": type("Mine", (Finetune,), {hook: erase})}
    )
    assert replace(baseline.result, seconds=0) == replace(expected.result, seconds=0)


class SummedReplay(Finetune):
    def setup(self):
        self.memories = []

    def compute_replay_loss(self):
        return sum((nn.functional.cross_entropy(self.net(x), y) for x, y in self.memories), 0 * self.net[1].bias.sum())

    def loss(self, x, y, task):
        return super().loss(x, y, task) + self.compute_replay_loss()

    def end(self, task):
        self.memories.append(task.sample(20, self.rng))


class BackwardInLoss(SummedReplay):
    def loss(self, x, y, task):
        self.compute_replay_loss().backward()
        return Finetune.loss(self, x, y, task)


class BackwardInStep(SummedReplay):
    loss = Finetune.loss

    def step(self, x, y, task):
        self.compute_replay_loss().backward()
        super().step(x, y, task)


class LeftoverGradients(SummedReplay):
    """A plain loop's zero_grad() would discard both of these."""

    def step(self, x, y, task):
        super().step(x, y, task)
        self.net(x).square().sum().backward()

    def end(self, task):
        super().end(task)
        self.net(self.memories[-1][0]).sum().backward()


@pytest.mark.parametrize("method_class", [BackwardInLoss, BackwardInStep, LeftoverGradients])
def test_what_reaches_grad_during_a_step_trains(method_class):
    method, expected = make_method(method_class, setting="disjoint"), make_method(SummedReplay, setting="disjoint")
    train(method), train(expected)
    torch.testing.assert_close(method.theta, expected.theta)


def test_a_custom_optimizer_may_accumulate_gradients_across_steps():
    class Accumulating(Finetune):
        def step(self, x, y, task):
            self.net[-1].bias.sum().backward()
            accumulated.append(float(self.net[-1].bias.grad[0]))
            self.theta += 1e-3

    accumulated = []
    assert train(make_method(Accumulating, tasks=1)).steps == accumulated[-1:]


@pytest.mark.parametrize("part", [slice(None), slice(2, 3)], ids=["network", "one layer"])
def test_each_task_starts_in_training_mode(part):
    class Extracts(Finetune):
        def begin(self, task):
            modes.append([layer.training for layer in self.net])
            return task

        def end(self, task):
            self.net[part].eval()

    modes, base = [], build_method("finetune")
    frozen = [nn.BatchNorm1d(36).requires_grad_(False).train(mode) for mode in (False, True)]
    train(Extracts(nn.Sequential(nn.Flatten(), *frozen, nn.Linear(36, 6)), base.tasks, base.config))
    assert modes == [[True, False, True, True]] * 3


class BatchVote(nn.Sequential):
    """Keeps only the logits of the task that most of its batch is assigned to."""

    def forward(self, x):
        logits = super().forward(x)
        voted_task = (logits.argmax(1) // 2).mode().values
        return logits if self.training else logits.masked_fill(torch.arange(6) // 2 != voted_task, -1e9)


def test_a_single_head_network_cannot_read_the_task_from_its_test_batch():
    base = build_method("finetune", SPLIT, setting="disjoint", epochs=8)
    assert train(common.Expert(BatchVote(*base.net), base.tasks, base.config)).accuracy == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    "config", [replace(SPLIT, setting="disjoint", tasks=6), replace(SPLIT, split="permute", setting="joint")]
)
def test_batch_statistics_at_test_time_are_those_of_all_tasks(config):
    base = build_method("finetune", config, epochs=8)
    net = base.net.insert(2, nn.BatchNorm1d(100, track_running_stats=False))
    result = train(common.Expert(net, base.tasks, base.config))
    x, y = (torch.cat(parts) for parts in zip(*((t.permuted(t.x_test), t.y_test) for t in base.tasks), strict=True))
    assert result.accuracy == pytest.approx((net(x / 255).argmax(1) == y).float().mean()) and result.accuracy > 0.9


@pytest.mark.parametrize("make_layer", [nn.LogSoftmax, nn.Softmax, partial(nn.Flatten, end_dim=-1)])
def test_a_layer_under_vcl_never_sees_the_sample_axis(make_layer):
    layers = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), make_layer(1), nn.Linear(8, 6), make_layer(1))
    net, x = activity_reg.GaussianMLP(layers), torch.rand(5, 1, 6, 6)
    torch.testing.assert_close(net(x, (3,)), layers(x).expand(3, 5, 6), atol=0.03, rtol=0)


@pytest.mark.parametrize("columns", [slice(2, 4), slice(None)], ids=["of its head", "of all heads"])
def test_a_task_s_loss_takes_class_probabilities(columns):
    task, logits = build_method("finetune", SPLIT).tasks[1], torch.randn(4, 6)
    first, second = torch.tensor([[2, 3, 3, 2], [3, 3, 2, 2]])
    mixed = 0.3 * nn.functional.one_hot(first, 6) + 0.7 * nn.functional.one_hot(second, 6)
    expected = 0.3 * task.loss(logits, first) + 0.7 * task.loss(logits, second)
    torch.testing.assert_close(task.loss(logits, mixed[:, columns]), expected)


@pytest.mark.parametrize(
    ("make_memory", "expected"),
    [
        (lambda method: copy.deepcopy(method.net).requires_grad_(False), 14_406),
        (lambda method: [np.zeros((5, 7)), torch.zeros(3)], 38),
        (lambda method: deque([(torch.zeros(5, 7), 0)]), 35),
        (lambda method: SimpleNamespace(x=torch.zeros(5, 7), y=[1, 2, 3, 4, 5], method=method), 40),
        (lambda method: [torch.zeros(9)] * 2, 9),
        (lambda method: [method.net[1], *method.tasks], 0),
    ],
    ids=["frozen teacher", "arrays", "deque", "buffer object", "one tensor twice", "references"],
)
def test_the_memory_size_counts_what_is_stored(make_memory, expected):
    method = build_method("finetune")
    method.memory = make_memory(method)
    assert method.floats() == expected


def test_a_memory_that_cannot_be_counted_has_an_empty_cell(small_npz):
    activity_reg.run(f"{SMALL} --method mine finetune", {"mine": Drawing})
    finetune, mine = TABLE.read_text().splitlines()[-2:]
    assert "none" in finetune and "none" not in mine


@pytest.mark.parametrize("draw", [lambda: float(torch.rand(())), np.random.rand, random.random])
@pytest.mark.parametrize(
    "call",
    [lambda: activity_reg.run(f"{SMALL} --method sar"), lambda: train(build_method("sar"))],
    ids=["run", "train"],
)
def test_a_random_search_draws_as_it_would_without_the_runs(small_npz, draw, call):
    SPLIT.seed_all("search")
    expected = [draw(), draw()]
    SPLIT.seed_all("search")
    first = draw()
    call()
    assert [first, draw()] == expected


def test_the_seed_decides_what_a_builder_and_setup_draw_without_a_command(monkeypatch):
    monkeypatch.setitem(common.NETWORKS, "mine", Noisy)
    methods = []
    for caller_seed, seed in ((1, 0), (2, 0), (1, 1)):
        random.seed(caller_seed), np.random.seed(caller_seed)
        methods.append(make_method(Drawing, network="mine", seed=seed))
    first, same, other = ((method.theta.tolist(), method.weight) for method in methods)
    assert first == same and first[0] != other[0] and first[1] != other[1]


def test_a_backward_pass_in_predict_does_not_train():
    class InputGradient(Finetune):
        def predict(self, x, task):
            self.net(x.requires_grad_()).sum().backward()
            return super().predict(x.detach(), task)

    method, expected = make_method(InputGradient, detailed=True), make_method(Finetune, detailed=True)
    train(method), train(expected)
    assert method.theta.equal(expected.theta)
