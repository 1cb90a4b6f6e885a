"""Calibration on tensors, without an adapter."""

import math

import pytest
import torch
from torch.testing import assert_close

from gazeadapt import Calibration
from gazeadapt.calibration import regression
from gazeadapt.calibration.samples import Samples, assign_points
from gazeadapt.errors import ArgumentError, LabelError, LimitError
from tests.helpers.models import has_same_weights

FIVE_POINTS = 0.25 * torch.tensor([[-1.0, -1], [-1, 1], [1, -1], [1, 1], [0, 0]])
OFFSET = torch.tensor([0.1, -0.06])


def to_pixels(gaze):
    return gaze.flip(1) * torch.tensor([-3000.0, -2000.0]) + torch.tensor([960.0, 540.0])


def draw_gaze(count=200):
    return torch.rand(count, 2) / 2 - 0.25


def add_noise(values, std=0.01):
    return values + std * torch.randn(values.shape)


def compute_error(predictions, labels):
    return float((predictions - labels).norm(dim=1).mean())


MAPS = {
    "identity": ("none", torch.clone),
    "offset": ("offset", lambda gaze: gaze + OFFSET),
    "gain": ("linear", lambda gaze: gaze * torch.tensor([1.3, 0.8]) + OFFSET),
    "roll": ("linear", lambda gaze: gaze @ torch.tensor([[0.95, 0.3], [-0.3, 0.95]]) + OFFSET),
    "mirrored": ("scale", lambda gaze: gaze * torch.tensor([1, -1])),
    "degrees": ("scale", torch.rad2deg),
    "from degrees": ("scale", torch.deg2rad),
    "pixels": ("scale", to_pixels),
    "screen fraction": ("scale", lambda gaze: 0.5 - 2 * gaze.flip(1)),
    "wider": ("linear", lambda gaze: torch.cat([gaze, gaze.sum(1, keepdim=True), 0 * gaze], 1)),
    "narrower": ("linear", lambda gaze: gaze @ torch.tensor([1, 0.4])),
}


@pytest.mark.parametrize("repeat_count", [1, 3])
@pytest.mark.parametrize(("kind", "true_map"), MAPS.values(), ids=MAPS)
def test_exact_map_is_recovered(kind, true_map, repeat_count):
    predictions, unseen = FIVE_POINTS.repeat(repeat_count, 1), draw_gaze()
    calibration = Calibration().fit(predictions, true_map(predictions))
    report, expected = calibration.report, true_map(unseen)
    assert (report.kind, report.samples, report.points, report.bad) == (kind, 5 * repeat_count, 5, 0)
    assert_close(calibration(unseen), expected, atol=1e-5 * float(expected.abs().max()), rtol=0)


def test_three_points_determine_screen_map():
    calibration = Calibration().fit(FIVE_POINTS[:3], to_pixels(FIVE_POINTS[:3]))
    assert_close(calibration(FIVE_POINTS), to_pixels(FIVE_POINTS))


def test_posterior_mean_matches_dense_gaussian_process():
    predictions = torch.linspace(-1, 1, 7, dtype=torch.float64)[:, None]
    residuals = 0.3 + 0.2 * predictions + 0.2 * torch.randn_like(predictions)
    standardized, count, variance = predictions / predictions.std(), 7, predictions.var()
    ones, slopes = torch.ones(7, 7).double(), standardized @ standardized.T

    def evaluate_prior(kernel, total_variance, typical_error):
        covariance = (torch.eye(7) + kernel) / total_variance
        solution, prior_sum = torch.linalg.solve(covariance, residuals), 2 * typical_error * variance
        evidence = prior_sum / covariance.det().sqrt() / (prior_sum + residuals.T @ solution) ** (count / 2 + 1)
        return evidence, kernel @ solution / total_variance

    scales = regression.PRIOR_SCALES[:14]  # larger ones have no weight here, and are ill-conditioned
    normalizer = 2 * sum((1 + scale) ** -0.4 for scale in regression.PRIOR_SCALES)
    priors = [((5 / count) ** 2, *evaluate_prior(0 * ones, 1, 0.05))] + [
        ((1 + scale) ** -0.4 / normalizer, *evaluate_prior(scale * kernel, 1 + scale * total, 0.5))
        for scale in scales
        for kernel, total in [(ones, 1), (2 * ones + slopes, 3)]
    ]
    expected = sum(p * evidence * mean for p, evidence, mean in priors) / sum(p * evidence for p, evidence, _ in priors)
    samples = Samples(predictions, predictions + residuals, predictions[:, :0], predictions[:, :0])
    assert_close(regression.fit_map(samples, torch.arange(7), True).apply(samples) - predictions, expected)


