from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from gazeadapt import CheckpointEnsemble, Profile, SourceFreeAdapter, profile_source, train_source
from gazeadapt.datasets import render_eyes
from gazeadapt.errors import ArgumentError, BatchError, FileFormatError, OutputExistsError
from tests.helpers.eye_networks import WEBCAM, build_network, compute_error, fit_adapter, get_checkpoints, get_profile
from tests.helpers.models import build_mlp, has_same_weights, make_rows

STORED = Path(__file__).parents[1] / "format_3"


def test_profile_is_saved_with_its_model_or_alone(tmp_path):
    source, profile = get_checkpoints("group"), get_profile("group")
    expected = fit_adapter(source, WEBCAM[:100], profile=profile)
    CheckpointEnsemble(source, profile=profile).save_pretrained(tmp_path / "ensemble")
    expected.save_pretrained(tmp_path / "adapter")
    profile.save(tmp_path / "profile.safetensors")
    assert '"format_version": 3' in (tmp_path / "ensemble/config.json").read_text()

    refitted = [
        fit_adapter(CheckpointEnsemble.from_pretrained(tmp_path / "ensemble", build_network("group")), WEBCAM[:100]),
        SourceFreeAdapter.from_pretrained(tmp_path / "adapter", build_network("group"), device="cpu").fit(WEBCAM[:100]),
        fit_adapter(source, WEBCAM[:100], profile=Profile.load(tmp_path / "profile.safetensors")),
    ]
    assert expected.report.changed
    assert all(has_same_weights(adapter.model, expected.model) for adapter in refitted)


def test_profile_without_covariances_still_adapts(tmp_path):
    """Before format 3, a profile held only these entries."""
    entries = get_profile("group").tensors().items()
    save_file({key: value for key, value in entries if key.startswith(("moments.", "fingerprint"))}, tmp_path / "old")
    adapter = fit_adapter(get_checkpoints("group"), WEBCAM[:100], profile=Profile.load(tmp_path / "old"))
    assert compute_error(adapter) < 0.8 * compute_error(get_checkpoints("group"))


def test_stored_format_3_profile_adapts():
    """The files hold a linear model of four copies of one reading, which was standard normal."""
    ensemble = CheckpointEnsemble.from_pretrained(STORED / "profiled", nn.Sequential(nn.Linear(4, 1)), device="cpu")
    torch.testing.assert_close(Profile.load(STORED / "profile.safetensors").tensors(), ensemble.profile.tensors())
    readings = torch.linspace(-1.7, 1.7, 100)[:, None].repeat(1, 4)
    shifted = readings + torch.tensor([2.0, -2, 2, -2])
    assert (ensemble.predict(shifted) - ensemble.predict(readings)).abs().min() > 1
    torch.testing.assert_close(
        fit_adapter(ensemble, shifted).predict(shifted), ensemble.predict(readings), rtol=0, atol=0.3
    )


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("format_version", torch.tensor(4), "version 4"),
        ("factors.0", torch.zeros(3, 5), "misshapen"),
        ("moments.0", torch.full((2, 8), torch.nan), "not finite"),
        ("spreads.11", -torch.ones(2), "negative"),
        ("residuals.0", torch.tensor(-1.0), "negative"),
    ],
)
def test_invalid_profile_raises(tmp_path, key, value, message):
    save_file(get_profile("group").tensors() | {key: value}, tmp_path / "profile")
    with pytest.raises(FileFormatError, match=message):
        Profile.load(tmp_path / "profile")


def test_save_does_not_replace_a_checkpoint(tmp_path):
    save_file(build_mlp().state_dict(), path := tmp_path / "model.safetensors")
    content = path.read_bytes()
    with pytest.raises(OutputExistsError):
        get_profile("group").save(path)
    assert path.read_bytes() == content
    with pytest.raises(FileNotFoundError, match="no profile file"):
        Profile.load(tmp_path)


def test_profile_does_not_span_its_samples():
    rows = torch.randn(20, 50)
    profile = profile_source(nn.Sequential(nn.Linear(50, 1)), rows)
    assert profile.factors["0"].shape == (5, 100)
    with pytest.raises(BatchError, match="20 distinct samples"):
        profile_source(build_mlp(), make_rows()[:3].repeat(10, 1))


def test_training_on_too_few_samples_returns_no_profile():
    ensemble = train_source(build_mlp(), [(make_rows()[:4], make_rows()[:4, :2])], epochs=2, progress=False)
    assert len(ensemble) > 0
    assert ensemble.profile is None


def test_resnet18_profile_is_under_one_megabyte():
    from torchvision.models import resnet18

    profile = profile_source(resnet18(num_classes=2), torch.rand(130, 3, 32, 32))
    assert len(profile.factors["bn1"]) == 32
    assert sum(tensor.nbytes for tensor in profile.tensors().values()) < 2**20


def test_profile_is_recorded_through_input_fn():
    ensemble = CheckpointEnsemble(get_checkpoints("group"), input_fn=lambda pixels: pixels / 256)
    actual = profile_source(ensemble, 256 * render_eyes(500)[0])
    torch.testing.assert_close(actual.moments, get_profile("group").moments)


@pytest.mark.parametrize("build", [lambda: build_network("group"), build_mlp])
def test_profile_of_another_network_raises(build):
    torch.manual_seed(1)  # not the profiled run's initial weights
    with pytest.raises(ArgumentError, match="another architecture or training run"):
        SourceFreeAdapter(build(), profile=get_profile("group"))
