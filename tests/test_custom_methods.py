"""A user's methods and networks train rightly, or stop with the cause."""

import copy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import METHODS, SMALL, SPLIT, make_arrays, train
from torch import nn
from torch.nn.utils import prune

import activity_reg
import common
from activity_reg import SAR
from common import EWC, SI, Config, Expert, Finetune, InputError
from reg_shortcomings import KFAC


def test_a_subclass_takes_its_parent_s_lambda_and_any_setting_that_it_reads(no_figures):
    class Same(SAR):
        pass

    class Decay(Finetune):
        def loss(self, x, y, task):
            return super().loss(x, y, task) + self.config.lam * self.net[1].weight.square().sum()

    tiny = "--quick --tasks 2 --epochs 1 --method"
    sar, same = activity_reg.run(f"{tiny} sar same", {"same": Same})
    assert same.config.lam == sar.config.lam == 100 and same.result.matrix == sar.result.matrix
    (decay,) = activity_reg.run(f"{tiny} decay --lambda 0.003", {"decay": Decay})
    assert (decay.config.lam, decay.uses) == (0.003, ["lam"])


def test_a_user_s_method_is_never_shown_or_judged_as_ours(no_figures):
    line = "--tasks 2 --epochs 1 --batch-size 20000 --network linear --method sar ewc"
    activity_reg.run(line, {"sar": type("Mine", (Finetune,), {})})
    table, claims = (Path("results/activity_reg/table1", name).read_text() for name in ("table.md", "claims.md"))
    assert "| SAR (edited)" in table and "0.948" not in table
    assert [line.split("|")[2].strip() for line in claims.splitlines() if "observed" in line] == [
        "SAR (edited) beats EWC"
    ]
    activity_reg.run(f"{line} --report")
    assert "other code: SAR (edited)." in Path("results/activity_reg/table1/table.md").read_text()


# ------------------------------------------------ How it trains -------------------------------------------------------


def make_method_arguments(config=SPLIT):
    tasks = common.make_tasks(config, [common.make_dataset(*make_arrays().values())])
    return common.make_network(config, tasks), tasks, config


@pytest.mark.parametrize("loosen", [lambda m: Finetune(m.net, m.tasks, m.config), lambda m: m.net.double().float()])
def test_weights_that_come_loose_before_training_still_train(loosen):
    plain, method = SI(*make_method_arguments()), SI(*make_method_arguments())
    loosen(method)
    assert train(method).matrix == train(plain).matrix and method.net[1].weight.equal(plain.net[1].weight)


@pytest.mark.parametrize("hook", ["begin", "end"])
def test_weights_that_come_loose_between_tasks_still_train(hook):
    def trained_with(change):
        def between(self, task):
            for p in self.net.parameters():
                change(p, p.abs() > 0.05)
            return task

        method = type("Masked", (Finetune,), {hook: between})(*make_method_arguments())
        train(method)
        return method.net[1].weight

    assert trained_with(lambda p, mask: setattr(p, "data", p.data * mask)).equal(
        trained_with(lambda p, mask: p.data.mul_(mask))
    )


def replace_data(method):
    method.net[1].weight.data = method.net[1].weight.data.clone()


@pytest.mark.parametrize(
    ("hook", "change", "cause"),
    [
        ("loss", replace_data, "in place.*flatten_parameters"),
        ("end", lambda m: m.net.double(), "float64 on cpu, but theta"),
        ("end", lambda m: m.net[1].requires_grad_(False), "requires_grad=False"),
        ("end", lambda m: m.net.__setitem__(-1, nn.Linear(100, 6)), "never trains"),
    ],
)
def test_what_cannot_follow_theta_stops_with_the_cause(hook, change, cause):
    def changed(self, *arguments):
        change(self)
        return getattr(Finetune, hook)(self, *arguments)

    with pytest.raises(InputError, match=cause):
        train(type("Changing", (Finetune,), {hook: changed})(*make_method_arguments()))


ELSEWHERE = nn.Linear(6, 6)
HELD = {  # what the method makes in `setup`, and how its loss uses that
    "a layer": (lambda: nn.Linear(6, 6), lambda held, z: held(z)),
    "layers in a dict": (lambda: {0: [nn.Linear(6, 6)]}, lambda held, z: held[0][0](z)),
    "a parameter": (lambda: nn.Parameter(torch.ones(6)), lambda held, z: held * z),
    "a tensor": (lambda: torch.ones(6, requires_grad=True), lambda held, z: held * z),
    "a global layer": (lambda: None, lambda held, z: ELSEWHERE(z)),
}