def test_report_states_errors_and_correction():
    predictions = draw_gaze(10)
    report = Calibration().fit(predictions, add_noise(predictions + torch.tensor([0.3, 0.4]))).report
    assert report.kind == "offset"
    assert (report.errors["none"], report.correction) == pytest.approx((0.5, 0.5), abs=0.02)
    assert 0.005 < report.errors["offset"] < 0.03
    assert "10 samples at 10 points: an offset" in str(report)


@pytest.mark.parametrize("repeat_count", [1, 10])
def test_noise_at_five_points_barely_changes_accurate_model(repeat_count):
    labels, unseen = FIVE_POINTS.repeat(repeat_count, 1), draw_gaze()
    draws = [add_noise(add_noise(FIVE_POINTS, 0.03).repeat(repeat_count, 1), 0.003) for _ in range(10)]
    error = sum(compute_error(Calibration().fit(predictions, labels)(unseen), unseen) for predictions in draws)
    assert error < sum(float((labels - predictions).mean(0).norm()) for predictions in draws) / 2


def test_points_are_tight_clusters_or_distinct_labels():
    points = assign_points(add_noise(FIVE_POINTS.repeat(6, 1), 0.003)).view(6, 5)
    assert (points == points[0]).all()
    assert len(points.unique()) == 5
    assert len(assign_points(torch.rand(300, 1).double()).unique()) == 300


@pytest.mark.parametrize("fault", ["blink", "huge prediction", "huge label"])
@pytest.mark.parametrize(("name", "repeat_count"), [("offset", 1), ("offset", 3), ("pixels", 2)])
def test_outlier_has_no_effect(name, repeat_count, fault):
    true_map, gaze, unseen = MAPS[name][1], FIVE_POINTS.repeat(repeat_count, 1), draw_gaze()
    for row in (0, 4):
        predictions, labels = add_noise(gaze, 0.005), true_map(gaze)
        (labels if fault == "huge label" else predictions)[row, 0] -= 0.4 if fault == "blink" else 1e6
        calibration = Calibration().fit(predictions, labels)
        assert calibration.report.bad >= 1
        assert compute_error(calibration(unseen), true_map(unseen)) < 0.06 * true_map(unseen).std(0).norm()


def test_samples_with_nan_are_skipped():
    predictions, sizes = add_noise(FIVE_POINTS.repeat(3, 1)), torch.rand(15)
    labels = FIVE_POINTS.repeat(3, 1) + OFFSET
    expected = Calibration().fit(predictions[3:], labels[3:], sizes[3:])
    labels[0, 1], predictions[1], sizes[2] = torch.nan, torch.inf, torch.nan
    calibration = Calibration().fit(predictions, labels, sizes)
    assert has_same_weights(calibration, expected)
    assert (calibration.report.samples, calibration.report.missing, calibration.report.bad) == (12, 3, 0)


LINE = torch.linspace(-0.25, 0.25, 5)[:, None]


@pytest.mark.parametrize(
    "points",
    [0 * FIVE_POINTS, FIVE_POINTS / 200, LINE * torch.tensor([0, 1]), LINE * torch.tensor([1, 1])],
    ids=["one point", "almost one point", "row", "diagonal"],
)
def test_narrow_labels_do_not_flatten_predictions(points):
    labels, unseen = points.repeat(10, 1), draw_gaze()
    calibration = Calibration().fit(add_noise(labels - OFFSET, 0.02), labels)
    assert compute_error(calibration(unseen - OFFSET), unseen) < 0.015


def test_constant_predictions_and_features_stay_finite():
    predictions = torch.cat([FIVE_POINTS, torch.full((5, 1), 0.3)], 1)
    for labels in (to_pixels(FIVE_POINTS), 1.5 * predictions):
        calibration = Calibration().fit(predictions, labels, torch.ones(5))
        assert_close(calibration(predictions, torch.full((5,), 9.0)), labels)


@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 2), (20, 20)])
@pytest.mark.parametrize("scale", [1, 100])
def test_outputs_of_any_shape(shape, scale):
    predictions, unseen = torch.randn(2, 12, *shape)
    calibration = Calibration().fit(predictions.numpy(), scale * predictions.squeeze() + 0.5)
    assert_close(calibration(unseen), scale * unseen + 0.5, atol=1e-5 * scale, rtol=0)
    assert calibration.compute_margin().shape == shape


