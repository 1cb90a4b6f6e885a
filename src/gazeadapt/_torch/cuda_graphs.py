"""CUDA graph capture and replay, and the flag that disables value checks while any graph is recorded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gazeadapt._data.batches import Inputs

GraphFunction = Callable[[list[Inputs]], Tensor]
GRAPH_DEVICES = ("cuda",)
DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
aten = torch.ops.aten
HOST_OPERATIONS = (aten.lift_fresh.default, aten._linalg_check_errors.default, aten._linalg_svd.default)
_capturing = ContextVar("capturing", default=False)


def is_recording_graph() -> bool:
    """Whether a graph is being traced, exported or captured, which cannot branch on values."""
    return torch.compiler.is_compiling() or _capturing.get()


@contextmanager
def recording_graph() -> Iterator[None]:
    token = _capturing.set(True)
    try:
        yield
    finally:
        _capturing.reset(token)


class _CaptureValidator(TorchDispatchMode):
    """Detects operations that a CUDA graph cannot hold. A failed capture can leave the GPU unusable."""

    def __init__(self, device: torch.device):
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self.capturable = device, True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        devices = {
            tensor.device for tensor in tree_leaves((args, result)) if isinstance(tensor, Tensor) and tensor.ndim
        }
        if func in (aten._to_copy.default, aten.copy_.default):
            devices |= {tensor.device for tensor in tree_leaves((args, result)) if isinstance(tensor, Tensor)}
        masks = "index_put" in func.name() and any(getattr(tensor, "dtype", None) == torch.bool for tensor in args[1])
        if DATA_DEPENDENT_TAGS.intersection(func.tags) or func in HOST_OPERATIONS or masks or devices - {self._device}:
            self.capturable = False
        return result


class CudaGraphRunner:
    """Runs `function` on micro-batches; as a CUDA graph from the second call on, where the shapes repeat.

    `function` must leave what it changes, such as gradients, in the same tensors each time.
    """

    def __init__(self, device: torch.device, allowed: bool):
        self._device, self.is_allowed = device, allowed and device.type in GRAPH_DEVICES
        # The first run needs the capture's stream too: autograd ties each weight to the stream that first used it.
        self._stream = torch.cuda.Stream(device) if self.is_allowed and device.type == "cuda" else None
        self._layout: list[str] | None = None
        self._static_inputs: list[Inputs] = []
        self._replay: Callable[[], Tensor] | None = None

    def __call__(self, function: GraphFunction, parts: list[Inputs]) -> Tensor:
        layout = list(map(str, parts))
        if self.is_allowed and self._layout is None:
            return self._validate(function, parts, layout)
        if not self.is_allowed or layout != self._layout:
            return function(parts)
        for static, part in zip(self._static_inputs, parts, strict=True):
            torch._foreach_copy_(static.tensors(), part.tensors())
        if self._replay is None:
            with recording_graph(), _use_stream(self._stream):
                self._replay = _capture(lambda: function(self._static_inputs), self._stream)
        return self._replay()

    def _validate(self, function: GraphFunction, parts: list[Inputs], layout: list[str]) -> Tensor:
        static = [part.map(lambda tensor: tensor.to(self._device, copy=True)) for part in parts]
        with recording_graph(), _use_stream(self._stream), _CaptureValidator(self._device) as validator:
            result = function(static)
        only_tensors = all(part.has_only_tensors() for part in parts)
        self.is_allowed, self._layout, self._static_inputs = validator.capturable and only_tensors, layout, static
        return result


@contextmanager
def _use_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Run on `stream`, after what the current one has queued and before what it queues next."""
    if stream is None:
        yield
        return
    current = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        yield
    current.wait_stream(stream)


def _capture(function: Callable[[], Tensor], stream: torch.cuda.Stream | None) -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    function()  # libraries set themselves up on first use, which they cannot do during a capture
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = function()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
