"""The contract of the ensemble and the adapter, on every kind of model."""

import copy
import random
from functools import partial
from types import MethodType

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gazeadapt import CheckpointEnsemble, SourceFreeAdapter
from tests.helpers.models import (
    CASES,
    Head,
    build_cnn,
    build_mlp,
    copy_state,
    has_same_weights,
    make_checkpoints,
    make_images,
    make_rows,
)
from tests.helpers.state import snapshot_module, snapshot_rngs


def create_ensemble(models, data, **options):
    return CheckpointEnsemble(models, progress=False, **options)


def fit_adapter(models, data, method, **options):
    return SourceFreeAdapter(models, method, progress=False, steps=2, lr=1e-3, **options).fit(data)


SUBJECTS = {
    "ensemble": create_ensemble,
    "auto": partial(fit_adapter, method="auto"),
    "unrega": partial(fit_adapter, method="unrega"),
    "unrega-released": partial(fit_adapter, method="unrega-released"),
}
subjects = pytest.mark.parametrize("make", SUBJECTS.values(), ids=SUBJECTS)


def get_plain_module(subject):
    return subject.merge() if isinstance(subject, CheckpointEnsemble) else subject.model


@subjects
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_any_model_predicts_merges_and_reloads(make, case, device, tmp_path):
    models, batch = make_checkpoints(case.build()), case.batch()
    before, batch_before = [snapshot_module(model) for model in models], copy.deepcopy(batch)
    subject = make(models, batch, device=device, **case.options)
    predicted, spread = subject.predict(batch, return_std=True)

    assert [snapshot_module(model) for model in models] == before
    assert not isinstance(batch, torch.Tensor) or torch.equal(batch, batch_before)
    plain = get_plain_module(subject)
    assert type(plain) is type(models[0])
    assert not any(layer.training for layer in plain.modules())
    assert {key: value.dtype for key, value in copy_state(plain).items()} == {
        key: value.dtype for key, value in copy_state(models[0]).items()
    }
    assert [weight.requires_grad for weight in plain.parameters()] == [
        weight.requires_grad for weight in models[0].parameters()
    ]
    for actual, original in zip(plain.parameters(), models[0].parameters(), strict=True):
        assert original.requires_grad or torch.equal(actual.cpu(), original)

    members = subject if isinstance(subject, CheckpointEnsemble) else subject.members
    with torch.no_grad():
        outputs = torch.stack([case.call(copy.deepcopy(member).cpu(), batch) for member in members])
        expected = outputs.mean(0) if members is subject else case.call(copy.deepcopy(plain).cpu(), batch)
    tolerance = case.tolerance if device == "cpu" else max(case.tolerance, 2e-3)  # cuDNN may use TF32
    close = partial(torch.testing.assert_close, atol=tolerance, rtol=tolerance)
    close(predicted, expected)
    close(spread, outputs.std(0))

    subject.save_pretrained(tmp_path)
    template = case.build()
    untouched = copy_state(template)
    loaded = type(subject).from_pretrained(tmp_path, template, device=device, **case.options)
    torch.testing.assert_close(loaded.predict(batch, return_std=True), (predicted, spread), atol=0, rtol=0)
    assert has_same_weights(template, untouched)


@subjects
@pytest.mark.parametrize("name", ["cnn", "squeezed", "squeezed pair", "recurrent"])
def test_prediction_is_independent_of_batch(make, name):
    batch = CASES[name].batch()
    samples = batch[0] if isinstance(batch, tuple) else batch
    subject = make([model.train() for model in make_checkpoints(CASES[name].build())], samples)
    (subject if isinstance(subject, nn.Module) else subject.model).train()
    torch.testing.assert_close(subject.predict(list(samples.split(1))), subject.predict(samples))


@subjects
@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, partial(torch.compile, backend="eager")], ids=["parallel", "compiled"]
)
def test_wrapped_models_are_unwrapped(make, wrap):
    models, batch = make_checkpoints(build_cnn()), make_images()
    expected = get_plain_module(make(models, batch, device="cpu"))
    wrapped = get_plain_module(make([wrap(model) for model in models], batch, device="cpu"))
    assert type(wrapped) is nn.Sequential
    assert has_same_weights(wrapped, expected)


