"""One pass over the data, which keeps each prediction with its label, its person and the unadapted prediction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gazeadapt._checks import check_count
from gazeadapt._data.batches import Batch, Inputs
from gazeadapt._data.columns import describe_value
from gazeadapt._data.labels import LabelFn, match_label_shape
from gazeadapt._data.loaders import create_endless_loader_error, has_length, is_single_batch, zip_batches
from gazeadapt._torch.prediction import MAX_RESULT_BYTES, concatenate_results
from gazeadapt._torch.rng import seed_rngs
from gazeadapt.errors import ArgumentError, BatchError, LabelError
from gazeadapt.models.predictor import Predictor
from gazeadapt.reporting.gallery import Gallery
from gazeadapt.reporting.metrics import TITLES, Metric, check_radians

METRIC_BY_LABEL_KEY: dict[str | None, Metric] = {"gaze": "angular", "point": "distance"}


@dataclass(frozen=True)
class Predictions:
    """Every tensor has a row for each sample, in the order read.

    Attributes:
        metric: As given, or as the data or the model declares it.
        people: Each sample's person, or "" where the data names none.
        after: The predictions, as (N, ..., D).
        before: An adapter's predictions before its fit, unless calibration has changed their units or shape.
        labels: In the shape of `after`; None unless every batch has usable labels.
        std_before, std_after: The members' standard deviation, as one root mean square for each sample.
    """

    metric: Metric
    people: list[str]
    after: Tensor
    before: Tensor | None = None
    labels: Tensor | None = None
    std_before: Tensor | None = None
    std_after: Tensor | None = None


def collect_predictions(
    predictors: Sequence[Predictor],
    data: Any,
    metric: Metric | None = None,
    label_fn: LabelFn | None = None,
    seed: int = 0,
    progress: bool = True,
    *,
    require_labels: bool = True,
    return_std: bool = False,
    gallery: Gallery | None = None,
) -> list[Predictions]:
    """Read each batch once, so that a shuffling loader or a generator cannot separate predictions from labels."""
    if not (metric is None or callable(metric) or metric in TITLES):
        raise ArgumentError(f"metric must be one of {[*TITLES]}, or a function; got {metric!r}.", arguments=["metric"])
    check_count("seed", seed, minimum=0)
    binders = [model.binder.with_labels(label_fn, require_labels, ["person", "name", "image"]) for model in predictors]
    collectors = [_Collector(predictor, require_labels, return_std) for predictor in predictors]
    default: Metric = "angular" if predictors[0].output_kind == "gaze" else "absolute"
    people: list[str] = []
    with torch.no_grad(), seed_rngs(seed):
        for batches in zip_batches(data, binders, progress):
            batch, metric = batches[0], metric or METRIC_BY_LABEL_KEY.get(batches[0].label_key, default)
            byte_count = sum(map(_Collector.add_batch, collectors, batches))
            if byte_count > MAX_RESULT_BYTES and not (is_single_batch(data) or has_length(data)):
                raise create_endless_loader_error(f"{MAX_RESULT_BYTES >> 30} GiB of predictions and labels")
            people += _read_names(batch, "person")
            if gallery is not None:  # an input_fn may have normalised a reader's images, or swapped their channels
                images = Inputs((batch.metadata["image"],), {}) if "image" in batch.metadata else batch.inputs
                gallery.add_batch(images, _read_names(batch, "name"))
    return [collector.concatenate(metric or default, people) for collector in collectors]


class _Collector:
    """Accumulates the tensors of one predictor's `Predictions`."""

    def __init__(self, predictor: Any, require_labels: bool, return_std: bool):
        self._stages = {"after": predictor}
        if hasattr(predictor, "create_baseline") and predictor.output_kind != "converted":
            self._stages["before"] = predictor.create_baseline()
        self._require_labels, self._return_std = require_labels, return_std
        self._results: list[dict[str, Tensor]] = []
        self._byte_count = 0

    def add_batch(self, batch: Batch) -> int:
        """Return the number of bytes that are now held."""
        result = {}
        for stage, predictor in self._stages.items():
            stage_batch = (
                batch if stage == "after" else Batch(self._stages["after"].binder.remove_features(batch.inputs))
            )
            if self._return_std:
                prediction, std = predictor.predict(stage_batch, return_std=True)
                result[f"std_{stage}"] = std.reshape(len(std), -1).square().mean(1).sqrt()
            else:
                prediction = predictor.predict(stage_batch)
            result[stage] = prediction.reshape(
                len(batch), *([size for size in prediction.shape[1:] if size != 1] or [1])
            )
        try:
            labels = match_label_shape(batch.label, result["after"])
            if not labels.isfinite().all():
                raise LabelError("Some labels are NaN or infinite. Drop the samples that have no label.")
            result["labels"] = labels
        except LabelError:
            if self._require_labels:
                raise
        self._results.append({name: values.clone() for name, values in result.items()})  # a loader may reuse buffers
        self._byte_count += sum(values.nbytes for values in result.values())
        return self._byte_count

    def concatenate(self, metric: Metric, people: list[str]) -> Predictions:
        names = [name for name in self._results[0] if all(name in result for result in self._results)]
        tensors = {name: concatenate_results([[result[name]] for result in self._results])[0] for name in names}
        if metric == "angular":
            check_radians(tensors["after"], "output_fn")
            if "labels" in tensors:
                check_radians(tensors["labels"], "label_fn")
        if "before" in tensors and tensors["before"].shape != tensors["after"].shape:
            del tensors["before"]
        return Predictions(metric, people, **tensors)


def _read_names(batch: Batch, key: str) -> list[str]:
    """Return a metadata column of names or numbers as strings, which are empty if the batch has none."""
    column = batch.metadata.get(key, "")
    if isinstance(column, Tensor | np.ndarray):
        column = column.squeeze().tolist()
    if not isinstance(column, list | tuple):  # one value for the whole batch
        column = [column] * len(batch)
    if len(column) != len(batch):
        actual = describe_value(batch.metadata[key])
        raise BatchError(f"The batch's {key!r} is {actual}, but needs one entry for each of {len(batch)} samples.")
    return list(map(str, column))
