"""Gaze geometry and tracking. Angles are (pitch, yaw) in radians; positive is up, and towards the image's left."""

from gazeadapt.gaze.angles import angular_error, to_angles, to_vector
from gazeadapt.gaze.camera import Camera
from gazeadapt.gaze.check import GazeCheck, check_gaze_model
from gazeadapt.gaze.faces import Face, FacePatches
from gazeadapt.gaze.landmarks import DlibLandmarks
from gazeadapt.gaze.normalisation import Patch, normalise
from gazeadapt.gaze.pose import HeadPose, head_pose
from gazeadapt.gaze.screen import ScreenCalibration
from gazeadapt.gaze.tracker import GazeTracker, TrackedFace, draw_gaze

__all__ = [
    "Camera",
    "DlibLandmarks",
    "Face",
    "FacePatches",
    "GazeCheck",
    "GazeTracker",
    "HeadPose",
    "Patch",
    "ScreenCalibration",
    "TrackedFace",
    "angular_error",
    "check_gaze_model",
    "draw_gaze",
    "head_pose",
    "normalise",
    "to_angles",
    "to_vector",
]
