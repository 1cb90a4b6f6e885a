"""Head pose from facial landmarks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from gazeadapt._extras import import_extra
from gazeadapt.errors import ArgumentError
from gazeadapt.gaze.camera import Array, Camera
from gazeadapt.gaze.normalisation import compute_angles

# Twelve points of MediaPipe's canonical face (Apache-2.0), in mm from the nose tip, on the camera's axes.
# Each has its index among the 68 iBUG landmarks and in MediaPipe's mesh. Pairs run from image left to right.
POINTS = (
    (36, 33, (-44.46, -37.91, 43.02)),  # eye corners
    (39, 133, (-18.56, -37.12, 37.18)),
    (42, 362, (18.56, -37.12, 37.18)),
    (45, 263, (44.46, -37.91, 43.02)),
    (31, 240, (-12.36, 4.59, 19.95)),  # nose corners
    (35, 460, (12.36, 4.59, 19.95)),
    (48, 78, (-21.53, 31.49, 34.38)),  # mouth corners
    (54, 308, (21.53, 31.49, 34.38)),
    (30, 1, (0.0, 0.0, 0.0)),  # nose tip
    (8, 199, (0.0, 68.15, 22.94)),  # chin
    (0, 127, (-77.43, -34.92, 94.81)),  # temples, whose depth stabilises the rotation
    (16, 356, (77.43, -34.92, 94.81)),
)
IBUG, MESH, FACE = map(np.array, zip(*POINTS, strict=True))
LAYOUTS = {68: IBUG, 468: MESH, 478: MESH}
# ETH-XGaze aims halfway between the mean of the eye corners and the mean of the nose corners.
CENTRE = (FACE[:4].mean(0) + FACE[4:6].mean(0)) / 2


@dataclass(frozen=True, eq=False)
class HeadPose:
    """A head's position and rotation in camera coordinates.

    Attributes:
        rotation: (3, 3). The identity is upright and faces along the camera's axis, towards it.
        centre: (3,), the point halfway between the eyes and the base of the nose, in mm for a face of average size.
    """

    rotation: Array
    centre: Array

    @property
    def angles(self) -> Array:
        """(pitch, yaw) in radians, with the signs that gaze has."""
        return compute_angles(-self.rotation[:, 2])


def head_pose(landmarks: ArrayLike, camera: Camera) -> HeadPose:
    """Estimate the pose of one face.

    Args:
        landmarks: (x, y) in pixels of the original frame: dlib's 68 points, or MediaPipe's 468 or 478.
        camera: The camera that captured the frame.
    """
    pixels = np.asarray(landmarks, float)
    if pixels.ndim != 2 or len(pixels) not in LAYOUTS or pixels.shape[1] != 2:
        raise ArgumentError(
            "Expected (x, y) for dlib's 68 points or MediaPipe's 468 or 478, got shape="
            f"{pixels.shape}. A landmark finder returns a list with one such array for each face."
        )
    pixels = pixels[LAYOUTS[len(pixels)]]
    if not np.isfinite(pixels).all() or np.ptp(pixels, axis=0).min() < 2:
        raise ArgumentError(
            f"Landmarks must be finite and in pixels, got values from {pixels.min():.3g} to {pixels.max():.3g}. "
            "Multiply fractions by the frame's width and height."
        )
    rotation, _ = fit_pose(FACE, pixels, camera)
    # Fitted to the eyes and nose only, so that a wide jaw or an open mouth neither shifts nor shrinks the patch.
    centre = _fit_translation((FACE[:6] - CENTRE) @ rotation.T, pixels[:6], camera)
    if centre[2] <= 0:
        raise ArgumentError("These landmarks fit no face in front of the camera. Check the order of the points.")
    return HeadPose(rotation, centre)


def locate_eyes(landmarks: Array, head: HeadPose, camera: Camera) -> list[Array]:
    """Return the person's left and right eye centres in mm, on their landmarks' rays at the model's depth."""
    rays = _compute_rays(landmarks[LAYOUTS[len(landmarks)][:4]], camera).reshape(2, 2, 3).mean(1)
    model_eyes = (FACE[:4].reshape(2, 2, 3).mean(1) - CENTRE) @ head.rotation.T + head.centre
    return list(rays * model_eyes[:, 2:] / rays[:, 2:])[::-1]


def fit_pose(points: Array, pixels: Array, camera: Camera) -> tuple[Array, Array]:
    """Return the (3, 3) rotation and (3,) translation that best project (N, 3) points onto (N, 2) pixels."""
    cv2 = import_extra("cv2", "vision")
    problem = [np.ascontiguousarray(array, float) for array in (points, pixels, camera.matrix, camera.distortion)]
    _, rodrigues, translation = cv2.solvePnP(*problem, flags=cv2.SOLVEPNP_SQPNP)
    _, rodrigues, translation = cv2.solvePnP(*problem, rodrigues, translation, useExtrinsicGuess=True)
    return cv2.Rodrigues(rodrigues)[0], translation.ravel()


def _fit_translation(points: Array, pixels: Array, camera: Camera) -> Array:
    """Return the translation that brings (N, 3) points closest to the rays through their (N, 2) pixels."""
    rays = _compute_rays(pixels, camera)
    projections = np.eye(3) - rays[:, :, None] * rays[:, None]
    return np.linalg.solve(projections.sum(0), -np.einsum("nij,nj->i", projections, points))


def _compute_rays(pixels: Array, camera: Camera) -> Array:
    ideal = import_extra("cv2", "vision").undistortPoints(pixels[:, None], camera.matrix, camera.distortion)
    rays = np.column_stack([ideal.reshape(-1, 2), np.ones(len(pixels))])
    return np.asarray(rays / np.linalg.norm(rays, axis=1, keepdims=True))
