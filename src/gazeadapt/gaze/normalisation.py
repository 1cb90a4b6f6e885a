"""Data normalisation (Zhang, Sugano, Bulling, ETRA 2018): a virtual camera aimed at the face from a fixed distance."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from gazeadapt._checks import check_count
from gazeadapt._extras import import_extra
from gazeadapt.errors import ArgumentError
from gazeadapt.gaze.angles import to_angles, to_vector
from gazeadapt.gaze.camera import Array, Camera


@dataclass(frozen=True, eq=False)
class Patch:
    """The virtual camera's image and pose. Angles are (pitch, yaw) in radians.

    Attributes:
        image: (height, width, channels), uint8, with the frame's channels.
        rotation: (3, 3), which maps a direction in the real camera to the virtual camera.
        head: (2,), the head's angles in the virtual camera.
        centre: (3,), the point aimed at, in mm in the real camera.
    """

    image: Array
    rotation: Array
    head: Array
    centre: Array

    def gaze(self, target: ArrayLike) -> Array:
        """Return the patch's label: the (2,) gaze angles towards `target`, given in mm in the real camera."""
        return compute_angles(self.rotation @ (_parse_array("target", target, 3) - self.centre))

    def to_camera(self, angles: ArrayLike) -> Array:
        """Convert (2,) angles in the patch, such as a prediction, to a (3,) unit vector in the real camera."""
        direction: Array = to_vector(torch.from_numpy(_parse_array("angles", angles, 2))).numpy() @ self.rotation
        return direction


def normalise(
    frame: Array,
    camera: Camera,
    rotation: ArrayLike,
    centre: ArrayLike,
    *,
    size: tuple[int, int] = (224, 224),
    focal: float = 960,
    distance: float = 600,
) -> Patch:
    """Extract a patch in which the head is upright, centred and at a fixed distance. The defaults are ETH-XGaze's.

    Args:
        frame: (H, W, C) or (H, W), uint8, not undistorted.
        camera: The camera that captured it.
        rotation: (3, 3), the head's rotation. The identity faces the camera.
        centre: (3,), the point to aim at, in mm in the camera.
        size: The patch's (width, height).
        focal: The virtual camera's focal length in pixels.
        distance: Its distance from `centre` in mm.
    """
    cv2 = import_extra("cv2", "vision")
    check_frame(frame)
    head, centre = _parse_array("rotation", rotation, 3, 3), _parse_array("centre", centre, 3)
    if not np.allclose(head @ head.T, np.eye(3), atol=0.01) or np.linalg.det(head) < 0:
        raise ArgumentError(f"rotation must be a rotation matrix, got {head.tolist()}.")
    if centre[2] < 10:
        raise ArgumentError(f"centre must be in front of the camera, in mm (not metres), got {centre.tolist()}.")
    if not (0 < focal < np.inf and 0 < distance < np.inf):
        raise ArgumentError(f"focal and distance must be above 0, got {focal!r} and {distance!r}.")
    width, height = check_patch_size(size)
    virtual_rotation, scaled_focal = aim_virtual_camera(head, centre), focal * np.linalg.norm(centre) / distance
    virtual_matrix = np.array([[scaled_focal, 0, width / 2], [0, scaled_focal, height / 2], [0, 0, 1]])
    # One lookup for each pixel of the patch both undistorts and warps, so the cost is independent of the frame's size.
    geometry = (virtual_rotation, virtual_matrix, (width, height), cv2.CV_32FC1)
    x, y = cv2.initUndistortRectifyMap(camera.matrix, camera.distortion, *geometry)
    if camera.distortion.any():  # outside the frame the polynomial is not monotonic, and would repeat the image
        ideal_x, ideal_y = cv2.initUndistortRectifyMap(camera.matrix, None, *geometry)
        x[(ideal_x < -1) | (ideal_y < -1) | (ideal_x > frame.shape[1]) | (ideal_y > frame.shape[0])] = -2
    image = cv2.remap(frame, x, y, cv2.INTER_LINEAR).reshape(height, width, *frame.shape[2:])
    return Patch(image, virtual_rotation, compute_angles(-virtual_rotation @ head[:, 2]), centre)


def aim_virtual_camera(head_rotation: Array, centre: Array) -> Array:
    """Return the (3, 3) rotation into a camera that points at `centre` and removes the head's roll."""
    forward = centre / np.linalg.norm(centre)
    down = np.cross(forward, head_rotation[:, 0])
    down /= np.linalg.norm(down)
    return np.stack([np.cross(down, forward), down, forward])


def compute_angles(directions: Array) -> Array:
    """`to_angles` for NumPy arrays."""
    return to_angles(torch.from_numpy(directions)).numpy()


def check_patch_size(size: tuple[int, int]) -> tuple[int, int]:
    if np.shape(size) != (2,):
        raise ArgumentError(f"size must be the patch's (width, height) in pixels, got {size!r}.", arguments=["size"])
    for name, side in zip(("width", "height"), size, strict=True):
        check_count(f"The patch's {name}", side)
    return size


def check_frame(frame: object) -> None:
    if not isinstance(frame, np.ndarray):
        raise TypeError(f"A frame must be a NumPy array, got {type(frame).__name__}. Convert it with np.asarray.")
    if frame.dtype != np.uint8 or frame.ndim < 2 or frame.shape[2:] not in ((), (1,), (3,), (4,)) or not frame.size:
        raise ArgumentError(f"A frame must be (height, width, channels) in uint8, got {frame.shape} in {frame.dtype}.")


def _parse_array(name: str, value: ArrayLike, *shape: int) -> Array:
    array = np.asarray(value).astype(float).squeeze()  # OpenCV returns column vectors
    if array.shape != shape or not np.isfinite(array).all():
        raise ArgumentError(f"{name} must be finite and of shape {list(shape)}, got {array.tolist()}.")
    return array
