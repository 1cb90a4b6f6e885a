"""Converts between the loader's normalised images and the 0..1 in which the networks work."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gazeadapt._data.batches import Inputs
from gazeadapt._data.binder import Binder, InputFn, InputTransform
from gazeadapt._data.columns import as_tensor, list_columns
from gazeadapt._torch.cuda_graphs import is_recording_graph
from gazeadapt._torch.enhancing import find_image
from gazeadapt._torch.options import RuntimeOptions
from gazeadapt.enhancer.filters import check_images
from gazeadapt.errors import ArgumentError, BatchError
from gazeadapt.models.images import is_out_of_range

PerChannel = float | Sequence[float] | Tensor
MARGIN = 0.2  # for augmentation noise


class Normalization(nn.Module):
    """The loader's `(image - mean) / std`, and its inverse."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: PerChannel, std: PerChannel):
        super().__init__()
        for name, value in (("mean", mean), ("std", std)):
            self.register_buffer(name, tensor := torch.as_tensor(value).float().clone().reshape(-1, 1, 1))
            if len(tensor) not in (1, 3) or not tensor.isfinite().all() or (name == "std" and not (tensor > 0).all()):
                raise ArgumentError(f"{name} must be one number or three (R, G, B), with std > 0; got {value}.")

    def to_unit(self, images: Tensor) -> Tensor:
        if not is_recording_graph():
            check_images(images)
            if images.shape[1] < max(len(self.mean), len(self.std)):
                raise BatchError("The images are grey, but mean and std have three values. Give one of each.")
        unit = images.to(self.mean.device) * self.std + self.mean
        if not is_recording_graph() and is_out_of_range(unit, MARGIN):
            raise BatchError(
                f"The images range from {images.min():.3g} to {images.max():.3g}, where {self._describe_range()}. "
                "Give the enhancer the mean= and std= that your loader normalises 0..1 with; "
                "for 0..255 that is std=1/255."
            )
        return unit.clamp(0, 1)

    def from_unit(self, unit: Tensor) -> Tensor:
        return (unit.clamp(0, 1) - self.mean) / self.std

    def check_sample(self, images: Sequence[Tensor]) -> None:
        """Also reject a sample that is still in 0..1. One image cannot show that: it may have low contrast."""
        for batch in images:
            self.to_unit(batch)
        if self.std.max() < 0.6 and all(image.min() >= 0 and image.max() <= 1 for image in images):
            raise BatchError(
                f"The images all lie in 0..1, where {self._describe_range()}. "
                "Leave those two out, or normalise every loader with them."
            )

    def _describe_range(self) -> str:
        mean, std = ([round(value, 4) for value in tensor.flatten().tolist()] for tensor in (self.mean, self.std))
        black, white = self.from_unit(self.mean.new_tensor([0, 1])).unbind(-1)
        return f"mean={mean} and std={std} allow {black.min():.3g} to {white.max():.3g}"


def create_image_binder(input_fn: InputFn | None) -> Binder:
    """Return a binder that takes the image alone from a batch in any form."""

    transform, select = (input_fn, None) if isinstance(input_fn, InputTransform) else (InputTransform(), input_fn)

    def select_image(item: Any) -> Tensor:
        columns = list_columns(item if select is None else select(item))
        return find_image(Inputs(tuple(as_tensor(x) for x in columns if isinstance(x, Tensor | np.ndarray)), {}))

    return replace(RuntimeOptions(select_image).create_binder(nn.Identity()), transform=transform)
