"""Detects a change of camera from image statistics, and gives source images the target's statistics."""

import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import count

import torch
from torch import Tensor
from torch.nn import functional as F

from gazeadapt._data.batches import Inputs

CHUNK_SIZE = 16  # bounds the memory of the spectra
MAX_CHANNELS, MIN_SIDE, MIN_SOURCE_SAMPLES = 4, 8, 60
BAND_COUNT, QUANTILE_COUNT, CHUNK_PIXEL_COUNT = 4, 33, 4096
# In source standard deviations for each descriptor. One source image is at 1, and one new person at up to 1.5.
MIN_DISTANCE = 1.8
# Other subjects change the power at a frequency by less than this factor, so only the excess counts as noise.
NOISE_RATIO = 2
EPSILON = 1e-6  # relative to the pixel variance


class ImageTranslator:
    """Gives source images the target's colour covariance, power spectrum and channel histograms. No pixel moves."""

    def __init__(self, source: Tensor, target: Tensor):
        (source_mean, source_covariance), (target_mean, target_covariance) = map(_compute_moments, (source, target))
        root, inverse_root = (_compute_matrix_power(source_covariance, exponent) for exponent in (0.5, -0.5))
        # Of the linear maps between two covariances, this one changes the colours least.
        transport = inverse_root @ _compute_matrix_power(root @ target_covariance @ root, 0.5) @ inverse_root
        axes = torch.linalg.eigh(target_covariance).eigenvectors  # each is filtered on its own
        self._shape, self._mean = source.shape[1:], source_mean
        self._to_axes, self._from_axes = (axes.T @ transport).float(), axes.float()
        source_power = _compute_mean_power(self._to_axes, source, source_mean)
        target_power = _compute_mean_power(self._from_axes.T, target, target_mean)
        self._gain = (target_power / source_power).nan_to_num(1).clamp_max(1).sqrt()
        self._noise_std = (target_power - NOISE_RATIO * source_power).clamp_min(0).sqrt()
        self._source_quantiles = _compute_quantiles(map(self._filter_images, source.split(CHUNK_SIZE)))
        self._target_quantiles = _compute_quantiles(target.split(CHUNK_SIZE))

    def __call__(self, images: Tensor) -> Tensor:
        if images.shape[1:] != self._shape:
            return images
        with torch.autocast(images.device.type, enabled=False):
            result = self._match_histograms(self._filter_images(images.float()))
        return (result if images.is_floating_point() else result.round()).to(images.dtype)

    def _filter_images(self, images: Tensor) -> Tensor:
        mixed = _mix_channels(self._to_axes, images - self._mean.to(images))
        spectrum = self._gain.to(images) * _compute_spectrum(mixed)
        spectrum.addcmul_(self._noise_std.to(images), torch.randn_like(spectrum))
        rows, columns = _get_dct_matrices(images)
        filtered = rows.T @ spectrum @ columns
        return _mix_channels(self._from_axes, filtered)

    def _match_histograms(self, images: Tensor) -> Tensor:
        source, target = self._source_quantiles.to(images), self._target_quantiles.to(images)
        pixels = images.transpose(0, 1).flatten(1).contiguous()
        lower = torch.searchsorted(source[:, 1:-1].contiguous(), pixels)
        slopes = (target.diff() / source.diff()).nan_to_num(0, 0)
        matched = torch.addcmul(target.gather(1, lower), slopes.gather(1, lower), pixels - source.gather(1, lower))
        matched = matched.clamp_(target[:, :1], target[:, -1:])
        return matched.view(-1, len(images), *images.shape[2:]).transpose(0, 1).contiguous()


def fit_translators(source: list[Inputs], target: list[Inputs]) -> dict[int, ImageTranslator]:
    """Return a translator for each image input whose camera differs, by its index among the tensors."""
    translators = {}
    for index, tensors in enumerate(zip(*(batch.tensors() for batch in source + target), strict=False)):
        first = tensors[0]
        is_image = first.ndim == 4 and first.shape[1] <= MAX_CHANNELS and min(first.shape[2:]) >= MIN_SIDE
        is_continuous = first.is_floating_point() or first.dtype == torch.uint8
        if not (is_image and is_continuous) or len({(tensor.shape[1:], tensor.dtype) for tensor in tensors}) > 1:
            continue
        images = [
            torch.cat([tensor.cpu() for tensor in part]).float()
            for part in (tensors[: len(source)], tensors[len(source) :])
        ]
        is_measurable = len(images[0]) >= MIN_SOURCE_SAMPLES and all(part.isfinite().all() for part in images)
        if is_measurable and images[0].std() > 0 and compute_camera_distance(*images) > MIN_DISTANCE:
            translators[index] = ImageTranslator(*images)
    return translators


