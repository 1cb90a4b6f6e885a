from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

from gazeadapt import commands
from gazeadapt.commands.factories import call_factory
from gazeadapt.datasets import render_eyes
from gazeadapt.gaze import Camera, DlibLandmarks
from gazeadapt.gaze.pose import CENTRE, FACE, IBUG
from tests.helpers.commands import CHECKPOINTS, read_angles, read_images, read_table, write_patches


def test_calibration_file_applies_in_evaluate_predict_and_export(run):
    images = render_eyes(40)[0]
    gaze = call_factory("model.py:Pupil", 0)(images) + torch.tensor([0.1, -0.2])
    write_patches("nine", images[:9], gaze[:9])
    write_patches("test", images[9:], gaze[9:])
    assert "9 samples" in run("calibrate model.py:Pupil nine -o user.calibration")
    assert "--overwrite" in run("calibrate model.py:Pupil nine -o user.calibration", code=1)

    result = commands.evaluate("model.py:Pupil", "test", calibration="user.calibration")
    assert result.before > 10 and result.error < 1
    run("predict model.py:Pupil test --calibration user.calibration -o gaze.csv")
    assert_close(read_angles("gaze.csv"), gaze[9:], atol=0.03, rtol=0)
    run("export model.py:Pupil --size 24x40 --calibration user.calibration -o user.pt2")
    assert_close(torch.export.load("user.pt2").module()(read_images("test")), read_angles("gaze.csv"))


def test_gaze_labels_keep_a_declared_model_in_gaze_units():
    result = commands.calibrate(
        "model.py:build", "patches", "a.calibration", checkpoints="checkpoints", order="pitch,yaw"
    )
    assert result.report.same_units


def test_calibration_of_other_weights_is_rejected(run):
    run(f"calibrate {CHECKPOINTS} -o user.calibration patches")
    run(f"evaluate {CHECKPOINTS} --calibration user.calibration patches")
    assert "weights" in run(f"evaluate {CHECKPOINTS} --last 1 --calibration user.calibration patches", code=1)


def test_screen_calibrated_model_gives_points_on_video(run, clip):
    images = nn.functional.interpolate(render_eyes(12)[0], 32)
    write_patches("screen", images, 960 + 2000 * call_factory("model.py:Pupil", 0)(images))
    run("calibrate model.py:Pupil screen --read columns=pitch,yaw -o calibrated")
    run("predict calibrated clip.mp4 --factory model.py:Pupil -o points.csv")
    row = read_table("points.csv")[5]
    assert row["pitch_rad"] == "" and 0 < float(row["point_x"]) < 1920


def test_frames_with_points_give_screen_calibration(run, monkeypatch):
    """The frame's red and green levels encode the gaze, and the points are its projection on the camera's plane."""
    with Path("model.py").open("a") as file:
        file.write("class Colour(nn.Module):\n    def forward(self, x):\n        return x[:, :2, 16, 16] - 0.5\n")
    landmarks = np.zeros((68, 3))
    landmarks[IBUG] = FACE - CENTRE
    landmarks[:, 2] += 700
    projected = (landmarks / landmarks[:, 2:]) @ Camera.guess(320, 240).matrix[:2].T
    monkeypatch.setattr(DlibLandmarks, "__call__", lambda *_: [projected])
    gaze = torch.cartesian_prod(*[torch.tensor([-0.2, 0.0, 0.2])] * 2)
    points = 700 * torch.stack([gaze[:, 1].tan(), gaze[:, 0].tan() / gaze[:, 1].cos()], 1)
    write_patches("frames", nn.functional.pad(gaze + 0.5, (0, 1))[..., None, None].expand(-1, -1, 240, 320), points)

    run("calibrate model.py:Colour frames --size 32 --read columns=pitch,yaw -o screen.json")
    run("predict model.py:Colour frames --size 32 --screen screen.json -o points.csv")
    actual = torch.tensor([[float(row["point_x"]), float(row["point_y"])] for row in read_table("points.csv")])
    assert_close(actual, points, atol=5, rtol=0)
