"""Fits an adapter's calibration from a loader, and checks one that is assigned."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gazeadapt._data.batches import Batch, Inputs
from gazeadapt._data.columns import describe_value
from gazeadapt._data.labels import LABEL_KEYS, LabelFn
from gazeadapt._data.loaders import MAX_SHORT_BATCHES, iterate_batches
from gazeadapt._torch.fast_inference import InferenceRunner
from gazeadapt._torch.options import RuntimeOptions
from gazeadapt._torch.prediction import concatenate_results
from gazeadapt._torch.rng import isolate_torch_state
from gazeadapt.calibration import Calibration
from gazeadapt.calibration.layers import Layers, record_activations, select_layers
from gazeadapt.calibration.storage import compute_fingerprint, fingerprints_match
from gazeadapt.ensemble.profile import Profile
from gazeadapt.errors import ArgumentError, FileFormatError, LimitError
from gazeadapt.source_free.pipeline import Pipeline
from gazeadapt.source_free.references import SourceStatistics

MAX_SAMPLES = 50_000  # of a model with activations, which take up to 64 kB for each sample
SENSOR_SAMPLES = 32


def fit_calibration(
    pipeline: Pipeline,
    options: RuntimeOptions,
    profile: Profile | None,
    data: Any,
    label_fn: LabelFn | None,
    feature_names: Sequence[str],
    same_units: bool | None,
) -> Pipeline:
    """Return `pipeline` with a new calibration."""
    calibration = Calibration().to(options.device)
    calibration.feature_names = _check_feature_names(feature_names)
    pipeline = pipeline.with_calibration(calibration)
    with isolate_torch_state(options.seed, options.device), torch.no_grad():
        batches = iterate_batches(data, pipeline.binder.with_labels(label_fn), options.progress, MAX_SHORT_BATCHES)
        layers, first, (predictions, features, *values, labels) = _record_samples(pipeline, batches)
        activations = {name: value for name, value in zip(layers, values, strict=True) if value.shape[1]}
        layers = {name: layers[name] for name in activations}
        features_or_none = features if calibration.feature_names else None
        calibration.fit_with_activations(predictions, labels, features_or_none, activations, layers, same_units)
        enhanced = [pipeline.prepare(inputs)[0] for inputs in first]
        statistics = SourceStatistics.create(pipeline.model, profile, enhanced[0], pipeline.output_fn)
        calibration.sensor = statistics.measure_sensor(enhanced)
        calibration.fingerprint = compute_fingerprint(pipeline.model, pipeline.enhancer).to(options.device)
    return pipeline


def assign_calibration(pipeline: Pipeline, calibration: Calibration | None, device: torch.device) -> Pipeline:
    """Return `pipeline` with `calibration`, which must have been fitted to its weights, or to predictions alone."""
    if calibration is None:
        return pipeline.with_calibration(None)
    if not isinstance(calibration, Calibration):
        raise TypeError(
            f"Expected a Calibration or None; got {describe_value(calibration)}. Read a file with Calibration.load."
        )
    calibration.check_fitted()
    if calibration.feature_range.numel() and not calibration.feature_names:
        raise ArgumentError(
            "The calibration was fitted to unnamed features, which an adapter cannot find in a batch.",
            "Fit it with adapter.calibrate(..., features=[...]).",
        )
    expected = calibration.fingerprint
    if not calibration.layers.keys() <= dict(pipeline.model.named_modules()).keys() or (
        expected.numel() and not fingerprints_match(expected, compute_fingerprint(pipeline.model, pipeline.enhancer))
    ):
        raise FileFormatError(
            "The calibration was fitted to other weights: another model, or this one before or after a fit.",
            "Load the adapter that it was fitted with, or calibrate again.",
        )
    is_on_device = calibration.weight.device == torch.empty(0, device=device).device
    return pipeline.with_calibration(calibration if is_on_device else copy.deepcopy(calibration).to(device))


def _record_samples(pipeline: Pipeline, batches: Iterable[Batch]) -> tuple[Layers, list[Inputs], list[Tensor]]:
    """Return the selected layers; the first inputs; and the predictions, features, activations and labels.

    The activations of a layer that did not run on every batch have no columns.
    """
    model, output_fn = pipeline.model, pipeline.output_fn
    layers: Layers = {}

    def step(inputs: Inputs) -> list[Tensor]:
        inputs, features = pipeline.prepare(inputs)
        prediction, activations = record_activations(model, inputs, output_fn, layers)
        empty = prediction.new_empty(len(prediction), 0)
        return [prediction, empty if features is None else features, *(activations.get(name, empty) for name in layers)]

    runner, sample_count = InferenceRunner(step, pipeline), 0
    results: list[list[Tensor]] = []
    first: list[Inputs] = []
    for batch in batches:
        assert batch.label is not None
        if not results:
            probe = pipeline.prepare(batch.inputs.take([0, 0]))[0]
            layers = select_layers(model, probe, output_fn, batch.label[0].numel())
        if sample_count < SENSOR_SAMPLES:
            first.append(batch.inputs.take_first(SENSOR_SAMPLES).map(Tensor.clone))
        if (sample_count := sample_count + len(batch)) > MAX_SAMPLES and layers:
            raise LimitError(f"calibrate takes at most {MAX_SAMPLES:,} samples.", "Pass a subset, or fine-tune.")
        # Copied, because a generator may reuse its buffer.
        results.append([value.to("cpu", copy=True) for value in (*runner(batch.inputs), batch.label)])
    for index in range(2, 2 + len(layers)):
        width = min(result[index].shape[1] for result in results)
        for result in results:
            result[index] = result[index][:, :width].float()
    return layers, first, concatenate_results(results)


def _check_feature_names(features: Sequence[str]) -> tuple[str, ...]:
    names = (features,) if isinstance(features, str) else features
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"features must be keys of the batch, such as ['face_size']; got {describe_value(features)}.")
    if labels := (LABEL_KEYS - {"gaze", "point"}).intersection(names):
        raise ArgumentError(
            f"features names the label key {min(labels)!r}, which prediction will not have.",
            "Omit it.",
            arguments=["features"],
        )
    return tuple(dict.fromkeys(names))
