"""One fit of the default method to one model: the test at its roots, and the strength of the correction.

shift.py holds the model of one layer, and trials.py decides how deep a correction goes. docs/auto.md gives the reason
for each constant.
"""

import math
from dataclasses import dataclass, field, replace

import torch

from gazeadapt._data.batches import Inputs
from gazeadapt._torch.activations import Corrections, interpolate_corrections
from gazeadapt._torch.moments import find_flat_images, measure_contrast
from gazeadapt._torch.sites import Site
from gazeadapt.source_free.probes import count_sample_values, split_for_cache, take_rows
from gazeadapt.source_free.references import SourceStatistics
from gazeadapt.source_free.shift import MIN_SAMPLES, MIN_WEIGHT, ShiftEstimate, estimate_shift
from gazeadapt.source_free.trials import MAX_AGREEMENT, Trials, has_shallow_branch

# A pass holds the activations of all its samples at once, so large inputs are limited to fewer samples.
PASS_VALUES, MIN_PASS_SAMPLES = 2**23, 64


@dataclass
class Fit:
    """The corrections for one model, and its part of the report."""

    reason: str
    corrections: Corrections = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)
    layer_shifts: dict[str, float] = field(default_factory=dict)


def fit_corrections(
    source: SourceStatistics, batches: list[Inputs], unrestored: list[Inputs], assume_shift: bool
) -> Fit:
    """Test each root for a new sensor, and correct the branches that may have one."""
    roots, rows = _estimate_roots(source, batches)
    figures: dict[str, float] = {"usable_samples": len(rows)}
    if len(rows) < MIN_SAMPLES:
        return Fit("too_few_samples", figures=figures)
    # An enhancer hides a camera from the first layer, but not from the later ones.
    for name, estimate in (_estimate_roots(source, unrestored)[0] if unrestored else {}).items():
        if name in roots and estimate.statistic > roots[name].statistic:
            roots[name] = replace(roots[name], statistic=estimate.statistic)

    def get_probability(site: Site, agreement: float | None, materiality: float = 1.0) -> float:
        if not site.roots <= roots.keys():  # the samples did not take that branch
            return 0.0
        probability = max(roots[name].compute_probability(agreement) for name in site.roots)
        return 1.0 if assume_shift else materiality * probability

    sites = source.runner.sites
    bound = MAX_AGREEMENT if has_shallow_branch(sites.values()) else None
    shifted = [site for site in sites.values() if get_probability(site, bound) >= MIN_WEIGHT]
    limit = max(MIN_PASS_SAMPLES, PASS_VALUES // count_sample_values(batches))
    rows = rows[torch.linspace(0, len(rows) - 1, min(limit, len(rows))).round().long()]
    trials = Trials(source, roots, shifted, take_rows(batches, rows))
    corrections, weight = trials.run(), math.prod(trials.weights.values())

    root = max(roots, key=lambda name: roots[name].statistic)
    probability = get_probability(sites[root], trials.agreement, trials.materiality)
    figures |= {"shift": roots[root].size, "statistic": roots[root].statistic, "sensor_probability": probability}
    shifts = {name: estimate.size for name, estimate in trials.estimates.items()}
    fit = Fit("sensor_shift", {}, figures | trials.figures, shifts)
    for name, affine in corrections.items():
        if (strength := weight * get_probability(sites[name], trials.agreement, trials.materiality)) >= MIN_WEIGHT:
            fit.corrections |= interpolate_corrections({}, {name: affine}, strength)
    fit.figures["strength"] = weight * probability if fit.corrections else 0.0
    if not fit.corrections:
        weights = {"within_population": probability} | trials.weights
        fit.reason = min(weights, key=weights.__getitem__)
    return fit


def _estimate_roots(source: SourceStatistics, batches: list[Inputs]) -> tuple[dict[str, ShiftEstimate], torch.Tensor]:
    """Return the estimate at each root that the samples reach, and the indices of the samples that all can use."""
    has_contrast = ~find_flat_images(torch.cat([*map(measure_contrast, batches)]))
    estimates, masks = {}, []
    for name, moments in source.runner.measure(source.roots, split_for_cache(batches), {}).items():
        site = source.runner.sites[name]
        masks.append(source.select_usable(site, moments, has_contrast))
        if len(usable := moments.take(masks[-1])) >= MIN_SAMPLES:
            estimates[name] = estimate_shift(usable, source.get_reference(name, usable), site.is_signal)
    return estimates, torch.stack(masks).all(0).nonzero()[:, 0] if masks else torch.zeros(0)
