"""Screen points, on simulated geometry and on real frames."""

import itertools
import json
import re
import runpy
import zipfile
from pathlib import Path
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch import nn

from gazeadapt import CheckpointEnsemble, SourceFreeAdapter
from gazeadapt.datasets import Video
from gazeadapt.errors import ArgumentError, BatchError, FileFormatError
from gazeadapt.gaze import Camera, DlibLandmarks, FacePatches, GazeTracker, ScreenCalibration, draw_gaze, normalise
from gazeadapt.gaze.pose import CENTRE, FACE, IBUG
from tests.helpers.dataset_fixtures import write_video
from tests.helpers.models import build_cnn

CAMERA, FRAME = Camera.guess(640, 480), np.zeros((480, 640, 3), np.uint8)
MM_PER_PIXEL = 0.276  # a 24-inch screen of 1920 x 1080
GRID = list(itertools.product([100, 960, 1820], [60, 540, 1020]))


class Simulation:
    """A person at 600 mm from a screen below a tilted camera, and a model that sees their gaze with errors."""

    def __init__(self, seed=0, gain=1.0, offset=(0, 0), noise=0.0, tilt_degrees=0, blink_rate=0):
        self.rng, self.gain, self.offset = np.random.default_rng(seed), gain, offset
        self.noise, self.blink_rate, self.tilt = noise, blink_rate, Rotation.from_euler("x", tilt_degrees, degrees=True)

    def generate_samples(self, points, movement_mm=0):
        for point in points:
            self.target = self.tilt.apply([(960 - point[0]) * MM_PER_PIXEL, 15 + point[1] * MM_PER_PIXEL, 0])
            self.centre = [0, 60, 600] + self.rng.uniform(-1, 1, 3) * (1, 0.5, 1) * movement_mm
            self.rotation = Rotation.from_rotvec(self.rng.uniform(-1, 1, 3) * movement_mm / 700).as_matrix()
            yield FRAME, point

    def find_landmarks(self, frame):
        points = np.tile(self.centre, (68, 1))
        points[IBUG] += (FACE - CENTRE) @ self.rotation.T
        return [(points / points[:, 2:]) @ CAMERA.matrix[:2].T]

    def predict(self, batch):
        """A second patch is the mirrored right eye."""
        patches = (normalise(FRAME, CAMERA, self.rotation, centre, size=(1, 1)) for centre in batch["position"])
        angles = np.array([patch.gaze(self.target) for patch in patches]) * [[1, 1], [1, -1]][: len(batch["image"])]
        blink = (-0.5, 0) if self.rng.random() < self.blink_rate else 0
        return self.gain * angles + self.offset + self.rng.normal(0, self.noise, 2) + blink

    def create_tracker(self, **options):
        return GazeTracker(self, None, self.find_landmarks, (4, 4), **options)

    def collect_faces(self, tracker, points, movement_mm):
        return [tracker(frame)[0] for frame, _ in self.generate_samples(points, movement_mm)]


@pytest.mark.parametrize("region", ["face", "eyes"])
def test_exact_gaze_recovers_screen_geometry(region):
    simulation = Simulation()
    tracker = simulation.create_tracker(region=region)
    assert not tracker.predicts_points and simulation.collect_faces(tracker, [(0, 0)], 0)[0].point is None
    assert tracker.calibrate(simulation.generate_samples(GRID)).predicts_points
    expected = [[-MM_PER_PIXEL, 0, 960 * MM_PER_PIXEL], [0, MM_PER_PIXEL, 15], [0, 0, 0]]
    np.testing.assert_allclose(tracker.screen.plane, expected, rtol=0.01, atol=0.5)
    points = [(300, 200), (1700, 900), (-400, 1500)]
    np.testing.assert_allclose([face.point for face in simulation.collect_faces(tracker, points, 120)], points, atol=3)


@pytest.mark.parametrize("seed", range(3))
def test_points_survive_head_movement(seed):
    """Calibrate with a stationary head, then move it by up to 120 mm. The baseline is a linear map of the angles."""
    offset = np.random.default_rng(seed).normal(0, 0.06, 2)
    simulation = Simulation(seed, gain=0.7, offset=offset, noise=0.02, tilt_degrees=10, blink_rate=0.05)
    tracker = simulation.create_tracker().calibrate(simulation.generate_samples(GRID * 10))
    simulation.noise = simulation.blink_rate = 0  # the errors below are the calibration's alone
    points = simulation.rng.uniform(0, (1920, 1080), (30, 2))
    still, moved = (simulation.collect_faces(tracker, points, movement_mm) for movement_mm in (0, 120))

    def compute_error_mm(estimates):
        return MM_PER_PIXEL * np.linalg.norm(estimates - points, axis=1).mean()

    def compute_baseline_error_mm(get_features):
        before, after = (np.array([[*get_features(face), 1] for face in faces]) for faces in (still, moved))
        return compute_error_mm(after @ np.linalg.lstsq(before, points)[0])

    errors = [compute_error_mm([face.point for face in faces]) for faces in (still, moved)]
    camera_baseline = compute_baseline_error_mm(lambda face: face.angles)
    patch_baseline = compute_baseline_error_mm(lambda face: (face.patch.rotation @ face.vector)[:2])
    print("still {:.0f}, moved {:.0f}; baselines {:.0f}, {:.0f} mm".format(*errors, camera_baseline, patch_baseline))
    assert errors[1] < 21  # 2 degrees at 600 mm
    assert errors[1] < min(camera_baseline, patch_baseline) / 2


