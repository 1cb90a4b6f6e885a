"""A metric's value and its 95% interval, from resampling independent units: people, or else samples."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gazeadapt.calibration.student import compute_t_quantile
from gazeadapt.reporting.metrics import Metric, compute_error, compute_terms

DRAW_COUNT, MAX_UNITS, MAX_JACKKNIFE_UNITS = 1000, 500, 50


class Estimate(NamedTuple):
    """An error, and a total and a count for each unit, such that the ratio of their sums varies as the error does."""

    error: float
    totals: NDArray[np.float64]
    counts: NDArray[np.float64]


def estimate_error(predictions: Tensor, labels: Tensor, metric: Metric, units: NDArray[np.intp]) -> Estimate:
    """`units` holds each sample's unit, numbered from 0."""
    terms = compute_terms(predictions, labels, metric).numpy()
    error = float(terms.mean())
    if not terms.ndim:  # jackknife pseudo-values, for a metric that has no term for each sample
        groups = torch.from_numpy(units % MAX_JACKKNIFE_UNITS)
        masks = [groups != group for group in groups.unique()]
        errors = np.array([compute_error(predictions[mask], labels[mask], metric) for mask in masks if mask.any()])
        return Estimate(error, (len(errors) - 1) * (error - errors), np.ones(len(errors)))
    if metric == "rmse" and (error := math.sqrt(error)):
        terms = terms / (2 * error)  # the derivative of the square root
    return Estimate(error, np.bincount(units, terms).astype(np.float64), np.bincount(units).astype(np.float64))


def compute_margin(totals: NDArray[np.float64], counts: NDArray[np.float64], seed: int) -> float:
    """Return half the interval's width: a bootstrap standard error times Student's t.

    Percentiles of the draws would be far too narrow for a few people: those of two never leave their own means.
    """
    if len(totals) < 2:
        return math.inf
    rng = np.random.default_rng(seed)
    order = np.lexsort((totals, counts))  # so that the result does not depend on the loader's order
    totals, counts = totals[order], counts[order]
    if len(totals) > MAX_UNITS:  # random groups of independent units are independent too, and faster to draw
        groups = rng.permutation(len(totals)) % MAX_UNITS
        totals, counts = (np.bincount(groups, values).astype(np.float64) for values in (totals, counts))
    dof = len(totals) - 1
    draws = rng.integers(len(totals), size=(DRAW_COUNT, len(totals)))
    means = totals[draws].sum(1) / counts[draws].sum(1)
    return compute_t_quantile(0.95, dof) * math.sqrt(len(totals) / dof) * float(means.std())
