"""Each command as a function from paths to files. Each keyword is the option of the same name."""

from gazeadapt.commands.adapting import Adapted, adapt
from gazeadapt.commands.calibrating import Calibrated, calibrate
from gazeadapt.commands.demonstration import demo
from gazeadapt.commands.deploying import evaluate, export
from gazeadapt.commands.opening import open_model
from gazeadapt.commands.options import ModelOptions, Options
from gazeadapt.commands.predicting import Predicted, predict
from gazeadapt.commands.training import Trained, train

__all__ = [
    "Adapted",
    "Calibrated",
    "ModelOptions",
    "Options",
    "Predicted",
    "Trained",
    "adapt",
    "calibrate",
    "demo",
    "evaluate",
    "export",
    "open_model",
    "predict",
    "train",
]
