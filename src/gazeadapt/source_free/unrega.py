"""UnReGA's source-free stage: equations 5 to 9 of Cai, Zeng, Shan and Chen, CVPR 2023."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Literal

import torch
from torch import Tensor

from gazeadapt._checks import check_count, check_non_negative
from gazeadapt._data.batches import Inputs
from gazeadapt._progress import track_progress
from gazeadapt._torch.modules import clone_with_weights, get_weights
from gazeadapt._torch.outputs import compute_rms
from gazeadapt._torch.prediction import predict_members
from gazeadapt._training.task import create_adam
from gazeadapt.errors import ArgumentError, DivergenceError
from gazeadapt.source_free.ensemble_trainer import EnsembleTrainer, detect_capabilities
from gazeadapt.source_free.method import AdaptationInput, AdaptationResult

CHECK_INTERVAL = 10  # in steps; reading the loss synchronises a GPU
MAX_TEACHER_DECAY = 0.99
CHOICES = {"spread": ("variance", "std"), "teachers": ("running", "capped"), "result": ("teachers", "students")}


@dataclass(frozen=True, kw_only=True)
class UnReGA:
    """UnReGA's settings. The defaults are the paper's.

    Attributes:
        spread: `"variance"`: one variance over the members for each sample (eq. 5). `"std"`: their unbiased standard
            deviation, for each output column.
        spread_weight: The spread term's weight; 0 leaves it out.
        pseudo_label_weight: Gamma in eq. 9; 0 leaves the term out.
        weighted: Whether a pseudo-label counts for less where the members disagree (omega in eq. 8).
        teachers: `"running"`: the mean of the source weights and every step's (eq. 6). `"capped"`: a mean of the
            steps' weights alone, whose decay stops at 0.99.
        result: Whether the teachers (section 3.5) or the students are kept.
        lr: Adam's learning rate.
        betas: Adam's decay rates.
        samples: How many target samples are drawn.
        batch_size: Samples in a step.
        epochs: Passes over the samples, unless `steps` is given.
        steps: The number of steps.
    """

    spread: Literal["variance", "std"] = "variance"
    spread_weight: float = 1.0
    pseudo_label_weight: float = 0.01
    weighted: bool = True
    teachers: Literal["running", "capped"] = "running"
    result: Literal["teachers", "students"] = "teachers"
    lr: float = 2e-5
    betas: tuple[float, float] = (0.9, 0.999)
    samples: int = 100
    batch_size: int = 20
    epochs: int = 10
    steps: int | None = None

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                raise ArgumentError(f"{name} must be one of {allowed}; got {getattr(self, name)!r}.", arguments=[name])
        for name in ("spread_weight", "pseudo_label_weight", "lr"):
            check_non_negative(name, getattr(self, name))
        for name in ("samples", "batch_size", "epochs", *(() if self.steps is None else ("steps",))):
            check_count(name, getattr(self, name))
        if not self.spread_weight and not self.pseudo_label_weight:
            raise ArgumentError("spread_weight and pseudo_label_weight are both 0, which leaves no loss. Raise one.")
        object.__setattr__(self, "betas", tuple(self.betas))  # JSON returns it as a list

    def adapt(self, data: AdaptationInput) -> AdaptationResult:
        """Minimise eq. 9, and measure its effect on the predictions."""
        _check_samples(data)
        trainer = _create_trainer(data, self)
        batches = _shuffle_batches(data.samples, self.batch_size, data.options.seed)
        probe = next(batches)  # the first step predicts it with the source weights, which spares a pass
        step_count = self.steps or self.epochs * math.ceil(sum(map(len, data.samples)) / self.batch_size)
        history = _optimize(trainer, chain([probe], batches), step_count, self, data.options.progress)
        results = trainer.teachers if self.result == "teachers" else trainer.students
        before, after = trainer.source_predictions, trainer.predict(results, probe)
        del trainer  # frees device memory
        members = [clone_with_weights(member, get_weights(results.pop(0))) for member in data.source_members]
        figures = {"movement": compute_rms(after.mean(0) - before.mean(0))}
        for suffix, predictions in (("before", before), ("after", after)):
            figures[f"spread_{suffix}"] = compute_rms(predictions.std(0))
            figures[f"variation_{suffix}"] = compute_rms(predictions.mean(0) - predictions.mean((0, 1)))
        notes = [
            f"On the first batch, {len(history['loss'])} steps took the checkpoints' spread from "
            f"{figures['spread_before']:.3g} to {figures['spread_after']:.3g}, and moved their mean prediction by "
            f"{figures['movement']:.3g}.",
            f"The predictions' variation between samples went from {figures['variation_before']:.3g} to "
            f"{figures['variation_after']:.3g}. A large fall means that they shrank, which need not make them better.",
        ]
        return AdaptationResult(members, notes=notes, figures=figures, history=history)


PRESETS = {
    "unrega": UnReGA(),
    "unrega-released": UnReGA(
        spread="std", pseudo_label_weight=1e-4, teachers="capped", result="students", betas=(0.9, 0.95), steps=50
    ),
}


def compute_loss_terms(predictions: Tensor, pseudo_label: Tensor, settings: UnReGA) -> tuple[Tensor, Tensor]:
    """Return the spread (eq. 5) and pseudo-label (eq. 8) terms, from (K, N, D) predictions and (N, D) pseudo-labels."""
    if settings.spread == "variance":
        variance = predictions.var(0, correction=0).mean(1, keepdim=True)
    else:
        variance = predictions.var(0, correction=1)
    # Where members agree to within rounding there is nothing to reduce, and dividing would amplify that rounding.
    precision = torch.finfo(predictions.dtype)
    floor = (precision.eps * predictions.detach().mean(0)).square() + precision.tiny**0.5
    disagree = ~(variance <= floor)
    deviation = variance.maximum(floor).sqrt()
    spread = variance if settings.spread == "variance" else deviation
    omega = 1 / deviation.detach() if settings.weighted else 1
    return (disagree * spread).mean(), (disagree * omega * (predictions - pseudo_label).abs()).mean()


def get_teacher_rate(step: int, settings: UnReGA) -> float:
    """Return the students' weight in the teachers' average after step 1, 2, ... (eq. 6)."""
    return 1 / (1 + step) if settings.teachers == "running" else max(1 / step, 1 - MAX_TEACHER_DECAY)


def _check_samples(data: AdaptationInput) -> None:
    """Reject an invalid sample before any step. A CUDA graph would skip the model's own checks of its inputs."""
    is_finite = all(tensor.sum().isfinite() for batch in data.samples for tensor in batch.tensors())
    if not is_finite or data.options.device.type == "cuda":
        predict_members(data.source_members[:1], data.samples, data.options.output_fn)


