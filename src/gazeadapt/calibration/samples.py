"""The labelled samples: their outliers, their repeated points, and whether the labels have the predictions' units."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

MIN_SAMPLES = 3
MAX_CLUSTERS = 32
CLUSTER_GAP = 0.15  # the largest ratio of a cluster's radius to the distance between clusters
MAX_RESIDUAL, MAX_LABEL_DISTANCE = 4, 6  # in multiples of the typical distance
MAX_SPREAD_RATIO, MAX_NORM_RATIO = 4, 100  # of labels to predictions in the same units
ROUNDING = 1e-6  # float32's relative error, with a margin
MAX_LINEAR_WIDTH = 256  # a linear map's size is quadratic in the number of columns


@dataclass(frozen=True)
class Samples:
    """Matrices with a row for each sample. `features` and `activations` may have no columns."""

    predictions: Tensor
    labels: Tensor
    features: Tensor
    activations: Tensor

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(self.predictions[rows], self.labels[rows], self.features[rows], self.activations[rows])

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_same_width(self) -> bool:
        return self.predictions.shape[1] == self.labels.shape[1]

    @property
    def is_too_wide(self) -> bool:
        return max(self.predictions.shape[1] + self.features.shape[1], self.labels.shape[1]) > MAX_LINEAR_WIDTH


def standardize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centred columns with unit variance, and their scale factors. A constant column's factor is 0."""
    centered = matrix - matrix.mean(0)
    std = (centered.square().sum(0) / (len(matrix) - 1)).sqrt()
    factors = torch.where(std > ROUNDING * matrix.abs().mean(0), 1 / std, 0)
    return centered * factors, factors


def assign_points(labels: Tensor) -> Tensor:
    """Return the index of each sample's calibration point: a tight cluster of labels, or else a distinct label."""
    positions = standardize(labels)[0]
    nearest = (positions - positions[positions.norm(dim=1).argmax()]).norm(dim=1)
    points = torch.zeros(len(labels), dtype=torch.long)
    for index in range(1, min(MAX_CLUSTERS, len(labels) // 2)):  # farthest-point clustering
        distances, radius = (positions - positions[nearest.argmax()]).norm(dim=1), nearest.max()
        points[distances < nearest] = index
        nearest = nearest.minimum(distances)
        if index >= 2 and nearest.max() < CLUSTER_GAP * radius:
            return points
    distinct: Tensor = labels.unique(dim=0, return_inverse=True)[1]
    return distinct


def remove_outliers(samples: Samples, same_units: bool | None) -> Samples:
    """Remove the samples that disagree with the rest, such as a blink or a mistyped label."""
    if _has_similar_scale(samples) if same_units is None else same_units:
        return _remove_beyond(samples, _measure_from_median(samples.predictions - samples.labels, samples.predictions))
    labels, inverse = samples.labels.unique(dim=0, return_inverse=True)
    if len(labels) > MIN_SAMPLES:
        samples = _remove_beyond(samples, _measure_from_median(labels, labels)[inverse], MAX_LABEL_DISTANCE)
    predictions = samples.predictions
    coarse = _measure_from_median(predictions, predictions)
    # The predictions are regressed on the labels, not the reverse, so that an outlying prediction has no leverage.
    design = standardize(torch.cat([samples.labels, samples.features], 1))[0]
    design = torch.cat([design, torch.ones_like(design[:, :1])], 1)
    if samples.is_too_wide or len(samples) < 2 * design.shape[1] + 2:
        return _remove_beyond(samples, coarse)
    residuals = predictions - predictions.median(0).values
    for _ in range(10):  # iteratively reweighted least squares
        weights = (1 + (_normalize_distances(residuals, predictions, 0) / 2).square()).rsqrt()[:, None]
        residuals = predictions - design @ _solve_least_squares(weights * design, weights * predictions)
    fine = _normalize_distances(residuals, predictions, design.shape[1])
    # Repeats that deviate together show the model's error at their point, and are not outliers.
    points = assign_points(samples.labels)
    is_shared = points.bincount((fine > MAX_RESIDUAL).double()) > points.bincount().clamp_min(2) / 2
    return _remove_beyond(samples, torch.where(is_shared[points], coarse, fine))


def has_same_units(samples: Samples) -> bool:
    """Return whether the predictions, as they are, already estimate the labels."""
    if not _has_similar_scale(samples):
        return False
    count, width = samples.predictions.shape
    if samples.is_too_wide or count <= width + 1:
        return True
    # With swapped, mirrored or rescaled axes, a constant fits better than an offset although a linear map fits well.
    design, labels = standardize(samples.predictions)[0], samples.labels - samples.labels.mean(0)
    constant_error = labels.square().sum()
    offset_error = (samples.predictions - samples.predictions.mean(0) - labels).square().sum()
    linear_error = (labels - design @ _solve_least_squares(design, labels)).square().sum()
    is_significant = (constant_error - linear_error) / width > 6 * linear_error / (count - width - 1)  # an F test
    return not (offset_error > constant_error > 2 * linear_error and is_significant)


def _has_similar_scale(samples: Samples) -> bool:
    if not samples.has_same_width:
        return False
    labels, predictions = samples.labels, samples.predictions
    label_norm, prediction_norm, distance = (
        x.norm(dim=1).median() for x in (labels, predictions, labels - predictions)
    )
    # A quantile for the labels only: a few samples that are close by chance must not suggest other units.
    label_spread = (labels - labels.median(0).values).norm(dim=1).quantile(0.7)
    is_spread = label_spread > MAX_SPREAD_RATIO * predictions.var(0).sum().sqrt()
    return bool(distance < label_norm / 2 or not (is_spread or label_norm > MAX_NORM_RATIO * prediction_norm))


def _solve_least_squares(design: Tensor, targets: Tensor) -> Tensor:
    solution: Tensor = torch.linalg.pinv(design.T @ design, rtol=1e-12, hermitian=True) @ (design.T @ targets)
    return solution


def _measure_from_median(matrix: Tensor, values: Tensor) -> Tensor:
    return _normalize_distances(matrix - matrix.quantile(0.5, 0), values, 1)


def _normalize_distances(residuals: Tensor, values: Tensor, parameter_count: int) -> Tensor:
    """Return each row's norm, where 1 is typical. The rounding errors of `values` count as 0."""
    magnitudes = residuals.abs()
    typical = magnitudes.sort(0).values[: max(2, len(residuals) * 4 // 5)].mean(0)
    floor = ROUNDING * values.abs().median(0).values + torch.finfo(torch.float32).tiny
    distances: Tensor = (magnitudes / typical.maximum(floor)).norm(dim=1)
    # The last factor corrects for the degrees of freedom of the fit.
    return distances / distances.median().clamp_min(1) * math.sqrt(1 - parameter_count / len(residuals))


def _remove_beyond(samples: Samples, distances: Tensor, limit: float = MAX_RESIDUAL) -> Samples:
    """Remove the samples whose distance exceeds `limit`: at most the worst quarter."""
    worst = distances.topk(len(samples) // (MIN_SAMPLES + 1))
    return samples[torch.ones(len(samples), dtype=torch.bool).index_fill(0, worst.indices[worst.values > limit], False)]