def translate_inputs(inputs: Inputs, translators: dict[int, ImageTranslator]) -> Inputs:
    indices = count()
    return inputs.map(lambda tensor: translators[index](tensor) if (index := next(indices)) in translators else tensor)


def compute_camera_distance(source: Tensor, target: Tensor) -> float:
    """Return the Mahalanobis distance, for each dimension, of the target's mean descriptor from the source's.

    The metric is the covariance between source images, so subjects and labels, which vary there, count for little.
    """
    mean, covariance = _compute_moments(source)
    axes = (torch.linalg.eigh(covariance).eigenvectors.T / covariance.trace().sqrt()).float()
    source, target = (
        torch.cat([_compute_descriptors(axes, chunk - mean) for chunk in images.split(CHUNK_SIZE)]).double()
        for images in (source, target)
    )
    shift = _compute_matrix_power(source.T.cov(), -0.5) @ (target.mean(0) - source.mean(0))
    return float(shift.square().mean().sqrt())


def _compute_descriptors(axes: Tensor, images: Tensor) -> Tensor:
    """Return each image's mean, and its log power in each frequency band, along each colour axis."""
    power, (height, width) = _compute_power(axes, images), images.shape[2:]
    radius = torch.hypot(torch.arange(height)[:, None] / height, torch.arange(width) / width)
    bands = (BAND_COUNT * radius / radius.max()).ceil()
    levels = [(power[:, :, bands == band + 1].mean(2) + EPSILON).log() for band in range(BAND_COUNT)]
    return torch.cat([images.mean((2, 3)) @ axes.T, *levels], 1)


def _compute_moments(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pixels' mean, as (C, 1, 1), and their covariance in float64."""
    mean = images.mean((0, 2, 3), keepdim=True)[0]
    chunks = ((chunk - mean).transpose(0, 1).flatten(1).double() for chunk in images.split(CHUNK_SIZE))
    return mean, torch.stack([pixels @ pixels.T for pixels in chunks]).sum(0) / images[:, 0].numel()


def _compute_matrix_power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    result: Tensor = vectors * values.clamp_min(EPSILON * values.max() * (exponent < 0)) ** exponent @ vectors.T
    return result


def _mix_channels(matrix: Tensor, images: Tensor) -> Tensor:
    return torch.einsum("ij,njhw->nihw", matrix.to(images.device), images)


@lru_cache(8)
def _create_dct_matrix(size: int) -> Tensor:
    """Return the orthonormal DCT-II. It treats an image as mirrored, so its borders add no frequencies."""
    indices = torch.arange(size, dtype=torch.float64, device="cpu")
    return F.normalize(torch.cos(math.pi / size * indices[:, None] * (indices + 0.5)), dim=1).float()


def _get_dct_matrices(images: Tensor) -> list[Tensor]:
    """Return the transforms along the images' height and width, in their dtype and on their device."""
    return [_create_dct_matrix(size).to(images) for size in images.shape[2:]]


def _compute_spectrum(images: Tensor) -> Tensor:
    rows, columns = _get_dct_matrices(images)
    return rows @ images @ columns.T


def _compute_power(matrix: Tensor, images: Tensor) -> Tensor:
    return _compute_spectrum(_mix_channels(matrix, images)).square()


def _compute_mean_power(matrix: Tensor, images: Tensor, mean: Tensor) -> Tensor:
    totals = [_compute_power(matrix, chunk - mean).sum(0) for chunk in images.split(CHUNK_SIZE)]
    return torch.stack(totals).sum(0) / len(images)


def _compute_quantiles(chunks: Iterable[Tensor]) -> Tensor:
    """Return (C, QUANTILE_COUNT), from a random subset of each chunk's pixels."""
    pixels = (chunk.transpose(0, 1).flatten(1) for chunk in chunks)
    subset = torch.cat([values[:, torch.randint(values.shape[1], [CHUNK_PIXEL_COUNT])] for values in pixels], 1)
    return subset.quantile(torch.linspace(0, 1, QUANTILE_COUNT), 1).T.contiguous()
