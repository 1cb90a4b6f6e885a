"""The enhancer's losses: Real-ESRGAN's, and equations 2 and 3 of UnReGA."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gazeadapt._data.batches import Batch, Inputs
from gazeadapt._data.labels import compute_l1_loss
from gazeadapt._torch.enhancing import call_enhancer, find_image, replace_image
from gazeadapt._torch.modules import clone_frozen, clone_trainable
from gazeadapt._torch.outputs import OutputFn, call_model
from gazeadapt._training.loader import LocalBatch
from gazeadapt._training.task import Task, Update, WeightAverage, create_adam
from gazeadapt.enhancer.degradations import degrade
from gazeadapt.enhancer.filters import draw_uniform, sharpen
from gazeadapt.enhancer.normalization import Normalization
from gazeadapt.ensemble.checkpoint_ensemble import is_reference_gaze_model

BETAS = (0.9, 0.99)
ADVERSARIAL_WEIGHT = 0.1
DISCRIMINATOR_LR = 1e-4
MAX_AVERAGE_DECAY = 0.999
# Real-ESRGAN takes 1,000,000 steps on the pixel loss alone at twice the rate, then 400,000 on all three.
PIXEL_PHASE_FRACTION = 0.7


@dataclass(frozen=True)
class GazeLosses:
    """The frozen estimator, and the weights of equations 2 and 3."""

    estimator: nn.Module
    output_fn: OutputFn | None
    gaze_weight: float
    consistency_weight: float


def compute_average_decay(step: int) -> float:
    """The decay warms up, as at 0.999 throughout a short run's average would still be mostly its initial weights."""
    return min(MAX_AVERAGE_DECAY, (1 + step) / (10 + step))


def compute_perceptual_loss(features: nn.Module, images: Tensor, targets: Tensor) -> Tensor:
    def extract_maps(batch: Tensor) -> list[Tensor]:
        output = features(_expand_to_rgb(batch))
        return [output] if isinstance(output, Tensor) else list(output)

    with torch.no_grad():
        expected = extract_maps(targets)
    return torch.stack([F.l1_loss(*pair) for pair in zip(extract_maps(images), expected, strict=True)]).sum()


def compute_adversarial_loss(discriminator: nn.Module, images: Tensor, real: bool) -> Tensor:
    """Return the binary cross-entropy against all ones or all zeros."""
    logits = discriminator(_expand_to_rgb(images)).float()
    return F.softplus(-logits if real else logits).mean()


def _expand_to_rgb(images: Tensor) -> Tensor:
    return images.expand(-1, 3, -1, -1)


class EnhancerTask(Task):
    """Pretraining on high-quality batches; or with `gaze`, fitting on source batches and then high-quality ones."""

    def __init__(
        self,
        network: nn.Module,
        normalization: Normalization,
        features: nn.Module | None,
        discriminator: nn.Module | None,
        gaze: GazeLosses | None,
        lr: float,
        validate: Callable[[nn.Module], dict[str, float]],
    ):
        self.name = "pretrain" if gaze is None else "fit"
        self.network = clone_trainable(network).train()
        self._average = WeightAverage(self.network)
        self.average = self._average.module
        self.discriminator = (
            None if discriminator is None else clone_trainable(discriminator, normalization.mean.device).train()
        )
        self._features = clone_frozen(features, normalization.mean.device)
        # The state holds the frozen features too, for force_resume in a script that initialises them without a seed.
        parts = (self.network, self.average, self.discriminator, self._features)
        self.modules = nn.ModuleList(part for part in parts if part is not None)
        self.starting_modules = [self.modules, None if gaze is None else gaze.estimator]
        self.suits_float16 = gaze is not None and gaze.output_fn is None and is_reference_gaze_model(gaze.estimator)
        self.optimizers = [create_adam(self.network, lr, BETAS)]
        if self.discriminator is not None:
            self.optimizers.append(create_adam(self.discriminator, DISCRIMINATOR_LR, BETAS))
        self.settings = {"mean": float(normalization.mean.mean()), "std": float(normalization.std.mean())}
        if gaze is not None:
            self.settings |= {"gaze_weight": gaze.gaze_weight, "consistency_weight": gaze.consistency_weight}
        self._normalization, self._gaze, self._lr, self._validate = normalization, gaze, lr, validate

    def compute_updates(self, step: int, progress_fraction: float, *batches: LocalBatch) -> Iterator[Update]:
        is_pixel_phase = self._gaze is None and progress_fraction < PIXEL_PHASE_FRACTION
        self.optimizers[0].param_groups[0]["lr"] = self._lr * (2 if is_pixel_phase else 1)
        original = self._normalization.to_unit(find_image(batches[-1].batch.inputs)).float()
        if self._gaze is None:
            original = torch.where(draw_uniform(original) < 0.5, original.flip(-1), original)
        target = sharpen(original)
        restored = call_enhancer(self.network, degrade(target))

        terms = {"pixel": F.l1_loss(restored, target)}
        if self._features is not None and not is_pixel_phase:
            terms["perceptual"] = compute_perceptual_loss(self._features, restored, target)
        if self.discriminator is not None and not is_pixel_phase:
            terms["adversarial"] = ADVERSARIAL_WEIGHT * compute_adversarial_loss(
                self.discriminator, restored, real=True
            )
        if self._gaze is not None:
            terms |= self._compute_gaze_terms(self._gaze, batches[0].batch, target, restored)
        yield self.optimizers[0], terms

        if self.discriminator is not None and not is_pixel_phase:
            real = compute_adversarial_loss(self.discriminator, original, real=True)
            fake = compute_adversarial_loss(self.discriminator, restored.detach(), real=False)
            yield self.optimizers[1], {"discriminator": real + fake}
        self._average.update(compute_average_decay(step))

    def _compute_gaze_terms(
        self, gaze: GazeLosses, source: Batch, original: Tensor, restored: Tensor
    ) -> dict[str, Tensor]:
        def estimate(inputs: Inputs, image: Tensor) -> Tensor:
            return call_model(
                gaze.estimator, replace_image(inputs, self._normalization.from_unit(image)), gaze.output_fn
            )

        terms = {}
        if gaze.gaze_weight:  # eq. 2
            enhanced = call_enhancer(self.network, self._normalization.to_unit(find_image(source.inputs)))
            terms["gaze"] = gaze.gaze_weight * compute_l1_loss(estimate(source.inputs, enhanced), source.label)
        if gaze.consistency_weight:  # eq. 3
            # Any other input, such as a head pose, only has to be equal on both sides, so it comes from the source.
            others = source.inputs.take(row % len(source.inputs) for row in range(len(original)))
            terms["consistency"] = gaze.consistency_weight * compute_l1_loss(
                estimate(others, restored), estimate(others, original)
            )
        return terms

    def validate(self) -> dict[str, float]:
        return self._validate(self.average)
