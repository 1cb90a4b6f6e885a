"""train_source: its result, its labels and its errors."""

import copy
import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from gazeadapt import CheckpointEnsemble, SourceFreeAdapter, evaluate, export, load_model, train_source
from gazeadapt._data.batches import Inputs
from gazeadapt._torch.layout import LayoutSelector
from gazeadapt._training import trainer
from gazeadapt.datasets import cheap_camera, render_eyes
from gazeadapt.errors import DivergenceError, LimitError, ModelError
from gazeadapt.gaze import angular_error
from tests.helpers.models import (
    CASES,
    TwoInputs,
    build_cnn,
    build_mlp,
    copy_state,
    has_same_weights,
    make_checkpoints,
    make_images,
    make_rows,
)
from tests.helpers.training import interrupt_at, train


def test_result_equals_the_last_epochs_of_a_plain_loop():
    model, batches = build_mlp(), list(zip(make_rows().split(8), make_rows()[:, :2].split(8), strict=True))
    before, plain, epochs = copy_state(model), copy.deepcopy(model), []
    optimizer = torch.optim.Adam(plain.parameters(), 1e-4)
    for _ in range(40):
        total = 0
        for x, y in batches:
            optimizer.zero_grad()
            (loss := (plain(x) - y).abs().mean()).backward()
            optimizer.step()
            total += loss.item() * len(x)
        epochs.append((copy_state(plain), total / 21, (plain(x) - y).abs().mean().item()))

    ensemble = train_source(model, batches, validation=(x, y), progress=False, device="cpu")
    torch.testing.assert_close([copy_state(member) for member in ensemble], [weights for weights, *_ in epochs[-10:]])
    expected = [{"step": 3 * n, "loss": loss, "validation": held} for n, (_, loss, held) in enumerate(epochs, 1)]
    assert ensemble.history == [pytest.approx(row, rel=1e-4) for row in expected]
    assert has_same_weights(model, before)


class FeatureMap(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.layers, self.head = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4)), nn.Linear(144, 2)
        self.flatten = flatten

    def forward(self, x):
        return self.head(self.flatten(self, self.layers(x)))


FLATTENINGS = {
    "reshape": (True, lambda model, x: x.flatten(1)),
    "view": (False, lambda model, x: x.view(len(x), -1)),
    "view in train mode": (False, lambda model, x: x.view(len(x), -1) if model.training else x.flatten(1)),
    "strides": (False, lambda model, x: x.as_strided((len(x), 144), (144, 1))),
}


@pytest.mark.parametrize(("is_converted", "flatten"), FLATTENINGS.values(), ids=FLATTENINGS)
def test_channels_last_training_equals_contiguous(is_converted, flatten, device, monkeypatch):
    model, data = FeatureMap(flatten).double(), (make_images(), make_rows()[:, :2])
    converted = LayoutSelector(model, None)(Inputs(data[:1], {})).args[0]
    assert converted.is_contiguous(memory_format=torch.channels_last) == is_converted
    actual = train(model, data, device=device)
    monkeypatch.setattr(LayoutSelector, "__call__", lambda self, inputs: inputs)
    torch.testing.assert_close(copy_state(actual), copy_state(train(model, data, device=device)))


def test_gathered_tensor_dataset_equals_collated_samples():
    dataset = Subset(Subset(TensorDataset(make_rows(), make_rows()[:, :2]), range(20, 0, -1)), torch.arange(3, 18))
    loaders = (DataLoader(samples, 4, shuffle=True) for samples in (dataset, list(dataset)))
    assert has_same_weights(*(train(build_mlp, loader) for loader in loaders))


