"""Validation of an estimator's input images, and UnReGA's equalisation."""

import torch
from torch import Tensor

from gazeadapt.errors import BatchError

# Noise and overshoot put a few values far outside 0..1. A wrong scale puts many there.
MARGIN = 0.5
MAX_OUTLIER_FRACTION = 0.01


def check_layout(image: object) -> None:
    """Raise unless `image` is a batch of RGB or grey images, channels first, as floats or uint8."""
    if not isinstance(image, Tensor):
        hint = "Select the images from a mapping with input_fn, and convert an array with torch.from_numpy."
        raise TypeError(f"Expected a tensor of images; got {type(image).__name__}. {hint}")
    if image.ndim != 4 or image.shape[1] not in (1, 3):
        hint = "Drop any alpha channel, and add a missing batch or channel dimension with unsqueeze."
        if image.ndim == 4 and image.shape[3] in (1, 3):
            hint = "The channels seem to come last: pass image.permute(0, 3, 1, 2)."
        elif image.ndim == 3 and image.shape[2] == 3:
            hint = "This seems to be one frame. Pass frames to a GazeTracker, or open their file with datasets.read."
        raise BatchError(f"Expected images shaped (N, 3, H, W) or (N, 1, H, W); got {tuple(image.shape)}. {hint}")
    if not image.is_floating_point() and image.dtype != torch.uint8:
        raise TypeError(f"Expected floats in 0..1 or uint8; got {image.dtype}. Divide by the value of white.")


def is_out_of_range(images: Tensor, margin: float) -> bool:
    """Return True if any one image has too many values more than `margin` outside 0..1."""
    if not images.numel() or (-margin <= images.min() and images.max() <= 1 + margin):
        return False
    return bool((((images < -margin) | (images > 1 + margin)).flatten(1).float().mean(1) > MAX_OUTLIER_FRACTION).any())


def check_range(image: Tensor) -> None:
    image = image.detach()
    if image.is_floating_point() and is_out_of_range(image, MARGIN):
        low, high = float(image.min()), float(image.max())
        hint = "Divide by 255, or pass uint8." if high > 10 else "Leave out the mean and std: the model applies them."
        raise BatchError(f"Expected pixels in 0..1; got values from {low:.3g} to {high:.3g}. {hint}")


def equalize_luma(image: Tensor) -> Tensor:
    """Equalise each RGB image's Y in YCrCb, as OpenCV does at 8 bits. The gradient passes straight through."""
    red, green, blue = (image.detach() * 255).round().int().clamp(0, 255).unbind(1)
    # OpenCV's own fixed-point coefficients: where the histogram is steep, one level of rounding grows into many.
    luma = _descale(4899 * red + 9617 * green + 1868 * blue)
    cr = _descale(11682 * (red - luma)).clamp(-128, 127)
    cb = _descale(9241 * (blue - luma)).clamp(-128, 127)
    chroma = _descale(torch.stack([22987 * cr, -11698 * cr - 5636 * cb, 29049 * cb], 1))
    equalized = (_equalize_histograms(luma.flatten(1).long()).view_as(luma)[:, None] + chroma).clamp(0, 255)
    return equalized.to(image.dtype) / 255 + (image - image.detach())


def _descale(value: Tensor) -> Tensor:
    return (value + 2**13) // 2**14


def _equalize_histograms(levels: Tensor) -> Tensor:
    """Stretch each row's levels over 0..255 by rank. A row with only one level keeps it."""
    counts = levels.new_zeros(levels.shape[0], 256).scatter_add(1, levels, torch.ones_like(levels))
    ranks = (counts.cumsum(1) - counts.gather(1, levels.amin(1, keepdim=True))).float()
    maximum = ranks[:, -1:]
    # Not 255 / maximum, which torch computes through a reciprocal and so rounds differently.
    stretched = (ranks * (torch.full_like(maximum, 255) / maximum.clamp_min(1))).round().long()
    return torch.where(maximum > 0, stretched.gather(1, levels), levels)
