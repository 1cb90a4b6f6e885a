"""Validation of numeric arguments."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch import Tensor

from gazeadapt.errors import ArgumentError, LimitError

Size = tuple[int, int]
MAX_RADIANS = 2 * math.pi
MAX_OUTLIER_FRACTION = 0.1  # a regressor may overshoot on a few samples


def check_count(name: str, value: object, minimum: int = 1) -> None:
    """Raise unless `value` is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ArgumentError(f"{name} must be an integer of at least {minimum}; got {value!r}.", arguments=[name])


def check_non_negative(name: str, value: object) -> None:
    """Raise unless `value` is a finite number of at least 0."""
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ArgumentError(f"{name} must be a finite number of at least 0; got {value!r}.", arguments=[name])


def parse_size(size: Any, max_pixels: int) -> Size:
    """Return the argument `size`, which is one side or a pair, as (height, width)."""
    sides = tuple(size) if np.ndim(size) else (size, size)
    for side in sides:
        check_count("size", side)
    if len(sides) != 2:
        raise ArgumentError(f"size must be one number or (height, width); got {size!r}.", arguments=["size"])
    if math.prod(map(int, sides)) > max_pixels:
        raise LimitError(f"size is {sides}, which exceeds the limit of {max_pixels:,} pixels.", arguments=["size"])
    return int(sides[0]), int(sides[1])


def is_plausible_radians(angles: Tensor, outlier_fraction: float = MAX_OUTLIER_FRACTION) -> bool:
    """Return False if more than `outlier_fraction` of any column of (N, ...) `angles` exceeds a full turn."""
    return not bool(((angles.abs() > MAX_RADIANS).float().mean(0) > outlier_fraction).any())
