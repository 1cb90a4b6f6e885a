"""Runs a prediction step fused, in micro-batches or as a replay, where a trace shows that the results are the same."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from gazeadapt._data.batches import Inputs, get_layout, split_batches
from gazeadapt._data.loaders import DEFAULT_BATCH_SIZE
from gazeadapt._torch.fusion import FoldedWeights, FusionMode
from gazeadapt._torch.modules import list_tensors
from gazeadapt._torch.outputs import is_out_of_memory
from gazeadapt._torch.replay import Program, has_class_state, is_autocast_enabled, record_program
from gazeadapt._torch.tracing import Step, Trace, has_hooks, trace_model
from gazeadapt.errors import LimitError, ModelError

logger = logging.getLogger(__name__)

MIN_MICRO_BATCH = 4
# For the largest activation of a micro-batch. On a CPU, a larger one leaves the cache and gets fresh pages.
CACHE_BYTES, CPU_ACTIVATION_BYTES, CUDA_ACTIVATION_BYTES = 2**20, 24 * 2**20, 512 * 2**20
# With fewer input values so far, tracing costs more than it saves. A call counts as at least `MIN_CALL_VALUES`.
MIN_TRACED_VALUES, MIN_CALL_VALUES = 2**21, 2**17
MIN_RECORDED_CALLS = 4  # with one signature
MAX_RECORDED_BYTES = 2**27  # of all activations; beyond it, Python takes no measurable part of the time
LARGE_BATCH_SIZE = 16
MAX_UNSPLIT_VALUES = 2**27
MAX_LAYOUTS = 1000

Key = tuple[str, int]  # a batch's layout, and its size if that is small
Signature = tuple[object, ...]


class BatchSplitter:
    """Splits batches into micro-batches of at most `size` samples, and halves that when memory runs out."""

    def __init__(self, size: int | None = None):
        self.size = size

    def run_with_oom_retry[T](self, function: Callable[[list[Inputs]], T], batches: Sequence[Inputs]) -> T:
        """Call `function` on the micro-batches. It must be able to start again after a failure."""
        while True:
            parts = list(batches) if self.size is None else split_batches(batches, self.size)
            try:
                return function(parts)
            except RuntimeError as error:
                if not is_out_of_memory(error) or (largest := max(map(len, parts))) == 1:
                    raise
                self.size = largest // 2


class InferenceRunner:
    """Gives what `step` gives on each whole batch.

    `model` holds every module that `step` runs. Its weights must not change while the runner is in use.
    """

    def __init__(self, step: Step, model: nn.Module):
        self._step, self._model = step, model
        self._runners: dict[Key, Step] = {}
        self._value_counts = Counter[Key]()
        self._folded: FoldedWeights = {}
        self._call_counts = Counter[Signature]()
        self._programs: dict[Signature, Program] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return InferenceRunner, (self._step, self._model)  # without the caches, which refer to tensors by id

    def replay(self, tensors: Sequence[Tensor], keywords: Iterable[str] = ()) -> list[Tensor] | None:
        """Return the results of a program that was recorded for such arguments, if there is one and it applies."""
        program = self._programs.get(signature := _get_signature(tensors, keywords))
        if program is None or is_autocast_enabled():
            return None
        with suppress(RuntimeError, IndexError, ValueError):  # a real fault recurs in the plain call
            if (results := program(tensors)) is not None:
                return results
        self._programs.pop(signature, None)
        return None

    def __call__(self, inputs: Inputs) -> list[Tensor]:
        if self._programs and inputs.flat_tensors and (results := self.replay(inputs.flat_tensors, inputs.kwargs)):
            return results
        key = get_layout(inputs), min(len(inputs), LARGE_BATCH_SIZE)
        if key in self._runners:
            return self._runners[key](inputs)
        if len(self._value_counts) > MAX_LAYOUTS:
            self._value_counts.clear()
            self._runners.clear()
        self._value_counts[key] += max(MIN_CALL_VALUES, sum(tensor.numel() for tensor in inputs.tensors()))
        needs_splitting = len(inputs) > 4 * DEFAULT_BATCH_SIZE
        if needs_splitting or (self._value_counts[key] >= MIN_TRACED_VALUES and not has_hooks(self._model)):
            return self._select_runner(key, inputs, self._step_unsplit)
        try:
            return self._step(inputs)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        return self._select_runner(key, inputs, self._step)

    def _select_runner(self, key: Key, inputs: Inputs, fallback: Step) -> list[Tensor]:
        """Try the fastest way first, and keep the first whose results agree with the trace."""
        for runner, trace in self._list_candidates(inputs):
            try:
                if trace.matches((results := runner(inputs))[0]):
                    # Identical samples cannot show that the model mixes them, so the next batch is traced again.
                    if len(inputs) == 1 or (trace.prediction != trace.prediction[0]).any():
                        can_record = inputs.flat_tensors and not has_hooks(self._model)
                        self._runners[key] = partial(self._step_recorded, runner, trace) if can_record else runner
                    return results
            except ModelError as error:  # such as a view of a channels-last tensor; a real fault recurs below
                logger.debug("A fast path does not suit this model: %s", error)
        self._runners[key] = fallback
        return fallback(inputs)

    def _list_candidates(self, inputs: Inputs) -> list[tuple[Step, Trace]]:
        try:
            trace = trace_model(self._step, self._model, inputs)
        except ModelError as error:  # such as a model for one batch size
            logger.debug("The model cannot be traced: %s", error)
            return []
        if not trace.is_separable:
            return []
        weight_bytes = sum(tensor.nbytes for tensor in self._model.parameters())  # each micro-batch reads them again
        cpu_budget = min(CPU_ACTIVATION_BYTES, max(CACHE_BYTES, weight_bytes))
        budget = CUDA_ACTIVATION_BYTES if trace.prediction.is_cuda else cpu_budget
        splitter = BatchSplitter(max(MIN_MICRO_BATCH, budget // trace.max_bytes))
        modes: list[AbstractContextManager[object]] = [nullcontext()]
        if (trace.suits_channels_last or trace.pairs) and not has_hooks(self._model):
            modes.insert(0, FusionMode(trace.pairs, self._folded, trace.suits_channels_last))
        return [(partial(self._step_split, splitter, mode), trace) for mode in modes]

    def _step_recorded(self, runner: Step, trace: Trace, inputs: Inputs) -> list[Tensor]:
        """Call `runner`, and record a program once its arguments' signature has recurred."""
        signature = _get_signature(inputs.flat_tensors, inputs.kwargs)
        if len(inputs) * trace.total_bytes > MAX_RECORDED_BYTES or len(self._call_counts) > MAX_LAYOUTS:
            return runner(inputs)
        self._call_counts[signature] += 1
        if self._call_counts[signature] != MIN_RECORDED_CALLS or has_class_state(self._model):
            return runner(inputs)
        attributes = (value for layer in self._model.modules() for value in vars(layer).values())
        weights = chain(list_tensors(self._model), *self._folded.values(), filter(torch.is_tensor, attributes))
        results, program = record_program(lambda *_: runner(inputs), inputs.flat_tensors, weights)
        if program is not None:
            self._programs[signature] = program
        return results

    def _step_split(
        self, splitter: BatchSplitter, mode: AbstractContextManager[object], inputs: Inputs
    ) -> list[Tensor]:
        def run(parts: list[Inputs]) -> list[Tensor]:
            with mode:
                if len(parts) == 1:
                    return self._step(parts[0])
                # Cloned, because a prediction may be a view of a large activation.
                results = [[result.clone() for result in self._step(part)] for part in parts]
            return [torch.cat(column) for column in zip(*results, strict=True)]

        return splitter.run_with_oom_retry(run, [inputs])

    def _step_unsplit(self, inputs: Inputs) -> list[Tensor]:
        if sum(tensor.numel() for tensor in inputs.tensors()) > MAX_UNSPLIT_VALUES:
            raise LimitError(
                f"The batch ({inputs}) has over {MAX_UNSPLIT_VALUES:,} values, and cannot be split, because the "
                "model's result may depend on the whole batch. Pass smaller batches, as list(tensor.split(64)) gives."
            )
        return self._step(inputs)


def _get_signature(tensors: Sequence[Tensor], keywords: Iterable[str]) -> Signature:
    return *keywords, *[(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors]