def test_feature_is_used_only_if_it_helps_and_is_clamped():
    gaze, sizes = FIVE_POINTS.repeat(4, 1), 100 + 20 * torch.rand(20)
    assert Calibration().fit(add_noise(gaze), to_pixels(gaze), sizes).report.kind == "scale"
    calibration = Calibration().fit(gaze, to_pixels(gaze) + 5 * sizes[:, None], sizes)
    assert_close(calibration(FIVE_POINTS, torch.full((5,), 105)), to_pixels(FIVE_POINTS) + 525)
    assert compute_error(calibration(FIVE_POINTS, torch.full((5,), 1e4)), to_pixels(FIVE_POINTS) + 550) < 250


def test_ten_thousand_samples():
    gaze, unseen, true_map = draw_gaze(10_000), draw_gaze(), MAPS["roll"][1]
    assert compute_error(Calibration().fit(gaze, add_noise(true_map(gaze), 0.05))(unseen), true_map(unseen)) < 0.003


def test_units_can_be_declared():
    assert not Calibration().fit(FIVE_POINTS, FIVE_POINTS, same_units=False).report.same_units
    assert Calibration().fit(FIVE_POINTS, 10 * FIVE_POINTS, same_units=True).report.same_units


def test_margin_is_student_quantile_of_held_out_error():
    calibration = Calibration().fit(add_noise(FIVE_POINTS), FIVE_POINTS)
    for coverage, quantile in [(0.9, 2.015), (0.99, 4.032)]:  # from a table, for 5 degrees of freedom
        assert_close(calibration.compute_margin(coverage), quantile * calibration.error_std, rtol=2e-3, atol=0)


def test_interval_has_nominal_coverage():
    coverages = []
    for _ in range(10):
        labels = add_noise((gaze := draw_gaze(520)) + OFFSET, 0.03)
        calibration = Calibration().fit(gaze[:20], labels[:20])
        coverages.append(((calibration(gaze[20:]) - labels[20:]).abs() < calibration.compute_margin()).float().mean())
    assert 0.85 < sum(coverages) / 10 < 0.95


def test_outliers_widen_interval_by_bounded_factor():
    labels = add_noise(gaze := draw_gaze(20))
    expected = Calibration().fit(gaze[2:], labels[2:]).error_std * ((18 + 2 * 9) / 20) ** 0.5
    labels[:2] += 1
    assert_close(Calibration().fit(gaze, labels).error_std, expected)


def test_state_dict_round_trip_under_autocast(device):
    fitted, loaded = Calibration().fit(FIVE_POINTS.to(device), to_pixels(FIVE_POINTS)), Calibration().to(device)
    loaded.load_state_dict(fitted.state_dict())
    with torch.autocast(device):
        assert_close(loaded((gaze := draw_gaze()).to(device)).cpu(), to_pixels(gaze), atol=0.01, rtol=0)


def fit(predictions=FIVE_POINTS, labels=FIVE_POINTS, *args, **kwargs):
    return Calibration().fit(predictions, labels, *args, **kwargs)


INVALID_CALLS = {
    "3 or more samples.*got 1 among 1": (LabelError, lambda: fit(FIVE_POINTS[:1], FIVE_POINTS[:1])),
    "got 0 among 0": (LabelError, lambda: fit(FIVE_POINTS[:0], FIVE_POINTS[:0])),
    "got 0 among 5": (LabelError, lambda: fit(labels=FIVE_POINTS * math.nan)),
    "5 predictions, 4 labels": (ArgumentError, lambda: fit(labels=FIVE_POINTS[:4])),
    "list of numbers": (TypeError, lambda: fit(labels=["left"] * 5)),
    "different points; got 1": (LabelError, lambda: fit(add_noise(0 * FIVE_POINTS), to_pixels(0 * FIVE_POINTS))),
    "every prediction is the same": (LabelError, lambda: fit(0 * FIVE_POINTS, to_pixels(FIVE_POINTS))),
    "at most 256 columns": (LimitError, lambda: fit(torch.randn(5, 300))),
    "a label for each": (ArgumentError, lambda: fit(labels=FIVE_POINTS[:, 0], same_units=True)),
    "not fitted": (ArgumentError, lambda: Calibration()(FIVE_POINTS)),
    "takes 2 predicted values and 0": (ArgumentError, lambda: fit()(FIVE_POINTS[:, :1])),
    "and 1 features": (ArgumentError, lambda: fit(features=torch.rand(5))(FIVE_POINTS)),
    "between 0 and 1; got 90": (ArgumentError, lambda: fit().compute_margin(90)),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_raises(message):
    error_type, call = INVALID_CALLS[message]
    with pytest.raises(error_type, match=message):
        call()
