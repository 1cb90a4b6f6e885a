"""Data sets in which a face is cropped without normalisation: Gaze360, RT-GENE, Columbia, GazeCapture and RGBDGaze."""

import json
import math
import re
from functools import partial
from pathlib import Path

import numpy as np

from gazeadapt.datasets.image_files import list_images
from gazeadapt.datasets.labels import RowValidator, TextRows, check_choice, find_paths
from gazeadapt.datasets.pixels import crop_box
from gazeadapt.datasets.reader import RawSample, Shard, load_image
from gazeadapt.datasets.tables import Table, normalise_name
from gazeadapt.errors import ArgumentError
from gazeadapt.gaze.camera import Array
from gazeadapt.gaze.parsing import read_matlab, read_text, wrap_parse_errors

SPLITS = ("train", "val", "test")
GAZE360_SPLITS = (*SPLITS, "unused")
COLUMBIA_NAME = re.compile(r"(?:.*/)?(\d{4})_2m_(-?\d{1,2})P_(-?\d{1,2})V_(-?\d{1,2})H(_\w+)?\.\w+", re.IGNORECASE)
COLUMBIA_BOX = (0.28, 0.13, 0.42, 0.63)  # a square around the chin rest, as fractions of the photograph's size
BOX, POINT, SCREEN = ("bbox_x", "bbox_y", "bbox_w", "bbox_h"), ("gt_x_pt", "gt_y_pt"), ("w_pt", "h_pt", "w_cm", "h_cm")


def read_gaze360(path: Path, *, split: str | None = None, subset: str = "faces") -> list[Shard]:
    check_choice("split", split, (*GAZE360_SPLITS, "all"))
    check_choice("subset", subset, ("faces", "front", "heads"))
    with wrap_parse_errors("Gaze360's metadata", source := path / "metadata.mat"):
        table = read_matlab(source)
        keys = ("recording", "person_identity", "frame", "split")
        recording, track, frame, splits = (table[key].ravel().astype(int) for key in keys)
        gaze = RowValidator(source).compute_angles(table["gaze_dir"] * (-1, -1, 1))
        head_box, face_box = table["person_head_bbox"], table["person_face_bbox"]
        mask = {"faces": face_box[:, 2] > 0, "front": np.abs(gaze[:, 1]) <= math.pi / 2, "heads": True}[subset]
        rows = np.flatnonzero(mask & (splits >= 0 if split == "all" else splits == GAZE360_SPLITS.index(split)))
        recordings = [str(cell.item()) for cell in table["recordings"].ravel()]
        names = [f"{recordings[recording[row]]}/head/{track[row]:06}/{frame[row]:06}.jpg" for row in rows]
        people = [f"{recordings[recording[row]]}/{track[row]:06}" for row in rows]
        load = partial(load_image, path / "imgs", names)
        if subset == "faces":
            corner, extent = head_box[rows, :2], head_box[rows, 2:]
            boxes = np.hstack([(face_box[rows, :2] - corner) / extent, face_box[rows, 2:] / extent])
            load = partial(_load_gaze360_face, path / "imgs", names, boxes)
    return [Shard(source, load, people, {"gaze": gaze[rows]})]


def _load_gaze360_face(directory: Path, names: list[str], boxes: Array, row: int) -> RawSample:
    """Crop the square around the face box, as GazeHub does. `boxes` are fractions of the head crop."""
    pixels, name, _ = load_image(directory, names, row)
    corner, extent = boxes[row].reshape(2, 2) * pixels.shape[1::-1]
    side = extent.max()
    return RawSample(crop_box(pixels, np.array([*(corner + (extent - side) / 2), side, side]), name), name)


def read_rt_gene(path: Path) -> list[Shard]:
    shards = []
    for source in find_paths(path, "s[0-9]*_glasses/label_combined.txt"):
        table = TextRows(source, "[],")
        table.check_field_count(6, 6)
        numbers = table.parse_columns(0, 5)  # index, head yaw, head pitch, gaze yaw, gaze pitch
        directory = source.parent / "inpainted/face"
        rows, names = _filter_existing(directory, [f"face_{index:06.0f}_rgb.png" for index in numbers[:, 0]])
        gaze, head = (table.check_radians(numbers[:, columns])[rows] for columns in ([4, 3], [2, 1]))
        people = [source.parent.name.removesuffix("_glasses")] * len(rows)
        shards.append(Shard(source, partial(load_image, directory, names), people, {"gaze": gaze, "head": head}))
    return shards


def _filter_existing(directory: Path, names: list[str]) -> tuple[list[int], list[str]]:
    """Return the indices and names of the files that exist in `directory`."""
    existing = {file.name for file in directory.iterdir()}
    rows = [row for row, name in enumerate(names) if name in existing]
    return rows, [names[row] for row in rows]


