"""The autoencoder's objective: equations 1 to 4, and the default method's safeguards."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gazeadapt._checks import check_non_negative
from gazeadapt._data.batches import Batch, Inputs, collate
from gazeadapt._data.labels import compute_l1_loss
from gazeadapt._torch.modules import clone_module
from gazeadapt._training.loader import LocalBatch
from gazeadapt._training.task import Task, Update, WeightAverage, create_adam
from gazeadapt.adversarial.domains import InputAligner
from gazeadapt.adversarial.latents import encode, find_main_input
from gazeadapt.adversarial.losses import (
    ImportanceWeights,
    compute_domain_losses,
    compute_gradient_penalty,
    reverse_gradient,
)
from gazeadapt.adversarial.networks import Heads
from gazeadapt.adversarial.translation import ImageTranslator, translate_inputs
from gazeadapt.ensemble.supervised import Learner
from gazeadapt.errors import BatchError

FINAL_LR_FRACTION = 0.1
HEADS_LR = 1e-3
# The default method's. The gradient penalty applies only with an explicit domain_weight.
ANCHOR_WEIGHT = 0.3
GRADIENT_PENALTY_WEIGHT = 0.1
CLASSIFIER_LR = 3e-3
BETAS = (0.5, 0.999)
WARM_UP_FRACTION = 0.05
AVERAGE_START_FRACTION = 0.5


@dataclass(frozen=True)
class Objective:
    """The weights of eq. 4, and factors that bring the label's and the input's errors to the units that they suit."""

    reconstruction_weight: float
    domain_weight: float = 0.0
    label_scale: float = 1.0
    input_scale: float = 1.0
    is_decoder_detached: bool = False  # whether the encoder ignores the reconstruction error
    is_classifier_detached: bool = False  # whether it ignores the domain loss, which then needs no safeguards

    def __post_init__(self) -> None:
        for name in ("reconstruction_weight", "domain_weight"):
            check_non_negative(name, getattr(self, name))


class Teacher(nn.Module):
    """What the default method estimates before training.

    Args:
        model: The regressor after the source-free fit.
        weights: Match the source's predictions to those of `model` on the target.
        translators: For each image input whose camera differs.
        is_shifted: False if neither the image statistics nor the source-free fit found a harmful change of sensor,
            from enough source samples to find one.
    """

    def __init__(
        self, model: nn.Module, weights: ImportanceWeights, translators: dict[int, ImageTranslator], is_shifted: bool
    ):
        super().__init__()
        self.translators, self.is_shifted = translators, is_shifted
        self.teacher, self.match = clone_module(model).requires_grad_(False), weights  # keys of the saved state


class AutoencoderTask(Task):
    """Steps on source batches alone, or on a source and a target batch.

    Attributes:
        result: The model to keep. With a teacher, it is the mean of the weights over the second half of the run.
    """

    def __init__(
        self,
        name: str,
        learner: Learner,
        align: InputAligner,
        layer: str,
        heads: Heads,
        objective: Objective,
        teacher: Teacher | None,
        lr: float,
    ):
        self.name, self.heads, self.result = name, heads.train(), learner.model
        self.modules = nn.ModuleList([learner.model, heads])
        self.starting_modules = [learner.model, heads.classifier, heads.decoder]
        self.optimizers = [optimizer := create_adam(learner.model, lr)]
        for head in filter(None, (heads.classifier, heads.decoder)):
            optimizer.add_param_group({"params": list(head.parameters())})
        if teacher is not None:
            self._average, self._counter = WeightAverage(learner.model), nn.Module()
            self._counter.count = self._averaged_count = nn.Buffer(torch.zeros(()))  # so that the state holds it
            self.result = self._average.module
            self.modules.extend([teacher, self.result, self._counter])
            for group in optimizer.param_groups[:2]:  # momentum makes each adversary overshoot the other
                group["betas"] = BETAS
        self.settings = {name: getattr(objective, name) for name in ("reconstruction_weight", "domain_weight")}
        self.suits_float16 = learner.predicts_radians
        self._learner, self._align, self._layer = learner, align, layer
        self._objective, self._teacher, self._lr = objective, teacher, lr

    def compute_updates(self, step: int, progress_fraction: float, *batches: LocalBatch) -> Iterator[Update]:
        decay = 1 - (1 - FINAL_LR_FRACTION) * progress_fraction
        rates = [self._lr * decay, HEADS_LR * decay, HEADS_LR * decay]
        if self._teacher is not None:
            rates[:2] = rates[0] * min(1, progress_fraction / WARM_UP_FRACTION + 0.1), CLASSIFIER_LR
        for group, rate in zip(self.optimizers[0].param_groups, rates, strict=False):
            group["lr"] = rate
        yield self.optimizers[0], self.compute_terms(*batches)
        if self._teacher is not None:
            count = float(self._averaged_count.add_(progress_fraction >= AVERAGE_START_FRACTION))
            self._average.update(1 - 1 / max(1, count))

    @property
    def is_translated(self) -> bool:
        return self._teacher is not None and bool(self._teacher.translators)

    @property
    def is_source_only(self) -> bool:
        """Whether no loss on the target reaches the model. Target rows in its batch norms would then only do harm."""
        return self.is_translated and self._objective.is_decoder_detached and self._objective.is_classifier_detached

    def prepare_source(self, inputs: Inputs) -> Inputs:
        """Return source inputs as they are trained on: aligned, and translated to the target's camera."""
        return translate_inputs(self._align(inputs), {} if self._teacher is None else self._teacher.translators)

    def compute_terms(self, *batches: LocalBatch) -> dict[str, Tensor]:
        """Return the terms of the loss. The domains share one pass, so that batch norms treat them alike."""
        source, objective, learner, teacher = batches[0], self._objective, self._learner, self._teacher
        learner.prepare_step(*batches[:1] if self.is_source_only else batches)
        parts = [self.prepare_source(source.batch.inputs), *(self._align(local.batch.inputs) for local in batches[1:])]
        inputs, *mismatched = collate(parts)
        if mismatched:
            raise BatchError(
                f"The source's inputs are ({inputs}) and the target's ({mismatched[0]}), but they share a batch.",
                "Resize or pad them to one shape, and pass both as floats or both as uint8.",
            )
        inputs = learner.select_layout(inputs)
        supervised = learner.predict(learner.model, parts[0]) if self.is_source_only else None
        is_frozen = self.is_source_only or (teacher is not None and not teacher.is_shifted)  # a pass for the heads
        with _freeze_model(learner.model) if is_frozen else nullcontext():
            joined, latents = encode(learner.model, self._layer, inputs, learner.output_fn)
        predictions = joined.split([len(part) for part in parts])
        error = compute_l1_loss(predictions[0] if supervised is None else supervised, source.batch.label)
        terms = {"label": objective.label_scale * error}  # eq. 1
        if objective.reconstruction_weight and (original := find_main_input(inputs)) is not None:  # eq. 3
            original = original.to(latents)
            decoded = self.heads.reconstruct(latents.detach() if objective.is_decoder_detached else latents, original)
            errors = (decoded - original).abs().reshape(len(original), -1).mean(1)
            weight = objective.reconstruction_weight * objective.input_scale
            terms["reconstruction"] = weight * _average_domains(errors, batches)
        if len(batches) > 1:
            with torch.autocast(latents.device.type, enabled=False):
                terms |= self._compute_domain_terms(latents, predictions[0].detach(), batches)
        if teacher is not None and teacher.is_shifted and not teacher.translators:
            # A rank may hold a single target row, on which a bare squeeze() fails.
            target = parts[1] if len(parts[1]) > 1 else inputs
            teacher_prediction = learner.predict(teacher.teacher, target)[-len(parts[1]) :]
            weight = ANCHOR_WEIGHT * objective.label_scale * batches[1].weight / source.weight
            terms["anchor"] = weight * compute_l1_loss(predictions[1], teacher_prediction)
        return terms

    def _compute_domain_terms(
        self, latents: Tensor, source_predictions: Tensor, batches: tuple[LocalBatch, ...]
    ) -> dict[str, Tensor]:
        is_detached, count = self._objective.is_classifier_detached, len(source_predictions)
        # The weight acts on the encoder alone, so that at 0 the classifier still shows how far apart the domains are.
        latents = latents.detach() if is_detached else reverse_gradient(latents, self._objective.domain_weight)
        features = self.heads.prepare_features(latents, standardised=self._teacher is not None)
        source, target = self.heads.classifier(features).tensor_split([count])
        teacher = None if is_detached else self._teacher
        importance = 1 if teacher is None else teacher.match(source_predictions)
        losses = torch.cat([importance * compute_domain_losses(source, False), compute_domain_losses(target, True)])
        values = {"domain": losses}  # eq. 2
        if teacher is not None:
            values["slope"] = GRADIENT_PENALTY_WEIGHT * compute_gradient_penalty(self.heads.classifier, features)
        values["domain_accuracy"] = torch.cat([source < 0, target > 0]).float()  # for the history; it has no gradient
        return {name: _average_domains(value, batches) for name, value in values.items()}

    def probe_output_fn(self, batch: Batch) -> list[Tensor]:
        return self._learner.probe_output_fn(self._align(batch.inputs))

    def validate(self) -> dict[str, float]:
        return self._learner.validate(self.result)


@contextmanager
def _freeze_model(model: nn.Module) -> Iterator[None]:
    """Run in eval mode without gradients, and then restore each layer's mode."""
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    with torch.no_grad():
        yield
    for layer, is_training in modes:
        layer.training = is_training


def _average_domains(values: Tensor, batches: tuple[LocalBatch, ...]) -> Tensor:
    """Return a mean in which each domain counts the same, whatever its batch size and this rank's part of it."""
    parts = values.split([len(local.batch) for local in batches])
    means = [part.mean() * local.weight / batches[0].weight for part, local in zip(parts, batches, strict=True)]
    return torch.stack(means).mean()