def test_profile_adapts_a_group_norm_network(device, tmp_path):
    def build_network():
        model = nn.Sequential()
        for before, after, stride in [(3, 8, 2), (8, 16, 2), (16, 16, 1)]:
            model.extend([nn.Conv2d(before, after, 3, stride, 1), nn.GroupNorm(2, after), nn.ReLU()])
        return model.extend([nn.AdaptiveAvgPool2d((3, 5)), nn.Flatten(), nn.Linear(240, 2)])

    trained = train(build_network, render_eyes(1500), steps=400, keep=3, lr=2e-3, batch_size=32, device=device)
    trained.save_pretrained(tmp_path)
    loaded = CheckpointEnsemble.from_pretrained(tmp_path, build_network, device=device)
    assert loaded.history == trained.history
    eyes, gaze = render_eyes(300, seed=1)
    assert angular_error(loaded.predict(eyes), gaze).mean() < 4
    adapter = SourceFreeAdapter(loaded).fit(cheap_camera(eyes))
    before, after = (angular_error(model.predict(cheap_camera(eyes)), gaze).mean() for model in (loaded, adapter))
    assert after < 0.9 * before


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_any_model_trains(case, device):
    model, batch = case.build(), case.batch()
    shape = CheckpointEnsemble(model, **case.options).predict(batch).shape[1:]

    def make_label(batch):
        first = next(iter(batch.values())) if isinstance(batch, dict) else batch[0] if type(batch) is tuple else batch
        return torch.ones(len(first), *shape)

    trained = train(model, batch, batch_size=10, label_fn=make_label, device=device, **case.options)[-1]
    assert type(trained) is type(model)
    assert not has_same_weights(trained, model)
    for ours, theirs in zip(trained.parameters(), model.parameters(), strict=True):
        assert ours.dtype == theirs.dtype
        assert theirs.requires_grad or torch.equal(ours.cpu(), theirs)


LABEL_FORMS = {
    "mapping": (lambda x, y: {"input": x, "id": -y, "label": y}, {}),
    "gaze": (lambda x, y: {"input": x, "head": -y, "gaze": y}, {}),
    "mapping and label": (lambda x, y: ({"input": x}, y), {}),
    "more items": (lambda x, y: [x, y, torch.arange(21)], {}),
    "arrays": (lambda x, y: (x.numpy(), y.double().numpy()), {}),
    "flat label": (lambda x, y: (x, y[:, 0]), {}),
    "input_fn": (lambda x, y: (-x, y), {"input_fn": lambda batch: -batch[0]}),
    "label_fn": (lambda x, y: {"input": x, "price": y}, {"label_fn": lambda batch: batch["price"]}),
}


@pytest.mark.parametrize(("form", "options"), LABEL_FORMS.values(), ids=LABEL_FORMS)
def test_label_is_found(form, options):
    model, x, y = build_mlp(1), make_rows(), make_rows()[:, :1]
    assert has_same_weights(train(model, [form(x, y)], **options), train(model, [(x, y)]))


def test_label_follows_all_inputs():
    model, batch = TwoInputs(), (make_images(), make_rows()[:, :2], torch.full((21, 2), 100.0))
    assert train(model, [batch]).history[0]["loss"] == pytest.approx(100, abs=2)


@pytest.mark.parametrize("wrap", [tuple, lambda tensors: TensorDataset(*tensors)], ids=["tensors", "data set"])
@pytest.mark.parametrize(("batch_size", "sizes"), [(10, [10, 9, 2]), (2, [2] * 11), (1, [1] * 21)])
def test_bare_data_is_shuffled_without_a_last_batch_of_one(wrap, batch_size, sizes):
    batches, model = [], nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1))
    model.register_forward_pre_hook(lambda layer, args: batches.append(args[0][:, 0]) if layer.training else None)
    train(model, wrap([torch.arange(21.0)[:, None]] * 2), epochs=2, batch_size=batch_size)
    assert [len(batch) for batch in batches] == sizes * 2
    first, second = (epoch.tolist() for epoch in torch.cat(batches).chunk(2))
    assert set(first) == set(second) == set(range(21))
    assert sorted(first) != first != second


