import itertools
import math
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gazeadapt import CheckpointEnsemble, SourceFreeAdapter, load_model, train_source
from gazeadapt._data.batches import Record
from gazeadapt.errors import LimitError
from gazeadapt.reporting import evaluate, predictions
from gazeadapt.reporting.intervals import compute_margin
from tests.helpers.models import CASES, TwoInputs, build_cnn, build_mlp, copy_state, has_same_weights, make_checkpoints

ECHO = nn.Identity()


def make_angles(count=60):
    return torch.rand(count, 2) - 0.5


def test_each_metric_matches_a_hand_worked_value(device):
    predicted, label = torch.tensor([[0.0, 0.3], [0.0, 0.0]]), torch.tensor([[0.0, 0.0], [0.3, 0.4]])
    expected = {
        "gaze": ("angular", math.degrees(0.3 + math.acos(math.cos(0.3) * math.cos(0.4))) / 2),
        "point": ("distance", (0.3 + 0.5) / 2),
        "label": ("absolute", (0.3 + 0.7) / 4),
    }
    for key, (metric, error) in expected.items():
        batch = Record(image=predicted, **{key: label})
        results = [
            evaluate(nn.Linear(2, 2), batch, output_fn=lambda y: predicted.to(y), device=device),
            evaluate(ECHO, (predicted, label), metric=metric),
            evaluate(ECHO, batch, label_fn=lambda batch, key=key: batch[key]),
        ]
        assert [(each.metric, each.error) for each in results] == [(metric, pytest.approx(error))] * 3


def test_two_outputs_are_gaze_only_when_declared():
    assert evaluate(ECHO, (make_angles(), make_angles())).metric == "absolute"
    model = load_model("resnet18", pretrained=False)
    nn.init.normal_(model.network.fc.weight, std=0.01)
    images = torch.rand(2, 3, 32, 32)
    assert evaluate(model, (images, make_angles(2))).metric == "angular"
    assert evaluate(model, Record(image=images, point=make_angles(2))).metric == "distance"
    assert evaluate(model, (images, make_angles(2)), output_fn=torch.exp).metric == "absolute"


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("lightning", "hugging face")])
def test_any_model_and_batch_gives_the_plain_error(name):
    case = CASES[name]
    model, batch = case.build().eval(), case.batch()
    label = case.call(model, batch).detach() + 0.5
    for subject, options in [(model, case.options), (SourceFreeAdapter(model, **case.options), {})]:
        assert evaluate(subject, batch, label_fn=lambda _: label, **options).error == pytest.approx(0.5, abs=0.02)


def test_shuffling_generators_and_reused_buffers_keep_the_pairs():
    label = make_angles()
    data = TensorDataset(label + 0.1 * make_angles(), label)

    def reuse_buffers():
        buffers = torch.empty(6, 2), torch.empty(6, 2)
        for batch in DataLoader(data, 6):
            yield tuple(buffer.copy_(each) for buffer, each in zip(buffers, batch, strict=True))

    adapter = SourceFreeAdapter(ECHO)
    expected = evaluate(adapter, data.tensors)
    assert expected.error < 0.05
    for loader in (DataLoader(data, 7, shuffle=True), reuse_buffers(), data, DataLoader(data, 59)):
        result = evaluate(adapter, loader)
        assert [result.error, result.before, *result.interval] == pytest.approx(
            [expected.error, expected.before, *expected.interval]
        )


def test_inputs_are_not_held():
    references = []

    def generate_batches():
        for _ in range(10):
            assert sum(each() is not None for each in references) <= 2
            images = torch.rand(4, 3, 8, 8)
            references.append(weakref.ref(images.untyped_storage()))
            yield images, images[:, 0, 0, :2]

    assert evaluate(SourceFreeAdapter(build_cnn()), generate_batches()).samples == 40


def test_input_fn_that_works_in_place_acts_once():
    adapter = SourceFreeAdapter(ECHO, input_fn=lambda batch: batch.pop("x").div_(2))
    label = make_angles()
    result = evaluate(adapter, [{"x": 2 * label, "label": label}])
    assert result.error == result.before == 0


def test_anything_with_predict_and_input_fn_is_evaluated():
    class Doubler:
        input_fn = None

        def predict(self, batch):
            return 2 * batch[0]

    label = make_angles()
    result = evaluate(Doubler(), DataLoader(TensorDataset(label / 2, label), 8, shuffle=True))
    assert (result.error, result.before, result.people) == (0, None, {})


def test_model_and_rng_state_are_not_modified():
    model, loader = build_cnn(), DataLoader(TensorDataset(torch.rand(9, 3, 8, 8), make_angles(9)), 4, shuffle=True)
    weights, generator, python = copy_state(model), torch.get_rng_state(), random.getstate()
    evaluate(model, loader)
    assert model.training and has_same_weights(model, weights)
    assert torch.equal(generator, torch.get_rng_state()) and python == random.getstate()


