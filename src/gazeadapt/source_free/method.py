"""The protocol of an adaptation method: what it is given, and what it returns."""

from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from torch import Tensor, nn

from gazeadapt._data.batches import Inputs, split_batches
from gazeadapt._torch.modules import clone_module
from gazeadapt._torch.options import RuntimeOptions
from gazeadapt._torch.outputs import call_model
from gazeadapt.ensemble.profile import Profile
from gazeadapt.source_free.report import Status


@dataclass(frozen=True)
class AdaptationInput:
    """The source checkpoints and the unlabelled target samples.

    Attributes:
        source_members: The checkpoints, in eval mode. Read-only: modify the result of `clone_members`.
        merged: The average of their weights, also read-only; None if they cannot be averaged.
        samples: The target samples after the enhancer, in random order, as one batch for each input shape.
        profile: The source's statistics, if they were recorded.
        options: The adapter's `output_fn`, `device`, `seed` and `progress`.
        unrestored: The samples before a `GazeKeepingEnhancer`, if there is one.
    """

    source_members: list[nn.Module]
    merged: nn.Module | None
    samples: list[Inputs]
    profile: Profile | None
    options: RuntimeOptions
    unrestored: list[Inputs] = field(default_factory=list)

    def clone_members(self) -> list[nn.Module]:
        """Return clones of the checkpoints, in eval mode, for the method to modify."""
        return list(map(clone_module, self.source_members))

    def split_samples(self, batch_size: int) -> list[Inputs]:
        """Return the samples in even batches of at most `batch_size`. Each has `args` and `kwargs`."""
        return split_batches(self.samples, batch_size)

    def predict(self, model: nn.Module, batch: Inputs) -> Tensor:
        """Run `model` on a batch, on the model's device, and return the prediction."""
        return call_model(model, batch, self.options.output_fn)


@dataclass(frozen=True)
class AdaptationResult:
    """The adapted checkpoints, and the method's part of the report.

    Attributes:
        members: One module for each source member, with the same architecture; or None to keep the source's.
        status: The report's status, if no weight changed. Otherwise that is `"adapted"`.
        reason: A short code for the decision.
        notes: Findings, as sentences.
        figures: Named measurements.
        history: Named values for each step.
        layer_shifts: The measured shift by layer name, for the average or else for each member.
    """

    members: list[nn.Module] | None
    status: Status = "skipped"
    reason: str = "completed"
    notes: list[str] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    history: dict[str, list[float]] = field(default_factory=dict)
    layer_shifts: list[dict[str, float]] = field(default_factory=list)


@runtime_checkable
class Method(Protocol):
    """An adaptation method. Pass an instance to `SourceFreeAdapter` as `method`.

    An attribute `samples` sets how many target samples are drawn; the default is 100.
    """

    def adapt(self, data: AdaptationInput) -> AdaptationResult:
        """Adapt clones of the source members. This runs with seeded RNGs and under `torch.no_grad`."""
