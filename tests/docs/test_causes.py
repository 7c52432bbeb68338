"""Each check in docs/causes.py measures what it says it does."""

import re
from dataclasses import replace
from functools import partial

import causes
import torch
from conftest import SPLIT, build_method, learn_task, make_arrays

import activity_reg
import common

NOISY = replace(SPLIT, label_noise=0.3)
DATA = common.make_dataset(*make_arrays().values())


def train_on_noise(method_class):
    tasks = common.make_tasks(NOISY, [DATA])
    method = method_class(common.make_network(NOISY, tasks), tasks, NOISY)
    for task in tasks:
        learn_task(method, task)
    return method


def test_gem_without_a_margin_is_gem_with_a_margin_of_zero(monkeypatch):
    variant = train_on_noise(causes.GEMWithoutMargin)
    assert not variant.theta.equal(train_on_noise(activity_reg.GEM).theta)
    monkeypatch.setattr(common, "gem_project", partial(common.gem_project, margin=0))
    assert variant.theta.equal(train_on_noise(activity_reg.GEM).theta)


def test_the_size_of_the_fisher_is_its_trace_after_the_first_task():
    ewc = build_method("ewc", NOISY)
    ewc.rng = NOISY.make_rng("method", 0)
    learn_task(ewc, ewc.tasks[0])
    assert causes.compute_fisher_trace(NOISY, DATA) == float(ewc.importance.sum()) > 0


def test_each_stored_sample_is_counted_by_what_became_of_its_answer():
    old, new, labels = torch.tensor(
        [[1, 1, 0]] * 4 + [[1, 0, 0]] * 3 + [[1, 2, 0]] * 2 + [[0, 2, 0]] + [[0, 0, 0]] * 5
    ).T
    assert list(causes.count_changed_predictions(old, new, labels).values()) == [9, 4, 3, 2, 6, 1]


def test_the_old_answers_are_those_of_the_run_whose_weights_are_read(no_figures, capsys):
    """With one task, the final weights are the old ones, so no answer may change."""
    causes.print_predictions("--method gem-no-margin dar --quick --tasks 1 --epochs 1")
    lines = re.findall(r"summed over the seeds: (.*)", capsys.readouterr().out)
    wrong, same, to_label, to_other, right, corrupted = map(int, re.findall(r"\d+", lines[0]))
    assert lines == [lines[0]] * 2 and wrong == same > 20 and wrong + right == 200
    assert to_label == to_other == corrupted == 0


def test_only_long_training_memorises_wrong_labels():
    short, long = (causes.compute_memorised_share(replace(NOISY, epochs=epochs, lr=0.1), DATA) for epochs in (3, 400))
    assert short < 0.3 and long > 0.7
