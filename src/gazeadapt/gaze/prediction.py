"""Runs any model that `GazeTracker` and `check_gaze_model` accept as a `Predictor` of two values per sample."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from gazeadapt._data.binder import InputFn
from gazeadapt._torch.averaging import average_weights
from gazeadapt._torch.modules import Device
from gazeadapt._torch.outputs import OutputFn
from gazeadapt.calibration.storage import compute_fingerprint
from gazeadapt.ensemble import CheckpointEnsemble
from gazeadapt.ensemble.resolving import resolve_predictor
from gazeadapt.errors import OutputError
from gazeadapt.models.predictor import Predictor


def resolve_gaze_predictor(
    model: Any, input_fn: InputFn | None, output_fn: OutputFn | None, device: Device
) -> Predictor:
    """An object with its own `predict` stays on its device, and `input_fn` and `output_fn` run around that call."""
    if isinstance(model, nn.Module) or not hasattr(model, "predict"):
        return resolve_predictor(model, input_fn=input_fn, output_fn=output_fn, device=device)

    def predict(batch: Any) -> Any:
        output = model.predict(input_fn(batch) if input_fn else batch)
        return output_fn(output) if output_fn else output

    return resolve_predictor(SimpleNamespace(predict=predict) if input_fn or output_fn else model)


def compute_model_fingerprint(model: Any, predictor: Predictor) -> Tensor | None:
    """Return the fingerprint of what `resolve_gaze_predictor` was given, or None for an object with unknown weights.

    An ensemble, an unfitted adapter around it and that adapter's stream have the same one.
    """
    if not isinstance(model, Predictor):
        if not isinstance(predictor, CheckpointEnsemble):
            return None
        model = predictor
    pipeline = model.fitted_pipeline if hasattr(model, "fitted_pipeline") else model.pipeline
    is_ensemble = isinstance(pipeline, CheckpointEnsemble)
    return compute_fingerprint(average_weights(list(pipeline)) if is_ensemble else pipeline)


def predict_pairs(predictor: Predictor, data: Any) -> Tensor:
    """Return the prediction as (N, 2) float64."""
    prediction = predictor.predict(data)
    if prediction.shape[1:] != (2,) or not prediction.isfinite().all():
        raise OutputError(
            f"Expected a finite (pitch, yaw) for each image, got {prediction[:1].tolist()!s:.100} for the first.",
            "Convert the output with output_fn; gazeadapt.gaze.to_angles does so for 3-D vectors.",
            arguments=["output_fn"],
        )
    return prediction.double()
