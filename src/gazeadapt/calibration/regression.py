"""Bayesian linear regression of a baseline's residuals, averaged over priors by marginal likelihood.

The regressors form four blocks: a constant, the predictions, the features and the activations. A prior gives each
block's variance relative to the noise, as one of `PRIOR_KINDS` times one of `PRIOR_SCALES`. One more prior has no
correction at all. The noise variance is integrated out, so each kind takes one singular value decomposition.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gazeadapt.calibration.samples import ROUNDING, Samples, standardize

# For each kind: its relative prior probability, and the variances of the four blocks.
PRIOR_KINDS = {
    "offset": (1, (1, 0, 0, 0)),
    "linear": (1, (2, 1, 0, 0)),
    "linear with features": (2, (2, 1, 1, 0)),
    "linear with activations": (5, (2, 0.2, 1, 1)),
}
PRIOR_SCALES = [4.0**exponent for exponent in range(-1, 21)]  # up to data without noise
SCALE_DECAY = 0.4  # a scale's prior probability is proportional to (1 + scale) ** -SCALE_DECAY
EVEN_ODDS_SAMPLES = 5  # the prior odds of no correction are (EVEN_ODDS_SAMPLES / sample count) ** 2
# The typical mean squared residual, relative to the baseline's variance, without and with something to correct.
ACCURATE_ERROR, INACCURATE_ERROR = 0.05, 0.5
MIN_CORRECTION, MIN_ACTIVATION_TERM = 0.1, 0.001  # relative to the residuals: a smaller one is omitted
MAX_COMPONENT_FRACTION = 0.15  # of the activations' variance; a larger component is scaled down
MIN_LABEL_SPREAD, MIN_CORRELATION = 0.3, 0.95  # either shows that the labels span a direction
FOLD_COUNT = 10


@dataclass(frozen=True)
class LinearMap:
    """`weight` is a vector of scales, or a matrix that multiplies the predictions and the features."""

    kind: str
    weight: Tensor
    offset: Tensor
    activation_weight: Tensor

    def apply(self, samples: Samples) -> Tensor:
        outputs = apply_weight(self.weight, samples.predictions, samples.features)
        return outputs + samples.activations @ self.activation_weight + self.offset


def apply_weight(weight: Tensor, predictions: Tensor, features: Tensor) -> Tensor:
    if weight.ndim == 1:
        return predictions * weight
    return (torch.cat([predictions, features], 1) if features.shape[1] else predictions) @ weight


def fit_map(samples: Samples, points: Tensor, same_units: bool) -> LinearMap:
    """Return the posterior mean of the map from samples to labels. `points` identifies the repeats."""
    baseline = fit_baseline(samples, same_units)
    estimates = baseline.apply(samples)
    residuals, inputs = samples.labels - estimates, [samples.predictions, samples.features, samples.activations]
    transforms = []
    if not samples.is_too_wide:
        projection = _project_onto_labels(samples) if same_units else torch.eye(residuals.shape[1]).to(residuals)
        transforms = [*map(_compute_scaling, inputs[:2]), _compute_whitening(samples.activations)]
        transforms[0] = projection @ transforms[0] if same_units else transforms[0]
    blocks = [(matrix - matrix.mean(0)) @ transform for matrix, transform in zip(inputs, transforms, strict=False)]
    variance = estimates.var(0) + (ROUNDING * samples.labels).square().mean(0) + torch.finfo(torch.float32).tiny
    kind, (offset, *slopes) = _average_posteriors(blocks, residuals, weigh_repeats(blocks, residuals, points), variance)

    kind = kind if same_units or kind != "offset" else baseline.kind
    fitted = replace(baseline, kind=kind, offset=baseline.offset + offset[0])
    if slopes:
        slopes = [transform @ slope @ projection for transform, slope in zip(transforms, slopes, strict=True)]
        slopes[2] *= ((samples.activations @ slopes[2]).std(0) > MIN_ACTIVATION_TERM * residuals.abs().mean(0)).any()
        center = torch.cat(inputs, 1).mean(0) @ torch.cat(slopes)
        fitted = LinearMap(kind, baseline.weight + torch.cat(slopes[:2]), fitted.offset - center, slopes[2])
    correction = fitted.apply(samples) - estimates
    negligible = MIN_CORRECTION * residuals.norm(dim=0) + ROUNDING * samples.labels.norm(dim=0)
    return baseline if (correction.norm(dim=0) <= negligible).all() else fitted


def fit_baseline(samples: Samples, same_units: bool) -> LinearMap:
    """Return the identity; or in other units, each label's least-squares fit to its most probable predicted column."""
    predictions, labels = samples.predictions, samples.labels
    zeros = labels.new_zeros(samples.activations.shape[1], labels.shape[1])
    (standardized, factors), columns = standardize(predictions), torch.arange(labels.shape[1])
    if not same_units and not samples.is_too_wide:
        correlations = standardized.T @ standardize(labels)[0] / (len(samples) - 1)
        evidence = -len(samples) / 2 * (1 + ROUNDING - correlations.square()).log()
        evidence.diagonal().add_(samples.has_same_width * math.log(len(evidence)))
        columns = evidence.argmax(0)
    slopes = factors[columns] * (standardized[:, columns] * (labels - labels.mean(0))).sum(0) / (len(samples) - 1)
    offset = (labels - slopes * predictions[:, columns]).mean(0)
    if same_units:
        slopes, offset = torch.ones_like(slopes), torch.zeros_like(offset)
    weight = slopes
    if not samples.is_too_wide:
        weight = labels.new_zeros(predictions.shape[1] + samples.features.shape[1], len(slopes))
        weight[columns, torch.arange(len(slopes))] = slopes
    return LinearMap("none" if same_units else "scale", weight, offset, zeros)


