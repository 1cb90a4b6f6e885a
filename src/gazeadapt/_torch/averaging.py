"""Weight averaging, and the checks that an average is still a working model."""

from collections.abc import Sequence

import torch
from torch import nn

from gazeadapt._data.batches import Inputs
from gazeadapt._torch.modules import clone_with_weights, get_device_and_dtype, get_weights
from gazeadapt._torch.outputs import OutputFn, compute_rms
from gazeadapt._torch.prediction import predict_members
from gazeadapt.errors import MergeError

# Independent initialisations have a cosine near 0, and checkpoints of one run near 1.
RELATED_COSINE = 0.5
# A gap under this fraction of the predictions' standard deviation is harmless, whatever the weights look like.
NEGLIGIBLE_GAP = 0.1
# A sound average of one run can lie as far from the mean prediction as its members do.
MAX_GAP_RATIO = 2
MAX_COMPARED_WEIGHTS = 2**16  # of each layer, for its cosine


def average_weights(models: Sequence[nn.Module]) -> nn.Module:
    """Return a module with the mean of the float weights and buffers. Integer buffers come from the last model."""
    *states, last_state = map(get_weights, models)
    means = {}
    for name, last in last_state.items():
        # A tensor that all models share, such as a frozen layer's, stays exact.
        if (last.is_floating_point() or last.is_complex()) and not all(
            torch.equal(last, state[name]) for state in states
        ):
            total = torch.zeros_like(last, dtype=torch.promote_types(last.dtype, torch.float32))
            for state in (*states, last_state):
                total += state[name]
            means[name] = total.div_(len(models))
    return clone_with_weights(models[-1], means)


@torch.no_grad()
def find_unrelated_weights(models: Sequence[nn.Module]) -> str | None:
    """Explain why the weights look like those of separate runs, whose hidden units are permuted; else None."""
    names = [name for name, value in models[0].named_parameters() if value.ndim > 1]
    # The output layer is exempt: averaging it averages the predictions.
    for name in names[:-1] if len(models) > 1 else []:
        weights = [model.get_parameter(name) for model in models]
        row_stride = weights[0].numel() // MAX_COMPARED_WEIGHTS + 1
        flat = torch.stack([weight[::row_stride].flatten().real.float() for weight in weights])
        norms = (gram := flat @ flat.T).diagonal().sqrt()
        if (cosine := float((gram / norms.outer(norms)).nan_to_num(1).min())) < RELATED_COSINE:
            return f"their weights in {name!r} are unrelated (cosine {cosine:.2f}), as after different seeds"
    return None


def find_merge_obstacle(
    models: Sequence[nn.Module], merged: nn.Module, batches: list[Inputs], output_fn: OutputFn | None
) -> str | None:
    """Explain why `merged` cannot replace the models; else None. Without batches, only the weights are compared."""
    if not batches or len(models) == 1:
        return find_unrelated_weights(models)
    predictions = predict_members([*models, merged], batches, output_fn)
    mean = predictions[:-1].mean(0)
    gap, spread = compute_rms(predictions[-1] - mean), compute_rms(predictions[:-1] - mean)
    rounding = 4 * torch.finfo(get_device_and_dtype(merged)[1]).eps * compute_rms(mean)
    if gap <= NEGLIGIBLE_GAP * compute_rms(mean - mean.mean(0)) + rounding:
        return None
    if gap <= MAX_GAP_RATIO * spread:
        return find_unrelated_weights(models)
    return f"their average predicts {gap:.3g} away from their mean prediction, while they lie {spread:.3g} from it"


def probe_merge(
    models: Sequence[nn.Module], merged: nn.Module, samples: Inputs, output_fn: OutputFn | None
) -> str | None:
    """`find_merge_obstacle` in stages: a few models and samples clear a sound average, and more confirm an obstacle."""
    stages = [(models, 4), (models, 20)]
    if len(models) > 3 and not find_unrelated_weights(models):
        stages.insert(0, ([models[0], models[len(models) // 2], models[-1]], 4))
    for subset, size in stages:
        if not (obstacle := find_merge_obstacle(subset, merged, [samples.take_first(size)], output_fn)):
            break
    return obstacle


def create_merge_error(obstacle: str) -> MergeError:
    return MergeError(
        f"These checkpoints cannot be averaged into one model: {obstacle}.",
        "predict() still works, with the mean of their predictions. For a single module, use checkpoints from late "
        "in one training run, or take one member.",
    )
