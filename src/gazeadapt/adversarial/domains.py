"""Lets source and target batches share one forward pass."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gazeadapt._data.batches import Batch, Inputs
from gazeadapt._data.binder import Binder
from gazeadapt._data.loaders import peek_batches
from gazeadapt._torch.modules import get_device_and_dtype
from gazeadapt._torch.outputs import OutputFn, call_model
from gazeadapt._training.loader import ResumableLoader

MAX_CACHED_BYTES = 2**30


class _RecordingDict(dict[str, Any]):
    read_keys: set[str]

    def __getitem__(self, key: str) -> Any:
        self.read_keys.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read_keys.add(key)
        return super().get(key, default)


class InputAligner:
    """Orders and casts a model's inputs. A whole mapping keeps only the keys that are read: others may be labels."""

    def __init__(self, model: nn.Module, binder: Binder, output_fn: OutputFn | None, example: Inputs):
        self._signature, self._dtype = binder.signature, get_device_and_dtype(model)[1]
        self._read_keys: set[str] = set()
        if example.args and isinstance(example.args[0], Mapping):
            recording = _RecordingDict(example.args[0])
            recording.read_keys = self._read_keys
            with torch.no_grad():
                call_model(model, Inputs((recording, *example.args[1:]), example.kwargs), output_fn)

    def __call__(self, inputs: Inputs) -> Inputs:
        if self._read_keys and inputs.args and isinstance(mapping := inputs.args[0], Mapping):
            selected = {key: mapping[key] for key in sorted(self._read_keys & {*mapping})}
            inputs = replace(inputs, args=(selected, *inputs.args[1:]))
        return self._signature.normalize(inputs).map(lambda x: x.to(self._dtype) if x.is_floating_point() else x)


def create_target_loader(target: Any, binder: Binder, batch_size: int) -> ResumableLoader:
    """Return a loader that restarts whenever the target ends, even if that is a generator."""
    if not isinstance(target, Iterator):
        return ResumableLoader(target, binder, batch_size)
    head, target = peek_batches(target)
    loader = ResumableLoader(_CachedStream(map(binder, target)), binder, batch_size)
    loader.head = head
    return loader


class _CachedStream:
    """Makes a generator repeatable: later passes yield as many of its batches as fit in `MAX_CACHED_BYTES`."""

    def __init__(self, batches: Iterator[Batch]):
        self._batches, self._free_bytes = batches, MAX_CACHED_BYTES
        self._cache: list[Inputs] = []

    def __iter__(self) -> Iterator[Inputs]:
        yield from self._cache
        for batch in self._batches:
            if self._free_bytes > 0:
                self._cache.append(batch.inputs.map(torch.clone))  # the generator may reuse its buffer
                self._free_bytes -= sum(tensor.nbytes for tensor in batch.inputs.tensors())
            yield batch.inputs
