"""On a user's data, the defaults leak nothing, misread nothing, and refuse what is past a limit."""

import tracemalloc
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import SPLIT, build_method, get_exit_message, make_arrays
from PIL import Image
from torch import nn

import activity_reg
import common
import reg_shortcomings
import runs
from common import InputError
from runs.own_data import read_together

pytestmark = pytest.mark.usefixtures("no_figures")
CLEAN = make_arrays(4)


def read_arrays(**content):
    np.savez("data.npz", **content)
    return runs.read_data("data.npz")


def get_finetune_accuracy(flags, **options):
    return activity_reg.run(f"--data data.npz --method finetune --tasks 1 {flags}", **options)[0].result.accuracy


def hash_rows(x):
    return {row.numpy().tobytes() for row in x}


def make_trial_task(data):
    (task,) = common.make_tasks(replace(SPLIT, tasks=1, score_on="validation", held_out=0.1), [data])
    return task


def write_images(directory, x):
    Path(directory).mkdir(parents=True)
    for i, image in enumerate(x):
        Image.fromarray(image).save(Path(directory, f"frame{i}.png"))


# ------------------------------------------------------ Leaks ---------------------------------------------------------


def test_frames_in_time_order_score_as_new_recordings_do():
    rng = np.random.default_rng(0)
    frames = rng.normal(size=(40, 1, 32)) + 0.05 * rng.normal(size=(40, 50, 32)).cumsum(1)  # labels mean nothing
    read_arrays(x=frames.reshape(-1, 32), y=np.arange(2000) // 50 % 4)
    assert get_finetune_accuracy("") < 0.7


def test_the_last_fifth_is_tested_and_the_last_tenth_of_the_rest_validates():
    time = np.arange(200)
    data = read_arrays(x=np.c_[time + 0.5, time % 2], y=time % 2)
    assert data.x[:, 0].max() < data.x_test[:, 0].min() and data.y_test.bincount().tolist() == [20, 20]
    task = make_trial_task(data)
    assert task.x[:, 0].max() < task.x_test[:, 0].min() and (len(task.y), len(task.y_test)) == (144, 16)
    assert hash_rows(task.x) | hash_rows(task.x_test) == hash_rows(data.x)


def test_numbered_files_are_held_out_in_the_order_of_their_numbers():
    for name, offset in (("a", 0), ("b", 100)):
        write_images(f"photos/{name}", [np.full((4, 4), offset + i, np.uint8) for i in range(15)])
    assert runs.read_data("photos").x_test[:, 0, 0, 0].tolist() == [12, 13, 14, 112, 113, 114]


@pytest.mark.parametrize("variant", ["floats", "pixels", "flat pixels"])
def test_copies_stay_on_one_side_and_are_counted(variant):
    rng = np.random.default_rng(0)
    distinct = {"floats": rng.normal(size=(400, 64)), "pixels": rng.integers(0, 256, (400, 8, 8))}
    distinct["flat pixels"] = rng.integers(0, 256, (400, 784))
    order = rng.permutation(1200) % 400
    data = read_arrays(x=distinct[variant][order], y=order % 2)
    assert not hash_rows(data.x) & hash_rows(data.x_test) and not hash_rows(make_trial_task(data).x) & hash_rows(
        make_trial_task(data).x_test
    )
    assert (
        f"{960 - len(data.y)} copies" in data.about
        and len(data.y) < 900
        and get_finetune_accuracy("--epochs 20") < 0.65
    )


def test_a_test_set_taken_from_the_training_set_leaves_it_whatever_its_type_or_file():
    x, y = np.random.default_rng(0).normal(size=(100, 5)), np.arange(100) % 2
    assert len(read_arrays(x_train=x, y_train=y, x_test=x[:30].astype(np.float32), y_test=y[:30]).y) == 70
    np.savez("other.npz", x_train=x[20:40], y_train=y[20:40], x_test=x[:2] + 9, y_test=y[:2])
    assert [len(data.y) for data in read_together(["data.npz", "other.npz"])] == [70, 10]
    with pytest.raises(InputError, match="separate test set"):
        read_arrays(x_train=x, y_train=y, x_test=x, y_test=y)


@pytest.mark.parametrize(("values", "variant"), [(3, int), (3, float), (2, bool)])
def test_equal_rows_of_whole_numbers_are_no_copies(values, variant):
    x = np.random.default_rng(0).integers(0, values, (500, 3))
    assert len(read_arrays(x=x.astype(variant), y=x[:, 0] > 0).y) in (400, 401)


@pytest.mark.parametrize(
    "rescale",
    [lambda x: x / 10, np.log1p, lambda x: (x - 1.3) / 2.1, lambda x: x / (x.sum(1, keepdims=True) + x[:, 4:5])],
    ids=["fractions", "logarithms", "standardised", "shares of a varying total"],
)
def test_a_table_of_rescaled_counts_keeps_its_repeated_rows(rescale):
    y = np.arange(520) % 4
    counts = 10 * np.eye(8)[y]
    counts[1::10] = np.pad(np.random.default_rng(0).multinomial(10, [0.25] * 4, 52), ((0, 0), (4, 0)))
    x = rescale(counts)
    assert len(read_arrays(x_train=x[:400], y_train=y[:400], x_test=x[400:], y_test=y[400:]).y) == 400
    assert len(read_arrays(x=x, y=y).y) == 416


def test_copies_of_rounded_measurements_are_still_dropped():
    x, y = np.random.default_rng(0).normal(size=(2000, 10)).round(1), np.arange(2000) % 2
    assert len(read_arrays(x_train=x, y_train=y, x_test=x[:100], y_test=y[:100]).y) == 1900


def write_named_images(patterns, count):
    """Image i of each class has a first pixel of 100 + i, and is saved under each of the file name `patterns`."""
    for label, index, (offset, pattern) in product(range(2), range(count), enumerate(patterns)):
        path = Path(f"photos/{label}", pattern.format(index, label))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.array([[100 + index, 50 * label + offset]] * 2, np.uint8)).save(path)


