import math

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from gazeadapt import CheckpointEnsemble
from gazeadapt._torch.outputs import compute_std, reduce_members, select_prediction
from gazeadapt.errors import OutputError
from tests.helpers.models import Head

ANGLES, FEATURES, SCORES = torch.randn(5, 2), torch.randn(5, 64), torch.randn(5)


@pytest.mark.parametrize(
    "output",
    [
        ANGLES.unbind(1),
        [ANGLES[:, :1], ANGLES[:, 1]],
        (ANGLES, ANGLES + 1),
        (ANGLES[:, 0], "name", ANGLES[:, 1]),
        (ANGLES.unbind(1), FEATURES),
        (FEATURES, ANGLES),
        {"logits": FEATURES, "gaze": ANGLES},
        {"pitch": ANGLES[:, 0], "yaw": ANGLES[:, 1]},
    ],
)
def test_ambiguous_output_raises(output):
    with pytest.raises(OutputError, match=r"ambiguous.*output_fn"):
        select_prediction(output)


@pytest.mark.parametrize(
    "output",
    [
        (ANGLES, FEATURES),
        (ANGLES, SCORES),
        (ANGLES, None),
        {"logits": ANGLES, "features": FEATURES},
        {"gaze": ANGLES, "loss": 1},
    ],
)
def test_unambiguous_output_is_selected(output):
    assert select_prediction(output) is ANGLES


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_yaw_is_averaged_across_the_discontinuity(order):
    degrees = torch.tensor([[[10.0, 179], [0, 175], [0, 20]], [[12, -177], [0, -179], [0, -40]]])
    mean, deviations = reduce_members(degrees.deg2rad()[..., order])
    assert_close(mean.rad2deg(), torch.tensor([[11.0, -179], [0, 178], [0, -10]])[:, order])
    assert_close(compute_std(deviations)[0].rad2deg(), math.sqrt(2) * torch.tensor([1.0, 2])[order])


def test_values_that_are_not_angles_get_the_arithmetic_mean():
    predictions = torch.tensor([[[5.0, 3.1], [0, 3.3], [0, 3.1]], [[5, -3.1], [0, -3.3], [1, -3.1]]])
    assert torch.equal(reduce_members(predictions)[0], predictions.mean(0))


def test_prediction_view_does_not_retain_activation():
    storages = []

    def select_columns(activation):
        storages.append(StorageWeakRef(activation.untyped_storage()))
        return activation[:, :2]

    def generate_batches():
        yield from torch.randn(10, 3, 4)
        assert sum(not storage.expired() for storage in storages) <= 1

    assert CheckpointEnsemble(Head(select_columns, 100), device="cpu").predict(generate_batches()).shape == (30, 2)
