"""The inputs and labels of each split in a user's .npz file or image directory."""

import math
import os
import re
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cl_utils import npz
from cl_utils.errors import InputError
from cl_utils.npz import LIKE_A_SPLIT, READ_ERRORS, Splits, format_list, get_split_name
from cl_utils.progress import make_progress_bar

MAX_IMAGE_SIDE = 64  # the images of a directory are shrunk to this
TEST_NAME = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval|hold_?out)(_?(set|data))?(?![a-z])", re.I)
COPY_DIRECTORY = re.compile(r"[\\/]aug(ment\w*|s)?[\\/_-]", re.I)
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
ORIENTATION = 274  # the EXIF tag
TABLE_SEPARATORS = {".csv": ",", ".tsv": "\t"}
FORMAT_HINT = "Give an .npz file, made by np.savez(path, x=inputs, y=labels), or an unpacked directory of images."
JOIN_HINT = "If you have arrays, join them in one .npz file, by np.savez(path, x=inputs, y=labels)."


def read_splits(path: Path, max_gb: float, notes: list[str]) -> tuple[Splits, np.ndarray]:
    """Return the inputs and labels of each split in `path`, and for each training sample the index of its original.

    What is changed or left out is added to `notes`.
    """
    reject_table(path)
    try:
        if path.is_dir():
            saved, original_indices = read_image_directory(path, max_gb, notes)
        else:
            saved = npz.read_npz(path, max_gb, notes)
            original_indices = np.arange(saved["train"][1].size)
    except READ_ERRORS as error:
        raise InputError(f"cannot be read ({error}). {FORMAT_HINT}") from None
    splits = {}
    for split, (x, y) in saved.items():
        splits[split] = npz.convert_inputs(x, f"x_{split}"), npz.convert_labels(y, f"y_{split}")
    for split, (x, y) in splits.items():
        if len(x) != len(y):
            raise InputError(f"x_{split} has the shape {x.shape}, for {len(y)} labels. Save one label per input.")
        if x.shape[1:] != splits["train"][0].shape[1:]:
            raise InputError(f"x_{split} has the shape {x.shape}, unlike x_train. Save all inputs in one shape.")
    if "val" in splits and "test" not in splits:
        splits["test"] = splits.pop("val")
        notes.append("its validation set is the test set")
    return splits, original_indices


def reject_table(path: Path) -> None:
    """Raise InputError with the command that converts it, if `path` is a CSV file or holds one and no classes."""
    files = [path]
    if path.is_dir():
        has_classes = len(list_subdirectories(path)) > 1
        files = [] if has_classes else sorted(path.iterdir(), key=lambda file: "train" not in file.name)
    for file in files:
        if file.suffix.lower() in TABLE_SEPARATORS:
            separator = TABLE_SEPARATORS[file.suffix.lower()]
            options = f"delimiter={separator!r}, skiprows=1, comments=None, quotechar=chr(34), encoding='utf-8'"
            load = f"np.loadtxt({file.as_posix()!r}, str, {options})"
            save = "np.savez('table.npz', x=t[:, 1:].astype(float), y=t[:, 0])"
            raise InputError(
                f"{file.name} is a table, which we do not read. If it has a header row, and the label in its first "
                f'column, this makes table.npz of it:\npython -c "import numpy as np; t = {load}; {save}"'
            )


# ---------------------------------------------- Directories of images -------------------------------------------------


