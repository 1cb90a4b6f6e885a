"""Cameras and their files."""

import json
import re

import cv2
import numpy as np
import pytest
import scipy.io
import yaml

from gazeadapt.errors import FileFormatError
from gazeadapt.gaze import Camera

MATRIX = np.array([[600.0, 0, 322], [0, 610, 238], [0, 0, 1]])
DISTORTION = np.array([-0.2, 0.1, 0.002, -1e-05, 0.03])
CAMERA = Camera(MATRIX, DISTORTION)


def test_real_camera_files(real_data):
    xgaze = Camera.load(real_data / "formats/xgaze_cam00.xml")
    assert (xgaze.size, xgaze.matrix[0, 2], round(xgaze.distortion[4], 2)) == ((6000, 4000), 2999.5, -14.89)
    matlab = Camera.load(real_data / "formats/mpiifacegaze_Camera.mat")
    converted = Camera.load(real_data / "formats/normalisation/camera.xml")
    np.testing.assert_allclose(matlab.matrix, converted.matrix)
    np.testing.assert_allclose(matlab.distortion, converted.distortion)
    matlab.check_frame_size(1280, 720)


@pytest.mark.parametrize("suffix", ["xml", "yaml", "json", "mat"])
def test_opencv_and_matlab_files(tmp_path, suffix):
    entries = {"cameraMatrix": MATRIX, "dist_coeffs": DISTORTION[None], "image_width": 640, "image_height": 480}
    path = tmp_path / f"caméra 一.{suffix.upper()}"
    if suffix == "mat":
        scipy.io.savemat(path, entries)
    else:
        storage = cv2.FileStorage(f".{suffix}", cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY)
        for name, value in (entries | {"taken": "on Monday"}).items():
            storage.write(name, value)
            storage.writeComment("flags: +fix_k3")
        path.write_text(storage.releaseAndGetString(), "utf-8-sig", newline="\r\n")
    camera = Camera.load(str(path))
    np.testing.assert_allclose(camera.matrix, MATRIX)
    np.testing.assert_allclose(camera.distortion, DISTORTION)
    assert camera.size == (640, 480)


def test_eyediap_calibration(tmp_path):
    blocks = (
        "[resolution]\n640;480\n[intrinsics]\n600;0;322\n0;610;238\n0;0;1\n\n[R]\n1;0;0\n0;-1;0\n0;0;-1\n[T]\n0\n0\n1"
    )
    (tmp_path / "rgb_vga_calibration.txt").write_text(blocks, "utf-8-sig", newline="\r\n")
    camera = Camera.load(tmp_path / "rgb_vga_calibration.txt")
    assert (camera.matrix.tolist(), camera.size, camera.distortion.any()) == (MATRIX.tolist(), (640, 480), False)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("empty.xml", "", "is corrupt"),
        ("cut.xml", '<?xml version="1.0"?>\n<opencv_storage><a', "is corrupt"),
        ("empty.yaml", "", "expected camera_matrix"),
        ("text.mat", "no matrix", "is corrupt"),
        ("notes.txt", "600 0 322", "expected camera_matrix"),
        ("other.json", json.dumps({"K": MATRIX.tolist(), "k1k2": DISTORTION.tolist()}), "'k1k2'"),
        ("matlab.json", json.dumps({"K": MATRIX.T.tolist(), "D": DISTORTION.tolist()}), "Transpose"),
        (
            "named.json",
            json.dumps({"K": MATRIX.tolist(), "D": {"k1": 1, "k2": 2, "k3": 3, "p1": 0, "p2": 0}}),
            "'data'",
        ),
        ("short.json", json.dumps({"K": MATRIX.tolist(), "D": [0.1, 0.2]}), "4, 5, 8"),
    ],
)
def test_invalid_file_error_names_file(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"(?s){name}.*{message}"):
        Camera.load(tmp_path / name)


@pytest.mark.parametrize("camera", [CAMERA, Camera.guess(640, 480)])
@pytest.mark.parametrize("size", [(1280, 960), (1280, 720), (480, 640), (640, 360), (320, 240)])
def test_mismatched_frame_size_raises(camera, size):
    camera.check_frame_size(640, 480)
    with pytest.raises(ValueError, match="calibrated on frames"):
        camera.check_frame_size(*size)