def test_records_are_scored_by_person():
    model, offsets = TwoInputs().eval(), {"p1": 0.1, "p2": 0.2, "p3": 0.6}
    samples = []
    for person in ["p2", "p1", "p3", "p1"] * 3:
        image, head = torch.rand(3, 8, 8), make_angles(1)[0]
        point = model(image[None], head[None])[0].detach() + torch.tensor([offsets[person], 0])
        samples.append(Record(image=image, head=head, point=point, person=person, name="a.png"))
    result = evaluate(model, DataLoader(samples, 5, shuffle=True), input_fn=lambda b: (b["image"], b["head"]))
    assert {name: score.error for name, score in result.people.items()} == pytest.approx(offsets, abs=1e-5)
    assert [score.samples for score in result.people.values()] == [6, 3, 3]
    assert result.error == pytest.approx(0.25, abs=1e-5)
    assert str(result).splitlines()[-1].split() == ["p3", "3", "0.600", "0.600", "to", "0.600"]


def test_more_samples_of_the_same_people_do_not_narrow_the_interval():
    def measure_width(copies, named=True):
        person = torch.arange(5).repeat(copies)
        batch = Record(image=10.0 + person, label=torch.zeros(len(person)), **{"person": person} if named else {})
        low, high = evaluate(ECHO, batch).interval
        return high - low

    assert (
        measure_width(200) == pytest.approx(measure_width(1)) == pytest.approx(2 * 2.776 * math.sqrt(2.5 / 5), rel=0.06)
    )
    assert measure_width(200, named=False) == pytest.approx(2 * 1.96 * math.sqrt(2 / 1000), rel=0.1)


@pytest.mark.parametrize("people", [2, 4, 15])
def test_interval_has_95_percent_coverage(people):
    means = np.random.default_rng(0).normal(size=(600, people))
    is_covered = [abs(each.mean()) < compute_margin(each, np.ones(people), seed) for seed, each in enumerate(means)]
    assert 0.92 < np.mean(is_covered) < 0.98


def test_one_sample_has_no_interval():
    result = evaluate(ECHO, (make_angles(1), make_angles(1)))
    assert result.interval == (0, math.inf) and "unknown" in str(result)


def test_adapter_is_compared_with_itself_before_the_fit(device):
    x, label = torch.randn(200, 4), 10 + torch.randn(200, 2)
    adapter = SourceFreeAdapter(
        make_checkpoints(build_mlp(), noise=0.1), "unrega", nn.Tanh(), steps=3, lr=0.01, device=device
    )
    before = (adapter.predict(x) - label).abs().mean(1)
    change = (adapter.fit(x).predict(x) - label).abs().mean(1) - before
    result = evaluate(adapter, (x, label))
    assert (result.before, result.change) == pytest.approx((before.mean().item(), change.mean().item()), abs=1e-5)
    assert result.change_interval[1] - result.change == pytest.approx(1.97 * change.std().item() / 200**0.5, rel=0.1)
    assert result.change_interval[1] - result.change < (result.interval[1] - result.error) / 10


@pytest.mark.parametrize(
    "members", [lambda: make_checkpoints(build_mlp(), noise=0.1), lambda: [build_mlp(), build_mlp(), build_mlp()]]
)
def test_skipped_fit_has_zero_change(members):
    x = torch.randn(30, 4)
    result = evaluate(SourceFreeAdapter(members()).fit(x), (x, make_angles(30)))
    assert (result.change, result.change_interval) == (0, (0, 0))


@pytest.mark.parametrize(
    ("order", "signs", "remedy"),
    [([1, 0], [1, 1], "yaw, pitch"), ([0, 1], [1, -1], "pitch, -yaw"), ([1, 0], [-1, 1], "yaw, -pitch")],
)
def test_another_label_convention_is_named(order, signs, remedy):
    truth = make_angles()
    result = evaluate(ECHO, Record(image=truth + 0.3 * make_angles(), gaze=truth[:, order] * torch.tensor(signs)))
    assert f"changed to ({remedy})" in str(result)


def test_convention_note_has_no_false_positives():
    for _ in range(20):
        truth = make_angles(20)
        for predicted, label in [
            (truth + 0.3 * make_angles(20), truth),
            (make_angles(20), truth),
            (0 * truth - 1, truth + 1),
        ]:
            assert not evaluate(ECHO, Record(image=predicted, gaze=label)).notes


def test_calibration_to_other_units_has_no_error_before():
    x = make_angles()
    offset = evaluate(SourceFreeAdapter(ECHO).calibrate((x, x + 0.1)), (x, x + 0.1))
    assert (offset.before, offset.error) == pytest.approx((0.1, 0), abs=1e-3)
    screen = Record(image=x, point=500 + 900 * x.flip(1))
    result = evaluate(SourceFreeAdapter(ECHO).calibrate(screen), screen)
    assert result.before is None and result.error < 5


def test_outlier_predictions_count_as_errors():
    predicted, label = torch.zeros(60, 2), torch.zeros(60, 2)
    predicted[0, 1] = 3 * math.pi
    assert evaluate(ECHO, Record(image=predicted, gaze=label)).error == pytest.approx(3)


