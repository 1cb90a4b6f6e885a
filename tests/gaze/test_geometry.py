"""Head pose and data normalisation."""

import json

import cv2
import numpy as np
import pytest

from gazeadapt.gaze import Camera, head_pose, normalise
from gazeadapt.gaze.pose import CENTRE, FACE, LAYOUTS, fit_pose

MATRIX = np.array([[600.0, 0, 322], [0, 610, 238], [0, 0, 1]])
DISTORTION = np.array([-0.2, 0.1, 0.002, -0.001, 0.03])
CAMERA = Camera(MATRIX, DISTORTION)
FRAME = np.zeros((480, 640, 3), np.uint8)


def make_rotation(*vector):
    return cv2.Rodrigues(np.array(vector, float))[0]


def project_points(points, camera=CAMERA):
    return cv2.projectPoints(points, np.zeros(3), np.zeros(3), camera.matrix, camera.distortion)[0][:, 0]


def normalise_in_two_steps(frame, camera, patch, size, focal=960, distance=600):
    """Undistort the whole frame, then warp it, as the paper does."""
    virtual = np.array([[focal, 0, size[0] / 2], [0, focal, size[1] / 2], [0, 0, 1]])
    scale = np.diag([1, 1, distance / np.linalg.norm(patch.centre)])
    warp = virtual @ scale @ patch.rotation @ np.linalg.inv(camera.matrix)
    return cv2.warpPerspective(cv2.undistort(frame, camera.matrix, camera.distortion), warp, size)


@pytest.mark.parametrize(("eye", "corners"), [("right_eye", slice(0, 2)), ("left_eye", slice(2, 4))])
def test_authors_example_is_reproduced(real_data, eye, corners):
    directory = real_data / "formats/normalisation"
    expected = json.loads((directory / "expected.json").read_text())
    camera, points = Camera.load(directory / "camera.xml"), np.loadtxt(directory / "face_model.txt").T
    rotation, translation = fit_pose(points, np.array(expected["landmarks_px"]), camera)
    np.testing.assert_allclose(rotation, make_rotation(*expected["head_rotation_vector"]), atol=1e-5)
    np.testing.assert_allclose(translation, expected["head_translation_mm"], atol=1e-3)

    def extract_patch(frame, camera):
        centre = rotation @ points[corners].mean(0) + translation
        patch = normalise(cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY), camera, rotation, centre, size=(60, 36))
        return patch, np.abs(cv2.equalizeHist(patch.image).astype(int) - cv2.imread(str(directory / f"{eye}.png"), 0))

    frame = cv2.imread(str(directory / "frame.jpg"))
    patch, difference = extract_patch(frame, camera)
    assert difference.mean() < 1.5  # they interpolate twice; a shift of one pixel gives 10
    _, difference = extract_patch(
        cv2.undistort(frame, camera.matrix, camera.distortion), Camera(camera.matrix, np.zeros(5))
    )
    assert difference.mean() < 0.1

    head, (x, y, z) = make_rotation(*expected[eye]["head_rotation_vector"]), expected[eye]["gaze_vector"]
    np.testing.assert_allclose(patch.rotation @ rotation, head, atol=1e-5)
    np.testing.assert_allclose(patch.head, [np.arcsin(head[1, 2]), np.arctan2(head[0, 2], head[2, 2])], atol=1e-5)
    np.testing.assert_allclose(patch.gaze(expected["gaze_target_mm"]), [np.arcsin(-y), np.arctan2(-x, -z)], atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_normalisation_matches_two_step_warp_and_inverts(seed):
    rng = np.random.default_rng(seed)
    frame = cv2.resize(rng.integers(0, 256, (24, 32, 3), np.uint8), (640, 480), interpolation=cv2.INTER_CUBIC)
    rotation, centre = make_rotation(*rng.uniform(-0.5, 0.5, 3)), rng.uniform((-150, -80, 500), (150, 80, 800))
    patch = normalise(frame, CAMERA, rotation, centre, size=(120, 80))
    assert np.abs(patch.image.astype(int) - normalise_in_two_steps(frame, CAMERA, patch, (120, 80))).mean() < 0.6
    assert (patch.rotation @ rotation)[1, 0] == pytest.approx(0, abs=1e-12)  # no roll is left
    np.testing.assert_allclose(patch.gaze([0, 0, 0]), 0, atol=1e-12)  # eye contact, wherever the face is
    target = rng.uniform(-300, 300, 3)
    np.testing.assert_allclose(patch.to_camera(patch.gaze(target)), (target - centre) / np.linalg.norm(target - centre))


def test_patch_is_black_outside_frame():
    non_monotonic = Camera(MATRIX, [0, 0, 0, 0, -2])  # sends a ray at 40 degrees back to the middle of the frame
    assert not normalise(FRAME + 255, non_monotonic, np.eye(3), [500, 0, 600], size=(40, 40)).image.any()


@pytest.mark.parametrize("channels", [(), (1,), (3,), (4,)])
def test_patch_keeps_frame_channels(channels):
    patch = normalise(np.full((480, 640, *channels), 9, np.uint8), CAMERA, np.eye(3), [0, 0, 600], size=(60, 36))
    np.testing.assert_array_equal(patch.image, np.full((36, 60, *channels), 9, np.uint8), strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frame": FRAME / 255}, "uint8"),
        ({"frame": FRAME.transpose(2, 0, 1)}, "height, width, channels"),
        ({"rotation": [0.1, 0, 0]}, r"\[3, 3\]"),
        ({"rotation": np.diag([1, 1, -1])}, "rotation matrix"),
        ({"centre": [0, 0, 0.6]}, "not metres"),
        ({"centre": [0, np.nan, 600]}, "finite"),
        ({"size": (0, 5)}, "width"),
        ({"distance": 0}, "above 0"),
    ],
)
def test_invalid_geometry_raises(change, message):
    with pytest.raises(ValueError, match=message):
        normalise(**{"frame": FRAME, "camera": CAMERA, "rotation": np.eye(3), "centre": [0, 0, 600]} | change)


