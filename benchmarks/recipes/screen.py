"""The autoencoder paper's application: from predicted gaze and the face's size to a point on a phone's screen."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.recipes.work import Measurement
from gazeadapt import Calibration
from gazeadapt.datasets import Reader

POINTS, NEAREST = 5, 30
# Takes predicted gaze (N, 2), screen points (N, 2) and face sizes (N,), and returns the map from the first and last.
Fit = Callable[[Tensor, Tensor, Tensor], Callable[[Tensor, Tensor], Tensor]]


@dataclass(frozen=True)
class Person:
    """One person's frames: predicted gaze in radians, the true screen point in cm, and the face's size."""

    gaze: Tensor
    point: Tensor
    face_size: Tensor


def fit_least_squares(gaze: Tensor, point: Tensor, face_size: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    inputs = torch.column_stack([gaze, face_size])
    slopes = torch.linalg.pinv(inputs - inputs.mean(0)) @ (point - point.mean(0))
    return lambda *new: (torch.column_stack(new) - inputs.mean(0)) @ slopes + point.mean(0)


def fit_calibration(gaze: Tensor, point: Tensor, face_size: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    return Calibration().fit(gaze, point, face_size, same_units=False)


def check_frames(reader: Reader) -> None:
    if too_few := {person: count for person, count in Counter(reader.people).items() if count <= POINTS * NEAREST}:
        raise ValueError(
            f"Calibrating needs over {POINTS * NEAREST} frames of each person; got {too_few}. Leave them out."
        )


def predict_people(model: Any, loader: DataLoader[Any]) -> list[Person]:
    batches, names = [], []
    for batch in loader:
        batches.append((model.predict(batch["image"]), batch["point"], batch["face_size"]))
        names += batch["person"]
    columns = [torch.cat(column).double() for column in zip(*batches, strict=True)]
    masks = (torch.tensor([name == person for name in names]) for person in dict.fromkeys(names))
    return [Person(*(column[rows] for column in columns)) for rows in masks]


def find_calibration_frames(point: Tensor) -> Tensor:
    """(5, NEAREST): the frames whose targets lie nearest to the corners and the centre of all the targets."""
    low, high = point.aminmax(dim=0)
    reference_points = torch.cat([torch.cartesian_prod(*torch.stack([low, high], 1)), (low + high)[None] / 2])
    # Shuffled, so that frames with one and the same target are not all taken from the first activity.
    order = torch.randperm(len(point), generator=torch.Generator().manual_seed(0))
    return order[(point[order] - reference_points[:, None]).norm(dim=2).argsort(stable=True)[:, :NEAREST]]


def measure_screen_error(people: list[Person], fit: Fit, samples: int, trials: int) -> Measurement:
    """In cm, each person counting once. A frame that any trial may calibrate on is never scored."""
    errors = torch.zeros(trials, len(people), dtype=torch.float64)
    generator = torch.Generator().manual_seed(0)
    for column, person in enumerate(people):
        candidates = find_calibration_frames(person.point)
        rest = torch.ones(len(person.point), dtype=torch.bool).index_fill(0, candidates.flatten(), False)
        for trial in range(trials):
            drawn = candidates.gather(
                1, torch.rand(candidates.shape, generator=generator).argsort()[:, :samples]
            ).flatten()
            to_screen = fit(person.gaze[drawn], person.point[drawn], person.face_size[drawn])
            residuals = to_screen(person.gaze[rest], person.face_size[rest]) - person.point[rest]
            errors[trial, column] = residuals.norm(dim=1).mean()
    return Measurement(errors.mean(1).tolist())
