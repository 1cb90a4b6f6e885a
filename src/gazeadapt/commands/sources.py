"""A command's data: patches that go to the model as they are, or whole frames in which faces are found."""

import copy
import logging
from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from gazeadapt._checks import Size
from gazeadapt._progress import track_progress
from gazeadapt.commands.options import reject_options
from gazeadapt.datasets import Reader, Video, Webcam, read
from gazeadapt.datasets.formats import resolve_format
from gazeadapt.datasets.pixels import to_uint8
from gazeadapt.errors import ArgumentError, LabelError
from gazeadapt.gaze import Camera, DlibLandmarks, FacePatches
from gazeadapt.gaze.camera import Array
from gazeadapt.gaze.faces import MAX_FACE_ASPECT_RATIO
from gazeadapt.hub.remote import PathLike
from gazeadapt.models import Preprocessing

logger = logging.getLogger(__name__)

MIN_FRAME_SIDE, MAX_PATCH_SIDE = 160, 512  # no camera is below 160 x 120, and no face patch above 512 x 512
USE_PATCHES = "If the model takes these images as they are, pass --patches."


class Source:
    """A path, or a camera index. Unless `labelled`, a directory's CSV is ignored, as it may list only some images."""

    def __init__(self, data: PathLike | int, options: dict[str, Any], labelled: bool = False):
        self.path, self._options = Path(str(data)).expanduser().absolute(), options
        is_camera = not labelled and str(data).isdecimal() and (isinstance(data, int) or not self.path.exists())
        self.format = "camera" if is_camera else resolve_format(self.path, options.get("format"), tables=labelled)
        self.progress: bool = options.get("progress", True)
        if reserved := {"size", "grey", "format", "path"} & set(options.get("read", {})):
            raise ArgumentError(f"--read takes a format's own options, and {min(reserved)} is not one. See --help.")
        if self.format in ("video", "camera"):
            reject_options(options, ["read"], f"A {self.format} has no options")

    @cached_property
    def reader(self) -> Reader:
        """The images at their own size."""
        if self.format == "camera":
            raise ArgumentError("A camera gives whole frames, so --patches does not apply.")
        return read(self.path, self.format, **self._options.get("read", {}))

    @cached_property
    def video(self) -> Video | Webcam | None:
        if self.format == "camera":
            return Webcam(int(self.path.name))
        return Video(self.path) if self.format == "video" else None

    @cached_property
    def label(self) -> tuple[str, int]:
        """The key of the samples' label, and its number of values."""
        values = self.reader.picture(0).values
        for key in ("label", "gaze", "point"):
            if key in values:
                return key, int(np.size(values[key]))
        raise LabelError(f"{self.path} has no labels. Add a labels.csv with the columns file, pitch and yaw.")

    def has_frames(self, model_size: Size | None) -> bool:
        has_frames = self._options.get("frames")
        if self.format not in ("images", "csv", "video", "camera"):
            if has_frames:
                raise ArgumentError(f"{self.path} is read as {self.format!r}, which gives patches. Omit --frames.")
        elif has_frames is None:
            is_video = self.format in ("video", "camera")
            has_frames = is_video or not (self.reader.size == model_size or is_patch_size(self.reader.size))
        if not has_frames:
            reject_options(self._options, ["camera", "smallest_face", "region"], f"{self.path} is read as patches")
        return bool(has_frames)

    def read_patches(self, model_size: Size | None) -> Reader:
        """Return the reader at the model's size."""
        reader = copy.copy(self.reader)
        (height, width), size = reader.size, model_size or reader.size
        if model_size is None and height * width > MAX_PATCH_SIDE**2:
            raise ArgumentError(f"The images are {height}x{width}. Specify what the model takes, such as --size 224.")
        if size != reader.size and size == (width, height):
            problem = f"The images are {height} high and {width} wide, and the model takes the reverse."
            raise ArgumentError(problem, "--size is HEIGHTxWIDTH.")
        resized = f", resized from {height}x{width}" * (size != reader.size)
        logger.info(
            "Reading %s (%s) as %d patches of %dx%d%s.", self.path.name, self.format, len(reader), *size, resized
        )
        reader.size = size
        return reader

    def read_labelled_patches(self, model_size: Size | None) -> Reader:
        if self.has_frames(model_size):
            raise ArgumentError(f"{self.path} seems to hold whole frames, but this command needs patches.", USE_PATCHES)
        return self.read_patches(model_size)

    def create_face_options(self, preprocessing: Preprocessing) -> dict[str, Any]:
        """Return the arguments that `FacePatches` and `GazeTracker` share."""
        problem = f"{self.path} seems to hold whole frames, from which faces are cut"
        if preprocessing.not_gaze:
            raise ArgumentError(f"{problem} only for a gaze model.", USE_PATCHES)
        if (size := preprocessing.size) is None:
            raise ArgumentError(f"{problem}. Specify the size that the model takes, such as --size 224.", USE_PATCHES)
        logger.info("Reading %s as whole frames, and normalising patches to %dx%d.", self.path.name, *size)
        camera = self._options.get("camera")
        return {
            "camera": None if camera is None else Camera.load(Path(camera).expanduser()),
            "find_landmarks": DlibLandmarks(self._options.get("smallest_face")),
            "size": size[::-1],
            "region": self._options.get("region"),
        }

    def sample_faces(self, face_options: dict[str, Any], frame_count: int) -> FacePatches:
        """Return the patches from a camera's next frames, or from evenly spread frames of a file or directory."""
        if isinstance(self.video, Webcam):
            frames: Iterable[Array] = islice(self.video, frame_count)
        else:
            indices = spread_indices(len(self.reader), frame_count)
            frames = (to_uint8(self.reader.picture(index).pixels) for index in indices)
        faces = FacePatches(track_progress(frames, "Finding faces", self.progress), **face_options)
        logger.info("Found %d patches.", len(faces))
        return faces

    def iterate_frames(self) -> tuple[int | None, Iterable[tuple[str, Array]]]:
        """Return the approximate frame count, and each frame's name and pixels. A video is not counted first."""
        if self.video is not None:
            frames = ((f"{self.path.name}#{index}", frame) for index, frame in enumerate(self.video))
            return max(self.video.declared, 0) or None, frames
        samples = map(self.reader.picture, range(len(self.reader)))
        return len(self.reader), ((self.shorten_name(sample.name), to_uint8(sample.pixels)) for sample in samples)

    def shorten_name(self, name: str) -> str:
        """Return a sample's name relative to the data's directory, as a table of labels would give it."""
        directory = self.path if self.path.is_dir() else self.path.parent
        return (Path(name).relative_to(directory) if Path(name).is_relative_to(directory) else Path(name)).as_posix()


def spread_indices(total: int, count: int) -> list[int]:
    """Return the midpoints of `count` equal ranges, or every index if `total` is smaller."""
    count = min(count, total)
    return [(2 * part + 1) * total // (2 * count) for part in range(count)]


def is_patch_size(size: Size) -> bool:
    return max(size) < MIN_FRAME_SIDE or max(size) <= min(MAX_PATCH_SIDE, MAX_FACE_ASPECT_RATIO * min(size))