def test_smoothing_reduces_point_noise():
    simulation = Simulation()
    screen = simulation.create_tracker().calibrate(simulation.generate_samples(GRID)).screen
    simulation.noise = 0.03
    trackers = (simulation.create_tracker(screen=screen, smoothing=smoothing) for smoothing in (0, 0.8))
    raw, smoothed = ([face.point for face in simulation.collect_faces(t, [(900, 500)] * 80, 0)] for t in trackers)
    assert np.std(smoothed[10:], axis=0).mean() < 0.5 * np.std(raw, axis=0).mean()  # a third, in expectation


def test_gaze_away_from_screen_has_no_point():
    simulation = Simulation()
    tracker = simulation.create_tracker().calibrate(simulation.generate_samples(GRID))
    simulation.offset = (0, 2)
    assert simulation.collect_faces(tracker, [(960, 540)], 0)[0].point is None


def test_failed_calibration_keeps_previous_screen():
    simulation = Simulation()
    tracker = simulation.create_tracker().calibrate(simulation.generate_samples(GRID))
    screen, generate = tracker.screen, simulation.generate_samples
    shuffled = [GRID[index] for index in np.random.default_rng(0).permutation(9)]
    for samples, error, message in [
        (generate([*GRID[:2], GRID[-1]] * 3), BatchError, "9 faces at 3 points"),
        (generate([(x, x) for x in range(0, 1000, 200)]), BatchError, "not on one line"),
        ([(FRAME, None)] * 9, BatchError, "0 faces"),
        (((frame, point) for (frame, _), point in zip(generate(GRID), shuffled, strict=True)), BatchError, "follow"),
        (
            ((frame, point) for (frame, _), point in zip(generate([GRID[4]] * 9), GRID, strict=True)),
            BatchError,
            "follow",
        ),
        ([FRAME], ArgumentError, "pairs"),
        ([(FRAME, (1, np.nan))], ArgumentError, "finite"),
    ]:
        with pytest.raises(error, match=message):
            tracker.calibrate(samples)
    assert tracker.screen is screen


def test_save_and_load(tmp_path):
    screen = ScreenCalibration(np.arange(9.0).reshape(3, 3), np.array([0.7, 0.8]), np.array([0.1, -0.1]), 12.5)
    screen.save(path := tmp_path / "screen.json")
    np.testing.assert_equal(vars(ScreenCalibration.load(path)), vars(screen))
    with pytest.raises(FileExistsError):
        screen.save(path)
    for text in ["{}", "[1]", path.read_text().replace("0.7", "NaN"), path.read_text()[:50]]:
        path.write_text(text)
        with pytest.raises(FileFormatError, match=r"screen\.json"):
            ScreenCalibration.load(path)


class HeadAsGaze(nn.Module):
    def forward(self, image, head):
        return head


def test_screen_of_other_weights_is_rejected(tmp_path):
    simulation, checkpoints = Simulation(), [build_cnn().eval() for _ in range(2)]
    checkpoints[1].load_state_dict({key: value * 1.01 for key, value in checkpoints[0].state_dict().items()})
    tracker = GazeTracker(CheckpointEnsemble(checkpoints), None, simulation.find_landmarks, (8, 8))
    tracker._predictor = simulation.create_tracker()._predictor  # supplies a gaze that follows the points
    tracker.calibrate(simulation.generate_samples(GRID)).screen.save(tmp_path / "screen.json")
    screen, adapter = ScreenCalibration.load(tmp_path / "screen.json"), SourceFreeAdapter(checkpoints, "adabn")
    stream, images = adapter.stream(), torch.rand(60, 3, 8, 8)
    stream.predict(list((images + 2).split(4)))
    for same in (checkpoints, adapter, adapter.model, stream):
        assert GazeTracker(same, screen=screen).screen is screen
    calibrated = SourceFreeAdapter(checkpoints).calibrate((images, adapter.predict(images) + 0.1))
    for other in (checkpoints[0], calibrated, adapter.fit(images), adapter.stream()):
        with pytest.raises(FileFormatError, match="fitted to other weights"):
            GazeTracker(other).screen = screen