def read_image_directory(root: Path, max_gb: float, notes: list[str]) -> tuple[Splits, np.ndarray]:
    split_directories = find_split_directories(root)
    splits = {split: list_labelled_images(directory) for split, directory in split_directories.items()}
    original_indices = find_originals(splits["train"], split_directories["train"])
    order = original_indices.argsort(kind="stable")  # each copy moves next to its original
    training_images = list(splits["train"].items())
    splits["train"] = dict(training_images[index] for index in order)
    used = {file for images in splits.values() for file in images}
    directories = {os.path.dirname(file) for file in used}
    # A link is listed as a file.
    links = {str(link) for directory in directories for link in (directory, *Path(directory).parents)}
    files = [file.removeprefix(f".{os.sep}") for file in list_files(root)]
    unused = [os.path.relpath(file, root) for file in files if file not in used and file not in links]
    if unused:
        notes.append(f"left out: {format_list(unused, 4)}")

    headers = [read_image_header(file) for file in make_progress_bar(splits["train"], "Measuring the images")]
    sizes = Counter(size for size, _ in headers)
    width, height = sizes.most_common(1)[0][0]
    shrink = max(1, max(width, height) / MAX_IMAGE_SIDE)
    size = max(1, round(width / shrink)), max(1, round(height / shrink))
    if set(sizes) != {size}:
        notes.append(f"resized, most often from {height} x {width}")
    npz.check_size(len(used) * 3 * math.prod(size), max_gb)

    arrays = {}
    for split, images in splits.items():
        pixels = [read_pixels(file, size) for file in make_progress_bar(images, f"Reading the {split} images")]
        arrays[split] = np.stack(pixels), np.array(list(images.values()))
    x, _ = arrays["train"]
    if x.max() < 64 and any(mode[0] in "IF" for _, mode in headers):
        raise InputError("its images use under a quarter of their range. Stretch them, or save them in an .npz file.")
    saved_as_grey = sum(Image.getmodebase(mode) == "L" for _, mode in headers) > len(headers) / 2
    if saved_as_grey and (x == x[..., :1]).all():
        arrays = {split: (x[..., 0], y) for split, (x, y) in arrays.items()}
    return arrays, original_indices[order]


def find_originals(labels: dict[str, str], root: Path) -> np.ndarray:
    """Return for each file of `labels` the index of the file that it is an augmented copy of, or else its own.

    A copy's name is that of a file of its class with more words, as in aug_x.png, or it is in a directory aug*/.
    """
    names = [tuple(re.findall(r"[^\W_]+", os.path.splitext(os.path.basename(file))[0])) for file in labels]
    in_copy_directory = [bool(COPY_DIRECTORY.search(file.removeprefix(str(root)))) for file in labels]
    keys = list(zip(labels.values(), names, strict=True))
    indices = {key: index for index, key in enumerate(keys) if not in_copy_directory[index]}

    original_indices = np.arange(len(keys))
    for index in sorted(range(len(keys)), key=lambda index: len(names[index])):  # originals first
        label, words = keys[index]
        spans = sorted(combinations(range(len(words) + 1), 2), key=lambda span: (span[0] - span[1], -span[1]))
        for start, stop in spans:  # the longest first
            is_renamed = any(not word.isdigit() for word in words[:start] + words[stop:]) or in_copy_directory[index]
            if is_renamed and (label, words[start:stop]) in indices:
                original_indices[index] = original_indices[indices[label, words[start:stop]]]
                break

    # cat.png is not the original of cat_a.png, cat_b.png and most other files of its class.
    class_sizes = Counter(labels.values())
    is_common_name = 2 * np.bincount(original_indices)[original_indices] > [class_sizes[label] for label, _ in keys]
    return np.where(is_common_name, np.arange(len(keys)), original_indices)


