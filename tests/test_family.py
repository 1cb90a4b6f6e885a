"""The contract that all four public classes share."""

import inspect

import pytest
import torch
from torch import nn

from gazeadapt import (
    CheckpointEnsemble,
    DomainAdversarialAE,
    GazeKeepingEnhancer,
    Predictor,
    SourceFreeAdapter,
    evaluate,
    export,
    load_model,
)
from gazeadapt.errors import ArgumentError
from gazeadapt.gaze import check_gaze_model
from tests.helpers.models import build_cnn, make_checkpoints, make_images
from tests.helpers.state import snapshot_module, snapshot_rngs

CLASSES = [CheckpointEnsemble, SourceFreeAdapter, GazeKeepingEnhancer, DomainAdversarialAE]
EXTRA_ARGUMENTS = {
    GazeKeepingEnhancer: {"network": "compact", "perceptual": None, "discriminator": None},
    DomainAdversarialAE: {"feature_layer": "7"},
}
all_classes = pytest.mark.parametrize("cls", CLASSES)


def create(cls, model, **options):
    return cls(model, **EXTRA_ARGUMENTS.get(cls, {}) | options, progress=False)


def fit(subject, images):
    labelled = images, torch.linspace(-1, 1, 2 * len(images)).view(-1, 2)
    if isinstance(subject, SourceFreeAdapter):
        return subject.fit(images)
    if isinstance(subject, GazeKeepingEnhancer):
        return subject.fit(labelled, steps=1)
    return subject.fit(images, source=labelled, steps=1) if isinstance(subject, DomainAdversarialAE) else subject


def get_output(subject, images):
    return subject.predict(images) if isinstance(subject, Predictor) else subject(images).detach().cpu()


@all_classes
def test_options_and_hub_methods_are_shared(cls):
    parameters = inspect.signature(cls).parameters
    defaults = {"input_fn": None, "output_fn": None, "device": None, "seed": 0, "progress": True}
    assert {name: parameters[name].default for name in defaults} == defaults
    assert all(hasattr(cls, name) for name in ("save_pretrained", "from_pretrained", "push_to_hub"))


@all_classes
@pytest.mark.parametrize(
    "wrap", [lambda models: models[0], list, CheckpointEnsemble], ids=["module", "list", "ensemble"]
)
def test_fit_reports_reloads_and_leaves_caller_state_unchanged(cls, wrap, device, tmp_path):
    models, images = make_checkpoints(build_cnn()), make_images()
    before = list(map(snapshot_module, models)), snapshot_rngs()
    subject = fit(create(cls, wrap(models), device=device, seed=3), images)
    assert (list(map(snapshot_module, models)), snapshot_rngs()) == before
    assert (subject.options.seed, subject.options.device.type) == (3, device)

    subject.save_pretrained(tmp_path)
    loaded = cls.from_pretrained(tmp_path, build_cnn, device=device)
    assert torch.equal(get_output(loaded, images), get_output(subject, images))
    assert cls is CheckpointEnsemble or loaded.report == subject.report


@all_classes
def test_functions_are_inherited_and_required_on_loading(cls, tmp_path):
    subject = create(cls, CheckpointEnsemble(build_cnn(), output_fn=torch.tanh))
    assert subject.options.output_fn is torch.tanh
    subject.save_pretrained(tmp_path)
    with pytest.raises(ArgumentError) as error:
        cls.from_pretrained(tmp_path, build_cnn)
    assert error.value.arguments == ("output_fn",)


@all_classes
def test_reference_model_name_is_accepted(cls, monkeypatch):
    names = []
    model = load_model("resnet18", pretrained=False)
    monkeypatch.setattr("gazeadapt.ensemble.checkpoint_ensemble.load_model", lambda name: names.append(name) or model)
    create(cls, "resnet18", **{"feature_layer": "network.global_pool"} if cls is DomainAdversarialAE else {})
    assert names == ["resnet18"]


@pytest.mark.parametrize("cls", [CheckpointEnsemble, SourceFreeAdapter, DomainAdversarialAE])
def test_predictor_is_accepted_everywhere(cls, tmp_path):
    subject, images = create(cls, make_checkpoints(build_cnn())), make_images()
    expected = subject.predict(images)
    assert isinstance(subject, Predictor)
    assert evaluate(subject, (images, expected + 2)).error == pytest.approx(2)
    assert check_gaze_model(subject, images, progress=False).samples == len(images)
    program = torch.export.load(export(subject, tmp_path / "model.pt2", images).path)
    torch.testing.assert_close(program.module()(images), expected, atol=2e-3, rtol=2e-3)


def test_copy_of_ensemble_keeps_its_need_for_an_enhancer():
    ensemble = CheckpointEnsemble(build_cnn())
    ensemble.expects_enhancer = True
    for copy in (CheckpointEnsemble(ensemble), SourceFreeAdapter(ensemble, enhancer=nn.Identity()).members):
        with pytest.raises(ArgumentError, match="trained through an enhancer"):
            SourceFreeAdapter(copy)
