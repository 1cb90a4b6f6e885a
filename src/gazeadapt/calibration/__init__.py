"""A linear correction of a model's predictions, fitted to a few labelled samples."""

from gazeadapt.calibration.module import Calibration
from gazeadapt.calibration.report import CalibrationReport

__all__ = ["Calibration", "CalibrationReport"]
