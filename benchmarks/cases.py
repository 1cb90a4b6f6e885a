"""The targets that each source model is adapted to. Every sensor fault is simulated."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, interpolate
from torchvision.transforms.v2 import functional as vision

from benchmarks import data
from benchmarks.sources import SOURCES

Fault = Callable[[Tensor], Tensor]
TEST_SIZE = 300


def _add_noise(signal: Tensor, level: float) -> Tensor:
    return signal + level * torch.randn(signal.shape, generator=torch.Generator().manual_seed(0))


def _apply_tint(image: Tensor, *gains: float) -> Tensor:
    return image * torch.tensor(gains)[:, None, None]


def _compress_image(image: Tensor) -> Tensor:
    small = vision.resize(image, [image.shape[-1] * 3 // 8] * 2)
    return vision.resize(vision.jpeg((255 * small).byte(), 40) / 255, list(image.shape[-2:]))


def webcam(image: Tensor) -> Tensor:
    """26 pixels across, a little noisy, blue and compressed."""
    small = _add_noise(interpolate(image, (26, 26), mode="area"), 4 / 255)
    tinted = _apply_tint(interpolate(small, image.shape[-2:], mode="bilinear"), 0.9, 1, 1.15).clamp(0, 1)
    return vision.jpeg((255 * tinted).byte(), 50) / 255


def noisy(image: Tensor) -> Tensor:
    return _add_noise(image, 14 / 255).clamp(0, 1)


def _apply_vignette(image: Tensor) -> Tensor:
    axis = torch.linspace(-1, 1, image.shape[-1])
    return image * (0.9 - 0.35 * (axis**2 + axis[:, None] ** 2))


CAMERAS: dict[str, Fault] = {
    "tungsten": lambda image: _apply_tint(image, 1.15, 0.9, 0.6),
    "fluorescent": lambda image: _apply_tint(image, 0.8, 1.05, 0.9) + 0.05,
    "night": lambda image: _add_noise(0.45 * image**1.3, 0.02),
    "washed out": lambda image: 0.7 * vision.adjust_saturation(image, 0.5) ** 0.6 + 0.15,
    "infrared": lambda image: _apply_tint(image, 0.7, 0.3, 0).sum(1, keepdim=True).expand_as(image),
    "streamed": _compress_image,
    "sharpened": lambda image: vision.adjust_sharpness(_add_noise(image, 0.02).clamp(0, 1), 4),
    "vignette": _apply_vignette,
}
PROBES: dict[str, Fault] = {
    "weak": lambda signal: 0.5 * signal,
    "unbalanced": lambda signal: signal * torch.tensor([[1.6], [0.6]]) - 0.2,
    "sluggish": lambda signal: avg_pool1d(signal, 9, 1, 4),
    "hum": lambda signal: signal + 0.3 * torch.arange(128).mul(2.4).sin(),
}


@dataclass(frozen=True)
class Case:
    kind: str
    name: str
    target: data.Labelled
    fault: Fault | None = None

    def draw(self, seed: int, samples: int) -> tuple[Tensor, Tensor, Tensor]:
        """Unlabelled samples, and other samples with their labels. At most half of a small target is unlabelled."""
        count = min(samples, len(self.target) // 2)
        drawn = self.target[
            torch.randperm(len(self.target), generator=torch.Generator().manual_seed(seed))[: count + TEST_SIZE]
        ]
        inputs = drawn.inputs
        if self.fault:
            inputs = self.fault(inputs).clamp(0, 1) if inputs.ndim == 4 else self.fault(inputs)
        return inputs[:count], inputs[count:], drawn.labels[count:]


def list_user_cases(source: str, directory: Path) -> Iterator[Case]:
    """One person at a screen: each person through two of the cameras, with a half or a third of the labels."""
    unseen, cameras = SOURCES[source].read_target(directory), cycle(CAMERAS.items())
    pitch, yaw = unseen.labels.T
    for person in unseen.group.unique().tolist():
        for part, is_kept in {"right": yaw > 0, "upper left": (pitch >= 0) & (yaw <= 0)}.items():
            name, fault = next(cameras)
            yield Case("one user", f"{name}, {person}, {part}", unseen[is_kept & (unseen.group == person)], fault)


def list_cases(source: str, directory: Path) -> Iterator[Case]:
    unseen = SOURCES[source].read_target(directory)
    if source == "housing":
        for region in (1, 2):
            yield Case("data set", data.REGIONS[region], unseen[unseen.group == region])
        return
    if source == "grey":
        yield Case("data set", "MPIIGaze", data.read_mpiigaze(directory))
    yield Case("same", "everyone", unseen)

    labels = unseen.labels
    middle, spread = labels.mean(0), labels.std(0)
    narrow = {
        "corner": unseen[(labels > middle + 0.1 * spread).all(1)],
        "one side": unseen[labels[:, -1] < middle[-1]],
        "centre": unseen[((labels - middle).abs() < spread).all(1)],
    }
    for name, target in narrow.items():
        yield Case("narrow labels", name, target)
    people = unseen.group.unique().tolist() if SOURCES[source].angles and source != "grey" else []
    for person in people:
        yield Case("one person", f"person {person}", unseen[unseen.group == person])

    faults = {"signal": PROBES, "grey": {}}.get(source, CAMERAS)
    for name, fault in faults.items():
        yield Case("sensor", name, unseen, fault)
    for (name, fault), (part, target) in zip(faults.items(), narrow.items(), strict=False):
        yield Case("sensor, narrow labels", f"{name}, {part}", target, fault)
    for (name, fault), person in zip(list(faults.items())[2:5], people[1::2], strict=False):
        yield Case("sensor, one person", f"{name}, person {person}", unseen[unseen.group == person], fault)
