"""Selecting and ordering the checkpoints of a directory."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from gazeadapt import CheckpointEnsemble, load_model
from gazeadapt.errors import ArgumentError
from tests.helpers.models import (
    build_mlp,
    copy_state,
    has_same_weights,
    make_checkpoints,
)


def load_ensemble(model, source, **options):
    return CheckpointEnsemble.from_checkpoints(model, source, device="cpu", **options)


@pytest.mark.parametrize(
    "names",
    [
        ["epoch_2.pt", "epoch_9.PT", "Epoch_10.pth"],
        ["9.safetensors", "10.SAFETENSORS", "100.safetensors"],
        ["loss=0.9-epoch=1.ckpt", "loss=0.5-epoch=2.ckpt", "loss=0.7-epoch=10.ckpt"],
        ["checkpoint-500/model.safetensors", "checkpoint-1000/model.safetensors", "checkpoint-1500/model.safetensors"],
        ["0.9_ep1.pt", "0.5_ep2.pt", "0.7_ep10.pt"],
        ["resnet18-0.9-1.pt", "resnet18-0.5-2.pt", "resnet18-0.7-10.pt"],
        ["модель 1.pt", "модель 2.pt", "модель 11.pt"],
    ],
)
def test_series_loads_in_natural_order_without_other_files(names, tmp_path):
    models = make_checkpoints(build_mlp())
    for name, model in zip(names, models, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (save_file if name.lower().endswith("safetensors") else torch.save)(copy_state(model), tmp_path / name)
    for unrelated in (
        "log_1.txt",
        "._epoch_3.pt",
        "best.pt",
        "last-v1.ckpt",
        "resnet18_init.pt",
        "optimizer_1.pt",
        "optimizer_2.pt",
    ):
        (tmp_path / unrelated).write_text("unrelated")
    assert all(has_same_weights(a, b) for a, b in zip(load_ensemble(build_mlp, str(tmp_path)), models, strict=True))
    assert all(
        has_same_weights(a, b) for a, b in zip(load_ensemble(build_mlp, tmp_path, last=2), models[1:], strict=True)
    )


@pytest.mark.parametrize(
    "names",
    [
        ["g_1", "g_2", "d_1", "d_2"],
        ["resnet18_imagenet", "resnet18_gaze"],
        ["best", "last", "init"],
        ["final", "resnet18_init"],
        ["final", "resnet18"],
        ["best", "init_0", "init_1"],
        ["model", "teacher"],
    ],
)
def test_ambiguous_directory_raises(names, tmp_path):
    for name in names:
        torch.save(copy_state(build_mlp()), tmp_path / f"{name}.pt")
    with pytest.raises(ValueError, match="several kinds"):
        load_ensemble(build_mlp, tmp_path)


def test_skipped_files_are_logged(tmp_path, caplog):
    for name in ("epoch=9.ckpt", "last.ckpt"):
        torch.save(copy_state(build_mlp()), tmp_path / name)
    assert len(load_ensemble(build_mlp, tmp_path)) == 1
    assert "last.ckpt" in caplog.text


def save_runs(directory, runs):
    """Save one checkpoint for each file name in `runs`. Files with the same run label have similar weights."""
    checkpoints = {run: iter(make_checkpoints(nn.Linear(30, 30), len(runs))) for run in runs.values()}
    for name, run in runs.items():
        torch.save(next(checkpoints[run]).state_dict(), directory / f"{name}.pt")


@pytest.mark.parametrize(
    ("runs", "last"), [("aab", None), ("aab", 1), ("baa", None), ("aba", 2), ("aabb", None), ("aaabb", 3)]
)
def test_file_of_another_run_in_series_raises(runs, last, tmp_path):
    save_runs(tmp_path, {f"epoch_{index}": run for index, run in enumerate(runs)})
    with pytest.raises(ArgumentError, match="unrelated"):
        load_ensemble(nn.Linear(30, 30), tmp_path, last=last)
    assert len(load_ensemble(nn.Linear(30, 30), sorted(tmp_path.iterdir()))) == len(runs)


@pytest.mark.parametrize(("runs", "last"), [("abc", 3), ("baa", 2), ("bbaa", 2), ("aaa", 1)])
def test_one_run_or_independent_members_load(runs, last, tmp_path):
    save_runs(tmp_path, {f"model_{index}": run for index, run in enumerate(runs)})
    assert len(load_ensemble(nn.Linear(30, 30), tmp_path, last=last)) == last


def test_numbered_file_unrelated_to_best_and_last_raises(tmp_path):
    save_runs(tmp_path, {"best": "a", "last": "a", "epoch_0": "b"})
    with pytest.raises(ArgumentError, match=r"epoch_0\.pt are unrelated"):
        load_ensemble(nn.Linear(30, 30), tmp_path)


def test_saved_model_directory_raises(tmp_path):
    CheckpointEnsemble(build_mlp()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Open it with from_pretrained"):
        CheckpointEnsemble.from_checkpoints(build_mlp, tmp_path)


def test_reference_name_as_model(tmp_path):
    model = load_model("autoencoder-small", pretrained=False)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    assert has_same_weights(load_ensemble("autoencoder-small", tmp_path)[0], model)
