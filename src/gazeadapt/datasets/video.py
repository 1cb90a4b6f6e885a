"""Video files, read and written through PyAV."""

import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from gazeadapt._checks import Size
from gazeadapt._extras import import_extra
from gazeadapt.datasets.pixels import FilePath, check_pixel_count, letterbox
from gazeadapt.datasets.reader import RawSample, Shard, WorkerLocal
from gazeadapt.errors import ArgumentError, FileFormatError
from gazeadapt.gaze.camera import Array
from gazeadapt.gaze.parsing import wrap_parse_errors

MPEG_SUFFIXES = (".mp4", ".m4v", ".mpg", ".mpeg", ".mts", ".m2ts", ".ts", ".3gp")
VIDEO_SUFFIXES = (*MPEG_SUFFIXES, ".mov", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv")
DEFAULT_FPS, BT601 = 30, 6  # BT601 is FFmpeg's AVCOL_SPC_SMPTE170M
MIN_SEEK_DISTANCE = 32  # decoding fewer frames than this is faster than a seek

IndexedFrame = tuple[int, Any]


class Video:
    """A video file. Iteration yields its frames as (H, W, 3) uint8 RGB arrays, as a player shows them.

    Args:
        path: The file.
        strict: Raise `ValueError` at corrupt or missing data. By default it is skipped with a warning, which lowers
            the indices of later frames.

    Attributes:
        fps: The frame rate that the file declares.
        declared: The frame count that the file declares, which is only an estimate.
    """

    fps: float
    declared: int

    def __init__(self, path: FilePath, *, strict: bool = False):
        self.path = Path(path)
        if not self.path.is_file():
            raise FileNotFoundError(f"There is no video file at {self.path}.")
        self._decoder = _Decoder(self.path, strict)
        self.fps, self.declared = self._decoder.fps, self._decoder.declared_count
        self._cursors = WorkerLocal[list[Any]]()  # each worker's last IndexedFrame, and the iterator after it

    def __iter__(self) -> Iterator[Array]:
        return (self._decoder.to_pixels(frame) for _, frame in self._decoder.decode())

    def count(self) -> int:
        """Return the exact frame count. This decodes the whole file."""
        return sum(1 for _ in self._decoder.decode())

    def frame(self, number: int) -> Array:
        """Return the frame that iteration yields at the index `number`."""
        cursor, key_frames = self._cursors.get_or_create(list), self._decoder.key_frames
        key_frame = key_frames[bisect_right(key_frames, max(number, 0), key=lambda entry: entry[0]) - 1]
        candidates = [self._decoder.decode(*key_frame), self._decoder.decode()]  # a seek may pass the key frame
        if cursor and key_frame[0] - MIN_SEEK_DISTANCE <= cursor[0][0] <= number:
            candidates.insert(0, cursor[1])
            if cursor[0][0] == number:
                return self._decoder.to_pixels(cursor[0][1])
        for frames in candidates if number >= 0 else ():
            if match := next((entry for entry in frames if entry[0] == number), None):
                cursor[:] = match, frames
                return self._decoder.to_pixels(match[1])
        raise ArgumentError(f"{self.path} has no frame {number}. It may be truncated.", path=self.path)


class _Decoder:
    """Separate from `Video`, so that a suspended `decode` is in no reference cycle and closes with its `Video`."""

    def __init__(self, path: Path, strict: bool):
        self._path, self._strict = path, strict
        self.key_frames: list[tuple[int, int | None]] = [(0, None)]  # (index, timestamp) of those decoded so far
        with self._open() as (container, stream), wrap_parse_errors("a video that FFmpeg decodes", path):
            check_pixel_count(path, stream.codec_context.height, stream.codec_context.width)
            self.fps = float(stream.average_rate or stream.guessed_rate or 0)
            self.declared_count = stream.frames or round((container.duration or 0) / 1e6 * self.fps)
            self._pixel_aspect_ratio = float(stream.sample_aspect_ratio or 1)
            # Timestamps may repeat in MPEG program and transport streams, so they do not identify a frame there.
            self._is_seekable = not container.format.flags & import_extra("av", "vision").format.Flags.ts_discont.value

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        av = import_extra("av", "vision")
        try:
            with av.open(self._path.absolute()) as container:
                yield container, container.streams.best("video")
        except av.FFmpegError as error:
            problem = f"{self._path} is corrupt or is not a video that FFmpeg decodes ({error.strerror})."
            raise FileFormatError(problem, path=self._path) from error

    def decode(self, index: int = 0, timestamp: int | None = None) -> Iterator[IndexedFrame]:
        """Yield the frames from the key frame that has this index and timestamp."""
        with self._open() as (container, stream):
            frames = self._decode_packets(container, stream, check_length=timestamp is None)
            if timestamp is not None:
                container.seek(timestamp, stream=stream)
                key_frame = next((frame for frame in frames if frame.key_frame and frame.pts == timestamp), None)
                frames = chain([key_frame] if key_frame else [], frames)
            for entry in enumerate(frames, index):
                if self._is_seekable and entry[1].key_frame and entry[0] > self.key_frames[-1][0]:
                    self.key_frames += [(entry[0], entry[1].pts)] * (entry[1].pts is not None)
                yield entry

    def _decode_packets(self, container: Any, stream: Any, check_length: bool) -> Iterator[Any]:
        """Decode without frame threads, which drop errors in the last packets of a file."""
        av, packet_count, frame = import_extra("av", "vision"), 0, None
        for packet_count, packet in enumerate(container.demux(stream)):  # noqa: B007 (the last one flushes)
            try:
                frames = packet.decode()
            except av.FFmpegError:
                frames = None
            if frames is None or packet.is_corrupt or any(frame.is_corrupt for frame in frames):
                self._report("has corrupt data, so some frames are missing or distorted")
            for frame in frames or ():
                yield frame
        if not check_length:
            return
        if frame is None:
            raise FileFormatError(f"No frame of {self._path} can be decoded.", path=self._path)
        # With a variable frame rate, some containers declare their duration times a nominal rate.
        if max(packet_count, (frame.time or 0) * self.fps) < 0.9 * self.declared_count - 1:
            self._report(f"is truncated: it has {packet_count} of the {self.declared_count} frames that it declares")

    def _report(self, problem: str) -> None:
        if self._strict:
            raise FileFormatError(f"{self._path} {problem}.", path=self._path)
        warnings.warn(f"{self._path} {problem}.", stacklevel=5)

    def to_pixels(self, frame: Any) -> Array:
        """Convert to RGB with square pixels, and apply the rotation and mirroring of the display matrix."""
        width = round(frame.width * self._pixel_aspect_ratio)
        check_pixel_count(self._path, frame.height, width)
        pixels = frame.to_ndarray(format="rgb24", width=width, height=frame.height)
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
            a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()  # (x, y) is shown at (ax + cy, bx + dy)
            if abs(b) > abs(a):
                pixels, a, d = pixels.swapaxes(0, 1), c, b
            pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
        return np.array(pixels, order="C")


def read_video(path: Path) -> list[Shard]:
    video = Video(path)
    indices = range(video.count())
    load = partial(_load_letterboxed, video, indices, next(iter(video)).shape[:2])
    return [Shard(path, load, [path.stem] * len(indices))]


def _load_letterboxed(video: Video, indices: Sequence[int], size: Size, row: int) -> RawSample:
    """The frame size may change mid-stream, and the reader resizes every frame to one size."""
    pixels, name, _ = load_frame(video, indices, row)
    return RawSample(letterbox(pixels, size), name)


def load_frame(video: Video, indices: Sequence[int], row: int) -> RawSample:
    return RawSample(video.frame(indices[row]), f"{video.path}#{indices[row]}")


@contextmanager
def open_video_writer(path: Path, fps: float) -> Iterator[Callable[[Array], None]]:
    """Yield a function that appends an (H, W, 3) uint8 RGB frame to an H.264 file. The first frame sets the size."""
    av, is_first = import_extra("av", "vision"), True
    with av.open(path.absolute(), "w") as container:
        stream = container.add_stream("libx264", Fraction(fps or DEFAULT_FPS).limit_denominator(1001))
        encoder = stream.codec_context
        encoder.pix_fmt, encoder.colorspace = "yuv420p", BT601  # the matrix that the conversion from RGB uses

        def write_frame(pixels: Array) -> None:
            nonlocal is_first
            if is_first:  # 4:2:0 chroma subsampling needs even sides
                encoder.height, encoder.width = (side + side % 2 for side in pixels.shape[:2])
                is_first = False
            pixels = np.ascontiguousarray(letterbox(pixels, (encoder.height, encoder.width)))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))

        yield write_frame
        container.mux(stream.encode())
