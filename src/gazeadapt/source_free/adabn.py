"""AdaBN (Li et al., 2016), the usual baseline: re-estimate every batch norm on the target."""

from dataclasses import dataclass

from torch import nn

from gazeadapt._checks import check_count
from gazeadapt._data.batches import Inputs
from gazeadapt._torch.fast_inference import BatchSplitter
from gazeadapt._torch.outputs import check_finite
from gazeadapt.source_free.method import AdaptationInput, AdaptationResult

BATCH_SIZE = 100


@dataclass(frozen=True, kw_only=True)
class AdaBN:
    """Replaces the running statistics of every batch norm with the target's. It has no guard against harm.

    Attributes:
        samples: How many target samples are drawn.
    """

    samples: int = 100

    def __post_init__(self) -> None:
        check_count("samples", self.samples, minimum=2)

    def adapt(self, data: AdaptationInput) -> AdaptationResult:
        if not _list_batch_norms(data.source_members[0]):
            return AdaptationResult(None, "skipped", "no_statistics", ["The model has no batch norm."])
        if not (batches := [batch for batch in data.split_samples(BATCH_SIZE) if len(batch) > 1]):
            return AdaptationResult(None, "skipped", "too_few_samples", ["Batch statistics need two samples."])

        def update_statistics(parts: list[Inputs]) -> list[nn.Module]:
            members = data.clone_members()
            for member in members:
                momenta = {layer: layer.momentum for layer in _list_batch_norms(member)}
                sample_count = 0
                for part in parts:
                    sample_count += len(part)
                    for layer in momenta:
                        layer.training, layer.momentum = True, len(part) / sample_count
                    check_finite(data.predict(member, part), part)
                for layer, momentum in momenta.items():
                    layer.training, layer.momentum = False, momentum
            return members

        members = BatchSplitter().run_with_oom_retry(update_statistics, batches)
        return AdaptationResult(members, notes=["Every batch norm now holds the target's statistics."])


def _list_batch_norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    return [layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
