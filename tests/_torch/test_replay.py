"""A replayed program equals the plain call, and is not used where Python could compute something else."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from gazeadapt import SourceFreeAdapter, load_model
from gazeadapt._torch.replay import Program, record_program
from gazeadapt.errors import BatchError, ModelError
from tests.helpers.models import CASES, Transformer, TwoInputs, build_cnn, build_mlp

WARM_UP_CALLS = 20
SCALE, SETTINGS, OFFSET = 2, SimpleNamespace(scale=2), torch.ones(())


@pytest.fixture
def replays(monkeypatch):
    """For each replay, whether its guards held."""
    outcomes, call = [], Program.__call__

    def record_outcome(program, tensors):
        outcomes.append((results := call(program, tensors)) is not None)
        return results

    monkeypatch.setattr(Program, "__call__", record_outcome)
    return outcomes


def create_warm_adapter(model, make_batch, **options):
    adapter = SourceFreeAdapter(model.eval(), **{"device": "cpu"} | options)
    for _ in range(WARM_UP_CALLS):
        adapter.predict(make_batch())
    return adapter


def build_normalized_mlp():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.SiLU(), nn.Linear(8, 4), nn.BatchNorm1d(4))
    model(3 * torch.randn(8, 4) + 1)
    return model


MODELS = {
    "cnn": (build_cnn, lambda: (torch.rand(1, 3, 8, 8),)),
    "linear layers with batch norms": (build_normalized_mlp, lambda: (torch.randn(3, 4),)),
    "batch norm over a sequence's positions": (lambda: build_normalized_mlp()[3:], lambda: (torch.randn(3, 4, 8),)),
    "two inputs": (TwoInputs, lambda: (torch.rand(2, 3, 8, 8), torch.rand(2, 2))),
    "transformer": (Transformer, lambda: (torch.randint(10, (2, 6)),)),
}


@pytest.mark.parametrize(("build", "make_batch"), MODELS.values(), ids=MODELS)
def test_replay_equals_plain(build, make_batch, device, replays):
    adapter, batch = create_warm_adapter(model := build(), make_batch, device=device), make_batch()
    tolerance = 1e-5 if device == "cpu" else 5e-3
    actual = adapter.predict(batch if len(batch) > 1 else batch[0])
    adapter.predict(make_batch())  # must not overwrite the earlier result
    torch.testing.assert_close(actual, model(*batch).detach(), atol=tolerance, rtol=tolerance)
    assert not actual.requires_grad
    assert replays[-2:] == [True, True]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_any_model_predicts_the_same_after_warm_up(case):
    adapter, batch = create_warm_adapter(model := case.build(), case.batch, **case.options), case.batch()
    expected = SourceFreeAdapter(model, device="cpu", **case.options).predict(batch)
    torch.testing.assert_close(adapter.predict(batch), expected)


def test_replay_checks_its_inputs(replays):
    adapter = create_warm_adapter(
        nn.Embedding.from_pretrained(torch.tensor([[1], [torch.nan]])), lambda: torch.zeros(1).long()
    )
    with pytest.raises(ValueError, match="NaN"):
        adapter.predict(torch.tensor([1]))
    assert replays == [True]
    with pytest.raises(ModelError, match="IndexError"):
        adapter.predict(torch.tensor([2]))


def test_replay_keeps_range_check_of_reference_model(replays):
    model = load_model("resnet18", pretrained=False)
    model.network.fc.reset_parameters()
    adapter = create_warm_adapter(model, lambda: torch.rand(1, 3, 8, 8))
    adapter.predict(torch.rand(1, 3, 8, 8))
    with pytest.raises(ValueError, match="Divide by 255"):
        adapter.predict(255 * torch.rand(1, 3, 8, 8))
    assert replays == [True, False]


def test_replay_is_not_used_under_autocast_or_for_other_shapes(replays):
    adapter, rows = create_warm_adapter(model := build_mlp(), lambda: torch.randn(2, 4)), torch.randn(2, 4)
    torch.testing.assert_close(adapter.predict(rows[:1]), model(rows[:1]))
    with torch.autocast("cpu"):
        torch.testing.assert_close(adapter.predict(rows), model(rows).float())
    assert not replays
    torch.testing.assert_close(copy.deepcopy(adapter).predict(rows), adapter.predict(rows))
    with pytest.raises(BatchError, match="NaN"):
        adapter.predict(rows * torch.nan)


class Scaled(nn.Module):
    def __init__(self, settings=None):
        super().__init__()
        self.settings = settings

    def forward(self, x):
        return x * (self.settings[0] if self.settings else self).scale


@pytest.mark.parametrize("owner", ["model", "base class", "helper object", "helper class"])
def test_changed_class_attribute_takes_effect(owner):
    base = type("Base", (Scaled if owner in ("model", "base class") else object,), {"scale": 2})
    model = {
        "model": base,
        "base class": type("Derived", (base,), {}),
        "helper object": lambda: Scaled([base()]),
        "helper class": lambda: Scaled([base]),
    }[owner]()
    adapter = create_warm_adapter(model, lambda: torch.randn(1, 2))
    base.scale = 3
    assert adapter.predict(torch.ones(1, 2)).tolist() == [[3, 3]]


def scale_by_global(x):
    return x * SCALE


def test_changed_global_fails_guard(monkeypatch):
    x = torch.ones(2)
    _, program = record_program(lambda x: [scale_by_global(x)], [x], [])
    assert program([3 * x])[0].tolist() == [6, 6]
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert program([x]) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * len(torch.where(x > 0)[0]),
        lambda x: x * (x > 0).tolist()[0],
    ],
    ids=["branch", "data-dependent shape", "list"],
)
def test_value_read_by_python_fails_guard(function):
    x = torch.ones(2)
    _, program = record_program(lambda x, function=function: [function(x)], [x], [])
    torch.testing.assert_close(program([2 * x]), [function(2 * x)])
    assert program([-x]) is None


def test_containers_keywords_and_slices_are_replayed():
    def function(x):
        first, second = x.chunk(2)
        joined = torch.cat(tensors=[second, first.add_(1)]).clamp(min=x.mean())
        return [joined[: x.argmax()], joined.max(0).values]

    _, program = record_program(function, [torch.arange(4.0)], [])
    x = torch.tensor([1.0, 2, 9, 4])
    torch.testing.assert_close(program([x.clone()]), function(x))


class Scaler:
    scale = 2

    def __call__(self, x):
        return x * self.scale


def count_calls(x, counts=[0]):  # noqa: B006
    counts[0] += 1
    return x * counts[0]


UNREPLAYABLE = {
    "global object": lambda x: x * SETTINGS.scale,
    "global tensor": lambda x: x + OFFSET,
    "closure": (lambda scale: lambda x: x * scale)(2),
    "object outside the model": Scaler(),
    "stored state": count_calls,
    "Python's RNG": lambda x: x * random.random(),
    "torch's RNG": lambda x: x + 0 * torch.rand(1),
    "float": lambda x: x * x.sum().item(),
    "NumPy": lambda x: torch.from_numpy(x.numpy() + 1),
    "autocast": torch.autocast("cpu")(lambda x: x[None] @ x[:, None]),
}


@pytest.mark.parametrize("function", UNREPLAYABLE.values(), ids=UNREPLAYABLE)
def test_impure_function_is_not_recorded(function):
    assert record_program(lambda x, function=function: [function(x)], [torch.ones(2)], [])[1] is None


def test_one_tensor_in_two_arguments_is_not_recorded():
    assert record_program(lambda x, y: [x - y], [x := torch.ones(2), x], [])[1] is None