@pytest.mark.parametrize("count", LAYOUTS)
def test_projected_head_pose_is_recovered(count):
    rng = np.random.default_rng(count)
    for _ in range(20):
        rotation, centre = make_rotation(*rng.uniform(-0.8, 0.8, 3)), rng.uniform((-150, -80, 500), (150, 80, 1500))
        landmarks = np.zeros((count, 2))
        landmarks[LAYOUTS[count]] = project_points((FACE - CENTRE) @ rotation.T + centre)
        pose = head_pose(landmarks, CAMERA)
        np.testing.assert_allclose(pose.rotation, rotation, atol=1e-4)
        np.testing.assert_allclose(pose.centre, centre, atol=0.1)


def test_head_angles_have_gaze_signs():
    landmarks = np.zeros((68, 2))
    landmarks[LAYOUTS[68]] = project_points(
        (FACE - CENTRE) @ (make_rotation(0, 0.4, 0) @ make_rotation(-0.3, 0, 0)).T + [0, 0, 600]
    )
    nose, between_temples = landmarks[30], landmarks[[0, 16]].mean(0)
    assert nose[0] < between_temples[0] - 20  # the face points to the image's left
    np.testing.assert_allclose(head_pose(landmarks, CAMERA).angles, [0.3, 0.4], atol=1e-5)


@pytest.mark.parametrize(
    ("landmarks", "message"),
    [
        (np.ones((5, 2)), "68 points"),
        (np.ones((468, 3)), "68 points"),
        (np.linspace(0, 1, 136).reshape(68, 2), "fractions"),
        (np.full((68, 2), np.nan), "finite"),
    ],
)
def test_invalid_landmarks_raise(landmarks, message):
    with pytest.raises(ValueError, match=message):
        head_pose(landmarks, CAMERA)


def test_misordered_landmarks_raise():
    landmarks = np.zeros((68, 2))
    landmarks[LAYOUTS[68]] = project_points(FACE + np.array([0, 0, 600]))
    landmarks[[36, 39, 42, 45]] = landmarks[[45, 42, 39, 36]]
    with pytest.raises(ValueError, match="order of the points"):
        head_pose(landmarks, CAMERA)
