from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from gazeadapt import SourceFreeAdapter, UnReGA
from gazeadapt.source_free.unrega import PRESETS, compute_loss_terms, get_teacher_rate
from tests.helpers.models import (
    Recurrent,
    TwoInputs,
    build_cnn,
    build_mlp,
    has_same_weights,
    make_checkpoints,
    make_images,
    make_rows,
)


def fit_adapter(models, data, method="unrega", **options):
    return SourceFreeAdapter(models, method, **{"progress": False, "device": "cpu"} | options).fit(data)


def compute_reference(start, x, lr, steps, spread_weight=1.0, gamma=0.01, weighted=True):
    """The paper's equations for (K, D, F) linear members in NumPy, with derivatives and Adam written out."""
    students, teachers, first, second = start.copy(), start.copy(), 0, 0
    losses = []
    for t in range(1, steps + 1):
        predicted = np.einsum("kdf,nf->knd", students, x)
        centred = predicted - predicted.mean(0)
        variance = (centred**2).mean((0, 2))  # eq. 5
        off = predicted - np.einsum("kdf,nf->knd", teachers, x).mean(0)  # eq. 7
        omega = variance[:, None] ** -0.5 if weighted else 1
        losses.append(spread_weight * variance.mean() + gamma * (omega * abs(off)).mean())  # eq. 8 and 9
        slope = (spread_weight * 2 * centred + gamma * omega * np.sign(off)) / predicted.size
        gradient = np.einsum("knd,nf->kdf", slope, x)
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        students = students - lr * first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.999**t)) + 1e-8)
        teachers = t / (1 + t) * teachers + students / (1 + t)  # eq. 6
    return losses, teachers


TABLE_4 = {
    "both": ("unrega", {}),
    "variance alone": (UnReGA(pseudo_label_weight=0), {"gamma": 0}),
    "pseudo-labels alone": (UnReGA(spread_weight=0), {"spread_weight": 0}),
    "unweighted": (UnReGA(weighted=False), {"weighted": False}),
}


@pytest.mark.parametrize(("method", "variant"), TABLE_4.values(), ids=TABLE_4)
def test_three_steps_match_the_equations_in_float64(method, variant, device):
    rng = np.random.default_rng(0)
    start, x = rng.normal(size=(3, 2, 4)), rng.normal(size=(7, 4))
    models = [nn.Linear(4, 2, bias=False).double() for _ in start]
    for model, weight in zip(models, start, strict=True):
        model.load_state_dict({"weight": torch.tensor(weight)})
    adapter = fit_adapter(models, x, method, lr=0.05, steps=3, device=device)

    losses, teachers = compute_reference(start, x, 0.05, 3, **variant)
    np.testing.assert_allclose(adapter.report.history["loss"], losses, rtol=1e-10)
    np.testing.assert_allclose([member.weight.tolist() for member in adapter.members], teachers, rtol=1e-10)
    np.testing.assert_allclose(adapter.model.weight.tolist(), teachers.mean(0), rtol=1e-10)
    assert abs(teachers - start).max() > 0.05


def test_loss_terms_by_hand():
    predictions, pseudo_label = torch.tensor([[[0.0, 0.0]], [[2.0, 14.0]]]), torch.tensor([[1.0, 0.0]])
    # Variances of 1 and 49 have the mean 25, and the distances to the pseudo-label are 1, 0, 1 and 14.
    assert compute_loss_terms(predictions, pseudo_label, PRESETS["unrega"]) == pytest.approx((25, 4 / 5))
    # Unbiased deviations are 1 and 7 times the root of 2.
    released = compute_loss_terms(predictions, pseudo_label, PRESETS["unrega-released"])
    assert released == pytest.approx((4 * 2**0.5, (1 + 1 + 14 / 7) / 4 / 2**0.5))


def test_teacher_rates():
    assert [get_teacher_rate(step, PRESETS["unrega"]) for step in (1, 3, 199)] == [1 / 2, 1 / 4, 1 / 200]
    assert [get_teacher_rate(step, PRESETS["unrega-released"]) for step in (1, 4, 200)] == pytest.approx(
        [1, 1 / 4, 0.01]
    )


def test_released_preset_keeps_the_students():
    models = make_checkpoints(nn.Linear(4, 2))
    adapter = fit_adapter(models, make_rows(), "unrega-released", steps=2, lr=1e-5)
    # Adam moves a weight by lr in each step. The teachers would lag, at 1.5 lr.
    assert (adapter.members[0].weight - models[0].weight).abs().max().item() == pytest.approx(2e-5, rel=0.05)


