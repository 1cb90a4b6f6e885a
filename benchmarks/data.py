"""The benchmark's data: four public sets read from one directory, and a simulated 1-D signal."""

import csv
import re
import zipfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms.v2 import functional as vision


@dataclass(frozen=True)
class Labelled:
    """Inputs, their labels, and for each sample the person or region that it came from."""

    inputs: Tensor
    labels: Tensor
    group: Tensor

    def __getitem__(self, keep: Tensor) -> Self:
        return type(self)(self.inputs[keep], self.labels[keep], self.group[keep])

    def __len__(self) -> int:
        return len(self.labels)


def _read_images(archive: Path) -> tuple[list[str], Tensor, Tensor]:
    """File names, images in 0..1, and the integers in each name."""
    with zipfile.ZipFile(archive) as files:
        names = files.namelist()
        encoded = [torch.frombuffer(bytearray(files.read(name)), dtype=torch.uint8) for name in names]
    images = torch.stack([decode_image(item, ImageReadMode.RGB) for item in encoded]) / 255
    return names, images, torch.tensor([[int(n) for n in re.findall(r"-?\d+", name)] for name in names])


@cache
def _read_columbia(directory: Path) -> tuple[Labelled, Tensor]:
    names, images, fields = _read_images(directory / "columbia_eyes.zip")
    gaze = torch.stack([fields[:, 3], -fields[:, 4]], 1).float().deg2rad()
    return Labelled(images, gaze, fields[:, 0]), torch.tensor([name.endswith("L.jpg") for name in names])


def read_columbia(directory: Path) -> Labelled:
    """Colour eye patches of 40 people, 64 x 64."""
    return _read_columbia(directory)[0]


@cache
def read_columbia_grey(directory: Path) -> Labelled:
    """The same patches prepared as MPIIGaze prepares its own: cropped, grey, equalised, facing one way."""
    eyes, left = _read_columbia(directory)
    images, gaze = eyes.inputs.clone(), eyes.labels.clone()
    images[left] = images[left].flip(-1)
    gaze[left, 1] *= -1
    grey = vision.equalize(vision.rgb_to_grayscale(vision.center_crop(images, [36, 60])))
    return replace(eyes, inputs=grey, labels=gaze)


@cache
def read_mpiigaze(directory: Path) -> Labelled:
    """Grey eye patches of one person in front of a laptop."""
    stored = np.load(directory / "mpiigaze_p00.npz")
    gaze = torch.tensor(stored["gaze"]).float()
    return Labelled(torch.tensor(stored["image"])[:, None] / 255, gaze, torch.zeros(len(gaze)))


@cache
def read_pointing04(directory: Path) -> Labelled:
    """Face crops of 12 people, labelled with head tilt and pan."""
    _, images, fields = _read_images(directory / "pointing04_crops.zip")
    return Labelled(images, fields[:, 1:3].float().deg2rad(), fields[:, 0])


REGIONS = ("<1H OCEAN", "INLAND", "NEAR BAY")


@cache
def read_housing(directory: Path) -> Labelled:
    """Census districts, standardised on the first region; the label is in 100,000 dollars."""
    columns = ["housing_median_age", "total_rooms", "total_bedrooms", "population", "households", "median_income"]
    with (directory / "california_housing.csv").open(newline="", encoding="utf-8") as file:
        districts = [row for row in csv.DictReader(file) if all(row.values())]
    features = torch.tensor([[float(row[name]) for name in columns] for row in districts]).log()
    value = torch.tensor([[float(row["median_house_value"]) / 1e5] for row in districts])
    region = torch.tensor([REGIONS.index(row["ocean_proximity"]) for row in districts])
    source_features = features[region == 0]
    return Labelled((features - source_features.mean(0)) / source_features.std(0), value, region)


@cache
def simulate_ringing(count: int = 8000) -> Labelled:
    """Simulated: a damped oscillation seen by two probes, labelled with its frequency and its decay."""
    generator = torch.Generator().manual_seed(0)
    frequency, decay, phase, loudness = torch.rand(4, count, 1, generator=generator)
    time = torch.linspace(0, 1, 128)
    envelope = (0.6 + 0.8 * loudness) * torch.exp(-(0.5 + 3 * decay) * time)
    angle = 2 * torch.pi * ((4 + 8 * frequency) * time + phase)
    signal = torch.stack([envelope * angle.sin(), 0.7 * envelope * angle.cos()], 1)
    signal += 0.1 * torch.randn(signal.shape, generator=generator)
    return Labelled(signal, torch.cat([frequency, decay], 1), torch.arange(count) % 4)


@cache
def simulate_discs(count: int = 6000) -> Labelled:
    """Simulated: a bright disc, labelled with its radius. Here the label itself changes the image's statistics."""
    generator = torch.Generator().manual_seed(0)
    radius, row, column = torch.rand(3, count, 1, 1, 1, generator=generator)
    ground, contrast = torch.rand(2, count, 3, 1, 1, generator=generator)
    axis = torch.linspace(-1, 1, 32)
    distance = torch.hypot(axis[:, None] - 0.4 * (row - 0.5), axis - 0.4 * (column - 0.5))
    image = 0.2 + 0.2 * ground + (0.3 + 0.3 * contrast) * torch.sigmoid(30 * (0.2 + 0.55 * radius - distance))
    image += 0.03 * torch.randn(image.shape, generator=generator)
    return Labelled(image.clamp(0, 1), radius.view(count, 1), torch.arange(count) % 4)


@cache
def read_tablets(directory: Path) -> Labelled:
    """Near-infrared spectra, labelled with the assay. Group 0 is the first spectrometer's tablets below number 400.

    Groups 1 and 2 are the other tablets, on the first and the second spectrometer. Inputs are first derivatives;
    they and the labels are standardised on group 0.
    """
    stored = {name: torch.tensor(values.astype("f4")) for name, values in np.load(directory / "tablets.npz").items()}
    derivatives = stored["spectrum"][:, :530].unflatten(1, (-1, 5)).mean(2).diff()
    is_source_tablet = stored["tablet"] < 400
    samples = Labelled(derivatives, stored["assay"].view(-1, 1), stored["instrument"] * ~is_source_tablet)
    samples = samples[~is_source_tablet | (stored["instrument"] == 1)]
    source = samples[samples.group == 0]
    inputs = (samples.inputs - source.inputs.mean(0)) / source.inputs.std(0)
    return Labelled(inputs, (samples.labels - source.labels.mean()) / source.labels.std(), samples.group)
