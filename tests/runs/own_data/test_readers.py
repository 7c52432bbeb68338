"""The bundled data, tasks, and users' own data."""

import shlex
import struct
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, SMALL, SPLIT, get_exit_message, make_arrays, read_csv_rows, read_records
from PIL import Image, ImageOps

import activity_reg
import common
import reg_shortcomings
import runs
from cl_utils.files import compute_md5, write_file


def test_the_bundled_mnist_is_the_official_one():
    data, sums = common.bundled("mnist"), []
    for part in (data.x[:, 0], data.y, data.x_test[:, 0], data.y_test):
        header = struct.pack(f">{1 + part.ndim}I", 0x800 + part.ndim, *part.shape)
        sums.append(compute_md5(header + part.byte().numpy().tobytes())[:12])
    assert sums == ["6bbc9ace898e", "a25bea736e30", "2646ac647ad5", "27ae3e4e0951"]
    sample = common.bundled("fashion-mnist-sample")
    assert sample.y.bincount().tolist() == [600] * 10 and sample.y_test.bincount().tolist() == [100] * 10
    assert sum((ROOT / "data" / f"{name}.npz").stat().st_size for name in ("mnist", "fashion-mnist-sample")) < 16e6


def make_test_dataset(**options):
    return common.make_dataset(*make_arrays(**options).values())


def test_permuted_tasks_share_one_copy():
    first, second, _ = common.make_tasks(SMALL, [make_test_dataset()])
    assert first.x is second.x and first.x.dtype == torch.uint8 and not first.permutation.equal(second.permutation)
    assert second.permuted(second.x).flatten(1).equal(second.x.flatten(1)[:, second.permutation])


@pytest.mark.parametrize(
    ("setting", "first", "head"), [("disjoint", 6, (0, 12)), ("task-label", 6, (6, 12)), ("joint", 0, (0, 6))]
)
def test_the_three_settings_and_the_validation_split(setting, first, head):
    config, data = (
        replace(common.FELLOWSHIP, setting=setting, tasks=2),
        [make_test_dataset(), make_test_dataset(seed=1)],
    )
    _, task = common.make_tasks(config, data)
    _, tuning = common.make_tasks(replace(config, score_on="validation"), data)
    assert task.head == slice(*head) and task.y.unique().tolist() == list(range(first, first + 6))
    assert task.x_test.equal(data[1].x_test) and task.x.equal(tuning.x) and len(tuning.x_test) == 36
    assert torch.cat([tuning.x, tuning.x_test]).unique(dim=0).equal(data[1].x.unique(dim=0))


def test_label_noise_stays_within_the_task_and_spares_the_test_set():
    data = [make_test_dataset(train=2000)]
    clean, noisy = (common.make_tasks(replace(SPLIT, label_noise=rate), data)[1] for rate in (0, 0.2))
    assert (clean.y != noisy.y).float().mean().item() == pytest.approx(0.2, abs=0.02)
    assert noisy.y.unique().tolist() == [2, 3] and noisy.y_test.equal(clean.y_test)


def save_npz(content, x=lambda x: x, y=lambda y: y, key=str):
    np.savez("data.npz", **{key(k): (x if k[0] == "x" else y)(v) for k, v in content.items()})
    return runs.read_data("data.npz")


GREY, COLOUR = make_arrays(12, (28, 28), 5, 2), make_arrays(12, (3, 9, 8), 5, 2)
FORMS = {
    "channels first": {"x": lambda x: x[:, None]},
    "channels last": {"x": lambda x: x[..., None]},
    "flat": {"x": lambda x: x.reshape(len(x), -1)},
    "floats in 0-1": {"x": lambda x: x / 255},
    "half floats": {"x": lambda x: (x / 255).astype(np.float16)},
    "floats in 0-255": {"x": lambda x: x.astype(np.float32)},
    "long integers": {"x": lambda x: x.astype(">i8")},
    "column-major": {"x": np.asfortranarray},
    "labels from 1": {"y": lambda y: y + 1},
    "labels with gaps": {"y": lambda y: 7 * y - 3},
    "float labels": {"y": lambda y: y.astype(float)},
    "digits as strings": {"y": lambda y: y.astype(str)},
    "names": {"y": lambda y: np.array([f"é{chr(97 + k)}" for k in y])},
    "byte strings": {"y": lambda y: np.array([bytes([97 + k]) for k in y])},
    "a column": {"y": lambda y: y[:, None]},
    "one-hot": {"y": lambda y: np.eye(12)[y]},
    "capitals": {"key": str.capitalize},
}


