"""Matching a checkpoint's keys to a model."""

import argparse
import collections
import pathlib

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from torch import nn

from gazeadapt import CheckpointEnsemble
from gazeadapt.errors import FileFormatError, LimitError
from tests.helpers.models import (
    Head,
    build_cnn,
    build_mlp,
    build_tied,
    copy_state,
    has_same_weights,
    make_rows,
)


class Settings(dict):
    """Like the config objects of yacs, EasyDict and Lightning."""


def add_prefix(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


LAYOUTS = {
    "bare": lambda state: state,
    "state_dict": lambda state: {"state_dict": state, "epoch": 3},
    "any name": lambda state: {
        "net_g": state,
        "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}},
        "loss": torch.ones(()),
    },
    "nested": lambda state: {"run": {"model": state}},
    "parallel": lambda state: add_prefix("module.", state),
    "compiled and parallel": lambda state: add_prefix("_orig_mod.module.", state),
    "in the middle": lambda state: {name.replace(".", ".module.", 1): value for name, value in state.items()},
    "lightning": lambda state: {"state_dict": add_prefix("model._orig_mod.", state) | {"loss.weight": torch.ones(2)}},
    "averaged": lambda state: add_prefix("module.", state) | {"n_averaged": torch.tensor(4)},
    "old batch norm": lambda state: {name: value for name, value in state.items() if "tracked" not in name},
    "FSDP": lambda state: add_prefix("_forward_module._fsdp_wrapped_module.", state),
    "profiled": lambda state: state | {"total_ops": torch.ones(1), "0.total_params": torch.ones(1)},
    "progress": lambda state: (
        state | {"epoch": torch.tensor(3), "best_loss": torch.ones(()), "global_step": torch.tensor(9)}
    ),
    "lightning weight averaging": lambda state: {
        "pytorch-lightning_version": "2.6.6",
        "current_model_state": copy_state(build_cnn()),
        "state_dict": state,
    },
    "RNG state": lambda state: state | {"rng": {"cpu": torch.get_rng_state()}},
    "saved twice": lambda state: {"model": state, "best": dict(state)},
    "numpy and argparse": lambda state: {
        "model": state,
        "best": np.float64(1),
        "all": np.ones(3),
        "args": argparse.Namespace(a=1),
    },
    "other objects": lambda state: {
        "model": state,
        "cfg": Settings(a=1),
        "dir": pathlib.Path("runs"),
        "log": collections.defaultdict(list, a=[1]),
    },
}


def load_ensemble(model, source, **options):
    return CheckpointEnsemble.from_checkpoints(model, source, device="cpu", **options)


@pytest.mark.parametrize("wrap", LAYOUTS.values(), ids=LAYOUTS)
def test_layout_loads_from_file_or_dict(wrap, tmp_path):
    model = build_cnn()
    torch.save(wrap(copy_state(model)), tmp_path / "a.pt")
    assert has_same_weights(load_ensemble(build_cnn, tmp_path / "a.pt")[0], model)
    assert has_same_weights(load_ensemble(build_cnn(), [wrap(copy_state(model))])[0], model)


def test_tied_weight_stored_once(tmp_path):
    model = build_tied()
    save_model(model, tmp_path / "a.safetensors")
    loaded = load_ensemble(build_tied, tmp_path)[0]
    assert has_same_weights(loaded, model)
    assert loaded[0].weight is loaded[2].weight


def test_bare_network_loads_into_wrapper():
    model = build_mlp()
    assert has_same_weights(load_ensemble(Head(None), [copy_state(model)])[0].net, model)


def test_weights_beside_only_child_raise():
    with pytest.raises(ValueError, match=r"unexpected: head\.weight"):
        load_ensemble(Head(None), [copy_state(Head(None)) | {"head.weight": torch.ones(2, 2)}])


def test_non_tensor_state_raises(tmp_path):
    class Scaled(nn.Linear):
        def get_extra_state(self):
            return {"scale": 2.0}

        def set_extra_state(self, state): ...

    model = Scaled(4, 2)
    with pytest.raises(ValueError, match="dict under '_extra_state'"):
        load_ensemble(model, [model.state_dict()])
    with pytest.raises(ValueError, match="dict under '_extra_state'"):
        CheckpointEnsemble(model).save_pretrained(tmp_path)


def test_tuple_of_state_dicts(tmp_path):
    model = build_mlp()
    torch.save((model.state_dict(), torch.optim.Adam(model.parameters()).state_dict(), 3), tmp_path / "a.pt")
    assert has_same_weights(load_ensemble(build_mlp, tmp_path)[0], model)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("prefix", ["", "state_dict.module."])
def test_legacy_weight_norm_keys(prefix, bias):
    old, rows = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 2, bias))), make_rows()
    new = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 2, bias)))
    torch.testing.assert_close(
        load_ensemble(new, add_prefix(prefix, old.state_dict())).predict(rows), old(rows).detach()
    )


