"""From a frame to the gaze of everyone in it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import default_collate

from gazeadapt._checks import is_plausible_radians
from gazeadapt._data.binder import InputFn
from gazeadapt._extras import import_extra
from gazeadapt._torch.modules import Device
from gazeadapt._torch.outputs import OutputFn
from gazeadapt.calibration.storage import fingerprints_match
from gazeadapt.errors import ArgumentError, FileFormatError, OutputError
from gazeadapt.gaze.camera import Array, Camera
from gazeadapt.gaze.faces import Face, FaceExtractor, Region, create_record, limit_frames
from gazeadapt.gaze.landmarks import LandmarkFinder, to_rgb
from gazeadapt.gaze.normalisation import aim_virtual_camera, compute_angles
from gazeadapt.gaze.prediction import compute_model_fingerprint, predict_pairs, resolve_gaze_predictor
from gazeadapt.gaze.screen import GazeRay, ScreenCalibration, fit_screen, locate_points
from gazeadapt.models import Preprocessing
from gazeadapt.models.predictor import Predictor

DEFAULT_SIZE = (224, 224)
ARROW_MM, ARROW_COLOUR, BOX_COLOUR = 150, (255, 60, 30), (255, 255, 255)


@dataclass(frozen=True, eq=False)
class TrackedFace(Face):
    """A `Face` and its gaze.

    Attributes:
        vector: (3,), the unit gaze direction in camera coordinates. None if the model itself predicts screen points.
        point: (2,), the screen point in the units of the calibration. None without one, or if the gaze points away.
    """

    vector: Array | None
    point: Array | None = None

    @property
    def angles(self) -> Array | None:
        """`vector` as (pitch, yaw) in radians."""
        return None if self.vector is None else compute_angles(self.vector)

    @property
    def origin(self) -> Array:
        """(3,), where `vector` starts, in mm: `head.centre`, or the midpoint of the eyes for an eye model."""
        return np.asarray(np.mean([patch.centre for patch in self.patches], axis=0))


class GazeTracker:
    """Finds the faces in a frame, normalises them, and predicts their gaze.

    Args:
        model: A module that converts RGB patches in 0..1 to (pitch, yaw) in radians; it is copied. Or an adapter, a
            stream, a model's name, or any object whose `predict` takes a batch of `FacePatches` samples.
        camera: The camera that captures the frames. The default is `Camera.guess`.
        find_landmarks: Converts a frame to a list of landmarks, as `head_pose` takes them. The default is dlib's.
        size: The patch's (width, height). The default is the size saved with the model, or else 224 x 224.
        region: `"face"`, or `"eyes"` to average both eyes' gaze. The default is eyes if `size` is wider than 1.2 to 1.
        smoothing: The weight of earlier frames in an exponential moving average of each face's gaze, below 1.
        screen: A calibration from an earlier `calibrate` with this model.
        input_fn: Converts a batch to the model's input.
        output_fn: Converts the model's output to (N, 2) angles.
        device: Where a module runs. The default is CUDA where it is available.
    """

    def __init__(
        self,
        model: Any,
        camera: Camera | None = None,
        find_landmarks: LandmarkFinder | None = None,
        size: tuple[int, int] | None = None,
        *,
        region: Region | None = None,
        smoothing: float = 0,
        screen: ScreenCalibration | None = None,
        input_fn: InputFn | None = None,
        output_fn: OutputFn | None = None,
        device: Device = None,
    ):
        if not 0 <= smoothing < 1:
            raise ArgumentError(f"smoothing must be in [0, 1), got {smoothing!r}.", arguments=["smoothing"])
        self._model, self._predictor = model, resolve_gaze_predictor(model, input_fn, output_fn, device)
        saved = (model if isinstance(model, Predictor) else self._predictor).options.input_fn
        self._preprocessing = saved if isinstance(saved, Preprocessing) else Preprocessing()
        size = (getattr(saved, "size", None) or DEFAULT_SIZE)[::-1] if size is None else size
        self._extract = FaceExtractor(camera, find_landmarks, size, region)
        self._smoothing, self.screen = smoothing, screen
        self._previous_faces: list[TrackedFace] = []

    @property
    def screen(self) -> ScreenCalibration | None:
        """What `calibrate` fitted, if anything. Assigning one that was fitted to other weights raises."""
        return self._screen

    @screen.setter
    def screen(self, screen: ScreenCalibration | None) -> None:
        if not isinstance(screen, ScreenCalibration | None):
            raise TypeError(f"screen must be a ScreenCalibration, got {type(screen).__name__}. Use its load method.")
        if screen is not None and screen.fingerprint is not None:
            actual = compute_model_fingerprint(self._model, self._predictor)
            if actual is not None and not fingerprints_match(torch.as_tensor(screen.fingerprint), actual):
                raise FileFormatError(
                    "The screen calibration was fitted to other weights: another model, or this one before or after "
                    "a fit or a calibration. Calibrate the screen again."
                )
        self._screen = screen

    @property
    def predicts_points(self) -> bool:
        """Whether faces have a `point`: the tracker has a `screen`, or the model is calibrated to one."""
        return self.screen is not None or self._model_predicts_points

    @property
    def _model_predicts_points(self) -> bool:
        return self._preprocessing.not_gaze or getattr(self._model, "output_kind", None) == "converted"

    def __call__(self, frame: Array) -> list[TrackedFace]:
        """Return the faces in an RGB uint8 frame of shape (H, W, 3), from left to right."""
        faces = self._predict_faces(frame)
        if self.screen is not None:
            faces = [_add_point(face, self.screen) for face in faces]
        if self._smoothing:
            self._previous_faces = faces = [self._smooth_face(face) for face in faces]
        return list(faces)

    def calibrate(self, samples: Iterable[tuple[Array, ArrayLike | None]]) -> Self:
        """Fit `screen`, so that faces get a `point` that stays valid when the head moves.

        Args:
            samples: Pairs of a frame and the (x, y) that was shown then, in any unit. They are consumed one at a time,
                and the nearest face is used. Frames without a face, or whose point is None, are skipped.

        Raises:
            ValueError: If fewer than four points are left, or the gaze does not follow them. `screen` is then kept.
        """
        rays, points = [], []
        for sample in limit_frames(samples):
            frame, point = sample if len(sample) == 2 else (None, ())
            if point is not None and (np.shape(point) != (2,) or not np.isfinite(np.asarray(point)).all()):
                raise ArgumentError(f"Expected pairs of a frame and a finite (x, y) or None, got {point!s:.80}.")
            if point is not None and (faces := self._predict_faces(frame)):
                rays.append(_create_ray(min(faces, key=lambda face: face.head.centre[2])))
                points.append(point)
        screen, fingerprint = fit_screen(rays, points), compute_model_fingerprint(self._model, self._predictor)
        self._screen = screen if fingerprint is None else replace(screen, fingerprint=fingerprint.numpy())
        self._previous_faces = []
        return self

    def _predict_faces(self, frame: Array) -> list[TrackedFace]:
        if not (faces := self._extract(frame)):
            return []
        # A mirrored eye would give a mirrored screen point, so such a model gets the left eye only.
        patches = [patch for face in faces for patch in ([face.patch] if self._model_predicts_points else face.patches)]
        outputs = predict_pairs(self._predictor, default_collate([*map(create_record, patches)]))
        if self._model_predicts_points:
            pairs = zip(faces, outputs.numpy(), strict=True)
            return [TrackedFace(**vars(face), vector=None, point=point) for face, point in pairs]
        if not is_plausible_radians(outputs, outlier_fraction=0):
            problem = f"The model predicted an angle of {outputs.abs().max():.3g}, which cannot be radians."
            raise OutputError(problem, "For degrees, pass output_fn=torch.deg2rad.", arguments=["output_fn"])
        vectors = [patch.to_camera(angles) for patch, angles in zip(patches, outputs.numpy(), strict=True)]
        sums = np.reshape(vectors, (len(faces), -1, 3)).sum(1)
        return [TrackedFace(**vars(face), vector=_to_unit(total)) for face, total in zip(faces, sums, strict=True)]

    def _smooth_face(self, face: TrackedFace) -> TrackedFace:
        """Blend with the previous frame's nearest face, if it is within half a face width."""
        shifts = {old: np.linalg.norm(old.landmarks.mean(0) - face.landmarks.mean(0)) for old in self._previous_faces}
        previous = min(shifts, key=shifts.__getitem__, default=None)
        if previous is None or shifts[previous] > (face.box[2] - face.box[0]) / 2:
            return face

        def blend(old: Array | None, new: Array | None) -> Array | None:
            return new if old is None or new is None else new + self._smoothing * (old - new)

        vector, point = blend(previous.vector, face.vector), blend(previous.point, face.point)
        return replace(face, vector=None if vector is None else _to_unit(vector), point=point)