@pytest.mark.parametrize("form", FORMS)
def test_arrays_as_people_save_them(form):
    clean = save_npz(GREY)
    assert clean.x[:5, 0].equal(torch.tensor(GREY["x_train"][::12])) and clean.y[:6].tolist() == [0] * 5 + [1]
    assert save_npz(GREY, **FORMS[form]).fingerprint == clean.fingerprint


def test_colour_may_come_last():
    assert save_npz(COLOUR, x=lambda x: x.transpose(0, 2, 3, 1)).fingerprint == save_npz(COLOUR).fingerprint


def test_without_a_test_set_a_fifth_of_each_class_is_held_out():
    data = save_npz({"x": GREY["x_train"], "y": GREY["y_train"]})
    assert data.y.bincount().tolist() == [4] * 12 and data.y_test.bincount().tolist() == [1] * 12
    assert len(torch.cat([data.x, data.x_test]).unique(dim=0)) == 60


def test_features_are_standardised_by_the_training_set():
    data = save_npz(make_arrays(shape=(5,)), x=lambda x: x * [1e4, 1, 0.01, -1, 0])
    torch.testing.assert_close(data.x.std(0, correction=0), torch.tensor([1.0, 1, 1, 1, 0]))


def write_image_directory(root, content, parts):
    for part, directory in parts.items():
        for i, (x, y) in enumerate(zip(content[f"x_{part}"], content[f"y_{part}"], strict=True)):
            path = Path(root, directory, str(y), f"{i:03} é.{('png', 'PNG', 'bmp', 'png', 'Tiff')[i % 5]}")
            path.parent.mkdir(parents=True, exist_ok=True)
            deep = Image.fromarray(x.astype(np.uint16) * 257)
            (deep if i % 5 == 3 else Image.fromarray(x).convert(("L", "RGBA", "RGB", "", "L")[i % 5])).save(path)
    for junk_files in (".DS_Store", "__MACOSX/0/._000.png", f"{directory}/0/._000.png", f"{directory}/0/Thumbs.db"):
        Path(root, f"./{junk_files}").parent.mkdir(parents=True, exist_ok=True)
        Path(root, f"./{junk_files}").write_text("litter")


def test_directories_as_people_keep_them():
    write_image_directory("mes données", GREY, {"train": "Train", "test": "test"})
    assert runs.read_data("mes données").fingerprint == save_npz(GREY).fingerprint
    write_image_directory("unsplit", GREY, {"train": ""})
    assert runs.read_data("unsplit").fingerprint == save_npz({"x": GREY["x_train"], "y": GREY["y_train"]}).fingerprint
    Image.new("CMYK", (90, 40)).save("unsplit/3/big.JPG")
    assert runs.read_data("unsplit").x.shape == (49, 1, 28, 28)


def test_unusable_directories_are_refused():
    write_image_directory("photos", GREY, {"train": ""})
    assert "--max-gb" in get_exit_message(activity_reg.main, "--data", "photos", "--max-gb", "1e-6")
    Path("photos/empty").mkdir()
    assert "empty has no images" in get_exit_message(activity_reg.main, "--data", "photos")
    Path("photos/empty/broken.png").write_text("not an image")
    assert "broken.png is not a readable image" in get_exit_message(activity_reg.main, "--data", "photos")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"x_train": GREY["x_train"] * np.nan}, "NaN"),
        ({"y_test": GREY["y_test"] * np.nan}, "NaN"),
        ({"y_train": GREY["y_train"][1:]}, "59 labels"),
        ({"x_test": GREY["x_test"][:, 1:]}, "one shape"),
        ({"y_train": GREY["y_train"] / 7}, "fractions"),
        ({"y_train": np.ones((60, 12))}, "several labels"),
        ({"y_test": GREY["y_test"] + 1}, "class 12 has no training"),
        ({"y_train": np.array([Trap()] * 60)}, "pickled"),
        ({"x_train": np.zeros((60, 3, 8, 3))}, "channel axis"),
        ({"X_train": GREY["x_train"]}, "two arrays"),
        ({"y_test": None}, "only one of"),
        ({"x_test": None, "y_test": None, "x_val": GREY["x_test"]}, "only one of x_val"),
        ({"x_test": None, "y_test": None, "test_images": GREY["x_test"]}, "Name a test set"),
        ({"x_train": 0 * GREY["x_train"], "x_test": 0 * GREY["x_test"]}, "inputs are the same"),
        ({"x_train": None}, "Name the arrays"),
        ({"y_train": np.zeros(60), "y_test": np.zeros(24)}, "two classes"),
    ],
)
def test_unusable_arrays_are_refused_by_file_and_cause(changes, cause):
    np.savez("bad.npz", **{k: v for k, v in (GREY | changes).items() if v is not None})
    message = get_exit_message(activity_reg.main, "--data", "bad.npz")
    assert "bad.npz" in message and cause in message
    assert not Path("unpickled").exists() and not Path("results/records").exists()


