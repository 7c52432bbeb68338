"""Downloads, against a server on 127.0.0.1, and the archives that users put in the data directory."""

import gzip
import io
import pickle
import shutil
import ssl
import sys
import tarfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path
from unittest import mock
from urllib.error import URLError

import numpy as np
import pytest
import torchvision
from conftest import get_exit_message, make_arrays, read_csv_rows
from PIL import Image
from scipy import ndimage

import activity_reg
import common
import reg_shortcomings
import runs
from cl_utils import datasets, downloads
from cl_utils.files import compute_md5

CLEAN = make_arrays(10, (28, 28), 3, 1)
IDX = {
    name: bytes(16 if part.ndim == 3 else 8) + part.astype(np.uint8).tobytes()
    for name, part in zip(datasets.IDX_FILES, CLEAN.values(), strict=True)
}
FAULTS = ("stall", "forbidden", "page", "cut")


@pytest.fixture
def server(monkeypatch):
    """Serves KMNIST's files, made up, at /good/, and fails in its own way at each of FAULTS."""
    over, requests = threading.Event(), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            _, variant, name = self.path.split("/")
            requests.append((variant, name, self.headers["User-Agent"]))
            if variant == "busy" and requests.count(requests[-1]) < 3:
                variant = "forbidden"
            over.wait(1.5 * downloads.TIMEOUT if variant == "slow" else 0)
            body = b"<html>Sign in</html>" if variant == "page" else gzip.compress(IDX[name.removesuffix(".gz")])
            self.send_response(403 if variant == "forbidden" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            with suppress(OSError):  # the client may have given up
                self.wfile.write(body[: len(body) // 2] if variant in ("stall", "cut") else body)
            over.wait(30 if variant == "stall" else 0)

        def log_message(self, *args):
            pass

    def mirrors(*kinds):
        first, *others = (f"http://127.0.0.1:{httpd.server_port}/{variant}/" for variant in kinds)
        monkeypatch.setattr(torchvision.datasets.KMNIST, "mirrors", others)
        monkeypatch.setitem(datasets.IDX_SETS, "KMNIST", (first, " ".join(map(compute_md5, IDX.values()))))
        return requests

    monkeypatch.setattr(downloads, "TIMEOUT", 0.1)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield mirrors
        over.set()
        httpd.shutdown()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_download_leaves_nothing_behind(server, fault, tmp_path):
    server(fault)
    with pytest.raises(common.InputError, match=f"(?s)/{fault}/.*Put train-images.*--quick"):
        common.DATASETS["kmnist"](tmp_path)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_later_mirror_is_used(server, tmp_path):
    server(*FAULTS, "good")
    assert common.DATASETS["kmnist"](tmp_path).fingerprint == common.make_dataset(*CLEAN.values()).fingerprint
    assert len(list((tmp_path / "KMNIST" / "raw").iterdir())) == 4


@pytest.mark.parametrize("variant", ["busy", "slow"])
def test_the_only_mirror_gets_more_tries_and_more_time(server, variant, tmp_path):
    requests = server(variant)
    assert common.DATASETS["kmnist"](tmp_path).fingerprint == common.make_dataset(*CLEAN.values()).fingerprint
    assert len(requests) > len(IDX) and all(agent.startswith("continual-regularization/") for *_, agent in requests)


def test_zenodo_gets_all_its_tries_before_cifar_s_slow_host(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "fetch_url", fetch := mock.Mock(side_effect=TimeoutError))
    with pytest.raises(common.InputError, match=r"(?s)downloaded:\n  https://zenodo.org/.*toronto"):
        common.load_cifar100(tmp_path)
    assert ["zenodo" in call.args[0] for call in fetch.mock_calls] == [True] * 3 + [False] * 3


@pytest.mark.parametrize("system", ["darwin", "linux"])
def test_a_mac_without_certificates_is_told_how_to_get_them(tmp_path, monkeypatch, system):
    error = URLError(ssl.SSLCertVerificationError(1, "[SSL: CERTIFICATE_VERIFY_FAILED] certificate verify failed"))
    monkeypatch.setattr(downloads, "fetch_url", mock.Mock(side_effect=error))
    monkeypatch.setattr(sys, "platform", system)
    with pytest.raises(common.InputError) as caught:
        common.DATASETS["kmnist"](tmp_path)
    assert ("Install Certificates.command" in str(caught.value)) == (system == "darwin")


def test_copies_are_judged_by_their_content(server, tmp_path):
    server("forbidden")
    (directory := tmp_path / "KMNIST" / "raw").mkdir(parents=True)
    for i, (name, content) in enumerate(IDX.items()):  # all four pairings of name and packing
        (directory / (name + ".gz" * (i % 2))).write_bytes(gzip.compress(content, 1) if i // 2 else content)
    assert common.DATASETS["kmnist"](tmp_path).fingerprint == common.make_dataset(*CLEAN.values()).fingerprint
    (directory / datasets.IDX_FILES[0]).write_bytes(IDX[datasets.IDX_FILES[0]][:-1])
    with pytest.raises(common.InputError, match="train-images-idx3-ubyte is damaged"):
        common.DATASETS["kmnist"](tmp_path)


def test_offline_a_command_draws_what_needs_no_download_and_then_reports_what_to_put_where():
    message = get_exit_message(reg_shortcomings.main, "--seeds", "0", "--epochs", "1")
    assert all(message.count(str(Path("data", name, "raw"))) == 1 for name in ("FashionMNIST", "KMNIST"))
    assert all(
        text in message for text in ("Skipped figure1, figure2, figure3", "t10k-labels-idx1-ubyte.gz", "--quick")
    )
    assert sorted(path.stem for path in Path().glob("results/*/*/*.png")) == ["figure4", "figure5", "figure6"]
    assert "notMNIST_large.tar.gz and notMNIST_small.tar.gz" in get_exit_message(
        activity_reg.main, "--experiment", "table2"
    )


def test_all_reports_what_it_skips_does_the_rest_and_fails(capsys, no_figures):
    flags = ["--experiment", "all", "--method", "finetune", "--tasks", "2", "--epochs", "1", "--batch-size", "2000"]
    assert "Skipped table2, figure2, table2-small, noise, weak-ewc, fellowship" in get_exit_message(
        activity_reg.main, *flags
    )
    assert (
        capsys.readouterr().err.startswith("Skipping table2") and len(read_csv_rows("results/activity_reg/table1")) == 1
    )


def write_archive(path, files):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def make_letter_files(stem, count):
    files, made = {f"{stem}/A/empty.png": b"", f"{stem}/B/broken.png": b"\x89PNG"}, make_arrays(10, (28, 28), count, 0)
    for i, (x, y) in enumerate(zip(made["x_train"], made["y_train"], strict=True)):
        Image.fromarray(x).save(file := io.BytesIO(), "PNG")
        files[f"{stem}/{'ABCDEFGHIJ'[y]}/{i}.png"] = file.getvalue()
    return files


def test_notmnist_is_decoded_once_and_counts_what_it_skips(tmp_path, capsys):
    files, directory = make_letter_files("notMNIST_small", 5), tmp_path / "data"
    files["notMNIST_small/A/copy.png"] = files["notMNIST_small/A/0.png"]
    write_archive(
        directory / "notMNIST_small.tar.gz", files | {"../outside.txt": b"x", str(tmp_path / "absolute.txt"): b"x"}
    )
    data = common.load_notmnist_small(directory)
    assert "51 images; 2 unreadable" in capsys.readouterr().out and (len(data.y), len(data.y_test)) == (40, 10)
    assert [path.name for path in tmp_path.iterdir()] == ["data"] and "substitute" in data.stand_in
    assert common.load_notmnist_small(directory).fingerprint == data.fingerprint and not capsys.readouterr().out
    x, y, _ = datasets.read_notmnist(directory, "notMNIST_small")
    assert (x[y == 1] == make_arrays(10, (28, 28), 5, 0)["x_train"][5]).all((1, 2)).any()  # F is paired with A


def test_shifted_notmnist_has_every_shift_of_a_training_image_and_none_of_those_it_is_scored_on(monkeypatch):
    small = common.make_dataset(*make_arrays(10, (7, 7), 4, 2).values())
    monkeypatch.setattr(common, "load_notmnist_small", lambda directory: small)
    data = common.load_notmnist_shifted(Path("data"))

    def shifts(x, y):
        moves = list(product(range(-2, 3), repeat=2))
        pairs = zip(x[:, 0].numpy(), y.tolist(), strict=True)
        return sorted((ndimage.shift(image, move, order=0).tobytes(), k) for image, k in pairs for move in moves)

    def samples(x, y):
        return sorted((image.numpy().tobytes(), k) for image, k in zip(x, y.tolist(), strict=True))

    assert samples(data.x, data.y) == shifts(small.x, small.y)
    assert data.x_test.equal(small.x_test) and data.y_test.equal(small.y_test)
    (trial,) = common.make_tasks(common.Config(split="datasets", tasks=1, score_on="validation", held_out=0.1), [data])
    assert len(trial.y_test) == 4
    assert sorted(samples(trial.x, trial.y) + shifts(trial.x_test, trial.y_test)) == samples(data.x, data.y)


def test_notmnist_however_it_was_packed(tmp_path):
    files = make_letter_files("notMNIST_small", 5)
    write_archive(archive := tmp_path / "tar" / "notMNIST_small.tar.gz", dict(reversed(files.items())))
    for name, content in files.items():
        Path("directory", name).parent.mkdir(parents=True, exist_ok=True)
        Path("directory", name).write_bytes(content)
    shutil.make_archive("zip/notMNIST_small", "zip", "directory")
    assert len({common.load_notmnist_small(Path(variant)).fingerprint for variant in ("tar", "directory", "zip")}) == 1
    archive.write_bytes(archive.read_bytes()[:-6])
    with pytest.raises(common.InputError, match="notMNIST_small.tar.gz is damaged"):
        common.load_notmnist_small(archive.parent)


def test_table2_trains_on_the_large_set_and_names_a_stand_in(monkeypatch, no_figures):
    monkeypatch.setattr(common, "NOTMNIST_TRAINING_SIZE", 150)
    for stem, count in (("notMNIST_large", 20), ("notMNIST_small", 3)):
        write_archive(Path("data", f"{stem}.tar.gz"), make_letter_files(stem, count))
    data = common.load_notmnist(Path("data"))
    assert (len(data.y), len(data.y_test)) == (150, 30)
    activity_reg.main(["--experiment", "table2", "--method", "ewc"])
    assert "a substitute for notMNIST_large" in read_csv_rows("results/activity_reg/table2")[0]["scale"]


def test_cifar_from_torchvisions_archive_or_an_npz(tmp_path, monkeypatch):
    made, files = make_arrays(100, (3, 32, 32), 1, 1), {}
    for part in ("train", "test"):
        batch = {"data": made[f"x_{part}"].reshape(100, -1), "fine_labels": made[f"y_{part}"].tolist()}
        files[f"cifar-100-python/{part}"] = pickle.dumps(batch)
    write_archive(tmp_path / "cifar-100-python.tar.gz", files)
    with pytest.raises(common.InputError, match='no intact "train"'):  # unknown pickles are not loaded
        common.load_cifar100(tmp_path)
    for part, content in zip(("train", "test"), files.values(), strict=True):
        monkeypatch.setattr(torchvision.datasets.CIFAR100, f"{part}_list", [[part, compute_md5(content)]])
    from_archive = common.load_cifar100(tmp_path)
    np.savez("cifar100.npz", **{k: v.transpose(0, 2, 3, 1) if v.ndim == 4 else v for k, v in made.items()})
    assert common.load_cifar100(tmp_path).fingerprint == from_archive.fingerprint
    np.savez("cifar100.npz", **{k.upper(): v / 255 if v.ndim == 4 else v[:, None] + 1 for k, v in made.items()})
    assert common.load_cifar100(tmp_path).fingerprint == runs.read_data("cifar100.npz").fingerprint
    assert common.load_cifar100(tmp_path).fingerprint == from_archive.fingerprint
    np.savez("cifar100.npz", x_train=made["x_train"])
    with pytest.raises(common.InputError, match="Save x_train, y_train"):
        common.load_cifar100(tmp_path)
