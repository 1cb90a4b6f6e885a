"""The state of a stream: what its recent frames say about the sensor, and the corrections that follow."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from gazeadapt._data.batches import Inputs
from gazeadapt._torch.activations import Corrections, apply_affine, measure_activation
from gazeadapt._torch.moments import (
    FLAT_CONTRAST_RATIO,
    Affine,
    Moments,
    compute_alignment,
    find_blanks,
    measure_contrast,
)
from gazeadapt._torch.sites import is_measured_at_input, recover_affine
from gazeadapt.source_free.cascade import Cascade
from gazeadapt.source_free.references import SourceStatistics
from gazeadapt.source_free.shift import MIN_SAMPLES, MIN_WEIGHT, ShiftEstimate, estimate_shift
from gazeadapt.source_free.window import SourceDetector, Window

MAX_PREDICTION_COLUMNS = 64
CONTRAST_RATE = 0.05
SOURCE_MARGIN = 1.2  # how much nearer the source's sensor must be than the fitted one, for its weights to take over
# Of a root, for the sites after it. At a lower weight they would complete a correction that is meant to be partial.
START_WEIGHT, STOP_WEIGHT = 0.9, 0.5
# Below this fraction of the source's variance between samples, the frames show one subject. A deep network would
# be aligned to that subject as much as to the sensor, so only its roots are corrected, and in part.
MIN_RELATIVE_VARIANCE = 0.35


@dataclass
class _Root:
    """The state at one root. Moments and corrections are those of the source weights' activation.

    Attributes:
        fitted: The correction that `fit` folded into this layer.
        correction: What the stream applies before that, if anything.
    """

    is_input: bool
    fitted: Affine
    window: Window = field(default_factory=Window)
    block: list[tuple[Moments, Tensor]] = field(default_factory=list)
    correction: Affine | None = None


class SensorState:
    """For each batch: `start_batch`, a forward pass that calls `visit` at the returned sites, and `finish_batch`.

    Attributes:
        uses_source_weights: Whether the pass must run the source weights in place of the fitted ones.
    """

    def __init__(self, statistics: SourceStatistics, fitted: nn.Module, is_calibrated: bool):
        source, self._statistics = statistics.runner.model, statistics
        sites = [site for site in statistics.runner.sites.values() if site.is_signal and site.is_foldable]
        # The correction of a transformer or of tabular data can add error unless trial passes confirm it.
        names = {root for site in sites if site.depth > 0 for root in site.roots}
        layers = {site.name: source.get_submodule(site.name) for site in sites if site.name in names}
        self._roots = {
            name: _Root(is_measured_at_input(layer), recover_affine(layer, fitted.get_submodule(name)))
            for name, layer in layers.items()
        }
        heads = [site for site in statistics.runner.sites.values() if site.is_head]
        middle = [site for site in sites if site.is_middle]
        early = [site for site in sites if site.is_early and site.depth > 0]
        self._inner_sites = [] if is_calibrated else early + (middle + heads if middle and heads else [])
        self._is_sensitive = bool(middle) and not is_calibrated  # to a subject that passes for a sensor
        self._is_fitted, self._cascade = fitted is not source, Cascade()
        self._contrast, self._needs_exposure = 0.0, True  # the contrast is a running mean over usable frames
        self.uses_source_weights, self.change_count = not self._is_fitted, 0
        self.reason = "too_few_samples" if self._roots else statistics.skip_reason or "unsupported_stream"
        self.figures: dict[str, float] = {"usable_samples": 0}
        self.layer_shifts: dict[str, float] = {}

    def get_corrections(self) -> Corrections:
        """Return the corrections for the activations of the weights in use."""
        corrections = dict(self._cascade.corrections)
        for name, root in self._roots.items():
            if root.correction is None:
                continue
            if root.is_input or self.uses_source_weights:
                corrections[name] = root.correction
            else:  # the layer's output already holds the fitted correction
                corrections[name] = root.fitted.compose(root.correction.compose(root.fitted.invert()))
        return corrections

    def start_batch(self, frame_count: int) -> list[str]:
        """Return the names of the sites to visit."""
        self._corrections, self._calls = self.get_corrections(), defaultdict[str, list[Moments]](list)
        self._is_source = torch.zeros(frame_count, dtype=torch.bool)
        is_still = any(root.window.is_still for root in self._roots.values())
        self._measured = [*self._roots, *([] if is_still else self._cascade.list_measured())]
        return list(dict.fromkeys([*self._measured, *self._corrections]))

    def visit(self, name: str, activation: Tensor) -> Tensor:
        site, root, frame_count = self._statistics.runner.sites[name], self._roots.get(name), len(self._is_source)
        if len(activation) % frame_count:
            return activation
        if name in self._measured and (measured := measure_activation(site, activation, frame_count)):
            moments = Moments.concatenate([measured])
            if root and not (root.is_input or self.uses_source_weights):
                moments = Moments(*root.fitted.invert().transform_moments(moments.means, moments.variances))
            self._calls[name].append(moments)
            if root and root.window.detector:
                self._is_source |= root.window.detector.detect(moments)
        corrected = apply_affine(site, activation, self._corrections.get(name))
        if not self._is_source.any():
            return corrected
        # These frames come from the source's sensor, as after a light is switched back on: leave them uncorrected.
        undo = root.fitted.invert() if root and not self.uses_source_weights else None
        rows = self._is_source.repeat_interleave(len(activation) // frame_count).to(activation.device)
        return torch.where(rows.view(-1, *[1] * (activation.ndim - 1)), apply_affine(site, activation, undo), corrected)

    def finish_batch(self, batch: Inputs, prediction: Tensor) -> None:
        """Queue the usable frames, and update the corrections whenever a block is complete."""
        measured = {name: Moments.merge_calls(calls) for name, calls in self._calls.items()}
        roots = {name: measured.pop(name) for name in self._roots if name in measured}
        if not roots or not (usable := self._select_usable(batch, roots)).any():
            return
        if self._needs_exposure:
            self._statistics, self._needs_exposure = self._statistics.add_exposure(batch), False
        if measured and (is_shifted := usable & ~self._is_source).any():
            self._cascade.add_frames({name: part.take(is_shifted) for name, part in measured.items()}, self._statistics)
        values = prediction.reshape(len(prediction), -1)[usable, :MAX_PREDICTION_COLUMNS].double()
        values = nn.functional.pad(values, (0, MAX_PREDICTION_COLUMNS - values.shape[1]))  # their length may vary
        for name, moments in roots.items():
            self._roots[name].block.append((moments.take(usable), values))
        if full := [name for name in roots if sum(len(part) for part, _ in self._roots[name].block) >= MIN_SAMPLES]:
            if sum(map(self._flush_block, full)):
                self._cascade, self._needs_exposure, self.change_count = Cascade(), True, self.change_count + 1
            self._update_corrections()

    def _select_usable(self, batch: Inputs, roots: dict[str, Moments]) -> Tensor:
        contrasts = measure_contrast(batch)
        usable = contrasts > FLAT_CONTRAST_RATIO * self._contrast
        for name, moments in roots.items():
            usable &= ~find_blanks(moments, self._statistics.references[name].moments)
            usable &= moments.variances.isfinite().all(1)
        if usable.any():
            rate = CONTRAST_RATE if self._contrast else 1
            self._contrast += rate * (float(contrasts[usable].mean()) - self._contrast)
        return usable

    def _flush_block(self, name: str) -> bool:
        """Move the queued frames into the root's window, and return whether they showed an abrupt change."""
        root, reference = self._roots[name], self._statistics.references[name]
        moments, predictions = zip(*root.block, strict=True)
        root.block = []
        return root.window.add_block(Moments.concatenate(moments), torch.cat(predictions), reference)

    def _update_corrections(self) -> None:
        for root in self._roots.values():
            root.correction = root.window.detector = None
        inliers = {name: kept for name, root in self._roots.items() if (kept := root.window.select_inliers())}
        if not inliers:
            self._cascade, self.reason, self.figures = Cascade(), "too_few_samples", {"usable_samples": 0}
            return
        reported, estimates = self._select_weights(inliers)
        weights = dict.fromkeys(self._roots, 0.0)
        is_cautious = self._is_sensitive and any(
            estimate.relative_variance < MIN_RELATIVE_VARIANCE for estimate in estimates.values()
        )
        for name, estimate in estimates.items():
            root, source = self._roots[name], self._statistics.references[name].moments
            root.correction, weights[name] = root.window.compute_correction(estimate, is_cautious)
            if root.correction is not None or not self.uses_source_weights:
                root.window.detector = SourceDetector.create(inliers[name], source, estimate)
        threshold = STOP_WEIGHT if self._cascade.sites else START_WEIGHT
        confident = {name for name, weight in weights.items() if weight > threshold and self.uses_source_weights}
        sites = [site for site in self._inner_sites if site.roots <= confident and not is_cautious]
        for name in {root for site in sites for root in site.roots}:  # the sites after it would undo a partial one
            self._roots[name].correction = compute_alignment(estimates[name].target, estimates[name].source)
        if set(sites) != set(self._cascade.sites):
            self._cascade = Cascade(sites)
        self._update_report(
            reported, inliers, 1.0 if self._is_fitted and self.uses_source_weights else max(weights.values())
        )

    def _select_weights(self, inliers: dict[str, Moments]) -> tuple[dict[str, ShiftEstimate], dict[str, ShiftEstimate]]:
        """Use the weights whose sensor is nearer. Return the estimates for the fitted weights, and for those in use."""
        fitted = {name: self._estimate_root(name, moments, is_fitted=True) for name, moments in inliers.items()}
        self.uses_source_weights = not self._is_fitted
        if not self._is_fitted or all(estimate.compute_probability() < MIN_WEIGHT for estimate in fitted.values()):
            return fitted, fitted
        source = {name: self._estimate_root(name, moments, is_fitted=False) for name, moments in inliers.items()}
        source_size, fitted_size = (
            sum(estimate.size for estimate in estimates.values()) for estimates in (source, fitted)
        )
        self.uses_source_weights = SOURCE_MARGIN * source_size < fitted_size
        return fitted, source if self.uses_source_weights else fitted

    def _estimate_root(self, name: str, moments: Moments, is_fitted: bool) -> ShiftEstimate:
        reference = self._statistics.get_reference(name, moments)
        if is_fitted:
            expected = self._roots[name].fitted.invert().transform_moments(*reference.moments)
            reference = replace(reference, moments=torch.stack(expected))
        return estimate_shift(moments, reference, is_signal=True)

    def _update_report(self, estimates: dict[str, ShiftEstimate], inliers: dict[str, Moments], strength: float) -> None:
        name = max(estimates, key=lambda root: estimates[root].statistic)
        estimate, probability = estimates[name], estimates[name].compute_probability()
        self.layer_shifts = {root: other.size for root, other in estimates.items()}
        self.figures = {"usable_samples": len(inliers[name]), "shift": estimate.size, "statistic": estimate.statistic}
        self.figures |= {"sensor_probability": probability, "strength": strength}
        declined = "within_population" if probability < 0.5 else "confounded_with_labels"
        self.reason = "sensor_shift" if strength else declined
