"""The inputs and labels of each split in an .npz file, in the forms in which people save them."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cl_utils.errors import InputError

SPLITS = {"train": ("train", "training"), "test": ("test", "testing"), "val": ("val", "valid", "validation", "dev")}
LIKE_A_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev|eval|hold_?out)", re.IGNORECASE)
READ_ERRORS = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)

Splits = dict[str, tuple[np.ndarray, np.ndarray]]  # x and y, for "train" and any of "test" and "val"


def format_list(names: Iterable[object], max_size: int = 6) -> str:
    """Return `names` as text. A list of over `max_size` keeps both ends, where an odd name sorts."""
    texts = [str(name) for name in names]
    if len(texts) > max_size:
        texts[max_size // 2 : -(max_size // 2)] = [f"{len(texts) - 2 * (max_size // 2):,} more"]
    return ", ".join(texts)


def check_size(size: float, max_gb: float) -> None:
    if size > max_gb * 1e9:
        raise InputError(f"it would take {size / 1e9:.3g} GB, over the limit of {max_gb:g} GB. Raise --max-gb.")


def get_split_name(name: str) -> str:
    """Return the key of SPLITS that the directory or array `name` stands for, or ""."""
    return next((split for split, names in SPLITS.items() if name.lower() in names), "")


def convert_inputs(x: Any, name: str) -> np.ndarray:
    """Return the array x as vectors, or as images with their channels first. `name` is for messages."""
    x = np.asarray(x)
    if x.dtype.kind not in "buif" or x.ndim not in (2, 3, 4) or not x.size:
        raise InputError(f"{name} holds {x.dtype} in the shape {x.shape}. Save numbers: a vector or image per sample.")
    if not np.isfinite([x.min(), x.max()]).all():
        raise InputError(f"{name} holds NaN or infinite values. Remove or fill them.")
    if x.ndim == 2:
        return x
    if x.ndim == 3:
        return x[:, None]
    channels_first = x.shape[1] in (1, 3, 4)
    channels_last = x.shape[3] in (1, 3, 4)
    if channels_first == channels_last:
        raise InputError(f"the channel axis of {name}, {x.shape}, is unclear. Save N x H x W x 3, or flat vectors.")
    return x if channels_first else x.transpose(0, 3, 1, 2)


def convert_labels(y: Any, name: str) -> np.ndarray:
    """Return the array y as an integer or a string for each sample. `name` is for messages."""
    y = np.asarray(y)
    if y.ndim == 2 and 1 in y.shape:
        y = y.ravel()
    if y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        return y.argmax(1)
    if y.ndim == 1 and y.dtype.kind in "SU":
        if y.dtype.kind == "S":
            y = np.strings.decode(y, "utf-8", "backslashreplace")
        with suppress(ValueError, OverflowError):  # "10" comes after "9", unless "01" and "1" are both classes
            if len(np.unique(y.astype(int))) == len(np.unique(y)):
                return y.astype(int)
        return y
    if y.ndim != 1 or y.dtype.kind not in "buif" or not np.isfinite(y).all() or (y % 1).any():
        raise InputError(f"{name} holds NaNs, fractions or several labels per sample. Save one class for each sample.")
    return y.astype(int)


def read_npz(path: Path, max_gb: float, notes: list[str]) -> Splits:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise ValueError("it is not an .npz file")
    with zipfile.ZipFile(path) as archive:
        files = [name for name in archive.namelist() if name.lower().endswith(".npy")]
        if not files:
            raise ValueError("it is a zip of other files than arrays")
        members = find_array_members(files)
        if not {"x_train", "y_train"} <= members.keys():
            raise InputError(f"it holds {format_list(files)}. Name the arrays x_train, y_train, x_test and y_test.")

        pairs = {split: [members.get(f"x_{split}", ""), members.get(f"y_{split}", "")] for split in SPLITS}
        pairs = {split: pair for split, pair in pairs.items() if any(pair)}
        for split, pair in pairs.items():
            if not all(pair):
                raise InputError(f"it has only one of x_{split} and y_{split}. Save both, or neither.")
        unused = [file.removesuffix(".npy") for file in files if file not in members.values()]
        if len(pairs) == 1 and any(LIKE_A_SPLIT.search(name) for name in unused):
            raise InputError(f"it also holds {format_list(unused)}. Name a test set x_test and y_test, or remove them.")
        if unused:
            notes.append(f"left out: {format_list(unused)}")

        check_size(sum(read_array_size(archive, member) for member in members.values()), max_gb)
        read = np.lib.format.read_array
        return {split: (read(archive.open(x)), read(archive.open(y))) for split, (x, y) in pairs.items()}


def find_array_members(files: Sequence[str]) -> dict[str, str]:
    """Return which of the `files` in an archive is x_train, y_train, x_test and so on."""
    members = {}
    for file in files:
        kind, _, suffix = file.lower().removesuffix(".npy").partition("_")
        split = get_split_name(suffix or "train")
        if kind in ("x", "y") and split:
            if f"{kind}_{split}" in members:
                raise InputError(f"it has two arrays that could be {kind}_{split}. Keep one.")
            members[f"{kind}_{split}"] = file
    return members


def read_array_size(archive: zipfile.ZipFile, member: str) -> int:
    with archive.open(member) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise InputError(f"{member} holds pickled objects, which are never loaded. Save numbers or strings.")
    return math.prod(shape) * dtype.itemsize
