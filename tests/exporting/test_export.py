import logging
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import gazeadapt
from gazeadapt import CheckpointEnsemble, GazeKeepingEnhancer, Preprocessing, SourceFreeAdapter
from gazeadapt.exporting import export, formats
from gazeadapt.models.images import equalize_luma
from tests.helpers.models import (
    Head,
    TwoInputs,
    WholeMapping,
    build_cnn,
    build_mlp,
    copy_state,
    has_same_weights,
    make_checkpoints,
    make_images,
    make_rows,
)

EACH_FORMAT = pytest.mark.parametrize("suffix", [".onnx", ".pt2"])


def run_file(path, **tensors):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()(*tensors.values())
    feed = {name: tensor.numpy() for name, tensor in tensors.items()}
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(["prediction"], feed)[0])


def make_batch(count):
    return {"image": torch.rand(count, 3, 8, 8), "pose": torch.randn(count, 2), "face_size": torch.rand(count)}


@EACH_FORMAT
def test_adapter_export_prints_nothing_and_holds_no_private_data(suffix, tmp_path, capfd, recwarn, device):
    enhancer = GazeKeepingEnhancer(network=nn.Conv2d(3, 3, 1))
    adapter = SourceFreeAdapter(make_checkpoints(TwoInputs()), enhancer=enhancer, output_fn=torch.tanh, device=device)
    labelled, example = make_batch(20), make_batch(1)
    labelled["label"] = 1000 * adapter.predict(labelled).flip(1) + 300 * labelled["face_size"][:, None]
    adapter.calibrate(labelled, features=["face_size"])
    shuffled = {"face_size": example["face_size"].double(), "path": ["a"], "pose": example["pose"]} | example
    exported = export(adapter, tmp_path / f"model{suffix}", shuffled)

    assert (*capfd.readouterr(), list(recwarn), logging.root.manager.disable) == ("", "", [], 0)
    assert list(tmp_path.iterdir()) == [exported.path]
    assert list(exported.inputs) == ["image", "pose", "face_size"]
    assert "pose: float32 [batch, 2]" in str(exported)
    for new in (make_batch(1), make_batch(7)):
        assert_close(run_file(exported.path, **new), adapter.predict(new), atol=0.5, rtol=0)
    content = exported.path.read_bytes()
    directories = [tmp_path, *(Path(file).parent for file in (__file__, gazeadapt.__file__, torch.__file__))]
    private = [example["image"][0, 0, 0].numpy().tobytes(), b".py", *(bytes(directory) for directory in directories)]
    assert [each for each in private if each in content] == []


class Equalized(nn.Module):
    def forward(self, image):
        return equalize_luma(image).mean(3, keepdim=True).squeeze()


def test_equalisation_and_a_bare_squeeze_hold_for_other_images_in_onnx(tmp_path):
    path, new = export(Equalized(), tmp_path / "model.onnx", make_images()).path, make_images() ** 3
    assert_close(run_file(path, image=new[:1]), Equalized()(new)[:1])


def test_ensemble_gives_its_mean_for_what_its_input_fn_returns(tmp_path):
    ensemble, x = (
        CheckpointEnsemble([build_mlp(), build_mlp()], input_fn=lambda batch: batch["x"], output_fn=torch.sin),
        make_rows(),
    )
    path = export(ensemble, tmp_path / "new" / "model.pt2", DataLoader([{"x": row} for row in x], 4)).path
    assert_close(run_file(path, x=x), ensemble.predict({"x": x}))


def test_module_is_exported_in_eval_mode_and_not_modified(tmp_path):
    model, x = WholeMapping(), make_images()
    before, random_state = copy_state(model), torch.get_rng_state()
    exported = export(SimpleNamespace(pipeline=model), tmp_path / "model.pt2", {"face": x.double().numpy()})
    assert model.training
    assert has_same_weights(model, before)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert exported.inputs == {"face": "float32 [batch, 3, 8, 8]"}
    assert_close(run_file(exported.path, face=x), model.eval()({"face": x})[0])


def test_child_called_pipeline_is_not_taken_for_the_model(tmp_path):
    model, x = nn.Sequential(), make_rows()
    model.pipeline, model.last = build_mlp(), nn.Tanh()
    assert_close(run_file(export(model, tmp_path / "model.pt2", x).path, x=x), model(x))


def test_existing_file_needs_overwrite(tmp_path):
    (path := tmp_path / "MODEL.PT2").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        export(build_mlp(), path, make_rows())
    assert path.read_text() == "mine"
    export(build_mlp(), path, make_rows(), overwrite=True)
    assert path.read_bytes().startswith(b"PK")


def test_half_precision_output_near_zero_is_accepted_but_random_output_is_not(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 32), nn.Linear(32, 1)), make_rows()
    model[-1].bias.data -= model(x[:1])[0].detach()
    path = export(model.half(), tmp_path / "model.onnx", x[:1]).path
    assert_close(run_file(path, input=x), model(x.half()).float().detach(), atol=2e-3, rtol=0)
    with pytest.raises(ValueError, match="apart where"):
        export(Head(lambda y: y + torch.randn_like(y)).half(), tmp_path / "random.pt2", x)


UNEXPORTABLE = {
    "a branch on values": (lambda y: y if y.sum() > 0 else -y, "cannot be exported.*data-dependent"),
    "a branch on the batch size": (lambda y: y if y.shape[0] < 99 else -y, "cannot be exported.*Constraints violated"),
    "random": (lambda y: y + torch.randn_like(y), "apart where"),
    "NaN": (lambda y: y * torch.nan, "NaN or infinite"),
}


@pytest.mark.parametrize(("finish", "message"), UNEXPORTABLE.values(), ids=UNEXPORTABLE)
def test_unexportable_model_raises_and_keeps_previous_file(finish, message, tmp_path, capfd):
    (path := tmp_path / "model.pt2").write_text("mine")
    with pytest.raises(ValueError, match=message) as caught:
        export(Head(finish), path, make_rows(), overwrite=True)
    assert len(str(caught.value)) < 700
    assert (list(tmp_path.iterdir()), path.read_text(), *capfd.readouterr()) == ([path], "mine", "", "")


def test_file_that_fails_at_other_batch_size_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setitem(formats.WRITERS, ".pt2", lambda program, *_: lambda x: program.module()(x) + (len(x) != 21))
    with pytest.raises(ValueError, match="For a batch of 1"):
        export(build_mlp(), tmp_path / "model.pt2", make_rows())


@pytest.mark.parametrize(
    ("model", "name", "example", "message"),
    [
        (build_mlp(), "model.pt", make_rows(), r"\.onnx or \.pt2"),
        ("saved", "model.pt2", make_rows(), "no reference model"),
        (CheckpointEnsemble(), "model.pt2", make_rows(), "1 or more checkpoints"),
        (build_mlp(), "model.onnx", make_rows()[:0], "empty"),
        (build_cnn(), "model.onnx", make_rows(), "could not run"),
        (WholeMapping(), "model.pt2", {"face": make_images(), "path": ["a"] * 21}, "only tensors"),
    ],
)
def test_invalid_arguments_raise(model, name, example, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        export(model, tmp_path / name, example)
    assert not list(tmp_path.iterdir())


def test_stream_is_exported_with_its_preprocessing(tmp_path):
    adapter, images = SourceFreeAdapter(build_cnn(), input_fn=Preprocessing(bgr=True, mean=0.5)), make_images()
    exported = export(adapter.stream(), tmp_path / "model.pt2", images)
    assert list(exported.inputs) == ["image"]
    assert_close(run_file(exported.path, image=images), adapter.predict(images))
