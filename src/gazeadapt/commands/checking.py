"""Checks a model's outputs before anything is written that calls them pitch and yaw."""

import logging
import warnings
from typing import Any

from torch.utils.data import default_collate

from gazeadapt.commands.opening import predicts_gaze
from gazeadapt.errors import OutputError
from gazeadapt.gaze import GazeCheck, check_gaze_model
from gazeadapt.models.predictor import Predictor

logger = logging.getLogger(__name__)

NOT_RADIANS = (
    "The model's outputs cannot be radians. If they are degrees, pass --degrees; if they are not angles, --not-gaze. "
    "Otherwise check that --mean and --std are as in training."
)


def check_output_shape(model: Predictor, data: Any) -> None:
    shape = list(model.predict(default_collate([data[0]])).shape[1:])
    if predicts_gaze(model) and shape != [2]:
        problem = f"The model gives values of shape {shape} for an image, and gaze is two angles."
        raise OutputError(problem, "If it predicts something else, pass --not-gaze.")


def check_outputs(model: Predictor, data: Any, is_order_declared: bool) -> GazeCheck | None:
    """Report what `check_gaze_model` finds, and raise where continuing would give wrong angles."""
    check_output_shape(model, data)
    if not predicts_gaze(model):
        return None
    check = check_gaze_model(model, data, seed=model.options.seed, progress=model.options.progress)
    logger.info("%s", str(check).splitlines()[0])
    if "not_radians" in check.codes:
        raise OutputError(NOT_RADIANS)
    if "swapped" in check.codes and not is_order_declared:
        raise OutputError(
            f"The model seems to give (yaw, pitch). {check.evidence} If --size, --mean and --std are as in training, "
            "pass --order yaw,pitch; or override this check with --order pitch,yaw."
        )
    for code, problem in zip(check.codes, check.problems, strict=True):
        swapped = f"Pitch and yaw seem swapped. {check.evidence} Check --order and the labels."
        warnings.warn(swapped if code == "swapped" else problem, stacklevel=3)
    return check
