"""From a user's files to Datasets, by the rules in docs/own-data.md: no leakage, shared labels, and one scale."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import common
from cl_utils.errors import InputError
from cl_utils.npz import format_list
from common import Dataset
from runs.own_data.readers import read_splits
from runs.own_data.scaling import STANDARDISED, Samples, Scale, are_whole, iter_blocks

MAX_CLASSES = 10_000
NO_LABEL = ("-1", "-9", "-99", "-100", "-999", "-9999", "", "?", "nan", "unlabeled", "unlabelled")


def read_data(path: str | Path, max_gb: float = 4) -> Dataset:
    """Return the Dataset in `path`: an .npz file, or a directory with one subdirectory of images per class."""
    return read_together([path], max_gb)[0]


def read_together(paths: Sequence[str | Path], max_gb: float = 4, reserved: int = 0) -> list[Dataset]:
    """Return the Datasets in `paths`, with one scale and shared labels. The first labels are `reserved`."""
    files = []
    for path in paths:
        with prefix_errors(path):
            files.append(File(path, max_gb))
    test_hashes = hash_inputs(*(file.get_samples("test") for file in files))
    for file in files:
        with prefix_errors(file.path):
            file.drop_copies(test_hashes)
    datasets = []
    for file, classes, scale in zip(files, get_class_lists(files, reserved), compute_scales(files), strict=True):
        with prefix_errors(file.path):
            datasets.append(file.to_dataset(classes, scale))
    return datasets


@contextmanager
def prefix_errors(name: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


class File:
    """One of a user's files. Each split is some rows of an array, sorted by class and else in the saved order."""

    def __init__(self, path: str | Path, max_gb: float) -> None:
        self.path = path
        self.notes: list[str] = []
        self.arrays, self.original_indices = read_splits(Path(path).expanduser(), max_gb, self.notes)
        self.classes = np.unique(self.arrays["train"][1]).tolist()
        if len(self.classes) > MAX_CLASSES:
            raise InputError(f"it has {len(self.classes):,} classes, over the limit of {MAX_CLASSES:,}. Are they ids?")
        check_labelled(self.classes)
        for split, (_, y) in self.arrays.items():
            unseen = set(map(str, np.unique(y))) - set(map(str, self.classes))
            if unseen:
                raise InputError(f"the class {min(unseen)} has no training samples. Add some, or drop it from {split}.")
        self.rows = {split: np.argsort(y, kind="stable") for split, (_, y) in self.arrays.items()}
        self.origin = "as given"
        if "test" not in self.rows:
            self.origin = "the last fifth of each class"
            is_held_out = self.mask_last_of_each_class(5)
            self.arrays["test"] = self.arrays["train"]
            self.rows = {"train": self.rows["train"][~is_held_out], "test": self.rows["train"][is_held_out]}
        if len(self.classes) < 2 or not len(self.rows["test"]):
            raise InputError("it has too little to learn from. Give it two classes or more, with several samples each.")

        is_table = not Scale([self.get_samples("train")]).is_picture and self.arrays["train"][0].ndim == 2
        self.may_repeat = is_table and has_natural_repeats(self.get_samples("train"))

    def get_samples(self, split: str) -> Samples:
        return self.arrays[split][0], self.rows[split]

    def get_labels(self, split: str) -> np.ndarray:
        return self.arrays[split][1][self.rows[split]]

    def mask_last_of_each_class(self, parts: int) -> np.ndarray:
        """Return a mask of the last 1 / `parts` of each class. That keeps related samples, such as frames, together."""
        _, counts = np.unique(self.get_labels("train"), return_counts=True)
        held_out_counts = np.minimum(np.maximum(counts // parts, 1), counts - 1)
        is_last = np.arange(counts.sum()) >= np.repeat(counts.cumsum() - held_out_counts, counts)
        original_indices = self.original_indices[self.rows["train"]]
        return np.isin(original_indices, original_indices[is_last])  # an augmented copy stays with its original

    def mask_copies(self, split: str, others: np.ndarray) -> np.ndarray:
        """Return a mask of the split's inputs whose keys are among the `others`."""
        if self.may_repeat:
            return np.zeros(len(self.rows[split]), bool)
        return np.isin(hash_inputs(self.get_samples(split)), others)

    def drop_copies(self, test_hashes: np.ndarray) -> None:
        if "val" in self.rows:
            self.rows["val"] = self.rows["val"][~self.mask_copies("val", test_hashes)]
            test_hashes = np.concatenate([test_hashes, hash_inputs(self.get_samples("val"))])
            if not len(self.rows["val"]):
                self.notes.append("its validation set is a copy of the test set, and is left out")
                del self.rows["val"]
        copies = self.mask_copies("train", test_hashes)
        self.rows["train"] = self.rows["train"][~copies]
        if copies.any():
            self.notes.append(f"{copies.sum():,} copies of test or validation inputs left the training set")
        lost = set(self.classes) - set(np.unique(self.get_labels("train")).tolist())
        if lost:
            raise InputError(f"every training input of class {min(lost)} is also held out. Give a separate test set.")

    def to_dataset(self, classes: Sequence[object], scale: Scale) -> Dataset:
        index = {str(label): position for position, label in enumerate(classes)}
        x = {split: scale.apply(self.get_samples(split)) for split in self.rows}
        y = {split: np.array([index[str(k)] for k in self.get_labels(split).tolist()], int) for split in self.rows}
        data = common.make_dataset(x["train"], y["train"], x["test"], y["test"])

        if "val" in self.rows:
            is_training = np.ones(len(data.y), bool)
        else:
            is_held_out = self.mask_last_of_each_class(10)
            held_out_hashes = hash_inputs((self.arrays["train"][0], self.rows["train"][is_held_out]))
            is_training = ~is_held_out & ~self.mask_copies("train", held_out_hashes)
            # A class that is all copies is not validated.
            is_unvalidated = ~np.isin(y["train"], y["train"][is_training])
            is_held_out, is_training = is_held_out & ~is_unvalidated, is_training | is_unvalidated
            x["val"], y["val"] = x["train"][is_held_out], y["train"][is_held_out]
        validation = common.make_dataset(x["val"], y["val"], x["val"], y["val"])

        background = 0.0
        if scale.kind != STANDARDISED:
            background = round(float(common.as_floats(data.x[:: len(data.x) // 1000 + 1]).median()), 3)
        summary = [
            f"{len(self.classes)} classes ({format_list(self.classes, 10)})",
            f"{len(data.y):,} training samples",
            f"{len(data.y_test):,} test samples, {self.origin}",
            *([f"{len(validation.y):,} validation samples, as given"] if "val" in self.rows else []),
            f"shape {' x '.join(map(str, data.x.shape[1:]))}",
            scale.kind,
        ]
        parts = validation.x, validation.y, torch.from_numpy(is_training)
        about = "; ".join(summary + self.notes)
        return replace(data, about=about, labels=tuple(classes), background=background, validation=parts)


def hash_inputs(*sets: Samples) -> np.ndarray:
    """Return a hash of each input, the same whichever type it was saved in. Adding 0 turns -0 into 0."""
    rows = (row for block in iter_blocks(*sets) for row in block.astype(np.float32) + np.float32(0))
    return np.fromiter((hash(row.tobytes()) for row in rows), np.int64)


def has_natural_repeats(samples: Samples) -> bool:
    """Return True if different samples of a table may have equal rows, as with counts, categories or fractions.

    That holds for whole numbers, and if the values in each column repeat often enough for 1% of rows to do so.
    """
    if all(are_whole(block) for block in iter_blocks(samples)):
        return True
    x, rows = samples
    sampled_rows = rows[:: len(rows) // 10_000 + 1]
    expected_repeats = float(len(rows))  # of one row, if the columns were independent
    for column in x.T:
        _, counts = np.unique(column[sampled_rows], return_counts=True)
        expected_repeats *= (counts * (counts - 1)).sum() / len(sampled_rows) ** 2
        if expected_repeats < 0.01:
            return False
    return True


def check_labelled(classes: Sequence[object]) -> None:
    """Refuse a usual mark for "no label", unless it is one of several negative classes, or of just -1 and 1."""
    names = [str(label).strip().lower() for label in classes]
    markers = [name for name in names if name in NO_LABEL]
    if markers and sum(name.startswith("-") for name in names) < 2 and set(names) != {"-1", "1"}:
        raise InputError(f'the label "{markers[0]}" may mean "unlabelled". Remove those samples, or rename the class.')


def get_class_lists(files: Sequence[File], reserved: int) -> list[list[object]]:
    """Return each file's labels, in the order of the outputs. If any two share a label, all files share one list."""
    labels = [*range(reserved), *(label for file in files for label in file.classes)]
    distinct = list({str(label): label for label in labels}.values())
    if len(distinct) == len(labels):
        return [file.classes for file in files]
    with prefix_errors("the files together"):
        check_labelled(distinct)
    others = sorted(distinct[reserved:], key=lambda label: (isinstance(label, str), label))
    return [distinct[:reserved] + others] * len(files)


def compute_scales(files: Sequence[File]) -> list[Scale]:
    """Return the scale of each of `files`. Images are scaled to 0-1 separately, and other inputs share one scale."""
    training = [file.get_samples("train") for file in files]
    separate_scales = [Scale([samples]) for samples in training]
    if len(files) < 2 or all(scale.is_picture for scale in separate_scales):
        return separate_scales
    shapes = [x.shape[1:] for x, _ in training]
    if len(set(shapes)) > 1:
        raise InputError(f"Only images of pixels are resized, not inputs of the shapes {shapes}. Give them one shape.")
    return [Scale(training)] * len(files)