def test_other_files_are_refused():
    np.save("array.npy", np.ones((9, 9)))
    with zipfile.ZipFile("photos.zip", "w") as archive:
        for i in range(600):
            archive.writestr(f"cats/{i}.png", "")
    np.savez("many.npz", *np.ones((600, 2)))
    for name in ("array.npy", "photos.zip", "many.npz"):
        message = get_exit_message(activity_reg.main, "--data", name)
        assert len(message) < 200 and ("np.savez" in message or "Name the arrays" in message)
    Path("table.csv").write_text("1,2,3")
    assert "table.csv is a table" in get_exit_message(activity_reg.main, "--data", "table.csv")
    assert "absent does not exist" in get_exit_message(reg_shortcomings.main, "--datasets", "mnist", "absent")


def test_huge_data_is_refused_from_its_header():
    with zipfile.ZipFile("huge.npz", "w") as archive:
        for name in ("x_train", "y_train"):
            with archive.open(f"{name}.npy", "w") as file:
                header = {"descr": "|u1", "fortran_order": False, "shape": (10**8, 1000)}
                np.lib.format.write_array_header_1_0(file, header)
    assert "200 GB, over the limit of 4 GB. Raise --max-gb" in get_exit_message(activity_reg.main, "--data", "huge.npz")


@pytest.mark.parametrize(
    ("flags", "setting", "tasks"),
    [
        ((), "task-label", 3),
        (("--setting", "disjoint", "--tasks", "4"), "disjoint", 4),
        (("--split", "permute"), "joint", 10),
    ],
)
def test_own_data_becomes_tasks(run_cli, flags, setting, tasks):
    (row,) = run_cli("--method", "replay", "--batch-size", "8", *flags)
    assert (row["setting"], row["tasks"], row["network"]) == (setting, str(tasks), "mlp")
    assert float(row["accuracy"]) > 0.5


def test_colour_images_get_the_cnn(no_figures):
    np.savez("colour.npz", **make_arrays(4, (3, 28, 28), 4, 2))
    activity_reg.main(["--data", "colour.npz", "--method", "sar", "--quick"])
    assert "Network: cifar-cnn" in Path("results/quick/activity_reg/custom/table.md").read_text()


def test_datasets_mix_names_and_paths_in_any_order(no_figures):
    np.savez("colour.npz", **make_arrays(4, (3, 32, 30)))
    flags = ["--experiment", "figure3", "--method", "finetune", "--seeds", "0", "--epochs", "1"]
    reg_shortcomings.main(["--datasets", "colour.npz", "fashion-mnist-sample", *flags])
    (row,) = read_csv_rows("results/reg_shortcomings/figure3")
    assert (row["benchmark"], row["network"]) == ("colour+fashion-mnist-sample", "fellowship-cnn")
    np.savez("vectors.npz", **make_arrays(shape=(5,)))
    assert "one shape" in get_exit_message(reg_shortcomings.main, "--datasets", "colour.npz", "vectors.npz")


def test_names_stay_text():
    name = r"=1+1 $\bad_{$ & 50% é"
    np.savez(f"{name}.npz", **make_arrays())
    activity_reg.main(["--data", f"{name}.npz", "--method", "finetune", "--epochs", "1"])
    directory = Path("results/activity_reg/custom")
    assert read_csv_rows(directory)[0]["benchmark"] == f"'{name}" and (directory / "custom.png").exists()
    assert r"=1+1 \$\textbackslash{}bad\_\{\$ \& 50\% é" in (directory / "table.tex").read_text()


@pytest.mark.parametrize("names", [("training", "testing"), ("train", "valid"), ("Train", "Validation")])
def test_a_user_s_split_is_used_under_its_default_names(names):
    write_image_directory("photos", GREY, dict(zip(("train", "test"), names, strict=True)))
    clean = save_npz(GREY).fingerprint
    assert runs.read_data("photos").fingerprint == clean
    assert save_npz(GREY, key=lambda k: k.replace("train", names[0]).replace("test", names[1])).fingerprint == clean