@subjects
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_old_weight_norm_is_copied(make):
    models = make_checkpoints(build_mlp())
    for model in models:
        nn.utils.weight_norm(model[0])
    assert list(copy_state(get_plain_module(make(models, make_rows())))) == list(copy_state(models[0]))


class Augmented(TensorDataset):
    fails = False

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(())
        if self.fails and index == 7:
            raise OSError("read failed")
        return self.tensors[0][index] + noise


@subjects
@pytest.mark.parametrize("fails", [False, True])
def test_models_and_rngs_are_unchanged(make, fails):
    models, data = make_checkpoints(build_cnn()), Augmented(make_images())
    models[0].register_forward_hook(lambda *_: None)
    data.fails, loader = fails, DataLoader(data, 4, shuffle=True)
    before = [snapshot_module(model) for model in models], snapshot_rngs()
    if fails:
        with pytest.raises(OSError, match="read failed"):
            make(models, loader).predict(loader)
    else:
        make(models, loader).predict(loader)
    assert ([snapshot_module(model) for model in models], snapshot_rngs()) == before


@subjects
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")])
def test_result_is_independent_of_caller_mode(make, mode):
    models, batch = make_checkpoints(build_cnn()), make_images()
    with mode():
        inside = get_plain_module(make(models, batch.clone(), device="cpu"))
    assert has_same_weights(inside, get_plain_module(make(models, batch, device="cpu")))


@subjects
def test_different_seeds_predict_but_do_not_merge(make, tmp_path):
    batch = make_rows()
    subject = make([build_mlp() for _ in range(3)], batch)
    subject.save_pretrained(tmp_path)
    for each in (subject, type(subject).from_pretrained(tmp_path, build_mlp)):
        members = each if isinstance(each, CheckpointEnsemble) else each.members
        torch.testing.assert_close(
            each.predict(batch), sum(member.cpu()(batch) for member in copy.deepcopy(members)) / 3
        )
        with pytest.raises(ValueError, match="cannot be averaged"):
            get_plain_module(each)


class Closure(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = build_mlp()
        self.step = lambda x: self.net(x)

    def forward(self, x):
        return self.step(x)


def build_wrapped_forward(wrap):
    model = Head(torch.clone)
    model.forward = wrap(model.forward)
    return model


def build_global_forward():
    model = Head(torch.clone)
    model.forward = eval("lambda x: model.net(x)", {"model": model})
    return model


def build_listed_lambda():
    model = Head(torch.clone)
    model.steps = (lambda x: model.net(x),)
    model.forward = MethodType(lambda self, x: self.steps[0](x), model)
    return model


def build_hooked():
    model = Head(torch.clone)
    model.register_forward_hook(lambda layer, args, output, net=model.net: net(*args))
    return model


SELF_REFERENCING = {
    "lambda": Closure,
    "autocast": partial(build_wrapped_forward, torch.autocast("cpu", enabled=False)),
    "compiled forward": partial(build_wrapped_forward, partial(torch.compile, backend="eager")),
    "global": build_global_forward,
    "hook": build_hooked,
    "in a container": build_listed_lambda,
}


@subjects
@pytest.mark.parametrize("build", SELF_REFERENCING.values(), ids=SELF_REFERENCING)
def test_closures_are_rebound_to_clones(make, build):
    model, batch = build(), make_rows()
    states = [copy_state(each) for each in make_checkpoints(model)]
    before = snapshot_module(model)
    subject = make(CheckpointEnsemble.from_checkpoints(model, states), batch, device="cpu")
    plain = make(CheckpointEnsemble.from_checkpoints(Head(torch.clone), states), batch, device="cpu")
    torch.testing.assert_close(subject.predict(batch, return_std=True), plain.predict(batch, return_std=True))
    assert snapshot_module(model) == before


@subjects
def test_functions_are_inherited_from_ensemble(make):
    models, batch, options = make_checkpoints(build_mlp()), make_rows(), {"input_fn": torch.abs, "output_fn": torch.exp}
    inherited = make(CheckpointEnsemble(models, **options), batch)
    assert torch.equal(inherited.predict(batch), make(models, batch, **options).predict(batch))


@subjects
def test_stochastic_model_leaves_rngs_unchanged(make):
    batch = make_rows()
    subject = make([Head(lambda y: y + torch.randn_like(y))] * 2, batch)
    before = snapshot_rngs()
    subject.predict(batch)
    assert snapshot_rngs() == before
