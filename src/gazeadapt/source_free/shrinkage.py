"""Shrinks the predictions towards their mean on the target, in closed form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from gazeadapt._checks import check_count
from gazeadapt._torch.outputs import compute_rms
from gazeadapt._torch.prediction import predict_members
from gazeadapt._torch.sites import FOLD_TOLERANCE
from gazeadapt.errors import ArgumentError
from gazeadapt.source_free.method import AdaptationInput, AdaptationResult

MIN_SAMPLES = 20  # a variance from 20 samples has a relative error of a third
MIN_FACTOR = 0.25  # above 0, so that an overestimated noise_std cannot make the model constant


@dataclass(frozen=True, kw_only=True)
class Shrinkage:
    """Scales each output about its mean on the target, for a target whose labels stay narrower than the source's.

    With `prediction = slope * label + offset + noise`, the least-squares factor is `(1 - noise_std**2 / variance) /
    slope`. It is kept between 0.25 and 1. It harms labels outside the samples' range. Build it with `from_validation`.

    Attributes:
        slope: One value for each output.
        noise_std: One value for each output, in its units.
        samples: How many target samples are drawn.
    """

    slope: Sequence[float]
    noise_std: Sequence[float]
    samples: int = 100

    def __post_init__(self) -> None:
        check_count("samples", self.samples, minimum=MIN_SAMPLES)
        vars(self).update(slope=tuple(map(float, self.slope)), noise_std=tuple(map(float, self.noise_std)))
        is_valid = all(0 < x < math.inf for x in self.slope) and all(0 <= x < math.inf for x in self.noise_std)
        if not is_valid or len(self.slope) != len(self.noise_std):
            raise ArgumentError(
                "Expected a finite slope above 0 and a finite noise_std of at least 0 for each output; got "
                f"slope={self.slope}, noise_std={self.noise_std}.",
                "Use finite validation labels that vary, in the predictions' column order and signs.",
            )

    @classmethod
    def from_validation(cls, predictions: Tensor, labels: Tensor) -> Self:
        """Regress the source model's `predictions` on the `labels` of subjects that it was not trained on."""
        predictions, labels = torch.as_tensor(predictions), torch.as_tensor(labels)
        if predictions.shape != labels.shape or not labels.ndim or len(labels) < MIN_SAMPLES:
            shapes = f"{tuple(predictions.shape)} and {tuple(labels.shape)}"
            raise ArgumentError(
                f"Expected predictions and labels of one shape, for {MIN_SAMPLES} or more samples; got {shapes}."
            )
        predictions, labels = (values.reshape(len(values), -1).cpu().double() for values in (predictions, labels))
        slope = _regress_columns(predictions, labels)
        return cls(slope=slope.tolist(), noise_std=(predictions - slope * labels).std(0).tolist())

    def adapt(self, data: AdaptationInput) -> AdaptationResult:
        """Fold the same factors into each member's output layer."""
        if (sample_count := sum(map(len, data.samples))) < MIN_SAMPLES:
            note = f"Shrinkage needs {MIN_SAMPLES} samples; got {sample_count}."
            return AdaptationResult(None, "skipped", "too_few_samples", [note])
        models = data.source_members if data.merged is None else [data.merged]
        predictions = predict_members(models, data.samples, data.options.output_fn).mean(0)
        variance, mean = torch.var_mean(predictions, 0)
        if len(self.slope) != len(mean):
            raise ArgumentError(f"slope has {len(self.slope)} values; expected one for each of {len(mean)} outputs.")
        slope, noise_std = mean.new_tensor([self.slope, self.noise_std])
        factors = ((1 - noise_std.square() / variance) / slope).nan_to_num(1).clamp(MIN_FACTOR, 1)
        if factors.min() == 1:
            return AdaptationResult(None, "no_shift", "wide_labels", ["The predictions vary too much to be shrunk."])
        members = data.clone_members()
        if not all(_fold_shrinkage(member, factors, mean, data) for member in members):
            note = "Shrinkage needs each output to be an affine function of one row of the last nn.Linear, with a bias."
            return AdaptationResult(None, "skipped", "not_foldable", [note])
        note = f"The outputs were scaled about their mean by {factors.min():.2f} to {factors.max():.2f}."
        return AdaptationResult(members, notes=[note], figures={"mean_factor": float(factors.mean())})


def _regress_columns(values: Tensor, regressors: Tensor) -> Tensor:
    """Return the least-squares slope of each column of `values` on the same column of `regressors`."""
    centred = regressors - regressors.mean(0)
    return (centred * values).sum(0) / centred.square().sum(0)


def _fold_shrinkage(model: nn.Module, factors: Tensor, mean: Tensor, data: AdaptationInput) -> bool:
    """Modify the linear layer that runs last. Return whether the predictions changed as expected."""
    probe, calls = data.split_samples(MIN_SAMPLES)[:1], []
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    hooks = [
        layer.register_forward_hook(lambda layer, _, output: calls.append((layer, output.clone()))) for layer in layers
    ]
    before = data.predict(model, probe[0]).reshape(len(probe[0]), -1).to(mean)
    for hook in hooks:
        hook.remove()
    if not calls or calls[-1][1].shape != before.shape:
        return False
    head, outputs = calls[-1][0], calls[-1][1].to(mean)
    if head.bias is None or not (head.weight.requires_grad and head.bias.requires_grad):
        return False
    # output_fn may reorder and rescale the layer's outputs, so each is regressed on the column that it determines.
    centred, deviations = outputs - outputs.mean(0), before - before.mean(0)
    columns = (centred.T @ deviations / deviations.norm(dim=0)).nan_to_num(0).abs().argmax(1)
    slopes = _regress_columns(outputs, before[:, columns]).nan_to_num(0)
    centres, scales = outputs.mean(0) + slopes * (mean - before.mean(0))[columns], factors[columns]
    head.weight.mul_(scales[:, None].to(head.weight))
    head.bias.copy_(centres + scales * (head.bias.to(mean) - centres))
    after = predict_members([model], probe, data.options.output_fn)[0]
    return compute_rms(after - mean - factors * (before - mean)) <= FOLD_TOLERANCE * compute_rms(deviations)