@pytest.mark.parametrize(
    "copies",
    [
        ["aug_img_{}.png"],
        ["flip-img_{}.png", "rot90_flip-img_{}.png"],
        ["img_{}_aug.png", "img_{} - Copy.png"],
        ["augmented/img_{}.png"],
        ["output/cat_original_img_{}.png_5f3a.png"],
    ],
)
def test_an_augmented_copy_stays_with_its_original(copies):
    write_named_images(["img_{}.png", *copies], count=22)
    data = runs.read_data("photos")
    parts = make_trial_task(data).x, make_trial_task(data).x_test, data.x_test
    train, validation, test = (set(x[:, 0, 0, 0].tolist()) for x in parts)
    assert max(train) < min(validation) and max(validation) < min(test) and len(test) in (4, 5)


@pytest.mark.parametrize(
    "patterns",
    [
        ["first{1}/frame{0}.png", "second{1}/frame{0}.png"],
        ["cat ({}).png"],
        ["cat_photo_{}.png"],
        ["{}.png", "{}_1.png"],
    ],
)
def test_ordinary_file_names_keep_their_order(patterns):
    write_named_images(patterns, count=20)
    for label in range(2):
        Image.fromarray(np.full((2, 2), label, np.uint8)).save(f"photos/{label}/cat.png")
    assert len(runs.read_data("photos").y_test) == 8 * len(patterns)


def test_a_given_validation_set_is_what_tune_scores_and_is_never_trained_on():
    val = make_arrays(4, train=5, seed=1)
    data = read_arrays(
        **CLEAN, x_val=np.r_[val["x_train"], CLEAN["x_test"][:4]], y_val=np.r_[val["y_train"], 0, 1, 2, 3]
    )
    assert hash_rows(make_trial_task(data).x_test) == hash_rows(torch.tensor(val["x_train"])) and make_trial_task(
        data
    ).x.equal(data.x)
    assert data.fingerprint == read_arrays(**CLEAN).fingerprint and "20 validation samples" in data.about
    same = read_arrays(**CLEAN, x_val=CLEAN["x_test"], y_val=CLEAN["y_test"])
    assert hash_rows(make_trial_task(same).x_test) < hash_rows(same.x)
    for split, x in (("train", CLEAN["x_train"]), ("test", CLEAN["x_test"]), ("Valid", val["x_train"])):
        for label in range(4):
            write_images(f"photos/{split}/{label}", x[label::4])
    assert make_trial_task(runs.read_data("photos")).x_test.equal(make_trial_task(data).x_test)


