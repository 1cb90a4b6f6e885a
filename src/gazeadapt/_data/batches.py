"""The batch types, and splitting and joining them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, Self

import torch
from torch import Tensor

from gazeadapt._data.columns import count_rows, describe_value, list_columns, map_columns, select_rows


class Record(dict[str, Any]):
    """A reader's sample, or a batch of them. Its "image" goes to the model's first parameter, whatever its name."""


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call to `forward`. The first dimension of every tensor indexes the samples."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __len__(self) -> int:
        return self.row_count

    @cached_property
    def row_count(self) -> int:
        """Unlike `len`, this stays symbolic during an export."""
        return self.flat_tensors[0].shape[0] if self.flat_tensors else count_rows(self.to_tuple())

    @cached_property
    def flat_tensors(self) -> list[Tensor]:
        """The arguments, in the usual case that all are tensors; else empty. It spares live use a recursive walk."""
        values = [*self.args, *self.kwargs.values()]
        return values if all(isinstance(value, Tensor) and value.ndim for value in values) else []

    def __str__(self) -> str:
        named = (f"{name}={describe_value(value)}" for name, value in self.kwargs.items())
        return ", ".join(chain(map(describe_value, self.args), named))

    def to_tuple(self) -> tuple[Any, ...]:
        return self.args, self.kwargs

    @classmethod
    def from_tuple(cls, values: tuple[Any, ...]) -> Self:
        return cls(*values)

    def columns(self) -> list[Any]:
        return self.flat_tensors or list_columns(self.to_tuple())

    def tensors(self) -> list[Tensor]:
        return [column for column in self.columns() if isinstance(column, Tensor)]

    def has_only_tensors(self) -> bool:
        return all(isinstance(column, Tensor) for column in self.columns())

    def map_columns(self, function: Callable[[Any], Any]) -> Self:
        if self.flat_tensors:
            return type(self)(tuple(map(function, self.args)), {k: function(v) for k, v in self.kwargs.items()})
        return self.from_tuple(map_columns(function, self.to_tuple()))

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return self.map_columns(lambda column: function(column) if isinstance(column, Tensor) else column)

    def take(self, indices: Iterable[int]) -> Self:
        return self.from_tuple(select_rows(self.to_tuple(), indices if isinstance(indices, range) else list(indices)))

    def take_first(self, count: int) -> Self:
        """Return a view of the first `count` rows, or of all if there are fewer."""
        return self.take(range(min(count, len(self))))

    def copy_to(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Always copy, because some models modify their input in place. `dtype` applies to floats only."""
        return self.map(lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True))


@dataclass(frozen=True)
class Batch:
    """What a `Binder` makes of a loader's item. Every call that takes data also takes these.

    Attributes:
        label: None unless the binder was asked for labels.
        metadata: Those of the binder's `metadata_keys` that the item has.
        label_key: The key that held the label, if the item was a mapping.
    """

    inputs: Inputs
    label: Tensor | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    label_key: str | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def to_tuple(self) -> tuple[Any, ...]:
        return self.inputs.to_tuple(), self.label, self.metadata, self.label_key

    @classmethod
    def from_tuple(cls, values: tuple[Any, ...]) -> Self:
        return cls(Inputs.from_tuple(values[0]), *values[1:])

    def take(self, indices: Iterable[int]) -> Self:
        return self.from_tuple(select_rows(self.to_tuple(), indices if isinstance(indices, range) else list(indices)))


def get_layout(batch: Inputs | Batch) -> str:
    """Return a key that is equal for batches that differ only in their rows."""

    def describe(column: Any) -> object:
        return (column.shape[1:], column.dtype) if isinstance(column, Tensor) else list

    return repr(batch.map_columns(describe) if isinstance(batch, Inputs) else map_columns(describe, batch.to_tuple()))


def collate[T: (Inputs, Batch)](batches: Iterable[T]) -> list[T]:
    """Concatenate the batches into one for each layout among them: padding and image sizes may differ."""

    def concatenate(*parts: Any) -> Any:
        return torch.cat(parts) if isinstance(parts[0], Tensor) else list(chain(*parts))

    groups: dict[str, list[T]] = {}
    for batch in batches:
        groups.setdefault(get_layout(batch), []).append(batch)
    return [
        group[0].from_tuple(map_columns(concatenate, *(batch.to_tuple() for batch in group)))
        for group in groups.values()
    ]


def split_range(row_count: int, max_size: int) -> list[range]:
    """Split into even ranges. Unless `max_size` is 1, none has a single row, on which a bare squeeze() fails."""
    part_count = max(1, min(-(-row_count // max_size), row_count if max_size == 1 else row_count // 2))
    return [range(*bounds) for bounds in pairwise(row_count * index // part_count for index in range(part_count + 1))]


def split_batches[T: (Inputs, Batch)](batches: Iterable[T], max_size: int) -> list[T]:
    """Split each batch evenly, into views of at most `max_size` rows."""
    return [
        batch if len(rows) == len(batch) else batch.take(rows)
        for batch in batches
        for rows in split_range(len(batch), max_size)
    ]
