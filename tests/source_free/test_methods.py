"""The Method protocol, AdaBN and the report."""

import copy
import itertools
import json

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.testing import assert_close

from gazeadapt import (
    AdaptationResult,
    CheckpointEnsemble,
    Preprocessing,
    Report,
    SourceFreeAdapter,
    evaluate,
    train_source,
)
from gazeadapt.errors import ArgumentError, CalibrationDroppedWarning, LimitError, ModelError
from tests.helpers.models import (
    build_cnn,
    build_mlp,
    copy_state,
    has_same_weights,
    make_checkpoints,
    make_images,
    make_rows,
)


class CenterOutput:
    samples = 10

    def adapt(self, data):
        members, [batch] = data.clone_members(), data.samples
        offset = data.predict(data.merged, batch).mean(0)
        for member in members:
            member[-1].bias -= offset
        return AdaptationResult(members, reason="centered", figures={"offset": offset.norm()})


def test_custom_method_is_reported_and_saved(tmp_path, device):
    models, rows = make_checkpoints(build_mlp()), make_rows()[:10]
    adapter = SourceFreeAdapter(models, CenterOutput(), device=device).fit(rows.repeat(3, 1)).fit(rows)
    assert_close(adapter.predict(rows).mean(0), torch.zeros(2))
    report = adapter.report
    assert (report.method, report.status, report.reason, report.averaged) == (
        "CenterOutput",
        "adapted",
        "centered",
        True,
    )
    assert "average of the checkpoints" in str(report)
    assert Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report

    adapter.save_pretrained(tmp_path)
    loaded = SourceFreeAdapter.from_pretrained(tmp_path, build_mlp, device=device)
    assert loaded.report == report and torch.equal(loaded.predict(rows), adapter.predict(rows))
    with pytest.raises(ArgumentError, match="CenterOutput, whose code is not saved"):
        loaded.fit(rows)
    refitted = SourceFreeAdapter.from_pretrained(tmp_path, build_mlp, method=CenterOutput(), device=device).fit(rows)
    assert_close(refitted.predict(rows), adapter.predict(rows))


@pytest.mark.parametrize(("samples", "expected"), [(None, 10), (15, 15)])
def test_sample_count_comes_from_method_or_override(samples, expected):
    assert SourceFreeAdapter(build_mlp(), CenterOutput(), samples=samples).fit(make_rows()).report.samples == expected


@pytest.mark.parametrize("members", [[], [nn.Linear(4, 2)]])
def test_method_that_returns_other_members_raises(members):
    method = type("Broken", (), {"adapt": lambda self, data: AdaptationResult(members)})()
    with pytest.raises(ModelError, match="must return 1 modules"):
        SourceFreeAdapter(build_mlp(), method).fit(make_rows())


def test_adabn_equals_update_bn(device):
    model, images = build_cnn(), make_images()
    adapter = SourceFreeAdapter(model, "adabn", device=device).fit(images)
    update_bn([images], expected := copy.deepcopy(model))
    tolerance = 1e-5 if device == "cpu" else 5e-3
    assert_close(adapter.predict(images), expected.eval()(images), atol=tolerance, rtol=tolerance)
    assert adapter.model[1].momentum == 0.1


def test_adabn_without_batch_norm_is_skipped():
    report = SourceFreeAdapter(build_mlp(), "adabn").fit(make_rows()).report
    assert (report.status, report.reason, report.changed, report.averaged) == ("skipped", "no_statistics", False, False)


def test_calibration_is_dropped_only_if_weights_change():
    images = make_images()
    adapter = SourceFreeAdapter(build_cnn(), "adabn").fit(images)
    expected = adapter.calibrate((images, adapter.predict(images) + 1)).predict(images)
    assert torch.equal(adapter.fit(images).predict(images), expected)
    with pytest.warns(CalibrationDroppedWarning):
        adapter.fit(images / 2)
    assert adapter.calibration is None


def test_endless_labelled_data_raises():
    endless = itertools.repeat((make_rows()[:0], make_rows()[:0, :2]))
    with pytest.raises(LimitError, match="10,000 batches"):
        SourceFreeAdapter(build_mlp(), progress=False).calibrate(endless)
    with pytest.raises(LimitError, match="may never end"):
        train_source(build_mlp(), (make_rows(), make_rows()[:, :2]), validation=endless)


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
def test_failing_loader_leaves_adapter_unchanged(error_type):
    models, images = make_checkpoints(build_cnn()), make_images()
    adapter = SourceFreeAdapter(models, "unrega", steps=1, progress=False).fit(images)
    labels = adapter.predict(images) + 0.1
    expected, state = adapter.calibrate((images, labels)).predict(images), copy_state(models[0])

    def generate_batches():
        yield images, labels
        raise error_type("unplugged")

    for call in (
        adapter.fit,
        adapter.predict,
        adapter.calibrate,
        lambda data: evaluate(adapter, data),
        lambda data: train_source(models[0], data, 1, progress=False),
    ):
        with pytest.raises(error_type, match="unplugged"):
            call(generate_batches())
        assert torch.equal(adapter.predict(images), expected) and has_same_weights(models[0], state)


def test_new_preprocessing_replaces_the_inherited_output_conversion():
    model, images = build_cnn().eval(), make_images()
    swapped = CheckpointEnsemble(model, input_fn=Preprocessing(order="yaw,pitch"), device="cpu")
    assert_close(SourceFreeAdapter(swapped).predict(images), model(images).flip(1))
    assert_close(SourceFreeAdapter(swapped, input_fn=Preprocessing(order="pitch,yaw")).predict(images), model(images))


def test_saving_the_baseline_keeps_the_adapted_model(tmp_path):
    adapter = SourceFreeAdapter(build_cnn(), "adabn").fit(make_images())
    adapter.save_pretrained(tmp_path)
    [adapted_weights] = tmp_path.glob("weights-*")
    adapter.create_baseline().save_pretrained(tmp_path)
    assert adapted_weights.exists()