def test_another_validation_set_is_another_sweep(shell, trained_configs):
    for seed in (1, 2):
        val = make_arrays(4, seed=seed)
        read_arrays(**CLEAN, x_val=val["x_test"], y_val=val["y_test"])
        activity_reg.run("--data data.npz --method si --epochs 1 --tune 1")
    assert [config.score_on for config in trained_configs] == ["validation", "test", "validation"]


@pytest.mark.parametrize("odd", [0.5, -3, 1e6])
@pytest.mark.parametrize("shape", [(6, 6), (300,), (5,)])
def test_the_training_set_alone_decides_how_data_is_read(odd, shape):
    content = {key: value.astype(float) for key, value in make_arrays(4, shape).items()}
    clean = read_arrays(**content)
    content["x_test"][0].flat[0] = odd
    data = read_arrays(**content)
    assert data.x.equal(clean.x) and data.x_test[1:].equal(clean.x_test[1:])


def test_a_test_set_on_another_scale_is_refused():
    for name in ("x_train", "x_test"):
        with pytest.raises(InputError, match="Save them all alike"):
            read_arrays(**CLEAN | {name: CLEAN[name] / 255})


# -------------------------------------------------- Several files -----------------------------------------------------


def read_labels(*labels, reserved=0):
    for i, names in enumerate(labels):
        content = make_arrays(len(names), seed=i)
        np.savez(f"{i}.npz", x=content["x_train"], y=np.array(names)[content["y_train"]])
    return [
        data.y.unique().tolist() for data in read_together([f"{i}.npz" for i in range(len(labels))], reserved=reserved)
    ]


def test_a_label_means_the_same_in_every_file_unless_they_have_none_in_common():
    assert read_labels([0, 1, 2], [1, 2]) == [[0, 1, 2], [1, 2]]
    assert read_labels(["cat", "dog"], ["ant", "dog"]) == [[1, 2], [0, 2]]
    assert read_labels([2, 10], ["10", "9"]) == [[0, 2], [1, 2]]
    assert read_labels([0, 1], [2, 3]) == read_labels(["a", "b"], [5, 7]) == [[0, 1], [0, 1]]
    assert read_labels([3, 7], reserved=10) == [[3, 7]] and read_labels(["a", "b"], reserved=10) == [[0, 1]]


def run_expert(paths, experiment):
    flags = f"--datasets {paths} --experiment figure1 {experiment} --method expert --seeds 0 --epochs 10"
    return reg_shortcomings.run(flags)[0].result.accuracy


def test_the_expert_solves_files_of_which_one_lacks_a_class():
    x, y, *_ = make_arrays(4, train=200).values()
    later = (np.arange(800) >= 400) & (y > 0)
    np.savez("all.npz", x=x[:400], y=y[:400])
    np.savez("some.npz", x=x[later], y=y[later])
    assert run_expert("all.npz some.npz", "figure3") > 0.95


