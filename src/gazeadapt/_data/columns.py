"""Nested containers whose columns (tensors, arrays, lists of strings or numbers) hold one row for each sample."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gazeadapt.errors import BatchError

ARRAYS, SEQUENCES = (Tensor, np.ndarray), (list, tuple)


def _is_column(value: object) -> bool:
    if not isinstance(value, SEQUENCES):
        return isinstance(value, ARRAYS) and value.ndim > 0
    if not value or isinstance(value[0], (*SEQUENCES, Tensor)):
        return False
    # A tuple of numbers is a setting, such as an image size; a list of numbers has one for each sample.
    return isinstance(value[0], str | PathLike) or (isinstance(value, list) and isinstance(value[0], int | float))


def map_columns(function: Callable[..., Any], value: Any, *others: Any) -> Any:
    """Return `value` with each column replaced by `function(column, *the same column of the others)`."""
    if _is_column(value):
        return function(value, *others)
    if isinstance(value, SEQUENCES):
        items = [map_columns(function, *group) for group in zip(value, *others, strict=True)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_columns(function, item, *(other[key] for other in others))
        return mapped
    return value


def list_columns(value: Any) -> list[Any]:
    """Return every column in `value`, in order."""
    if _is_column(value):
        return [value]
    items = value if isinstance(value, SEQUENCES) else value.values() if isinstance(value, Mapping) else ()
    return [column for item in items for column in list_columns(item)]


def count_rows(value: Any) -> int:
    """Return the length of the first tensor or array, or else of the first list."""
    if not (columns := list_columns(value)):
        raise TypeError(
            f"Expected a batch with one row for each sample; got {describe_value(value)}. A batch is a tensor, an "
            "array, or a tuple, list or mapping of those. Convert anything else with input_fn."
        )
    first = min(columns, key=lambda column: isinstance(column, list | tuple))
    return first.shape[0] if isinstance(first, Tensor) else len(first)  # len would fix an export's batch size


def select_rows(value: Any, indices: Sequence[int]) -> Any:
    """Select rows from every column that has one for each sample. A contiguous range gives views, not copies."""
    row_count = count_rows(value)
    index = slice(indices.start, indices.stop) if isinstance(indices, range) and indices.step == 1 else list(indices)

    def select(column: Any) -> Any:
        if len(column) != row_count:
            return column
        return column[index] if isinstance(column, Tensor | np.ndarray) else [column[row] for row in indices]

    return map_columns(select, value)


def describe_value(value: Any) -> str:
    """Format types and shapes, without content, for an error message."""
    if isinstance(value, Tensor | np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {describe_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, SEQUENCES) and not _is_column(value) and len(value) <= 8:
        return "(" + ", ".join(map(describe_value, value)) + ")"
    return type(value).__name__


def as_tensor(column: Any) -> Any:
    """Convert a numeric array to a tensor, and detach a tensor. Other columns become or stay lists."""
    if isinstance(column, np.ndarray):
        # A copy, because torch cannot share an array that is read-only or has negative strides.
        return torch.from_numpy(column.copy()) if column.dtype.kind in "biufc" else column.tolist()
    return column.detach() if isinstance(column, Tensor) else column


def as_numbers(name: str, column: Any) -> Tensor:
    """Convert a tensor, an array or a list to a tensor with a row of real numbers for each sample."""
    try:
        tensor = column.detach() if isinstance(column, Tensor) else torch.as_tensor(as_tensor(column))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"The {name} must be a tensor, an array or a list of numbers; got {describe_value(column)}."
        ) from error
    if not tensor.ndim or 0 in tensor.shape[1:] or tensor.is_complex():
        raise BatchError(f"The {name} must have a row of real numbers for each sample; got {describe_value(tensor)}.")
    return tensor
