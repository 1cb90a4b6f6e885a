"""Models and files for the tests of the commands."""

import csv
from pathlib import Path

import cv2
import torch

from gazeadapt.datasets import read
from tests.helpers import dataset_fixtures

MODELS = """
import torch
from torch import nn

def build(channels=3, outputs=2):
    model = nn.Sequential()
    for before, after in [(channels, 8), (8, 16), (16, 16)]:
        model.extend([nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()])
    return model.extend([nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(256, outputs)])

def grey():
    return build(channels=1)

def three():
    return build(outputs=3)

class Pupil(nn.Module):
    '''Needs no training: it points at the dark part of the image.'''

    def forward(self, image):
        dark = (-30 * image.mean(1)).flatten(1).softmax(1).view_as(image[:, 0])
        return torch.stack([dark.sum(3 - axis) @ torch.linspace(1, -1, dark.shape[axis]) for axis in (1, 2)], 1) / 2

class Swapped(Pupil):
    def forward(self, image):
        return super().forward(image).flip(1)

class Degrees(Pupil):
    def forward(self, image):
        return super().forward(image).rad2deg()

class FollowsHead(nn.Module):
    def forward(self, image, head):
        return head + 0 * image.mean((1, 2, 3))[:, None]

def broken():
    return {}["weights"]

def exits():
    raise SystemExit(2)

def interrupted():
    raise KeyboardInterrupt

def tensor():
    return torch.zeros(1)
"""
CHECKPOINTS = "model.py:build -c checkpoints"
FACTORY = "--factory model.py:build"


def write_patches(directory, images, gaze, names=None):
    names = names or [f"{index}.png" for index in range(len(images))]
    for name, image in zip(names, images, strict=True):
        dataset_fixtures.save_image(Path(directory, name), (255 * image).round().byte().permute(1, 2, 0).numpy())
    rows = [
        f'"{name}",{pitch},{yaw},p{index % 3}'
        for index, (name, (pitch, yaw)) in enumerate(zip(names, gaze.tolist(), strict=True))
    ]
    Path(directory, "labels.csv").write_text("\n".join(["file,pitch,yaw,person", *rows]), encoding="utf-8")


def write_clip(path, frames):
    writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"mp4v"), 12, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()


def read_table(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_angles(path):
    return torch.tensor([[float(row["pitch_rad"]), float(row["yaw_rad"])] for row in read_table(path)])


def read_images(directory="patches", **options):
    return torch.stack([sample["image"] for sample in read(directory, "images", **options)])


def snapshot_files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
