"""Simulated eyes with known gaze, for the demo and the docs."""

import torch
from torch import Tensor, nn

HEIGHT, WIDTH = 24, 40
MAX_ANGLES = (0.35, 0.5)
EYEBALL_RADIUS = 0.9


def render_eyes(count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Render `count` eyes, each with its own skin, iris, lids and light.

    Returns:
        RGB images of shape (count, 3, 24, 40) in 0..1, and their gaze as (pitch, yaw) in radians.
    """
    generator = torch.Generator().manual_seed(seed)

    def draw_uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(count, 1, 1, 1, generator=generator)

    def draw_colour(dark: tuple[float, ...], light: tuple[float, ...]) -> Tensor:
        return torch.lerp(torch.tensor(dark)[:, None, None], torch.tensor(light)[:, None, None], draw_uniform(0, 1))

    def blend(background: Tensor, foreground: Tensor | float, depth: Tensor) -> Tensor:
        return background + (foreground - background) * torch.sigmoid(40 * depth)

    pitch, yaw = (draw_uniform(-limit, limit) for limit in MAX_ANGLES)
    x = torch.linspace(-1, 1, WIDTH) + draw_uniform(-0.08, 0.08)
    y = torch.linspace(-1, 1, HEIGHT)[:, None] * HEIGHT / WIDTH + draw_uniform(-0.05, 0.05)
    pupil_distance = torch.hypot(
        (x + EYEBALL_RADIUS * pitch.cos() * yaw.sin()) / yaw.cos(), (y + EYEBALL_RADIUS * pitch.sin()) / pitch.cos()
    )
    eye = draw_colour((0.8, 0.76, 0.74), (0.95, 0.94, 0.92))
    eye = blend(eye, draw_colour((0.25, 0.14, 0.07), (0.3, 0.45, 0.55)), draw_uniform(0.27, 0.33) - pupil_distance)
    eye = blend(eye, 0.03, draw_uniform(0.09, 0.15) - pupil_distance)

    arch = 1 - (x / draw_uniform(0.78, 0.9)).square()
    below_upper_lid = y + arch * (draw_uniform(0.3, 0.4) + 0.35 * pitch)  # the lid follows the gaze
    above_lower_lid = arch * draw_uniform(0.26, 0.34) - y
    opening = torch.minimum(below_upper_lid, above_lower_lid)
    face = draw_colour((0.4, 0.26, 0.18), (0.92, 0.74, 0.64))
    face = blend(face, 0.35 * face, torch.minimum(below_upper_lid + 0.06, above_lower_lid))
    image = blend(face, eye, opening) * (draw_uniform(0.85, 1.05) + draw_uniform(-0.1, 0.1) * x)
    image += 0.02 * torch.randn(image.shape, generator=generator)
    return image.clamp(0, 1), torch.cat([pitch, yaw], 1).flatten(1)


def cheap_camera(images: Tensor, seed: int = 0) -> Tensor:
    """Degrade RGB images in 0..1 like a low-quality webcam: blurred, dim, blue and noisy."""
    blurred = nn.functional.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(seed))
    return (0.1 + blurred * torch.tensor([0.4, 0.5, 0.65])[:, None, None] + 0.02 * noise).clamp(0, 1)
