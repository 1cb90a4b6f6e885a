"""An adapter's calibration: activations, features, switching users, and files."""

import copy
import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from gazeadapt import Calibration, SourceFreeAdapter, export
from gazeadapt._data.batches import Inputs, Record
from gazeadapt._torch.tracing import has_hooks, trace_model
from gazeadapt.calibration.layers import select_layers
from gazeadapt.errors import (
    ArgumentError,
    BatchError,
    CalibrationDroppedWarning,
    FileFormatError,
    LimitError,
    OutputExistsError,
)
from gazeadapt.source_free import calibrating
from tests.helpers.models import (
    CASES,
    TwoInputs,
    WholeMapping,
    build_mlp,
    copy_state,
    has_same_weights,
    make_checkpoints,
    make_images,
    make_rows,
)

OFFSET = torch.tensor([0.1, -0.06])
FORMAT_3 = Path(__file__).parents[1] / "format_3"


def create_adapter(build=build_mlp, **options):
    return SourceFreeAdapter(make_checkpoints(build()), progress=False, **options)


def build_deep_cnn():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.Tanh()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))


def make_smooth_images(count):
    return torch.randn(count, 3, 1, 1) + 0.1 * torch.randn(count, 3, 9, 9)


def compute_labels(adapter, images):
    """Return labels with an error that the two outputs cannot explain, because it depends on three colours."""
    return adapter.create_baseline().predict(images) + 0.05 * images.mean((2, 3)) @ torch.tensor(
        [[1, 1], [-1, 1], [1, -1.0]]
    )


@pytest.fixture
def calibrated(device):
    adapter, images = create_adapter(build_deep_cnn, device=device), make_smooth_images(20)
    assert adapter.calibrate((images, compute_labels(adapter, images))).calibration.layers == {"3": 4, "7": 1}
    return adapter


def test_activations_explain_error_that_outputs_cannot(calibrated):
    images, baseline = make_smooth_images(100), calibrated.create_baseline()
    labels, predictions = compute_labels(calibrated, images), baseline.predict(images)
    best_on_outputs = Calibration().fit(predictions, labels, same_units=True)(predictions)
    assert calibrated.calibration.report.kind == "linear with activations"
    assert (calibrated.predict(images) - labels).abs().mean() < (best_on_outputs - labels).abs().mean() / 2
    with pytest.raises(ArgumentError, match="activations"):
        calibrated.calibration(predictions)


def test_large_batch_is_split(monkeypatch):
    adapter, images, batch_sizes = create_adapter(build_deep_cnn, device="cpu"), torch.randn(200, 3, 96, 96), []
    record_activations = calibrating.record_activations

    def record_batch_size(model, inputs, *args):
        batch_sizes.append(len(inputs))
        return record_activations(model, inputs, *args)

    monkeypatch.setattr(calibrating, "record_activations", record_batch_size)
    labels = adapter.predict(images) + OFFSET
    assert_close(adapter.calibrate((images, labels)).predict(images[:4]), labels[:4])
    assert max(batch_sizes) <= 100


def test_activation_term_is_clamped(calibrated):
    calibration = calibrated.calibration
    activations = {"3": torch.full((1, 128), 1e6), "7": torch.zeros(1, 8)}
    output = calibration(torch.zeros(1, 2), None, activations)[0] - calibration.offset.cpu()
    assert_close((output - calibration.activation_range.cpu()).abs().amin(0), torch.zeros(2))


def test_prediction_is_thread_safe_and_leaves_no_hook(calibrated):
    batches = make_smooth_images(64).split(2)
    expected = [calibrated.predict(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(calibrated.predict, batches)), expected)
    assert not has_hooks(calibrated.pipeline)
    assert_close(copy.deepcopy(calibrated.pipeline)(batches[0]).cpu(), expected[0])


