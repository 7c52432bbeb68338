"""The benchmarks for what the first paper argues in §4.2, §6 and Appendix A."""

import itertools
from dataclasses import replace

import pytest
import torch
from conftest import train

import common
import reg_shortcomings as rs


def test_partly_disjoint_tasks_share_two_classes_and_no_sample():
    datasets = [rs.DATASETS[name](None) for name in rs.PARTIAL.quick["datasets"]]
    first, second = common.make_tasks(replace(rs.PARTIAL.protocol, held_out=0), datasets)
    assert first.y.unique().tolist() == [0, 1, 2, 3, 4, 5] and second.y.unique().tolist() == [4, 5, 6, 7, 8, 9]
    assert first.head == second.head == slice(0, 10)
    assert len(torch.cat([first.x, second.x]).unique(dim=0)) == len(first.x) + len(second.x) == 6000


def test_every_move_of_the_teacher_is_one_nearer_its_goal():
    def distance(a, b):
        return abs(a // 5 - b // 5) + abs(a % 5 - b % 5)

    teacher, moves = rs.compute_teacher_policy(), rs.make_transition_table()
    assert moves[0].tolist() == [0, 5, 0, 1] and moves[13].tolist() == [8, 18, 12, 14]
    for goal, cell in itertools.permutations(range(25), 2):
        assert distance(int(moves[cell, teacher[goal, cell]]), goal) == distance(cell, goal) - 1


@pytest.mark.parametrize("t", range(3))
def test_episodes_are_won_by_the_task_s_own_teacher_alone(t):
    def walking_to(k):
        return lambda x: rs.compute_teacher_policy()[x[:, 1 + k].flatten(1).argmax(1), x[:, 0].flatten(1).argmax(1)]

    data = rs.make_gridworld(t)
    assert data.y.equal(walking_to(t)(data.x)) and len(torch.cat([data.x, data.x_test]).unique(dim=0)) == 21_000
    assert not data.x[0, 4].equal(rs.make_gridworld((t + 1) % 3).x[0, 4])
    assert data.scorer(walking_to(t), data.x_test) == 1 and data.scorer(walking_to((t + 1) % 3), data.x_test) < 0.2


def test_a_policy_is_scored_by_its_episodes_in_its_own_head():
    class Teacher(common.Finetune):
        def predict(self, x, task):
            action = rs.compute_teacher_policy()[
                x[:, 1 + task.index].flatten(1).argmax(1), x[:, 0].flatten(1).argmax(1)
            ]
            return torch.eye(12)[task.head.start + action]

    config = replace(rs.POLICIES.protocol, setting="task-label")
    tasks = common.make_tasks(config, [rs.make_gridworld(t) for t in range(3)])
    tasks = [replace(task, y_test=task.y_test * 0) for task in tasks]  # the labels do not count
    common.evaluate(Teacher(common.make_network(config, tasks), tasks, config), result := common.Result(), 0)
    assert result.curve == [[0, 1, 1, 1]]


def compute_both_accuracies(method_class, experiment, data=None):
    """Means over three seeds that are not published."""
    scores = []
    for seed in (100, 101, 102):
        config = replace(experiment.protocol, lam=experiment.lambdas["ewc"], seed=seed)
        tasks = common.make_tasks(config, [data or rs.TOYS[config.datasets[0]](None)])
        result = train(method_class(common.make_network(config, tasks), tasks, config))
        scores.append((result.accuracy, min(result.with_label)))
    return torch.tensor(scores).mean(0)


@pytest.mark.parametrize("experiment", [rs.FIGURE4, rs.FIGURE6], ids=["figure4", "figure6"])
def test_with_one_head_ewc_keeps_each_task_s_line_but_only_the_expert_parts_the_tasks(experiment):
    without, with_label = compute_both_accuracies(common.EWC, experiment)
    assert without < 0.85 and with_label > 0.95 and compute_both_accuracies(common.Expert, experiment)[0] > 0.98


def test_on_other_points_one_head_succeeds():
    points = rs.make_toy_dataset((-2, 2), (-0.5, 2), (-2, -1), (0.5, 0))
    assert compute_both_accuracies(common.EWC, rs.FIGURE4, points)[0] > 0.9
