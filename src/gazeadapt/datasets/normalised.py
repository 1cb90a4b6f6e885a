"""Data sets with 3-D annotations. MPIIFaceGaze and EyeDiap are normalised on loading; MPIIGaze is stored normalised."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from gazeadapt._checks import check_count
from gazeadapt._extras import import_extra
from gazeadapt.datasets.labels import RowValidator, TextRows, check_choice, find_paths
from gazeadapt.datasets.reader import RawSample, Shard, load_image
from gazeadapt.datasets.video import Video, load_frame
from gazeadapt.errors import ArgumentError, FileFormatError
from gazeadapt.gaze.camera import Array, Camera
from gazeadapt.gaze.normalisation import normalise
from gazeadapt.gaze.parsing import read_camera_entries, read_matlab, wrap_parse_errors

SESSIONS = {"screen": "[DC]S", "ball": "FT", "all": "??"}
HEAD_AXES = np.diag([1.0, -1.0, -1.0])  # EyeDiap's head coordinates have y up and z out of the face
SIDES = ("left", "right")


def _load_normalised(
    load: Callable[[int], RawSample], camera: Camera, rotations: Array, centres: Array, targets: Array, row: int
) -> RawSample:
    """Head rotations, face centres and gaze targets are in camera coordinates, in mm."""
    pixels, name, _ = load(row)
    try:
        patch = normalise(pixels, camera, rotations[row], centres[row])
        return RawSample(patch.image, name, {"gaze": patch.gaze(targets[row]), "head": patch.head})
    except ArgumentError as error:
        raise FileFormatError(f"The annotation of {name} is invalid: {error}") from error


def _to_rotation_matrices(rodrigues_vectors: Array) -> Array:
    cv2 = import_extra("cv2", "vision")
    return np.reshape([cv2.Rodrigues(vector)[0] for vector in rodrigues_vectors.astype(float)], (-1, 3, 3))


def read_mpiifacegaze(path: Path) -> list[Shard]:
    shards = []
    for source in find_paths(path, "p[0-9][0-9]/p[0-9][0-9].txt"):
        rows = TextRows(source)
        rows.check_field_count(28, 28)
        rotations, _, centres, targets = np.hsplit(rows.parse_columns(15, 27), 4)
        load = partial(load_image, source.parent, rows.get_column(0))
        camera = Camera.load(source.parent / "Calibration/Camera.mat")
        load = partial(_load_normalised, load, camera, _to_rotation_matrices(rotations), centres, targets)
        shards.append(Shard(source, load, [source.stem] * len(rows)))
    return shards


def read_eyediap(path: Path, *, sessions: str = "screen", every: int = 15) -> list[Shard]:
    check_choice("sessions", sessions, list(SESSIONS))
    check_count("every", every)
    states = path / "Annotations/GazeState/GazeStateExport/Data"
    directories = find_paths(path, f"Data/[0-9]*_[AB]_{SESSIONS[sessions]}_[SM]")
    return [_read_eyediap_session(session, states / session.name / "gaze_state.txt", every) for session in directories]


def _read_eyediap_session(directory: Path, state_file: Path, every: int) -> Shard:
    with wrap_parse_errors("EyeDiap's calibration", camera_file := directory / "rgb_vga_calibration.txt"):
        camera, entries = Camera.load(camera_file), read_camera_entries(camera_file)
        rotation, translation = np.array(entries["r"], float).reshape(3, 3), np.array(entries["t"], float).reshape(3)
    is_ball = "_FT_" in directory.name
    target_file, field_count = ("ball_tracking.txt", None) if is_ball else ("screen_coordinates.txt", 6)
    files = [("head_pose.txt", 13, 12), ("eye_tracking.txt", 19, 6), (target_file, field_count, 3)]
    tracks = [_read_track(directory / name, total, used) for name, total, used in files]
    usable = set.intersection(*map(set, tracks))
    if state_file.is_file():
        states = [fields for _, fields in TextRows(state_file, ";,").rows]
        usable &= {int(fields[0]) for fields in states if fields[0].isdecimal() and fields[-1].upper() == "OK"}
    frames = sorted(frame for frame in usable if frame % every == 0)
    heads, eyes, targets = (np.array([track[frame] for frame in frames]) for track in tracks)
    heads, targets = heads.reshape(-1, 4, 3), targets.reshape(-1, 3)
    centres = (eyes.reshape(-1, 2, 3).mean(1) + heads[:, 3]) / 2 @ rotation.T + translation
    if is_ball:  # a screen target is already in camera coordinates
        targets = targets @ rotation.T + translation
    load = partial(load_frame, Video(directory / "rgb_vga.mov", strict=True), frames)
    load = partial(_load_normalised, load, camera, rotation @ heads[:, :3] @ HEAD_AXES, 1000 * centres, 1000 * targets)
    return Shard(directory, load, [f"p{directory.name.partition('_')[0]}"] * len(frames))


def _read_track(path: Path, field_count: int | None, value_count: int) -> dict[int, Array]:
    """Return the last `value_count` numbers of each frame. Where tracking was lost, a row is short or zero."""
    table = TextRows(path, ";")
    body = [(line, fields) for line, fields in table.rows if fields[0].isdecimal()]
    field_count = field_count or max([value_count + 1, *(len(fields) for _, fields in body)])
    table.rows = [(line, fields) for line, fields in body if len(fields) >= field_count]
    if not len(table):
        raise FileFormatError(f"{path} has no line of {field_count} semicolon-separated numbers.", path=path)
    table.check_field_count(field_count, field_count)
    numbers = table.parse_columns(field_count - value_count, field_count)
    return {int(frame): values for frame, values in zip(table.get_column(0), numbers, strict=True) if values.any()}


def read_mpiigaze(path: Path, *, subset: str = "evaluation") -> list[Shard]:
    check_choice("subset", subset, ("evaluation", "all"))
    shards = []
    for directory in find_paths(path, "Data/Normalized/p[0-9][0-9]"):
        if subset == "all":
            shards += [_read_mpiigaze_day(file, []) for file in find_paths(directory, "day*.mat")]
        else:
            days = _read_evaluation_list(path / f"Evaluation Subset/sample list for eye image/{directory.name}.txt")
            shards += [_read_mpiigaze_day(directory / f"{day}.mat", eyes) for day, eyes in sorted(days.items())]
    return shards


def _read_evaluation_list(path: Path) -> dict[str, list[tuple[str, str]]]:
    """Return each day's (file name, side) pairs."""
    if not path.is_file():
        raise FileNotFoundError(f"The evaluation list {path} is missing. The subset 'all' does not need it.")
    if not len(table := TextRows(path)):
        raise FileFormatError(f"The evaluation list {path} is empty. Download it again.", path=path)
    table.check_field_count(2, 2)
    is_valid = ("/" in name and side.lower() in SIDES for _, (name, side) in table.rows)
    table.check(is_valid, lambda row: f"expected 'dayNN/NNNN.jpg' and left or right, got {table.rows[row][1]}.")
    days: dict[str, list[tuple[str, str]]] = {}
    for _, (name, side) in table.rows:
        day, _, file_name = name.partition("/")
        days.setdefault(day, []).append((file_name, side.lower()))
    return days