@pytest.mark.parametrize(
    "names", [("seg_train", "seg_test"), ("2019", "2020"), ("train", "kept back"), ("test", "val")]
)
def test_splits_under_other_names_are_never_classes_and_never_dropped(names):
    write_image_directory("photos", GREY, dict(zip(("train", "test"), names, strict=True)))
    assert "under train/ and test/" in get_exit_message(activity_reg.main, "--data", "photos")


def write_images(images, classes, suffix="png"):
    for i, image in enumerate(images):
        Path("photos", classes[i % len(classes)]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{classes[i % len(classes)]}/{i:03}.{suffix}")


@pytest.mark.parametrize("classes", [("car", "train"), ("invalid", "valid"), ("training", "testing")])
def test_a_class_may_have_a_split_s_name_unless_all_do(classes):
    write_images(GREY["x_train"], classes)
    if "training" in classes:
        assert "classes or splits" in get_exit_message(activity_reg.main, "--data", "photos")
    else:
        assert runs.read_data("photos").about.startswith(f"2 classes ({', '.join(classes)})")


def test_deep_images_give_their_images_or_a_refusal():
    x, classes = GREY["x_train"], ("a", "b")
    write_images((x / 255).astype(np.float32), classes, "tif")
    assert runs.read_data("photos").fingerprint == save_npz({"x": x, "y": np.arange(60) % 2}).fingerprint
    for images, cause in ((x.astype(np.float32) - 99, "outside 0 to 1"), (x.astype(np.uint16) * 16, "quarter")):
        write_images(images, classes, "tif")
        assert cause in get_exit_message(activity_reg.main, "--data", "photos")


def make_mixed_units(variant):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 4, 800)
    if variant.startswith("ages"):
        return np.c_[np.eye(4, dtype=int)[y], rng.integers(18, 65, (800, 1 if variant == "ages" else 9))], y
    x = rng.normal(size=(800, 20 if variant == "many sensors" else 3, 24)) + 2 * np.eye(24)[y, None] * 3
    x[:, 2] = 1013 + x[:, 2] if variant != "loud" else 1000 * rng.normal(size=(800, 24))
    return (x.transpose(0, 2, 1) if variant == "sensors last" else x), y


@pytest.mark.parametrize("variant", ["ages", "ages and scores", "signals", "loud", "sensors last", "many sensors"])
def test_features_in_different_units_are_standardised_and_learned(variant, no_figures):
    x, y = make_mixed_units(variant)
    np.savez("table.npz", x=x, y=y)
    assert "standardised" in runs.read_data("table.npz").about
    (record,) = activity_reg.run("--data table.npz --method finetune --tasks 1 --batch-size 16")
    assert record.result.accuracy > 0.9


def test_flat_images_with_faint_borders_and_normalised_ones_are_still_images():
    digits = common.bundled("mnist", 300, 1)
    x, y = digits.x[:, 0].numpy(), digits.y.numpy()
    assert save_npz({"x": x.reshape(300, -1), "y": y}).fingerprint == save_npz({"x": x, "y": y}).fingerprint
    assert save_npz({"x": x[:, :, 4:].reshape(300, -1), "y": y}).x.dtype == torch.uint8
    torch.testing.assert_close(save_npz({"x": (x - 33.3) / 78.6, "y": y}).x, save_npz({"x": x, "y": y}).x / 255)


def test_what_was_read_is_reported_before_training(capsys, no_figures):
    np.savez("data.npz", x=GREY["x_train"], y=GREY["y_train"] + 1, subjects=np.arange(60))
    activity_reg.run("--data data.npz --method finetune --epochs 1")
    (line,) = (line for line in capsys.readouterr().out.partition("Training on")[0].splitlines() if "Read" in line)
    facts = "12 classes (1, 2,", "48 training", "12 test", "last fifth", "1 x 28 x 28", "pixels"
    assert all(fact in line for fact in facts) and line.endswith("left out: subjects.")
    write_image_directory("photos", GREY, {"train": "train", "test": "test"})
    assert "left out: test/0/Thumbs.db" in runs.read_data("photos").about.replace("\\", "/")


def test_images_too_large_for_the_cnn_are_refused():
    np.savez("large.npz", **make_arrays(2, (3, 512, 512), 2, 1))
    assert "to 320 pixels a side" in get_exit_message(activity_reg.main, "--data", "large.npz")


