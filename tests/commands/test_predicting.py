import csv
import errno
import re
import zipfile
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import torch
from torch.testing import assert_close

from gazeadapt import (
    SourceFreeAdapter,
    commands,
)
from gazeadapt.cli import main
from gazeadapt.commands import predicting, sources
from gazeadapt.datasets import Video, cheap_camera, render_eyes
from gazeadapt.gaze import GazeTracker
from tests.helpers.commands import (
    CHECKPOINTS,
    FACTORY,
    read_angles,
    read_images,
    read_table,
    snapshot_files,
    write_clip,
    write_patches,
)


def test_every_image_has_row_with_escaped_name(run):
    names = ["=1+1.png", "+a.png", "-a.png", "@a.png", "a;=b,é.png", "sub/=a.png"]
    write_patches("odd", *render_eyes(6), names)
    Path("odd/labels.csv").write_text("file,pitch,yaw\n-a.png,0,0")
    for _ in range(2):
        run("predict model.py:Pupil odd -o odd/gaze.csv --overwrite")
    assert {row["name"] for row in read_table("odd/gaze.csv")} == {*("'" + name for name in names[:4]), *names[4:]}
    assert '\n"a;=b,é.png",' in Path("odd/gaze.csv").read_text(encoding="utf-8")
    assert "6 of 6 samples" in run("adapt model.py:Pupil odd -o adapted")
    assert "\nwarning: " in "\n" + run("evaluate model.py:Pupil odd")


def test_corrupt_image_keeps_previous_table(run):
    Path("patches/29.png").write_text("cut short")
    Path("gaze.csv").write_text("earlier")
    before = snapshot_files()
    assert "29.png" in run("predict model.py:Pupil patches --order pitch,yaw -o gaze.csv --overwrite", code=1)
    assert snapshot_files() == before


def test_eye_model_gets_eye_patches_from_frames(run, clip):
    run(f"adapt {CHECKPOINTS} -o adapted patches")
    assert "--read does not apply" in run(f"predict adapted clip.mp4 {FACTORY} -o a.csv --read every=2", code=1)
    for name, flag in {"default": "", "eyes": "--region eyes", "face": "--region face"}.items():
        run(f"predict adapted clip.mp4 {FACTORY} -o {name}.csv {flag}")
    assert read_table("default.csv") == read_table("eyes.csv") != read_table("face.csv")
    [face] = GazeTracker(commands.open_model("adapted", factory="model.py:build"))(list(Video("clip.mp4"))[5])
    assert face.patch.image.shape == (24, 40, 3)


def test_frames_with_zero_one_and_two_faces(run, clip):
    run("predict model.py:FollowsHead clip.mp4 --size 48 --order pitch,yaw -o clip.csv --video arrows.mp4")
    assert clip == list(range(12))
    rows = read_table("clip.csv")
    assert [row["face"] for row in rows] == [""] * 4 + ["0"] * 4 + ["0", "1"] * 4
    assert set(rows[0].values()) == {"clip.mp4#0", ""}
    assert int(rows[-2]["right_px"]) < 80 < int(rows[-1]["left_px"])
    # The heads face straight ahead in the camera's coordinates, but not in their patches.
    assert all(abs(float(row["yaw_rad"])) < 0.01 for row in rows[4:])
    annotated = Video("arrows.mp4")
    assert annotated.fps == 12
    assert [bool((frame[..., 0] - frame[..., 2].astype(int)).max() > 80) for frame in annotated] == [False] * 4 + [
        True
    ] * 8
    assert "also an input" in run("predict x clip.mp4 -o new.csv --video clip.mp4 --overwrite", code=1)
    exported = commands.export("model.py:FollowsHead", "head.pt2", size=8)
    assert list(exported.inputs) == ["image", "head"]


def test_video_write_error_leaves_no_output(run, clip, monkeypatch):
    def raise_disk_full(frame, faces):
        if faces:
            raise OSError(errno.ENOSPC, "No space left on device")
        return frame

    monkeypatch.setattr(predicting, "draw_gaze", raise_disk_full)
    before = snapshot_files()
    line = "predict model.py:FollowsHead clip.mp4 --size 32 --order pitch,yaw -o clip.csv --video arrows.mp4"
    assert "No disk space for arrows.mp4" in run(line, code=1)
    assert snapshot_files() == before