def cross_validate(samples: Samples, points: Tensor, same_units: bool) -> Tensor:
    """Return each sample's residual under a map that was fitted without its point, if there are enough points."""
    # Without repeats the folds are contiguous, because consecutive frames of a recording share their error too.
    has_repeats = 2 <= points.max() < len(samples) - 1
    folds = points % FOLD_COUNT if has_repeats else torch.arange(len(samples)) * FOLD_COUNT // len(samples)
    residuals = torch.empty_like(samples.labels)
    for fold in folds.unique():
        held_out = samples[rows := folds == fold]
        residuals[rows] = held_out.labels - fit_map(samples[~rows], points[~rows], same_units).apply(held_out)
    return residuals


def weigh_repeats(blocks: list[Tensor], residuals: Tensor, points: Tensor) -> Tensor:
    """Return each sample's weight. Repeats that share both their regressors and their residual count as one sample."""
    _, inverse, counts = points.unique(return_inverse=True, return_counts=True)
    if len(counts) in (1, len(points)):
        return torch.ones_like(residuals[:, 0])

    def compute_intraclass_correlation(matrix: Tensor) -> Tensor:
        means = matrix.new_zeros(len(counts), matrix.shape[1]).index_add(0, inverse, matrix) / counts[:, None]
        within = (matrix - means[inverse]).square().sum() / (len(points) - len(counts))
        return torch.nan_to_num(1 - within / matrix.var(0).sum(), 0).clamp(0, 1)

    correlation = compute_intraclass_correlation(standardize(residuals)[0])
    if varying := [block for block in blocks if block.any()]:
        correlation *= min(map(compute_intraclass_correlation, varying))
    return torch.reciprocal(1 + (counts[inverse] - 1) * correlation)