def _create_trainer(data: AdaptationInput, settings: UnReGA) -> EnsembleTrainer:
    def compute_loss(predictions: Tensor, pseudo_label: Tensor) -> Tensor:  # eq. 9
        spread, pseudo = compute_loss_terms(predictions, pseudo_label, settings)
        return torch.stack([settings.spread_weight * spread + settings.pseudo_label_weight * pseudo, spread, pseudo])

    members, output_fn = data.source_members, data.options.output_fn
    capabilities = detect_capabilities(members, data.samples[0], output_fn)
    create_optimizer = partial(create_adam, lr=settings.lr, betas=settings.betas)
    return EnsembleTrainer(members, compute_loss, create_optimizer, output_fn, capabilities)


def _optimize(
    trainer: EnsembleTrainer, batches: Iterator[list[Inputs]], step_count: int, settings: UnReGA, progress: bool
) -> dict[str, list[float]]:
    """Take the steps, and return their losses."""
    history = []
    for step in track_progress(range(1, step_count + 1), "Adapting", progress):
        history.append(trainer.step(next(batches), get_teacher_rate(step, settings)))
        if (step % CHECK_INTERVAL == 0 or step == step_count) and not history[-1].isfinite().all():
            raise DivergenceError(
                f"The loss became NaN or infinite by step {step}. The adapter keeps its previous model.",
                f"Lower lr (it is {settings.lr}).",
                arguments=["lr"],
            )
    return dict(zip(("loss", "spread", "pseudo_label"), torch.stack(history).T.tolist(), strict=True))


def _shuffle_batches(samples: list[Inputs], batch_size: int, seed: int) -> Iterator[list[Inputs]]:
    """Yield batches endlessly, reshuffled for each epoch. Each has one part for each input shape in it."""
    generator, starts = torch.Generator().manual_seed(seed), [0, *accumulate(map(len, samples))]
    while True:
        for chunk in torch.randperm(starts[-1], generator=generator).split(batch_size):
            # A single sample is doubled, which leaves the mean loss as it is: a bare squeeze() fails on one.
            indices = chunk.tolist() * (2 if len(chunk) == 1 < batch_size else 1)
            groups = ([i - start for i in indices if start <= i < stop] for start, stop in pairwise(starts))
            yield [inputs.take(rows) for inputs, rows in zip(samples, groups, strict=True) if rows]