@pytest.mark.parametrize("stray", ["multi_test", "test", "Val 2", "testset", "holdout", "images-validation"])
def test_a_test_set_beside_the_classes_is_refused_by_name(stray):
    write_image_directory("photos", GREY, {"train": ""})
    Path("photos/3").rename(Path("photos", stray))
    message = get_exit_message(activity_reg.main, "--data", "photos")
    assert f"{stray}/ may be a class, or a test set" in message and "under train/" in message and "any name" in message
    Path("split").mkdir()
    Path("photos").rename("split/train")
    assert stray in runs.read_data("split").labels


@pytest.mark.parametrize("names", [("x.npy", "y.npy"), ("a/1.npy", "b/1.npy"), ("train.npz", "test.npz")])
def test_a_directory_of_arrays_is_told_to_join_them(names):
    for name in names:
        write_file(Path("arrays", name), b"")
    assert "join them in one .npz" in get_exit_message(activity_reg.main, "--data", "arrays")


@pytest.mark.skipif(sys.platform == "win32", reason="makes links")
@pytest.mark.parametrize("linked", ["train/3", "train"])
def test_a_linked_directory_that_is_read_is_not_reported_as_left_out(linked):
    write_image_directory("photos", GREY, {"train": "train"})
    np.save("photos/means.npy", 0)
    fingerprint = runs.read_data("photos").fingerprint
    Path("photos", linked).symlink_to(Path("photos", linked).rename("elsewhere").resolve())
    Path("photos/unread").symlink_to(ROOT / "cl_utils")
    data = runs.read_data("photos")
    left_out = data.about.partition("left out: ")[2].split(", ")
    assert data.fingerprint == fingerprint and "unread" in left_out and linked not in left_out


@pytest.mark.parametrize("labels", [[-2, -1, 0, 1, 2], ["=a", "+b", "@c", "-d e", "-f"]])
def test_the_drawn_order_splits_and_stays_text_in_a_spreadsheet(no_figures, labels):
    save_npz(make_arrays(5), y=lambda y: np.array(labels)[y])
    found = activity_reg.run("--data data.npz --method si --epochs 1 --class-order shuffled --seeds 0 1 2 3 4")
    for record, row in zip(found, read_csv_rows("results/activity_reg/custom"), strict=True):
        assert shlex.split(row["drawn_order"]) == list(map(str, record.class_order))
        assert row["drawn_order"][0] not in "=+-@"


@pytest.mark.parametrize("name", ["train", "freight train", "valley", "device", "zebra", "_unsorted"])
def test_any_other_name_is_a_class_and_the_summary_shows_it(name):
    write_image_directory("photos", GREY, {"train": ""})
    Path("photos/3").rename(Path("photos", name))
    data = runs.read_data("photos")
    assert data.classes == 12 and name in data.about


def test_the_directory_that_we_are_in_can_be_read(monkeypatch):
    write_image_directory("photos", GREY, {"train": ""})
    about = runs.read_data("photos").about
    monkeypatch.chdir("photos")
    assert runs.read_data(".").about == about


def test_a_user_s_directory_is_not_taken_for_a_built_in_data_set(no_figures, capsys):
    for name in ("fashion", "mnist-sample"):
        write_image_directory(name, GREY, {"train": ""})
    line = (
        "--experiment figure3 --method finetune --seeds 0 --epochs 1 --network linear --datasets mnist-sample fashion"
    )
    (record,) = reg_shortcomings.run(line)
    assert record.result.classes == [10, 12] and "give ./mnist-sample" in capsys.readouterr().out


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_photo_is_decoded_small_and_looks_the_same(orientation, monkeypatch):
    photo = Image.fromarray(COLOUR["x_train"][0].transpose(1, 2, 0)).resize((1600, 1200))
    exif = Image.Exif()
    exif[274] = orientation
    photo.save("photo.jpg", exif=exif, quality=95)
    whole = np.asarray(ImageOps.exif_transpose(Image.open("photo.jpg")).resize((64, 48)))
    sizes, resize = [], Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda image, size: sizes.append(image.size) or resize(image, size))
    assert np.abs(runs.own_data.readers.read_pixels("photo.jpg", (64, 48)) - whole.astype(int)).mean() < 1
    assert max(sizes[0]) == 200