def test_training_finds_a_screen_point():
    x, point = torch.randn(20, 4), make_angles(20)
    model = build_mlp()
    by_key, by_position = (
        train_source(model, data, 1, progress=False) for data in (Record(image=x, point=point), (x, point))
    )
    assert has_same_weights(by_key, by_position) and not has_same_weights(by_key[0], model)


def test_person_name_cannot_imitate_another_row():
    batch = {"input": make_angles(3), "label": make_angles(3), "person": ["all", "a\nall  0.00", "é b"]}
    names = [line.split("  ")[0] for line in str(evaluate(ECHO, batch)).splitlines()[2:]]
    assert names == ["all", "'a\\nall", "'all'", "é b"]


def test_mapping_reads_generator_once_and_prints_one_table():
    x, label = torch.randn(40, 4), make_angles(40)
    models = {
        "mutating": SourceFreeAdapter(build_mlp(), input_fn=lambda batch: batch.pop("input").mul_(2)),
        "module": build_mlp(),
        "adapted": SourceFreeAdapter(make_checkpoints(build_mlp()), "unrega", steps=2, progress=False).fit(x),
    }

    def generate_batches():
        return ({"input": a.clone(), "label": b} for a, b in zip(x.split(8), label.split(8), strict=True))

    results = evaluate(models, generate_batches())
    assert results == {name: evaluate(model, generate_batches()) for name, model in models.items()}
    assert [line.split()[0] for line in str(results).splitlines()[1:]] == ["model", *models]
    assert float(str(results).splitlines()[3].split()[2]) == pytest.approx(results["module"].error, abs=0.01)


def test_input_fn_runs_once_for_each_batch():
    calls = []
    adapter = SourceFreeAdapter(ECHO, input_fn=lambda batch: calls.append(1) or batch[0])
    evaluate(adapter, [(make_angles(), make_angles())] * 3)
    assert len(calls) == 3


def test_rmse_and_callable_metrics_agree():
    batch = torch.randn(400, 2), torch.zeros(400, 2)
    rmse = evaluate(ECHO, batch, metric="rmse")
    scalar = evaluate(ECHO, batch, metric=lambda a, b: nn.functional.mse_loss(a, b).sqrt())
    assert rmse.error == pytest.approx(batch[0].square().mean().sqrt().item()) == pytest.approx(scalar.error)
    for result in (rmse, scalar):  # the RMS of n standard normal values has a standard error of 1 / sqrt(2 n)
        assert result.interval[1] - result.error == pytest.approx(1.96 / 1600**0.5, rel=0.25)
    per_sample = evaluate(ECHO, batch, metric=lambda a, b: (a - b).abs())
    assert per_sample.interval == evaluate(ECHO, batch).interval
    assert evaluate(SourceFreeAdapter(ECHO), batch, metric=nn.functional.l1_loss).change_interval == (0, 0)


def test_endless_loader_reaches_limit(monkeypatch):
    monkeypatch.setattr(predictions, "MAX_RESULT_BYTES", 10_000)
    batch = make_angles(), make_angles()
    with pytest.raises(LimitError, match="stream"):
        evaluate(ECHO, itertools.repeat(batch))
    assert evaluate(ECHO, [batch] * 30).samples == 1800


INVALID_CALLS = {
    "labels reach .* radians.*label_fn": lambda: evaluate(
        ECHO, Record(image=make_angles(), gaze=make_angles().rad2deg())
    ),
    "predictions reach .*output_fn": lambda: evaluate(ECHO, Record(image=make_angles().rad2deg(), gaze=make_angles())),
    r"needs \(pitch, yaw\)": lambda: evaluate(ECHO, Record(image=torch.ones(4, 3), gaze=torch.ones(4, 3))),
    "labels are NaN": lambda: evaluate(ECHO, (make_angles(), make_angles() * torch.nan)),
    "shapes must agree": lambda: evaluate(ECHO, (make_angles(), make_angles()[:, 0])),
    "Expected one label": lambda: evaluate(ECHO, make_angles()),
    "a row for each": lambda: evaluate(ECHO, (make_angles(), make_angles()), metric=lambda a, b: (a - b).mean(0)),
    "mapping of models is empty": lambda: evaluate({}, (make_angles(), make_angles())),
    "data is empty": lambda: evaluate(ECHO, iter([])),
    "metric must be one of": lambda: evaluate(ECHO, (make_angles(), make_angles()), metric="mae"),
    "keeps its own device": lambda: evaluate(SourceFreeAdapter(ECHO), (make_angles(), make_angles()), device="cpu"),
    "one entry for each": lambda: evaluate(ECHO, Record(image=make_angles(), gaze=make_angles(), person=["a", "b"])),
    "different shapes": lambda: evaluate(ECHO, [(torch.ones(2, width),) * 2 for width in (2, 3)]),
    "needs 1 or more checkpoints": lambda: evaluate(CheckpointEnsemble(), (make_angles(), make_angles())),
}


@pytest.mark.parametrize(("message", "call"), INVALID_CALLS.items(), ids=INVALID_CALLS)
def test_invalid_input_raises(message, call):
    with pytest.raises(ValueError, match=message):
        call()
