"""CUDA graphs: a GPU captures the kernels of a loss and its gradient once, and then replays them.

Our networks are so small that launching their kernels one by one from Python takes longer than running them.
A replay gives the same bits, but skips all the Python in the loss. A counter, a branch or a draw from NumPy there
would be frozen, so only unmodified code is replayed.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from common import Config, Task
from runs.console import log_message
from runs.storage.records import uses_custom_code

Function = Callable[..., Sequence[Tensor]]


class Capture(NamedTuple):
    """A graph, with the tensors that it reads and those that it writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Sequence[Tensor]


class GraphCache:
    """Calls functions of tensors from CUDA graphs, with one graph for each key."""

    capture_failed = False  # once set, every call in this process is eager

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.clear()

    def clear(self) -> None:
        self.captures: dict[Hashable, Capture | None] = {}  # None: the key is warmed up
        self.pool = torch.cuda.graph_pool_handle()  # the graphs run one at a time, so they can share their memory

    @contextmanager
    def use_side_stream(self) -> Iterator[None]:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream().wait_stream(self.stream)

    def call_function(self, function: Function, inputs: Sequence[Tensor], key: Hashable) -> Sequence[Tensor]:
        """Return function(*inputs). The first call with a `key` is the eager warm-up, and the second captures it."""
        if key not in self.captures or self.capture_failed:
            self.captures[key] = None
            with self.use_side_stream():
                return function(*inputs)
        capture = self.captures[key] or self.capture_graph(function, inputs)
        if not capture:
            return function(*inputs)
        self.captures[key] = capture
        for static_input, value in zip(capture.inputs, inputs, strict=True):
            static_input.copy_(value)
        capture.graph.replay()
        return [output.clone() for output in capture.outputs]  # the next replay may overwrite them

    def capture_graph(self, function: Function, inputs: Sequence[Tensor]) -> Capture | None:
        graph = torch.cuda.CUDAGraph()
        static_inputs = [value.clone() for value in inputs]
        try:
            with self.use_side_stream(), torch.cuda.graph(graph, self.pool, self.stream):
                return Capture(graph, static_inputs, function(*static_inputs))
        except RuntimeError as error:
            log_message(f"CUDA graph capture failed, so training continues eagerly: {str(error).splitlines()[0]}")
            GraphCache.capture_failed = True
            # A failed capture leaves the generator's state in capture mode, where dropout raises. A clone of it is not.
            for generator in torch.cuda.default_generators:
                generator.graphsafe_set_state(generator.clone_state())
            return None


def can_replay(config: Config, device: torch.device) -> bool:
    """Return True for unmodified code on a GPU, unless config.memory_batch makes each step draw other samples."""
    return device.type == "cuda" and not uses_custom_code(config) and not config.memory_batch


@contextmanager
def replay_steps(method: Any) -> Iterator[None]:
    """Replay the gradients of the loss and of the penalty of `method` from graphs. The update of θ stays eager."""
    graphs = GraphCache()
    begin = method.begin
    compute_loss_gradient = method.compute_loss_gradient
    add_penalty_gradient = getattr(method, "add_penalty_gradient", None)

    def clear_and_begin(task: Task) -> Task:
        graphs.clear()  # they read the memories and the penalty of the previous task
        return begin(task)

    def replay_gradient(function: Callable[..., Tensor], inputs: Sequence[Tensor], key: Hashable) -> Tensor:
        def compute_outputs(*inputs: Tensor) -> list[Tensor]:
            losses: list[Tensor] = []
            method.net.zero_grad()  # a failed capture may have left a part of a gradient
            with patch.object(method, "_on_loss", losses.append):
                return [function(*inputs), *(loss.detach() for loss in losses)]

        gradient, *losses = graphs.call_function(compute_outputs, inputs, key)
        for loss in losses:
            method._on_loss(loss)
        return gradient

    def replay_loss_gradient(x: Tensor, y: Tensor, task: Task) -> Tensor:
        # SAR draws its memory outside the graph, and has a graph for each.
        memories = method.tasks_to_rehearse() if hasattr(method, "tasks_to_rehearse") and method.memories else []
        key = len(x), task.index, *(index for _, _, index in memories)

        def compute_gradient(x: Tensor, y: Tensor) -> Tensor:
            with patch.object(method, "tasks_to_rehearse", lambda: memories, create=True):
                return compute_loss_gradient(x, y, task)

        return replay_gradient(compute_gradient, (x, y), key)

    wrappers: dict[str, Any] = {"begin": clear_and_begin, "compute_loss_gradient": replay_loss_gradient}
    if add_penalty_gradient:
        wrappers["add_penalty_gradient"] = lambda gradient: replay_gradient(add_penalty_gradient, [gradient], "penalty")
    try:
        with patch.multiple(method, **wrappers):
            yield
    finally:
        graphs.clear()  # now, because freeing a graph fails while another run captures one
