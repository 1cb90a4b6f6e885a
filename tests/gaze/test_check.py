"""check_gaze_model."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gazeadapt import CheckpointEnsemble, SourceFreeAdapter
from gazeadapt._data.batches import Record
from gazeadapt.datasets import render_eyes
from gazeadapt.gaze import check_gaze_model
from tests.helpers.models import build_cnn, copy_state, has_same_weights

IMAGES, GAZE = render_eyes(60)


@pytest.fixture(scope="module")
def model():
    """Ridge regression on rendered eyes."""
    images, gaze = render_eyes(600, seed=1)
    features = nn.Sequential(nn.AvgPool2d(4), nn.Flatten())
    x, head = features(images), nn.Linear(180, 2)
    weight = torch.linalg.solve(x.T.cov() + 1e-3 * torch.eye(180), (x - x.mean(0)).T @ gaze / len(x))
    head.load_state_dict({"weight": weight.T, "bias": gaze.mean(0) - x.mean(0) @ weight})
    return nn.Sequential(*features, head)


class WithHead(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image, head):
        return self.model(image) + head


def test_correct_model_passes(model, device):
    result = check_gaze_model(model, IMAGES, device=device)
    assert (result.samples, result.order, result.problems) == (60, "pitch, yaw", ())
    assert "output 1 flips sign" in str(result)


@pytest.mark.parametrize(
    ("output_fn", "order", "codes"),
    [
        (lambda out: out.flip(1), "yaw, pitch", ("swapped",)),
        (torch.rad2deg, "pitch, yaw", ("not_radians",)),
        (lambda out: out.flip(1).rad2deg(), "yaw, pitch", ("swapped", "not_radians")),
        (lambda out: out * torch.tensor([1, 57.3]), "pitch, yaw", ("not_radians",)),
        (lambda out: 45 + 14 * out, None, ("not_radians",)),
        (torch.deg2rad, None, ("too_small",)),
        (torch.zeros_like, None, ("constant",)),
        (lambda out: out * torch.tensor([1, 0]), None, ("constant",)),
        (lambda out: out * torch.tensor([1, 6]), "pitch, yaw", ()),  # yaw may cover the whole circle
    ],
)
def test_problems_are_detected(model, output_fn, order, codes):
    result = check_gaze_model(model, IMAGES, output_fn=output_fn)
    assert result.order == order
    assert result.codes == codes
    assert len(result.problems) == len(codes) and all(problem in str(result) for problem in result.problems)


@pytest.mark.parametrize("images", [IMAGES[:1], IMAGES[:19], IMAGES[:3].repeat(30, 1, 1, 1)])
def test_few_images_leave_order_unknown(model, images):
    result = check_gaze_model(model, images, output_fn=lambda out: out.flip(1))
    assert (result.order, result.problems) == (None, ())
    assert "cannot tell" in str(result)


def test_one_sided_model_leaves_order_unknown(model):
    class OneSided(nn.Module):
        def forward(self, image):  # its training images were all bright at the left edge
            is_known = image[:, 0, 0, 0] > image[:, 0, 0, -1]
            return torch.where(is_known[:, None], model(image), (1000 * model(image)).sin() / 5)

    images = IMAGES.clone()
    images[:, 0, 0, 0], images[:, 0, 0, -1] = 1, 0
    result = check_gaze_model(OneSided(), images)
    assert (result.order, result.problems) == (None, ())
    assert "one side" in result.evidence


def test_few_repeated_poses_report_no_problem(model):
    for first in range(0, 60, 2):
        video = IMAGES[first : first + 2].repeat(12, 1, 1, 1)
        assert not check_gaze_model(model, video + 0.005 * torch.randn_like(video)).problems


def test_several_image_inputs_leave_order_unknown(model):
    class TwoEyes(nn.Module):
        def forward(self, left, right):
            return (model(left) + model(right)).rad2deg()

    result = check_gaze_model(TwoEyes(), (IMAGES, IMAGES))
    assert (result.order, len(result.problems)) == (None, 1)
    assert "exactly one input" in result.evidence


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: CheckpointEnsemble([model]), SourceFreeAdapter])
def test_head_pose_input_does_not_hide_order(model, wrap):
    head = 0.5 * torch.randn(60, 2)
    for data in [Record(image=IMAGES, head=head, gaze=GAZE), DataLoader(TensorDataset(IMAGES, head, GAZE), 7)]:
        assert check_gaze_model(wrap(WithHead(model)), data).order == "pitch, yaw"


def test_result_is_independent_of_data_form(model):
    expected = check_gaze_model(model, IMAGES)
    assert check_gaze_model(model, (batch for batch in IMAGES.split(7))) == expected
    assert check_gaze_model(model, TensorDataset(IMAGES, torch.full((60, 2), torch.nan))) == expected
    assert check_gaze_model(model, {"face": IMAGES.numpy()}, input_fn=lambda batch: batch["face"]) == expected
    wrapped = check_gaze_model(SourceFreeAdapter(model), {"face": IMAGES}, input_fn=lambda batch: batch["face"])
    assert wrapped == expected
    adapter = SourceFreeAdapter(model, input_fn=lambda images: images.permute(0, 3, 1, 2))
    assert check_gaze_model(adapter, IMAGES.permute(0, 2, 3, 1)).evidence == expected.evidence


def test_model_images_and_rng_are_unmodified():
    model, images = build_cnn().train(), IMAGES.clone()
    before, random_state = copy_state(model), torch.get_rng_state()
    check_gaze_model(model, DataLoader(images, 8, shuffle=True))
    assert model.training
    assert has_same_weights(copy_state(model), before)
    assert torch.equal(images, IMAGES)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_non_gaze_output_and_empty_data_raise(model):
    with pytest.raises(ValueError, match="pitch, yaw"):
        check_gaze_model(model, IMAGES, output_fn=lambda out: out[:, 0])
    with pytest.raises(ValueError, match="empty"):
        check_gaze_model(model, [])