def _read_mpiigaze_day(path: Path, eyes: list[tuple[str, str]]) -> Shard:
    """Keep `eyes`, or all if it is empty, in memory at 2 kB each: this MATLAB format can only be read whole."""
    with wrap_parse_errors("a normalised MPIIGaze file", path):
        content = read_matlab(path, simplify_cells=True)
        rows = {str(name): row for row, name in enumerate(np.atleast_1d(content["filenames"]))}
        eyes = eyes or [(name, side) for name in rows for side in SIDES]

        def gather_field(field: str, *shape: int) -> Array:  # a day with one sample has no first axis
            arrays = {side: content["data"][side][field].reshape(len(rows), *shape) for side in SIDES}
            return np.stack([arrays[side][rows[name]] for name, side in eyes])

        images = gather_field("image", 36, 60).astype(np.uint8)
        directions = gather_field("gaze", 3), -_to_rotation_matrices(gather_field("pose", 3))[:, :, 2]
    gaze, head = map(RowValidator(path).compute_angles, directions)
    is_right = np.array([side == "right" for _, side in eyes])
    images[is_right] = images[is_right, :, ::-1]
    gaze[is_right, 1] *= -1
    head[is_right, 1] *= -1
    load = partial(_load_eye, path, eyes, images)
    return Shard(path, load, [path.parent.name] * len(eyes), {"gaze": gaze, "head": head})


def _load_eye(path: Path, eyes: list[tuple[str, str]], images: Array, row: int) -> RawSample:
    return RawSample(images[row, :, :, None].repeat(3, 2), f"{path}#{'/'.join(eyes[row])}")
