"""Adapt a trained PyTorch regressor to a new camera, device or person."""

from importlib import import_module
from typing import TYPE_CHECKING

from gazeadapt._version import __version__ as __version__

if TYPE_CHECKING:
    from gazeadapt.adversarial import DomainAdversarialAE as DomainAdversarialAE
    from gazeadapt.calibration import Calibration as Calibration
    from gazeadapt.calibration import CalibrationReport as CalibrationReport
    from gazeadapt.enhancer import GazeKeepingEnhancer as GazeKeepingEnhancer
    from gazeadapt.ensemble import CheckpointEnsemble as CheckpointEnsemble
    from gazeadapt.ensemble import profile_source as profile_source
    from gazeadapt.ensemble import train_source as train_source
    from gazeadapt.ensemble.profile import Profile as Profile
    from gazeadapt.exporting import export as export
    from gazeadapt.models import Preprocessing as Preprocessing
    from gazeadapt.models import load_model as load_model
    from gazeadapt.models.predictor import Predictor as Predictor
    from gazeadapt.reporting import evaluate as evaluate
    from gazeadapt.reporting import write_report as write_report
    from gazeadapt.source_free import AdaptationInput as AdaptationInput
    from gazeadapt.source_free import AdaptationResult as AdaptationResult
    from gazeadapt.source_free import Auto as Auto
    from gazeadapt.source_free import Method as Method
    from gazeadapt.source_free import Report as Report
    from gazeadapt.source_free import Shrinkage as Shrinkage
    from gazeadapt.source_free import SourceFreeAdapter as SourceFreeAdapter
    from gazeadapt.source_free import Stream as Stream
    from gazeadapt.source_free import UnReGA as UnReGA

# Imported on first use, so that `gazeadapt --help` does not wait for torch.
_MODULE_BY_NAME = {
    "AdaptationInput": "source_free",
    "AdaptationResult": "source_free",
    "Auto": "source_free",
    "Calibration": "calibration",
    "CalibrationReport": "calibration",
    "CheckpointEnsemble": "ensemble",
    "DomainAdversarialAE": "adversarial",
    "GazeKeepingEnhancer": "enhancer",
    "Method": "source_free",
    "Predictor": "models.predictor",
    "Preprocessing": "models",
    "Profile": "ensemble.profile",
    "Report": "source_free",
    "Shrinkage": "source_free",
    "SourceFreeAdapter": "source_free",
    "Stream": "source_free",
    "UnReGA": "source_free",
    "evaluate": "reporting",
    "export": "exporting",
    "load_model": "models",
    "profile_source": "ensemble",
    "train_source": "ensemble",
    "write_report": "reporting",
}
_PACKAGES = ("datasets", "enhancer", "errors", "gaze", "models", "reporting")

if not TYPE_CHECKING:  # to a type checker, any misspelt name would then exist
    __all__ = ["__version__", *_MODULE_BY_NAME]

    def __getattr__(name: str) -> object:
        if name in _PACKAGES:
            return import_module(f"{__name__}.{name}")
        if name in _MODULE_BY_NAME:
            return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, *_PACKAGES]
