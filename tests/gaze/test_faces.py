"""From frames to patches and gaze."""

import itertools
import re
import subprocess
import sys
import zipfile
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from gazeadapt import CheckpointEnsemble, Preprocessing, SourceFreeAdapter
from gazeadapt._data.batches import Record
from gazeadapt.gaze import Camera, DlibLandmarks, FacePatches, GazeTracker, draw_gaze, landmarks
from gazeadapt.gaze.pose import CENTRE, FACE, IBUG
from tests.helpers.models import build_cnn, copy_state, has_same_weights, make_checkpoints

CAMERA = Camera.guess(640, 480)
FRAME = cv2.resize(np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8), (640, 480))
LEFT, RIGHT = np.array([-150.0, 30, 600]), np.array([200.0, -50, 700])


def make_finder(*centres):
    """Return a landmark finder that detects upright heads at these positions."""

    def project_head(centre):
        points = np.tile(centre, (68, 1))
        points[IBUG] += FACE - CENTRE
        return (points / points[:, 2:]) @ CAMERA.matrix[:2].T

    return lambda frame: [project_head(centre) for centre in centres]


class ConstantGaze(nn.Module):
    def __init__(self, *angles):
        super().__init__()
        self.angles = torch.tensor(angles, dtype=torch.float32)

    def forward(self, image):
        return self.angles.expand(len(image), -1)

    def predict(self, path):
        raise AssertionError("a module's own predict may take anything")


class HeadAsGaze(nn.Module):
    def forward(self, image, head):
        return head


@pytest.fixture(scope="module")
def pointing(real_data):
    with zipfile.ZipFile(real_data / "pointing04_frames.zip") as archive:
        return {
            name: cv2.imdecode(np.frombuffer(archive.read(name), np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
            for name in archive.namelist()
        }


def test_head_pose_correlates_with_real_labels(pointing):
    tracker = GazeTracker(ConstantGaze(0, 0), size=(8, 8))
    detections = [(name, face) for name, frame in pointing.items() for face in tracker(frame)]
    pitch, yaw = np.degrees([face.head.angles for _, face in detections]).T
    tilt, pan = np.array([re.findall(r"[+-]\d+", name) for name, _ in detections], float).T
    for name, label, estimate in [("yaw", pan, yaw), ("pitch", tilt, pitch)]:
        correlation, slope = np.corrcoef(label, estimate)[0, 1], np.polyfit(label, estimate, 1)[0]
        print(f"{name}: correlation {correlation:.3f}, slope {slope:.2f}, {len(detections)}/{len(pointing)} frames")
    assert len(dict(detections)) == len(detections) >= 90
    assert np.corrcoef(pan, yaw)[0, 1] > 0.9
    assert np.corrcoef(tilt, pitch)[0, 1] > 0.8


def test_real_frames_with_two_faces_and_none(pointing):
    frame, find = pointing["person02146+0+0.jpg"], DlibLandmarks()
    (alone,) = find(frame)
    first, second = GazeTracker(build_cnn())(np.hstack([frame, frame]))
    assert np.abs(first.landmarks - alone).mean() < 2
    assert np.abs(second.landmarks - alone - (384, 0)).mean() < 2
    assert find(np.zeros_like(frame)) == find(frame[:1, :1]) == []


def test_large_frame_is_downscaled_for_detection_only(pointing, monkeypatch):
    frame = np.zeros((1080, 1920, 3), np.uint8)
    frame[300:876, 900:1668] = cv2.resize(pointing["person07146+0+0.jpg"], None, fx=2, fy=2)
    detect, locate = landmarks._load_models()
    searched = []

    def record_shape(image, times):
        searched.append(image.shape[:2])
        return detect(image, times)

    monkeypatch.setattr(landmarks, "_load_models", lambda: (record_shape, locate))
    (downscaled,), (full_size,) = DlibLandmarks()(frame), DlibLandmarks(smallest=80)(frame)
    assert searched == [(640, 1138), (1080, 1920)]
    assert np.abs(downscaled - full_size).mean() < 2


def test_smallest_enables_small_faces(pointing):
    small = cv2.resize(pointing["person07146+0+0.jpg"], None, fx=0.33, fy=0.33, interpolation=cv2.INTER_AREA)
    assert (len(DlibLandmarks()(small)), len(DlibLandmarks(smallest=40)(small))) == (0, 1)


def test_eye_contact_points_at_camera():
    faces = GazeTracker(ConstantGaze(0, 0), find_landmarks=make_finder(RIGHT, LEFT))(FRAME)
    for face, centre in zip(faces, [LEFT, RIGHT], strict=True):
        np.testing.assert_allclose(face.head.centre, centre, atol=0.01)
        np.testing.assert_allclose(face.vector, -centre / np.linalg.norm(centre), atol=1e-6)
        assert face.angles[1] == pytest.approx(np.arctan2(centre[0], centre[2]))
        assert face.box == tuple(np.rint([*face.landmarks.min(0), *face.landmarks.max(0)]))


def test_head_pose_reaches_model_in_patch_coordinates():
    (face,) = GazeTracker(HeadAsGaze(), find_landmarks=make_finder(RIGHT))(FRAME)
    assert abs(face.patch.head[1]) > 0.2
    np.testing.assert_allclose(face.vector, [0, 0, -1], atol=1e-5)


def test_faces_share_one_batch():
    class ShapeRecorder:
        batches = ()

        def predict(self, batch):
            self.batches += (batch["image"].shape,)
            return np.zeros((len(batch["image"]), 2))

    model = ShapeRecorder()
    assert GazeTracker(model, find_landmarks=make_finder())(FRAME) == []
    GazeTracker(model, None, make_finder(LEFT, RIGHT), (48, 32), region="face")(FRAME)
    assert model.batches == ((2, 3, 32, 48),)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: CheckpointEnsemble([model]), SourceFreeAdapter])
