"""The default landmark finder."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gazeadapt._checks import check_count
from gazeadapt._extras import import_extra
from gazeadapt.gaze.camera import Array
from gazeadapt.gaze.normalisation import check_frame

LandmarkFinder = Callable[[Array], Iterable[ArrayLike]]
WINDOW_SIZE = 80  # the side of the detector's window, in pixels


@dataclass(frozen=True)
class DlibLandmarks:
    """Finds near-frontal faces and their 68 landmarks, offline. Needs the `faces` extra.

    The landmark model was trained on iBUG 300-W, whose licence excludes commercial use.

    Attributes:
        smallest: The width in pixels of the smallest face to detect, at least 40. Time falls with its square.
            The default is an eighth of the frame's shorter side, and at least 80.
    """

    smallest: int | None = None

    def __post_init__(self) -> None:
        if self.smallest is not None:
            check_count("smallest", self.smallest, WINDOW_SIZE // 2)

    def __call__(self, frame: Array) -> list[Array]:
        """Return a (68, 2) array of (x, y) pixels for each face in an RGB frame."""
        dlib, cv2 = import_extra("dlib", "faces"), import_extra("cv2", "faces")
        frame = to_rgb(frame)
        detect, locate = _load_models()
        scale = WINDOW_SIZE / (self.smallest or max(WINDOW_SIZE, min(frame.shape[:2]) / 8))
        if scale * min(frame.shape[:2]) < 1:
            return []
        # Only detection, whose time grows with the area, runs on the resized copy. Landmarks use the full frame.
        resized = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        shapes = (locate(frame, dlib.scale_rect(box, 1 / scale)) for box in detect(resized, 0))
        return [np.array([(point.x, point.y) for point in shape.parts()], float) for shape in shapes]


def to_rgb(frame: Array) -> Array:
    """Return the frame as a contiguous array with three channels, as dlib requires."""
    check_frame(frame)
    channels = np.atleast_3d(frame)[..., :3]
    return np.ascontiguousarray(channels.repeat(3, 2) if channels.shape[2] == 1 else channels)


@cache
def _load_models() -> tuple[Any, Any]:
    dlib = import_extra("dlib", "faces")
    # Located without importing: the package needs pkg_resources, which setuptools has dropped.
    package = find_spec("face_recognition_models") or import_extra("face_recognition_models", "faces").__spec__
    assert package is not None and package.origin is not None
    weights = Path(package.origin).parent / "models" / "shape_predictor_68_face_landmarks.dat"
    return dlib.get_frontal_face_detector(), dlib.shape_predictor(str(weights))
