"""Calibration."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from gazeadapt._data.columns import as_numbers, describe_value
from gazeadapt._torch.tensors import Tensors
from gazeadapt.calibration.layers import GRID_SIZES, Layers, compress_activations
from gazeadapt.calibration.regression import apply_weight, cross_validate, fit_map
from gazeadapt.calibration.report import CalibrationReport
from gazeadapt.calibration.samples import (
    MAX_LINEAR_WIDTH,
    MIN_SAMPLES,
    Samples,
    assign_points,
    has_same_units,
    remove_outliers,
    standardize,
)
from gazeadapt.calibration.storage import read_calibration, write_calibration
from gazeadapt.calibration.student import compute_t_quantile
from gazeadapt.errors import ArgumentError, FileFormatError, LabelError, LimitError

# A slope extrapolates badly, so the features and the activations' term are clamped to this many
# standard deviations from their means.
FEATURE_RANGE, ACTIVATION_RANGE = 4, 3
OUTLIER_ERROR = 3  # new samples have outliers too, so each counts in the interval as this many standard deviations
BUFFERS = ("weight", "offset", "feature_range", "activation_weight", "activation_range", "error_std", "fingerprint")


class Calibration(nn.Module):
    """A linear map from predictions to labels, fitted to a few labelled samples by Bayesian regression.

    The labels may have other units or another width, as screen points do. One that `adapter.calibrate` fitted also
    uses the model's activations, so it runs only in an adapter with the same weights.

    Attributes:
        weight: The (P + F, D) matrix that multiplies P predicted values and F features; or (D,) scales.
        offset: Added last. It has the shape of one calibrated prediction.
        feature_range: (2, F): the bounds that the features are clamped to.
        feature_names: The keys of a batch that hold the features.
        layers: The names of the layers whose inputs are used, each with the size of its pooling grid.
        sensor: For each first layer, the (2, channels) mean and variance over the samples. A stream restores them.
        report: What `fit` found. None before it.
    """

    weight: Tensor
    offset: Tensor
    feature_range: Tensor
    activation_weight: Tensor
    activation_range: Tensor
    error_std: Tensor
    fingerprint: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in BUFFERS:
            self.register_buffer(name, torch.empty(0))
        self.feature_names: tuple[str, ...] = ()
        self.layers: Layers = {}
        self.sensor: Tensors = {}
        self.report: CalibrationReport | None = None

    def fit(self, predictions: Any, labels: Any, features: Any = None, *, same_units: bool | None = None) -> Self:
        """Fit the map, replacing any earlier one. Samples with a NaN, and outliers, are left out.

        Args:
            predictions: (N, ...), as a tensor, an array or a list. N is at least 3.
            labels: (N, ...): what the predictions should have been.
            features: (N,) or (N, F): other values that the map may use, such as the size of the face.
            same_units: Whether the predictions already estimate the labels, column for column. By default it is
                inferred from the samples.
        """
        return self.fit_with_activations(predictions, labels, features, {}, {}, same_units)

    def fit_with_activations(
        self,
        predictions: Any,
        labels: Any,
        features: Any,
        activations: Mapping[str, Tensor],
        layers: Layers,
        same_units: bool | None,
    ) -> Self:
        """`fit`, with what `record_activations` returned for `layers` as further regressors."""
        predictions, labels = as_numbers("predictions", predictions), as_numbers("labels", labels)
        recorded = [activations[name] for name in layers]
        with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
            complete = _collect_samples(predictions, labels, features, recorded, same_units)
            samples = remove_outliers(complete, same_units)
            same_units = has_same_units(samples) if same_units is None else bool(same_units)
            points = assign_points(samples.labels)
            if not same_units:
                _check_determined(samples, int(points.max()) + 1)
            scores, basis = compress_activations(samples.activations, [matrix.shape[1] for matrix in recorded])
            samples = replace(samples, activations=scores)
            fitted, residuals = fit_map(samples, points, same_units), cross_validate(samples, points, same_units)

        has_same_shape = predictions[0].squeeze().shape == labels[0].squeeze().shape  # (N,) matches (N, 1)
        shape = (predictions if has_same_shape else labels).shape[1:]
        outlier_count = len(complete) - len(samples)
        inflation = (len(samples) + outlier_count * OUTLIER_ERROR**2) / len(complete)
        self.sensor = {}
        self.layers = dict(layers) if fitted.activation_weight.any() else {}
        buffers = {
            "weight": fitted.weight,
            "offset": fitted.offset.reshape(shape),
            "feature_range": _compute_range(samples.features, FEATURE_RANGE),
            "activation_weight": (basis if self.layers else basis[:0]) @ fitted.activation_weight,
            "activation_range": _compute_range(scores @ fitted.activation_weight, ACTIVATION_RANGE),
            "error_std": (residuals.square().mean(0) * inflation).sqrt().reshape(shape),
        }
        device, dtype = self.weight.device, torch.promote_types(predictions.dtype, torch.float32)
        with torch.inference_mode(False):
            for name, value in buffers.items():
                setattr(self, name, value.to(device, dtype, copy=True))

        errors, correction = {fitted.kind: _compute_mean_norm(residuals)}, None
        if same_units:
            errors["none"] = _compute_mean_norm(samples.labels - samples.predictions)
            correction = _compute_mean_norm(fitted.apply(samples) - samples.predictions)
        counts = len(samples), int(points.max()) + 1, len(labels) - len(complete), outlier_count
        self.report = CalibrationReport(fitted.kind, same_units, *counts, errors, correction)
        return self

    def forward(
        self, predictions: Tensor, features: Tensor | None = None, activations: Mapping[str, Tensor] | None = None
    ) -> Tensor:
        """Return calibrated predictions, (N, ...) in the labels' shape and units. Pass `features` if `fit` had them."""
        self.check_fitted()
        matrix = _as_matrix(predictions).to(torch.promote_types(predictions.dtype, torch.float32))
        extra = matrix[:, :0] if features is None else _as_matrix(features).to(matrix)
        feature_count = self.feature_range.shape[1]
        width = len(self.weight) - (feature_count if self.weight.ndim == 2 else 0)
        if matrix.shape[1] != width or extra.shape != (matrix.shape[0], feature_count):
            raise ArgumentError(
                f"The calibration takes {width} predicted values and {feature_count} features for each sample; got "
                f"predictions of {describe_value(predictions)} and features of {describe_value(features)}."
            )
        weight, offset, feature_range, activation_weight, activation_range = (
            getattr(self, name).to(matrix) for name in BUFFERS[:5]
        )
        device_type = matrix.device.type
        # Autocast would round a screen point by several pixels.
        with torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext():
            extra = extra.clamp(*feature_range) if feature_count else extra
            outputs = apply_weight(weight, matrix, extra) + offset.flatten()
            if activation_weight.numel():
                if activations is None or not self.layers:
                    raise ArgumentError(
                        "This calibration uses the model's activations, so predictions alone are not enough.",
                        "Call adapter.predict or adapter.pipeline, or fit a Calibration() to the predictions.",
                    )
                values = [activations[name].to(matrix) for name in self.layers if name in activations]
                is_complete = len(values) == len(self.layers)  # else the model took another branch
                term = torch.cat(values, 1) @ activation_weight if is_complete else activation_range.mean(0)
                outputs = outputs + term.clamp(*activation_range)
        result: Tensor = outputs.reshape(-1, *self.offset.shape)
        return result

    def compute_margin(self, coverage: float = 0.9) -> Tensor:
        """Return the half-width of the interval around a calibrated prediction, in the shape of one.

        Args:
            coverage: The probability that a value of a new label lies in its interval.
        """
        self.check_fitted()
        if not 0 < coverage < 1:
            raise ArgumentError(f"coverage must be between 0 and 1; got {coverage!r}.", arguments=["coverage"])
        if self.report is None or not self.error_std.numel():
            raise ArgumentError("This calibration has no error estimate: it was saved without one.", "Calibrate again.")
        dof = self.report.points if self.report.points >= MIN_SAMPLES else self.report.samples
        return compute_t_quantile(coverage, dof) * self.error_std

    def save(self, path: str | PathLike[str]) -> None:
        """Write the calibration to a file of its own, atomically. Only an earlier calibration is replaced."""
        self.check_fitted()
        write_calibration(Path(path).expanduser(), *self.pack())

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a file that `save` wrote. Assign the result to `adapter.calibration`."""
        return cls.unpack(*read_calibration(Path(path).expanduser()))

    def pack(self) -> tuple[dict[str, Any], Tensors]:
        """Return the configuration, for JSON, and the tensors."""
        report = self.report and asdict(self.report)
        config = {"features": list(self.feature_names), "layers": dict(self.layers), "report": report}
        return config | {"sensor": {name: pair.tolist() for name, pair in self.sensor.items()}}, self.state_dict()

    @classmethod
    def unpack(cls, config: dict[str, Any], tensors: Tensors) -> Self:
        """The inverse of `pack`. It also reads format 2."""
        calibration = cls()
        try:
            calibration.load_state_dict(tensors)
            calibration.feature_names, calibration.layers = tuple(config["features"]), dict(config.get("layers", {}))
            calibration.report = config["report"] and CalibrationReport(**config["report"])
            for name, values in dict(config.get("sensor", {})).items():
                calibration.sensor[name] = pair = torch.tensor(values, dtype=torch.float64)
                if pair.shape[:-1] != (2,) or not pair.isfinite().all() or (pair[1] < 0).any():
                    raise ValueError(f"invalid moments for the layer {name!r}")
            if not set(calibration.layers.values()) <= {1, *GRID_SIZES}:
                raise ValueError(f"invalid grid sizes in {calibration.layers}")
        except (RuntimeError, TypeError, KeyError, ValueError) as error:
            raise FileFormatError(f"The saved calibration is corrupt ({error}).", "Copy it again.") from error
        return calibration

    def check_fitted(self) -> None:
        if not self.weight.numel():
            raise ArgumentError("This Calibration is not fitted.", "Call calibration.fit(predictions, labels) first.")

    def extra_repr(self) -> str:
        return repr(self.report.kind) if self.report else ""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Take the buffers' shapes from `state_dict`, because they depend on the map."""
        for name in BUFFERS[3:]:  # absent from format 2
            state_dict.setdefault(prefix + name, torch.empty(0))
        for name, buffer in list(self.named_buffers()):
            if prefix + name in state_dict:
                setattr(self, name, torch.empty_like(state_dict[prefix + name], device=buffer.device))
        self.report = None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _as_matrix(values: Tensor) -> Tensor:
    return values.unsqueeze(-1).flatten(1)


