"""Screen points from gaze rays.

A regression from angles to points holds only at the head position of the calibration. This model instead fits the
screen as a plane in camera coordinates, and the estimator's error as a gain and an offset on each angle, so a point is
the intersection of a ray with that plane wherever the head is.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from gazeadapt._extras import import_extra
from gazeadapt._files import write_atomically
from gazeadapt.errors import BatchError, FileFormatError
from gazeadapt.gaze.angles import to_vector
from gazeadapt.gaze.camera import Array
from gazeadapt.gaze.normalisation import compute_angles
from gazeadapt.gaze.parsing import read_text, wrap_parse_errors

FILE_FORMAT = "gazeadapt-screen-1"
MIN_POINT_COUNT, MAX_FOLD_COUNT = 4, 9
MAX_ERROR_RATIO = 0.75  # of the error of a constant prediction
NOISE_RADIANS = 0.035  # larger residuals, such as those of blinks, are down-weighted
INDEPENDENT_FRAMES_PER_POINT = 4  # the frames of one fixation share most of their error
# Standard deviations of the priors. They decide what a stationary head cannot: an offset or a displaced screen.
PRIOR_TILT, PRIOR_DEPTH_MM, PRIOR_LOG_GAIN, PRIOR_OFFSET_RADIANS = 0.15, 30, 0.3, 0.1


class GazeRay(NamedTuple):
    """The (..., 3) origin in mm, (..., 3) unit direction, and (..., 3, 3) rotation into the virtual camera."""

    origin: Array
    direction: Array
    rotation: Array


@dataclass(frozen=True, eq=False)
class ScreenCalibration:
    """Maps gaze to screen points, for one person, model, camera and screen. `GazeTracker.calibrate` creates one.

    Attributes:
        plane: (3, 3). `plane @ (x, y, 1)` is that screen point in camera coordinates, in mm.
        gain: (2,), the model's (pitch, yaw) for each radian of true gaze.
        offset: (2,), the model's (pitch, yaw) at eye contact, in radians.
        error: The median distance, in the points' units, from a calibration point to the median of its estimates
            when that point is held out of the fit.
        fingerprint: Two numbers for each tensor of the model. A tracker rejects the calibration of another model.
    """

    plane: Array
    gain: Array
    offset: Array
    error: float
    fingerprint: Array | None = None

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write the attributes as JSON. An existing file is replaced only with `overwrite=True`."""
        content = {"format": FILE_FORMAT} | {key: np.asarray(value).tolist() for key, value in vars(self).items()}
        with write_atomically(Path(path), overwrite) as file:
            file.write_text(json.dumps(content), "utf-8")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a file that `save` wrote."""
        with wrap_parse_errors("a screen calibration", path := Path(path)):
            content = json.loads(read_text(path))
            if content.get("format") != FILE_FORMAT:
                raise FileFormatError(f"{path} has format={content.get('format')!r}, not {FILE_FORMAT!r}.", path=path)
            plane, gain, offset = (np.asarray_chkfinite(content[key], float) for key in ("plane", "gain", "offset"))
            fingerprint = np.array(rows, float).reshape(-1, 2) if (rows := content.get("fingerprint")) else None
            return cls(plane.reshape(3, 3), gain.reshape(2), offset.reshape(2), float(content["error"]), fingerprint)


def locate_points(screen: ScreenCalibration, rays: GazeRay) -> Array:
    """Return the (..., 2) points at which `rays` meet the screen's plane, or NaN for a ray that points away from it."""
    angles = (compute_angles(np.einsum("...ij,...j", rays.rotation, rays.direction)) - screen.offset) / screen.gain
    directions = np.einsum("...ji,...j", rays.rotation, to_vector(torch.from_numpy(angles)).numpy())
    axes, corner = screen.plane[:, :2], screen.plane[:, 2]
    normal = np.cross(*axes.T)
    with np.errstate(divide="ignore", invalid="ignore"):
        distance = ((corner - rays.origin) @ normal / (directions @ normal))[..., None]
        hits = np.where(distance > 0, rays.origin + distance * directions, np.nan)
    return np.asarray((hits - corner) @ np.linalg.pinv(axes).T)


