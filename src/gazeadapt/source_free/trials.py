"""Trial passes of the default method: how deep a correction goes, judged by its effect on the predictions."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gazeadapt._data.batches import Inputs
from gazeadapt._torch.activations import Corrections, interpolate_corrections
from gazeadapt._torch.moments import Affine, Moments, compute_alignment, compute_displacement
from gazeadapt._torch.outputs import compute_rms
from gazeadapt._torch.sites import MAX_SHALLOW_DEPTH, Site
from gazeadapt.source_free.probes import compare_stages, compute_distance, split_for_cache, stratify_rows, take_rows
from gazeadapt.source_free.references import SourceStatistics
from gazeadapt.source_free.shift import (
    MIN_WEIGHT,
    SHRINKAGE,
    ShiftEstimate,
    compute_shrinkage,
    compute_steep_weight,
    compute_weight,
    estimate_label_displacement,
    estimate_shift,
)

# Distances between predictions are in their standard deviations.
LABEL_SHIFT = 1.5  # half of a uniform range lies 1.7 from its mean
MIN_SHIFT = 0.05  # running statistics that lag behind the weights cause a smaller shift
ALIGNMENT_ERROR = 0.15  # what aligning a deep branch to new subjects adds by chance
MIN_EARLY_SHIFT = 0.65  # aligning only its early sites to one subject causes a smaller shift, and as often harms
MAX_LATE_CHANGE = 0.66  # of the predictions' mean and spread, by its later sites, if the labels are broad
MAX_LATE_STRETCH = 0.1  # of their log spread, by its last sites
BROAD_SPREAD = 0.78  # of the source's outputs; half of a range has 0.5, and the model's error adds to it
MIN_AGREEMENT, MAX_AGREEMENT = 0.5, 1.4  # of the factor by which the late layers contradict or confirm the first
EVEN_ODDS_RESIDUAL = 0.75  # the fraction of the middle layers' squared displacement that a correction leaves
PROBE_SIZE, DEEP_PROBE_SIZE = 24, 12  # a deep branch takes three trial passes, so it gets fewer rows, stratified
LEAKAGE_PROBE_SIZE = 4
MAX_PASSES = 8  # for the sites after the early ones, if each depth takes a pass


class Trials:
    """Builds the correction of the `sites` whose sensor may be new, and the weights that its strength takes.

    Attributes:
        weights: Factors of the strength, by the reason for a skip that each gives.
        agreement: The factor by which the late layers confirm the test at the roots, if it was measured.
        materiality: The weight that the shift of the predictions gives to a new sensor.
    """

    def __init__(
        self, source: SourceStatistics, roots: dict[str, ShiftEstimate], sites: Sequence[Site], batches: list[Inputs]
    ):
        self._source, self._runner, self._sites, self._batches = source, source.runner, sites, batches
        self._early = [site.name for site in sites if site.is_early and site.is_foldable]
        self._moments: dict[str, Moments] = {}
        self.estimates = dict(roots)
        self.weights: dict[str, float] = {}
        self.figures: dict[str, float] = {}
        self.agreement: float | None = None
        self.materiality = 1.0

    def run(self) -> Corrections:
        """Return the corrections at full strength."""
        if not self._early:
            return {}
        foldable = _list_alignable(self._sites)
        if any(site.is_middle for site in foldable):
            return self._correct_deep([site for site in foldable if site.name not in self._early])
        early = self._runner.align(self._early, self._batches, self._solve)
        late = [site.name for site in foldable if _is_shallow_late(site)]
        corrections = self._correct_shallow(early, late) if late else self._confirm_early(early)
        return corrections | self._centre_predictions(corrections) if self._is_viable() else corrections

    def _correct_deep(self, later: list[Site]) -> Corrections:
        """Align every layer in one pass, and keep the middle and late ones as far as the labels look broad."""
        if not self._runner.is_single_pass([site.name for site in later], self._batches):
            depths = sorted({site.depth for site in later}, reverse=True)
            later = [site for site in later if site.depth in depths[:: math.ceil(len(depths) / MAX_PASSES)]]
        names = [*self._early, *(site.name for site in later)]
        full, aligned = self._runner.align_and_predict(names, self._batches, self._solve)
        early = {name: full[name] for name in self._early if name in full}
        middle = early | {site.name: full[site.name] for site in later if site.is_middle and site.name in full}
        has_rows = len(aligned) == sum(map(len, self._batches))  # else the outputs vary in length
        rows = stratify_rows(aligned, DEEP_PROBE_SIZE) if has_rows else torch.arange(DEEP_PROBE_SIZE)
        probe = take_rows(self._batches, rows)
        uncorrected, corrected, intermediate = (self._runner.predict(probe, trial)[0] for trial in ({}, early, middle))
        early_shift, shift = (compute_distance(uncorrected, trial, aligned) for trial in (corrected, intermediate))
        self._weigh_shift(early_shift, early, probe[0].take_first(LEAKAGE_PROBE_SIZE), corrected, aligned)
        # Without the allowance for a wide first layer: aligning the later ones to another data set costs too much.
        self.materiality, self.agreement = compute_shrinkage(shift, ALIGNMENT_ERROR), 1.0

        change, stretch = compare_stages(corrected, intermediate, aligned[rows] if has_rows else aligned, aligned)
        middle_weight = compute_steep_weight(MAX_LATE_CHANGE, change)
        self.figures |= {"late_change": change, "late_stretch": stretch, "middle_weight": middle_weight}
        early_weight = compute_weight(early_shift, MIN_EARLY_SHIFT)
        self.weights["narrow_labels"] = weight = middle_weight + (1 - middle_weight) * early_weight
        deep = interpolate_corrections(middle, full, compute_weight(MAX_LATE_STRETCH, stretch))
        return interpolate_corrections(early, deep, middle_weight / weight) if middle_weight >= MIN_WEIGHT else early

    def _correct_shallow(self, early: Corrections, late: list[str]) -> Corrections:
        """Blend in the alignment of every layer, if that shifts the predictions less than the early layers did."""
        probe = split_for_cache(self._batches)
        corrected, uncorrected = (self._runner.predict(probe, trial)[0] for trial in (early, {}))
        shrunk = self._weigh_early(early, probe[0], uncorrected, corrected)
        if not self._is_viable():
            return shrunk
        full, aligned = self._runner.align_and_predict(dict.fromkeys([*early, *late]), self._batches, self._solve_fully)
        shift, late_shift = self.figures["prediction_shift"], compute_distance(aligned, corrected, corrected)
        self.figures |= {"late_prediction_shift": late_shift, "late_weight": compute_weight(shift, late_shift)}
        self.agreement = min(MAX_AGREEMENT, max(MIN_AGREEMENT, (shift / max(late_shift, 1e-9)) ** 2))
        if not self._runner.sites[late[0]].is_signal:
            # A tabular correction is partial by design, and must not end further from the full one than it began.
            distance = compute_distance(aligned, uncorrected, corrected)
            self.weights["confounded_with_labels"] *= compute_weight(distance, late_shift)
        return interpolate_corrections(shrunk, full, self.figures["late_weight"])

    def _confirm_early(self, early: Corrections) -> Corrections:
        """Where no later site can be corrected, as in a transformer, check that they get nearer to the source."""
        names = [
            site.name for site in self._sites if not (site.is_early or site.is_head) and site.depth < MAX_SHALLOW_DEPTH
        ]
        names = names[len(names) // 2 :]  # the first half follow the correction too directly to be evidence
        probe = split_for_cache(take_rows(self._batches, torch.arange(PROBE_SIZE)))
        (corrected, after), (uncorrected, before) = (self._runner.predict(probe, trial, names) for trial in (early, {}))
        shrunk = self._weigh_early(early, probe[0], uncorrected, corrected)
        if before and before.keys() == after.keys():
            self.figures["residual"] = residual = self._sum_shifts(after) / max(self._sum_shifts(before), 1e-30)
            self.weights["unconfirmed"] = compute_weight(EVEN_ODDS_RESIDUAL, residual)
        return shrunk

    def _centre_predictions(self, corrections: Corrections) -> Corrections:
        """Move the predictions' mean to the source's, as far as their spread shows that the labels are as broad."""
        heads, centring = [site.name for site in self._sites if site.is_head and site.is_foldable], {}
        measured = self._runner.measure(heads, split_for_cache(self._batches), corrections) if heads else {}
        for name, moments in measured.items():
            offset, spread = self._source.compare_outputs(name, moments)
            weight = compute_steep_weight(spread, BROAD_SPREAD) * compute_weight(LABEL_SHIFT, offset)
            if (weight := weight * compute_shrinkage(offset, len(moments) ** -0.5)) >= MIN_WEIGHT:
                difference = self._source.references[name].moments[0] - moments.means.mean(0)
                centring[name] = Affine(torch.ones_like(difference), weight * difference)
                self.figures |= {"prediction_offset": offset, "prediction_spread": spread, "centring_weight": weight}
        return centring

    def _weigh_early(self, early: Corrections, probe: Inputs, uncorrected: Tensor, corrected: Tensor) -> Corrections:
        """Record the weights that follow from the early corrections, and return those corrections shrunk."""
        shift = compute_distance(uncorrected, corrected, corrected)
        self._weigh_shift(shift, early, probe, corrected, corrected)
        self.materiality = compute_weight(shift, MIN_SHIFT)
        return interpolate_corrections({}, early, 1 - SHRINKAGE / max(1, shift))

    def _weigh_shift(
        self, shift: float, early: Corrections, probe: Inputs, corrected: Tensor, predictions: Tensor
    ) -> None:
        """Compare `shift` with the one that a shift of the labels would cause through the early corrections.

        `corrected` begins with the probe's prediction under `early`. `predictions` stand in for the samples' labels.
        """
        perturbed, leakage = {}, 0.0
        for name in early:
            moments, estimate = self._moments[name].take(slice(len(predictions))), self.estimates[name]
            if (displacement := estimate_label_displacement(moments, predictions)) is not None:
                perturbed[name] = estimate.compute_correction(estimate.scale_label_displacement(displacement))
        if perturbed:
            leakage = compute_distance(self._runner.predict([probe], early | perturbed)[0], corrected, predictions)
        self.figures |= {"prediction_shift": shift, "label_leakage": leakage}
        self.weights["confounded_with_labels"] = compute_weight(shift, LABEL_SHIFT * leakage)

    def _solve(self, site: Site, moments: Moments) -> Affine:
        """Remove the sensor's part of the displacement at an early site, and all of it at a later one."""
        if not site.is_early:
            return self._solve_fully(site, moments)
        self._moments[site.name] = moments
        if site.depth > 0:
            reference = self._source.get_reference(site.name, moments)
            self.estimates[site.name] = estimate_shift(moments, reference, site.is_signal)
        return self.estimates[site.name].compute_correction()

    def _solve_fully(self, site: Site, moments: Moments) -> Affine:
        return compute_alignment(moments.pool(), self._source.get_reference(site.name, moments).moments)

    def _sum_shifts(self, measured: dict[str, Moments]) -> float:
        sources = {name: self._source.get_reference(name, moments).moments for name, moments in measured.items()}
        return sum(compute_rms(compute_displacement(measured[name].pool(), sources[name])) ** 2 for name in measured)

    def _is_viable(self) -> bool:
        return min(self.weights.values()) >= MIN_WEIGHT


def has_shallow_branch(sites: Iterable[Site]) -> bool:
    """Return whether the late layers will be asked to confirm the test at the roots."""
    foldable = _list_alignable(sites)
    return any(map(_is_shallow_late, foldable)) and not any(site.is_middle for site in foldable)


def _list_alignable(sites: Iterable[Site]) -> list[Site]:
    return [site for site in sites if site.is_foldable and not site.is_head]


def _is_shallow_late(site: Site) -> bool:
    return site.branch_depth <= MAX_SHALLOW_DEPTH and not (site.is_early and site.is_signal)