@pytest.mark.parametrize("shape", [(8,), (4, 4)])
def test_files_share_one_scale(shape):
    y = np.arange(3000) // 500
    x = (20 + 4 * y + np.random.default_rng(0).normal(size=(3000, *shape)).T).T
    for task in range(3):
        np.savez(f"{task}.npz", x=x[y // 2 == task], y=y[y // 2 == task])
    first, _, last = read_together([f"{task}.npz" for task in range(3)])
    assert first.x.mean() + 5 * first.x.std() < last.x.mean()
    assert len(shape) > 1 or run_expert("0.npz 1.npz 2.npz", "figure2 --setting disjoint") > 0.9


def test_images_come_to_one_scale_however_each_file_saved_them():
    dark = make_arrays(4, seed=2)
    np.savez("bytes.npz", **CLEAN)
    np.savez("floats.npz", x=make_arrays(4, seed=1)["x_train"] / 255, y=CLEAN["y_train"])
    np.savez("dark.npz", x=dark["x_train"] // 8, y=dark["y_train"])
    assert [int(data.x.max()) for data in read_together(["bytes.npz", "floats.npz"])] == [255, 255]
    assert [int(data.x.max()) for data in read_together(["bytes.npz", "dark.npz"])] == [255, 31]


# ----------------------------------------------------- Misreading -----------------------------------------------------


@pytest.mark.parametrize(
    "names", [(-1, 0, 1, 2), (-100, 0, 1), (-1, 0), ("", "a", "b"), ("Unlabeled", "a"), ("-1", "a")]
)
def test_a_mark_for_no_label_is_refused(names):
    with pytest.raises(InputError, match="unlabelled.*Remove those samples"):
        read_labels(names)


def test_negative_classes_are_classes():
    assert read_labels([-1, 1]) == [[0, 1]] and read_labels([-2, -1, 0, 1]) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("beside", ["samples", "masks/all"])
def test_a_directory_of_classes_beside_other_images_is_no_class(beside):
    for label in range(4):
        write_images(f"download/photos/{label}", CLEAN["x_train"][label::4])
    write_images(f"download/{beside}", CLEAN["x_test"])
    assert "photos may be a class, or hold the classes" in get_exit_message(activity_reg.main, "--data", "download")
    assert runs.read_data("download/photos").classes == 4


def test_grey_images_in_three_channels_keep_them():
    x = np.stack([CLEAN["x_train"]] * 3, 3)
    for label in range(4):
        write_images(f"photos/{label}", x[label::4])
    assert read_arrays(x=x, y=CLEAN["y_train"]).fingerprint == runs.read_data("photos").fingerprint
    assert runs.read_data("photos").x.shape[1] == 3


@pytest.mark.parametrize("flags", ["", "--network fellowship-cnn", "--network linear"])
def test_dark_ink_on_white_trains_as_light_ink_on_black_does(flags):
    digits = common.bundled("mnist", 1500, 1)
    scores = []
    for x in (digits.x, 255 - digits.x):
        read_arrays(x=x.numpy(), y=digits.y.numpy())
        scores.append(get_finetune_accuracy(f"--epochs 3 --batch-size 32 {flags}"))
    assert scores[0] > 0.7 and abs(scores[0] - scores[1]) < 0.06


def test_a_network_added_to_the_list_need_not_be_sequential(monkeypatch):
    monkeypatch.setitem(common.NETWORKS, "mine", lambda shape, outputs: nn.Linear(36, outputs))
    assert build_method("finetune", network="mine", background=0.5).net.weight.shape == (6, 36)


def test_the_background_moves_no_layer_and_keeps_the_fast_fisher():
    tasks = common.make_tasks(replace(SPLIT, tasks=2), [read_arrays(**CLEAN)])
    bare, shifted = (common.make_network(replace(SPLIT, background=level), tasks) for level in (0, 0.5))
    torch.testing.assert_close(shifted.state_dict(), bare.state_dict())
    torch.testing.assert_close(shifted(tasks[0].x / 255), bare(tasks[0].x / 255 - 0.5))
    assert common.is_plain_sequential(shifted)


def test_a_user_s_network_still_gets_pixels_from_0_to_1():
    seen = []

    def build(shape, outputs):
        net = nn.Sequential(nn.Flatten(), nn.Linear(36, outputs))
        net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        return net

    assert read_arrays(**CLEAN).background > 0.3
    get_finetune_accuracy("--epochs 1 --network mine", networks={"mine": build})
    assert torch.cat(seen).min() == 0 and torch.cat(seen).max() == 1


def test_the_default_memory_fits_every_class_order():
    y = np.repeat(np.arange(4), [600, 20, 600, 20])
    read_arrays(x=np.eye(4)[y] + np.random.default_rng(0).normal(0, 0.1, (len(y), 4)), y=y)
    line = "--data data.npz --epochs 5 --batch-size 16 --lr 0.2 --method sar --class-order shuffled --seeds 0 1 2 3 4 5"
    assert {record.config.memory for record in activity_reg.run(f"{line} --tune 1")} == {16}
    flags = *line.replace("sar", "vcl-coreset").split(), "--memory", "99", "--out", "none"
    assert "from 1 to 31" in get_exit_message(activity_reg.main, *flags) and not Path("none/records").exists()


@pytest.mark.parametrize("flags", ["sar", "gem --memory-batch 50", "replay --tune 1"])
def test_a_task_that_is_smaller_than_the_memory_is_kept_whole(flags):
    y = np.repeat(np.arange(6), [200, 5, 5, 5, 5, 5])
    x = np.eye(6)[y] + np.random.default_rng(0).normal(0, 0.1, (len(y), 6))
    read_arrays(x_train=x, y_train=y, x_test=x[::5] + 0.01, y_test=y[::5])
    (record,) = activity_reg.run(f"--data data.npz --epochs 1 --memory 200 --method {flags}")
    targets = 2 if flags == "sar" else 1
    assert record.result.floats == (200 + 10 + 10) * (6 + targets) and not record.result.diverged


# ----------------------------------------------------- Small data -----------------------------------------------------


def count_steps(script, flags):
    """The number of steps that a run takes on each of its stages, and its record."""
    steps = Counter()

    def counting(parent):
        def step(self, x, y, task):
            steps[self.config.seed, self.config.score_on, self.config.lam, task.index] += 1
            self.theta += 1e-6

        return type("Counting", (parent,), {"step": step})

    methods = {"mine": counting(common.EWC), "all": counting(common.Expert)}
    found = script.run(f"{flags} --network linear", methods)
    return list(steps.values()), found[0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", [500, 504]),
        ("--batch-size 8", [500, 1000]),  # 5 and 100 steps an epoch
        ("--batch-size 8 --epochs 10", [50, 1000]),
        ("--batch-size 8 --quick", [5, 100]),
        ("--batch-size 8 --epochs 1 --set min_steps=21", [25, 100]),
        ("--split permute --tasks 2", [504, 504]),
    ],
)
def test_every_task_gets_500_steps_unless_the_epochs_are_given(flags, expected):
    y = np.repeat(np.arange(4), [20, 20, 400, 400])
    x = np.random.default_rng(0).normal(size=(len(y), 3))
    read_arrays(x_train=x, y_train=y, x_test=x[::20] + 0.01, y_test=y[::20])
    steps, _ = count_steps(activity_reg, f"--data data.npz --method mine --out results {flags}")
    assert steps == expected
    for suffix in ("md", "tex"):
        table = Path(f"results/activity_reg/custom/table.{suffix}").read_text()
        assert "Steps a task" in table and runs.reporting.tables.format_range(steps) in table


@pytest.mark.parametrize("flags", ["--class-order shuffled --seeds 0 1 2", "--tune 1"])
def test_a_task_that_only_a_seed_or_a_trial_makes_small_gets_500_steps(flags):
    y = np.repeat(np.arange(4), [98, 2, 98, 2])  # in sorted order, each task has 50 steps an epoch
    x = np.random.default_rng(0).normal(size=(len(y), 3))
    read_arrays(x_train=x, y_train=y, x_test=x[[0, 98, 100, 198]] + 0.01, y_test=np.arange(4))
    steps, record = count_steps(activity_reg, f"--data data.npz --method mine --batch-size 2 {flags}")
    assert min(steps) >= 500 and record.config.min_steps == (0 if "tune" in flags else 500)


def test_the_first_paper_s_tasks_get_500_steps_and_the_curve_stays_short():
    read_arrays(**CLEAN)
    np.savez("other.npz", **make_arrays(4, seed=1))
    line = "--datasets data.npz other.npz --experiment figure3 --seeds 0 --method"
    steps, record = count_steps(reg_shortcomings, f"{line} mine")
    assert steps == [500, 500] and len(record.result.curve) < 20
    assert count_steps(reg_shortcomings, f"{line} all")[0] == [750]  # as many samples, in 3 batches an epoch for 2 + 2


def test_data_that_is_large_enough_keeps_the_name_of_its_runs():
    default, named = (
        make_cli_plan(f"--data mnist {flags}").make_config("sar", "task-label") for flags in ("", "--epochs 10")
    )
    assert default == named and not default.min_steps


# ------------------------------------------------------- Limits -------------------------------------------------------


def test_what_is_past_a_limit_is_refused(capsys):
    np.savez("ids.npz", x=np.ones((100_000, 2)), y=np.arange(100_000))
    assert "100,000 classes, over the limit of 10,000" in get_exit_message(activity_reg.main, "--data", "ids.npz")
    assert get_exit_message(activity_reg.main, "--tasks", "1001") and "at most 1,000" in capsys.readouterr().err
    np.savez("large.npz", **make_arrays(2, (3, 224, 224), 2, 1))
    assert "42.2 GB, over the limit of 4 GB" in get_exit_message(
        reg_shortcomings.main, "--datasets", "large.npz", "mnist"
    )
    np.savez("many.npz", **make_arrays(1001, (4,), 2, 1))
    assert "over the limit of 2,000" in get_exit_message(reg_shortcomings.main, "--datasets", "many.npz", "many.npz")


def test_a_table_of_bytes_takes_under_eight_times_its_size():
    x = np.random.default_rng(0).integers(0, 9, (100_000, 200), np.uint8)
    np.savez("table.npz", x=x, y=np.arange(len(x)) % 10)
    tracemalloc.start()
    data = runs.read_data("table.npz")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * x.nbytes
    storages = {task.x.untyped_storage().data_ptr() for task in common.make_tasks(SPLIT, [data])}
    assert storages == {data.x.untyped_storage().data_ptr()}


# --------------------------------------------------- The default λ ----------------------------------------------------


def make_cli_plan(line, methods=None):
    args = runs.parse_args(activity_reg.parser(methods or {}, {}), line)
    request = runs.make_request(
        "activity_reg", args, activity_reg.METHODS, activity_reg.get_default_lambda, methods, {}
    )
    loader = runs.DatasetLoader(common.DATASETS, request)
    if args.data:
        experiment = activity_reg.make_custom_experiment(args.data, args.data_split, loader)
    else:
        experiment = activity_reg.EXPERIMENTS[args.experiment[0]]
    return runs.planning.plan.Plan("name", experiment, request, loader.load)


@pytest.mark.parametrize(
    ("flags", "head"),
    [("", 4), ("--setting joint", 4), ("--setting disjoint", 20), ("--split permute", 20), ("--tasks 10", 2)],
)
def test_the_default_lambda_and_its_grid_follow_the_head_s_width(flags, head):
    read_arrays(**make_arrays(20))
    plan = make_cli_plan(f"--data data.npz --method replay lwf {flags}")
    (value,) = plan.values
    for method, per_class in activity_reg.LAMBDA_PER_CLASS.items():
        lam = plan.make_config(method, value).lam
        assert (
            lam == pytest.approx(per_class * head)
            and runs.planning.tuning.make_grid(plan, (method, value))["lam"][2] == lam
        )
        assert (
            min(runs.planning.tuning.make_grid(plan, (method, value))["lam"]) <= lam / 10
            and max(runs.planning.tuning.make_grid(plan, (method, value))["lam"]) >= 10 * lam - 1e-6
        )
    assert plan.make_config("ewc", value).lam == activity_reg.PENALTY_LAMBDAS["ewc"]


def test_a_published_lambda_holds_only_in_its_own_setting(monkeypatch):
    monkeypatch.setitem(common.DATASETS, "notmnist-shifted", lambda _: common.make_dataset(*make_arrays(10).values()))
    labelled, alone = (make_cli_plan(f"--experiment table2-small {flags}") for flags in ("", "--setting disjoint"))
    assert (labelled.make_config("sar", "task-label").lam, alone.make_config("sar", "disjoint").lam) == (10, 100)
    assert make_cli_plan("--experiment noise --setting disjoint").make_config("sar", 0.065).lam == 100
    assert make_cli_plan("--experiment noise --method replay").make_config("replay", 0.065).lam == 0.6


@pytest.mark.parametrize("listed", [True, False])
def test_a_subclass_starts_from_its_parent_s_lambda(monkeypatch, listed):
    mine = {"mine": type("Mine", (activity_reg.SAR,), {})}
    if listed:
        monkeypatch.setitem(activity_reg.METHODS, "mine", mine.pop("mine"))
    read_arrays(**make_arrays(20))
    for line in ("--data data.npz --setting disjoint", "--experiment table1 --quick"):
        plan = make_cli_plan(f"{line} --method mine", mine)
        (value,) = plan.values
        assert plan.make_config("mine", value).lam == plan.make_config("sar", value).lam >= 100
        assert (
            runs.planning.tuning.make_grid(plan, ("mine", value))["lam"]
            == runs.planning.tuning.make_grid(plan, ("sar", value))["lam"]
        )
