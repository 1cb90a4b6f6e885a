"""The predict command. It holds one batch or one frame at a time."""

import csv
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO, Unpack

from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from gazeadapt._checks import MAX_OUTLIER_FRACTION, MAX_RADIANS
from gazeadapt._files import write_atomically
from gazeadapt._progress import track_progress
from gazeadapt.commands.checking import NOT_RADIANS, check_output_shape, check_outputs
from gazeadapt.commands.opening import as_adapter, get_preprocessing, open_model, predicts_gaze
from gazeadapt.commands.options import Options, reject_options, select_model_options, select_options
from gazeadapt.commands.outputs import check_output_file, list_inputs
from gazeadapt.commands.sources import Source
from gazeadapt.datasets import Reader
from gazeadapt.datasets.video import open_video_writer
from gazeadapt.errors import ArgumentError, OutputError
from gazeadapt.gaze import GazeTracker, ScreenCalibration, TrackedFace, draw_gaze
from gazeadapt.gaze.camera import Array
from gazeadapt.gaze.faces import NoFaceError
from gazeadapt.hub.remote import PathLike
from gazeadapt.models.predictor import Predictor

BATCH_SIZE, CHECKED_FRAME_COUNT, STANDARD_OUTPUT = 32, 100, "-"
GAZE_COLUMNS, POINT_COLUMNS = ["pitch_rad", "yaw_rad"], ["point_x", "point_y"]
FACE_COLUMNS = ["face", "left_px", "top_px", "right_px", "bottom_px", *GAZE_COLUMNS, "head_pitch_rad", "head_yaw_rad"]
OWN_HEADER = re.compile(rb"name,(pitch_rad,yaw_rad\r|face,left_px,|output_0)")
FORMULA = re.compile(r"\s*[=+\-@]")


@dataclass(frozen=True)
class Predicted:
    """The result of `predict`. It prints as a summary.

    Attributes:
        table: The CSV.
        images: How many patches or frames were read.
        faces: How many faces the frames showed, or None for patches.
        empty: How many frames showed none.
        video: The video with arrows, if one was requested.
    """

    table: Path
    images: int = 0
    faces: int | None = None
    empty: int = 0
    video: Path | None = None

    def __str__(self) -> str:
        counts = f"{self.images:,} images"
        if self.faces is not None:
            counts = f"{self.faces:,} faces in {self.images:,} frames, of which {self.empty:,} show none"
        return f"Wrote {self.table}{f' and {self.video}' if self.video else ''}: {counts}."


def predict(
    model: PathLike,
    data: PathLike | int,
    output: PathLike,
    *,
    video: PathLike | None = None,
    stream: bool = False,
    calibration: PathLike | None = None,
    screen: PathLike | None = None,
    smoothing: float | None = None,
    overwrite: bool = False,
    **options: Unpack[Options],
) -> Predicted:
    """Write a CSV with a row for each patch, or for each face in each frame.

    Args:
        model: As for `open_model`.
        data: A directory, an image, a video, a label file, a data set, or a camera index, which is read until Ctrl-C.
        output: The CSV, or `"-"` for standard output. With that, a camera or `stream`, rows are written as they come.
        video: An `.mp4` to write too: the input video with an arrow on each face.
        stream: Follow changes of the sensor, through `SourceFreeAdapter.stream`.
        calibration: As for `open_model`.
        screen: A `.json` file from `calibrate`, which adds each face's screen point.
        smoothing: As for `GazeTracker`.
        overwrite: Whether to replace the outputs.
        **options: See `Options`.
    """
    settings = select_options(options, Options)
    source, inputs, is_piped = Source(data, settings), list_inputs(model, data, settings), output == STANDARD_OUTPUT
    table = Path(output) if is_piped else _check_table_path(output, source, inputs, overwrite)
    result = Predicted(table, video=None if video is None else check_output_file(video, [".mp4"], inputs, overwrite))
    if video is not None and (source.video is None or settings.get("frames") is False):
        raise ArgumentError("--video draws on whole frames, so the data must be a video or a camera.")
    opened = open_model(model, calibration=calibration, **select_model_options(settings))
    predictor, preprocessing = as_adapter(opened).stream() if stream else opened, get_preprocessing(opened)
    is_live = stream or source.format == "camera"

    if not source.has_frames(preprocessing.size):
        reject_options({"screen": screen, "smoothing": smoothing}, ["screen", "smoothing"], "The data is patches")
        patches = source.read_patches(preprocessing.size)
        if preprocessing.order is None:
            check_outputs(opened, patches, is_order_declared=False)
        check_output_shape(opened, patches)
        with _open_table(result.table, overwrite, is_live) as file:
            _write_patches(predictor, patches, source, file)
        return replace(result, images=len(patches))

    face_options = source.create_face_options(preprocessing)
    loaded_screen = None if screen is None else ScreenCalibration.load(Path(screen).expanduser())
    tracker = GazeTracker(predictor, **face_options, screen=loaded_screen, smoothing=smoothing or 0)
    if preprocessing.order is None:
        check_outputs(opened, source.sample_faces(face_options, CHECKED_FRAME_COUNT), is_order_declared=False)
    fps = None if source.video is None else source.video.fps  # opens a camera before a live table is truncated
    with _open_table(result.table, overwrite, is_live) as file, ExitStack() as stack:
        write_frame = None
        if result.video is not None and fps is not None:
            staged = stack.enter_context(write_atomically(result.video, overwrite))
            write_frame = stack.enter_context(open_video_writer(staged, fps))
        return replace(result, **_write_faces(tracker, source, file, write_frame))