def make_holder_class(make, use):
    class Holds(Finetune):
        def setup(self):
            self.held = make()

        def loss(self, x, y, task):
            return task.loss(use(self.held, self.net(x.requires_grad_())), y)

    return Holds


@pytest.mark.parametrize(("make", "use"), HELD.values(), ids=HELD)
def test_a_weight_that_the_optimizer_never_sees_stops_the_run(make, use):
    with pytest.raises(InputError, match="never trains. Put its layer in the network .* or freeze it"):
        train(make_holder_class(make, use)(*make_method_arguments()))


def test_a_weight_outside_theta_may_be_frozen_unused_or_trained_by_the_method():
    make, use = HELD["a layer"]

    class TrainsIt(make_holder_class(make, use)):
        def step(self, x, y, task):
            super().step(x, y, task)
            (gradient,) = torch.autograd.grad(self.loss(x, y, task), self.held.bias)
            self.held.bias.data -= gradient
            self.held.weight.data *= 0.999

    for method_class in (
        TrainsIt,
        make_holder_class(lambda: make().requires_grad_(False), use),
        make_holder_class(make, lambda held, z: z),
    ):
        assert train(method_class(*make_method_arguments())).status == "ok"


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_a_step_may_change_the_rate_and_the_momentum_as_a_scheduler_does(optimizer):
    net, (task, *_), config = make_method_arguments(replace(SPLIT, optimizer=optimizer.__name__.lower(), momentum=0.9))
    plain = copy.deepcopy(net)
    method, reference_optimizer = Finetune(net, [task], config), optimizer(plain.parameters())
    x, y = task.sample(16, method.rng)
    for lr, momentum in ((0, 0.9), (0.01, 0.9), (0.001, 0.5), (0.02, 0.8)):
        method.config = replace(method.config, lr=lr, momentum=momentum)
        assert method.descend(method.gradient(method.loss(x, y, task))).isfinite().all()
        reference_optimizer.param_groups[0].update(lr=lr, momentum=momentum, betas=(momentum, 0.999))
        reference_optimizer.zero_grad()
        task.loss(plain(x), y).backward()
        reference_optimizer.step()
    torch.testing.assert_close(net.state_dict(), plain.state_dict())


def test_the_implicit_step_follows_a_lambda_that_changes_within_a_task():
    class Growing(EWC):
        def step(self, x, y, task):
            super().step(x, y, task)
            self.config = replace(self.config, lam=min(1e8, 10 * self.config.lam))

    assert train(Growing(*make_method_arguments(replace(SPLIT, lam=1e-7, epochs=3)))).status == "ok"


class Modes(nn.Dropout):
    """Notes its mode whenever it is given test images, which are all above 1 here."""

    seen = set()

    def forward(self, x):
        if x.min() > 1:
            self.seen.add(self.training)
        return super().forward(x)


class Averaged(Finetune):
    def setup(self):
        self.copies = {"slow": [copy.deepcopy(self.net)]}

    def predict(self, x, task):
        return (self.net(x) + self.copies["slow"][0](x)).detach()


@pytest.mark.parametrize("method_class", [*METHODS.values(), Averaged])
def test_whatever_is_scored_is_in_evaluation_mode(method_class, monkeypatch):
    monkeypatch.setattr(Modes, "seen", set())
    _, tasks, config = make_method_arguments(replace(SPLIT, epochs=1))
    net = nn.Sequential(nn.Flatten(), Modes(), nn.Linear(36, 6))
    train(method_class(net, [replace(task, x_test=task.x_test + 2.0) for task in tasks], config))
    assert Modes.seen == {False} and net.training


