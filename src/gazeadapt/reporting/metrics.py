"""The metrics, and the checks that labels and predictions share one convention."""

from collections.abc import Callable
from itertools import permutations, product
from typing import Any, Literal

import torch
from torch import Tensor

from gazeadapt._checks import is_plausible_radians
from gazeadapt.errors import ArgumentError
from gazeadapt.gaze import angular_error

Metric = Literal["angular", "distance", "absolute", "rmse"] | Callable[[Tensor, Tensor], Any]
TITLES = {
    "angular": "Angular error, degrees",
    "distance": "Distance",
    "absolute": "Mean absolute error",
    "rmse": "Root mean square error",
}
# Each maps (N, ..., D) predictions and labels to values whose mean is the error, or for "rmse" its square.
_TERMS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "angular": angular_error,
    "distance": lambda predictions, labels: (predictions - labels).norm(dim=-1),
    "absolute": lambda predictions, labels: (predictions - labels).abs(),
    "rmse": lambda predictions, labels: (predictions - labels).square(),
}
MAX_ERROR_RATIO = 2 / 3  # of another label convention, for it to be reported
MIN_COMPARED, MAX_COMPARED = 20, 5000


def get_metric_name(metric: Metric) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__).strip("<>")


def get_title(name: str) -> str:
    return TITLES.get(name, f"Error by {name}")


def compute_terms(predictions: Tensor, labels: Tensor, metric: Metric) -> Tensor:
    """Return each sample's term as (N,), or a scalar if a callable `metric` reduces over the samples itself."""
    function = _TERMS[metric] if isinstance(metric, str) else metric
    terms = torch.as_tensor(function(predictions.double(), labels.double()), dtype=torch.float64).detach()
    if terms.ndim and len(terms) != len(labels):
        problem = f"metric must return one number, or a row for each of {len(labels)} samples; got {list(terms.shape)}."
        raise ArgumentError(problem, arguments=["metric"])
    return terms.reshape(len(terms), -1).mean(1) if terms.ndim else terms


def compute_error(predictions: Tensor, labels: Tensor, metric: Metric) -> float:
    mean = compute_terms(predictions, labels, metric).mean()
    return float(mean.sqrt() if metric == "rmse" else mean)


def check_radians(angles: Tensor, argument: Literal["label_fn", "output_fn"]) -> None:
    """Raise unless the values that `argument` would convert are (pitch, yaw). Only predictions may have outliers."""
    subject, tolerance = ("labels", [0.0]) if argument == "label_fn" else ("predictions", [])
    if angles.shape[-1] != 2:
        problem = f"An angular error needs (pitch, yaw), and the {subject} have the shape {list(angles.shape[1:])}."
        raise ArgumentError(problem, f"Convert them with {argument}, or pass metric='absolute'.", arguments=[argument])
    if not is_plausible_radians(angles, *tolerance):
        raise ArgumentError(
            f"The {subject} reach {angles.abs().max():.3g}, so they cannot be angles in radians.",
            f"If they are degrees, convert them with {argument} and torch.deg2rad; otherwise pass another metric.",
            arguments=[argument],
        )


def describe_convention_mismatch(predictions: Tensor, labels: Tensor, metric: Metric) -> str | None:
    """Return a note if the labels would fit far better with their columns swapped or negated."""
    width, metric = labels.shape[-1], metric if isinstance(metric, str) else "absolute"
    if len(labels) < MIN_COMPARED or width > 3:
        return None
    rows = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:MAX_COMPARED]
    predictions, labels = predictions[rows], labels[rows]

    def measure_error(candidate: Tensor, remove_offset: bool = False) -> float:
        return compute_error(predictions, candidate + remove_offset * (predictions - candidate).mean(0), metric)

    conventions = product(permutations(range(width)), product((1, -1), repeat=width))
    candidates = {(order, signs): labels[..., list(order)] * torch.tensor(signs) for order, signs in conventions}
    (order, signs), best = min(candidates.items(), key=lambda item: measure_error(item[1]))
    # A negation can also cancel a constant offset by chance, which is no evidence about the convention.
    if any(measure_error(best, offset) >= MAX_ERROR_RATIO * measure_error(labels, offset) for offset in (False, True)):
        return None
    names = ["pitch", "yaw"] if metric == "angular" else ["x", "y", "z"][:width]
    converted = ", ".join("-" * (sign < 0) + names[column] for column, sign in zip(order, signs, strict=True))
    return (
        f"The labels and the model seem to differ in order or sign. With the labels ({', '.join(names)}) changed to "
        f"({converted}), the error would fall from {measure_error(labels):.3g} to about {measure_error(best):.3g}. "
        "Check both conventions."
    )
