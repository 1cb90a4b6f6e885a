"""The statistical model of one site's displacement: the population's part, plus the sensor's if that is new.

docs/auto.md derives it, and gives the reason for each constant.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gazeadapt._torch.moments import Affine, Moments, compute_alignment, compute_displacement

# The population's prior covariance, in units of the covariance between samples.
GROUP_VARIANCE = 0.05  # of the mean of a new group of about 20 subjects
RIDGE_FRACTION = 0.02  # of the population's variance lies outside the directions in which the samples vary
MIN_VARIANCE = 1e-4  # a displacement of 0.01 standard deviations is immaterial
SUBSPACE_FRACTION = 0.05  # a direction with less of the mean variance is outside the samples' subspace

# Without the source's covariance, the target's substitutes for it.
TYPICAL_VARIANCE = 0.07  # the mean variance between samples at a first layer, in a data set of many subjects
ASSUMED_RIDGE_FRACTION = 0.05
STILL_VARIANCE = 0.015  # below this, the samples do not show the direction of exposure
WEAK_EVIDENCE = 4.0  # divides the test statistic

MIN_SAMPLES = 8
MIN_WEIGHT = 0.03  # a correction with a lower weight is not applied
EVEN_ODDS_STATISTIC = 1.6
ODDS_EXPONENT = 6
MAX_WIDTH_FACTOR = 1.8
SHRINKAGE = 0.12  # of an early correction, and at most this many standard deviations of the predictions
SENSOR_SUBSPACE_GAIN = 2.0
LABEL_RANK = 3
MIN_LABEL_VARIANCE = 0.1  # of the labels' mean, in units of their variance
MIN_LABEL_FRACTION = 0.1  # of a site's variance; a smaller fraction is within the regression's noise


@dataclass(frozen=True)
class Reference:
    """What is known of the source at one site.

    Attributes:
        moments: The pooled moments, as (2, channels).
        factor: F, such that F'F is the leading part of the covariance between samples; None if it was not recorded.
        residual: The mean variance that F'F omits.
        spread: At a head, the standard deviations of its outputs.
        exposure: The direction in which a change of exposure displaces the moments, for use without `factor`.
    """

    moments: Tensor
    factor: Tensor | None = None
    residual: float = 0.0
    spread: Tensor | None = None
    exposure: Tensor | None = None


@dataclass(frozen=True)
class ShiftEstimate:
    """The posterior at one site.

    Attributes:
        target: The target's pooled moments.
        statistic: The squared Mahalanobis distance for each dimension under the same-sensor hypothesis.
        width_factor: Offsets the dilution of `statistic` in a layer with many channels.
        basis: Orthonormal rows, which span the directions in which samples vary.
        gains: The sensor's fraction of a displacement along each row of `basis`.
        residual_gain: That fraction in every other direction.
        variances: The source's and the target's variance along each row of `basis`.
        is_recorded: Whether the source's covariance was recorded, not assumed.
    """

    target: Tensor
    source: Tensor
    displacement: Tensor
    statistic: float
    width_factor: float
    basis: Tensor
    gains: Tensor
    residual_gain: Tensor
    variances: Tensor
    is_recorded: bool

    @property
    def size(self) -> float:
        """The root mean square of the displacement, in standard deviations."""
        return float(self.displacement.square().mean().sqrt())

    @property
    def relative_variance(self) -> float:
        """The target's variance between samples, as a fraction of the source's."""
        source, target = self.variances.sum(1)
        return float(target / source.clamp_min(MIN_VARIANCE**2))

    def compute_probability(self, agreement: float | None = None) -> float:
        """Return the posterior probability of a new sensor. `agreement` is the late layers' factor, if measured."""
        return compute_weight(self.statistic * (agreement or self.width_factor), EVEN_ODDS_STATISTIC)

    def scale_label_displacement(self, displacement: Tensor) -> Tensor:
        """Reduce a label displacement if the target has the source's variance along it: its labels are broad."""
        if not self.is_recorded:
            return displacement
        source, target = self.variances @ (self.basis @ displacement).square()
        return displacement * torch.clamp(source / target - 1, MIN_LABEL_VARIANCE, 1).sqrt()

    def filter_sensor(self, displacement: Tensor) -> Tensor:
        """Return the sensor's part of `displacement`, given that the sensor is new."""
        along = self.basis @ displacement
        return self.residual_gain * displacement + (along * (self.gains - self.residual_gain)) @ self.basis

    def compute_correction(self, extra: Tensor | None = None) -> Affine:
        """Return the correction that removes the sensor's part of the displacement, and of `extra` too."""
        removed = self.filter_sensor(self.displacement if extra is None else self.displacement + extra)
        return compute_alignment(self.target, self.source, self.displacement - removed)


def compute_weight(value: float, midpoint: float) -> float:
    """Return a weight from 0 to 1 that is logistic in log(`value`), and 1/2 at `midpoint`.

    It is the posterior for two hypotheses under which the value is log-normal with equal variances.
    """
    if value <= 0 or midpoint <= 0:
        return float(value > 0)
    return (1 + math.tanh(ODDS_EXPONENT * (math.log(value) - math.log(midpoint)) / 2)) / 2


def compute_steep_weight(value: float, midpoint: float) -> float:
    """Return `compute_weight` at twice the slope, for the test of broad labels, where a mistake costs most."""
    return compute_weight(value**2, midpoint**2)


