"""A user's network trains as it would in a plain loop, or stops with the cause."""

import copy
import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import METHODS, SPLIT, get_exit_message, make_arrays, read_csv_rows, read_records, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import activity_reg
import common
from common import EWC, Finetune, InputError

SMALL = "--data small.npz --epochs 3 --batch-size 16 --network mine"


def build_plain_network(shape=None, outputs=6):
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 16), nn.ReLU(), nn.Linear(16, outputs))


def run_script(build, flags="--method sar"):
    return activity_reg.run(f"{SMALL} {flags}", networks={"mine": build})[0]


def make_test_tasks(config=SPLIT, **options):
    return common.make_tasks(config, [common.make_dataset(*make_arrays(**options).values())])


def add_checkpointing(net, layer):
    forward = layer.forward
    layer.forward = lambda x: checkpoint(forward, x, use_reentrant=False)
    return net


def add_hook(net):
    last = net[3]
    last.register_forward_hook(lambda _, inputs, output: nn.functional.linear(inputs[0], last.weight, last.bias))
    return net


WRAPS = {
    "the network": lambda net: add_checkpointing(net, net),
    "a layer": lambda net: add_checkpointing(net, net[1]),
    "a hook": add_hook,
}


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_a_wrapped_forward_trains_as_the_bare_one_does(run_cli, wrap):
    for method in ("--method sar", "--method ewc"):
        assert (
            run_script(lambda *_: wrap(build_plain_network()), method).result.curve
            == run_script(build_plain_network, method).result.curve
        )


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_where_it_must_be_copied_it_stops_before_any_training(run_cli, trained_configs, wrap):
    made_beforehand = wrap(build_plain_network())
    for build, method in ((lambda *_: made_beforehand, "sar"), (lambda *_: wrap(build_plain_network()), "lwf")):
        with pytest.raises(InputError, match="copy calls the original"):
            run_script(build, f"--method finetune {method}")
    with pytest.raises(InputError, match="VCL cannot sample"):
        run_script(lambda *_: wrap(build_plain_network()), "--method finetune vcl")
    assert not trained_configs


class LowRank(nn.Linear):
    """A frozen layer with a trainable update, which evaluation mode folds into the weights."""

    def __init__(self, folds=True):
        super().__init__(36, 6)
        self.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(4, 36) / 6), nn.Parameter(torch.zeros(6, 4))
        self.folds, self.folded = folds, False

    def train(self, mode=True):
        if self.folds and self.folded == mode:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).data
            self.folded = not mode
        return super().train(mode)

    def forward(self, x):
        x = x.flatten(1)
        return super().forward(x) if self.folded else super().forward(x) + x @ self.down.T @ self.up.T


@pytest.mark.parametrize("name", ["finetune", "ewc", "sar", "lwf"])
@pytest.mark.parametrize("mode", [True, False])
def test_a_layer_that_works_in_train_gives_what_its_plain_form_does(name, mode):
    methods = []
    for folds in (True, False):
        torch.manual_seed(0)
        methods.append(
            METHODS[name](nn.Sequential(LowRank(folds)).train(mode), make_test_tasks(), replace(SPLIT, lam=50))
        )
        train(methods[-1])
    torch.testing.assert_close(methods[0].theta, methods[1].theta)
    assert methods[0].net[0].up.any()


@pytest.mark.parametrize("whole", [True, False])
def test_what_is_frozen_and_in_evaluation_mode_stays_so_and_the_rest_trains(whole):
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.BatchNorm1d(8, affine=False), nn.Dropout())
    head = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 6))
    net = nn.Sequential(backbone.requires_grad_(False).eval(), head.eval())
    before = copy.deepcopy(backbone.state_dict())
    train(EWC(net.eval() if whole else net, make_test_tasks(), SPLIT))
    torch.testing.assert_close(backbone.state_dict(), before)
    assert not any(layer.training for layer in backbone.modules()) and head[0].running_mean.any()


class ByItsBatch(nn.Module):
    def forward(self, x):
        return (x - x.mean(0)) / (x.std(0) + 1e-3)