def test_camera_rows_are_flushed_for_each_frame_and_kept_after_interrupt(run, clip, monkeypatch):
    row_counts = []

    class FakeWebcam:
        fps, declared = 12, 0

        def __init__(self, index):
            assert index == 3

        def __iter__(self):
            for frame in list(Video("clip.mp4"))[4:8]:
                yield frame
                row_counts.append(len(read_table("live.csv")))
            raise KeyboardInterrupt

    monkeypatch.setattr(sources, "Webcam", FakeWebcam)
    output = run("predict model.py:FollowsHead 3 --size 32 --order pitch,yaw -o live.csv --video live.mp4")
    assert "4 faces in 4 frames" in output and row_counts == [1, 2, 3, 4]
    assert len(list(Video("live.mp4"))) == 4


def test_unavailable_camera_keeps_previous_table(run, monkeypatch):
    monkeypatch.setattr(
        cv2, "VideoCapture", lambda index: SimpleNamespace(isOpened=lambda: False, release=lambda: None)
    )
    Path("live.csv").write_text("earlier")
    assert "camera 0" in run("predict model.py:Pupil 0 --size 32 --order pitch,yaw -o live.csv --overwrite", code=1)
    assert Path("live.csv").read_text() == "earlier"


def test_stream_flag_predicts_through_a_stream(run):
    run("train model.py:build patches --epochs 2 --batch-size 10 -o trained")
    write_patches("dim", 0.3 * cheap_camera(render_eyes(96)[0]), torch.zeros(96, 2))
    for name, flag in {"plain": "", "stream": "--stream"}.items():
        run(f"predict trained dim {FACTORY} -o {name}.csv {flag}")
    adapter = SourceFreeAdapter(commands.open_model("trained", factory="model.py:build"))
    assert_close(read_angles("stream.csv"), adapter.stream().predict(list(read_images("dim").split(32))))
    assert not torch.allclose(read_angles("stream.csv"), read_angles("plain.csv"))


def test_standard_output_holds_only_rows(capsys):
    assert main(["predict", "model.py:Pupil", "patches", "-o", "-"]) == 0
    rows = list(csv.reader(capsys.readouterr().out.splitlines()))
    assert [len(row) for row in rows] == [3] * 31 and not Path("-").exists()


def test_whole_frames_are_resized_only_with_patches_flag(run, clip):
    write_patches("frames", torch.zeros(2, 3, 540, 960), torch.zeros(2, 2))
    assert "--patches" in run("predict model.py:Pupil frames --size 32 --order pitch,yaw -o a.csv", code=1)
    assert "--patches" in run("evaluate model.py:Pupil frames --size 32", code=1)
    assert "--size" in run("evaluate model.py:Pupil frames --patches", code=1)
    assert "resized from 540x960" in run("predict model.py:Pupil frames --size 32 --patches -o a.csv")
    assert "whole frames" in run("predict model.py:Pupil patches --size 32 --frames -o b.csv")
    patches = [(36, 60), (224, 224), (448, 448), (200, 180)]
    assert [size for size in [*patches, (120, 160), (288, 384), (1080, 1080)] if sources.is_patch_size(size)] == patches


def test_real_video_is_adapted_and_predicted(run, real_data):
    with zipfile.ZipFile(real_data / "pointing04_frames.zip") as archive:
        names = [name for name in archive.namelist() if re.search(r"\d\+0[-+](0|30)\.jpg", name)]
        frames = [cv2.imdecode(np.frombuffer(archive.read(name), np.uint8), 1) for name in names]
    write_clip("clip.mp4", [*frames, 0 * frames[0]])
    run("adapt model.py:FollowsHead clip.mp4 --size 64 -o adapted")
    run("predict adapted clip.mp4 --factory model.py:FollowsHead -o clip.csv --video arrows.mp4")
    *rows, empty_row = read_table("clip.csv")
    pans = [int(re.findall(r"[-+]\d+", name)[1]) for name in names]
    yaws = np.reshape([float(row["yaw_rad"]) for row in rows], (3, 3))  # a row for each person
    assert np.corrcoef((yaws - yaws.mean(1, keepdims=True)).ravel(), pans)[0, 1] > 0.9
    assert np.corrcoef(yaws.ravel(), pans)[0, 1] > 0.8  # lower, because each face has its own offset
    assert empty_row["face"] == "" and len(list(Video("arrows.mp4"))) == len(names) + 1