class Versioned(nn.Linear):
    """Version 1 stored half the bias, under the same key."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}bias"] = 2 * state[f"{prefix}bias"]
        super()._load_from_state_dict(state, prefix, metadata, *args)


@pytest.mark.parametrize(("saved_class", "factor"), [(nn.Linear, 2), (Versioned, 1)])
def test_layer_versions_reach_load_hooks(saved_class, factor, tmp_path):
    layer = saved_class(4, 2)
    torch.save({"model": nn.ModuleDict({"module": nn.Sequential(layer)}).state_dict()}, tmp_path / "a.pt")
    assert torch.equal(load_ensemble(nn.Sequential(Versioned(4, 2)), tmp_path)[0][0].bias, factor * layer.bias)


class Renaming(nn.Linear):
    def load_state_dict(self, state):
        super().load_state_dict({key.replace("kernel", "weight"): value for key, value in state.items()}, strict=False)


def test_load_state_dict_override_may_rename_but_not_skip():
    state = {"kernel": torch.rand(2, 4), "bias": torch.rand(2)}
    assert torch.equal(load_ensemble(Renaming(4, 2), state)[0].weight, state["kernel"])
    with pytest.raises(FileFormatError, match="missing: weight"):
        load_ensemble(Renaming(4, 2), {"other": state["kernel"], "bias": state["bias"]})


def test_non_persistent_buffer_is_ignored_only_if_equal():
    model = build_mlp()
    model.register_buffer("position_ids", torch.arange(3), persistent=False)
    assert has_same_weights(load_ensemble(model, model.state_dict() | {"position_ids": torch.arange(3)})[0], model)
    with pytest.raises(FileFormatError, match="unexpected: position_ids"):
        load_ensemble(model, model.state_dict() | {"position_ids": torch.ones(3)})


def test_prefix_limit():
    with pytest.raises(LimitError, match="100 prefixes"):
        load_ensemble(nn.Linear(1, 1), {f"layer{index}.bias": torch.ones(1) for index in range(101)})


MISMATCHES = {
    "missing: 2.bias": lambda state: {name: value for name, value in state.items() if name != "2.bias"},
    "unexpected: 4.weight": lambda state: state | {"4.weight": torch.ones(2, 2)},
    "unexpected: temperature": lambda state: state | {"temperature": torch.ones(())},
    r"2.weight is \(3, 8\), not \(2, 8\)": lambda state: copy_state(build_mlp(3)),
    "missing: 0.weight": lambda state: {"fc.weight": torch.ones(2, 2)},
    "several sets.*'ema.', 'model.'": lambda state: {"model": state, "ema": copy_state(build_mlp())},
    "no state dict": lambda state: build_mlp(),
}


@pytest.mark.parametrize(("message", "modify"), MISMATCHES.items())
def test_loading_is_strict_and_names_the_file(message, modify, tmp_path):
    torch.save(modify(copy_state(build_mlp())), tmp_path / "a.pt")
    with pytest.raises(ValueError, match=f"a.pt.*{message}"):
        load_ensemble(build_mlp, tmp_path)


def test_layer_of_larger_network_does_not_match():
    with pytest.raises(ValueError, match="does not fit"):
        load_ensemble(nn.Linear(4, 8), [copy_state(build_mlp())])


class Block(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(before), nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.bn2, self.conv2 = nn.BatchNorm2d(after), nn.Conv2d(after, after, 3, 1, 1, bias=False)
        projection = {"conv": nn.Conv2d(before, after, 1, stride, bias=False)} if stride > 1 else {}
        self.shortcut = nn.Sequential(collections.OrderedDict(projection))

    def forward(self, x):
        active = self.bn1(x).relu()
        return self.shortcut(active) + self.conv2(self.bn2(self.conv1(active)).relu())


class ResNet8(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.fc = nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.Linear(66, 2)
        for stage, sizes in enumerate([(16, 16, 1), (16, 32, 2), (32, 64, 2)], 1):
            self.add_module(f"stage{stage}", nn.Sequential(collections.OrderedDict(block1=Block(*sizes))))

    def forward(self, image, head):
        features = self.bn(self.stage3(self.stage2(self.stage1(self.conv(image))))).relu().mean((2, 3))
        return self.fc(torch.cat([features, head], 1))


def test_third_party_checkpoint_error_on_real_eyes(real_data):
    from gazeadapt.gaze import angular_error

    eyes = np.load(real_data / "mpiigaze_p00.npz")
    ensemble = CheckpointEnsemble.from_checkpoints(ResNet8, real_data / "mpiigaze_resnet8.pth")
    predicted = ensemble.predict({"image": eyes["image"][::10, None] / 255, "head": eyes["head"][::10]})
    assert angular_error(predicted, torch.tensor(eyes["gaze"][::10])).mean() == pytest.approx(3.9, abs=0.4)