def is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def get_natural_sort_key(name: str) -> tuple[str, str]:
    """Return a key for sorting, by which frame9 comes before frame10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def list_files(directory: str | Path) -> list[str]:
    """Return the visible files in a directory and below it, in order. They are strings, which are faster than Paths."""
    files = []
    with os.scandir(directory) as entries:
        for entry in sorted(entries, key=lambda entry: get_natural_sort_key(entry.name)):
            if is_visible(entry.name):
                files += list_files(entry.path) if entry.is_dir(follow_symlinks=False) else [entry.path]
    return files


def list_subdirectories(directory: Path) -> dict[str, Path]:
    with os.scandir(directory) as entries:
        names = [entry.name for entry in entries if entry.is_dir() and is_visible(entry.name)]
    return {name: directory / name for name in sorted(names, key=get_natural_sort_key)}


def find_split_directories(root: Path) -> dict[str, Path]:
    """Return the directory that holds the classes of each split."""
    hint = "Put the class directories under train/ and test/."
    subdirectories = list_subdirectories(root)
    splits: dict[str, Path] = {}
    for name, directory in subdirectories.items():
        split = get_split_name(name)
        if split and splits.setdefault(split, directory) != directory:
            raise InputError(f"both {splits[split].name}/ and {name}/ could be one split. Keep one.")

    # With images of its own, "train" may be a class.
    if "train" not in splits or not list_subdirectories(splits["train"]):
        repeated = Counter(name for directory in subdirectories.values() for name in list_subdirectories(directory))
        looks_split = all(LIKE_A_SPLIT.search(name) for name in subdirectories) or {"train", "test"} <= splits.keys()
        if (subdirectories and looks_split) or sum(count > 1 for count in repeated.values()) > 1:
            raise InputError(f"it is unclear whether {format_list(subdirectories)} are classes or splits. {hint}")
        ambiguous = [name for name in subdirectories if TEST_NAME.search(name)]
        if ambiguous and "invalid" not in map(str.lower, subdirectories):  # beside that class, "valid" is one too
            raise InputError(f"{ambiguous[0]}/ may be a class, or a test set. {hint} There they may have any name.")
        return {"train": root}

    if len(splits) == 1:
        classes = list_subdirectories(splits["train"]).keys()
        for name, directory in subdirectories.items():
            if directory != splits["train"] and classes & list_subdirectories(directory).keys():
                raise InputError(f"{name}/ has classes too, but is not named as a test set. {hint}")
    return splits


def list_labelled_images(split: Path) -> dict[str, str]:
    """Return the class of each image file in a directory of classes."""
    classes = list_subdirectories(split)
    if len(classes) < 2:
        raise InputError(f"{split} has {len(classes)} subdirectories. Give it one for each class. {JOIN_HINT}")
    images: dict[str, str] = {}
    nested = []  # the class directories that hold nothing but several directories of images, as one of classes would
    for label, directory in classes.items():
        files = [file for file in list_files(directory) if file.lower().endswith(IMAGE_SUFFIXES)]
        if not files:
            raise InputError(f"the class directory {directory} has no images. Fill it, or remove it. {JOIN_HINT}")
        images |= dict.fromkeys(files, label)
        parents = {os.path.dirname(file) for file in files}
        if len(parents) > 1 and str(directory) not in parents:
            nested.append(directory)
    if 0 < len(nested) < len(classes):
        raise InputError(f"{nested[0]} may be a class, or hold the classes. Give that directory, or nest all alike.")
    return images


@contextmanager
def open_image(file: str) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, SyntaxError, ValueError, TypeError, struct.error, Image.DecompressionBombError) as error:
        raise InputError(f"{file} is not a readable image ({error}). Replace or remove it.") from None


def read_image_header(file: str) -> tuple[tuple[int, int], str]:
    """Return an image's size once it is upright, and its mode."""
    with open_image(file) as image:
        if image.format == "TIFF":  # some versions of Pillow turn its size on opening it, and all do on loading it
            image.load()
        is_turned = Image.Image.getexif(image).get(ORIENTATION) in (5, 6, 7, 8)  # a PNG's own getexif would decode it
        return (image.height, image.width) if is_turned else image.size, image.mode


def read_pixels(file: str, size: tuple[int, int]) -> np.ndarray:
    """Return an image's pixels as bytes in colour: upright, on white, and at the given size."""
    with open_image(file) as image:
        if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
            raise InputError(f"{file} is a stack of images. Save each in a file of its own.")
        image.draft(None, (2 * max(size), 2 * max(size)))  # a large JPEG is decoded at down to an eighth of its size
        if ORIENTATION in image.getexif():
            image.info.pop("exif", None)  # or Pillow would write the tags anew, which fails on a mistyped one
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode[0] in "IF":  # 16-bit, or floats from 0 to 1
            values = np.asarray(image)
            max_value = 1 if image.mode == "F" else 65535
            if not 0 <= values.min() <= values.max() <= max_value:
                raise InputError(f"{file} has values outside 0 to {max_value}. Scale them, or save an .npz file.")
            levels = (values * 255).round() if image.mode == "F" else values >> 8
            image = Image.fromarray(levels.astype(np.uint8))
        if image.mode not in ("L", "RGB") or "transparency" in image.info:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(image.convert("RGB").resize(size))
