"""Batches for training, epoch after epoch, from any position onwards.

Each batch is made under a seed that depends only on its position in the run. So a run resumes from two counters, and
the number of workers makes no difference.
"""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from gazeadapt._data.batches import Batch, split_range
from gazeadapt._data.columns import count_rows, select_rows
from gazeadapt._data.loaders import (
    PEEKED_BATCH_COUNT,
    as_loader,
    create_empty_data_error,
    get_worker_options,
    is_indexed,
    is_single_batch,
    peek_batches,
)
from gazeadapt._data.sampling import hash_inputs
from gazeadapt._torch.rng import reseed_rngs
from gazeadapt._training.distributed import DistributedContext
from gazeadapt.errors import BatchError

Bind = Callable[[Any], Batch]
Fetch = Callable[[list[Any]], Any]
PROBE_SAMPLES, PROBE_BATCH_SIZE = 1024, 32
ORDER, CONTENT, BINDING = range(3)  # independent families of seeds


@dataclass(frozen=True)
class LocalBatch:
    """This rank's rows of a batch of `global_size` samples, and their weight in that batch's mean."""

    batch: Batch
    global_size: int
    weight: float


class ResumableLoader:
    """Repeats `data` indefinitely. A bare tensor, tuple or data set is shuffled into batches of `batch_size`.

    Attributes:
        head: Data to draw samples from without consuming a generator.
        min_rows: A batch that would give a rank fewer rows is not split: every rank takes all of it.
    """

    def __init__(self, data: Any, bind: Bind, batch_size: int):
        if isinstance(data, DataLoader) and data.persistent_workers:
            data = copy.copy(data)
            vars(data)["persistent_workers"] = False  # their RNGs could not be seeded again
        self.head, data = peek_batches(data)
        self.bind, self.min_rows = bind, 2
        self.epoch = self.position = 0
        loader: Any = None if is_single_batch(data) else as_loader(data)
        self._loader = loader
        self._fetch: Fetch | None = None
        self._order: Any = self._loader  # yields lists of indices for `_fetch`, or else the items themselves
        if self._loader is None:
            self._fetch, self._order = partial(select_rows, data), _ShuffledBatches(count_rows(data), batch_size)
        elif is_indexed(self._loader):
            self._fetch = partial(_read_items, loader.dataset, loader.collate_fn)
            self._order = loader.batch_sampler if loader is data else _ShuffledBatches(len(data), batch_size)
        self._sampler: Any = getattr(self._order, "sampler", None)
        self._owners: tuple[Any, ...] = (self._loader, self._order, self._sampler)
        generators = (getattr(owner, "generator", None) for owner in self._owners)
        self._generators = [generator for generator in generators if isinstance(generator, torch.Generator)]
        self._first_epoch: Iterator[tuple[int, Any]] | None = None

    @property
    def is_one_shot(self) -> bool:
        return isinstance(self._order, Iterator)

    @property
    def length(self) -> int | None:
        """The number of batches in an epoch, if the loader has one."""
        try:
            return len(self._order)
        except TypeError:
            return None

    @contextmanager
    def preserve_generators(self) -> Iterator[None]:
        """Restore the caller's `torch.Generator`s, which each epoch seeds, on exit."""
        with ExitStack() as stack:
            for generator in self._generators:
                stack.callback(generator.set_state, generator.get_state())
            yield

    def probe(self, seed: int) -> Iterator[Batch]:
        """Yield the data reproducibly: all that is in memory, evenly spaced samples, or the first batches."""
        items: Iterable[Any]
        if self._fetch is not None and type(self._sampler) in (RandomSampler, SequentialSampler):
            indices = range(len(self._sampler.data_source))
            if self._loader is not None and not isinstance(self._loader.dataset, TensorDataset):
                indices = indices[:: max(1, -(-len(indices) // PROBE_SAMPLES))]
            parts = split_range(len(indices), max(PROBE_BATCH_SIZE, len(indices) // PROBE_SAMPLES))
            items = (self._fetch([indices[row] for row in rows]) for rows in parts if rows)
        elif isinstance(self._loader, list):
            items = self._loader
        else:  # the epoch is kept open, because a stream or a sampler may give each batch only once
            epoch = self._open_epoch(seed, 0)
            head = [copy.deepcopy(pair) for pair in islice(epoch, PEEKED_BATCH_COUNT)]
            self._first_epoch, items = chain(head, epoch), ((self._fetch or copy.deepcopy)(item) for _, item in head)
        reseed_rngs(seed, CONTENT)
        return map(self.bind, items)

    def iterate(self, seed: int, context: DistributedContext) -> Generator[LocalBatch | None]:
        """Yield the batches from `epoch` and `position` on, which it updates, and None at the end of each epoch."""
        items: Iterable[Any] = self._iterate_items(seed)
        # None for a stream, until its first batch shows whether it differs between the ranks.
        is_sharded = any(isinstance(owner, DistributedSampler) for owner in self._owners) if self._fetch else None
        if self._fetch is not None:
            self._check_same_dataset(context)
            fetcher = _Fetcher(self._fetch, context, None if is_sharded else self.min_rows)
            options = {} if self._loader is None else get_worker_options(self._loader)
            # One set of workers serves the whole run.
            items = DataLoader(fetcher, None, sampler=items, collate_fn=_return_unchanged, **options)
        previous_length = 0
        for item in items:
            if item is None:
                if not self.position:
                    raise _create_exhausted_error(previous_length) if previous_length else create_empty_data_error()
                previous_length, self.epoch, self.position = self.position, self.epoch + 1, 0
                yield None
                continue
            self.position += 1
            reseed_rngs(seed, BINDING, self.epoch, self.position)
            if not len(batch := self.bind(item[1])):
                continue
            if is_sharded is None:
                is_sharded = not context.is_equal_across_ranks(partial(hash_inputs, batch.inputs))
            if is_sharded:
                yield LocalBatch(batch, len(batch) * context.world_size, 1 / context.world_size)
                continue
            size = len(batch) if self._fetch is None else item[0]
            if len(rows := _select_local_rows(size, context, self.min_rows)) == size:
                yield LocalBatch(batch, size, 1 / context.world_size)
            else:
                yield LocalBatch(batch.take(rows) if self._fetch is None else batch, size, len(rows) / size)

    def _check_same_dataset(self, context: DistributedContext) -> None:
        def describe_split() -> list[object]:
            """Read no sample of a data set, which may augment it at random."""
            if self._loader is None:
                return [self.length, hash_inputs(next(self.probe(0)).inputs)]
            description, dataset = list[object]([self.length]), self._loader.dataset
            while isinstance(dataset, Subset):
                description.append([int(index) for index in dataset.indices[:100]])
                dataset = dataset.dataset
            return description

        if not context.is_equal_across_ranks(describe_split):
            raise BatchError(
                "The data set differs across ranks, but each batch is split among them.",
                "Build the same data on every rank: seed any random split, and shard only with a DistributedSampler.",
            )

    def _open_epoch(self, seed: int, epoch: int) -> Iterator[tuple[int, Any]]:
        """Yield each list of indices, or each item of a stream, with the seed under which it was made."""
        for generator in self._generators:
            generator.manual_seed(reseed_rngs(seed, epoch))
        for owner in self._owners:
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)
        item_seed = reseed_rngs(seed, ORDER, epoch, 0)
        for position, item in enumerate(self._order, 1):
            yield item_seed, item
            item_seed = reseed_rngs(seed, ORDER, epoch, position)

    def _iterate_items(self, seed: int) -> Iterator[tuple[int, Any] | None]:
        start = self.position
        for epoch in count(self.epoch):
            opened, self._first_epoch = None if epoch else self._first_epoch, None
            yield from islice(opened or self._open_epoch(seed, epoch), start, None)
            yield None
            start = 0


class _ShuffledBatches(BatchSampler):
    """Unless `batch_size` is 1, the last batch has at least two samples: a bare squeeze() fails on one."""

    def __init__(self, sample_count: int, batch_size: int):
        if not sample_count:
            raise create_empty_data_error()
        super().__init__(RandomSampler(range(sample_count)), batch_size, drop_last=False)

    def __iter__(self) -> Iterator[list[int]]:
        *batches, last = super().__iter__()
        if batches and len(last) == 1 < self.batch_size:
            last.insert(0, batches[-1].pop() if self.batch_size > 2 else batches[-1][-1])
        return iter([*batches, last])


@dataclass
class _Fetcher(Dataset[Any]):
    """Maps a seed and a batch's indices to its size and this rank's rows; all rows if `min_rows` is None."""

    fetch: Fetch
    context: DistributedContext
    min_rows: int | None

    def __getitem__(self, item: Any) -> Any:
        if item is None:
            return None
        seed, indices = item
        rows = _select_local_rows(len(indices), self.context, self.min_rows)
        reseed_rngs(seed, CONTENT, rows.start if self.min_rows else self.context.rank)
        return len(indices), self.fetch([indices[row] for row in rows])


def _select_local_rows(size: int, context: DistributedContext, min_rows: int | None) -> range:
    is_split = min_rows is not None and size >= min_rows * context.world_size
    return range(context.rank, size, context.world_size) if is_split else range(size)


def _create_exhausted_error(batch_count: int) -> BatchError:
    return BatchError(
        f"The data ended after {batch_count} batches and cannot be read again.",
        "Pass fewer steps, or a DataLoader.",
        arguments=["steps"],
    )


def _read_items(dataset: Any, collate_fn: Fetch, indices: list[Any]) -> Any:
    if collate_fn is default_collate:
        while type(dataset) is Subset:
            dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
        if type(dataset) is TensorDataset:  # one gather for each tensor, in place of one view for each sample
            rows = torch.tensor(indices)
            return [tensor[rows] for tensor in dataset.tensors]
    read_batch = getattr(dataset, "__getitems__", None)
    return collate_fn(read_batch(indices) if read_batch else [dataset[index] for index in indices])


def _return_unchanged(item: Any) -> Any:
    return item