@pytest.mark.parametrize(
    ("method", "count", "steps"), [("unrega", 500, 50), ("unrega", 30, 20), ("unrega-released", 30, 50)]
)
def test_schedules(method, count, steps):
    report = fit_adapter(make_checkpoints(build_mlp()), torch.randn(count, 4), method).report
    assert (report.samples, report.population, len(report.history["loss"])) == (min(count, 100), count, steps)


@pytest.mark.parametrize("method", PRESETS)
def test_identical_members_are_unchanged(method):
    model = build_cnn()
    adapter = fit_adapter([model] * 3, make_images(), method, steps=3)
    assert has_same_weights(adapter.model, model)
    assert not adapter.report.changed


@pytest.mark.parametrize("method", PRESETS)
def test_spread_falls_and_is_reported(method):
    models, data = make_checkpoints(build_mlp()), make_rows()[:20]
    adapter = SourceFreeAdapter(models, method, lr=1e-3, progress=False)
    before = adapter.predict(data, return_std=True)[1].square().mean().sqrt().item()
    after = adapter.fit(data).predict(data, return_std=True)[1].square().mean().sqrt().item()
    assert after < 0.8 * before
    figures = adapter.report.figures
    assert (figures["spread_before"], figures["spread_after"]) == pytest.approx((before, after), rel=1e-3)
    assert f"{figures['spread_after']:.3g}" in str(adapter.report)


def test_batch_norm_statistics_are_unchanged():
    adapter = fit_adapter(make_checkpoints(build_cnn()), make_images(), steps=2)
    assert torch.equal(adapter.model[1].running_mean, torch.zeros(4))


def test_fitting_again_starts_from_the_source_and_the_seed_decides():
    models, data = make_checkpoints(build_mlp()), torch.randn(300, 4)
    first = fit_adapter(models, data, steps=3)
    assert has_same_weights(fit_adapter(models, data + 5, steps=3).fit(data).model, first.model)
    assert not has_same_weights(fit_adapter(models, data, steps=3, seed=1).model, first.model)


def test_samples_of_different_lengths_share_a_step_by_their_number():
    models = make_checkpoints(Recurrent().double())
    short, long = torch.randn(5, 3, 4), torch.randn(15, 6, 4)
    settings = replace(PRESETS["unrega"], steps=1)
    mixed, *apart = (
        fit_adapter(models, data, settings).report.history["loss"][0] for data in ([short, long], short, long)
    )
    assert mixed == pytest.approx(0.25 * apart[0] + 0.75 * apart[1])


def test_half_precision_gathers_small_steps_in_float32():
    model = nn.Linear(1, 1, bias=False)
    models = make_checkpoints(model, 2)
    for each, value in zip(models, (1.0, 1.5), strict=True):
        nn.init.constant_(each.half().weight, value)
    # One step is under half of float16's spacing at 1.
    adapter = fit_adapter(models, torch.ones(4, 1), "unrega-released", lr=2e-4)
    assert adapter.members[0].weight.item() == pytest.approx(1.01, abs=1e-3)


def test_enhancer_is_frozen_and_runs_before_fitting_and_prediction():
    models, image, pose = make_checkpoints(TwoInputs()), make_images(), make_rows()[:, :2]
    enhancer = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
    whole_batch = UnReGA(batch_size=len(image), steps=3, lr=1e-3)
    adapter = fit_adapter(models, (image, pose), whole_batch, enhancer=enhancer)
    assert enhancer.training
    assert has_same_weights(adapter.pipeline.enhancer, enhancer)

    enhanced = enhancer.eval()(image).detach()
    by_steps = fit_adapter(models, (enhanced, pose), whole_batch)
    torch.testing.assert_close(
        adapter.predict((image, pose), return_std=True), by_steps.predict((enhanced, pose), return_std=True)
    )
    torch.testing.assert_close(adapter.pipeline(image, pose=pose), adapter.predict((image, pose)))


@pytest.mark.parametrize("progress", [True, False])
def test_progress_is_shown_when_asked(progress, capsys):
    fit_adapter(make_checkpoints(build_mlp()), make_rows(), steps=2, progress=progress)
    printed = capsys.readouterr()
    assert ("2/2" in printed.err, printed.out) == (progress, "")