def _check_table_path(output: PathLike, source: Source, inputs: list[Path], overwrite: bool) -> Path:
    """A table in the data's directory is an input too, unless an earlier prediction wrote it."""
    path = check_output_file(output, [".csv"], inputs, overwrite)
    if path.exists() and source.path.is_dir() and path.resolve().is_relative_to(source.path.resolve()):
        with path.open("rb") as file:
            if not OWN_HEADER.match(file.readline(200)):
                raise ArgumentError(f"{path} is part of the data, and may hold its labels.", "Write to another path.")
    return path


@contextmanager
def _open_table(path: Path, overwrite: bool, is_live: bool) -> Iterator[TextIO]:
    """Unless `is_live`, the file appears only when it is complete."""
    if str(path) == STANDARD_OUTPUT:
        yield sys.stdout
        return
    with nullcontext(path) if is_live else write_atomically(path, overwrite) as target:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file


def _write_patches(model: Predictor, patches: Reader, source: Source, file: TextIO) -> None:
    outlier_count = 0
    for index, batch in enumerate(track_progress(DataLoader(patches, BATCH_SIZE), "Predicting", source.progress)):
        values = model.predict(batch).reshape(len(batch["name"]), -1)
        if not index:
            generic_columns = [f"output_{column}" for column in range(values.shape[1])]
            csv.writer(file).writerow(["name", *(GAZE_COLUMNS if predicts_gaze(model) else generic_columns)])
        outlier_count += int((values.abs() > MAX_RADIANS).any(1).sum())
        if predicts_gaze(model) and outlier_count > MAX_OUTLIER_FRACTION * len(patches):
            raise OutputError(NOT_RADIANS)
        for name, row in zip(batch["name"], values.tolist(), strict=True):
            _write_row(file, source.shorten_name(name), row)


def _write_faces(
    tracker: GazeTracker, source: Source, file: TextIO, write_frame: Callable[[Array], None] | None
) -> dict[str, Any]:
    """Return the counts for `Predicted`. Ctrl-C is how a camera's recording ends, so there it is no error."""
    columns = FACE_COLUMNS + POINT_COLUMNS * tracker.predicts_points
    csv.writer(file).writerow(["name", *columns])
    total, frames = source.iterate_frames()
    counts = Counter(images=0, faces=0, empty=0)
    with suppress(KeyboardInterrupt) if source.format == "camera" else nullcontext():
        for name, frame in tqdm(frames, "Predicting", total, disable=not source.progress):
            try:
                faces = tracker(frame)
            except ValueError as error:
                error.add_note(f"The frame is {name}.")
                raise
            for row in [_create_row(index, face) for index, face in enumerate(faces)] or [[None] * len(columns)]:
                _write_row(file, name, row[: len(columns)])
            if write_frame is not None:
                write_frame(draw_gaze(frame, faces))
            counts.update(images=1, faces=len(faces), empty=not faces)
    if not counts["faces"]:
        raise NoFaceError(f"No face was found in {counts['images']} frames.", arguments=["smallest"])
    return counts


def _create_row(index: int, face: TrackedFace) -> list[Any]:
    angles, point = ((None, None) if pair is None else pair for pair in (face.angles, face.point))
    return [index, *face.box, *angles, *face.head.angles, *point]


def _write_row(file: TextIO, name: str, values: list[Any]) -> None:
    # A spreadsheet would evaluate a name like a formula. The quotes stop one that splits at semicolons from doing so.
    text = ("'" + name if FORMULA.match(name) else name).replace('"', '""')
    cells = ("" if value is None else f"{value:.7g}" for value in values)
    print(f'"{text}"', *cells, sep=",", end="\r\n", file=file, flush=True)
