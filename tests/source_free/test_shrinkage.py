import math

import pytest
import torch
from torch import nn

from gazeadapt import Shrinkage, SourceFreeAdapter
from gazeadapt.errors import ArgumentError
from tests.helpers.models import build_mlp, make_checkpoints, make_rows
from tests.helpers.state import snapshot_module


def build_identity():
    model = nn.Linear(2, 2)
    nn.init.eye_(model.weight), nn.init.zeros_(model.bias)
    return model


def fit_adapter(model, method, target, **options):
    return SourceFreeAdapter(model, method, progress=False, **options).fit(target)


def test_error_falls_on_narrow_labels_and_stays_on_wide_ones():
    labels = torch.randn(2000, 2)
    method = Shrinkage.from_validation(0.8 * labels + 0.4 * torch.randn(2000, 2), labels)
    assert [*method.slope, *method.noise_std] == pytest.approx([0.8, 0.8, 0.4, 0.4], abs=0.04)
    labels = labels * torch.tensor([0.3, 1.5])
    inputs = 0.8 * labels + 0.4 * torch.randn(2000, 2)
    after = fit_adapter(build_identity(), method, inputs, samples=1000).predict(inputs)
    narrow, wide = (after - labels).abs().mean(0) / (inputs - labels).abs().mean(0)
    assert narrow < 0.7
    assert wide == pytest.approx(1)


@pytest.mark.parametrize("output_fn", [None, lambda output: 5 - 57 * output.flip(1)], ids=["plain", "converted"])
def test_factors_match_worked_values_and_reload(output_fn, device, tmp_path):
    checkpoints, rows, options = make_checkpoints(build_mlp()), make_rows(), {"output_fn": output_fn, "device": device}
    state, before = snapshot_module(checkpoints[0]), SourceFreeAdapter(checkpoints, **options).predict(rows)
    method = Shrinkage(slope=[0.8, 1], noise_std=before.std(0) * torch.tensor([0.6, 2]))
    adapter = fit_adapter(checkpoints, method, rows, **options)
    expected = before.mean(0) + torch.tensor([0.64 / 0.8, 0.25]) * (before - before.mean(0))
    torch.testing.assert_close(adapter.predict(rows), expected, atol=1e-3, rtol=1e-3)
    assert (adapter.report.method, adapter.report.status) == ("shrinkage", "adapted")
    assert snapshot_module(checkpoints[0]) == state
    adapter.save_pretrained(tmp_path)
    loaded = SourceFreeAdapter.from_pretrained(tmp_path, build_mlp, **options)
    torch.testing.assert_close(loaded.fit(rows).predict(rows), adapter.predict(rows))


@pytest.mark.parametrize(
    ("model", "row_count", "noise_std", "reason"),
    [
        (build_identity(), 19, 1, "too_few_samples"),
        (build_identity(), 50, 0, "wide_labels"),
        (nn.Sequential(build_identity(), nn.Tanh()), 50, 1, "not_foldable"),
        (nn.Linear(2, 2, bias=False), 50, 1, "not_foldable"),
        (build_identity().requires_grad_(False), 50, 1, "not_foldable"),
    ],
)
def test_model_is_unchanged_with_a_reason(model, row_count, noise_std, reason):
    report = fit_adapter(model, Shrinkage(slope=[1, 1], noise_std=[noise_std] * 2), torch.randn(row_count, 2)).report
    assert (report.changed, report.reason) == (False, reason)


def test_invalid_validation_data_raises():
    rows = make_rows()
    for labels in (-rows, rows * 0, rows * math.nan, rows[:, :2]):
        with pytest.raises(ArgumentError, match="Expected"):
            Shrinkage.from_validation(rows, labels)
    with pytest.raises(ArgumentError, match="each of 2 outputs"):
        fit_adapter(build_mlp(), Shrinkage.from_validation(rows, rows), rows)