def test_screen_without_fingerprint_still_opens(tmp_path):
    numbers = {"plane": np.eye(3).tolist(), "gain": [1, 1], "offset": [0, 0], "error": 2}
    (tmp_path / "screen.json").write_text(json.dumps({"format": "gazeadapt-screen-1"} | numbers))
    assert GazeTracker(build_cnn(), screen=ScreenCalibration.load(tmp_path / "screen.json")).screen.error == 2


@pytest.mark.parametrize("region", ["face", "eyes"])
def test_screen_calibrated_adapter_gives_its_output_as_point(region):
    simulation = Simulation()
    frames = (frame for frame, _ in simulation.generate_samples(GRID * 2, 100))
    patches = FacePatches(frames, None, simulation.find_landmarks, (4, 4))
    [batch] = torch.utils.data.DataLoader(patches, 18)
    batch["point"] = 900 + 2000 * batch["head"].flip(1) + 3 * batch["position"][:, :2]
    adapter = SourceFreeAdapter(HeadAsGaze(), progress=False)
    tracker = GazeTracker(adapter, None, simulation.find_landmarks, (4, 4), region=region)
    adapter.calibrate(batch, features=["position"])
    (face,) = tracker(FRAME)
    assert tracker.predicts_points and face.vector is None and face.angles is None
    sample = FacePatches([FRAME], None, simulation.find_landmarks, (4, 4), region=region)
    np.testing.assert_allclose(face.point, adapter.predict(sample)[0], rtol=1e-5)
    assert draw_gaze(FRAME, [face]).any()
    with pytest.raises(ArgumentError, match="already calibrated"):
        tracker.calibrate(simulation.generate_samples(GRID))


def test_real_video_is_calibrated_to_markers(real_data, tmp_path):
    """In Pointing'04, people turn their head towards markers, so the head's direction serves as the gaze."""
    with zipfile.ZipFile(real_data / "pointing04_frames.zip") as archive:
        labels = {name: np.array(re.findall(r"[+-]\d+", name), float) for name in archive.namelist()}
        names = [name for name in labels if name.startswith("person02") and np.abs(labels[name]).max() <= 30]
        frames = [cv2.imdecode(np.frombuffer(archive.read(name), np.uint8), cv2.IMREAD_COLOR_RGB) for name in names]
    points = np.array([np.tan(np.radians(labels[name][::-1])) for name in names])
    video = Video(write_video(tmp_path / "a.mp4", frames, codec="libx264"))
    tracker = GazeTracker(HeadAsGaze(), size=(8, 8)).calibrate(zip(video, points, strict=True))
    spread = np.median(np.linalg.norm(points - points.mean(0), axis=1))
    print(f"{len(names)} frames: held-out error {tracker.screen.error:.3f}, distance from the centre {spread:.3f}")
    assert tracker.screen.error < spread / 2
    (face,) = tracker(video.frame(index := names.index("person02161+15+30.jpg")))
    assert np.linalg.norm(face.point - points[index]) < spread / 2


def test_live_example_calibrates_and_draws_the_gaze_point():
    """A mock replaces the window, and the simulated person looks at the target that it last drew."""
    pytest.importorskip("tkinter")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/live_gaze.py"))
    window, simulation = Mock(targets=GRID, is_open=True), Simulation()

    def generate_frames():
        while True:
            shown = window.draw.call_args.args[1] if window.draw.called else GRID[0]
            yield from (frame for frame, _ in simulation.generate_samples([shown]))

    tracker = simulation.create_tracker().calibrate(example["generate_samples"](window, generate_frames(), 3))
    example["show_gaze"](window, (frame for frame, _ in simulation.generate_samples([(400, 700)], 100)), tracker)
    assert window.draw.call_count == 9 * 3 + 1
    assert window.draw.call_args.args[1] == pytest.approx([400, 700], abs=3)


def test_documented_screen_snippet_prints_the_point(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/live.md").read_text(encoding="utf-8")
    simulation, namespace = Simulation(), {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], namespace)
    namespace["Webcam"] = lambda index: (frame for frame, _ in simulation.generate_samples([(400, 700)]))
    monkeypatch.setattr(DlibLandmarks, "__call__", lambda _, frame: simulation.find_landmarks(frame))
    monkeypatch.chdir(tmp_path)
    namespace["track_points"](simulation, simulation.generate_samples(GRID))
    point = capsys.readouterr().out.splitlines()[-1].strip("[]").split()
    assert list(map(float, point)) == pytest.approx([400, 700], abs=3)
