"""What is estimated from a few samples: the heads, and the default method's teacher and final correction."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from gazeadapt._data.batches import Batch, Inputs
from gazeadapt._data.labels import compute_l1_loss
from gazeadapt._torch.modules import get_weights
from gazeadapt._torch.outputs import check_finite, compute_rms
from gazeadapt._torch.prediction import predict_members
from gazeadapt._torch.tensors import Tensors, copy_to_cpu
from gazeadapt._training.distributed import DistributedContext
from gazeadapt.adversarial.latents import encode, find_main_input
from gazeadapt.adversarial.losses import ImportanceWeights
from gazeadapt.adversarial.networks import Heads
from gazeadapt.adversarial.training import Teacher
from gazeadapt.adversarial.translation import MIN_SOURCE_SAMPLES, ImageTranslator, fit_translators, translate_inputs
from gazeadapt.ensemble import CheckpointEnsemble, profile_source
from gazeadapt.errors import BatchError, LabelError, ModelError
from gazeadapt.source_free import Auto, SourceFreeAdapter

# Of the source error with and without translation. Below it, training gains less than it moves the target's bias.
MIN_ERROR_RATIO = 2


def stack_labels(batches: list[Batch]) -> Tensor:
    return torch.cat([batch.label.reshape(len(batch), -1).double() for batch in batches if batch.label is not None])


def compute_label_deviations(batches: list[Batch]) -> Tensor:
    """Return the labels minus their mean, as (N, D)."""
    labels = stack_labels(batches)
    if not labels.isfinite().all():
        raise LabelError("The source's labels contain NaN or infinite values.", "Drop those samples.")
    return labels - labels.mean(0)


def build_heads(regressor: CheckpointEnsemble, layer: str, inputs: Inputs, previous: Heads | None) -> Heads:
    """Return a copy of the previous heads, or new ones that fit this model and these inputs."""
    latents = check_finite(encode(regressor[0], layer, inputs, regressor.options.output_fn)[1], inputs)
    if previous is None:
        original = find_main_input(inputs)
        heads = Heads(latents.shape[1], None if original is None else original.shape[1:]).to(regressor.device)
        if original is not None:
            values = original.float()
            heads.input_moments.copy_(torch.tensor([float(values.mean()), compute_rms(values - values.mean()) or 1]))
    elif (heads := copy.deepcopy(previous)).latent != latents.shape[1]:
        raise BatchError(
            f"The inputs ({inputs}) give a latent of {latents.shape[1]} values; expected {heads.latent}.",
            "Pass inputs of the size that the earlier training had.",
        )
    heads.latent_spread.fill_(compute_rms(latents - latents.mean(0)) or 1)
    return heads


def fit_source_free(
    regressor: CheckpointEnsemble, source: list[Inputs], target: list[Inputs], method: Auto
) -> SourceFreeAdapter:
    """Return `regressor` fitted to `target`, with a profile of `source`."""
    options: dict[str, Any] = {"seed": regressor.options.seed, "progress": False}
    try:
        profile = profile_source(regressor, source, **options)
    except BatchError:  # too few distinct samples; the running statistics remain
        profile = None
    return SourceFreeAdapter(regressor, method, profile=profile, **options).fit(target)


def correct_remainder(regressor: CheckpointEnsemble, translated: list[Inputs], target: list[Inputs]) -> Tensors:
    """Return the weights after correcting what translation misses of the target's camera, such as compression."""
    method = Auto(samples=sum(map(len, target)), assume_sensor_shift=True)
    return DistributedContext.join(regressor.device).broadcast(  # ranks may hold different samples
        lambda: copy_to_cpu(get_weights(fit_source_free(regressor, translated, target, method).model))
    )


def build_teacher(regressor: CheckpointEnsemble, labelled: list[Batch], target: list[Inputs]) -> Teacher:
    """Correct a sensor shift without training. That model's predictions stand in for the target's labels."""
    source = [batch.inputs for batch in labelled]

    def predict(model: nn.Module, batches: list[Inputs]) -> Tensor:
        return predict_members([model], batches, regressor.options.output_fn)[0]

    predictions = predict(regressor[0], source)
    if not compute_rms(predictions - predictions.mean(0)) > 1e-6 * compute_rms(predictions):
        raise ModelError("The model predicts the same for every source sample.", "Train it first, with pretrain.")
    adapter = fit_source_free(regressor, source, target, Auto())

    def detect_shift() -> tuple[dict[int, ImageTranslator], bool]:
        if not (translators := fit_translators(source, target)):
            return {}, adapter.report.changed or len(predictions) < MIN_SOURCE_SAMPLES
        # Translated source images are a labelled proxy for the target, so they overrule the source-free fit.
        translated, labels = (
            [translate_inputs(inputs, translators) for inputs in source],
            stack_labels(labelled).to(predictions),
        )
        error = compute_l1_loss(predict(regressor[0], translated), labels)
        is_harmful = bool(error >= MIN_ERROR_RATIO * compute_l1_loss(predictions, labels))
        return translators if is_harmful else {}, is_harmful

    decision = DistributedContext.join(regressor.device).broadcast(detect_shift)  # ranks may hold different samples
    return Teacher(adapter.model, ImportanceWeights(predictions, predict(adapter.model, target)), *decision)