def _compute_mean_norm(matrix: Tensor) -> float:
    return float(matrix.norm(dim=1).mean())


def _compute_range(matrix: Tensor, std_count: float) -> Tensor:
    mean = matrix.mean(0)
    radius = std_count * (matrix - mean).square().mean(0).sqrt()
    return torch.stack([mean - radius, mean + radius])


def _collect_samples(
    predictions: Tensor, labels: Tensor, features: Any, activations: list[Tensor], same_units: bool | None
) -> Samples:
    """Check the arguments of `fit`, and return the samples whose values are all finite."""
    empty = torch.empty(len(predictions), 0)
    features = empty if features is None else as_numbers("features", features)
    if not len(predictions) == len(labels) == len(features):
        raise ArgumentError(
            f"Got {len(predictions)} predictions, {len(labels)} labels and features for {len(features)} samples.",
            "Each needs one row for each sample.",
        )
    matrices = [_as_matrix(values.cpu().double()) for values in (predictions, labels, features)]
    matrices.append(torch.cat([empty, *activations], 1))
    samples = Samples(*matrices)[torch.stack([matrix.isfinite().all(1) for matrix in matrices]).all(0)]
    if len(samples) < MIN_SAMPLES:
        raise LabelError(
            f"Calibration needs {MIN_SAMPLES} or more samples with no NaN; got {len(samples)} among {len(labels)}.",
            "Collect more: with fewer, an offset cannot be told from noise, and would store one sample's error.",
        )
    if same_units and not samples.has_same_width:
        raise ArgumentError(
            f"same_units=True needs a label for each predicted value; got {samples.labels.shape[1]} for "
            f"{samples.predictions.shape[1]}.",
            "Omit it.",
            arguments=["same_units"],
        )
    return samples


def _check_determined(samples: Samples, point_count: int) -> None:
    """Raise unless `samples` determine a map to other units."""
    prefix = "The labels are in other units than the predictions, and"
    if point_count < MIN_SAMPLES:
        raise LabelError(
            f"{prefix} such a map needs {MIN_SAMPLES} or more different points; got {point_count}.",
            "Collect samples at the corners and the centre, or convert the labels to the predictions' units.",
        )
    if not standardize(samples.predictions)[1].any():
        raise LabelError(f"{prefix} every prediction is the same.", "Check the model and its inputs.")
    if samples.is_too_wide and not samples.has_same_width:
        raise LimitError(
            f"{prefix} a linear map takes at most {MAX_LINEAR_WIDTH} columns; got {samples.predictions.shape[1]} "
            f"predicted, {samples.features.shape[1]} of features and {samples.labels.shape[1]} of labels.",
            "Select fewer.",
        )