def fit_screen(ray_list: Sequence[GazeRay], point_list: Sequence[ArrayLike]) -> ScreenCalibration:
    """Fit to the gaze rays of a person who looked at the points, and measure the error by cross-validation."""
    points = np.reshape(np.array(point_list, float), (-1, 2))
    targets, groups = np.unique(points, axis=0, return_inverse=True)
    if len(targets) < MIN_POINT_COUNT or np.linalg.cond(targets - targets.mean(0)) > 100:
        raise BatchError(
            f"Calibration needs a face at {MIN_POINT_COUNT} or more screen points that are not on one line, and got "
            f"{len(points)} faces at {len(targets)} points. A 3 x 3 grid is recommended."
        )
    fields, estimates = [np.stack(field) for field in zip(*ray_list, strict=True)], np.empty_like(points)
    folds = np.random.default_rng(0).permutation(len(targets))[groups.ravel()] % MAX_FOLD_COUNT
    for is_held_out in (folds == fold for fold in np.unique(folds)):
        screen = _fit_geometry(GazeRay(*(field[~is_held_out] for field in fields)), points[~is_held_out])
        estimates[is_held_out] = locate_points(screen, GazeRay(*(field[is_held_out] for field in fields)))
    estimates[np.isnan(estimates)] = np.inf
    medians = np.array([np.median(estimates[groups.ravel() == index], axis=0) for index in range(len(targets))])
    error, baseline = (
        float(np.median(np.linalg.norm(targets - guess, axis=1))) for guess in (medians, targets.mean(0))
    )
    if not error < MAX_ERROR_RATIO * baseline:
        raise BatchError(
            f"The predicted gaze does not follow the points: the held-out error is {error:.3g}, and that of always "
            f"guessing their centre is {baseline:.3g}. Check the model, the lighting, and each frame's point."
        )
    return replace(_fit_geometry(GazeRay(*fields), points), error=error)


def _fit_geometry(rays: GazeRay, points: Array) -> ScreenCalibration:
    """Return the maximum a posteriori fit. Residuals are angles, so the model's noise does not shrink the screen."""
    observed = compute_angles(np.einsum("nij,nj->ni", rays.rotation, rays.direction))
    mean, scale = points.mean(0), points.std(0).max()
    standardise = np.array([[1, 0, -mean[0]], [0, 1, -mean[1]], [0, 0, scale]]) / scale
    inputs = np.column_stack([points, np.ones(len(points))]) @ standardise.T
    weight = min(1, INDEPENDENT_FRAMES_PER_POINT * len(np.unique(points, axis=0)) / len(points)) ** 0.5

    def compute_residuals(parameters: Array) -> Array:
        plane, log_gain, offset = parameters[:9].reshape(3, 3), parameters[9:11], parameters[11:]
        angles = compute_angles(np.einsum("nij,nj->ni", rays.rotation, inputs @ plane.T - rays.origin))
        errors = (np.exp(log_gain) * angles + offset - observed) / NOISE_RADIANS
        errors *= np.sqrt(2 / (1 + np.sqrt(1 + np.square(errors).sum(1, keepdims=True))))  # pseudo-Huber loss
        tilt = plane[2, :2] / (np.linalg.norm(plane[:2, :2], axis=0) + 1)
        priors = [
            tilt / PRIOR_TILT,
            plane[2, 2:] / PRIOR_DEPTH_MM,
            log_gain / PRIOR_LOG_GAIN,
            offset / PRIOR_OFFSET_RADIANS,
        ]
        return np.concatenate([weight * errors.ravel(), *priors])

    # The initial screen lies in the camera's plane, z = 0.
    hits = rays.origin - rays.direction * rays.origin[:, 2:] / np.minimum(rays.direction[:, 2:], -0.2)
    initial = np.r_[np.linalg.lstsq(inputs, hits * (1, 1, 0))[0].T.ravel(), np.zeros(4)]
    least_squares = import_extra("scipy.optimize", "vision").least_squares
    solution = least_squares(compute_residuals, initial, x_scale=[100] * 9 + [0.1] * 4, ftol=1e-6).x
    return ScreenCalibration(solution[:9].reshape(3, 3) @ standardise, np.exp(solution[9:11]), solution[11:], np.nan)
