"""profile_source."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gazeadapt._checks import check_count
from gazeadapt._data.batches import Inputs
from gazeadapt._data.sampling import draw_sample
from gazeadapt._torch.activations import SiteRunner, check_samples, prefer_channels_last
from gazeadapt._torch.averaging import average_weights, create_merge_error, find_merge_obstacle
from gazeadapt._torch.enhancing import apply_enhancer
from gazeadapt._torch.modules import clone_as_float32, clone_frozen
from gazeadapt._torch.moments import Moments, select_inliers
from gazeadapt._torch.outputs import OutputFn
from gazeadapt._torch.rng import isolate_torch_state
from gazeadapt._torch.sites import list_candidate_layers, project_to_outputs, trace_sites
from gazeadapt.ensemble.checkpoint_ensemble import CheckpointEnsemble, check_member_count
from gazeadapt.ensemble.profile import Profile, compute_fingerprint
from gazeadapt.errors import BatchError

MIN_SAMPLES = 20
MAX_RANK = 32
SAMPLES_PER_AXIS = 4  # with an axis for each sample, the axes would span the samples


def profile_source(
    model: nn.Module | Iterable[nn.Module],
    source: Any,
    samples: int = 500,
    enhancer: nn.Module | None = None,
    **options: Any,
) -> Profile:
    """Record aggregate statistics of the model's inputs and activations on its training data, for `Auto`.

    Networks without running statistics and tabular models need a profile; others are corrected more safely with one.

    Args:
        model: A module, or checkpoints of one, whose average is then profiled.
        source: The training data, prepared as for prediction. Labels in it are never read.
        samples: How many samples to draw from it. At least 20 must be distinct.
        enhancer: The enhancer that the model was trained through, if any.
        **options: `input_fn`, `output_fn`, `device`, `seed` or `progress`, as for `CheckpointEnsemble`.
    """
    check_count("samples", samples, minimum=MIN_SAMPLES)
    ensemble = CheckpointEnsemble(model, **options)
    check_member_count(ensemble, 1, "A profile")
    runtime = ensemble.options
    with isolate_torch_state(runtime.seed, ensemble.device):
        sample = draw_sample(source, ensemble.binder, samples, runtime.seed, runtime.progress)
        frozen, merged = clone_frozen(enhancer, ensemble.device), clone_as_float32(average_weights(list(ensemble)))
        batches = [apply_enhancer(frozen, batch) for batch in sample.split_inputs()]
        if obstacle := find_merge_obstacle(list(ensemble), merged, batches[:1], runtime.output_fn):
            raise create_merge_error(obstacle)
        return _record_profile(merged, batches, runtime.output_fn)


def _record_profile(model: nn.Module, batches: list[Inputs], output_fn: OutputFn | None) -> Profile:
    check_samples(model, batches, output_fn)
    names = list_candidate_layers(model)
    batches, sites = prefer_channels_last(model, batches, lambda batch: trace_sites(model, names, batch, output_fn))
    measured = SiteRunner(model, sites, output_fn).measure(sites, batches, {}) if sites else {}
    masks = [select_inliers(moments) for name, moments in measured.items() if sites[name].depth == 0]
    profile = Profile({}, compute_fingerprint(model))
    if not masks:
        return profile
    usable = torch.stack(masks).all(0)
    if (usable_count := int(usable.sum())) < MIN_SAMPLES:
        raise BatchError(
            f"A profile needs {MIN_SAMPLES} distinct samples, so that it reveals none; got {usable_count}.",
            "Pass more source data.",
            arguments=["source"],
        )
    for name, moments in measured.items():
        profile.moments[name] = moments.take(usable).pool().float()
        if sites[name].is_head:
            profile.spreads[name] = project_to_outputs(model.get_submodule(name), moments.means[usable]).std(0).float()
        elif sites[name].is_early:
            profile.factors[name], profile.residuals[name] = _factorize_covariance(moments.take(usable))
    return profile


def _factorize_covariance(moments: Moments) -> tuple[Tensor, Tensor]:
    """Return the leading principal axes, scaled by their standard deviations, and the mean variance of the rest."""
    contributions = moments.compute_contributions() / len(moments) ** 0.5
    _, deviations, axes = torch.linalg.svd(contributions, full_matrices=False)
    rank = min(MAX_RANK, len(moments) // SAMPLES_PER_AXIS)
    residual = deviations[rank:].square().sum() / contributions.shape[1]
    return (deviations[:rank, None] * axes[:rank]).float().contiguous(), residual.float()