def test_calibration_keeps_fused_inference(calibrated):
    pipeline, inputs = calibrated.pipeline, Inputs((make_smooth_images(5),), {})
    trace = trace_model(lambda inputs: [pipeline(*inputs.args)], pipeline, inputs)
    assert trace.is_separable
    assert len(trace.pairs) == 1


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_export_includes_activations(calibrated, suffix, tmp_path):
    images, path = make_smooth_images(3), tmp_path / f"model{suffix}"
    runtime = pytest.importorskip("onnxruntime") if suffix == ".onnx" else None
    export(calibrated, path, images[:2])
    if runtime:
        actual = torch.tensor(runtime.InferenceSession(path).run(None, {"input": images.numpy()})[0])
    else:
        actual = torch.export.load(path).module()(images)
    assert_close(actual, calibrated.predict(images), atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("lightning", "hugging face")])
def test_any_model_is_calibrated(name):
    case = CASES[name]
    adapter, batch = create_adapter(case.build, **case.options), case.batch()
    labels = adapter.predict(batch) + 0.5
    assert_close(adapter.calibrate([batch], lambda _: labels).predict(batch), labels, atol=0.01, rtol=0)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high = build_mlp(), build_mlp()

    def forward(self, x):
        self.row_count = len(x)
        return self.high(x) if x.mean() > 5 else self.low(x)


def test_layer_that_does_not_run_contributes_its_mean():
    adapter, rows = SourceFreeAdapter(Branching(), progress=False), make_rows()
    labels = adapter.predict(rows) + 0.2 * rows[:, :2]
    assert adapter.calibrate((rows, labels)).calibration.layers == {"low.2": 1}
    assert adapter.predict(rows[:3] + 10).isfinite().all()
    assert adapter.model.row_count == 3
    assert not adapter.calibrate([(rows, labels), (rows + 10, labels)]).calibration.layers


def test_raw_inputs_and_sequences_are_never_selected():
    single_layer = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    assert not select_layers(single_layer, Inputs((torch.rand(4, 3, 8, 8),), {}), None, 2)
    assert not select_layers(build_mlp(), Inputs((torch.rand(4, 5, 4),), {}), None, 10)


def test_std_and_pipeline_include_calibration(device):
    adapter, rows = create_adapter(device=device), make_rows()
    (predictions, std), weights = adapter.predict(rows, return_std=True), copy_state(adapter.model)
    adapter.calibrate(DataLoader(list(zip(rows, 7 - 100 * predictions, strict=True)), 4, shuffle=True))
    assert_close(adapter.predict(rows, return_std=True), (7 - 100 * predictions, 100 * std), atol=1e-3, rtol=0)
    assert_close(adapter.pipeline(rows).cpu(), adapter.predict(rows))
    assert has_same_weights(adapter.model, weights)


def test_interval_needs_calibration_and_surrounds_prediction(calibrated):
    images = make_smooth_images(4)
    predictions, margin = calibrated.predict(images), calibrated.calibration.compute_margin(0.8).cpu()
    assert_close(calibrated.predict_interval(images, 0.8), (predictions - margin, predictions + margin))
    with pytest.raises(ArgumentError, match="calibrate first"):
        calibrated.create_baseline().predict_interval(images)


def test_calibrate_replaces_previous_unless_it_fails(monkeypatch):
    adapter, rows = create_adapter(), make_rows()
    predictions = adapter.predict(rows)
    adapter.calibrate((rows, 900 * predictions)).calibrate((rows, predictions + OFFSET))
    with pytest.raises(BatchError, match="empty"):
        adapter.calibrate([])
    monkeypatch.setattr(calibrating, "MAX_SAMPLES", 30)
    with pytest.raises(LimitError, match="at most 30"):
        adapter.calibrate([(rows, predictions)] * 2)
    assert (adapter.calibration.report.kind, adapter.calibration.layers) == ("offset", {})
    assert_close(adapter.predict(rows), predictions + OFFSET)


def test_fit_that_changes_weights_drops_and_rejects_calibration():
    adapter, rows = create_adapter(method="unrega", steps=5), make_rows()
    calibration = adapter.calibrate((rows, adapter.predict(rows) + OFFSET)).calibration
    with pytest.warns(CalibrationDroppedWarning):
        adapter.fit(rows)
    assert adapter.calibration is None
    with pytest.raises(FileFormatError, match="other weights"):
        adapter.calibration = calibration


