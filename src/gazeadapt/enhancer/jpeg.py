"""What JPEG compression loses, computed on a batch of tensors."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

# The quantisation steps at quality 50, from annex K of the JPEG standard.
LUMA_STEPS = (
    (16, 11, 10, 16, 24, 40, 51, 61),
    (12, 12, 14, 19, 26, 58, 60, 55),
    (14, 13, 16, 24, 40, 57, 69, 56),
    (14, 17, 22, 29, 51, 87, 80, 62),
    (18, 22, 37, 56, 68, 109, 103, 77),
    (24, 35, 55, 64, 81, 104, 113, 92),
    (49, 64, 78, 87, 103, 121, 120, 101),
    (72, 92, 95, 98, 112, 100, 103, 99),
)
# All the other chroma steps are 99.
CHROMA_CORNER = ((17, 18, 24, 47), (18, 21, 26, 66), (24, 26, 56, 99), (47, 66, 99, 99))
RED, GREEN, BLUE = 0.299, 0.587, 0.114


def compute_luma(images: Tensor) -> Tensor:
    """The brightness of RGB or grey images, (N, 1, H, W)."""
    if images.shape[1] == 1:
        return images
    return RED * images[:, :1] + GREEN * images[:, 1:2] + BLUE * images[:, 2:]


def compress_jpeg(images: Tensor, quality: Tensor) -> Tensor:
    """Float32 images in 0..1 after 4:2:0 compression, each at its own quality between 0 and 100, exclusive."""
    height, width = images.shape[2:]
    dct, luma_steps, chroma_steps = _build_tables(images.device)
    coarseness = torch.where(quality < 50, 50 / quality, 2 - quality / 50).view(-1, 1, 1, 1, 1) / 255
    # Encoders repeat the edge. Zeros would ring into the image, and a small one is mostly border.
    padded = F.pad(images, (0, -width % 16, 0, -height % 16), mode="replicate")
    restored = _quantise(compute_luma(padded) - 128 / 255, dct, luma_steps * coarseness) + 128 / 255
    if images.shape[1] == 3:
        halved = F.avg_pool2d(padded, 2)
        red, blue = (halved[:, ::2] - compute_luma(halved)).split(1, 1)
        chroma = torch.cat([red / (2 - 2 * RED), blue / (2 - 2 * BLUE)], 1)
        red, blue = _quantise(chroma, dct, chroma_steps * coarseness).split(1, 1)
        red, blue = red * (2 - 2 * RED), blue * (2 - 2 * BLUE)
        colour = torch.cat([red, -(RED * red + BLUE * blue) / GREEN, blue], 1)
        restored = restored + F.interpolate(colour, scale_factor=2)
    return restored[..., :height, :width].clamp(0, 1)


def _quantise(planes: Tensor, dct: Tensor, steps: Tensor) -> Tensor:
    blocks = planes.unfold(2, 8, 8).unfold(3, 8, 8)
    coefficients = (blocks.flatten(4) @ dct.T / steps).round() * steps
    return (coefficients @ dct).view(blocks.shape).transpose(3, 4).reshape(planes.shape)


@cache
def _build_tables(device: torch.device) -> tuple[Tensor, ...]:
    """The DCT of a flattened 8 x 8 block as one matrix, and the steps. Cached, as a copy to a GPU waits for it."""
    index = torch.arange(8.0)
    cosines = F.normalize(torch.cos(math.pi / 8 * index[:, None] * (index + 0.5)))
    chroma = F.pad(torch.tensor(CHROMA_CORNER), (0, 4, 0, 4), value=99)
    tables = torch.kron(cosines, cosines), torch.tensor(LUMA_STEPS).flatten(), chroma.flatten()
    return tuple(table.to(device, torch.float32) for table in tables)
