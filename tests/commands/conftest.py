import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gazeadapt.cli import main
from gazeadapt.commands.factories import call_factory
from gazeadapt.datasets import cheap_camera, render_eyes
from gazeadapt.gaze import Camera, DlibLandmarks
from gazeadapt.gaze.pose import CENTRE, FACE, IBUG
from gazeadapt.reporting import html_report
from tests.helpers.commands import MODELS, write_clip, write_patches


@pytest.fixture(autouse=True)
def create_project(tmp_path, monkeypatch):
    """A user's working directory. Drawing charts is slow and tested elsewhere."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(html_report, "_render_chart", lambda *_, **__: "")
    Path("model.py").write_text(MODELS)
    images, gaze = render_eyes(30)
    write_patches("patches", cheap_camera(images), gaze)
    Path("checkpoints").mkdir()
    model = call_factory("model.py:build", 0)
    for epoch in range(2):
        model[-1].bias.data += 0.01
        torch.save(model.state_dict(), f"checkpoints/epoch_{epoch}.pt")


@pytest.fixture
def run(capsys):
    def call(line, code=0):
        returned, (out, err) = main(shlex.split(line)), capsys.readouterr()
        assert returned == code, err
        assert not re.search(r"Traceback|\.py:\d+: \w*Warning", err)
        return out + err

    return call


@pytest.fixture
def clip(monkeypatch):
    """Twelve frames that grow brighter, in which a fake landmark finder sees no face, then one, then two."""
    write_clip("clip.mp4", [np.full((120, 160, 3), 10 + 20 * index, np.uint8) for index in range(12)])
    searched = []

    def find(_, frame):
        searched.append(round((frame.mean() - 10) / 20))
        points = np.zeros((68, 3))
        points[IBUG] = FACE - CENTRE
        heads = [points + np.array([x, 0, 700]) for x in (150, -150)][: searched[-1] // 4]
        return [(head / head[:, 2:]) @ Camera.guess(160, 120).matrix[:2].T for head in heads]

    monkeypatch.setattr(DlibLandmarks, "__call__", find)
    return searched
