"""evaluate: the error of one or several models on labelled data, overall and for each person."""

import math
from collections.abc import Mapping
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from gazeadapt._data.binder import InputFn
from gazeadapt._data.labels import LabelFn
from gazeadapt._torch.modules import Device
from gazeadapt._torch.outputs import OutputFn
from gazeadapt.ensemble.resolving import resolve_predictor
from gazeadapt.errors import ArgumentError
from gazeadapt.reporting.intervals import compute_margin, estimate_error
from gazeadapt.reporting.metrics import Metric, describe_convention_mismatch, get_metric_name
from gazeadapt.reporting.predictions import Predictions, collect_predictions
from gazeadapt.reporting.scores import Comparison, Evaluation, Score


@overload
def evaluate(model: Mapping[str, Any], data: Any, **options: Any) -> Comparison: ...
@overload
def evaluate(model: object, data: Any, **options: Any) -> Evaluation: ...
def evaluate(  # type: ignore[misc]
    model: Any,
    data: Any,
    *,
    metric: Metric | None = None,
    label_fn: LabelFn | None = None,
    input_fn: InputFn | None = None,
    output_fn: OutputFn | None = None,
    device: Device = None,
    seed: int = 0,
    progress: bool = True,
) -> Evaluation | Comparison:
    """Measure the error on labelled data; for an adapter, before adapting too. The data is read once.

    Args:
        model: A module, which is copied; checkpoints, a reference model's name, or anything with `predict`. A mapping
            of names to several of these gives a `Comparison`.
        data: A loader, a data set, or one batch. A mapping's `person` key identifies each sample's person.
        metric: `"angular"`: degrees between (pitch, yaw) pairs in radians. `"distance"`: Euclidean, over the last
            dimension. `"absolute"`: the mean absolute error. `"rmse"`. Or a function of float64 predictions and labels
            that returns each sample's error, or one number. The default is `"angular"` for labels under the key `gaze`,
            `"distance"` under `point`, and otherwise `"angular"` only for a reference gaze model.
        label_fn: Selects the label from a batch.
        input_fn: Converts a batch to a module's input. An adapter keeps its own, as it does the next two.
        output_fn: Converts a module's output to the prediction tensor.
        device: Where a module runs. The default is CUDA where it is available.
        seed: Seeds the resampling for the intervals, and whatever the loader draws at random.
        progress: Whether a long call shows a progress bar.
    """
    options: dict[str, Any] = {"input_fn": input_fn, "output_fn": output_fn, "device": device}
    if not isinstance(model, Mapping):
        predictors = [resolve_predictor(model, **options)]
    elif not (predictors := [resolve_predictor(x, **{} if hasattr(x, "binder") else options) for x in model.values()]):
        raise ArgumentError("The mapping of models is empty.", arguments=["model"])
    results = collect_predictions(predictors, data, metric, label_fn, seed, progress)
    evaluations = [score_predictions(predictions, seed) for predictions in results]
    return Comparison(zip(model, evaluations, strict=True)) if isinstance(model, Mapping) else evaluations[0]


def score_predictions(predictions: Predictions, seed: int) -> Evaluation:
    """The overall interval resamples whole people if there are several."""
    assert predictions.labels is not None
    indices = {name: index for index, name in enumerate(sorted(set(predictions.people)))}
    person_ids = np.array([indices[name] for name in predictions.people])
    rows_by_person = zip(indices, np.split(person_ids.argsort(), np.bincount(person_ids).cumsum()[:-1]), strict=True)
    people = {name: _score_rows(predictions, rows, None, seed) for name, rows in rows_by_person if any(indices)}
    overall = _score_rows(predictions, np.arange(len(person_ids)), person_ids if len(indices) > 1 else None, seed)
    note = describe_convention_mismatch(predictions.after, predictions.labels, predictions.metric)
    metric = get_metric_name(predictions.metric)
    return Evaluation(**vars(overall), metric=metric, people=people, notes=[note] if note else [])


def _score_rows(predictions: Predictions, rows: NDArray[np.intp], units: NDArray[np.intp] | None, seed: int) -> Score:
    assert predictions.labels is not None
    arguments = predictions.labels[rows], predictions.metric, np.arange(len(rows)) if units is None else units
    after = estimate_error(predictions.after[rows], *arguments)
    margin = compute_margin(after.totals, after.counts, seed)
    minimum = -math.inf if callable(predictions.metric) else 0.0
    interval = max(minimum, after.error - margin), after.error + margin
    if predictions.before is None:
        return Score(len(rows), after.error, interval)
    before = estimate_error(predictions.before[rows], *arguments)
    change, margin = after.error - before.error, compute_margin(after.totals - before.totals, after.counts, seed)
    return Score(len(rows), after.error, interval, before.error, change, (change - margin, change + margin))
