"""Traces a model on a few samples, to establish whether a batch may be split and its layers fused."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gazeadapt._data.batches import Inputs
from gazeadapt._torch.cuda_graphs import recording_graph
from gazeadapt._torch.fusion import FUSIBLE, FusedPair
from gazeadapt._torch.outputs import compute_rms

Step = Callable[[Inputs], list[Tensor]]
# In fifths of the batch. A prime count, so that a result without the batch dimension rarely has a multiple of it
# as its size. Out of order, so that a model that runs along the batch, as over a clip, gives other results.
TRACED_ROWS = (3, 0, 4, 2, 1)
# Python sees the data through their results, or through the results' shapes.
HOST_READS = {"tolist", "numpy", "__array__", "equal", "allclose", "nonzero", "argwhere", "unique", "masked_select"}
CHANNELS_FIRST_NORMS = (F.group_norm, F.instance_norm)  # several times slower channels last
CASTS = (Tensor.to, Tensor.type_as)  # only the dtype and device of their other operand matter
CONSTRUCTORS = (Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty, Tensor.new_full)


@dataclass(frozen=True)
class Trace:
    """What a plain run on `TRACED_ROWS` computed.

    Attributes:
        is_separable: Whether nothing was reduced over the samples, read by Python or stored on the model. The
            model's control flow then does not depend on the data. `matches` must confirm it.
        max_bytes, total_bytes: Of the intermediate results, for one sample.
    """

    rows: list[int]
    prediction: Tensor
    is_separable: bool
    suits_channels_last: bool
    pairs: list[FusedPair]
    max_bytes: int
    total_bytes: int

    def matches(self, prediction: Tensor) -> bool:
        """Return True if a prediction for the traced batch, computed in another way, agrees on the traced rows."""
        expected, actual = self.prediction, prediction[self.rows]
        tolerance = 2e-3 if expected.is_cuda else 1e-4  # a GPU may convolve in TF32
        return actual.shape == expected.shape and compute_rms(actual - expected) <= tolerance * compute_rms(expected)


class _DataFlow(TorchFunctionMode):
    """Records every tensor that derives from the inputs, and the calls that consume it."""

    def __init__(self, inputs: Inputs):
        super().__init__()
        self.tensors = {id(tensor): tensor for tensor in inputs.tensors()}
        self.consumers: dict[int, list[tuple[Any, Any, dict[str, Any]]]] = defaultdict(list)
        self.layers: list[tuple[Tensor, Tensor, Tensor | None]] = []  # output, weight, bias
        self.functions: set[Any] = set()
        self.is_separable = inputs.has_only_tensors()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        operands = args[:1] if func in CASTS else () if func in CONSTRUCTORS else tree_leaves((args, kwargs))
        sources = [id(value) for value in operands if id(value) in self.tensors]
        outputs = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        if func is Tensor.__setitem__:
            outputs = [args[0]]
        is_masked = func is Tensor.__getitem__ and any(self.tensors[source].dtype == torch.bool for source in sources)
        is_host_read = is_masked or getattr(func, "__name__", "") in HOST_READS
        if sources and (outputs or is_host_read):  # any other call reads only a shape or a type
            self.is_separable &= not is_host_read and not any(x.numel() % len(TRACED_ROWS) for x in outputs)
            # Writing through a view changes its base too.
            self.tensors |= {id(x): x for output in outputs for x in (output, output._base) if x is not None}
            for source in sources:
                self.consumers[source].append((func, args, kwargs))
        self.functions.add(func)
        if func in FUSIBLE and len(args) > 2:
            self.layers.append((result, *args[1:3]))
        return result

    def find_pairs(self, model: nn.Module, results: list[Tensor]) -> list[FusedPair]:
        """A layer and a batch norm are fused if each is the other's only partner, on every call."""
        owned = {id(tensor) for tensor in (*model.parameters(), *model.buffers(), None)}
        candidates: dict[int, list[FusedPair | None]] = defaultdict(list)
        for output, weight, bias in self.layers:
            calls, pair = self.consumers[id(output)], None
            if len(calls) == 1 and calls[0][0] is F.batch_norm and not any(output is tensor for tensor in results):
                (_, mean, variance), kwargs = calls[0][1:]
                # A linear layer's features lie on the norm's axis only in a matrix.
                if not kwargs["training"] and output.dtype.itemsize >= 4 and output.ndim == weight.ndim:
                    pair = FusedPair(weight, bias, mean, variance, kwargs["eps"], kwargs["weight"], kwargs["bias"])
            candidates[id(weight)].append(pair)
        means = [id(args[1]) for calls in self.consumers.values() for func, args, _ in calls if func is F.batch_norm]
        return [
            first
            for first, *others in candidates.values()
            if first is not None
            and all(id(value) in owned for value in first if not isinstance(value, float))
            and all(other is not None and other.mean is first.mean and other.bias is first.bias for other in others)
            and means.count(id(first.mean)) == 1 + len(others)
        ]


def _list_containers(model: nn.Module) -> tuple[list[dict[Any, Any]], list[list[Any] | deque[Any]]]:
    """Return the dicts and sequences that could hold state: the layers' own, and those of their helper objects."""
    stores = [vars(layer) for layer in model.modules()]
    helpers = (value for store in stores for value in store.values() if not isinstance(value, Tensor | type))
    stores += [vars(helper) for helper in helpers if hasattr(helper, "__dict__") and not isinstance(helper, dict)]
    values = [value for store in stores for value in store.values()]
    stores += [value for value in values if isinstance(value, dict)]
    return stores, [value for value in values if isinstance(value, list | deque)]


@contextmanager
def _restore_state(model: nn.Module, flow: _DataFlow) -> Iterator[None]:
    """Undo what the run stores on the model, and mark a model that keeps state between calls as inseparable."""
    stores, sequences = _list_containers(model)
    snapshots, contents = list(map(dict, stores)), list(map(list, sequences))
    buffers = [(buffer, buffer._version, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        for store, snapshot in zip(stores, snapshots, strict=True):
            for key, value in [(key, value) for key, value in store.items() if value is not snapshot.get(key)]:
                # A tensor that derives from the weights alone, as under weight norm, is no state.
                flow.is_separable &= isinstance(value, Tensor) and id(value) not in flow.tensors
                if key in snapshot:
                    store[key] = snapshot[key]
                else:
                    del store[key]
        for sequence, items in zip(sequences, contents, strict=True):
            if list(map(id, sequence)) != list(map(id, items)):
                flow.is_separable = False
                sequence.clear()
                sequence.extend(items)
        for buffer, version, values in buffers:
            if buffer._version != version:
                flow.is_separable = False
                buffer.copy_(values)


@torch.no_grad()
def trace_model(step: Step, model: nn.Module, inputs: Inputs) -> Trace:
    """`model` holds every module that `step` runs."""
    rows = [row * len(inputs) // len(TRACED_ROWS) for row in TRACED_ROWS]
    flow = _DataFlow(sample := inputs.take(rows))
    with _restore_state(model, flow), recording_graph(), flow:
        results = step(sample)
    sizes = [tensor.nbytes // len(rows) for tensor in flow.tensors.values() if not tensor.is_sparse] or [0]
    pairs = flow.find_pairs(model, results)
    suits_channels_last = torch.conv2d in flow.functions and flow.functions.isdisjoint(CHANNELS_FIRST_NORMS)
    return Trace(rows, results[0], flow.is_separable, suits_channels_last, pairs, max(1, *sizes), sum(sizes))


def has_hooks(model: nn.Module) -> bool:
    """Return True if any submodule has a forward hook. Fusion and splitting change hook inputs and call counts."""
    return any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())