@pytest.mark.parametrize("norm", [lambda: nn.BatchNorm1d(16, track_running_stats=False), ByItsBatch])
def test_a_score_does_not_depend_on_the_order_of_the_test_set(norm):
    config = replace(SPLIT, tasks=1, epochs=5)
    (task,) = make_test_tasks(
        config, classes=5, test=205
    )  # 1,025: cut into whole batches, one sample would be left over
    order = task.y_test.argsort()
    for test in (task, replace(task, x_test=task.x_test[order], y_test=task.y_test[order])):
        torch.manual_seed(0)
        assert train(Finetune(build_plain_network().insert(2, norm()), [test], config)).accuracy > 0.98


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def raise_error(error):
    raise error


@pytest.mark.parametrize(
    "error", [AssertionError("224 only"), KeyError("224 only"), type("Mine", (Exception,), {})(224)]
)
def test_an_exception_of_its_own_gives_the_plain_message(run_cli, error):
    for build in (
        lambda *_: build_plain_network().append(Applies(lambda x: raise_error(error))),
        lambda *_: raise_error(error),
    ):
        with pytest.raises(InputError, match=r"fails on a batch of the shape \(8, 1, 6, 6\).*224"):
            run_script(build)


@pytest.mark.parametrize("cut", [torch.detach, torch.round, lambda x: 0 * x, lambda x: x.detach().requires_grad_()])
def test_a_network_that_no_gradient_reaches_gives_no_result(run_cli, cut):
    with pytest.raises(InputError, match="No gradient reaches"):
        run_script(lambda *_: build_plain_network().append(Applies(cut)))
    with pytest.raises(InputError, match="No gradient reaches"):
        train(
            Finetune(build_plain_network().insert(2, nn.BatchNorm1d(16)).append(Applies(cut)), make_test_tasks(), SPLIT)
        )
    assert not read_records()


def test_a_method_that_moves_no_weight_stops_unless_it_answers_in_its_own_way(run_cli):
    class Idle(Finetune):
        def step(self, x, y, task):
            pass

    class NearestMean(Idle):
        def setup(self):
            self.means = torch.zeros(6, 36)

        def end(self, task):
            for label in task.y.unique():
                self.means[label] = task.x[task.y == label].flatten(1).float().mean(0) / 255

        def predict(self, x, task):
            return -torch.cdist(x.flatten(1), self.means)

    assert "No gradient reaches" in get_exit_message(
        lambda flags: run_cli(*flags, methods={"idle": Idle}), "--method", "idle"
    )
    assert float(run_cli("--method", "mean", methods={"mean": NearestMean})[0]["accuracy"]) == 1
    assert read_records()[0].result.losses == [[None, None]] * 3  # its network's outputs are not its answers


@pytest.mark.parametrize("flags", ["--method sar", "--method ewc"])
def test_a_reentrant_checkpoint_trains_as_the_plain_network_does(run_cli, flags):
    def build(shape, outputs):
        net = build_plain_network()
        net[3].forward = functools.partial(checkpoint, net[3].forward, use_reentrant=True)
        return net

    assert run_script(build, flags).result.curve == run_script(build_plain_network, flags).result.curve


def build_dead_network(shape, outputs):
    net = build_plain_network()
    nn.init.constant_(net[1].bias, -100)
    return net


def test_a_collapsed_network_reports_so_in_its_row_and_is_never_chosen(run_cli):
    record = run_script(build_dead_network)
    assert (record.result.status, record.result.accuracy) == ("collapsed", 0.5)
    assert "0.500 (1 of 1 collapsed)" in Path("results/activity_reg/custom/table.md").read_text()
    assert read_csv_rows("results/activity_reg/custom")[0]["status"] == "collapsed"
    with pytest.raises(InputError, match="every value diverged or collapsed"):
        run_script(build_dead_network, "--method sar --tune 1 2")


def test_forgetting_all_but_the_last_class_is_no_collapse():
    config = replace(SPLIT, setting="disjoint", tasks=6, epochs=10)
    result = train(Finetune(build_plain_network(), make_test_tasks(config), config))
    assert result.status == "ok" and np.array_equal(result.matrix[-1], [0, 0, 0, 0, 0, 1])
