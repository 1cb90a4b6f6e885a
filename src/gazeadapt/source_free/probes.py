"""Subsets of the samples for trial passes, and distances between the predictions of those passes."""

import torch
from torch import Tensor

from gazeadapt._data.batches import Inputs, split_batches
from gazeadapt._torch.outputs import compute_rms
from gazeadapt.source_free.shift import MIN_SAMPLES, standardize

PROBE_BATCH_VALUES = 2**20  # larger batches leave a CPU's cache


def count_sample_values(batches: list[Inputs]) -> int:
    """Return the number of values in the largest sample, and at least 1."""
    return max(1, *(sum(tensor.numel() for tensor in batch.tensors()) // len(batch) for batch in batches))


def split_for_cache(batches: list[Inputs]) -> list[Inputs]:
    return split_batches(batches, max(MIN_SAMPLES, PROBE_BATCH_VALUES // count_sample_values(batches)))


def take_rows(batches: list[Inputs], rows: Tensor) -> list[Inputs]:
    """Select rows by their index in the concatenated batches."""
    parts, start = [], 0
    for batch in batches:
        indices = (rows[(rows >= start) & (rows < start + len(batch))] - start).tolist()
        parts += [batch if len(indices) == len(batch) else batch.take(indices)] if indices else []
        start += len(batch)
    return parts


def stratify_rows(predictions: Tensor, count: int) -> Tensor:
    """Return the sorted indices of `count` rows, at even quantiles of the predictions' first principal component."""
    scores = standardize(predictions, predictions)
    order: Tensor = torch.linalg.svd(scores, full_matrices=False).U[:, :1].sum(1).argsort(stable=True)
    count = min(count, len(order))
    return order[((torch.arange(count) + 0.5) * len(order) / count).long()].sort().values


def compute_distance(first: Tensor, second: Tensor, reference: Tensor) -> float:
    """Return the RMS distance between predictions, in the standard deviations of `reference`.

    If `first` has fewer samples, they are those that `second` begins with.
    """
    first, second = standardize(first, reference), standardize(second, reference)
    return compute_rms(first - second[: len(first)]) if first.numel() else 0.0  # every column may be constant


def compare_stages(early: Tensor, middle: Tensor, late: Tensor, reference: Tensor) -> tuple[float, float]:
    """Return how far the predictions move and widen after the early sites, and how far they widen at the late ones.

    Aligning to the source pulls narrower labels to its mean and its spread. The early sites also leave some of a
    sensor's effect on the mean, so their offset counts half. Distances are in the standard deviations of `reference`.
    """
    early, middle, late = (standardize(stage, reference) for stage in (early, middle, late))
    if not (late := late[: len(early)]).numel():
        return 0.0, 0.0
    early_stretch, stretch = ((late.std(0) / stage.std(0)).log().nan_to_num() for stage in (early, middle))
    offset = compute_rms((late - middle).mean(0)) + compute_rms((late - early).mean(0)) / 2
    return offset + max(0, float(early_stretch.mean())), compute_rms(stretch)
