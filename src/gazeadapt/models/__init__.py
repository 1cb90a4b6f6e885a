"""Reference gaze estimators, and the preprocessing of any other image model."""

from gazeadapt.models.estimator import Estimator, rebuild
from gazeadapt.models.loading import load_model
from gazeadapt.models.preprocessing import Preprocessing

__all__ = ["Estimator", "Preprocessing", "load_model", "rebuild"]
