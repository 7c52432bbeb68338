"""--network, --optimizer, --class-order and --setting, and the call from a notebook."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import SPLIT, make_arrays, read_csv_rows
from torch import nn

import activity_reg
import common
import reg_shortcomings
import runs
from common import InputError

SMALL = "--data small.npz --epochs 1"


def make_builder(width):
    return lambda shape, outputs: nn.Sequential(
        nn.Flatten(), nn.LazyLinear(width), nn.ReLU(), nn.Linear(width, outputs)
    )


def test_an_own_network_is_seeded_and_named_like_ours(run_cli, trained_configs):
    def weights(flags, build):
        found = activity_reg.run(f"{SMALL} --network Mine --method ewc {flags}", networks={"Mine": build})
        return [torch.load(f"{flags.split()[-1]}/weights/{record.name}.pt")["1.weight"] for record in found]

    first, second = weights("--seeds 0 1 --out a", make_builder(8))
    (again,) = weights("--seeds 1 --out b", make_builder(8))
    assert first.shape == (8, 36) and second.equal(again) and not first.equal(second)
    assert {row["network"] for row in read_csv_rows("a/activity_reg/custom")} == {"mine"}
    weights("--resume --out a", make_builder(8))
    assert len(trained_configs) == 3
    assert weights("--out a", make_builder(9))[0].shape == (9, 36) and len(read_csv_rows("a/activity_reg/custom")) == 1


def test_runs_do_not_share_a_network_that_was_made_beforehand(run_cli):
    net = nn.Sequential(nn.Flatten(), nn.Linear(36, 6))
    before = net[1].weight.clone()
    activity_reg.run(f"{SMALL} --network mine --method si", networks={"mine": lambda shape, outputs: net})
    assert net[1].weight.equal(before)


@pytest.mark.parametrize(
    ("networks", "cause"),
    [
        ({"mine": nn.Linear(2, 2)}, "must be a function"),
        ({"mine": lambda shape, outputs: None}, "Return an nn.Module"),
        ({"mine": lambda shape, outputs: nn.Linear(784, outputs)}, "fails on a batch"),
        ({"mine": lambda shape, outputs: nn.Sequential(nn.Flatten(), nn.Linear(36, 2))}, "row of 6 logits"),
        ({"mine": make_builder(3), "mlp": make_builder(3)}, "built-in"),
    ],
)
def test_a_network_that_cannot_run_is_refused_before_training(run_cli, trained_configs, networks, cause):
    with pytest.raises(InputError, match=cause):
        activity_reg.run(f"{SMALL} --network mine", networks=networks)
    assert not trained_configs


def test_adam_has_its_own_learning_rate_and_the_default_optimizer_is_no_new_run(run_cli, trained_configs):
    for flags in ("", "--optimizer sgd", "--optimizer adam", "--optimizer adam --lr 0.01"):
        activity_reg.run(f"{SMALL} --method ewc {flags}")
    assert [(c.optimizer, c.lr) for c in trained_configs] == [("", 0.05), ("adam", 0.001), ("adam", 0.01)]


def test_a_shuffled_order_comes_from_the_seed_and_keeps_classes_whole():
    data = common.make_dataset(*make_arrays().values())
    true_class = {image.numpy().tobytes(): int(y) for image, y in zip([*data.x, *data.x_test], [*data.y, *data.y_test])}  # noqa: B905

    def order(**changes):
        pairs = set()
        for task in common.make_tasks(replace(SPLIT, **changes), [data]):
            for x, y in zip([*task.x, *task.x_test], [*task.y, *task.y_test], strict=True):
                pairs.add((int(y), true_class[x.numpy().tobytes()]))
        return [true for _, true in sorted(pairs)]

    orders = [order(class_order="shuffled", seed=seed) for seed in (0, 0, 1)]
    assert orders[0] == orders[1] != orders[2] and sorted(orders[0]) == sorted(orders[2]) == order() != orders[0]


@pytest.mark.parametrize("experiment", ["table2", "table2-small", "noise", "figure2"])
def test_setting_applies_wherever_classes_are_split_and_is_named(experiment, no_figures):
    flags = f"--quick --epochs 1 --tasks 2 --experiment {experiment} --method finetune --label-noise 0"
    flags += " --network linear"
    (labelled,), (alone,) = activity_reg.run(flags), activity_reg.run(f"{flags} --setting disjoint")
    assert alone.result.accuracy < 0.6 < labelled.result.accuracy
    (row,) = read_csv_rows(f"results/quick/activity_reg/{experiment}")
    assert row["setting"] == "disjoint" and "setting class-incremental" in row["scale"]


def test_a_flag_that_only_some_experiments_take_reports_so(capsys, no_figures):
    flags = "--quick --epochs 1 --experiment figure3 figure4 --method finetune --network mlp"
    assert [record.config.network for record in reg_shortcomings.run(flags)] == ["mlp", "linear"]
    assert "--network does not apply to figure4" in capsys.readouterr().out


@pytest.mark.parametrize("script", [activity_reg, reg_shortcomings])
@pytest.mark.parametrize("flags", ["--epochs 0", "--unknown", "--report", "--device tpu"])
def test_run_raises_input_errors(script, flags):
    with pytest.raises(InputError):
        script.run(flags)


def test_a_command_line_keeps_its_backslashes_and_its_quotes_still_group():
    args = runs.parse_args(
        activity_reg.parser({}, {}), r"""--out results\first#1 --data-dir "C:\My data\\" --data 'a b' """
    )
    assert (str(args.out), args.data_dir, args.data) == (r"results\first#1", Path("C:\\My data\\\\"), "a b")


def test_run_returns_the_records_requested_and_main_returns_nothing(run_cli):
    assert activity_reg.main(f"{SMALL} --method si --seeds 0 1".split()) is None
    found = activity_reg.run(["--data", Path("small.npz"), "--epochs", 1, "--method", "sar", "si", "--seeds", 1])
    assert [(r.config.method, r.config.seed, len(r.result.matrix)) for r in found] == [("si", 1, 3), ("sar", 1, 3)]


@pytest.mark.parametrize("setting", ["task-label", "joint"])
def test_the_small_figures_take_a_setting_and_a_class_order(setting):
    flags = f"--experiment figure6 --method ewc --seeds 0 --epochs 1 --setting {setting} --class-order shuffled"
    (record,) = reg_shortcomings.run(flags)
    assert record.config.setting == setting and Path("results/reg_shortcomings/figure6/figure6.png").exists()
