"""The default method, on small networks trained here on simulated data."""

import copy
import math
from functools import cache
from itertools import pairwise
from statistics import fmean, median

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from gazeadapt import Auto, CheckpointEnsemble, GazeKeepingEnhancer, profile_source
from gazeadapt.datasets import cheap_camera
from gazeadapt.errors import ArgumentError, BatchError
from gazeadapt.source_free import auto, estimator, probes, trials
from tests.helpers.eye_networks import (
    EYES,
    GAZE,
    NARROW,
    WEBCAM,
    build_network,
    compute_error,
    fit_adapter,
    get_checkpoints,
    get_deep_checkpoints,
    get_profile,
    train_model,
)
from tests.helpers.models import build_mlp, has_same_weights, make_rows

NOISE = torch.rand(100, 3, 24, 40, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("member_count", [1, 3])
def test_new_camera_is_corrected_in_the_weights(member_count, device):
    source = CheckpointEnsemble(list(get_checkpoints())[-member_count:])
    adapter = fit_adapter(source, WEBCAM[:100], device=device)
    assert compute_error(adapter) < 2 / 3 * compute_error(source)
    assert (adapter.report.status, adapter.report.reason) == ("adapted", "sensor_shift")

    deployed = build_network()
    deployed.load_state_dict(adapter.model.state_dict())
    assert compute_error(CheckpointEnsemble(deployed)) == pytest.approx(compute_error(adapter), rel=1e-2)
    assert has_same_weights(adapter.members.merge(), adapter.model)


UNCHANGED = {
    "same camera": (EYES[:100], "within_population"),
    "ten samples": (EYES[:10], "within_population"),
    "narrow labels": (EYES[NARROW], "within_population"),
    "one frame": (WEBCAM[:1], "too_few_samples"),
    "frozen frame": (WEBCAM[:1].expand(100, -1, -1, -1), "too_few_samples"),
    "black": (torch.zeros(50, 3, 24, 40), "too_few_samples"),
    "lens cap": (0.02 * NOISE, "too_few_samples"),
}


@pytest.mark.parametrize("has_profile", [False, True])
@pytest.mark.parametrize(("target", "reason"), UNCHANGED.values(), ids=UNCHANGED)
def test_model_is_unchanged_without_evidence(target, reason, has_profile):
    adapter = fit_adapter(get_checkpoints(), target, profile=get_profile() if has_profile else None)
    assert has_same_weights(adapter.model, get_checkpoints().merge())
    assert adapter.report.reason == reason
    assert adapter.report.status == ("no_shift" if reason == "within_population" else "skipped")


BAD_FRAMES = {
    "black": torch.zeros(60, 3, 24, 40),
    "covered": 0.02 * NOISE[:60],
    "saturated": 1 - 0.01 * NOISE[:25],
    "green": torch.tensor([0.0, 1, 0]).view(3, 1, 1).expand(2, 3, 24, 40),
    "frozen": WEBCAM[:1].expand(60, -1, -1, -1),
}


@pytest.mark.parametrize("frames", BAD_FRAMES.values(), ids=BAD_FRAMES)
def test_bad_frames_neither_cause_nor_hide_a_shift(frames):
    assert not fit_adapter(get_checkpoints(), torch.cat([frames, EYES[len(frames) : 100]])).report.changed
    adapter = fit_adapter(get_checkpoints(), torch.cat([frames, WEBCAM[len(frames) : 100]]))
    assert adapter.report.figures["usable_samples"] <= 101 - len(frames)
    assert compute_error(adapter) < 2 / 3 * compute_error(get_checkpoints())


def test_mixture_of_two_cameras_is_not_harmed():
    mixed = torch.where(torch.arange(len(EYES)).view(-1, 1, 1, 1) % 2 == 0, EYES, WEBCAM)
    adapter = fit_adapter(get_checkpoints(), mixed[:100])
    assert compute_error(adapter, mixed) <= compute_error(get_checkpoints(), mixed)


def test_new_camera_keeps_narrow_labels_narrow():
    adapter = fit_adapter(get_checkpoints(), WEBCAM[NARROW])
    assert compute_error(adapter, rows=NARROW) < 0.7 * compute_error(get_checkpoints(), rows=NARROW)
    assert (adapter.predict(WEBCAM[NARROW]).mean(0) - GAZE[NARROW].mean(0)).norm() < 0.5 * GAZE[NARROW].mean(0).norm()


def test_strength_rises_smoothly_with_the_shift():
    source, gains = CheckpointEnsemble(get_checkpoints().merge(), profile=get_profile()), torch.linspace(1, 0.8, 21)
    strengths = [fit_adapter(source, gain * EYES[:100]).report.figures["strength"] for gain in gains]
    assert (strengths[0], strengths[-1]) == pytest.approx((0, 1), abs=0.02)
    assert all(-0.02 < after - before < 0.5 for before, after in pairwise(strengths))


def test_assume_sensor_shift_corrects_a_shift_too_mild_to_detect():
    target, model = 0.95 * EYES, CheckpointEnsemble(get_checkpoints(), profile=get_profile())
    assert fit_adapter(model, target[:100]).report.status == "no_shift"
    adapter = fit_adapter(model, target[:100], Auto(assume_sensor_shift=True))
    assert adapter.report.figures["sensor_probability"] == 1
    expected = model.predict(EYES[-300:])
    assert (adapter.predict(target[-300:]) - expected).norm() < (model.predict(target[-300:]) - expected).norm()
    with pytest.raises(ArgumentError, match="assume_sensor_shift"):
        Auto(assume_sensor_shift="no")


def test_label_shift_that_resembles_a_sensor_is_not_corrected(monkeypatch):
    def make_waves(amplitude):
        return amplitude[..., None] * torch.sin(torch.arange(64) * 0.7 + 7 * torch.rand(len(amplitude), 1, 1))

    model = nn.Sequential()
    for before in (1, 8, 8):
        model.extend([nn.Conv1d(before, 8, 5, 2), nn.BatchNorm1d(8), nn.ReLU()])
    amplitude = 0.2 + torch.rand(1000, 1)
    source = train_model(model.extend([nn.Flatten(), nn.Linear(40, 1)]), make_waves(amplitude), amplitude, 200)
    labels = amplitude[amplitude[:, 0] < 0.7]
    quiet = make_waves(labels)
    assert not fit_adapter(source, quiet).report.changed

    def compute_assumed_error():
        return (fit_adapter(source, quiet, Auto(assume_sensor_shift=True)).predict(quiet) - labels).abs().mean()

    guarded = compute_assumed_error()
    monkeypatch.setattr(trials, "LABEL_SHIFT", 0)
    assert guarded < 0.7 * compute_assumed_error()


@cache
def get_tabular_problem():
    """Return a linear model of 24 readings that depend on a label and on one nuisance factor, and its data."""
    generator = torch.Generator().manual_seed(0)
    factors, loadings = torch.randn(2000, 2, generator=generator), torch.randn(2, 24, generator=generator)
    rows, labels = factors @ loadings + 0.05 * torch.randn(2000, 24, generator=generator), factors[:, :1]
    model = nn.Linear(24, 1)
    model.load_state_dict({"weight": torch.linalg.lstsq(rows, labels).solution.T, "bias": torch.zeros(1)})
    gains, offsets = 1 + 2 * torch.rand(24, generator=generator), 2 * torch.randn(24, generator=generator)
    return model, profile_source(model, rows), rows, gains * rows + offsets, labels


def test_tabular_sensor_is_corrected_and_population_is_not(device):
    model, profile, rows, shifted, labels = get_tabular_problem()
    adapter = fit_adapter(model, shifted, profile=profile, device=device)
    assert (adapter.predict(shifted) - labels).abs().mean() < 0.5 * (model(shifted) - labels).abs().mean()
    assert fit_adapter(model, rows[labels[:, 0] > 0.5], profile=profile).report.status == "no_shift"


def test_tabular_offset_that_the_model_tolerates_is_not_made_worse():
    model, profile, rows, _, labels = get_tabular_problem()
    adapter = fit_adapter(model, rows + 1, profile=profile)
    assert (adapter.predict(rows + 1) - labels).abs().mean() < 1.05 * (model(rows + 1) - labels).abs().mean()


def test_tabular_model_needs_a_profile():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    assert fit_adapter(model, 5 + make_rows()).report.reason == "no_statistics"
    assert fit_adapter(model, 5 + make_rows(), Auto(assume_sensor_shift=True)).report.changed


def test_non_finite_sample_raises_even_if_the_fit_would_skip():
    rows = make_rows()
    rows[7] = torch.nan
    with pytest.raises(BatchError, match="NaN"):
        fit_adapter(build_mlp(), rows)


@pytest.mark.parametrize("norm", ["group", "layer"])
def test_network_without_running_statistics_needs_a_profile(norm, device):
    source, options = get_checkpoints(norm), {"profile": get_profile(norm), "device": device}
    assert fit_adapter(source, WEBCAM[:100]).report.reason == "no_statistics"
    assert compute_error(fit_adapter(source, WEBCAM[:100], **options)) < 0.8 * compute_error(source)
    assert fit_adapter(source, EYES[:100], **options).report.status == "no_shift"


def test_frozen_parameters_are_not_modified():
    model = get_checkpoints("group").merge().requires_grad_(False)
    assert fit_adapter(model, WEBCAM[:100], profile=get_profile("group")).report.reason == "frozen_layers"


def test_running_statistics_of_a_frozen_backbone_need_a_profile():
    model = get_checkpoints().merge().requires_grad_(False)
    assert fit_adapter(model, WEBCAM[:100]).report.changed  # frozen as a whole, for inference
    model[-1].requires_grad_()
    assert fit_adapter(model, WEBCAM[:100]).report.reason == "frozen_statistics"
    profile = profile_source(model, WEBCAM[:500])
    assert fit_adapter(model, WEBCAM[500:600], profile=profile).report.status == "no_shift"
    assert fit_adapter(model, EYES[500:600], profile=profile).report.changed


def test_custom_layer_with_running_statistics_is_corrected():
    class Standardize(nn.Module):
        def __init__(self, layer):
            super().__init__()
            for name, value in layer.state_dict().items():
                self.register_buffer(name, value.view(-1, 1, 1))

        def forward(self, x):
            return (x - self.running_mean) / self.running_var.sqrt() * self.weight + self.bias

    model = nn.Sequential(*(Standardize(m) if isinstance(m, nn.BatchNorm2d) else m for m in get_checkpoints().merge()))
    expected = compute_error(fit_adapter(get_checkpoints(), WEBCAM[:100]))
    assert compute_error(fit_adapter(model, WEBCAM[:100])) == pytest.approx(expected, rel=0.02)


class TwoEyes(nn.Module):
    def __init__(self, is_shared):
        super().__init__()
        self.first = get_checkpoints().merge()
        self.second = self.first if is_shared else get_checkpoints().merge()

    def forward(self, left, right):
        return (self.first(left) + self.second(right)) / 2


@pytest.mark.parametrize("is_shared", [False, True])
def test_both_branches_are_corrected(is_shared):
    model = fit_adapter(TwoEyes(is_shared), (WEBCAM[:100], cheap_camera(EYES[:100], seed=1))).model
    for branch in (model.first, model.second):
        assert compute_error(CheckpointEnsemble(branch)) < 0.5 * compute_error(get_checkpoints())


def test_only_the_branch_with_a_new_camera_is_corrected():
    profile = profile_source(model := TwoEyes(is_shared=False), (EYES[500:1000], EYES[1000:1500]))
    model = fit_adapter(model, (EYES[:100], WEBCAM[:100]), profile=profile).model
    assert has_same_weights(model.first, get_checkpoints().merge())
    assert compute_error(CheckpointEnsemble(model.second)) < 0.6 * compute_error(get_checkpoints())


def test_pass_count_does_not_grow_with_layer_calls():
    passes = []

    class FrameLoop(nn.Sequential):
        def forward(self, clip):
            passes[-1] += 1
            return torch.stack([self[0](frame) for frame in clip.unbind(1)]).mean(0)

    for frame_count in (2, 12):
        passes.append(0)
        clips = WEBCAM[:20, None].expand(-1, frame_count, -1, -1, -1)
        assert fit_adapter(FrameLoop(get_checkpoints().merge()), clips).report.changed
    assert passes[0] == passes[1]


def list_deep_sources():
    """The effect of the later layers varies between training runs, so these tests take the first three seeds."""
    return [get_deep_checkpoints(seed)[0] for seed in range(3)]


def test_deep_network_gains_from_its_later_layers_if_the_labels_are_broad(monkeypatch, device):
    adapters = [fit_adapter(source, WEBCAM[:100], device=device) for source in list_deep_sources()]
    assert all(adapter.report.figures["middle_weight"] > 0.9 for adapter in adapters)
    monkeypatch.setattr(trials, "MAX_LATE_CHANGE", 0)
    early_only = [fit_adapter(source, WEBCAM[:100]) for source in list_deep_sources()]
    assert has_same_weights(early_only[0].model[9:], list_deep_sources()[0].merge()[9:])
    after, early, before = (fmean(map(compute_error, group)) for group in (adapters, early_only, list_deep_sources()))
    assert after < early < 0.5 * before


def test_narrow_labels_remove_the_weight_of_the_later_layers():
    adapters = [fit_adapter(source, WEBCAM[NARROW]) for source in list_deep_sources()]
    assert median(adapter.report.figures["middle_weight"] for adapter in adapters) < 0.05
    for adapter, source in zip(adapters, list_deep_sources(), strict=True):
        assert compute_error(adapter, rows=NARROW) < compute_error(source, rows=NARROW)


def test_small_correction_of_a_deep_network_is_skipped_with_narrow_labels(monkeypatch):
    monkeypatch.setattr(trials, "MAX_LATE_CHANGE", 0)
    source, profile = get_deep_checkpoints(0)
    assert (
        fit_adapter(source, 0.95 * EYES[:100], Auto(assume_sensor_shift=True), profile=profile).report.reason
        == "narrow_labels"
    )


def test_deep_network_in_several_batches_takes_a_bounded_number_of_passes(monkeypatch):
    model, passes = get_deep_checkpoints(0)[0].merge(), []
    expected = compute_error(fit_adapter(model, WEBCAM[:100]))
    monkeypatch.setattr(auto, "MAX_PASS_VALUES", 50 * WEBCAM[0].numel())
    monkeypatch.setattr(trials, "MAX_PASSES", 99)
    assert compute_error(fit_adapter(model, WEBCAM[:100])) == pytest.approx(expected, rel=1e-3)
    monkeypatch.setattr(trials, "MAX_PASSES", 4)
    model.register_forward_pre_hook(lambda _, args: passes.append(len(args[0])))
    adapter = fit_adapter(model, WEBCAM[:100])
    assert sum(passes) < 14 * 100
    assert compute_error(adapter) < 0.5 * compute_error(get_deep_checkpoints(0)[0])


def test_large_samples_are_limited_in_the_pass_but_not_in_the_test(monkeypatch):
    model, passes = get_deep_checkpoints(0)[0].merge(), []
    monkeypatch.setattr(estimator, "PASS_VALUES", 0)
    monkeypatch.setattr(probes, "PROBE_BATCH_VALUES", 0)
    model.register_forward_pre_hook(lambda _, args: passes.append(len(args[0])))
    adapter = fit_adapter(model, WEBCAM[:100])
    assert (max(passes), adapter.report.figures["usable_samples"]) == (estimator.MIN_PASS_SAMPLES, 100)
    assert compute_error(adapter) < 0.5 * compute_error(get_deep_checkpoints(0)[0])


def test_deep_network_with_outputs_of_varying_length_is_corrected():
    model = get_deep_checkpoints(0)[0].merge()[:-3]
    assert fit_adapter(model, [WEBCAM[:50], WEBCAM[50:100, :, :, 4:-4]]).report.changed


def test_probe_rows_lie_at_even_quantiles_of_the_predictions():
    values = torch.tensor([5.0, 0, 8, 3, 1, 7, 2, 6, 4])
    assert sorted(values[probes.stratify_rows(torch.stack([values, -2 * values], 1), 3)].tolist()) == [1, 4, 7]
    assert probes.stratify_rows(torch.ones(2, 1), 3).tolist() == [0, 1]


def test_stage_comparison_equals_hand_worked_values():
    late = torch.tensor([[-1.0], [1.0]])
    change, stretch = probes.compare_stages(0.5 * late + 0.6, 0.8 * late + 0.2, late, late)
    assert (change, stretch) == pytest.approx((0.2 + 0.6 / 2 + math.log(2), math.log(1.25)))


def test_predictions_are_centred_only_if_they_have_the_source_spread():
    """The profile places the source's outputs 0.1 higher, as if the new camera had added a bias at the head."""
    model = get_checkpoints("group").merge()
    profile = profile_source(model, EYES[:500])
    plain = [fit_adapter(model, target, profile=profile) for target in (WEBCAM[:100], WEBCAM[NARROW])]
    profile.moments["11"][0] += torch.linalg.pinv(model[11].weight.detach()) @ torch.full((2,), 0.1)
    moved = [fit_adapter(model, target, profile=profile) for target in (WEBCAM[:100], WEBCAM[NARROW])]
    broad, narrow = (
        (after.predict(WEBCAM[:9]) - before.predict(WEBCAM[:9])).mean()
        for before, after in zip(plain, moved, strict=True)
    )
    assert 0.05 < broad < 0.13
    assert narrow.abs() < 0.005


def test_correction_that_later_layers_contradict_is_not_applied():
    """Only the first layer's statistics are wrong, so aligning to them displaces the later ones, which are frozen."""
    model = get_checkpoints("group").merge()
    model[1:].requires_grad_(False)
    profile = profile_source(model, EYES[:500])
    profile.moments["0"][0] += profile.moments["0"][1].sqrt() * torch.tensor([1, -1] * 4)
    assert fit_adapter(model, EYES[500:600], profile=profile).report.reason == "unconfirmed"


def test_model_that_rejects_channels_last_is_corrected():
    class Viewing(nn.Sequential):
        def forward(self, x):
            return super().forward(x.view(len(x), -1).view_as(x))

    assert fit_adapter(Viewing(*get_checkpoints().merge()), WEBCAM[:100]).report.changed


def test_order_batch_size_units_and_earlier_fits_do_not_matter():
    source, target = get_checkpoints(), WEBCAM[:100]
    expected = fit_adapter(source, target)
    variants = [
        fit_adapter(source, DataLoader(target[GAZE[:100, 1].argsort()], 7)),
        fit_adapter(source, iter(target.split(1))),
        fit_adapter(source, target, output_fn=lambda radians: 500 + 1e4 * radians),
        fit_adapter(source, target, output_fn=lambda radians: radians * torch.tensor([1e-3, 1e3])),
        fit_adapter(source, target, steps=500),
        fit_adapter(source, 0.3 * target).fit(target),
    ]
    for adapter in variants:
        torch.testing.assert_close(adapter.model.state_dict(), expected.model.state_dict())
        assert adapter.report.figures == pytest.approx(expected.report.figures, rel=1e-3)


def test_ten_samples_suffice():
    assert compute_error(fit_adapter(get_checkpoints(), WEBCAM[:10])) < 0.6 * compute_error(get_checkpoints())


def test_several_passes_equal_one(monkeypatch):
    expected = fit_adapter(get_checkpoints(), WEBCAM[:100])
    mixed_sizes = fit_adapter(get_checkpoints(), [WEBCAM[:50], WEBCAM[50:100, :, :, 1:-1]])
    assert compute_error(mixed_sizes) == pytest.approx(compute_error(expected), rel=0.15)
    monkeypatch.setattr(auto, "MAX_PASS_VALUES", 10 * WEBCAM[0].numel())
    actual = fit_adapter(get_checkpoints(), WEBCAM[:100])
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_other_precisions_are_corrected(dtype):
    adapter = fit_adapter(copy.deepcopy(get_checkpoints()).to(dtype), WEBCAM[:100])
    assert compute_error(adapter) == pytest.approx(
        compute_error(fit_adapter(get_checkpoints(), WEBCAM[:100])), rel=0.05
    )


def test_members_from_different_seeds_are_corrected_separately():
    source = CheckpointEnsemble([get_checkpoints()[-1], get_checkpoints(seed=1)[-1]])
    adapter = fit_adapter(source, WEBCAM[:100])
    assert compute_error(adapter) < 0.5 * compute_error(source)
    assert adapter.report.figures["member 1: strength"] > 0.9


def test_camera_that_a_restoring_enhancer_hides_from_the_first_layer_is_still_detected():
    """The network restores the brightness, and leaves the noise that the darkness caused."""
    brighten = nn.Conv2d(3, 3, 1, bias=False)
    brighten.weight.data = 4 * torch.eye(3)[..., None, None]
    dark = (EYES[:100] + 0.03 * (NOISE - 0.5)).clamp(0, 1) / 4
    plain, restoring = (
        fit_adapter(get_checkpoints(), dark, enhancer=enhancer).report.figures["statistic"]
        for enhancer in (brighten, GazeKeepingEnhancer(network=brighten, device="cpu"))
    )
    assert plain < 1
    assert restoring == pytest.approx(fit_adapter(get_checkpoints(), dark).report.figures["statistic"], rel=1e-3)


def test_enhancer_that_undoes_the_camera_leaves_no_shift():
    brighten = nn.Conv2d(3, 3, 1, bias=False)
    brighten.weight.data = 4 * torch.eye(3)[..., None, None]
    assert fit_adapter(get_checkpoints(), EYES[:100] / 4).report.changed
    assert fit_adapter(get_checkpoints(), EYES[:100] / 4, enhancer=brighten).report.status == "no_shift"