def test_features_come_from_batch_or_keyword_and_are_saved(tmp_path):
    adapter, rows, sizes = create_adapter(), make_rows(), torch.rand(21)
    labels = 2000 * adapter.predict(rows) + 300 * sizes[:, None]
    adapter.calibrate({"input": rows, "face_size": sizes.tolist(), "label": labels}, features="face_size")
    adapter.save_pretrained(tmp_path)
    loaded = SourceFreeAdapter.from_pretrained(tmp_path, build_mlp)
    assert loaded.calibration.report == adapter.calibration.report
    assert_close(loaded.predict({"input": rows, "face_size": sizes.numpy()}), labels, atol=0.01, rtol=0)
    assert_close(loaded.pipeline(rows, face_size=sizes).cpu(), labels, atol=0.01, rtol=0)
    with pytest.raises(BatchError, match=r"'face_size'.*no such key"):
        loaded.predict(rows)
    with pytest.raises(BatchError, match=r"face_size=\.\.\."):
        loaded.pipeline(rows)


BATCH_FORMS = {
    "model input": (TwoInputs, "pose", lambda image, pose: {"image": image, "pose": pose}),
    "whole mapping": (WholeMapping, "pose", lambda image, pose: {"face": image, "pose": pose}),
    "record": (TwoInputs, "head", lambda image, pose: Record(image=image, head=pose)),
}


@pytest.mark.parametrize(("build", "feature", "make_batch"), BATCH_FORMS.values(), ids=BATCH_FORMS)
def test_feature_that_is_also_model_input(build, feature, make_batch):
    adapter, pose = create_adapter(build, enhancer=nn.Conv2d(3, 3, 1)), torch.randn(21, 2)
    batch = make_batch(make_images(), pose)
    labels = batch["label"] = adapter.predict(batch) + pose
    assert_close(adapter.calibrate(batch, features=[feature]).predict(batch), labels, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("features", "message"), [(["label"], "label key"), (torch.ones(21), "keys of the batch"), (["name"], "numbers")]
)
def test_invalid_features_raise(features, message):
    batch = {"input": make_rows(), "name": ["a"] * 21, "label": make_rows()[:, :2]}
    with pytest.raises((ValueError, TypeError), match=message):
        create_adapter().calibrate(batch, features=features)


def test_members_without_average_use_their_activations():
    adapter, rows = SourceFreeAdapter([build_mlp(), build_mlp()], progress=False), torch.randn(90, 4)
    labels = adapter.predict(rows) + 0.2 * rows[:, :2]
    assert len(adapter.calibrate((rows[:40], labels[:40])).calibration.layers) == 2
    assert (adapter.predict(rows[40:]) - labels[40:]).abs().mean() < 0.05


def test_switch_user_through_files(calibrated, tmp_path):
    images, path = make_smooth_images(9), tmp_path / "users/first.calibration"
    expected, uncalibrated = calibrated.predict_interval(images), calibrated.create_baseline().predict(images)
    calibrated.calibration.save(path)
    calibrated.calibrate((images, uncalibrated + 1)).save_pretrained(tmp_path / "model")
    loaded = SourceFreeAdapter.from_pretrained(tmp_path / "model", build_deep_cnn, device="cpu")
    for adapter in (calibrated, loaded):
        adapter.calibration = Calibration.load(path)
        assert_close(adapter.predict_interval(images), expected, atol=1e-3, rtol=0)
        adapter.calibration = None
        assert_close(adapter.predict(images), uncalibrated, atol=1e-3, rtol=0)


def test_stored_shapes_do_not_depend_on_samples(calibrated):
    images, shapes = make_smooth_images(300), []
    for count in (20, 300):
        calibrated.calibrate((images[:count], compute_labels(calibrated, images[:count])))
        shapes.append({name: tuple(value.shape) for name, value in calibrated.calibration.pack()[1].items()})
    assert shapes[0] == shapes[1]
    assert all(math.prod(shape) <= 2 * (128 + 8) for shape in shapes[0].values())


