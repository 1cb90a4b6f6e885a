"""Bad input gets an error that names the cause and the remedy."""

import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gazeadapt import CheckpointEnsemble, SourceFreeAdapter, UnReGA
from gazeadapt.commands import demo
from tests.helpers.models import (
    Head,
    TwoInputs,
    build_cnn,
    build_mlp,
    copy_state,
    has_same_weights,
    make_checkpoints,
    make_images,
    make_rows,
)


def make_rows_with(value):
    data = make_rows()
    data[-1, 2] = value
    return data


def build_nan_model():
    model = build_mlp()
    nn.init.constant_(model[2].bias, torch.nan)
    return model


BAD_DATA = {
    "empty list": (build_mlp, list, "empty"),
    "empty tensor": (build_mlp, lambda: torch.empty(0, 4), "empty"),
    "empty loader": (build_mlp, lambda: DataLoader(TensorDataset(torch.empty(0, 4))), "empty"),
    "used generator": (build_mlp, lambda: iter(()), "only once"),
    "a path": (build_mlp, lambda: "frames/", "Expected a loader.*got str"),
    "nothing": (build_mlp, lambda: None, "Expected a loader.*got NoneType"),
    "not batches": (build_mlp, lambda: [object()], "Expected a batch.*input_fn"),
    "nan": (build_mlp, lambda: make_rows_with(torch.nan), "inputs.*contain NaN"),
    "inf": (lambda: nn.Linear(4, 2), lambda: make_rows_with(torch.inf), "inputs.*infinite"),
    "nan weights": (build_nan_model, make_rows, "Check the weights"),
    "classifier": (lambda: Head(lambda y: y.argmax(1)), make_rows, "int64.*classifier"),
    "ambiguous output": (
        lambda: Head(lambda y: {"gaze": y, "features": y}),
        make_rows,
        "'gaze'.*'features'.*output_fn",
    ),
    "one value for all": (lambda: Head(torch.mean), make_rows, "one row for each"),
    "bytes": (build_cnn, lambda: (255 * make_images()).byte(), "0..255"),
    "wrong width": (build_mlp, lambda: torch.ones(4, 3), r"float32 \[4, 3\]"),
    "wrong key": (build_mlp, lambda: {"image": make_rows()}, r"(?s)'image'.*batch\[key\]"),
    "missing key": (TwoInputs, lambda: {"image": make_images()}, r"needs \['pose'\]"),
    "missing input": (TwoInputs, make_images, r"2 inputs \(image, pose\)"),
    "tuple of batches": (build_mlp, lambda: make_rows().split(7), r"3 batches.*list\(data\)"),
    "tuple of two batches": (build_mlp, lambda: make_rows().split(16), r"2 batches.*list\(data\)"),
    "uneven inputs": (TwoInputs, lambda: (make_images(), torch.ones(2, 2)), "first dimension"),
}


@pytest.mark.parametrize("method", ["auto", "unrega"])
@pytest.mark.parametrize(("build", "data", "message"), BAD_DATA.values(), ids=BAD_DATA)
def test_bad_data_raises_in_fit_and_predict(build, data, message, method, monkeypatch):
    monkeypatch.setattr(torch.optim, "Adam", lambda *args, **kwargs: pytest.fail("the optimisation started"))
    adapter = SourceFreeAdapter(make_checkpoints(build()), method, progress=False)
    for call in (adapter.fit, adapter.predict, adapter.members.predict):
        with pytest.raises((ValueError, TypeError), match=message):
            call(data())


def create_unrega(model=build_mlp, **options):
    return SourceFreeAdapter(make_checkpoints(model()), "unrega", progress=False, **options)


BAD_CALLS = {
    "unrega. needs 2 or more checkpoints; got 1": lambda: SourceFreeAdapter(build_mlp(), "unrega"),
    "return_std needs 2 or more": lambda: CheckpointEnsemble([build_mlp()]).predict(make_rows(), return_std=True),
    "needs 1 or more": lambda: CheckpointEnsemble().merge(),
    "differs in architecture.*wrong shape": lambda: CheckpointEnsemble([build_mlp(2), build_mlp(3)]),
    "layer 1 is ReLU, not Tanh": lambda: CheckpointEnsemble(
        [build_mlp(), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))]
    ),
    "got OrderedDict.*from_checkpoints": lambda: SourceFreeAdapter(build_mlp().state_dict()),
    "no reference model called 'runs/'.*from_checkpoints": lambda: CheckpointEnsemble("runs/"),
    "lazy layers": lambda: SourceFreeAdapter(nn.LazyLinear(2)),
    "got function": lambda: SourceFreeAdapter(build_mlp),
    "no.such.file.pt": lambda: CheckpointEnsemble.from_checkpoints(build_mlp, "no/such/file.pt"),
    "list of checkpoints is empty": lambda: CheckpointEnsemble.from_checkpoints(build_mlp, []),
    "last must be": lambda: CheckpointEnsemble.from_checkpoints(build_mlp, [copy_state(build_mlp())], last=0),
    "keep must be": lambda: CheckpointEnsemble(keep=0),
    "method must be one of.*'tent'": lambda: SourceFreeAdapter(build_mlp(), "tent"),
    "steps must be": lambda: create_unrega(steps=0),
    "samples must be": lambda: create_unrega(samples=2.5),
    "lr must be": lambda: create_unrega(lr=float("nan")),
    "spread must be one of": lambda: UnReGA(spread="range"),
    "leaves no loss": lambda: UnReGA(spread_weight=0, pseudo_label_weight=0),
    "CUDA devices": lambda: create_unrega(device="cuda:99"),
    "no report before a fit": lambda: create_unrega().report,
    "Every parameter is frozen": lambda: create_unrega(lambda: build_mlp().requires_grad_(False)).fit(make_rows()),
    "no gradient": lambda: create_unrega(output_fn=torch.Tensor.detach).fit(make_rows()),
    "must keep the shape": lambda: create_unrega(build_cnn, enhancer=nn.Upsample(scale_factor=2)).fit(make_images()),
    "exactly one image": lambda: create_unrega(TwoInputs, enhancer=nn.Identity()).fit((make_images(), make_images())),
}


@pytest.mark.parametrize(("message", "call"), BAD_CALLS.items(), ids=BAD_CALLS)
def test_bad_calls(message, call):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        call()


def test_empty_directory_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        CheckpointEnsemble.from_checkpoints(build_mlp, tmp_path)


def test_diverging_fit_keeps_previous_model():
    adapter = create_unrega(lr=1e30)
    before = copy_state(adapter.model)
    with pytest.raises(ValueError, match="Lower lr"):
        adapter.fit(make_rows())
    assert has_same_weights(adapter.model, before)


def test_missing_extra_raises_before_any_work(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=r"matplotlib.*\[vision\]"):
        demo(tmp_path / "demo.png")
    assert not capsys.readouterr().out