def _to_unit(vector: Array) -> Array:
    return np.asarray(vector / np.linalg.norm(vector))


def _add_point(face: TrackedFace, screen: ScreenCalibration) -> TrackedFace:
    point = locate_points(screen, _create_ray(face))
    return face if np.isnan(point).any() else replace(face, point=point)


def _create_ray(face: TrackedFace) -> GazeRay:
    if face.vector is None:
        problem = "The model is already calibrated to screen points, and a screen calibration needs its gaze angles."
        raise ArgumentError(problem, "Set adapter.calibration = None, or use no screen.", arguments=["screen"])
    return GazeRay(face.origin, face.vector, aim_virtual_camera(face.head.rotation, face.origin))


def draw_gaze(frame: Array, faces: Iterable[TrackedFace]) -> Array:
    """Return an RGB copy of the frame with a box and a gaze arrow on each face. Eye contact shows as a dot."""
    cv2, canvas = import_extra("cv2", "vision"), to_rgb(frame).copy()
    for face in faces:
        origin, camera, thickness = face.origin, face.camera, max(2, (face.box[2] - face.box[0]) // 60)
        cv2.rectangle(canvas, face.box[:2], face.box[2:], BOX_COLOUR, thickness // 2)
        if face.vector is None:
            continue
        ends = np.stack([origin, origin + min(ARROW_MM, origin[2] / 3) * face.vector])  # both in front of the camera
        start = cv2.projectPoints(origin[None], np.zeros(3), np.zeros(3), camera.matrix, camera.distortion)[0].ravel()
        ideal = (ends / ends[:, 2:]) @ camera.matrix[:2].T  # the tip may be outside the distortion model's domain
        tail, tip = np.rint([start, start + ideal[1] - ideal[0]]).astype(int).tolist()
        cv2.circle(canvas, tail, thickness + 1, ARROW_COLOUR, cv2.FILLED, cv2.LINE_AA)
        cv2.arrowedLine(canvas, tail, tip, ARROW_COLOUR, thickness, cv2.LINE_AA, tipLength=0.2)
    return canvas
