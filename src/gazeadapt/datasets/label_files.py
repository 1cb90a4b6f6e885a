"""The .label files of GazeHub, PnP-GA and UnReGA. The whole header identifies the layout; a column name does not."""

import math
import os
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gazeadapt.datasets.labels import MAX_HEADER_LINES, TextRows, check_choice, find_paths
from gazeadapt.datasets.pixels import FilePath
from gazeadapt.datasets.reader import Shard, load_image
from gazeadapt.errors import ArgumentError, FileFormatError
from gazeadapt.gaze.camera import Array

ORDERS = {"yaw,pitch": [1, 0], "pitch,yaw": [0, 1]}
TOLERANCE_RADIANS = 0.01
PERSON = re.compile(r"(?<![^/])((?:p|s|subject)\d+|\d{5})(?:_glasses)?/")


class Layout(NamedTuple):
    """The column indices of a header. `signs` converts its 3-D vector to camera coordinates."""

    gaze: int | None = None
    head: int | None = None
    vector: int | None = None
    signs: tuple[int, int, int] = (1, 1, 1)
    point: int | None = None


GAZE360 = Layout(gaze=5, vector=4, signs=(-1, -1, 1))
LAYOUTS = {
    "face left right origin whicheye 3dgaze 3dhead 2dgaze 2dhead rmat smat gazeorigin": Layout(7, 8, 5),
    "image origin whicheye 3dgaze 3dhead 2dgaze 2dhead rmat smat gazeorigin": Layout(5, 6, 3),
    "face left right metapath 3dgaze 3dhead 2dgaze 2dhead rvec svec gazeorigin": Layout(6, 7, 4),
    "face left right origin 3dgaze 2dgaze": GAZE360,
    "face left right origin 3dgaze 3dhead 2dgaze 2dhead": Layout(6, 7, 4),
    "face gaze head origin cam_index frame_index normmat": Layout(1, 2),
    "face head origin cam_index frame_index normmat": Layout(head=1),
    "face left right grid xcam,ycam xdot,ydot device": Layout(point=4),
    "face left right grid origin whicheye 2dpoint headrot headtrans ratio facecorner lefteyecorner righteyecorner": (
        Layout()
    ),
    "face gaze2d head2d origin gaze3d head3d": Layout(1, 2, 4),
    "face 2dgaze 2dhead": Layout(1, 2),
}


def read_label_files(
    path: Path, *, split: str | None = None, order: str | None = None, images: FilePath | None = None
) -> list[Shard]:
    if order is not None:
        check_choice("order", order, list(ORDERS))
    root = path / "Label" if (path / "Label").is_dir() else path
    files = find_paths(root, "*.label") + find_paths(root, "*/*.label") if path.is_dir() else [path]
    splits = {file: file.stem if root in (file, file.parent) else file.parent.name for file in files}
    names = sorted({*splits.values()})
    if split is not None or (len(names) > 1 and re.search("train|test|val", " ".join(names))):
        check_choice("split", split, names)  # training and test samples are never joined by default
    return [_read_label_file(file, order, images) for file in files if split in (None, splits[file])]


def _read_label_file(path: Path, order: str | None, images: FilePath | None) -> Shard:
    rows = TextRows(path)
    layout = _pop_header(rows)
    columns = {"gaze": layout.gaze, "head": layout.head, "point": layout.point}
    values = {key: rows.parse_vectors(index, 2) for key, index in columns.items() if index is not None}
    if angle_keys := values.keys() - {"point"}:
        indices = ORDERS[_resolve_order(rows, layout, values, order)]
        values |= {key: rows.check_radians(values[key][:, indices]) for key in sorted(angle_keys)}
    if "head" in values and np.sum(np.abs(values["head"][:, 1]) > math.pi / 2) > len(rows) / 2:
        pitch, yaw = values["head"].T  # EyeDiap's head z axis points out of the face, so every head faces away
        values["head"] = np.stack([-pitch, yaw - np.copysign(math.pi, yaw)], 1)
    names = [name.replace("\\", "/") for name in rows.get_column(0)]
    if layout is GAZE360:
        people = [re.sub(r"[/\\]head[/\\](\d+).*", r"/\1", origin) for origin in rows.get_column(3)]
    else:
        people = [matches[-1] if (matches := PERSON.findall(name)) else path.stem for name in names]
    directory = _find_image_directory(rows, names[0], images) if names else path
    return Shard(path, partial(load_image, directory, names), people, values)


def _pop_header(rows: TextRows) -> Layout:
    for row, (_, fields) in enumerate(rows.rows[:MAX_HEADER_LINES]):
        if layout := LAYOUTS.get(" ".join(fields).lower()):
            del rows.rows[: row + 1]
            rows.check_field_count(len(fields), math.inf)  # device names contain spaces, and some files add landmarks
            return layout
    line, fields = rows.rows[0] if len(rows) else (1, [])
    raise FileFormatError(
        f"{rows.path}, line {line}: {' '.join(fields)[:200]!r} is not a known header of GazeHub, PnP-GA or UnReGA. "
        "If the rows start with a path, the gaze and the head pose, change it to 'Face 2DGaze 2DHead'. "
        "Otherwise write a CSV with the columns file, pitch, yaw.",
        path=rows.path,
    )


def _resolve_order(rows: TextRows, layout: Layout, values: dict[str, Array], order: str | None) -> str:
    """Copies of the scripts that write these files differ in angle order, so only the 3-D vectors can verify it."""
    if layout.vector is None:
        if order is None:
            problem = f"{rows.path} has no 3-D column to verify its angle order, which is one of {list(ORDERS)}."
            remedy = "Pass order='pitch,yaw' for UnReGA's and GazeHub's ETH-XGaze files."
            raise ArgumentError(problem, remedy, arguments=["order"], path=rows.path)
        return order
    gaze, expected = values["gaze"], rows.compute_angles(rows.parse_vectors(layout.vector, 3) * layout.signs)
    errors = {name: np.abs((gaze[:, ORDERS[name]] - expected + math.pi) % math.tau - math.pi) for name in ORDERS}
    best = order or max(ORDERS, key=lambda name: (errors[name] <= TOLERANCE_RADIANS).sum())
    rows.check(
        errors[best].max(1) <= TOLERANCE_RADIANS,
        lambda row: (
            f"the gaze {gaze[row].tolist()}, read as {best} in radians, contradicts the 3-D vector, which has "
            f"(pitch, yaw) {expected[row].round(4).tolist()}. Check the order and the file."
        ),
    )
    return best


def _find_image_directory(rows: TextRows, first_name: str, images: FilePath | None) -> Path:
    parents = rows.path.parents[:2]
    roots = [parent.parent / "Image" for parent in parents if parent.name.lower().endswith("label")]
    defaults = [root / name for root in roots for name in (rows.path.stem, parents[0].name, "")] + [*parents]
    candidates = defaults if images is None else [Path(images).absolute()]
    for directory in candidates:
        if os.path.isfile(directory / first_name):  # noqa: PTH113 (Path.is_file raises on long names)
            return directory
    problem = f"{rows.locate_row(0)}: {first_name[:300]!r} is in none of {[*map(str, candidates)]}."
    raise ArgumentError(problem, "Pass the root of the paths as images=.", arguments=["images"], path=rows.path)
