"""Stream: predicts frame by frame, and follows a changing sensor with the default method's model."""

from typing import Any

import torch
from torch import Tensor, nn

from gazeadapt._data.batches import Inputs
from gazeadapt._data.binder import Binder
from gazeadapt._data.loaders import iterate_batches
from gazeadapt._torch.activations import fold_corrections
from gazeadapt._torch.modules import clone_layers, clone_module
from gazeadapt._torch.options import RuntimeOptions
from gazeadapt._torch.outputs import check_finite
from gazeadapt._torch.prediction import concatenate_results
from gazeadapt._torch.sites import visit_layers
from gazeadapt.ensemble.profile import Profile
from gazeadapt.models.predictor import OutputKind
from gazeadapt.source_free.findings import get_status, write_notes
from gazeadapt.source_free.pipeline import Pipeline
from gazeadapt.source_free.references import SourceStatistics
from gazeadapt.source_free.report import Report
from gazeadapt.source_free.sensor_state import SensorState


class Stream:
    """Predicts each batch, down to one frame, from what it has seen so far. Create it with `adapter.stream()`.

    It shares the adapter's weights and modifies nothing in it. Use one stream for each camera, each from one thread.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        source_model: nn.Module | None,
        profile: Profile | None,
        options: RuntimeOptions,
        output_kind: OutputKind,
    ):
        self._fitted = _replace_model(pipeline, clone_layers(pipeline.model))
        # A calibration absorbs what the sensor did to its samples, so that sensor replaces the source's.
        self._sensor = {} if pipeline.calibration is None else pipeline.calibration.sensor
        self._source = self._fitted if source_model is None or self._sensor else _replace_model(pipeline, source_model)
        self._profile, self._options, self._output_kind = profile, options, output_kind
        self.reset()

    def reset(self) -> None:
        """Drop everything that was learnt from earlier frames."""
        self._state: SensorState | None = None
        self._frame_count = 0

    @torch.no_grad()
    def predict(self, data: Any) -> Tensor:
        """Return the prediction, on the CPU, for a batch, or for a loader's batches in order; and learn from them."""
        batches = iterate_batches(data, self.binder, progress=False)
        return concatenate_results([[self._predict_batch(batch.inputs)] for batch in batches])[0]

    __call__ = predict

    @property
    def report(self) -> Report:
        """The current shift from the sensor of the last `calibrate` or `fit`, or else from the source's."""
        state = self._state
        reason, figures = (
            ("too_few_samples", {"usable_samples": 0.0}) if state is None else (state.reason, state.figures)
        )
        return Report(
            method="stream",
            status=get_status(reason),
            reason=reason,
            samples=int(figures["usable_samples"]),
            population=self._frame_count,
            members=1,
            notes=write_notes(reason, figures),
            figures=figures | {"change_count": 0 if state is None else state.change_count},
            layer_shifts=[] if state is None else [state.layer_shifts],
        )

    @property
    def pipeline(self) -> nn.Module:
        """A snapshot, with the current corrections folded into a clone of the model."""
        corrections = {} if self._state is None else self._state.get_corrections()
        return _replace_model(self._fitted, clone_module(fold_corrections(self._get_active().model, corrections)))

    @property
    def fitted_pipeline(self) -> nn.Module:
        """The adapter's pipeline, without the stream's corrections, for reading only."""
        return self._fitted

    @property
    def options(self) -> RuntimeOptions:
        return self._options

    @property
    def binder(self) -> Binder:
        return self._fitted.binder

    @property
    def output_kind(self) -> OutputKind:
        return self._output_kind

    def _get_active(self) -> Pipeline:
        return self._source if self._state is not None and self._state.uses_source_weights else self._fitted

    def _predict_batch(self, inputs: Inputs) -> Tensor:
        enhanced, features = self._fitted.prepare(inputs)
        if (state := self._state) is None:
            statistics = SourceStatistics.create(self._source.model, self._profile, enhanced, self._source.output_fn)
            state = self._state = SensorState(
                statistics.replace_moments(self._sensor), self._fitted.model, bool(self._sensor)
            )
        pipeline = self._get_active()
        with visit_layers(pipeline.model, state.start_batch(len(enhanced)), state.visit):
            prediction = check_finite(pipeline.predict(enhanced, features)[0].to("cpu", copy=True), inputs)
        state.finish_batch(enhanced, prediction)
        self._frame_count += len(enhanced)
        return prediction


def _replace_model(pipeline: Pipeline, model: nn.Module) -> Pipeline:
    return Pipeline(model, pipeline.enhancer, pipeline.output_fn, pipeline.binder, pipeline.calibration)