def test_checkpoints_are_merged_and_pass_on_their_options():
    ensemble = CheckpointEnsemble(make_checkpoints(build_mlp()), output_fn=torch.neg)
    data = make_rows(), make_rows()[:, :2]
    assert has_same_weights(train(ensemble, data), train(ensemble.merge(), data, output_fn=torch.neg))


def test_validation_tensors_are_split_into_batches():
    model, sizes, data = build_mlp(), [], (torch.randn(129, 4), torch.randn(129, 2))
    model.register_forward_pre_hook(lambda layer, args: sizes.append(len(args[0])))
    trained = train(model, data, epochs=1, batch_size=43, validation=data)
    assert max(sizes) <= 64
    assert trained.history[0]["validation"] == pytest.approx((trained(data[0]) - data[1]).abs().mean().item())


def test_unsupported_model_raises_before_training():
    model = nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 2))
    with pytest.raises(ModelError, match="no running statistics"):
        train(model, (pytest.fail("the data was read") for _ in range(1)), steps=1)


class Endless:
    def __iter__(self):
        return itertools.repeat((make_rows(), make_rows()[:, :2]))


def test_endless_loader_by_epochs_reaches_the_limit(monkeypatch):
    monkeypatch.setattr(trainer, "MAX_EPOCH_BATCHES", 4)
    with pytest.raises(LimitError, match=r"4 batches in one epoch.*steps="):
        train(build_mlp, Endless())
    assert train(build_mlp, list(itertools.islice(Endless(), 5))).history[-1]["step"] == 15


