"""Reads data in any form, in order."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain, islice
from os import PathLike
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from gazeadapt._data.batches import Batch, Inputs, split_range
from gazeadapt._data.binder import Binder
from gazeadapt._progress import track_progress
from gazeadapt.errors import BatchError, LimitError

DEFAULT_BATCH_SIZE = 64
# For a loader without a length, which may never end. The last is for what should be a small set.
MAX_SAMPLES, MAX_BATCHES, MAX_SHORT_BATCHES = 20_000_000, 200_000, 10_000
PEEKED_BATCH_COUNT = 8


def create_empty_data_error() -> BatchError:
    return BatchError(
        "The data is empty: it gave no samples.",
        "Check its path and filters, and drop_last on a small data set. A generator can be read only once.",
    )


def create_endless_loader_error(amount: str) -> LimitError:
    return LimitError(
        f"The loader has no length and has given over {amount}, so it may never end.",
        "Bound it with itertools.islice, or give it a __len__. For live data, pass each batch to adapter.stream(); "
        "to train on it, pass steps=.",
    )


def is_single_batch(data: Any) -> bool:
    """Return True if `data` holds its samples itself, where a loader yields them."""
    return isinstance(data, Tensor | np.ndarray | tuple | Batch | Inputs | Mapping)


def as_loader(data: Any) -> Iterable[Any]:
    """Return `data` if it is a loader, or a DataLoader over it if it is a map-style data set."""
    is_map_style = hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, Iterable)
    if is_map_style or (isinstance(data, Dataset) and not isinstance(data, IterableDataset)):
        if len(data) % DEFAULT_BATCH_SIZE == 1:  # the last batch would have a single sample
            return DataLoader(data, batch_sampler=list(map(list, split_range(len(data), DEFAULT_BATCH_SIZE))))
        return DataLoader(data, DEFAULT_BATCH_SIZE)
    if isinstance(data, str | bytes | PathLike) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise TypeError(
            f"Expected a loader (any iterable of batches), a Dataset, a tensor or an array; got {type(data).__name__}. "
            "Read files with gazeadapt.datasets.read first."
        )
    loader: Iterable[Any] = data
    return loader


def has_length(loader: Any) -> bool:
    """Return True if the loader is known to end. Every DataLoader defines __len__, but it may raise."""
    if isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset):
        return isinstance(loader.dataset, Sized)
    if isinstance(loader, DataLoader):
        return isinstance(getattr(loader.batch_sampler, "sampler", loader.batch_sampler or loader.sampler), Sized)
    return isinstance(loader, Sized)


def is_indexed(loader: Any) -> bool:
    """Return True for a plain DataLoader that batches a map-style data set."""
    return (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
        and type(loader).__iter__ is DataLoader.__iter__
    )


def get_worker_options(loader: DataLoader[Any]) -> dict[str, Any]:
    names = ("num_workers", "worker_init_fn", "multiprocessing_context", "timeout", "prefetch_factor", "pin_memory")
    return {name: getattr(loader, name) for name in names}


def iterate_batches(data: Any, binder: Binder, progress: bool, max_batches: int = MAX_BATCHES) -> Iterator[Batch]:
    """Yield the non-empty batches of `data`, in order and in their own sizes: a bare tensor is one batch."""
    return (batch for [batch] in zip_batches(data, [binder], progress, max_batches))


def zip_batches(
    data: Any, binders: list[Binder], progress: bool, max_batches: int = MAX_BATCHES
) -> Iterator[list[Batch]]:
    """Read `data` once, and yield each non-empty item as every binder binds it."""
    for binder in binders:
        binder.check_single_batch(data)
    loader = [data] if is_single_batch(data) else as_loader(data)
    is_bounded, sample_count = has_length(loader), 0
    for index, item in enumerate(track_progress(loader, "Reading", progress and not is_single_batch(data), delay=2)):
        # An input_fn may modify the item.
        batches = [binder(copy.deepcopy(item) if binder.input_fn and len(binders) > 1 else item) for binder in binders]
        sample_count += len(batches[0])
        if not is_bounded and (index == max_batches or sample_count > MAX_SAMPLES):
            raise create_endless_loader_error(f"{max_batches:,} batches or {MAX_SAMPLES:,} samples")
        if len(batches[0]):
            yield batches
    if not sample_count:
        raise create_empty_data_error()


def peek_batches(data: Any) -> tuple[Any, Any]:
    """Return data to sample from, and all the data. For a generator, the former is its first batches."""
    if not isinstance(data, Iterator):
        return data, data
    head = [copy.deepcopy(batch) for batch in islice(data, PEEKED_BATCH_COUNT)]  # it may reuse its buffer
    return head, chain(head, data)