def compute_shrinkage(size: float, error: float) -> float:
    """Return the factor that minimises the squared error of an estimate with this size and standard error."""
    return size**2 / (size**2 + error**2) if size else 0.0


def estimate_shift(moments: Moments, reference: Reference, is_signal: bool) -> ShiftEstimate:
    """Fit the model to the target's samples. All covariances are taken as diagonal in one basis."""
    pooled, sample_count = moments.pool(), len(moments)
    displacement = compute_displacement(pooled, reference.moments)
    target_factor, size = moments.compute_contributions() / math.sqrt(sample_count), len(displacement)
    is_recorded = reference.factor is not None
    source_factor = get_source_factor(target_factor, reference)
    basis = torch.linalg.svd(torch.cat([source_factor, target_factor]), full_matrices=False).Vh
    source_variances, target_variances = (
        (factor @ basis.T).square().sum(0) for factor in (source_factor, target_factor)
    )
    variances = (source_variances + target_variances) / 2

    # By the law of total variance, the variance that the target lacks is the variance of its mean.
    group_variance = GROUP_VARIANCE + 1 / sample_count
    population = group_variance * variances + (source_variances - target_variances).abs()
    missing = (source_variances.sum() - target_variances.sum()).clamp_min(0) / size
    missing_fraction = RIDGE_FRACTION if is_recorded else ASSUMED_RIDGE_FRACTION * (1 + 10 / sample_count)
    ridge = MIN_VARIANCE + group_variance * (RIDGE_FRACTION * variances.sum() / size + reference.residual)
    ridge = ridge + missing_fraction * missing

    energies, total = (basis @ displacement).square(), displacement.square().sum()
    outside = (total - energies.sum()).clamp_min(0)
    statistic = float((energies / (population + ridge)).sum() + outside / ridge) / size

    # The sensor's prior, by moments: isotropic, and for a signal also along the directions in which samples vary.
    cutoff = SUBSPACE_FRACTION * variances.sum() / size + MIN_VARIANCE**2
    weights = cutoff / (variances + cutoff)
    residual_energy = ((weights * energies).sum() + outside) / (weights.sum() + size - len(basis))
    isotropic = (residual_energy - ridge).clamp_min(0)
    subspace_energy = SENSOR_SUBSPACE_GAIN * (total - size * residual_energy).clamp_min(0) * is_signal
    sensor = isotropic + subspace_energy * variances / (variances.sum() + MIN_VARIANCE**2)
    return ShiftEstimate(
        pooled,
        reference.moments,
        displacement,
        statistic if is_recorded and is_signal else statistic / WEAK_EVIDENCE,
        min(MAX_WIDTH_FACTOR, math.sqrt(max(1, size / 32))) if is_recorded and is_signal else 1.0,
        basis,
        sensor / (sensor + population + GROUP_VARIANCE * variances + ridge),
        isotropic / (isotropic + ridge),
        torch.stack([source_variances, target_variances]),
        is_recorded,
    )


def get_source_factor(target_factor: Tensor, reference: Reference) -> Tensor:
    """Return the recorded factor, or else the target's, scaled up to a typical variance if it has less."""
    if reference.factor is not None:
        return reference.factor
    size = target_factor.shape[1]
    variance = max(float(target_factor.square().sum()) / size, MIN_VARIANCE**2)
    factor = target_factor * math.sqrt(max(1, TYPICAL_VARIANCE / variance))
    if reference.exposure is None or variance >= STILL_VARIANCE:
        return factor
    length = math.sqrt(size * TYPICAL_VARIANCE * (1 - variance / STILL_VARIANCE))
    return torch.cat([factor, length * torch.nn.functional.normalize(reference.exposure, dim=0)[None]])


def estimate_label_displacement(moments: Moments, predictions: Tensor) -> Tensor | None:
    """Return how far one standard deviation of the (N, D) predictions displaces the moments, or None if negligible.

    It is the regression of the samples' contributions on the predictions, along the direction that explains most.
    """
    if len(predictions) != len(moments) or len(moments) <= LABEL_RANK + 1:
        return None
    contributions = moments.compute_contributions()
    scores, spectrum, _ = torch.linalg.svd(standardize(predictions, predictions), full_matrices=False)
    scores = scores[:, :LABEL_RANK][:, spectrum[:LABEL_RANK] > 1e-3 * spectrum[:1]]
    explained, chance = scores.T @ contributions, scores.shape[1] / (len(moments) - 1)
    fraction = float(explained.square().sum() / contributions.square().sum().clamp_min(1e-30))
    if (excess := (fraction - chance) / (1 - chance) - MIN_LABEL_FRACTION) <= 0:
        return None
    _, lengths, directions = torch.linalg.svd(explained, full_matrices=False)
    displacement: Tensor = directions[0] * lengths[0] * math.sqrt(excess / fraction / len(moments))
    return displacement * displacement[displacement.abs().argmax()].sign()


def standardize(predictions: Tensor, reference: Tensor) -> Tensor:
    """Return (N, D) predictions as standard scores of `reference`'s columns, without those that are constant."""
    std, mean = torch.std_mean(reference, 0, correction=0)
    varies = std > torch.finfo(torch.float32).eps * mean.abs()
    return ((predictions.reshape(-1, len(mean)) - mean) / std)[:, varies]  # outputs of varying length have one column
