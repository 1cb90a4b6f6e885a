"""A few of the data's images, sampled at random in one pass."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from gazeadapt._checks import check_count
from gazeadapt._data.batches import Inputs
from gazeadapt.errors import ArgumentError

MAX_IMAGES = 48
MAX_SIDE = 128


@dataclass(frozen=True)
class Thumbnail:
    """An RGB image as (H, W, 3) in 0..1, with its sample's index in the data and its name."""

    row: int
    name: str
    pixels: Tensor


class Gallery:
    """Gives each sample a random key, and keeps the `count` images with the smallest."""

    def __init__(self, count: int, seed: int):
        check_count("images", count, minimum=0)
        if count > MAX_IMAGES:
            raise ArgumentError(f"images must be at most {MAX_IMAGES}; got {count}.", arguments=["images"])
        self._count, self._rng, self._row_count = count, np.random.default_rng(seed), 0
        self._thumbnails: dict[float, Thumbnail] = {}

    def add_batch(self, inputs: Inputs, names: list[str]) -> None:
        images = next((tensor for tensor in inputs.tensors() if tensor.ndim == 4 and tensor.shape[1] in (1, 3)), None)
        if images is None:
            raise ArgumentError(f"images= needs an input shaped [N, 3 or 1, H, W]; got ({inputs}). Omit it.")
        rows = {key: row for row, key in enumerate(self._rng.random(len(images)).tolist())}
        self._thumbnails = {
            key: self._thumbnails.get(key)
            or Thumbnail(self._row_count + rows[key], names[rows[key]], _create_thumbnail(images[rows[key]]))
            for key in sorted([*self._thumbnails, *rows])[: self._count]
        }
        self._row_count += len(images)

    def list_thumbnails(self) -> list[Thumbnail]:
        return sorted(self._thumbnails.values(), key=lambda thumbnail: thumbnail.row)


def _create_thumbnail(image: Tensor) -> Tensor:
    pixels = image.cpu().float() / (255 if image.dtype == torch.uint8 else 1)
    low, high = pixels.aminmax()
    if low < -0.1 or high > 1.1:  # normalised, with a mean and std that are not known here
        pixels = (pixels - low) / (high - low).clamp_min(1e-12)
    if (longest := max(pixels.shape[1:])) > MAX_SIDE:
        size = [max(1, side * MAX_SIDE // longest) for side in pixels.shape[1:]]
        pixels = nn.functional.interpolate(pixels[None], size, mode="area")[0]
    return pixels.clamp(0, 1).expand(3, -1, -1).permute(1, 2, 0)