class TwoLayers(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.body, self.head, self.spare, self.run = nn.Linear(36, 6), nn.Linear(6, 6), nn.Linear(6, 6), forward

    def forward(self, x):
        return self.run(self, self.body(x.flatten(1)).tanh())


def build_tied_network():
    net = TwoLayers(lambda net, h: net.head(net.spare(h)))
    net.spare.weight = net.head.weight
    return net


def build_doubled_network():
    net = TwoLayers(lambda net, h: net.head(h))
    net.head.forward = lambda h, forward=net.head.forward: 2 * forward(h)
    return net


@pytest.mark.parametrize(
    "make",
    [
        lambda: TwoLayers(lambda net, h: nn.functional.linear(h, net.head.weight)),
        lambda: TwoLayers(lambda net, h: net.head.forward(h)),
        lambda: TwoLayers(lambda net, h: net.head(h) / net.head.weight.norm(dim=1)),
        lambda: TwoLayers(lambda net, h: net.head(h) + net.head.bias),
        build_tied_network,
        build_doubled_network,
    ],
)
def test_kfac_refuses_a_weight_that_is_used_outside_its_layer_s_one_call(make):
    with pytest.raises(InputError, match='"head": its weights are also used outside'):
        KFAC(make(), *make_method_arguments()[1:])


def test_kfac_takes_a_network_that_calls_each_layer_at_most_once():
    net = TwoLayers(lambda net, h: h + net.head(h))
    assert train(KFAC(net, *make_method_arguments(replace(SPLIT, epochs=20, lr=0.2))[1:])).accuracy > 0.9


def test_a_step_of_the_user_s_own_may_leave_theta_aside():
    class ByHand(Finetune):
        def step(self, x, y, task):
            gradient = self.gradient(self.loss(x, y, task))
            for p, g in zip(self.net.parameters(), self.unflatten(gradient), strict=True):
                p.data = p.data - self.config.lr * g

    method, plain = ByHand(*make_method_arguments()), Finetune(*make_method_arguments())
    train(method), train(plain)
    torch.testing.assert_close(method.theta, plain.theta)


@pytest.mark.parametrize("name", ["sar", "gem", "lwf", "replay"])
def test_tasks_in_another_order_keep_their_heads(name):
    net, tasks, config = make_method_arguments(replace(SPLIT, lam=30))
    method = METHODS[name](net, tasks[::-1], config)
    train(method)
    if name == "lwf":
        assert method._heads == [tasks[2].head, tasks[1].head]
    else:
        assert [method.recall(memory)[2].head for memory in method.memories] == [task.head for task in tasks[::-1]]
    joined = METHODS[name](net, [tasks[2], replace(tasks[0], index=2)], config)
    assert [task.index for task in joined.tasks] == [0, 1]


@pytest.mark.parametrize(
    "typo",
    [
        {"setting": "task_label"},
        {"split": "class"},
        {"score_on": "val"},
        {"optimizer": "Adam"},
        {"class_order": "random"},
    ]
    + [{"fisher_labels": "empirical"}, {"label_noise": 20}, {"lr": -1}, {"network": "cnn"}],
)
def test_every_choice_is_validated(typo):
    with pytest.raises(InputError, match=next(iter(typo))):
        make_method_arguments(Config(**typo))


def test_batch_norm_trains_with_one_sample_over_and_explains_what_it_cannot_do():
    def method(**options):
        net = nn.Sequential(nn.Flatten(), nn.Linear(36, 6), nn.BatchNorm1d(6, **options))
        return EWC(net, make_method_arguments(SMALL)[1], replace(SMALL, batch_size=179))

    assert train(method()).status == "ok"
    with pytest.raises(InputError, match="track_running_stats=True"):
        train(method(track_running_stats=False))


class Wrapped(nn.Linear):
    def __init__(self, wrap, outputs=6):
        super().__init__(36, outputs)
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(super().forward(x.flatten(1)))


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (Wrapped(lambda z: (z, z)), "returns a tuple"),
        (Wrapped(lambda z: {"logits": z}), "returns a dict"),
        (Wrapped(lambda z: z[:, :, None]), "row of 2 logits"),
        (Wrapped(lambda z: z, 4), "row of 6 logits"),
    ],
)
def test_outputs_that_are_not_the_logits_are_refused_before_a_step(net, cause):
    method = SAR(net, *make_method_arguments()[1:])
    method.step = None
    with pytest.raises(InputError, match=cause):
        train(method)


@pytest.mark.parametrize("name", [name for name in METHODS if not name.startswith(("vcl", "kfac"))])
def test_spare_logits_and_pruned_layers_train(name):
    net = nn.Sequential(nn.Flatten(), prune.random_unstructured(nn.Linear(36, 9), "weight", 0.2))
    assert train(METHODS[name](net, *make_method_arguments(replace(SPLIT, epochs=8, lr=0.1))[1:])).accuracy > 0.8


@pytest.mark.parametrize(
    ("layer", "cause"),
    [(nn.Conv2d(1, 1, 3, padding="same"), 'padding is "same"'), (prune.identity(nn.Linear(6, 6), "bias"), "pruning")],
)
def test_kfac_reports_why_it_refuses(layer, cause):
    with pytest.raises(InputError, match=cause):
        KFAC(nn.Sequential(layer, nn.Flatten(), nn.Linear(36, 6)), *make_method_arguments()[1:])


def test_the_expert_ignores_spare_logits():
    method, narrow = (
        Expert(Wrapped(wrap, 9), *make_method_arguments()[1:]) for wrap in (lambda z: z, lambda z: z[:, :6])
    )
    narrow.theta.copy_(method.theta)
    assert train(method).matrix == train(narrow).matrix
