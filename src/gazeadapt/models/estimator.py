"""Estimator: a reference network behind its own preprocessing."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gazeadapt._checks import check_count
from gazeadapt._torch.cuda_graphs import is_recording_graph
from gazeadapt._torch.modules import get_device_and_dtype
from gazeadapt._torch.rng import seed_rngs
from gazeadapt.errors import ArgumentError, FileFormatError, UntrainedHeadWarning
from gazeadapt.models.images import check_layout, check_range, equalize_luma
from gazeadapt.models.networks import get_head_name
from gazeadapt.models.table import TABLE, resolve_model_name

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Keeps a corrupt config from asking for gigabytes.
MAX_OUTPUTS = 10_000


class Estimator(nn.Module):
    """A reference gaze estimator. `load_model` makes one with its weights; the constructor leaves it untrained.

    Attributes:
        name: Its name in `load_model`'s table.
        outputs: The number of values that it predicts.
        resize: The side to which it resizes images, if it does.
        network: Holds every weight, under the key that it has in the published files.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, outputs: int = 2, resize: bool = True):
        super().__init__()
        self.name = resolve_model_name(name)
        entry = TABLE[self.name]
        check_count("outputs", outputs)
        if outputs > MAX_OUTPUTS:
            raise ArgumentError(f"outputs must be at most {MAX_OUTPUTS}; got {outputs}.")
        if outputs != 2 and not entry.imagenet:
            raise ArgumentError(
                f"{self.name} predicts (pitch, yaw), so outputs must be 2; got {outputs}. "
                "For another number, start from an ImageNet backbone such as 'resnet18'."
            )
        self.outputs = int(outputs)
        with seed_rngs(0), torch.device("cpu"):
            self.network = entry.build(self.outputs)
            self.register_buffer("mean", torch.tensor(MEAN).view(3, 1, 1), persistent=False)
            self.register_buffer("std", torch.tensor(STD).view(3, 1, 1), persistent=False)
        self._equalize, self._head_name = entry.equalize, get_head_name(self.network)
        self.resize = entry.resize if resize else None
        self.eval()

    @property
    def spec(self) -> dict[str, Any]:
        """What the model is, takes and gives, as JSON values. `rebuild` builds the architecture from it."""
        return {
            "name": self.name,
            "outputs": self.outputs,
            "preprocessing": {
                "channels": "RGB",
                "range": [0, 1],
                "equalize_luma": self._equalize,
                "resize": self.resize,
                "mean": list(MEAN),
                "std": list(STD),
            },
            "convention": {"order": ["pitch", "yaw"], "unit": "radians"} if self.outputs == 2 else None,
        }

    @property
    def is_trained(self) -> bool:
        """False while the head is all zeros. A flag would go stale when weights are trained, loaded or averaged."""
        head = list(self.network.get_submodule(self._head_name).parameters())
        return not head or any(parameter.any() for parameter in head)

    def forward(self, image: Tensor) -> Tensor:
        """(N, 2) as (pitch, yaw) in radians, from RGB (N, 3, H, W) or grey (N, 1, H, W), in 0..1 or as uint8."""
        check_layout(image)
        if not is_recording_graph():  # a recorded graph cannot branch on values
            check_range(image)
            if not self.training and not self.is_trained:
                message = f"The head of this {self.name} is untrained, so it predicts the same for every image."
                remedy = "Train it on labelled data, or pass checkpoint= to load_model."
                warnings.warn(f"{message} {remedy}", UntrainedHeadWarning, stacklevel=4)
        prediction: Tensor = self.network(self._preprocess(image))
        return prediction

    def extra_repr(self) -> str:
        return f"{self.name!r}, outputs={self.outputs}"

    def _preprocess(self, image: Tensor) -> Tensor:
        dtype = get_device_and_dtype(self.network)[1]
        pixels = image.to(torch.promote_types(dtype, torch.float32)).expand(-1, 3, -1, -1)
        if image.dtype == torch.uint8:
            pixels = pixels / 255
        if self._equalize:
            pixels = equalize_luma(pixels)
        if self.resize and pixels.shape[2:] != (self.resize, self.resize):
            pixels = nn.functional.interpolate(pixels, self.resize, mode="bilinear", antialias=True)
        return ((pixels - self.mean) / self.std).to(dtype)


def is_resized(spec: Mapping[str, Any]) -> bool:
    """Return False if `spec` describes a model that takes images at their own size."""
    return not isinstance(preprocessing := spec.get("preprocessing"), Mapping) or bool(preprocessing.get("resize"))


def rebuild(spec: Mapping[str, Any]) -> Estimator:
    """Return the untrained model that an `Estimator.spec` describes. Nothing is downloaded."""
    if not isinstance(spec, Mapping) or not {"name", "outputs"} <= spec.keys():
        raise FileFormatError(f"Expected a model's spec, with 'name' and 'outputs'; got {spec!r}.")
    model = Estimator(spec["name"], spec["outputs"], is_resized(spec))
    for key in ("preprocessing", "convention"):
        if key in spec and spec[key] != model.spec[key]:
            raise FileFormatError(
                f"The spec gives the {key} {spec[key]!r}, but {model.name} has {model.spec[key]!r}.",
                "Restore the original spec, or use the version of gazeadapt that wrote it.",
            )
    return model