@pytest.mark.parametrize(
    ("given", "file", "separator"), [("my data", "my data/train.csv", ","), ("a.TSV", "a.TSV", "\t")]
)
def test_a_table_gets_the_line_that_converts_it(given, file, separator):
    x = np.random.default_rng(0).normal(size=(40, 3))
    y = np.array(["no #1", "sí"] * 20)
    lines = [["label", "a", "b", "c"], *([label, *map(str, row)] for label, row in zip(y, x, strict=True))]
    write_file(Path("my data/sample_submission.csv"), "")
    write_file(Path(file), "\ufeff" + "".join(separator.join(line) + "\r\n" for line in lines))
    python, flag, code = shlex.split(get_exit_message(activity_reg.main, "--data", given).splitlines()[-1])
    exec(code)
    assert (python, flag) == ("python", "-c")
    assert runs.read_data("table.npz").fingerprint == save_npz({"x": x, "y": y}).fingerprint


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize(
    "stem",
    ["数" * 70, pytest.param("caf\udce9", marks=pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"))],
)
def test_an_unusual_file_name_gets_its_report(stem):
    np.savez(f"{stem}.npz", **GREY)
    activity_reg.main(["--data", f"{stem}.npz", "--method", "finetune", "--epochs", "1", "--tasks", "2"])
    assert (
        len(list(Path("results").rglob("custom.png"))) == 2 and len(read_csv_rows("results/activity_reg/custom")) == 1
    )


NAMES = np.array(["ant", "bee", "big cat", "dog", "eel", "fox", "gnu"])


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--setting disjoint --class-order shuffled",
        "--setting joint --class-order shuffled",
        "--split permute --tasks 2",
    ],
)
def test_the_record_has_the_label_of_each_output(no_figures, flags):
    content = make_arrays(7)
    data = save_npz(content, y=lambda y: NAMES[y])
    (record,) = activity_reg.run(f"--data data.npz --method finetune --epochs 1 --seeds 1 {flags}")
    assert [record] == read_records()
    true = {x.tobytes(): NAMES[y] for x, y in zip(content["x_test"], content["y_test"], strict=True)}
    for task in common.make_tasks(record.config, [data]):
        labels = [shared[task.index] for shared in record.labels] if "setting joint" in flags else record.labels
        assert [labels[k] for k in task.y_test] == [true[x.numpy().tobytes()] for x in task.x_test]
    assert shlex.split(read_csv_rows("results/activity_reg/custom")[0]["drawn_order"]) == record.class_order


def test_a_run_on_several_files_has_the_label_of_each_output(no_figures):
    for name, first in (("a", 0), ("b", 4)):
        content = make_arrays(3, seed=first)
        np.savez(name, x=content["x_train"], y=NAMES[first + content["y_train"]])
    line = "--datasets a.npz b.npz --experiment figure2 figure3 --method finetune --seeds 0 --epochs 1"
    apart, _, joint = reg_shortcomings.run(line)
    assert apart.labels == ["ant", "bee", "big cat", "eel", "fox", "gnu"]
    assert joint.labels == [["ant", "eel"], ["bee", "fox"], ["big cat", "gnu"]]


def make_exif(*tags):
    """EXIF bytes, from the tag, type and four bytes of each entry, so that one may be mistyped."""
    entries = b"".join(
        struct.pack("<HHI4s", tag, variant, 1 if variant == 3 else 4, value) for tag, variant, value in tags
    )
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


TURNS = {3: Image.Transpose.ROTATE_180, 5: Image.Transpose.TRANSPOSE, 6: Image.Transpose.ROTATE_90}


@pytest.mark.parametrize("orientation", TURNS)
@pytest.mark.parametrize(
    ("suffix", "more"), [("jpg", ()), ("png", ()), ("webp", ()), ("tif", ()), ("jpg", [(282, 2, b"abc\0")])]
)
def test_turned_photos_are_read_as_if_they_were_saved_upright(orientation, suffix, more):
    x, y, *_ = make_arrays(2, (4, 2, 3), 5).values()
    exif = make_exif((274, 3, bytes([orientation])), *more)
    for i, image in enumerate(Image.fromarray(pixels).resize((30, 90)) for pixels in x):
        for directory in ("upright", "turned"):
            Path(f"{directory}/{y[i]}").mkdir(parents=True, exist_ok=True)
        image.save(f"upright/{y[i]}/{i}.png")
        quality = {"quality": 100} if suffix in ("jpg", "webp") else {}
        image.transpose(TURNS[orientation]).save(f"turned/{y[i]}/{i}.{suffix}", exif=exif, **quality)
    upright, turned = (runs.read_data(directory).x.float() for directory in ("upright", "turned"))
    assert turned.shape == upright.shape == (8, 3, 64, 21) and (turned - upright).abs().mean() < 3