def test_declared_size_allows_off_centre_principal_point():
    Camera(MATRIX, DISTORTION, size=(1280, 720)).check_frame_size(1280, 720)
    assert Camera.guess(720, 1280).matrix.tolist() == [[1280, 0, 360], [0, 1280, 640], [0, 0, 1]]


@pytest.mark.parametrize("suffix", [".xml", ".yaml", ".json"])
def test_flat_distortion_loads_and_invalid_size_raises(suffix, tmp_path):
    def write_camera(width):
        storage = cv2.FileStorage(path := str(tmp_path / f"camera{suffix}"), cv2.FILE_STORAGE_WRITE)
        storage.write("camera_matrix", MATRIX)
        storage.write("distortion_coefficients", np.arange(5, dtype=np.float32))
        storage.write("image_width", width)
        storage.write("image_height", 480)
        storage.release()
        return path

    assert Camera.load(write_camera(640)).distortion.tolist() == [0, 1, 2, 3, 4]
    for width in (0, np.inf):
        with pytest.raises(FileFormatError, match=f"camera{suffix}"):
            Camera.load(write_camera(width))


@pytest.mark.parametrize(
    "entries",
    [
        {"camera_matrix": MATRIX.tolist(), "dist_coeffs": [DISTORTION.tolist()], "rms": 0.4},
        {"K": tuple(MATRIX.ravel().tolist()), "D": DISTORTION[:, None].tolist(), "header": {"seq": 1}},
        {
            "camera_matrix": {"rows": 3, "cols": 3, "data": MATRIX.ravel().tolist()},
            "distortion_model": "plumb_bob",
            "distortion_coefficients": {"rows": 1, "cols": 5, "data": DISTORTION.tolist()},
        },
    ],
)
@pytest.mark.parametrize(("name", "dump"), [("a.yml", yaml.dump), ("a.json", json.dumps)])
def test_files_written_without_opencv(tmp_path, entries, name, dump):
    (tmp_path / name).write_text(dump(entries))
    camera = Camera.load(tmp_path / name)
    assert (camera.matrix.tolist(), camera.distortion.tolist()) == (MATRIX.tolist(), DISTORTION.tolist())


def test_yaml_tags_run_no_code(tmp_path):
    (tmp_path / "a.yaml").write_text(f"K: !!python/object/apply:os.mkdir ['{tmp_path}/created']\nD: [0, 0, 0, 0]")
    with pytest.raises(FileFormatError, match=r"a\.yaml"):
        Camera.load(tmp_path / "a.yaml")
    assert not (tmp_path / "created").exists()


def load_camera(tmp_path, **entries):
    (tmp_path / "a.json").write_text(json.dumps({"mtx": MATRIX.tolist(), "dist_coeff": [0, 0, 0, 0]} | entries))
    return Camera.load(tmp_path / "a.json")


@pytest.mark.parametrize(
    "entries",
    [
        {"width": 640, "height": 480},
        {"Frame Width": "640", "Frame Height": "480"},
        {"resolution": "640x480"},
        {"resolution": {"height": 480, "width": 640}},
        {"image_size": [640, 480]},
        {"ImageSize": [480, 640]},
        {"img_shape": [480, 640, 3]},
        {"image_width": 640, "image_height": 480, "width": 9, "height": 6},
    ],
)
def test_frame_size_keys(tmp_path, entries):
    assert load_camera(tmp_path, **entries).size == (640, 480)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("distortion_model", "equidistant"),
        ("camera_model", "OPENCV_FISHEYE"),
        ("model_type", "KANNALA_BRANDT"),
        ("model", "inverse_brown_conrady"),
        ("fisheye_model", 1),
        ("is_fisheye", True),
        ("xi", [[1.2]]),
    ],
)
def test_unsupported_lens_model_is_rejected_by_name(tmp_path, key, value):
    with pytest.raises(FileFormatError, match=re.escape(f"{key}='{value}'")):
        load_camera(tmp_path, **{key: value})


def test_pinhole_lens_models_load(tmp_path):
    entries = {"camera_model": "pinhole", "distortion_model": "radtan", "fisheye_model": 0, "is_fisheye": False}
    assert load_camera(tmp_path, **entries).matrix.tolist() == MATRIX.tolist()
