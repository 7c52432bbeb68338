"""The official files of each data set become arrays. A file that is missing is downloaded."""

import gzip
import io
import math
import pickle
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
lazy import torchvision
lazy from torchvision.datasets import CIFAR100

from cl_utils.archives import find_archive, iter_members
from cl_utils.downloads import REDOWNLOAD_HINT, download_file
from cl_utils.errors import InputError
from cl_utils.files import compute_md5, open_atomically
from cl_utils.npz import READ_ERRORS, convert_inputs, convert_labels, read_npz
from cl_utils.progress import make_progress_bar

ARRAYS = ("x_train", "y_train", "x_test", "y_test")


# ---------------------------------------------- Fashion-MNIST and KMNIST ----------------------------------------------

IDX_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
IDX_SETS = {  # by torchvision's name: a mirror to try before its own, and the MD5 of each file, uncompressed
    "FashionMNIST": (
        "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/",
        "f4a8712d7a061bf5bd6d2ca38dc4d50a 9018921c3c673c538a1fc5bad174d6f9 8181f5470baa50b63fa0f6fddb340f0a "
        "15d484375f8d13e6eb1aabb0c3f46965",
    ),
    "KMNIST": (
        "https://huggingface.co/datasets/tanganke/kmnist/resolve/c069cb84fc8b936f73c01c933a54fc57345a9c87/raw/",
        "92be26ec9822e900ac425d0a0aa84ced 949e75301f8813e0dc5800dcc320fc52 bf305b8cd328700fbc17f5acbc2856d2 "
        "9f55f451c0988b028eccdf7d5cc265ab",
    ),
}


def decompress_verified(content: bytes, checksum: str) -> bytes:
    """Return `content`, decompressed if it was gzipped, or b"" if its MD5 is not `checksum`."""
    with suppress(OSError, EOFError, zlib.error):
        content = gzip.decompress(content)
    return content if compute_md5(content) == checksum else b""


def read_idx_arrays(name: str, data_dir: Path) -> list[np.ndarray]:
    """Return x, y, x_test and y_test of the data set `name`, from the IDX files in torchvision's layout."""
    mirror, checksums = IDX_SETS[name]
    arrays = []
    for stem, checksum in zip(IDX_FILES, checksums.split(), strict=True):
        path = data_dir / name / "raw" / stem
        if not path.exists():
            path = path.with_name(f"{stem}.gz")
        if not path.exists():
            urls = [base + path.name for base in (mirror, *getattr(torchvision.datasets, name).mirrors)]
            manual_files = ", ".join(f"{file}.gz" for file in IDX_FILES)
            download_file(urls, path, partial(decompress_verified, checksum=checksum), manual_files)
        array = np.frombuffer(decompress_verified(path.read_bytes(), checksum), np.uint8)
        if not len(array):
            raise InputError(f"{path} is damaged, or is not from {name}. {REDOWNLOAD_HINT}")
        arrays.append(array[16:].reshape(-1, 28, 28) if "images" in stem else array[8:])  # after the header
    return arrays


# ------------------------------------------------------ notMNIST ------------------------------------------------------

LETTERS = "AFBGCHDIEJ"  # in the order of the five tasks: A/F, B/G, C/H, D/I, E/J
NOTMNIST_MIRRORS = ("https://commondatastorage.googleapis.com/books1000/", "http://yaroslavvb.com/upload/notMNIST/")
NOTMNIST = {  # the archive's MD5, and the number of its readable images
    "notMNIST_large": ("70a95b805ecfb6592c48e196df7c1499", 529_114),
    "notMNIST_small": ("c9890a473a9769fda4bdf314aaf500dd", 18_724),
}


def read_notmnist(directory: Path, stem: str) -> tuple[np.ndarray, np.ndarray, str]:
    """Return the images and labels of the archive `stem`, cached, and a note if it is not the official one."""
    checksum, official_count = NOTMNIST[stem]
    urls = [f"{url}{stem}.tar.gz" for url in NOTMNIST_MIRRORS]
    # The large set is tested on the small.
    manual_files = " and ".join(sorted({f"{stem}.tar.gz", "notMNIST_small.tar.gz"}))
    source = find_archive(directory, stem, urls, checksum, manual_files)

    files = sorted(source.rglob("*")) if source.is_dir() else [source]
    version = compute_md5(str([(file.stat().st_size, file.stat().st_mtime_ns) for file in files]).encode())
    cache = directory / f"{stem}.cache.npz"
    x = None
    with suppress(*READ_ERRORS, KeyError), np.load(cache) as saved:
        if saved["version"] == version:
            x, y = saved["x"], saved["y"]
    if x is None:
        x, y = decode_notmnist(source, official_count)
        with suppress(OSError), open_atomically(cache) as output:  # the data directory may be read-only
            np.savez(output, x=x, y=y, version=version)
    return x, y, "" if len(x) == official_count else f"a substitute for {stem}, of {len(x):,} images"


