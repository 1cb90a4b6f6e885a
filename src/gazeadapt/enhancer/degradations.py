"""Real-ESRGAN's second-order degradations (Wang et al. 2021), with the same size in and out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gazeadapt.enhancer.filters import (
    check_images,
    compute_strength,
    convolve,
    draw_blur_kernels,
    draw_ringing_kernels,
    draw_uniform,
)
from gazeadapt.enhancer.jpeg import compress_jpeg, compute_luma


class Stage(NamedTuple):
    """The recipe's probabilities and limits for one round of blur, resizing and noise."""

    blur_probability: float
    sigma: float
    enlarge_probability: float
    shrink_probability: float
    largest: float
    smallest: float
    gaussian_noise: float
    shot_noise: float


FIRST = Stage(1.0, 3.0, 0.2, 0.7, largest=1.5, smallest=0.15, gaussian_noise=30, shot_noise=3.0)
SECOND = Stage(0.8, 1.5, 0.3, 0.4, largest=1.2, smallest=0.3, gaussian_noise=25, shot_noise=2.5)
# The recipe is for images off the web. A camera also has a colour cast, and may be read with no codec between.
CAST_PROBABILITY, MAX_LOG_GAIN = 0.5, 0.2
RAW_PROBABILITY, MAX_RAW_NOISE = 0.25, 25 / 255


@torch.no_grad()
def degrade(images: Tensor) -> Tensor:
    """Degrade images at random, as cheap cameras and codecs do. The draws come from torch's global generators.

    Half of them get a colour cast. Then a quarter get plain sensor noise, and the rest Real-ESRGAN's two rounds of
    blur, resizing, noise and JPEG.

    Args:
        images: (N, 1 or 3, H, W), RGB or grey floats in 0..1, with sides of at least 8.

    Returns:
        The same shape, type, device and range, rounded to 8 bits, without gradient.
    """
    check_images(images)
    gains = MAX_LOG_GAIN * (2 * torch.rand_like(images[..., :1, :1], dtype=torch.float32) - 1)
    gains = (gains - gains.mean(1, keepdim=True)) * (draw_uniform(gains) < CAST_PROBABILITY)
    tinted = (images * gains.exp()).clamp(0, 1)
    raw = tinted.addcmul(draw_uniform(tinted, 0, MAX_RAW_NOISE), torch.randn_like(tinted))
    pixels = torch.where(draw_uniform(tinted) < RAW_PROBABILITY, raw, apply_second_order(tinted))
    return ((pixels.clamp(0, 1) * 255).round() / 255).to(images.dtype)


def apply_second_order(images: Tensor) -> Tensor:
    """Real-ESRGAN's pipeline, in float32.

    Its parameters hold where the shorter side has 400 pixels or more. Below that, blur, resizing, noise and the first
    compression weaken with the square root of the side.
    """
    size, strength = images.shape[2:], compute_strength(images)
    with torch.autocast(images.device.type, enabled=False):
        pixels = _apply_stage(images.float(), FIRST, size, strength)
        # Only this compression is weakened, as its blocks may be enlarged the most on the way back to full size.
        pixels = compress_jpeg(pixels, draw_uniform(pixels, 95 - 65 * strength, 95))
        pixels = _apply_stage(pixels, SECOND, size, strength)
        quality, ringing = draw_uniform(pixels, 30, 95), draw_ringing_kernels(pixels, strength)
        if _draw_scalar() < 0.5:
            return compress_jpeg(convolve(_resize(pixels, size), ringing).clamp(0, 1), quality)
        return convolve(_resize(compress_jpeg(pixels, quality), size), ringing)


def _draw_scalar(low: float = 0.0, high: float = 1.0) -> float:
    """Draw one number for the whole batch. It controls a branch, so it is drawn on the CPU, which needs no sync."""
    return low + (high - low) * torch.rand((), device="cpu").item()


def _apply_stage(images: Tensor, stage: Stage, size: Sequence[int], strength: float) -> Tensor:
    if _draw_scalar() < stage.blur_probability:
        images = convolve(images, draw_blur_kernels(images, stage.sigma, strength))
    choice, factor = _draw_scalar(), 1.0
    if choice < stage.enlarge_probability:
        factor = _draw_scalar(1, stage.largest)
    elif choice < stage.enlarge_probability + stage.shrink_probability:
        factor = _draw_scalar(stage.smallest, 1)
    images = _resize(images, [int(side * factor**strength) for side in size])
    return _add_noise(images, stage, strength)


def _resize(images: Tensor, size: Sequence[int]) -> Tensor:
    mode = ("area", "bilinear", "bicubic")[int(_draw_scalar(0, 3))]
    return images if images.shape[2:] == tuple(size) else F.interpolate(images, tuple(size), mode=mode)


def _add_noise(images: Tensor, stage: Stage, strength: float) -> Tensor:
    grey, noise = draw_uniform(images) < 0.4, torch.randn_like(images)
    # Two rounds of the recipe's noise bury a small iris and leave hardly an image clean. So the limit is lowered,
    # more gently than the blur's as a crop is no less noisy than its frame, and weak noise is made more likely.
    amount = draw_uniform(images) ** (1 / strength) * strength**0.5
    if _draw_scalar() < 0.5:
        sigma = (1 + (stage.gaussian_noise - 1) * amount) / 255
    else:
        # A normal draw with the variance of a Poisson count of 256 at white: ten times faster than the count.
        light = torch.where(grey, compute_luma(images), images).clamp(0, 1)
        sigma = (0.05 + (stage.shot_noise - 0.05) * amount) * (light / 256).sqrt()
    return images.addcmul(sigma, torch.where(grey, noise[:, :1], noise)).clamp_(0, 1)
