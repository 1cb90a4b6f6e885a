import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gazeadapt import CheckpointEnsemble, DomainAdversarialAE, Preprocessing, SourceFreeAdapter, evaluate, train_source
from gazeadapt.commands import open_model
from gazeadapt.errors import ArgumentError, BatchError
from gazeadapt.gaze import GazeTracker
from tests.helpers.models import TwoInputs, build_cnn

SAVED_BY_0_2_0 = Path(__file__).parent / "adapted_by_0_2_0"


def test_pixels_and_angles_match_hand_worked_values():
    image = torch.tensor([51, 102, 255], dtype=torch.uint8).view(1, 3, 1, 1)
    assert_close(Preprocessing(bgr=True, mean=(0, 0.2, 0.4), std=0.5)(image).flatten(), torch.tensor([2, 0.4, -0.4]))
    assert Preprocessing(grey=True)(image).item() == pytest.approx(0.299 * 0.2 + 0.587 * 0.4 + 0.114)
    angles = Preprocessing(order="yaw,pitch", degrees=True).output_fn(torch.tensor([[90.0, 45.0]]))
    assert_close(angles, torch.pi / torch.tensor([[4, 2]]))


def test_batches_keep_their_forms(device):
    model, image, pose = TwoInputs().eval(), torch.rand(6, 3, 8, 8), torch.randn(6, 2)
    expected = model(image - 0.5, pose).detach().deg2rad()
    ensemble = CheckpointEnsemble(model, input_fn=Preprocessing(mean=0.5, degrees=True), device=device)
    for batch in [(image, pose, expected), {"pose": pose, "image": image, "label": expected}]:
        assert evaluate(ensemble, batch).error < 1e-4


def test_other_size_is_resized_and_other_aspect_ratio_is_rejected():
    preprocessing, images = Preprocessing(size=(4, 6)), torch.rand(2, 3, 1, 1)
    assert_close(preprocessing(images.expand(-1, -1, 8, 12)), images.expand(-1, -1, 4, 6))
    with pytest.raises(BatchError, match="aspect ratio"):
        preprocessing(images.expand(-1, -1, 6, 4))
    with pytest.raises(BatchError, match="exactly one"):
        preprocessing((images, images + 0))


@pytest.mark.parametrize("cls", [CheckpointEnsemble, SourceFreeAdapter, DomainAdversarialAE])
def test_saved_model_restores_preprocessing(cls, tmp_path):
    preprocessing, images = Preprocessing(size=8, bgr=True, order="yaw,pitch"), torch.rand(4, 3, 16, 16)
    model = cls(build_cnn(), *["4"] * (cls is DomainAdversarialAE), input_fn=preprocessing)
    model.save_pretrained(tmp_path)
    loaded = cls.from_pretrained(tmp_path, build_cnn())
    assert loaded.options.input_fn == preprocessing
    assert torch.equal(loaded.predict(images), model.predict(images))
    assert "your_input_fn" not in (tmp_path / "README.md").read_text()


def test_custom_output_fn_is_still_required(tmp_path):
    CheckpointEnsemble(build_cnn(), input_fn=Preprocessing(degrees=True), output_fn=torch.sin).save_pretrained(tmp_path)
    with pytest.raises(ArgumentError) as caught:
        CheckpointEnsemble.from_pretrained(tmp_path, build_cnn())
    assert caught.value.arguments == ("output_fn",)


def test_output_of_0_2_0_command_opens_without_functions():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(72, 2))
    adapter = SourceFreeAdapter.from_pretrained(SAVED_BY_0_2_0, model)
    expected = torch.tensor(json.loads((SAVED_BY_0_2_0 / "expected.json").read_text()))
    assert adapter.options.input_fn.size == (4, 6)
    assert_close(adapter.predict(torch.linspace(0, 1, 144).view(2, 3, 4, 6)), expected)


def test_passed_preprocessing_replaces_the_saved_angle_conversion(tmp_path):
    saved, images = CheckpointEnsemble(build_cnn(), input_fn=Preprocessing(degrees=True)), torch.rand(4, 3, 8, 8)
    saved.save_pretrained(tmp_path)
    swapped = Preprocessing(order="yaw,pitch", degrees=True)
    loaded = CheckpointEnsemble.from_pretrained(tmp_path, build_cnn(), input_fn=swapped)
    assert_close(loaded.predict(images), saved.predict(images).flip(1))


FITS = {
    "adapter": lambda images, **options: SourceFreeAdapter(build_cnn(), **options).fit(images),
    "train_source": lambda images, **options: train_source(build_cnn(), (images, torch.rand(30, 2)), 1, **options),
}


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_saved_model_rejects_other_image_size(fit, tmp_path):
    images, larger = torch.rand(30, 3, 8, 12), torch.rand(2, 3, 16, 24)
    (fitted := fit(images)).save_pretrained(tmp_path)
    type(fitted).from_pretrained(tmp_path, build_cnn).save_pretrained(tmp_path)
    loaded = type(fitted).from_pretrained(tmp_path, build_cnn)
    assert_close(loaded.predict(images), fitted.predict(images))
    with pytest.raises(BatchError, match=r"\(8, 12\); got \(16, 24\)"):
        loaded.predict(larger)
    assert_close(
        type(fitted).from_pretrained(tmp_path, build_cnn, image_size=None).predict(larger), fitted.predict(larger)
    )
    assert GazeTracker(loaded)._extract._size == (12, 8)
    assert open_model(tmp_path, factory="tests.helpers.models:build_cnn").options.input_fn.size == (8, 12)

    fit(images, input_fn=Preprocessing(bgr=True)).save_pretrained(tmp_path)
    assert type(fitted).from_pretrained(tmp_path, build_cnn).options.input_fn == Preprocessing((8, 12), bgr=True)


def test_model_fitted_to_several_sizes_takes_any(tmp_path):
    adapter = SourceFreeAdapter(build_cnn()).fit([torch.rand(20, 3, 8, 8), torch.rand(20, 3, 8, 12)])
    adapter.save_pretrained(tmp_path)
    assert SourceFreeAdapter.from_pretrained(tmp_path, build_cnn).predict(torch.rand(2, 3, 16, 16)).shape == (2, 2)
