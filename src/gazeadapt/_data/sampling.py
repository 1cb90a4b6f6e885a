"""Draws a random sample from data in any form, without holding the rest."""

import hashlib
import heapq
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from gazeadapt._data.batches import Batch, Inputs, collate, split_batches, split_range
from gazeadapt._data.binder import Binder
from gazeadapt._data.columns import count_rows, select_rows
from gazeadapt._data.loaders import (
    DEFAULT_BATCH_SIZE,
    as_loader,
    create_empty_data_error,
    get_worker_options,
    has_length,
    is_indexed,
    is_single_batch,
)
from gazeadapt._progress import track_progress

MAX_STREAM_SAMPLES, MAX_SAMPLER_INDICES = 100_000, 10_000_000
# In seconds, for a stream without a length: once it has given enough samples, and in any case.
STREAM_TIMEOUT, MAX_STREAM_TIMEOUT = 10, 60


@dataclass(frozen=True)
class Sample:
    """Samples in random order, as one batch for each layout, and the number that they were drawn from."""

    batches: list[Batch]
    population: int

    def __len__(self) -> int:
        return sum(map(len, self.batches))

    def split_inputs(self, max_size: int = DEFAULT_BATCH_SIZE) -> list[Inputs]:
        return split_batches([batch.inputs for batch in self.batches], max_size)


def draw_sample(data: Any, binder: Binder, count: int, seed: int, progress: bool) -> Sample:
    """Draw up to `count` samples. The choice does not depend on the loader's batch size."""
    binder.check_single_batch(data)
    rng = np.random.default_rng(seed)

    def choose(population: int) -> list[int]:
        return sorted(rng.choice(population, min(count, population), replace=False).tolist())

    if isinstance(data, Batch | Inputs):
        population, rows = len(data), _view_rows(binder(data.take(choose(len(data)))))
    elif is_single_batch(data):
        population = count_rows(data)
        rows = _view_rows(binder(select_rows(data, choose(population))))
    elif is_indexed(loader := as_loader(data)):
        population = len(indices := _list_indices(loader))
        subset = _create_subset_loader(loader, [indices[position] for position in choose(population)])
        batches = map(binder, track_progress(subset, "Sampling", progress, delay=2))
        rows = [batch.take([index]) for batch in batches for index in range(len(batch))]  # it may reuse its buffer
    else:
        batches = map(binder, track_progress(loader, "Sampling", progress, delay=2))
        limit = math.inf if isinstance(loader, list) else MAX_STREAM_SAMPLES
        population, rows = _sample_reservoir(batches, count, limit, not has_length(loader), rng)
    if not rows:
        raise create_empty_data_error()
    rows.sort(key=lambda row: hash_inputs(row.inputs))  # makes the result independent of the order of arrival
    return Sample(collate(rows[index] for index in rng.permutation(len(rows))), population)


def hash_inputs(inputs: Inputs) -> bytes:
    """Hash the largest input only: a mapping that is passed whole may carry a label under any name."""
    largest = max(inputs.tensors(), key=Tensor.numel, default=torch.empty(0))
    return hashlib.sha256(largest.cpu().contiguous().flatten().view(torch.uint8).numpy().data).digest()


def _view_rows(batch: Batch) -> list[Batch]:
    return [batch.take(range(index, index + 1)) for index in range(len(batch))]


def _list_indices(loader: Any) -> Sequence[Any]:
    """Return the indices that the loader would visit."""
    sampler: Any = loader.batch_sampler.sampler if type(loader.batch_sampler) is BatchSampler else None
    if type(sampler) in (SequentialSampler, RandomSampler):
        return range(len(sampler.data_source))
    # Any other sampler may exclude samples, as for a test split.
    return list(dict.fromkeys(islice(chain.from_iterable(loader.batch_sampler), MAX_SAMPLER_INDICES)))


def _create_subset_loader(loader: Any, indices: list[Any]) -> DataLoader[Any]:
    size = loader.batch_size or max(map(len, islice(loader.batch_sampler, 1)), default=1)
    batches = [indices[rows.start : rows.stop] for rows in split_range(len(indices), size) if rows]
    return DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn, **get_worker_options(loader))


def _sample_reservoir(
    batches: Iterable[Batch], count: int, limit: float, has_timeout: bool, rng: np.random.Generator
) -> tuple[int, list[Batch]]:
    """Give each sample a random key, and keep those with the largest. Also return how many were seen."""
    heap: list[tuple[float, int, Batch]] = []
    seen_count, start = 0, time.monotonic()
    for batch_count, batch in enumerate(batches, 1):
        keys = rng.random(int(min(len(batch), limit - seen_count)))
        for row in np.flatnonzero(keys > (heap[0][0] if len(heap) == count else -1)).tolist():
            if len(heap) < count:
                heapq.heappush(heap, (keys[row], seen_count + row, batch.take([row])))
            elif keys[row] > heap[0][0]:
                heapq.heapreplace(heap, (keys[row], seen_count + row, batch.take([row])))
        seen_count += len(keys)
        timeout = STREAM_TIMEOUT if len(heap) == count else MAX_STREAM_TIMEOUT
        if max(seen_count, batch_count) >= limit or (has_timeout and time.monotonic() - start > timeout):
            break
    return seen_count, [batch for _, _, batch in heap]
