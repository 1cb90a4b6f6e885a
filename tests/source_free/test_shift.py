import math

import pytest
import torch

from gazeadapt._torch.moments import Moments, compute_alignment, compute_displacement
from gazeadapt.source_free.shift import Reference, compute_weight, estimate_label_displacement, estimate_shift

ONES = torch.ones(50, 8, dtype=torch.float64)
DIRECTION, ORTHOGONAL = ONES[0], torch.tensor([1.0, -1] * 4).double()
SCORES = torch.linspace(-1, 1, 50).double()[:, None]
SOURCE = Moments(0.5 * SCORES * DIRECTION, ONES)
REFERENCE = Reference(SOURCE.pool(), SOURCE.compute_contributions() / math.sqrt(50))


def test_displacement_and_alignment_by_hand():
    source = torch.tensor([[0.0], [1.0]])
    target = Moments(means=torch.tensor([[1.0], [3.0]]), variances=torch.tensor([[3.0], [3.0]])).pool()
    assert target.tolist() == [[2], [4]]
    assert compute_displacement(target, source).tolist() == pytest.approx([2, math.log(4) / math.sqrt(2)], rel=2e-3)
    affine = compute_alignment(target, source)
    assert (affine.scale.item(), affine.offset.item()) == pytest.approx((0.5, -1), rel=2e-3)


def test_weight_by_hand():
    assert [compute_weight(value, 2) for value in (0, 1, 2, 4)] == pytest.approx([0, 1 / 65, 1 / 2, 64 / 65])
    assert compute_weight(1e-9, 0) == 1


def test_equal_displacements_are_told_apart_by_direction():
    subpopulation = SOURCE.take(slice(25, None))
    sensor = Moments(SOURCE.means + 0.25 * ORTHOGONAL, ONES)
    inside, outside = (estimate_shift(target, REFERENCE, is_signal=True) for target in (subpopulation, sensor))
    assert inside.size == pytest.approx(outside.size, rel=0.05)
    assert inside.compute_probability() < 0.01 < 0.99 < outside.compute_probability()


def test_correction_removes_the_sensor_and_keeps_the_population():
    target = Moments(SOURCE.means[25:] + 0.25 * ORTHOGONAL, ONES[25:])
    affine = estimate_shift(target, REFERENCE, is_signal=False).compute_correction()
    corrected = affine.transform_moments(*target.pool())[0]
    torch.testing.assert_close(corrected, SOURCE.means[25:].mean(0), atol=0.03, rtol=0)


def test_label_displacement_by_hand():
    """The means are linear in the label. Their part of the variance is explained, less the allowance of 0.1."""
    contributions = SOURCE.compute_contributions()
    fraction = contributions[:, :8].square().sum() / contributions.square().sum()
    excess = (49 * fraction - 1) / 48 - 0.1
    expected = contributions[:, :8].std(0, correction=0) * (excess / fraction).sqrt()
    torch.testing.assert_close(estimate_label_displacement(SOURCE, 7 * SCORES + 3)[:8], expected)
    assert estimate_label_displacement(SOURCE, (50 * SCORES).sin()) is None
    assert estimate_label_displacement(SOURCE, ONES) is None


def test_dead_channels_give_the_identity():
    dead = Moments(0 * ONES, 0 * ONES)
    estimate = estimate_shift(dead, Reference(dead.pool()), is_signal=True)
    affine = estimate.compute_correction()
    assert (estimate.statistic, affine.scale.tolist(), affine.offset.tolist()) == (0, [1] * 8, [0] * 8)
