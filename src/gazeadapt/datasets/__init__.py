"""Target data: readers for images, video and the gaze data sets, and simulated eyes."""

from gazeadapt.datasets.formats import FORMATS, read
from gazeadapt.datasets.pixels import read_image
from gazeadapt.datasets.reader import Reader
from gazeadapt.datasets.rendered import cheap_camera, render_eyes
from gazeadapt.datasets.video import Video
from gazeadapt.datasets.webcam import Webcam

__all__ = ["FORMATS", "Reader", "Video", "Webcam", "cheap_camera", "read", "read_image", "render_eyes"]
