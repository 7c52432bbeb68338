"""Each method's step against its equation, and the properties of the training loop."""

import copy
import functools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import METHODS, SMALL, SPLIT, build_method, learn_task, make_plan, train
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

import activity_reg
import common
import reg_shortcomings
from runs.storage import checkpoints


def sample_batch(task):
    return task.sample(16, np.random.default_rng(1))


def compute_nll(net, x, y, task):
    return -net(x)[:, task.head].log_softmax(1)[range(len(y)), y - task.head.start].mean()


def compute_kl(old, new, temperature=5):
    p, q = (old / temperature).softmax(1), (new / temperature).softmax(1)
    return (p * (p / q).log()).sum() / p.numel()


def flatten_tensors(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def assert_step(method, penalty, damping=1):
    """From weights that have moved, a step on the last task descends its loss plus penalty(net)."""
    task = method.begin(method.tasks[-1])
    torch.manual_seed(0)
    method.theta += 0.05 * torch.randn_like(method.theta)
    net, before, (x, y) = copy.deepcopy(method.net), method.theta.clone(), sample_batch(task)
    plain = flatten_tensors(torch.autograd.grad(compute_nll(net, x, y, task), net.parameters()))
    expected = flatten_tensors(torch.autograd.grad(compute_nll(net, x, y, task) + penalty(net), net.parameters()))
    assert (expected - plain).norm() > 0.01 * plain.norm()  # the penalty is not silently zero
    method.step(x, y, task)
    assert_close((before - method.theta) / method.config.lr, expected / damping, atol=2e-5, rtol=1e-3)


def learn_two_tasks(method):
    """Learn two tasks. Returns the network and the Fisher after each."""
    past = []
    for task in method.tasks[:2]:
        learn_task(method, task)
        x, y = task.sample(len(task.y), np.random.default_rng(0))
        past.append((copy.deepcopy(method.net), common.compute_diagonal_fisher(method.net, task, x, y)))
    return (
        [net for net, _ in past],
        [flatten_tensors(net.parameters()).detach() for net, _ in past],
        [f for _, f in past],
    )


@pytest.mark.parametrize("implicit", [False, True])
def test_ewc_is_one_quadratic_per_task(implicit):
    method = build_method("ewc", lam=5, fisher_samples=1000, implicit=implicit)
    _, optima, fishers = learn_two_tasks(method)

    def penalty(net):
        terms = (
            f * (flatten_tensors(net.parameters()) - optimum) ** 2 for f, optimum in zip(fishers, optima, strict=True)
        )
        return 5 / 2 * sum(terms).sum()

    assert_step(method, penalty, 1 + implicit * 0.05 * 5 * sum(fishers))
    assert method.floats() == 2 * len(method.theta)


def test_batch_ewc_squares_the_mean_gradient_and_has_no_half():
    method = build_method("ewc-batch", lam=50, fisher_samples=1000, implicit=False)
    nets, optima, _ = learn_two_tasks(method)
    means = []
    for net, task in zip(nets, method.tasks, strict=False):
        x, y = task.sample(len(task.y), np.random.default_rng(0))
        means.append(flatten_tensors(torch.autograd.grad(compute_nll(net, x, y, task), net.parameters())))

    def penalty(net):
        terms = (
            g**2 * (flatten_tensors(net.parameters()) - optimum) ** 2 for g, optimum in zip(means, optima, strict=True)
        )
        return 50 * sum(terms).sum()

    assert_step(method, penalty)


@pytest.mark.parametrize("experiment", ["table1", "noise"])
def test_batch_ewc_has_the_papers_lambda_and_the_plain_step(experiment):
    plan = make_plan(activity_reg, experiment, requested_methods=["ewc-batch"])
    config = plan.make_config("ewc-batch", plan.values[0])
    assert (config.lam, config.implicit, config.fisher_samples) == (100, False, 200)


@pytest.mark.parametrize("name", ["ewc", "si"])
def test_the_implicit_step_is_stable_where_the_plain_one_diverges(name):
    assert train(build_method(name, lam=1e6, implicit=False)).status == "diverged"
    assert train(build_method(name, lam=1e6)).status == "ok"


@pytest.mark.parametrize(("optimizer_name", "momentum"), [("sgd", 0), ("sgd", 0.9), ("adam", 0), ("adam", 0.5)])
def test_si_equals_a_literal_run(optimizer_name, momentum):
    lr = 0.02 if optimizer_name == "sgd" else 0.001  # Adam takes no implicit step, ever
    method = build_method(
        "si", lam=0.5, optimizer=optimizer_name, momentum=momentum, lr=lr, implicit=optimizer_name == "adam"
    )
    net, anchor, importance = copy.deepcopy(method.net), method.theta.clone(), 0
    for task in method.tasks:
        optimizer = torch.optim.SGD(net.parameters(), lr, momentum)
        if optimizer_name == "adam":
            optimizer = torch.optim.Adam(net.parameters(), lr, (momentum or 0.9, 0.999))
        path, order, sizes = 0, SMALL.make_rng("batches", task.index), [16] * 10 + [20]
        for chosen in (chosen for _ in range(2) for chosen in torch.tensor(order.permutation(180)).split(sizes)):
            before = flatten_tensors(net.parameters())
            loss = compute_nll(net, task.x[chosen].flatten(1)[:, task.permutation] / 255, task.y[chosen], task)
            gradient = flatten_tensors(torch.autograd.grad(loss, net.parameters(), retain_graph=True))
            optimizer.zero_grad()
            (loss + 0.5 * (importance * (before - anchor) ** 2).sum()).backward()
            optimizer.step()
            path = path - gradient * (flatten_tensors(net.parameters()) - before).detach()
        theta = flatten_tensors(net.parameters()).detach()
        importance = importance + path / ((theta - anchor) ** 2 + 0.1)
        importance, anchor = importance.clamp(min=0), theta
        learn_task(method, task)
    assert_close(method.theta, theta, atol=1e-4, rtol=1e-3)
    assert_close(method.importance, 2 * importance, atol=1e-4, rtol=1e-3)
    method._path.fill_(-1e6)  # a task on which every weight raised the loss
    method.end(task)
    assert not method.importance.any()


def test_kfac_penalty_is_the_kronecker_quadratic():
    method = build_method("kfac", network="bottleneck", lam=3)
    nets, _, _ = learn_two_tasks(method)

    def penalty(net):
        total = 0
        for i, (name, _, A, G) in enumerate(method.terms):
            new, old = net.get_submodule(name), nets[i // 3].get_submodule(name)
            delta = torch.cat([new.weight - old.weight, (new.bias - old.bias)[:, None]], 1).flatten()
            total = total + 3 / 2 * delta @ torch.kron(G, A) @ delta
        return total

    assert len(method.terms) == 6
    assert_step(method, penalty)
    x, y = sample_batch(task := method.tasks[2])
    assert_close(method.loss(x, y, task), compute_nll(method.net, x, y, task) + penalty(method.net))


@pytest.mark.parametrize("implicit", [False, True])
@pytest.mark.parametrize("zero", [0, torch.zeros(())])
@pytest.mark.parametrize("name", ["ewc", "ewc-batch", "si", "mean-imm", "mode-imm", "kfac"])
def test_a_penalty_of_zero_is_finetuning(name, zero, implicit, monkeypatch):
    monkeypatch.setattr(METHODS[name], "penalty", lambda self: zero)
    method, finetune = build_method(name, lam=50, implicit=implicit), build_method("finetune")
    assert train(method).matrix == train(finetune).matrix and method.theta.equal(finetune.theta)


class L1(common.EWC):
    def penalty(self):
        return (self.importance * (flatten_tensors(self.net.parameters()) - self.anchor).abs()).sum()


class Norm(common.EWC):
    def penalty(self):
        return (self.importance * (flatten_tensors(self.net.parameters()) - self.anchor)).norm()


@pytest.mark.parametrize(("method_class", "implicit"), [(L1, False), (L1, True), (Norm, False)])
def test_another_penalty_trains_as_in_a_plain_loop(method_class, implicit):
    """An L1 penalty has no curvature, so its implicit update is the plain one."""
    base = build_method("ewc", SPLIT, lam=2, implicit=implicit, fisher_samples=1000)
    method, plain = (method_class(copy.deepcopy(base.net), base.tasks, base.config) for _ in range(2))
    optimizer = torch.optim.SGD(plain.net.parameters(), SPLIT.lr)

    def step(x, y, task):
        optimizer.zero_grad()
        (task.loss(plain.net(x), y) + 2 * plain.penalty()).backward()
        optimizer.step()

    plain.step = step
    for learner in (method, plain, base):
        train(learner)
    assert_close(method.theta, plain.theta)
    assert (method.theta - base.theta).abs().max() > 1e-3


def test_the_implicit_update_of_a_penalty_without_a_hessian_stays_finite():
    base = build_method("ewc", SPLIT)
    assert train(Norm(base.net, base.tasks, base.config)).status == "ok"


def test_a_penalty_without_a_gradient_stops_the_run(monkeypatch):
    monkeypatch.setattr(common.EWC, "penalty", lambda self: (self.theta - self.anchor).abs().sum())
    with pytest.raises(common.InputError, match="self.theta is detached"):
        train(build_method("ewc"))


def test_the_penalty_is_equation_16():
    method = build_method("ewc", fisher_samples=1000)
    learn_task(method, task := method.tasks[0])
    fisher = common.compute_diagonal_fisher(method.net, task, *task.sample(1000, np.random.default_rng(0)))
    method.theta += (shift := torch.randn_like(method.theta))
    assert_close(method.penalty(), (fisher * shift**2).sum() / 2)


@pytest.mark.parametrize("name", ["mean-imm", "mode-imm"])
def test_imm_follows_equations_18_to_20(name):
    method = build_method(name, lam=20, fisher_samples=1000, implicit=False)
    _, (a, b), fishers = learn_two_tasks(method)
    sa, sb = (1 / (fisher + 1e-8) for fisher in fishers)
    if name == "mean-imm":
        mean = (a + b) / 2
        variance = (sa + (a - mean) ** 2) / 2 + (sb + (b - mean) ** 2) / 2
    else:
        variance = 1 / (0.5 / sa + 0.5 / sb)
        mean = variance * (0.5 * a / sa + 0.5 * b / sb)
    assert_step(method, lambda net: 20 / 2 * ((flatten_tensors(net.parameters()) - mean) ** 2 / variance).sum())


@pytest.mark.parametrize("config", [SMALL, SPLIT, replace(SPLIT, setting="disjoint")], ids=lambda c: c.setting)
@pytest.mark.parametrize("name", ["dar", "sar", "replay", "lwf"])
def test_activity_terms(name, config):
    method = build_method(name, config, lam=30)
    nets, _, _ = learn_two_tasks(method)
    method.rng = SimpleNamespace(integers=lambda n: 1)

    def term(net, i):
        task = method.tasks[i]
        x, y = task.sample(12, config.make_rng("memory", i))
        if name == "lwf":
            x, _ = sample_batch(method.tasks[2])
            return compute_kl(nets[1](x)[:, task.head].detach(), net(x)[:, task.head])
        if name == "replay":
            return compute_nll(net, x, y, task) / net(x)[:, task.head].shape[1]
        return compute_kl(nets[i](x)[:, task.head].detach(), net(x)[:, task.head])  # sliced before the softmax

    rehearsed = [1] if name == "sar" or (name == "lwf" and config.setting != "task-label") else [0, 1]
    if name == "lwf":
        method.config = replace(method.config, lam=300)
    assert_step(method, lambda net: method.config.lam * sum(term(net, i) for i in rehearsed))


def test_sar_draws_every_past_task_and_memory_batch_draws_afresh():
    method = build_method("sar", memory_batch=5)
    learn_two_tasks(method)
    assert 70 < sum(method.tasks_to_rehearse()[0][2] for _ in range(200)) < 130
    (x, targets, _), (again, _, _) = method.recall(method.memories[1]), method.recall(method.memories[1])
    assert len(x) == 5 and not x.equal(again)
    assert_close(targets, common.logits_of(method.net, x))


def test_gem_projects_against_each_memory_in_its_own_head():
    method = build_method("gem", SPLIT)
    learn_two_tasks(method)
    task, before, net = method.tasks[2], method.theta.clone(), copy.deepcopy(method.net)
    batches = [(*sample_batch(task), task), *((x, y, method.tasks[i]) for x, y, i in method.memories)]
    g, *past = (flatten_tensors(torch.autograd.grad(compute_nll(net, *b), net.parameters())) for b in batches)
    assert min(g @ other for other in past) < 0
    method.step(*batches[0])
    assert_close((before - method.theta) / 0.05, common.gem_project(g, torch.stack(past)), atol=1e-5, rtol=1e-3)


def test_the_expert_trains_each_sample_in_its_own_head():
    method = build_method("expert", SPLIT)
    (all_values,) = map(method.begin, method.get_stages())
    expected = sum(compute_nll(method.net, task.x / 255, task.y, task) for task in method.tasks) / 3
    assert_close(method.loss(all_values.x / 255, all_values.y, all_values), expected)


def test_vcl_kl_gradient_and_priors():
    method = build_method("vcl", SPLIT, lr=1e-3)
    learn_task(method, method.tasks[0])
    assert (method.net.log_variance[-1].weight[2:] == -6).all()  # the heads of later tasks wait
    prior = copy.deepcopy(method.net)
    with torch.no_grad():
        for layer in (prior.mean[-1], prior.log_variance[-1]):
            layer.weight[2:4] = layer.bias[2:4] = 0  # the new head starts from N(0, 1), the rest from the posterior
    method.begin(method.tasks[1])
    method.theta += 0.01 * torch.randn_like(method.theta)
    q, p = (
        Normal(flatten_tensors(n.mean.parameters()), (flatten_tensors(n.log_variance.parameters()) / 2).exp())
        for n in (method.net, prior)
    )
    assert_close(method.compute_kl_gradient(), method.gradient(kl_divergence(q, p).sum()), atol=1e-4, rtol=1e-3)


def test_vcl_starts_from_a_standard_normal_prior_and_divides_the_kl_by_n():
    method = build_method("vcl", lr=1e-3)
    task, taken = method.begin(method.tasks[0]), []
    assert not method._prior.any()
    method.descend, (x, y) = taken.append, sample_batch(task)
    torch.manual_seed(0)
    networks = method.net(x, (10,))
    assert len(networks.unique(dim=0)) == 10
    mean_nll = sum(F.cross_entropy(logits, y) for logits in networks) / 10
    expected = method.gradient(mean_nll) + method.compute_kl_gradient() / 180
    torch.manual_seed(0)
    method.step(x, y, task)
    assert_close(taken[0], expected)


@pytest.mark.parametrize(
    ("steps", "optimizer", "variance"),
    [(40 * 234, "", 1e-6), (40 * 234, "sgd", np.exp(-6)), (500, "", np.exp(-6))],  # Table 1 has 234 steps an epoch
)
def test_vcl_starts_at_its_paper_s_variance_if_the_first_task_can_widen_that(monkeypatch, steps, optimizer, variance):
    method = build_method("vcl", lr=1e-3, optimizer=optimizer)
    monkeypatch.setattr(common, "fit", lambda *_: range(1, steps + 1))
    method.begin(method.tasks[0])
    assert flatten_tensors(method.net.log_variance.parameters()).exp().tolist() == pytest.approx(
        [variance] * (len(method.theta) // 2), rel=1e-5
    )


def test_a_short_run_of_vcl_learns_its_second_task():
    config = replace(activity_reg.PERMUTED_MNIST, tasks=2, epochs=10, lr=1e-3, batch_size=64)
    tasks = common.make_tasks(config, [common.bundled("mnist", 640, 100)])
    assert min(train(activity_reg.VCL(common.make_network(config, tasks), tasks, config)).matrix[-1]) > 0.5


def test_local_reparameterisation_has_the_moments_of_sampled_weights():
    torch.manual_seed(0)
    net, x = activity_reg.GaussianMLP(torch.nn.Sequential(torch.nn.Linear(3, 2))), torch.randn(1, 3)
    (mean,), (std,) = net.mean, net.log_variance
    std.weight.data.normal_()
    weights, biases = (
        Normal(m, (s / 2).exp()).sample((50_000,)) for m, s in zip(mean.parameters(), std.parameters(), strict=True)
    )
    assert_close(
        torch.std_mean(net(x, (50_000,))[:, 0], 0), torch.std_mean(weights @ x[0] + biases, 0), atol=0.03, rtol=0.02
    )


def test_the_coreset_is_kept_out_of_training_and_fitted_by_a_copy_per_head():
    method = build_method("vcl-coreset", SPLIT, lr=1e-3)
    learn_task(method, method.tasks[0])
    rest = method.begin(method.tasks[1])
    assert len(rest.y) == 60 - 12 and len(torch.cat([rest.x, method.coresets[1][0]]).unique(dim=0)) == 60
    before = method.theta.clone()
    method.end(method.tasks[1])
    assert method.theta.equal(before) and [not c.theta.equal(before) for c in method._copies.values()] == [True, True]


def test_the_accuracy_split_multiplies_back():
    confusion = [[6, 2, 2, 0], [0, 8, 1, 1], [5, 0, 4, 1], [5, 0, 0, 5]]
    record = SimpleNamespace(result=common.Result(confusion=confusion, classes=[2, 2]))
    assert reg_shortcomings.get_accuracy_without_label(record) == pytest.approx(23 / 40)
    assert reg_shortcomings.get_task_prediction_accuracy(record) == pytest.approx(26 / 40)
    assert reg_shortcomings.get_within_task_accuracy(record) == pytest.approx(23 / 26)


def test_the_task_label_confines_the_loss_and_the_prediction():
    method = build_method("finetune", SPLIT, detailed=True, epochs=5)
    method.net[-1].bias.data[5] = 1000  # wins every prediction that may see it
    others, result = method.net[-1].weight[2:].clone(), common.Result()
    learn_task(method, method.tasks[0])
    common.evaluate(method, result, 1)
    assert method.net[-1].weight[2:].equal(others) and result.curve[0][1] == 1
    assert [row[5] for row in result.confusion] == [10] * 6


def test_one_head_is_also_scored_among_each_task_s_own_logits():
    method = build_method("finetune", SPLIT, setting="disjoint", detailed=True, epochs=5)
    result = train(method)
    expected = []
    for t, task in enumerate(method.tasks):
        logits = method.net(task.x_test / 255)[:, 2 * t : 2 * t + 2]
        expected.append(float((logits.argmax(1) + 2 * t == task.y_test).float().mean()))
    assert result.with_label == pytest.approx(expected) and result.with_label[0] > result.matrix[-1][0] + 0.3
    assert np.all(np.array(result.curve_with_label) >= result.curve)
    assert result.curve_with_label[-1] == [3, *result.with_label]
    assert not train(build_method("finetune", SPLIT, detailed=True)).with_label


def test_a_detailed_run_is_scored_every_epoch_and_just_after_a_switch():
    result = train(build_method("finetune", tasks=2, detailed=True))  # 11 steps an epoch
    assert [point[0] for point in result.curve] == pytest.approx([0, 0.5, 1, 1 + 3 / 22, 1 + 10 / 22, 1.5, 2], abs=1e-6)
    assert result.matrix == train(build_method("finetune", tasks=2)).matrix


@pytest.mark.parametrize("name", [name for name in METHODS if name not in ("finetune", "lwf")])
def test_every_method_keeps_real_digits_that_finetuning_forgets(name):
    assert compute_first_task_accuracy(name) > compute_first_task_accuracy("finetune") + 0.07


def test_lwf_keeps_answers_that_finetuning_changes():
    """On the new task's inputs, which is all that it promises."""

    def drift(name):
        method = build_method(name, SPLIT, lam=300, epochs=10)
        first, second, _ = method.tasks
        learn_task(method, first)
        before = common.logits_of(method.net, second.x / 255)[:, first.head]
        learn_task(method, second)
        return compute_kl(before, common.logits_of(method.net, second.x / 255)[:, first.head])

    assert drift("lwf") < drift("finetune") / 5


@functools.cache
def compute_first_task_accuracy(name):
    """Digits 0 to 4 and then 5 to 9, on the same five outputs. The λ are strong, to show within a few steps."""
    strong = {"ewc": 1000, "ewc-batch": 1e6, "si": 200, "kfac": 3, "mean-imm": 1000, "mode-imm": 1000, "replay": 5}
    lam = strong.get(name, 30)
    config = replace(SPLIT, setting="joint", tasks=2, epochs=8, batch_size=32, memory=50, fisher_samples=200, lam=lam)
    config = replace(config, lr=METHODS[name].defaults.get("lr", 0.05))
    tasks = common.make_tasks(config, [common.make_dataset(*DIGITS)])
    return train(METHODS[name](common.make_network(config, tasks), tasks, config)).matrix[-1][0]


DIGITS = [part.numpy() for part in vars(common.bundled("mnist", 1000, 200)).values() if torch.is_tensor(part)]


def test_methods_are_paired_and_a_run_does_not_depend_on_earlier_ones():
    first = train(build_method("sar"))
    torch.manual_seed(123)
    others = [build_method(name) for name in ("gem", "dar", "ewc", "sar")]
    assert all(train(method).matrix[0] == first.matrix[0] for method in others)
    assert others[0].memories[2][0].equal(others[1].memories[2][0])
    again, other_seed = build_method("sar"), build_method("sar", seed=1)
    assert train(again).curve == first.curve and again.theta.equal(others[3].theta)
    assert not other_seed.tasks[0].permutation.equal(again.tasks[0].permutation)
    assert not other_seed.theta.equal(build_method("sar").theta)


@pytest.mark.parametrize("name", [*(name for name in METHODS if name != "expert"), "dropout"])
def test_a_resumed_run_equals_an_uninterrupted_one(name, tmp_path, monkeypatch, capsys):
    options = {"network": "cifar-cnn", "shape": (10, 10), "epochs": 1} if name == "dropout" else {}
    options |= {"memory_batch": 5, "momentum": 0.5, "lr": 0.01, "fisher_labels": "model"}
    name, checkpoint, save = name.replace("dropout", "sar"), tmp_path / "run.pt", checkpoints.save_tensors
    whole = build_method(name, SPLIT, **options)
    expected = train(whole)

    def stop_after_two(path, tensors):
        save(path, tensors)
        if len(tensors["result"]["matrix"]) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "save_tensors", stop_after_two)
    with pytest.raises(KeyboardInterrupt):
        checkpoints.train_with_checkpoints(build_method(name, SPLIT, **options), None, checkpoint, {"disable": True})
    resumed, so_far = checkpoints.resume_method(lambda: build_method(name, SPLIT, **options), checkpoint)
    result = checkpoints.train_with_checkpoints(resumed, so_far, checkpoint, {"disable": True})
    assert "after task 2" in capsys.readouterr().out
    assert resumed.theta.equal(whole.theta) and replace(result, seconds=0) == replace(expected, seconds=0)


@pytest.mark.parametrize("name", ["ewc", "si", "sar"])
def test_a_step_does_the_same_work_late_as_early(name):
    def operations(count):
        method = build_method(name, tasks=count)
        for task in method.tasks[:-1]:
            method.end(method.begin(task))
        task = method.begin(method.tasks[-1])
        with Operations() as seen:
            method.step(*sample_batch(task), task)
        return seen.shapes

    assert operations(2) == operations(30)


class Operations(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.shapes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.shapes.append(getattr(result, "shape", None))
        return result


def test_descend_is_torchs_sgd_with_momentum():
    method = build_method("finetune", momentum=0.9)
    net, task = copy.deepcopy(method.net), method.tasks[0]
    optimizer, (x, y) = torch.optim.SGD(net.parameters(), 0.05, 0.9), sample_batch(task)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
        method.step(x, y, task)
    assert_close(method.theta, flatten_tensors(net.parameters()))


@pytest.mark.parametrize(
    ("samples", "size", "expected"),
    [(136, 64, [64, 72]), (159, 64, [64, 95]), (160, 64, [64, 64, 32]), (8, 64, [8]), (128, 64, [64, 64])]
    + [(5, 2, [2, 3]), (3, 1, [1, 1, 1])],
)
def test_a_remainder_of_under_half_a_batch_joins_the_one_before(samples, size, expected):
    method, batches = build_method("finetune", batch_size=size, epochs=1), []
    method.step = lambda x, y, task: batches.append(y)
    task = replace(method.tasks[0], x=method.tasks[0].x[:samples], y=torch.arange(samples))
    assert list(common.fit(method, task))[-1] == len(expected)
    assert [len(y) for y in batches] == expected and torch.cat(batches).sort().values.equal(task.y)


@pytest.mark.parametrize("name", METHODS)
def test_every_method_takes_adam_and_momentum(name):
    other = "sgd" if name.startswith("vcl") else "adam"
    methods = [
        build_method(name, SPLIT, lr=0.003, **option) for option in ({}, {"optimizer": other}, {"momentum": 0.5})
    ]
    assert all(train(method).status == "ok" for method in methods)
    assert len(torch.stack([method.theta for method in methods]).unique(dim=0)) == 3
