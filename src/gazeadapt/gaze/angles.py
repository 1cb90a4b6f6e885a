"""Gaze angles and directions."""

import torch
from torch import Tensor

from gazeadapt.errors import ArgumentError


def to_vector(angles: Tensor) -> Tensor:
    """Convert (..., 2) angles to (..., 3) unit vectors. x is image right, y is down, and eye contact is (0, 0, -1)."""
    if angles.shape[-1:] != (2,):
        raise ArgumentError(f"Expected (pitch, yaw) in the last dimension, got shape={tuple(angles.shape)}.")
    pitch, yaw = angles.unbind(-1)
    return -torch.stack([pitch.cos() * yaw.sin(), pitch.sin(), pitch.cos() * yaw.cos()], -1)


def to_angles(vectors: Tensor) -> Tensor:
    """Convert (..., 3) directions of any length to (..., 2) angles in radians: the inverse of `to_vector`."""
    if vectors.shape[-1:] != (3,):
        raise ArgumentError(f"Expected (x, y, z) in the last dimension, got shape={tuple(vectors.shape)}.")
    x, y, z = (0.0 - vectors).unbind(-1)  # negation would give -0.0, which changes the sign of atan2
    if ((x == 0) & (y == 0) & (z == 0)).any():
        raise ArgumentError("The vector (0, 0, 0) has no direction. If it marks a missing label, drop the sample.")
    return torch.stack([torch.atan2(y, torch.hypot(x, z)), torch.atan2(x, z)], -1)


def angular_error(predicted: Tensor, true: Tensor) -> Tensor:
    """Return the angle in degrees between each pair of directions, both given as (..., 2) angles in radians."""
    a, b = to_vector(predicted), to_vector(true)
    # Half-angle form: acos of a dot product loses small angles, and has an infinite gradient at zero.
    return 2 * torch.atan2((a - b).norm(dim=-1), (a + b).norm(dim=-1)).rad2deg()
