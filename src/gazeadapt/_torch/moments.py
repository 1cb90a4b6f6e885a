"""Per-sample channel statistics of a layer, and per-channel affine corrections.

Pooled moments are a (2, channels) tensor of means and variances. A displacement is a (2 * channels,) vector: each
channel's change of mean in standard deviations, then its change of log variance over sqrt(2). For Gaussian
activations, both halves have the same sampling variance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gazeadapt._data.batches import Inputs

CHUNK_VALUES = 2**19  # the centred copy of a chunk stays in a CPU's cache
# An outlier is over 4 times as far from the median sample as is typical, and further than brightness varies normally.
OUTLIER_RATIO, MIN_OUTLIER_DISTANCE = 4.0, 0.7
FLAT_CONTRAST_RATIO = 0.1
BLANK_VARIANCE_RATIO = 0.005  # a contrast of 7% of the source's


@dataclass(frozen=True)
class Affine:
    """A scale and an offset for each channel."""

    scale: Tensor
    offset: Tensor

    @classmethod
    def create_identity(cls, channel_count: int) -> Self:
        return cls(torch.ones(channel_count, dtype=torch.float64), torch.zeros(channel_count, dtype=torch.float64))

    def interpolate(self, end: "Affine", weight: float) -> Self:
        return type(self)(self.scale.lerp(end.scale, weight), self.offset.lerp(end.offset, weight))

    def compose(self, inner: "Affine") -> Self:
        """Return the map that applies `inner` first."""
        return type(self)(self.scale * inner.scale, self.scale * inner.offset + self.offset)

    def invert(self) -> Self:
        return type(self)(1 / self.scale, -self.offset / self.scale)

    def transform_moments(self, means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
        return self.scale * means + self.offset, self.scale**2 * variances


@dataclass(frozen=True)
class Moments:
    """Each sample's channel means and variances over space or time, as (samples, channels) in float64."""

    means: Tensor
    variances: Tensor

    def __len__(self) -> int:
        return len(self.means)

    @classmethod
    def measure(cls, activation: Tensor, sample_count: int) -> Self:
        """Reduce (rows, channels, positions). A sample may have several rows, such as the frames of a clip."""
        means, norms = [], []
        for chunk in activation.split(max(1, CHUNK_VALUES // activation[0].numel()) if activation.is_cpu else 2**16):
            chunk = chunk.to(torch.promote_types(chunk.dtype, torch.float32))
            means.append(chunk.mean(2))
            norms.append(torch.linalg.vector_norm(chunk - means[-1][..., None], dim=2))  # faster than var on a CPU
        mean, norm = (torch.cat(parts).double().unflatten(0, (sample_count, -1)) for parts in (means, norms))
        return cls(*_pool(mean, norm**2 / activation.shape[2], 1))

    @classmethod
    def merge_calls(cls, calls: Sequence["Moments"]) -> Self:
        """Pool several calls of one layer on the same samples, as for a left and a right eye."""
        means, variances = torch.stack([call.means for call in calls]), torch.stack([call.variances for call in calls])
        return cls(*_pool(means, variances, 0))

    @classmethod
    def concatenate(cls, parts: Sequence["Moments"]) -> Self:
        """Join the samples of several batches, on the CPU."""
        means, variances = torch.cat([part.means for part in parts]), torch.cat([part.variances for part in parts])
        return cls(means.cpu(), variances.cpu())

    def take(self, rows: Tensor | slice) -> Self:
        return type(self)(self.means[rows], self.variances[rows])

    def pool(self) -> Tensor:
        """Return the mean and the variance over all samples, as (2, channels)."""
        return torch.stack(_pool(self.means, self.variances, 0))

    def compute_contributions(self, pooled: Tensor | None = None) -> Tensor:
        """Return each sample's first-order displacement from `pooled` (default: their own), as (samples, 2C)."""
        mean, variance = pooled = self.pool() if pooled is None else pooled
        offsets, unit = self.means - mean, variance + compute_variance_floor(pooled)
        return torch.cat([offsets / unit.sqrt(), (self.variances + offsets**2 - variance) / unit / math.sqrt(2)], 1)


def _pool(means: Tensor, variances: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    mean = means.mean(dim, keepdim=True)
    return mean.squeeze(dim), (variances + (means - mean) ** 2).mean(dim)


def compute_variance_floor(pooled: Tensor) -> Tensor:
    """Return a term to add to variances, so that a dead channel is neither a shift nor amplified."""
    return 1e-3 * pooled[1].median() + 1e-5 * pooled[1].mean() + torch.finfo(torch.float32).tiny


def compute_displacement(target: Tensor, source: Tensor) -> Tensor:
    """Return the displacement of the pooled moments `target` from `source`."""
    floor = compute_variance_floor(source)
    log_ratio = ((target[1] + floor) / (source[1] + floor)).log()
    return torch.cat([(target[0] - source[0]) / (source[1] + floor).sqrt(), log_ratio / math.sqrt(2)])


def compute_alignment(target: Tensor, source: Tensor, remainder: Tensor | None = None) -> Affine:
    """Return the correction after which `target` equals `source`, or has the displacement `remainder` from it."""
    floor = compute_variance_floor(source)
    mean, variance = source[0], source[1] + floor
    if remainder is not None:
        mean_shift, log_shift = remainder.chunk(2)
        mean, variance = mean + mean_shift * variance.sqrt(), variance * (math.sqrt(2) * log_shift).exp()
    scale = (variance / (target[1] + floor)).sqrt()
    return Affine(scale, mean - scale * target[0])


def measure_contrast(batch: Inputs) -> Tensor:
    """Return each sample's largest standard deviation within a channel of the largest image input; 1 without one."""
    images = max((tensor for tensor in batch.tensors() if tensor.ndim > 3), key=Tensor.numel, default=None)
    if images is None:
        return torch.ones(len(batch))
    pixels = images.flatten(2)
    return pixels[..., :: 1 + pixels.shape[2] // 1024].float().std(2, correction=0).amax(1).cpu()


def find_flat_images(contrasts: Tensor) -> Tensor:
    """Return a mask of the images that are uniform beside the others. Padding would hide that in the activations."""
    return contrasts < FLAT_CONTRAST_RATIO * contrasts.nanquantile(0.9)


def find_blanks(moments: Moments, source: Tensor) -> Tensor:
    """Return a mask of the samples of an image or a signal that have almost no contrast."""
    ratios = moments.variances / (source[1] + compute_variance_floor(source))
    return ratios.median(1).values < BLANK_VARIANCE_RATIO


def select_inliers(moments: Moments, candidates: Tensor | None = None) -> Tensor:
    """Return a mask of the `candidates` (default: all samples) without repeats and outliers."""
    rows = torch.arange(len(moments))
    values = torch.cat([moments.means, moments.variances], 1)
    groups = values.float().unique(dim=0, return_inverse=True)[1]
    mask = rows == torch.full_like(rows, len(rows)).scatter_reduce(0, groups, rows, "amin")[groups]
    mask &= values.isfinite().all(1) if candidates is None else values.isfinite().all(1) & candidates
    if not mask.any():
        return mask
    pooled = moments.take(mask).pool()
    floor = compute_variance_floor(pooled)
    points = torch.cat([moments.means / (pooled[1] + floor).sqrt(), (moments.variances + floor).log() / 2], 1)
    distances = (points - points[mask].median(0).values).square().mean(1).sqrt()
    return mask & (distances <= (OUTLIER_RATIO * distances[mask].median()).clamp_min(MIN_OUTLIER_DISTANCE))