EDITS = {
    "swapped outputs": lambda model: model[7].weight.copy_(model[7].weight.flip(0)),
    "one weight": lambda model: model[3].weight[2, 1, 0, 0].add_(0.01),
    "running mean": lambda model: model[1].running_mean.sub_(0.01),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_other_weights_reject_calibration(calibrated, edit):
    model = copy.deepcopy(calibrated.model).requires_grad_(False)
    SourceFreeAdapter(model).calibration = calibrated.calibration
    edit(model)
    for adapter in (SourceFreeAdapter(model), create_adapter(), SourceFreeAdapter(calibrated.model, enhancer=model[1])):
        with pytest.raises(FileFormatError, match="other weights"):
            adapter.calibration = calibrated.calibration
        assert adapter.calibration is None


def test_calibration_of_predictions_can_be_assigned():
    adapter, rows = create_adapter(), make_rows()
    predictions = adapter.predict(rows)
    adapter.calibration = Calibration().fit(predictions, predictions + OFFSET)
    for invalid in ("path", Calibration(), Calibration().fit(predictions, predictions, rows)):
        with pytest.raises((TypeError, ArgumentError)):
            adapter.calibration = invalid
    assert_close(adapter.predict(rows), predictions + OFFSET)


def test_other_files_are_neither_loaded_nor_replaced(calibrated, tmp_path):
    calibrated.calibration.save(path := tmp_path / "user")
    calibrated.calibration.save(path)
    content = path.read_bytes()
    save_file({"weight": torch.ones(2)}, path)
    for other in (path.read_bytes(), b"notes", b"", content[:-9]):
        path.write_bytes(other)
        with pytest.raises(FileFormatError, match="not a calibration"):
            Calibration.load(path)
        with pytest.raises(OutputExistsError):
            calibrated.calibration.save(path)
        assert path.read_bytes() == other
    newer = content.replace(b'version\\": 3', b'version\\": 4')
    for other, message in [(content[:-1] + bytes([content[-1] ^ 1]), "checksum"), (newer, "Upgrade")]:
        path.write_bytes(other)
        with pytest.raises(FileFormatError, match=message):
            Calibration.load(path)


def test_format_2_calibration_can_be_saved_alone(tmp_path):
    adapter = SourceFreeAdapter.from_pretrained(FORMAT_3.with_name("format_2") / "calibrated", build_mlp)
    expected = adapter.predict(batch := {"input": make_rows(), "face_size": torch.full((21,), 110)})
    adapter.calibration.save(tmp_path / "user")
    adapter.calibration = Calibration.load(tmp_path / "user")
    assert torch.equal(adapter.predict(batch), expected)
    assert "21 samples" in str(adapter.calibration.report)
    with pytest.raises(ArgumentError, match="Calibrate again"):
        adapter.predict_interval(batch)
    with pytest.raises(FileFormatError):
        create_adapter().calibration = adapter.calibration


def test_format_3_still_opens():
    adapter = SourceFreeAdapter.from_pretrained(FORMAT_3 / "calibrated", build_deep_cnn, device="cpu")
    image = torch.linspace(-1, 1, 243).view(1, 3, 9, 9)
    expected = torch.tensor(json.loads((FORMAT_3 / "calibrated.json").read_text()))
    assert_close(torch.cat(adapter.predict_interval(image)), expected)
    adapter.calibration = Calibration.load(FORMAT_3 / "user.calibration")
    assert_close(torch.cat(adapter.predict_interval(image)), expected)


def test_calibration_path_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    predictions = torch.randn(9, 2)
    Calibration().fit(predictions, predictions + OFFSET).save("~/user.calibration")
    assert (tmp_path / "home" / "user.calibration").is_file()
    assert_close(Calibration.load("~/user.calibration")(predictions), predictions + OFFSET)


def test_calibration_of_predictions_alone_stays_portable_after_saving_the_adapter(tmp_path):
    adapter, other, predictions = create_adapter(), create_adapter(build_deep_cnn), torch.randn(9, 2)
    adapter.calibration = Calibration().fit(predictions, predictions + OFFSET)
    adapter.save_pretrained(tmp_path)
    images = make_smooth_images(4)
    expected = other.predict(images) + OFFSET
    other.calibration = SourceFreeAdapter.from_pretrained(tmp_path, build_mlp()).calibration
    assert_close(other.predict(images), expected)


def test_saving_does_not_disable_the_cached_runner(tmp_path):
    adapter = create_adapter()
    adapter.save_pretrained(tmp_path)
    adapter.predict(make_rows())
    assert adapter._runner is not None
