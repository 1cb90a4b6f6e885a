import re
import shutil
import sys
import zipfile
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gazeadapt import commands
from gazeadapt._training import trainer
from gazeadapt.gaze import angular_error
from tests.helpers.commands import (
    CHECKPOINTS,
    FACTORY,
    read_images,
    read_table,
    write_patches,
)


def test_changed_files_do_not_resume_and_invalid_option_keeps_state(run, monkeypatch):
    line = f"train {CHECKPOINTS} --epochs 2 --batch-size 15 --save-every 0 -o trained patches"
    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "_end_round", lambda _: 1 / 0)
        run(line, code=1)
    for changed, name, content in [
        ("starting weights", "checkpoints/epoch_1.pt", Path("checkpoints/epoch_0.pt").read_bytes()),
        ("inputs", "patches/0.png", Path("patches/1.png").read_bytes()),
        ("labels", "patches/labels.csv", Path("patches/labels.csv").read_bytes().replace(b"pitch,yaw", b"yaw,pitch")),
    ]:
        original = Path(name).read_bytes()
        Path(name).write_bytes(content)
        assert re.search(f"unfinished run.*{changed}.*--overwrite", run(line, code=1))
        Path(name).write_bytes(original)
    assert "lr must" in run(f"{line} --lr nan --overwrite", code=1)
    assert "Resuming from step 2" in run(line)


def test_interrupted_run_resumes_only_with_same_preprocessing(run, monkeypatch):
    line = "train model.py:grey patches --grey --std 0.5 --epochs 3 --keep 2 --batch-size 15 --save-every 0"
    run(f"{line} -o whole")
    take_step = trainer.Trainer._take_step

    def interrupt_at_step_3(self, *batches):
        if self.step == 3:
            raise KeyboardInterrupt
        take_step(self, *batches)

    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "_take_step", interrupt_at_step_3)
        run(f"{line} -o parts", code=130)
    for option in ("--mean 0.5", "--degrees"):
        assert "a run with preprocessing" in run(f"{line} -o parts {option}", code=1)
    assert "batch_size=15" in run(f"{line} -o parts --batch-size 16", code=1)
    shutil.copytree("parts", "restarted")
    assert "Resuming" not in run(f"{line} -o restarted --mean 0.5 --overwrite")
    assert "Resuming from step 3" in run(f"{line} -o parts")
    assert sorted(path.name for path in Path("parts").iterdir()) == sorted(
        path.name for path in Path("whole").iterdir()
    )
    assert "--overwrite" in run(f"{line} -o parts", code=1)
    trained = commands.open_model("parts", factory="model.py:grey")
    assert_close(
        trained.predict(read_images()), trained.predictor(2 * read_images(grey=True)).detach(), atol=2e-3, rtol=0
    )


def test_labels_that_are_not_gaze(run):
    rows = [f"{index}.png,{index},1,2" for index in range(30)]
    Path("patches/labels.csv").write_text("\n".join(["file,a,b,c", *rows]))
    run("train model:three patches --read columns=a,b,c --epochs 1 -o trained")
    del sys.modules["model"]
    assert "Mean absolute" in run("evaluate trained patches --factory model.py:three --read columns=a,b,c")
    run("adapt trained patches --factory model.py:three -o adapted")
    run("predict adapted patches --factory model.py:three -o values.csv")
    assert list(read_table("values.csv")[0]) == ["name", "output_0", "output_1", "output_2"]


def test_real_patches_are_trained_adapted_and_exported(run, real_data):
    with zipfile.ZipFile(real_data / "columbia_eyes.zip") as archive:
        names = archive.namelist()[::9]
        decoded = np.stack([cv2.imdecode(np.frombuffer(archive.read(name), np.uint8), 1) for name in names])
    images = nn.functional.avg_pool2d(torch.from_numpy(decoded).permute(0, 3, 1, 2).flip(1) / 255, 2)
    person, _, _, vertical, horizontal = torch.tensor([[*map(int, re.findall(r"-?\d+", name))] for name in names]).T
    gaze, new = torch.stack([vertical, -horizontal], 1).float().deg2rad(), person > 28
    write_patches("source", images[~new], gaze[~new])
    write_patches("tinted", 0.04 + images[new] * torch.tensor([0.4, 0.5, 0.65])[:, None, None], gaze[new])  # simulated

    run("train model.py:build source --epochs 6 --keep 2 --lr 3e-3 --batch-size 32 --mean 0.5 --std 0.25 -o trained")
    run(f"adapt trained tinted {FACTORY} -o adapted")
    result = commands.evaluate("adapted", "tinted", factory="model.py:build")
    print(result)
    assert result.error < 0.9 * result.before
    run(f"export adapted {FACTORY} -o adapted.onnx")
    (exported,) = onnxruntime.InferenceSession("adapted.onnx").run(None, {"image": read_images("tinted").numpy()})
    assert angular_error(torch.from_numpy(exported), gaze[new]).mean() == pytest.approx(result.error, rel=1e-4)
