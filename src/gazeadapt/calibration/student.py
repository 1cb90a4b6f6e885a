"""Student's t distribution, which torch has no quantile function for."""

import math
from functools import cache

import numpy as np


@cache
def compute_t_quantile(coverage: float, dof: int) -> float:
    """Return the t for which P(|T| < t) is `coverage`. The density of atan(T / sqrt(dof)) is cos ** (dof - 1)."""
    angles = np.linspace(0, math.pi / 2, 10_001)
    cumulative = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (dof - 1))
    return math.sqrt(dof) * math.tan(np.interp(coverage * cumulative[-1], cumulative, angles[1:]))
