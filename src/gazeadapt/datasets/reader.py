"""The data set that every format is read into."""

import copy
import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils.data import Dataset

from gazeadapt._checks import Size
from gazeadapt._data.batches import Record
from gazeadapt.datasets.pixels import FULL_RANGE_MINIMUM, apply_bit_depth, decode_image, to_tensor
from gazeadapt.errors import ArgumentError
from gazeadapt.gaze.camera import Array

FACE_SIZE = (224, 224)
PROBE_COUNT = 7


class RawSample(NamedTuple):
    """(H, W, 3) RGB pixels, their name, and the labels that are known only after decoding."""

    pixels: Array
    name: str
    values: Mapping[str, Any] = {}


class Shard(NamedTuple):
    """Consecutive samples, such as one person's. `load` takes a row index, and must be picklable."""

    source: Path
    load: Callable[[int], RawSample]
    people: list[str]
    values: Mapping[str, Array] = {}


def load_image(directory: Path, names: Sequence[str], row: int) -> RawSample:
    return RawSample(decode_image(path := directory / names[row]), str(path))


class WorkerLocal[State](dict[tuple[int, int], State]):
    """State, such as an open file, that each process and thread creates on first use. Pickling drops it.

    A forked child keeps its parent's entry, because closing that would join threads that the child does not have.
    """

    def get_or_create(self, create: Callable[[], State]) -> State:
        worker = (os.getpid(), threading.get_ident())
        return self[worker] if worker in self else self.setdefault(worker, create())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class Reader(Dataset[Record]):
    """Samples that are read from their files on demand. [`read`][gazeadapt.datasets.read] creates one.

    A sample is a dict with `image`, (3, H, W) RGB in 0..1, and the strings `person` and `name`. If the files have
    them, it also holds `gaze` and `head` as (pitch, yaw) in radians, `point` in cm, `face_size` and `label`.

    Attributes:
        people: Each sample's person.
        size: The (height, width) of every image.
    """

    people: list[str]
    size: Size

    def __init__(self, shards: Sequence[Shard], size: Size | None, grey: bool, bit_depth: int | None = None):
        self._shards, self._grey, self._bit_depth = shards, grey, bit_depth
        counts = [len(shard.people) for shard in shards]
        self._indices = np.stack([np.repeat(range(len(shards)), counts), np.concatenate([*map(np.arange, counts)])], 1)
        self.people = [person for shard in shards for person in shard.people]
        self.size = size or self._estimate_size()

    def __len__(self) -> int:
        return len(self.people)

    def __repr__(self) -> str:
        return f"Reader(samples={len(self)}, people={len(set(self.people))}, size={self.size})"

    def __getitem__(self, index: int) -> Record:
        pixels, name, values = self.picture(index)
        labels = {key: torch.from_numpy(np.array(value, np.float32)) for key, value in values.items()}
        return Record(image=to_tensor(pixels, self.size, self._grey), **labels, person=self.people[index], name=name)

    def select(self, people: Iterable[str] | str) -> Self:
        """Return a reader with only the samples of `people`, in the same order."""
        selected, known = {people} if isinstance(people, str) else set(people), set(self.people)
        if not selected or not selected <= known:
            raise ArgumentError(f"Cannot select {[*selected - known] or 'nobody'}. The people are {sorted(known)}.")
        indices = [index for index, person in enumerate(self.people) if person in selected]
        subset = copy.copy(self)
        subset._indices, subset.people = self._indices[indices], [self.people[index] for index in indices]
        return subset

    def picture(self, index: int) -> RawSample:
        """Return a sample's `pixels` before any resizing, with its `name` and label `values`."""
        sample, bit_depth = self._load_sample(index), self._bit_depth
        if bit_depth is None and sample.pixels.dtype == np.uint16 and self._has_full_range:
            bit_depth = 16
        return sample._replace(pixels=apply_bit_depth(sample.pixels, bit_depth, sample.name))

    @cached_property
    def _has_full_range(self) -> bool:
        """Whether a probed image uses all 16 bits, so that a dark image among them is not ambiguous."""
        return any(pixels.max() >= FULL_RANGE_MINIMUM for pixels in self._probe_images())

    def _load_sample(self, index: int) -> RawSample:
        shard_index, row = self._indices[index].tolist()
        shard = self._shards[shard_index]
        pixels, name, values = shard.load(row)
        return RawSample(pixels, name, {key: column[row] for key, column in shard.values.items()} | dict(values))

    def checksum(self) -> str:
        """Return a hash of the labels and a few images, which distinguishes different data at the same path."""
        arrays = [column for shard in self._shards for column in shard.values.values()] + [*self._probe_images()]
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:8]

    def _probe_images(self) -> Iterator[Array]:
        for index in np.unique(np.linspace(0, len(self) - 1, PROBE_COUNT, dtype=int)).tolist():
            with suppress(ValueError, OSError):  # raised again when that sample is requested
                yield self._load_sample(index).pixels

    def _estimate_size(self) -> Size:
        """Return the median size of a few images, so that one thumbnail does not set the size of all."""
        sizes = sorted((pixels.shape[:2] for pixels in self._probe_images()), key=lambda size: size[0] * size[1])
        return sizes[len(sizes) // 2] if sizes else self.picture(0).pixels.shape[:2]
