"""Preprocessing: the images that a model takes and the angles that it gives, as data that is saved with it."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from gazeadapt._checks import Size, parse_size
from gazeadapt._data.batches import Inputs
from gazeadapt._data.binder import InputTransform
from gazeadapt._torch.cuda_graphs import is_recording_graph
from gazeadapt._torch.outputs import OutputFn, select_prediction
from gazeadapt.errors import ArgumentError, BatchError, FileFormatError
from gazeadapt.models.images import check_layout, check_range

STANDARD_ORDER, SWAPPED_ORDER = "pitch,yaw", "yaw,pitch"
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
MAX_PIXELS = 2048**2  # a batch of larger images would exhaust memory
MAX_STRETCH = 0.05


@dataclass(frozen=True)
class Preprocessing(InputTransform):
    """Converts RGB images, in 0..1 or as uint8, to a model's input, and its output to (pitch, yaw) in radians.

    Pass it as `input_fn`. Unlike a function, it is saved and exported with the model, and batches keep their usual
    forms. An explicit `output_fn` overrides `order` and `degrees`.

    Attributes:
        size: The model's (height, width), or the side of a square. Images of another size are resized, and those
            of another aspect ratio are rejected.
        grey: The model takes one channel.
        bgr: The model takes blue, green, red.
        mean: Subtracted from pixels in 0..1: one value, or one for each channel in the model's order.
        std: What the pixels are then divided by, likewise.
        order: `"pitch,yaw"` or `"yaw,pitch"`. None assumes the first, and lets the commands check it.
        degrees: The model gives degrees.
        not_gaze: The outputs are not gaze angles.
    """

    size: Size | None = None
    grey: bool = False
    bgr: bool = False
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    order: str | None = None
    degrees: bool = False
    not_gaze: bool = False

    def __post_init__(self) -> None:
        vars(self).update(size=None if self.size is None else parse_size(self.size, MAX_PIXELS))
        for name in ("mean", "std"):
            vars(self)[name] = _parse_channel_values(name, getattr(self, name), 1 if self.grey else 3)
        if min(self.std) <= 0:
            raise ArgumentError(f"std must be above 0; got {self.std}.", arguments=["std"])
        if self.order not in (None, STANDARD_ORDER, SWAPPED_ORDER):
            raise ArgumentError(f"order must be {STANDARD_ORDER!r} or {SWAPPED_ORDER!r}; got {self.order!r}.")
        if self.grey and self.bgr:
            raise ArgumentError("grey and bgr exclude each other.", arguments=["grey", "bgr"])
        if self.not_gaze and self.output_fn:
            raise ArgumentError("order and degrees describe gaze, so they exclude not_gaze.", arguments=["not_gaze"])

    @property
    def output_fn(self) -> OutputFn | None:
        """The conversion of the model's output, if it needs one."""
        is_swapped = self.order == SWAPPED_ORDER
        return _AngleConversion(is_swapped, self.degrees) if is_swapped or self.degrees else None

    def __call__(self, inputs: Any) -> Any:
        """Convert the one batch of images, (N, 3 or 1, H, W), in `inputs`."""
        if not isinstance(inputs, Inputs):
            return self(Inputs((inputs,), {})).args[0]
        tensors = inputs.tensors()
        images = [tensor for tensor in tensors if tensor.ndim == 4] or tensors
        if len(images) != 1:
            raise BatchError(f"Preprocessing needs exactly one input of shape (N, C, H, W); got ({inputs}).")
        return inputs.map(lambda tensor: self._convert_images(tensor) if tensor is images[0] else tensor)

    def _convert_images(self, images: Tensor) -> Tensor:
        check_layout(images)
        if not is_recording_graph():
            check_range(images)
        images = self._resize(images / 255 if images.dtype == torch.uint8 else images)
        if not self.grey:
            images = images.expand(-1, 3, -1, -1)
        elif images.shape[1] == 3:
            images = (images * images.new_tensor(LUMA_WEIGHTS).view(3, 1, 1)).sum(1, keepdim=True)
        if self.bgr:
            images = images.flip(1)
        if (self.mean, self.std) == ((0,), (1,)):
            return images
        return (images - images.new_tensor(self.mean).view(-1, 1, 1)) / images.new_tensor(self.std).view(-1, 1, 1)

    def _resize(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        if self.size is None or self.size == (height, width):
            return images
        if not math.isclose(height * self.size[1], width * self.size[0], rel_tol=MAX_STRETCH):
            raise BatchError(
                f"The model takes images of (height, width) {self.size}; got {(height, width)}, of another aspect "
                f"ratio. Crop or resize them, as read(path, size={self.size}) does."
            )
        return nn.functional.interpolate(images.float(), self.size, mode="bilinear", antialias=True)

    def to_config(self) -> dict[str, Any]:
        return {"convention": asdict(self), "size": self.size}

    @classmethod
    def from_config(cls, config: Any) -> Self:
        try:
            return cls(**config["convention"] | {"size": config["size"]})
        except (KeyError, TypeError, ValueError) as error:
            raise FileFormatError(f"The saved preprocessing is corrupt, or from a newer release ({error}).") from error


@dataclass(frozen=True)
class _AngleConversion:
    is_swapped: bool
    degrees: bool

    def __call__(self, output: Any) -> Tensor:
        angles: Tensor = select_prediction(output)
        angles = angles.flip(-1) if self.is_swapped else angles
        return angles * (math.pi / 180) if self.degrees else angles


def _parse_channel_values(name: str, values: Any, channel_count: int) -> tuple[float, ...]:
    parsed = tuple(np.asarray(values, float).ravel().tolist())
    if len(parsed) not in (1, channel_count) or not all(map(math.isfinite, parsed)):
        raise ArgumentError(f"{name} takes one number, or one for each channel; got {parsed}.", arguments=[name])
    if max(map(abs, parsed)) > 1:
        raise ArgumentError(f"{name} is for pixels in 0..1; got {parsed}. For 0..255, divide by 255.", arguments=[name])
    return parsed[:1] if len(set(parsed)) == 1 else parsed
