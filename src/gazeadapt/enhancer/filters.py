"""Real-ESRGAN's blur kernels and unsharp mask, scaled to the size of the image."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from gazeadapt.errors import BatchError

RECIPE_SIDE = 400
SMALLEST_SIDE = 8


def check_images(images: Tensor) -> None:
    """Reject anything but a batch of float images. The pixels are not read, as that would stall a GPU."""
    if not isinstance(images, Tensor) or not images.is_floating_point():
        actual = images.dtype if isinstance(images, Tensor) else type(images).__name__
        raise TypeError(
            f"Expected a float tensor in 0..1; got {actual}. Pass torch.as_tensor(images) / 255 for 8 bits."
        )
    if images.ndim != 4 or not len(images) or images.shape[1] not in (1, 3) or min(images.shape[2:]) < SMALLEST_SIDE:
        raise BatchError(
            f"Expected images of shape (N, 1 or 3, H, W), with N at least 1 and sides of at least {SMALLEST_SIDE}; "
            f"got {tuple(images.shape)}. Stack them into a batch with the channels first, and enlarge tiny ones."
        )


def match_channels(rgb: Tensor, like: Tensor) -> Tensor:
    return rgb.mean(1, keepdim=True) if like.shape[1] == 1 else rgb


def compute_strength(images: Tensor) -> float:
    """Return the recipe's strength for these images: 1 from 400 pixels up, 0.75 at 224 and 0.4 at 64.

    A camera blurs by so many pixels however small the crop, but a small crop has less detail to lose. The square
    root lies halfway between keeping the blur's width in pixels and keeping its fraction of the image.
    """
    return math.sqrt(min(*images.shape[2:], RECIPE_SIDE) / RECIPE_SIDE)


def draw_uniform(like: Tensor, low: float | Tensor = 0.0, high: float = 1.0) -> Tensor:
    """Draw one number for each image, as (N, 1, 1, 1), on the images' device to avoid a blocking copy."""
    return low + (high - low) * torch.rand(len(like), 1, 1, 1, device=like.device, dtype=like.dtype)


def convolve(images: Tensor, kernels: Tensor) -> Tensor:
    """Filter each image with its own kernel, (N, 1, odd, odd), or all with one. The borders are reflected."""
    count, channels = images.shape[:2]
    rows, columns = kernels.shape[2:]
    padded = F.pad(images, (columns // 2, columns // 2, rows // 2, rows // 2), mode="reflect")
    planes = kernels.expand(count, channels, rows, columns).reshape(-1, 1, rows, columns)
    return F.conv2d(padded.flatten(0, 1)[None], planes, groups=len(planes)).reshape(images.shape)


def compute_bell(
    x: Tensor, y: Tensor, sigmas: tuple[Tensor, Tensor], angle: Tensor, beta: Tensor, plateau: Tensor
) -> Tensor:
    """A generalised Gaussian, or a plateau where asked, at the offsets (x, y). Its peak is 1."""
    along, across = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
    power = ((along / sigmas[0]) ** 2 + (across / sigmas[1]) ** 2) ** beta
    return torch.where(plateau, 1 / (1 + power), torch.exp(-power / 2))


def compute_sinc(x: Tensor, y: Tensor, cutoff: Tensor) -> Tensor:
    """The ideal circular low-pass filter, whose ringing mimics in-camera sharpening. `cutoff` is at most pi."""
    radius = torch.hypot(x, y)
    rings: Tensor = cutoff * torch.special.bessel_j1(cutoff * radius) / (2 * math.pi * radius)
    return torch.where(radius == 0, cutoff**2 / (4 * math.pi), rings)


def draw_blur_kernels(images: Tensor, max_sigma: float, strength: float) -> Tensor:
    """A random kernel for each image, from the recipe's seven families, with a sigma of up to `max_sigma`."""
    x, y, radius = _draw_supports(images, strength)
    family = draw_uniform(images)
    generalised, plateau = (family >= 0.7) & (family < 0.85), family >= 0.85
    isotropic = draw_uniform(images) < torch.where(family < 0.7, 0.45 / 0.7, 0.12 / 0.15)
    first, second = (strength * draw_uniform(images, 0.2, max_sigma) for _ in range(2))
    pointed = draw_uniform(images) < 0.5
    beta = torch.where(generalised, torch.where(pointed, draw_uniform(images, 0.5, 1), draw_uniform(images, 1, 4)), 1)
    beta = torch.where(plateau & ~pointed, draw_uniform(images, 1, 2), beta)
    sigmas = first, torch.where(isotropic, first, second)
    bells = compute_bell(x, y, sigmas, draw_uniform(images, -math.pi, math.pi), beta, plateau)
    rings = compute_sinc(x, y, math.pi * draw_uniform(images, torch.where(radius < 6, 1 / 3, 1 / 5)) ** strength)
    return _trim(torch.where(draw_uniform(images) < 0.1, rings, bells), x, y, radius * strength)


def draw_ringing_kernels(images: Tensor, strength: float) -> Tensor:
    """The recipe's final filter: a sinc for four images in five, and no change for the rest."""
    x, y, radius = _draw_supports(images, strength)
    rings = compute_sinc(x, y, math.pi * draw_uniform(images, 1 / 3) ** strength)
    return _trim(rings, x, y, radius * strength * (draw_uniform(images) < 0.8))


def _draw_supports(images: Tensor, strength: float) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets of the largest kernel, and each image's radius at full strength: 3 to 10."""
    reach = math.ceil(10 * strength)
    offsets = torch.arange(-reach, reach + 1, device=images.device, dtype=images.dtype)
    return offsets, offsets[:, None], torch.randint(3, 11, (len(images), 1, 1, 1), device=images.device)


def _trim(kernels: Tensor, x: Tensor, y: Tensor, radius: Tensor) -> Tensor:
    kernels = kernels * (torch.maximum(x.abs(), y.abs()) <= radius.ceil())
    # A narrow bell's tails are denormal numbers, on which a CPU is many times slower.
    kernels = kernels * (kernels.abs() > 1e-8)
    return kernels / kernels.sum((2, 3), keepdim=True)


@torch.no_grad()
def sharpen(images: Tensor) -> Tensor:
    """Real-ESRGAN's unsharp mask, which leaves flat areas alone.

    Args:
        images: (N, 1 or 3, H, W), floats in 0..1, with sides of at least 8.

    Returns:
        The same shape, type and range. The mask's sigma is 8 pixels from 400 pixels up, and 3.2 at 64.
    """
    check_images(images)
    strength, pixels = compute_strength(images), images.float()
    reach = round(25 * strength)
    offsets = torch.arange(-reach, reach + 1, device=pixels.device, dtype=pixels.dtype)
    row = (-0.5 * (offsets / (8 * strength)) ** 2).softmax(0).view(1, 1, 1, -1)
    with torch.autocast(pixels.device.type, enabled=False):
        detail = pixels - convolve(convolve(pixels, row), row.mT)
        edges = convolve(convolve((detail.abs() > 10 / 255).float(), row), row.mT)
    return pixels.lerp((pixels + detail / 2).clamp(0, 1), edges).clamp(0, 1).to(images.dtype)