def decode_notmnist(source: Path, expected: int) -> tuple[np.ndarray, np.ndarray]:
    images = []
    unreadable_count = 0
    for name, content in make_progress_bar(iter_members(source), f"Decoding {source.name}", expected):
        letter, file = f"/{name}".split("/")[-2:]
        if letter not in list(LETTERS) or not file.endswith(".png") or file.startswith("._"):
            continue
        try:
            image = Image.open(io.BytesIO(content), formats=["PNG"]).convert("L")
            images.append((LETTERS.index(letter), file, np.asarray(image).reshape(28, 28).tobytes()))
        except OSError, SyntaxError, ValueError, Image.DecompressionBombError:
            unreadable_count += 1
    print(f"{source.name}: {len(images):,} images; {unreadable_count} unreadable ones skipped.")
    images.sort()  # the same order, however they were packed
    x = np.frombuffer(b"".join(pixels for _, _, pixels in images), np.uint8).reshape(-1, 28, 28)
    y = np.array([label for label, _, _ in images])
    if len(set(y)) < len(LETTERS):
        raise InputError(f"{source} lacks some of the letters A to J. {REDOWNLOAD_HINT}")
    return x, y


# ----------------------------------------------------- CIFAR-100 ------------------------------------------------------

CIFAR_MIRROR = "https://zenodo.org/records/10089977/files/cifar-100-python.tar.gz?download=1"


def sort_by_class(*arrays: np.ndarray) -> list[np.ndarray]:
    x, y, x_test, y_test = arrays
    train = np.argsort(y, kind="stable")
    test = np.argsort(y_test, kind="stable")
    return [x[train], y[train], x_test[test], y_test[test]]


def read_cifar_archive(directory: Path) -> list[np.ndarray]:
    """Return x, y, x_test and y_test from the archive or directory that torchvision downloads."""
    manual_files = f"{CIFAR100.filename} or a cifar100.npz"
    slow_urls = [CIFAR100.url]  # the official host is reported to take 40 minutes
    source = find_archive(directory, CIFAR100.base_folder, [CIFAR_MIRROR], CIFAR100.tgz_md5, manual_files, slow_urls)
    files = {compute_md5(content): content for _, content in iter_members(source)}
    arrays = []
    for name, checksum in CIFAR100.train_list + CIFAR100.test_list:
        if checksum not in files:
            raise InputError(f'{source} has no intact "{name}" file. {REDOWNLOAD_HINT}')
        batch = pickle.loads(files[checksum], encoding="latin1")  # only the official bytes get here
        arrays += [batch["data"].reshape(-1, 3, 32, 32), np.array(batch["fine_labels"])]
    return arrays


def read_cifar_npz(path: Path) -> list[np.ndarray]:
    """Return x, y, x_test and y_test from the .npz file `path`. Pixels may run to 255 or to 1."""
    arrays = []
    try:
        splits = read_npz(path, math.inf, notes=[])
        for x, y in (splits["train"], splits["test"]):
            x = convert_inputs(x, "x")
            if x.ndim != 4 or not 0 <= x.min() <= x.max() <= 255:
                raise InputError(f"x must hold images of pixels, got the shape {x.shape}")
            pixels = x * np.float32(255) if x.max() <= 1 else x
            arrays += [pixels.round().astype(np.uint8), convert_labels(y, "y")]
    except (*READ_ERRORS, KeyError, InputError) as error:
        raise InputError(f"{path} cannot be read ({error!r}). Save {', '.join(ARRAYS)} in it, or delete it.") from None
    classes = np.unique(arrays[1])  # labels may start at 1
    return [arrays[0], classes.searchsorted(arrays[1]), arrays[2], classes.searchsorted(arrays[3])]