class SquareRoot(nn.Module):
    """Its loss is finite, and its gradient is not."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return self.weight.sqrt() + x[:, :2]


@pytest.mark.parametrize("save_every", [0, 300])
def test_nan_weights_are_neither_returned_nor_saved(save_every, tmp_path):
    with pytest.raises(DivergenceError, match="weights became NaN"):
        train(SquareRoot(), (make_rows(), make_rows()[:, :2]), epochs=1, folder=tmp_path, save_every=save_every)
    assert not list(tmp_path.glob("*.state"))


def test_endless_generator_trains_by_steps():
    ensemble = train(build_mlp(), ((make_rows(), make_rows()[:, :2]) for _ in itertools.count()), steps=80, keep=4)
    assert (len(ensemble), [row["step"] for row in ensemble.history[-2:]]) == (4, [78, 80])


def test_training_through_an_enhancer_equals_training_on_enhanced_images():
    model, enhancer, x, y = build_cnn(), nn.Conv2d(3, 3, 1), make_images(), make_rows()[:, :2]
    through, direct = train(model, [(x, y)], enhancer=enhancer), train(model, [(enhancer(x).detach(), y)])
    assert has_same_weights(through, direct)
    torch.testing.assert_close(through.profile.moments, direct.profile.moments)
    assert enhancer.weight.grad is None
    for use in (SourceFreeAdapter, partial(evaluate, data=(x, y)), partial(export, path="unused.pt2", example=x)):
        with pytest.raises(ValueError, match="trained through an enhancer"):
            use(through)


def test_batch_norm_kept_in_eval_mode_is_unchanged():
    class FrozenStart(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    trained = train(FrozenStart(*build_cnn()), (make_images(), make_rows()[:, :2]))[-1]
    assert not trained[1].running_mean.any()
    assert trained[4].running_mean.all()


def test_profiling_failure_keeps_the_training(caplog):
    def limit_memory(layer, args):
        if len(args[0]) > 8:
            raise torch.OutOfMemoryError

    model = build_cnn()
    model.register_forward_pre_hook(limit_memory)
    assert len(train(model, (make_images(), make_rows()[:, :2]), batch_size=8)) == 3
    assert "without a source profile" in caplog.text


def test_reference_model_trains_and_reloads(tmp_path):
    eyes, gaze = render_eyes(8)
    trained = train(load_model("resnet18", pretrained=False), (eyes, gaze), epochs=1, lr=1e-4)
    adapter = SourceFreeAdapter(trained)
    adapter.save_pretrained(tmp_path)
    assert adapter.predict(eyes).any()
    assert torch.equal(SourceFreeAdapter.from_pretrained(tmp_path, device="cpu").predict(eyes), adapter.predict(eyes))


@pytest.mark.parametrize("has_outer_autocast", [False, True])
def test_mixed_precision_learns(has_outer_autocast, monkeypatch, device):
    monkeypatch.setattr(trainer, "MIXED_PRECISION_DEVICES", (device,))
    x = torch.randn(64, 4)
    with torch.autocast(device, enabled=has_outer_autocast):
        history = train(
            nn.Linear(4, 2), (x, 2 * x[:, :2]), steps=200, lr=2e-2, device=device, mixed_precision=True
        ).history
    assert history[-1]["loss"] < 0.05 * history[0]["loss"]


def test_mixed_precision_is_opt_in_and_resumes(monkeypatch, tmp_path):
    model, data, types = build_mlp(), [(make_rows(), make_rows()[:, :2])], set()
    model[0].register_forward_hook(lambda layer, args, output: types.add(output.dtype))
    exact = train(model, data)
    monkeypatch.setattr(trainer, "MIXED_PRECISION_DEVICES", ("cpu",))
    assert has_same_weights(train(model, data), exact)
    assert types == {torch.float32}
    mixed = train(model, data, mixed_precision=True)
    assert torch.float16 in types
    torch.testing.assert_close(mixed.predict(data), exact.predict(data), atol=0.05, rtol=0)
    interrupt_at(3, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train(model, data, folder=tmp_path, mixed_precision=True)
    assert has_same_weights(train(model, data, folder=tmp_path, mixed_precision=True), mixed)


def make_nan_data():
    labels = make_rows()[:, :2]
    labels[3] = torch.nan
    return make_rows(), labels


INVALID_CALLS = {
    "Expected one label": lambda: train(build_mlp, make_rows()),
    "has none, or several.*label_fn": lambda: train(build_mlp, {"input": make_rows(), "pose": make_rows()[:, :2]}),
    r"\[21, 2\] and the label float32 \[21, 1\]": lambda: train(build_mlp, (make_rows(), make_rows()[:, :1])),
    r"\[21, 2\], float32 \[21, 2\]\) has none, or several": lambda: train(
        build_mlp, (make_rows(), *[make_rows()[:, :2]] * 2)
    ),
    "in radians, and a label is 25": lambda: train(
        load_model("resnet18", pretrained=False), (make_images(), torch.full((21, 2), 25))
    ),
    "label is list": lambda: train(build_mlp, [(make_rows(), ["left"] * 21)]),
    "NaN or infinite by step 1": lambda: train(build_mlp, make_nan_data()),
    "data is empty": lambda: train(build_mlp, []),
    "gave no samples": lambda: train(build_mlp, DataLoader(TensorDataset(*make_nan_data()), 64, drop_last=True)),
    "The data is empty": lambda: train(build_mlp, make_nan_data(), validation=[]),
    "only once, not for 3 epochs": lambda: train(build_mlp, iter([make_nan_data()])),
    "ended after 2 batches": lambda: train(build_mlp, iter([(make_rows(), make_rows()[:, :2])] * 2), steps=5),
    "Every parameter is frozen": lambda: train(build_mlp().requires_grad_(False), make_nan_data()),
    "no gradient": lambda: train(build_mlp, make_nan_data(), output_fn=torch.Tensor.detach),
    "epochs must be": lambda: train(build_mlp, make_nan_data(), epochs=0),
    "keep must be": lambda: train(build_mlp, make_nan_data(), keep=0),
}


@pytest.mark.parametrize(("message", "call"), INVALID_CALLS.items(), ids=INVALID_CALLS)
def test_invalid_call_raises(message, call):
    with pytest.raises(ValueError, match=message):
        call()