def test_gaze_is_independent_of_other_faces_and_wrapper(wrap, device):
    model = build_cnn().train()
    before, random_state = copy_state(model), torch.get_rng_state()
    (alone,) = GazeTracker(model, None, make_finder(RIGHT), (32, 32), device=device)(FRAME)
    assert torch.equal(torch.get_rng_state(), random_state)
    _, together = GazeTracker(wrap(model), None, make_finder(RIGHT, LEFT), (32, 32), device=device)(FRAME)
    np.testing.assert_allclose(together.vector, alone.vector, atol=1e-4)
    assert model.training
    assert has_same_weights(copy_state(model), before)


def test_face_patches_match_tracker_inputs():
    frames = [np.roll(FRAME, 9 * shift, 1) for shift in range(12)]
    find = make_finder(LEFT, RIGHT)
    patches = FacePatches(iter(frames), None, lambda frame: [] if (frame == FRAME).all() else find(frame), (32, 32))
    sample = patches[3]
    assert (len(patches), type(sample), sample["frame"]) == (22, Record, 2)
    adapter = SourceFreeAdapter(make_checkpoints(build_cnn()), "unrega", steps=1, progress=False).fit(patches)
    _, face = GazeTracker(adapter, None, find, (32, 32))(frames[2])
    torch.testing.assert_close(sample["image"], torch.from_numpy(face.patch.image).permute(2, 0, 1) / 255)
    torch.testing.assert_close(sample["head"], torch.from_numpy(face.patch.head).float())
    np.testing.assert_allclose(face.patch.to_camera(adapter.predict(patches)[3]), face.vector, atol=1e-5)


def test_field_of_view_is_independent_of_patch_size():
    small, large = (FacePatches([FRAME], None, make_finder(LEFT), (side, side))[0]["image"] for side in (56, 224))
    torch.testing.assert_close(large[:, ::4, ::4], small, atol=0.01, rtol=0)


def test_channel_order_grey_and_alpha():
    def get_patch_colour(*pixel):
        return FacePatches([np.full((480, 640, len(pixel)), pixel, np.uint8)], None, make_finder(LEFT))[0]["image"][
            :, 9, 9
        ]

    assert get_patch_colour(255, 0, 0).tolist() == get_patch_colour(255, 0, 0, 7).tolist() == [1, 0, 0]
    assert get_patch_colour(255).tolist() == [1, 1, 1]


