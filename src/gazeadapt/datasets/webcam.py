"""Live cameras. OpenCV opens them, because it numbers them the same way on every platform."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gazeadapt._checks import check_count
from gazeadapt._extras import import_extra
from gazeadapt.datasets.pixels import bgr_to_rgb
from gazeadapt.gaze.camera import Array


class Webcam:
    """A live camera. Iteration yields (H, W, 3) uint8 RGB frames without end, and needs no display.

    The device is held only during an iteration. `OSError` is raised if it cannot be opened or stops delivering frames.

    Args:
        index: The camera's index. 0 is the default camera.

    Attributes:
        fps: The frame rate that the driver reports, or 0.
        declared: 0, because the frame count is unknown.
    """

    fps: float
    declared: int = 0

    def __init__(self, index: int = 0):
        check_count("index", index, 0)
        self.index = index
        with self._open() as capture:
            self.fps = max(capture.get(import_extra("cv2", "vision").CAP_PROP_FPS), 0)

    def __iter__(self) -> Iterator[Array]:
        with self._open() as capture:
            while (frame := capture.read()[1]) is not None:
                yield bgr_to_rgb(frame)
        raise OSError(f"Camera {self.index} stopped delivering frames. Check its connection.")

    @contextmanager
    def _open(self) -> Iterator[Any]:
        cv2 = import_extra("cv2", "vision")
        capture = cv2.VideoCapture(self.index)
        try:
            if not capture.isOpened():
                raise OSError(f"Cannot open camera {self.index}. Check its permissions, and that it is not in use.")
            capture.set(cv2.CAP_PROP_BUFFERSIZE, 1)  # a slow consumer gets recent frames, not queued ones
            yield capture
        finally:
            capture.release()
