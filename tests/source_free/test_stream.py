import pickle

import pytest
import torch
from torch import nn

from gazeadapt import Calibration, CheckpointEnsemble, SourceFreeAdapter
from gazeadapt.errors import BatchError, FileFormatError
from gazeadapt.gaze import angular_error
from gazeadapt.models.predictor import Predictor
from gazeadapt.source_free import window
from tests.helpers.eye_networks import (
    EYES,
    GAZE,
    NARROW,
    WEBCAM,
    fit_adapter,
    get_checkpoints,
    get_deep_checkpoints,
    get_profile,
)
from tests.helpers.models import build_mlp, copy_state, has_same_weights, make_rows

DIM = 0.35 * EYES


def create_adapter(norm="batch", device="cpu"):
    return SourceFreeAdapter(get_checkpoints(norm), profile=get_profile(norm), device=device, progress=False)


def compute_ratio(stream, frames, labels, batch_size=4, norm="batch"):
    """Return the stream's error over that of the unadapted model."""
    predictions = stream.predict(iter(frames.split(batch_size))), get_checkpoints(norm).merge()(frames).detach()
    after, before = (angular_error(prediction, labels).mean() for prediction in predictions)
    return float(after / before)


def test_abrupt_changes_are_followed_frame_by_frame(device):
    adapter = create_adapter(device=device)
    before, stream = copy_state(adapter.model), adapter.stream()
    assert isinstance(stream, Predictor)
    assert stream.report.reason == "too_few_samples"
    assert compute_ratio(stream, EYES[:40], GAZE[:40], 1) == pytest.approx(1, abs=1e-2)
    assert stream.report.status == "no_shift"
    assert compute_ratio(stream, WEBCAM[40:160], GAZE[40:160], 1) < 0.6
    assert (stream.report.status, stream.report.figures["change_count"]) == ("adapted", 1)
    assert compute_ratio(stream, EYES[160:220], GAZE[160:220], 1) < 1.03
    assert (stream.report.status, stream.report.population) == ("no_shift", 220)
    assert has_same_weights(before, adapter.model)


def test_gradual_ramp_is_tracked():
    gains = torch.linspace(1, 0.3, 600).view(-1, 1, 1, 1)
    assert compute_ratio(create_adapter().stream(), gains * EYES[:600], GAZE[:600]) < 0.7