@pytest.mark.parametrize(("angles", "direction"), [((0.4, 0), (0, -1)), ((0, 0.4), (-1, 0)), ((0, 0), (0, 0))])
def test_arrows_follow_gaze(angles, direction):
    frame = np.zeros_like(FRAME)
    drawn = draw_gaze(frame, GazeTracker(ConstantGaze(*angles), find_landmarks=make_finder(LEFT))(frame))
    rows, columns = np.nonzero(drawn[..., 0] > drawn[..., 2])
    offset = np.array([columns.mean(), rows.mean()]) - (160, 272)
    assert np.sign(np.trunc(offset / 10)).tolist() == list(direction)
    assert not frame.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda find: GazeTracker(ConstantGaze(3, 12), None, find)(FRAME), "cannot be radians"),
        (lambda find: GazeTracker(ConstantGaze(0, 0, -1), None, find)(FRAME), "to_angles"),
        (lambda find: GazeTracker(ConstantGaze(0, np.nan), None, find)(FRAME), "NaN"),
        (lambda find: GazeTracker(build_cnn(), Camera.guess(1280, 720), find)(FRAME), "640 x 480.*1280 x 720"),
        (lambda find: GazeTracker(build_cnn(), "camera.xml", find), "Camera.load"),
        (lambda find: GazeTracker(build_cnn(), None, find, 224), "width, height"),
        (lambda find: GazeTracker(build_cnn(), None, find)(FRAME / 255), "uint8"),
        (lambda find: GazeTracker(build_cnn(), None, find)(None), "NumPy array"),
        (lambda find: GazeTracker(build_cnn(), None, lambda frame: find(frame)[0])(FRAME), "for each face"),
        (lambda find: FacePatches(FRAME, None, find), r"\[frame\]"),
        (lambda find: FacePatches([FRAME] * 3, None, make_finder()), "No face was found in 3 frames"),
        (lambda find: FacePatches(itertools.repeat(FRAME[:2, :2]), None, make_finder()), "20,000 frames"),
        (lambda find: GazeTracker(build_cnn(), None, find, (256, 64)), "region must be"),
        (lambda find: GazeTracker(build_cnn(), None, find, smoothing=1), "smoothing must be"),
        (lambda find: GazeTracker(build_cnn(), None, find, screen="screen.json"), "ScreenCalibration"),
        (lambda find: DlibLandmarks(smallest=5), "at least 40"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(make_finder(LEFT))


def test_import_needs_no_extra():
    code = "import sys; sys.modules.update(cv2=None, dlib=None, scipy=None); import gazeadapt.gaze as g; "
    result = subprocess.run([sys.executable, "-c", code + "g.DlibLandmarks()(0)"], capture_output=True, text=True)
    assert "'faces' extra" in result.stderr


def test_input_fn_and_output_fn_run_around_an_adapter():
    adapter = SourceFreeAdapter(ConstantGaze(0, 20))
    options = {"input_fn": lambda batch: batch["image"], "output_fn": torch.deg2rad, "device": "cpu"}
    (face,) = GazeTracker(adapter, None, make_finder(np.array([0.0, 0, 600])), **options)(FRAME)
    assert np.degrees(face.angles) == pytest.approx([0, 20], abs=1e-3)


class MarkerGaze(nn.Module):
    """Predicts a yaw proportional to the brightness centroid's offset, as a pupil detector would."""

    def forward(self, image):
        columns = image.sum((1, 2))
        centroid = (columns * torch.linspace(-1, 1, image.shape[3])).sum(1) / columns.sum(1)
        return torch.stack([torch.zeros(len(image)), -centroid], 1)


@pytest.mark.parametrize(("size", "region"), [((60, 36), None), ((64, 64), "eyes")])
def test_eye_model_gets_both_eyes_with_the_right_one_mirrored(size, region):
    """Each marker is 6 mm to image left of an eye's centre: 0.32 of the half-width of a 37.5 mm patch."""
    frame, centre = np.zeros_like(FRAME), np.array([0.0, 20, 300])
    eyes = FACE[:4].reshape(2, 2, 3).mean(1) - CENTRE + centre
    for (x, y, z), colour in zip(eyes, [(255, 0, 0), (0, 255, 0)], strict=True):  # the right eye is at image left
        cv2.circle(frame, (round(320 + 640 * (x - 6) / z), round(240 + 640 * y / z)), 3, colour, -1)
    find = make_finder(centre)
    left, right = FacePatches([frame], None, find, size, region=region)
    assert left["image"].shape == (3, size[1], size[0])
    assert (left["image"].sum((1, 2)).argmax(), right["image"].sum((1, 2)).argmax()) == (1, 0)
    assert MarkerGaze()(torch.stack([left["image"], right["image"]]))[:, 1] == pytest.approx([0.32, -0.32], abs=0.04)
    torch.testing.assert_close(left["head"], right["head"])  # the head is symmetric about the camera's axis
    (face,) = GazeTracker(MarkerGaze(), None, find, size, region=region)(frame)
    np.testing.assert_allclose(face.origin, eyes.mean(0), atol=0.5)
    assert face.angles[1] == pytest.approx(0.32, abs=0.03)
    (face,) = GazeTracker(HeadAsGaze(), None, make_finder(RIGHT), size, region=region)(frame)
    np.testing.assert_allclose(face.vector, [0, 0, -1], atol=1e-5)


def test_smoothing_averages_each_face_separately_and_restarts_after_a_gap():
    class YawPerSide:
        yaws = (0.2, -0.2)

        def predict(self, batch):
            return torch.tensor([[0, self.yaws[int(x > 0)]] for x in batch["position"][:, 0]])

    def get_yaws(*positions):
        centres[:] = positions
        return [np.arctan2(*-(face.patch.rotation @ face.vector)[[0, 2]]) for face in tracker(FRAME)]

    model, centres = YawPerSide(), []
    tracker = GazeTracker(model, None, lambda frame: make_finder(*centres)(frame), (8, 8), smoothing=0.75)
    assert get_yaws(LEFT, RIGHT) == pytest.approx([0.2, -0.2])
    model.yaws = (0.0, 0.0)
    assert get_yaws(RIGHT) == pytest.approx([-0.15], abs=1e-3)  # now the first in the list
    assert get_yaws(LEFT, RIGHT) == pytest.approx([0, -0.1125], abs=1e-3)
    assert get_yaws() == []
    assert get_yaws(RIGHT) == pytest.approx([0], abs=1e-6)


def test_smoothing_averages_directions_not_angles():
    model = Mock(spec=["predict"], predict=Mock(side_effect=torch.tensor([[[0, 179.0]], [[0, -179]]]).deg2rad()))
    tracker = GazeTracker(model, None, make_finder(np.array([0.0, 0, 600])), (8, 8), smoothing=0.5)
    tracker(FRAME)
    np.testing.assert_allclose(tracker(FRAME)[0].vector, [0, 0, 1], atol=1e-5)


@pytest.mark.parametrize(("size", "patch_count"), [((36, 60), 2), ((48, 48), 1)])
def test_saved_size_selects_patch_size_and_region(tmp_path, size, patch_count):
    CheckpointEnsemble(build_cnn(), input_fn=Preprocessing(size)).save_pretrained(tmp_path)
    adapter = SourceFreeAdapter(CheckpointEnsemble.from_pretrained(tmp_path, build_cnn))
    for options in ({}, {"output_fn": torch.neg}):
        (face,) = GazeTracker(adapter, None, make_finder(LEFT), **options)(FRAME)
        assert [patch.image.shape[:2] for patch in face.patches] == [size] * patch_count


def test_output_declared_not_gaze_is_not_rotated():
    (face,) = GazeTracker(ConstantGaze(0.5, -1), None, make_finder(LEFT), input_fn=Preprocessing(8, not_gaze=True))(
        FRAME
    )
    assert (face.point.tolist(), face.vector) == ([0.5, -1], None)


def test_stream_sees_each_frame_once():
    adapter, find = SourceFreeAdapter(build_cnn(), input_fn=Preprocessing(16), progress=False), make_finder(LEFT)
    tracker, reference = GazeTracker(stream := adapter.stream(), None, find), adapter.stream()
    for frame in (np.roll(FRAME, 9 * shift, 1) // 4 for shift in range(6)):
        (face,) = tracker(frame)
        expected = reference(FacePatches([frame], None, find, (16, 16))[0]["image"][None])
        np.testing.assert_allclose(face.vector, face.patch.to_camera(expected[0]), atol=1e-5)
    assert stream.report.to_dict() == reference.report.to_dict()
