import math

import pytest
import torch

from gazeadapt.gaze import angular_error, to_angles, to_vector


def test_to_vector_follows_convention():
    ahead_up_left = torch.tensor([[0, 0], [math.pi / 2, 0], [0, math.pi / 2]])
    torch.testing.assert_close(to_vector(ahead_up_left), torch.tensor([[0.0, 0, -1], [0, -1, 0], [-1, 0, 0]]))


@pytest.mark.parametrize(
    ("a", "b", "degrees"),
    [((10, 0), (-20, 0), 30), ((45, 45), (0, 0), 60), ((0, 90), (0, -90), 180), ((0, 0.001), (0, 0), 0.001)],
)
def test_angular_error_known_values(a, b, degrees):
    a, b = torch.tensor([a, b], dtype=torch.float32).deg2rad()
    assert angular_error(a, b).item() == pytest.approx(degrees, rel=1e-4)


def test_zero_angular_error_has_finite_gradient():
    angles = torch.randn(50, 2, requires_grad=True)
    error = angular_error(angles, angles.detach())
    error.sum().backward()
    assert not error.any()
    assert angles.grad.isfinite().all()


def test_to_angles_inverts_to_vector_at_any_length():
    angles = (2 * torch.rand(4, 50, 2, dtype=torch.float64) - 1) * torch.tensor([math.pi / 2, math.pi])
    torch.testing.assert_close(to_angles(to_vector(angles) * (0.01 + 500 * torch.rand(4, 50, 1))), angles)


def test_to_angles_known_values():
    ahead_up_down_right = torch.tensor([[0, 0, -7], [0, -1, 0], [0, 1, -1], [1, 0, -1]])
    expected = torch.tensor([[0.0, 0], [90, 0], [-45, 0], [0, -45]])
    torch.testing.assert_close(to_angles(ahead_up_down_right).rad2deg(), expected)


@pytest.mark.parametrize(("vectors", "message"), [(torch.ones(5, 2), "x, y, z"), (torch.zeros(3), "no direction")])
def test_invalid_direction_raises(vectors, message):
    with pytest.raises(ValueError, match=message):
        to_angles(vectors)
