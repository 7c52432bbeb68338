"""A checkpoint is the network's state_dict, the method's `get_state()` and `config`, and the result so far."""

import io
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import common
from common import Method, Result
from runs.console import log_message
from runs.storage.records import FORMAT
from runs.storage.store import save_tensors


def resume_method(build: Callable[[], Method], checkpoint: Path | None) -> tuple[Method, Result | None]:
    """Return a method from `build` and its result so far, restored from `checkpoint` if that exists."""
    method = build()
    if not (checkpoint and checkpoint.exists()):
        return method, None
    try:
        result = restore_checkpoint(method, checkpoint)
    except Exception:  # whatever is wrong with it, starting afresh gives the same result
        log_message(f"{checkpoint} is damaged, or does not fit the method: this run starts again.")
        return build(), None
    log_message(f"Resuming {checkpoint.stem} after task {len(result.matrix)}.")
    return method, result


def train_with_checkpoints(method: Method, result: Result | None, checkpoint: Path | None, progress: Any) -> Result:
    """Train from the `result` so far. Given a `checkpoint`, save it after each task."""

    def save_checkpoint(result: Result) -> None:
        nonlocal checkpoint
        if not checkpoint:
            return
        net = method.net.state_dict()
        shared = {tensor.untyped_storage().data_ptr() for tensor in net.values() if isinstance(tensor, Tensor)}
        config = dict(vars(method.config))  # a schedule changes it
        attributes = method.get_state() | {"config": config}
        unstorable = [name for name, value in attributes.items() if not is_storable(value, shared)]
        if unstorable:
            log_message(f"self.{unstorable[0]} is no plain value, so {checkpoint.stem} gets no checkpoints.")
            checkpoint = None
        else:
            saved = {"format": FORMAT, "net": net, "method": method.get_state(), "result": vars(result)}
            save_tensors(checkpoint, saved | {"config": config, "on_gpu": method.theta.is_cuda})

    return common.train(method, result, save_checkpoint, progress)


def is_storable(value: Any, shared: Collection[int]) -> bool:
    """Return True if a checkpoint restores `value` exactly. A view of the `shared` storages would become a copy."""
    if isinstance(value, Tensor):
        plain = type(value) is Tensor and value.is_leaf and not value.is_sparse
        return plain and value.untyped_storage().data_ptr() not in shared
    if type(value) in (dict, OrderedDict):
        return is_storable(list(value.items()), shared)
    if type(value) in (list, tuple, set):
        return all(is_storable(item, shared) for item in value)
    return value is None or type(value) in (bool, int, float, complex, str, bytes, torch.Size, torch.device)


def restore_checkpoint(method: Method, checkpoint: Path) -> Result:
    content = checkpoint.read_bytes()
    if zipfile.ZipFile(io.BytesIO(content)).testzip():
        raise ValueError("wrong checksum")

    # What lay beside θ goes where θ now is. What a method kept on the host, away from a GPU, stays there.
    was_on_gpu = torch.load(io.BytesIO(content), "meta", weights_only=True).get("on_gpu", False)

    def map_location(storage: Any, location: str) -> Any:
        target = "cpu" if location == "cpu" and was_on_gpu else str(method.theta.device)
        return torch.serialization.default_restore_location(storage, target)

    saved = torch.load(io.BytesIO(content), map_location, weights_only=True)
    method.net.load_state_dict(saved["net"])
    vars(method).update(saved["method"])
    method.config = replace(method.config, **saved.get("config", {}))  # format 6 added it
    return Result(**saved["result"])
