"""The sites of a model, and what a profile or the running statistics say about the source at each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from gazeadapt._data.batches import Inputs
from gazeadapt._torch.activations import SiteRunner
from gazeadapt._torch.moments import Moments, compute_displacement, find_blanks, select_inliers
from gazeadapt._torch.outputs import OutputFn, compute_rms
from gazeadapt._torch.sites import (
    InstanceNorm,
    Site,
    get_running_moments,
    list_candidate_layers,
    project_to_outputs,
    trace_sites,
)
from gazeadapt.ensemble.profile import Profile
from gazeadapt.source_free.shift import Reference

EXPOSURE_STEP, EXPOSURE_SAMPLES = 0.8, 8
MIN_SENSOR_SAMPLES = 3  # so that the pooled moments are not one sample's


@dataclass(frozen=True)
class SourceStatistics:
    """A model's sites, with a reference for each.

    Attributes:
        skip_reason: The report's reason if no site can be corrected, else None.
        within_sample: The sites whose reference variance omits the variance between samples.
    """

    runner: SiteRunner
    references: dict[str, Reference]
    skip_reason: str | None
    within_sample: frozenset[str] = frozenset()

    @classmethod
    def create(
        cls,
        model: nn.Module,
        profile: Profile | None,
        batch: Inputs,
        output_fn: OutputFn | None,
        assume_shift: bool = False,
    ) -> Self:
        recorded, candidates = _read_profile(profile), list_candidate_layers(model)
        running = {name: get_running_moments(model.get_submodule(name)) for name in candidates if name not in recorded}
        references = {name: Reference(moments) for name, moments in running.items() if moments is not None} | recorded
        sites = trace_sites(model, references, batch, output_fn)
        if not assume_shift:  # for tabular data, only the source's covariance separates a sensor from a population
            sites = _select_branches(sites, lambda root: root.is_signal or references[root.name].factor is not None)
        frozen = _list_frozen_layers(model) - set(recorded)
        trusted = _select_branches(sites, lambda root: root.name not in frozen)
        trusted = {name: site for name, site in trusted.items() if name not in frozen}
        reason: str | None
        if not sites:
            reason = "no_statistics" if trace_sites(model, candidates, batch, output_fn) else "unsupported_model"
        elif not trusted:
            reason = "frozen_statistics"
        else:
            reason = None if any(site.is_early and site.is_foldable for site in trusted.values()) else "frozen_layers"
        within = (name for name in running if isinstance(model.get_submodule(name), InstanceNorm))
        return cls(SiteRunner(model, trusted, output_fn), references, reason, frozenset(within))

    @property
    def roots(self) -> list[str]:
        return [name for name, site in self.runner.sites.items() if site.depth == 0]

    def add_exposure(self, batch: Inputs) -> Self:
        """Give the roots that lack a covariance the direction in which they move when `batch`'s images are darker."""
        probe = batch.take_first(EXPOSURE_SAMPLES)
        names = [name for name in self.roots if self.references[name].factor is None]
        if not names or all(tensor.ndim < 4 for tensor in probe.tensors()):
            return self
        before, after = (self.runner.measure(names, [batch], {}) for batch in (probe, probe.map(_darken)))
        directions = {name: compute_displacement(after[name].pool(), before[name].pool()) for name in after}
        updated = {name: replace(self.references[name], exposure=value) for name, value in directions.items()}
        return replace(self, references=self.references | updated)

    def measure_sensor(self, batches: list[Inputs]) -> dict[str, Tensor]:
        """Return the pooled moments of the usable samples at each root of an image or a signal."""
        names = [name for name in self.roots if self.runner.sites[name].is_signal]
        measured = self.runner.measure(names, batches, {}) if names else {}
        usable = {name: moments.take(select_inliers(moments)) for name, moments in measured.items()}
        return {name: moments.pool() for name, moments in usable.items() if len(moments) >= MIN_SENSOR_SAMPLES}

    def replace_moments(self, sensor: dict[str, Tensor]) -> Self:
        """Return statistics that expect the moments which `measure_sensor` returned, in place of the source's."""
        updated = {
            name: replace(reference, moments=sensor[name])
            for name, reference in self.references.items()
            if name in sensor and sensor[name].shape == reference.moments.shape
        }
        return replace(self, references=self.references | updated, within_sample=self.within_sample - updated.keys())

    def get_reference(self, name: str, moments: Moments) -> Reference:
        """Return the site's reference, with the variance between the target's samples where it omits its own."""
        reference = self.references[name]
        if name not in self.within_sample:
            return reference
        mean, variance = reference.moments
        return replace(reference, moments=torch.stack([mean, variance + moments.means.var(0, correction=0)]))

    def compare_outputs(self, head: str, moments: Moments) -> tuple[float, float]:
        """Return the offset of a head's outputs from the source's, in their standard deviations, and their spread.

        The spread is the smallest ratio of an output's standard deviation to the source's, or 0 if that is unknown.
        """
        reference, layer = self.references[head], self.runner.model.get_submodule(head)
        std, offset = torch.std_mean(project_to_outputs(layer, moments.means - reference.moments[0]), 0)
        if (
            reference.spread is None
            or reference.spread.shape != std.shape
            or not (varies := reference.spread > 0).any()
        ):
            return 0.0, 0.0
        return compute_rms((offset / std.clamp_min(1e-30))[varies]), float((std / reference.spread)[varies].min())

    def select_usable(self, root: Site, moments: Moments, candidates: Tensor) -> Tensor:
        """Return a mask of the `candidates` that are not blank, repeated or outliers at `root`."""
        source = self.references[root.name].moments
        return select_inliers(moments, candidates & ~find_blanks(moments, source) if root.is_signal else candidates)


def _read_profile(profile: Profile | None) -> dict[str, Reference]:
    if profile is None:
        return {}
    references = {
        name: Reference(moments.double(), spread=profile.spreads.get(name)) for name, moments in profile.moments.items()
    }
    for name, factor in profile.factors.items():
        references[name] = Reference(references[name].moments, factor.double(), float(profile.residuals[name]))
    return references


def _select_branches(sites: dict[str, Site], is_kept: Callable[[Site], bool]) -> dict[str, Site]:
    roots = {name for name, site in sites.items() if site.depth == 0 and is_kept(site)}
    return {name: site for name, site in sites.items() if site.roots <= roots}


def _list_frozen_layers(model: nn.Module) -> set[str]:
    """Return the layers that were left out of training: those whose parameters, or the previous layer's, are frozen."""
    if not any(parameter.requires_grad for parameter in model.parameters()):  # frozen as a whole, for inference
        return set()
    frozen, is_frozen = set(), False
    for name, layer in model.named_modules():
        if parameters := list(layer.parameters(recurse=False)):
            is_frozen = not any(parameter.requires_grad for parameter in parameters)
        if is_frozen:
            frozen.add(name)
    return frozen


def _darken(tensor: Tensor) -> Tensor:
    if tensor.ndim < 4:
        return tensor
    return torch.lerp(tensor.min().double(), tensor.double(), EXPOSURE_STEP).to(tensor.dtype)
