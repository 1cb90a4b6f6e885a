"""The recent frames' statistics at one root of a stream: a sliding window that an abrupt change empties."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gazeadapt._torch.moments import Affine, Moments, compute_displacement, compute_variance_floor, select_inliers
from gazeadapt._torch.outputs import compute_rms
from gazeadapt.source_free.shift import (
    MIN_SAMPLES,
    MIN_VARIANCE,
    MIN_WEIGHT,
    SHRINKAGE,
    SUBSPACE_FRACTION,
    Reference,
    ShiftEstimate,
    compute_weight,
    estimate_label_displacement,
    estimate_shift,
    get_source_factor,
)

WINDOW_SIZE = 100
CHANGE_STATISTIC = 3.0  # of a block against the window; a fixation of an unusual subject reaches about 2
MIN_NOVELTY = 0.1  # a frame's squared distance from the previous one in the window, over the window's variance
MIN_LABEL_SAMPLES = 32
# A stream makes no trial passes, so it weighs a correction by displacements, not by its effect on the predictions.
PREDICTION_GAIN, LABEL_RATIO = 2.0, 3.0
CAUTIOUS_SHRINKAGE = 0.5  # of a correction, and at most this many standard deviations of the root
MIN_SEPARATION = 3.0  # in standard deviations between frames


@dataclass(frozen=True)
class SourceDetector:
    """A linear discriminant that recognises single frames of the source's sensor among the window's."""

    pooled: Tensor
    weights: Tensor
    threshold: float

    @classmethod
    def create(cls, window: Moments, source: Tensor, estimate: ShiftEstimate) -> "SourceDetector":
        pooled, variances = window.pool(), estimate.variances.mean(0)
        difference = compute_displacement(source, pooled)
        ridge = SUBSPACE_FRACTION * variances.sum() / len(difference) + MIN_VARIANCE
        weights = (
            difference - (estimate.basis @ difference * variances / (variances + ridge)) @ estimate.basis
        ) / ridge
        separation = math.sqrt(max(float(weights @ difference), MIN_VARIANCE))
        detector = cls(pooled, weights / separation, 0.0)
        return replace(detector, threshold=float(detector.score(window).median()) + max(MIN_SEPARATION, separation / 2))

    def score(self, moments: Moments) -> Tensor:
        floor = compute_variance_floor(self.pooled)
        means = moments.means / (self.pooled[1] + floor).sqrt()
        return torch.cat([means, (moments.variances + floor).log() / math.sqrt(2)], 1) @ self.weights

    def detect(self, moments: Moments) -> Tensor:
        return self.score(moments) > self.threshold


class Window:
    """Holds the moments and predictions of up to `WINDOW_SIZE` frames, and no frame."""

    def __init__(self) -> None:
        self.moments: Moments | None = None
        self.detector: SourceDetector | None = None
        self.is_still = False  # whether most of the last block repeated earlier frames
        self._predictions = torch.empty(0)
        self._label_displacement: Tensor | None = None  # a property of the model, so it outlasts a change

    def add_block(self, block: Moments, predictions: Tensor, reference: Reference) -> bool:
        """Add consecutive frames. If they show another sensor than the window, drop it first and return True."""
        has_changed = self.moments is not None and self._detect_change(self.moments, block, reference)
        if self.moments is None or has_changed:
            self.moments, self._predictions, self.detector, self.is_still = block, predictions, None, False
        else:
            rows = self._select_novel(self.moments, block)
            self.is_still = bool(rows.sum() < len(block) / 2)
            self.moments = Moments.concatenate([self.moments, block.take(rows)])
            self._predictions = torch.cat([self._predictions, predictions[rows]])
        self.moments, self._predictions = self.moments.take(slice(-WINDOW_SIZE, None)), self._predictions[-WINDOW_SIZE:]
        return has_changed

    def select_inliers(self) -> Moments | None:
        """Return the window without repeats and outliers, or None if too few frames remain."""
        if self.moments is None or (mask := select_inliers(self.moments)).sum() < MIN_SAMPLES:
            return None
        inliers = self.moments.take(mask)
        if len(inliers) >= MIN_LABEL_SAMPLES:
            self._label_displacement = estimate_label_displacement(inliers, self._predictions[mask])
        return inliers

    def compute_correction(self, estimate: ShiftEstimate, is_cautious: bool) -> tuple[Affine | None, float]:
        """Return the weighted correction, or None if its weight is negligible, and that weight."""
        weight, size = estimate.compute_probability(), compute_rms(estimate.filter_sensor(estimate.displacement))
        if self._label_displacement is not None:
            leakage = estimate.filter_sensor(estimate.scale_label_displacement(self._label_displacement))
            weight *= compute_weight(size, LABEL_RATIO * compute_rms(leakage))
        if weight < MIN_WEIGHT:
            return None, 0.0
        shrinkage = CAUTIOUS_SHRINKAGE / max(1, size) if is_cautious else SHRINKAGE / max(1, PREDICTION_GAIN * size)
        affine = estimate.compute_correction()
        return Affine.create_identity(len(affine.scale)).interpolate(affine, weight * (1 - shrinkage)), weight

    def _detect_change(self, window: Moments, block: Moments, reference: Reference) -> bool:
        if self.detector is not None and self.detector.detect(block).all():
            return True
        factor = get_source_factor(window.compute_contributions() / math.sqrt(len(window)), reference)
        inliers = block.take(select_inliers(block))
        estimate = estimate_shift(inliers, replace(reference, moments=window.pool(), factor=factor), is_signal=True)
        return estimate.statistic > CHANGE_STATISTIC

    @staticmethod
    def _select_novel(window: Moments, block: Moments) -> Tensor:
        """Return a mask without the frames that repeat the one before, so that a fixation does not fill the window."""
        pooled = window.pool()
        contributions = window.compute_contributions(pooled)
        previous, threshold, mask = contributions[-1], MIN_NOVELTY * contributions.square().mean(), []
        for row in block.compute_contributions(pooled):
            mask.append(bool((row - previous).square().mean() > threshold))
            previous = row if mask[-1] else previous
        return torch.tensor(mask)