def _average_posteriors(
    blocks: list[Tensor], residuals: Tensor, weights: Tensor, variance: Tensor
) -> tuple[str, tuple[Tensor, ...]]:
    """Return the most probable kind of correction, and the coefficients of the constant and of each block.

    Each column of `residuals` has its own posterior over the priors. `variance` is the baseline's, for each column.
    """
    blocks = [torch.ones_like(residuals[:, :1]), *blocks]
    widths, count = [block.shape[1] for block in blocks], weights.sum()
    design, targets = weights.sqrt()[:, None] * torch.cat(blocks, 1), weights.sqrt()[:, None] * residuals
    scales = torch.tensor(PRIOR_SCALES).to(design)[:, None]
    scale_prior = (-SCALE_DECAY * scales.log1p()).log_softmax(0)
    kinds = {kind: prior for (kind, prior), block in zip(PRIOR_KINDS.items(), blocks, strict=False) if block.any()}
    total = sum(probability for probability, _ in kinds.values())

    def compute_evidence(quadratic_form: Tensor, typical_error: float) -> Tensor:
        """The log likelihood, after integrating over an inverse-gamma prior with 2 degrees of freedom."""
        prior_sum = 2 * typical_error * variance
        return prior_sum.log() - (count / 2 + 1) * (quadratic_form + prior_sum).log()

    evidence = [compute_evidence(targets.square().sum(0), ACCURATE_ERROR)[None] + 2 * (EVEN_ODDS_SAMPLES / count).log()]
    factorizations = []
    for probability, block_variances in kinds.values():
        variances = design.new_tensor(block_variances[: len(blocks)]) * design.new_tensor([b.any() for b in blocks])
        stds = variances.sqrt().repeat_interleave(torch.tensor(widths))
        left, singular, right = torch.linalg.svd((design * stds)[:, stds > 0], full_matrices=False)
        projected, inflation = left.T @ targets, 1 + scales * singular.square()
        quadratic_form = (targets - left @ projected).square().sum(0) + (1 / inflation) @ projected.square()
        total_variance = 1 + scales * variances.sum()  # of one residual, relative to the noise
        log_determinant = inflation.log().sum(1, keepdim=True) - count * total_variance.log()
        log_prior = scale_prior + math.log(probability / total)
        evidence.append(compute_evidence(quadratic_form * total_variance, INACCURATE_ERROR) - log_determinant / 2)
        evidence[-1] += log_prior
        factorizations.append((stds, right, scales * singular / inflation, projected))

    posterior = torch.cat(evidence).softmax(0)[1:].unflatten(0, (len(kinds), -1))
    coefficients = design.new_zeros(design.shape[1], targets.shape[1])
    for probabilities, (stds, right, gains, projected) in zip(posterior, factorizations, strict=True):
        coefficients[stds > 0] += stds[stds > 0, None] * (right.T @ (gains.T @ probabilities * projected))
    importance = (design @ coefficients).square().sum(0) / variance  # of each column
    return list(kinds)[int((posterior.sum(1) @ importance).argmax())], coefficients.split(widths)


def _compute_scaling(matrix: Tensor) -> Tensor:
    """Return the diagonal matrix that gives the columns equal variances that sum to 1."""
    factors = standardize(matrix)[1]
    return (factors / factors.count_nonzero().clamp_min(1).sqrt()).diag()


def _compute_whitening(activations: Tensor) -> Tensor:
    """Return the matrix that flattens the top of the activations' spectrum, and gives them a total variance of 1."""
    _, singular, right = torch.linalg.svd(activations - activations.mean(0), full_matrices=False)
    gains = (1 + singular.square() / singular.square().sum() / MAX_COMPONENT_FRACTION).rsqrt()
    whitening: Tensor = right.T * gains * math.sqrt(len(activations) - 1) / (singular * gains).norm()
    return whitening.nan_to_num(0, 0, 0)


def _project_onto_labels(samples: Samples) -> Tensor:
    """Return the projection onto the directions that the labels span.

    In any other, such as across a row of points, the best fit is a constant, which would flatten the predictions.
    """
    factors = standardize(samples.predictions)[1]
    factors = torch.where(factors > 0, factors, 1)
    predictions, labels = ((matrix - matrix.mean(0)) * factors for matrix in (samples.predictions, samples.labels))
    axes = torch.linalg.eigh(labels.T @ labels).eigenvectors
    predictions, labels = predictions @ axes, labels @ axes
    is_spread = labels.norm(dim=0) > MIN_LABEL_SPREAD * predictions.norm(dim=0)
    axes = axes[:, is_spread | (torch.cosine_similarity(predictions, labels, dim=0).abs() > MIN_CORRELATION)]
    projection: Tensor = factors[:, None] * (axes @ axes.T) / factors
    return projection