@pytest.mark.parametrize("period", [1, 5, 20])
def test_flicker_does_not_harm(period):
    stream = create_adapter().stream()
    stream(DIM[:100])
    is_dim = (torch.arange(160) // period % 2 == 1).view(-1, 1, 1, 1)
    assert compute_ratio(stream, torch.where(is_dim, DIM[100:260], EYES[100:260]), GAZE[100:260]) < 1.03


NOISE = 0.004 * torch.randn(120, 3, 24, 40, generator=torch.Generator().manual_seed(0))
INTERRUPTIONS = {
    "fixation": WEBCAM[7] + NOISE,
    "black": 0 * NOISE,
    "covered": NOISE.abs(),
    "saturated": 1 - NOISE.abs(),
}


@pytest.mark.parametrize("frames", INTERRUPTIONS.values(), ids=INTERRUPTIONS)
def test_interruption_leaves_the_correction(frames):
    stream = create_adapter().stream()
    stream.predict(iter(WEBCAM[:104].split(8)))
    expected = stream.pipeline(WEBCAM[-50:])
    stream.predict(iter(frames.split(4)))
    assert stream.report.figures["change_count"] == 0
    assert angular_error(stream.pipeline(WEBCAM[-50:]), expected).mean() < 0.2


def test_long_unshifted_stream_is_exact_and_holds_no_frames():
    adapter = create_adapter()
    stream, sizes = adapter.stream(), []
    for frames in EYES[:1200].split(400):
        torch.testing.assert_close(stream.predict(iter(frames.split(16))), adapter.predict(frames))
        sizes.append(len(pickle.dumps(stream._state)))
    assert sizes[-1] < 1.05 * sizes[0]
    assert stream.report.samples <= window.WINDOW_SIZE


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_fitted_weights_give_way_when_the_source_camera_returns(norm):
    adapter = create_adapter(norm).fit(WEBCAM[:100])
    stream = adapter.stream()
    torch.testing.assert_close(stream.predict(iter(WEBCAM[100:164].split(8))), adapter.predict(WEBCAM[100:164]))
    stream.predict(iter(EYES[:16].split(4)))
    assert compute_ratio(stream, EYES[16:80], GAZE[16:80], norm=norm) == pytest.approx(1, abs=1e-3)
    assert stream.report.status == "adapted"
    stream.reset()
    torch.testing.assert_close(stream(WEBCAM[:4]), adapter.predict(WEBCAM[:4]))


def test_calibration_is_kept():
    adapter = create_adapter().calibrate((EYES[:30], 500 * GAZE[:30] + 100))
    stream = adapter.stream()
    torch.testing.assert_close(stream(EYES[30:40]), adapter.predict(EYES[30:40]))
    stream.predict(iter(WEBCAM[:64].split(8)))
    after, before = (
        (predictor.predict(WEBCAM[-99:]) - 500 * GAZE[-99:] - 100).abs().mean() for predictor in (stream, adapter)
    )
    assert after < 0.6 * before
    assert stream.output_kind == "converted"


@pytest.mark.parametrize("norm", ["batch", "group"])
@pytest.mark.parametrize("fitted_on", [None, DIM], ids=["unfitted", "fitted"])
def test_stream_follows_changes_from_the_camera_of_the_calibration(norm, fitted_on, tmp_path):
    """The calibration has absorbed the webcam's effect, so correcting that camera to the source's would add error."""
    adapter = create_adapter(norm) if fitted_on is None else create_adapter(norm).fit(fitted_on[:100])
    adapter.calibrate((WEBCAM[:30], GAZE[:30])).calibration.save(tmp_path / "user")
    adapter.calibration = Calibration.load(tmp_path / "user")
    stream = adapter.stream()
    for frames, limit in ((WEBCAM[100:260], 1.03), (0.2 * WEBCAM[100:260], 0.9)):
        predictions = stream.predict(iter(frames.split(8))), adapter.predict(frames)
        after, before = (angular_error(prediction, GAZE[100:260]).mean() for prediction in predictions)
        assert after < limit * before


def test_deep_network_is_followed_to_its_middle_layers_only_with_broad_labels(device):
    source, profile = get_deep_checkpoints(0)
    adapter = SourceFreeAdapter(source, profile=profile, device=device, progress=False)
    broad, narrow = adapter.stream(), adapter.stream()
    broad.predict(iter(WEBCAM[:120].split(4)))
    narrow.predict(iter(WEBCAM[NARROW][:120].split(4)))
    assert has_same_weights(narrow.pipeline.model[9:], adapter.model[9:])
    after, before = (
        angular_error(stream.pipeline.cpu()(WEBCAM[-300:]), GAZE[-300:]).mean() for stream in (broad, narrow)
    )
    assert after < before


def test_deep_network_is_corrected_at_its_root_only_for_one_subject():
    source, profile = get_deep_checkpoints(0)
    adapter = SourceFreeAdapter(source, profile=profile, device="cpu", progress=False)
    brightness = EYES.mean((1, 2, 3))
    rows = (brightness - brightness.median()).abs().argsort()[:120]  # of one skin tone
    stream = adapter.stream()
    stream.predict(iter(DIM[rows].split(8)))
    assert has_same_weights(stream.pipeline.model[2:], adapter.model[2:])
    assert (
        angular_error(stream(DIM[rows]), GAZE[rows]).mean()
        < angular_error(adapter.predict(DIM[rows]), GAZE[rows]).mean()
    )


def test_streams_share_weights_and_no_state():
    adapter = fit_adapter(get_checkpoints(), EYES[:100])
    first, second = adapter.stream(), adapter.stream()
    first.predict(iter(WEBCAM[:64].split(8)))
    torch.testing.assert_close(second(WEBCAM[:4]), adapter.predict(WEBCAM[:4]))
    assert (first.report.status, second.report.status) == ("adapted", "skipped")
    assert first._fitted.model[0].weight.data_ptr() == second._fitted.model[0].weight.data_ptr()
    snapshot = first.pipeline
    torch.testing.assert_close(snapshot(WEBCAM[-4:]), first(WEBCAM[-4:]))


def test_members_without_an_average_are_followed():
    source = CheckpointEnsemble([get_checkpoints()[-1], get_checkpoints(seed=1)[-1]])
    stream = SourceFreeAdapter(source, device="cpu").stream()
    after = angular_error(stream.predict(iter(WEBCAM[:200].split(8))), GAZE[:200]).mean()
    assert after < 0.7 * angular_error(source.predict(WEBCAM[:200]), GAZE[:200]).mean()


def test_non_finite_frame_raises_and_leaves_the_state():
    stream = create_adapter().stream()
    stream(WEBCAM[:20])
    report = stream.report
    with pytest.raises(BatchError, match="NaN"):
        stream(torch.full_like(WEBCAM[:8], torch.nan))
    assert stream.report == report


@pytest.mark.parametrize("model", [build_mlp(), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))])
def test_model_that_cannot_be_followed_still_predicts(model):
    adapter, rows = SourceFreeAdapter(model, device="cpu"), make_rows()
    stream = adapter.stream()
    torch.testing.assert_close(stream(rows), adapter.predict(rows))
    assert (stream.report.status, stream.report.reason) == ("skipped", "no_statistics")


@pytest.mark.parametrize("moments", [[[0.0]], [[0.0], [-1.0]], [[0.0], [None]], "text"])
def test_corrupt_sensor_of_a_calibration_is_rejected(moments):
    config, tensors = Calibration().fit(GAZE[:9], GAZE[:9] + 1).pack()
    with pytest.raises(FileFormatError, match="corrupt"):
        Calibration.unpack(config | {"sensor": {"1": moments}}, tensors)
