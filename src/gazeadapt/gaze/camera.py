"""A pinhole camera with lens distortion."""

import re
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gazeadapt._checks import check_count
from gazeadapt.errors import ArgumentError, FileFormatError
from gazeadapt.gaze.parsing import read_camera_entries, wrap_parse_errors

Array = NDArray[Any]

# Keys and lens models are compared in lower case, without punctuation.
MATRIX_KEY = "cameramatrix|intrinsics?(matrix)?|mtx|k"
DISTORTION_KEY = "dist(ortion)?(coeffs?|coefs|coefficients)?|camdistortion|d"
SIZE_PREFIX = "(image|img|frame)?"
LENS_KEY = "(distortion|dist|camera|lens|projection)?model(type)?|(distortion|camera|lens|projection)type|lens"
LENS_FLAG_KEY = "(is|use)?fisheye(model)?|xi"  # xi is the mirror parameter of the omnidirectional model
PINHOLE_LENS = "(pinhole|perspective|(full)?opencv|plumbbob|rationalpolynomial|radtan|brown(conrady)?|none)*"


@dataclass(frozen=True, eq=False)
class Camera:
    """A camera's intrinsics.

    Attributes:
        matrix: (3, 3), as [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] in pixels.
        distortion: OpenCV's coefficients (k1, k2, p1, p2, k3, ...).
        size: The (width, height) of the frames that it was calibrated on, if known.
    """

    matrix: Array
    distortion: Array
    size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        matrix, distortion = np.array(self.matrix, float), np.array(self.distortion, float).ravel()
        is_finite = matrix.shape == (3, 3) and np.isfinite(matrix).all()
        if not (is_finite and np.allclose(matrix[2], [0, 0, 1]) and matrix.diagonal().min() > 0):
            raise ArgumentError(
                f"Expected a camera matrix [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] in pixels, got {matrix.tolist()}. "
                "Transpose a MATLAB IntrinsicMatrix."
            )
        if len(distortion) not in (4, 5, 8, 12, 14) or not np.isfinite(distortion).all():
            raise ArgumentError(
                f"Expected 4, 5, 8, 12 or 14 finite distortion coefficients in OpenCV's order, got "
                f"{distortion.tolist()}. Use five zeros for no distortion."
            )
        if self.size is not None and not (len(self.size) == 2 and all(1 <= side < np.inf for side in self.size)):
            raise ArgumentError(f"Expected the camera's size as (width, height) in pixels, got {self.size}.")
        vars(self).update(matrix=matrix, distortion=distortion, size=self.size and tuple(map(int, self.size)))

    @classmethod
    def guess(cls, width: int, height: int) -> Self:
        """Return a typical webcam: no distortion, and a focal length equal to the frame's longer side."""
        check_count("width", width)
        check_count("height", height)
        focal = max(width, height)  # the same in portrait and landscape orientation
        return cls(np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]]), np.zeros(5), (width, height))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a calibration from YAML, JSON, OpenCV's XML, MATLAB's .mat before version 7.3, or EyeDiap's .txt.

        Keys may have any case and punctuation. The matrix is `camera_matrix`, `intrinsics`, `mtx` or `K`; the
        distortion `distortion_coefficients`, `dist_coeffs`, `dist` or `D`; and the optional size `image_width` and
        `image_height`, `width` and `height`, `image_size` or `resolution`. The default lens model is the pinhole.
        """
        path = Path(path)
        if not path.is_file():
            raise FileNotFoundError(f"There is no camera file at {path}.")
        with wrap_parse_errors("a camera file", path):
            entries = read_camera_entries(path)
            _check_lens_model(entries, path)
            matrix, distortion = _find_numbers(entries, MATRIX_KEY), _find_numbers(entries, DISTORTION_KEY)
            if not matrix or not distortion:  # a default of zero would drop coefficients stored under another key
                raise FileFormatError(
                    f"{path} has the keys {list(entries)}; expected camera_matrix and distortion_coefficients.",
                    "Rename them, or construct Camera(matrix, distortion).",
                    path=path,
                )
            array = np.reshape(matrix, (3, 3))
            return cls(array, np.array(distortion), _find_size(entries, array[:2, 2]))

    def check_frame_size(self, width: int, height: int) -> None:
        """Raise `ValueError` for a frame size that this camera was not calibrated for: every angle would be wrong."""
        centre = self.matrix[:2, 2]
        if self.size is None:  # the principal point is close to the centre of the sensor
            is_match = bool((np.abs(centre / (width, height) - 0.5) < 0.1).all())
            expected = f"about {2 * centre[0]:.0f} x {2 * centre[1]:.0f} pixels, estimated from its principal point"
        else:
            is_match, expected = self.size == (width, height), "{} x {} pixels".format(*self.size)
        if not is_match:
            raise ArgumentError(
                f"The frame is {width} x {height}, but the camera was calibrated on frames of {expected}. Calibrate at "
                "the frame's size, or, if the matrix is correct for it, set image_width and image_height in the file.",
                f"In Python, pass Camera(matrix, distortion, size=({width}, {height})).",
                arguments=["camera"],
            )


def _normalise_name(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())


def _check_lens_model(entries: dict[str, Any], path: Path) -> None:
    """The coefficients of another lens model would be applied as a pinhole camera's without any error."""
    for key, value in entries.items():
        name, text = _normalise_name(key), _normalise_name(value) if isinstance(value, str | int | float) else ""
        if (re.fullmatch(LENS_KEY, name) and not re.fullmatch(PINHOLE_LENS, text)) or (
            re.fullmatch(LENS_FLAG_KEY, name) and not re.fullmatch("0+|false|no", text)
        ):
            raise FileFormatError(
                f"{path} declares the lens model {key}={str(value)[:80]!r}, but only OpenCV's pinhole model "
                "(plumb_bob, rational_polynomial, radtan) is supported. Undistort the frames first, and use their "
                "camera matrix with zero distortion.",
                path=path,
            )


def _find_numbers(entries: dict[str, Any], key_pattern: str) -> list[float]:
    """Return the flattened value of the longest matching key, or an empty list."""
    keys = [key for key in entries if re.fullmatch(key_pattern, _normalise_name(key))]
    value = entries[max(keys, key=len)] if keys else []
    if isinstance(value, dict):  # OpenCV and ROS store rows, cols and data
        value = [*value.values()] if value.keys() == {"width", "height"} else value["data"]
    rows = value if isinstance(value, list) else re.findall(r"[^\sx,]+", str(value))
    return [float(number) for row in rows for number in (row if isinstance(row, list) else [row])]


def _find_size(entries: dict[str, Any], principal_point: Array) -> Any:
    sides = _find_numbers(entries, SIZE_PREFIX + "w(idth)?") + _find_numbers(entries, SIZE_PREFIX + "h(eight)?")
    if len(sides) == 2:
        return tuple(sides)
    # A pair is (width, height) in OpenCV, and (height, width) in MATLAB and in a NumPy shape.
    pair = _find_numbers(entries, SIZE_PREFIX + "(size|shape|resolution|dim(ensions?|s)?)")[:2]
    return tuple(sorted(pair, reverse=bool(principal_point[0] >= principal_point[1]))) if len(pair) == 2 else None