def read_columbia(path: Path, *, signs: tuple[int, int] = (1, -1)) -> list[Shard]:
    if np.abs(signs).tolist() != [1, 1]:
        raise ArgumentError(f"signs multiplies (V, H), so each must be 1 or -1, got {signs!r}.", arguments=["signs"])
    matches = [match for name in list_images(path) if (match := COLUMBIA_NAME.fullmatch(name))]
    pose, up, right = np.deg2rad([[*map(int, match.group(2, 3, 4))] for match in matches]).reshape(-1, 3).T
    values = {"gaze": np.stack([up, right], 1) * signs, "head": np.stack([np.zeros_like(pose), -pose], 1)}
    load = partial(_load_columbia_face, path, [match[0] for match in matches], [not match[5] for match in matches])
    return [Shard(path, load, [match[1] for match in matches], values)]


def _load_columbia_face(directory: Path, names: list[str], has_original_name: list[bool], row: int) -> RawSample:
    pixels, name, _ = load_image(directory, names, row)
    height, width = pixels.shape[:2]
    if has_original_name[row] and abs(width / height - 1.5) < 0.01:  # any other image is already cropped
        pixels = crop_box(pixels, np.multiply(COLUMBIA_BOX, [width, height] * 2), name)
    return RawSample(pixels, name)


def read_gazecapture(path: Path, *, split: str | None = None) -> list[Shard]:
    check_choice("split", split, (*SPLITS, "all"))
    shards = []
    for info_file in find_paths(path, "[0-9]*/info.json"):
        with wrap_parse_errors("GazeCapture", info_file):
            check_choice("Dataset", person_split := json.loads(read_text(info_file))["Dataset"], SPLITS)
        if split in (person_split, "all"):
            shards.append(_read_gazecapture_person(info_file.parent))
    return shards


def _read_gazecapture_person(directory: Path) -> Shard:
    with wrap_parse_errors("GazeCapture", directory / "frames.json"):
        names = [str(name) for name in json.loads(read_text(directory / "frames.json"))]

    def read_columns(file_name: str, *keys: str) -> Array:
        with wrap_parse_errors("GazeCapture", directory / file_name):
            content = json.loads(read_text(directory / file_name))
            values = np.array([content[key] for key in keys], float).T
            if values.shape != (len(names), len(keys)) or not np.isfinite(values).all():
                raise ValueError(f"expected {keys} as numbers for each of {len(names)} frames")
            return values

    rows = np.flatnonzero(read_columns("faceGrid.json", "IsValid"))
    boxes, points = read_columns("appleFace.json", "X", "Y", "W", "H"), read_columns("dotInfo.json", "XCam", "YCam")
    boxes = np.trunc(boxes[rows])  # as the authors' code does
    load = partial(_load_phone_face, directory / "frames", [names[row] for row in rows], boxes, False)
    return Shard(directory, load, [directory.name] * len(rows), {"point": points[rows]})


def read_rgbdgaze(path: Path, *, activity: str = "all") -> list[Shard]:
    check_choice("activity", activity, ("standing", "sitting", "walking", "lying", "all"))
    specs = Table(path / "iphone_spec.csv", ["Name", *SCREEN])
    sizes = specs.parse_quantities(SCREEN)
    specs.check((sizes > 0).all(1), lambda row: f"expected positive screen sizes, got {sizes[row].tolist()}.")
    screens = dict(zip(map(normalise_name, specs.get_column(specs.get_column_index("Name"))), sizes, strict=True))
    sources = find_paths(path, f"*/decoded/{'*' if activity == 'all' else activity}/label.csv")
    return [_read_rgbdgaze_session(source, screens) for source in sources]


def _read_rgbdgaze_session(source: Path, screens: dict[str, Array]) -> Shard:
    table = Table(source, ["uid", "device", *BOX, *POINT])
    uids, devices = (table.get_column(table.get_column_index(name)) for name in ("uid", "device"))
    keys = [normalise_name(device) for device in devices]
    table.check((key in screens for key in keys), lambda row: f"iphone_spec.csv has no device {devices[row]!r}.")
    screen = np.reshape([screens[key] for key in keys], (-1, 4))
    points = (table.parse_quantities(POINT) / screen[:, :2] - (0.5, 0)) * screen[:, 2:] * (1, -1)
    boxes = table.parse_quantities(BOX)[:, [1, 0, 2, 3]]  # the authors take rows from x and columns from y
    boxes[:, 2:] = boxes[:, 2:].min(1, keepdims=True)
    names = [f"{uid.removesuffix('.0')}.jpg" if side > 0 else "" for uid, side in zip(uids, boxes[:, 2], strict=True)]
    rows, names = _filter_existing(source.parent / "rgb", names)
    load = partial(_load_phone_face, source.parent / "rgb", names, boxes[rows], True)
    return Shard(source, load, [source.parents[2].name] * len(rows), {"point": points[rows]})


def _load_phone_face(directory: Path, names: list[str], boxes: Array, is_rgbdgaze: bool, row: int) -> RawSample:
    frame, name, _ = load_image(directory, names, row)
    face = crop_box(frame[:, ::-1] if is_rgbdgaze else frame, boxes[row], name)
    if is_rgbdgaze and frame.shape[1] > frame.shape[0]:  # the phones were held upright, so this frame is rotated
        face = face.swapaxes(0, 1)
    return RawSample(face, name, {"face_size": boxes[row, 2:].min() / min(frame.shape[:2])})
