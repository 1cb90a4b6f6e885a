"""What every training on labelled source data has in common."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gazeadapt._checks import is_plausible_radians
from gazeadapt._data.batches import Batch, Inputs, split_batches
from gazeadapt._data.labels import LabelFn, compute_l1_loss
from gazeadapt._data.loaders import DEFAULT_BATCH_SIZE, MAX_SHORT_BATCHES, iterate_batches
from gazeadapt._torch.enhancing import apply_enhancer
from gazeadapt._torch.layout import LayoutSelector
from gazeadapt._torch.modules import clone_frozen, clone_module, clone_trainable
from gazeadapt._torch.options import RuntimeOptions
from gazeadapt._torch.outputs import call_model, select_prediction
from gazeadapt._torch.sites import BatchNorm
from gazeadapt._training.loader import LocalBatch
from gazeadapt.ensemble.checkpoint_ensemble import is_reference_gaze_model
from gazeadapt.errors import LabelError, ModelError, UntrainedHeadWarning


def allow_untrained_head() -> AbstractContextManager[object]:
    """Return a context in which a reference model that is about to be trained does not warn."""
    return warnings.catch_warnings(action="ignore", category=UntrainedHeadWarning)


class Learner:
    """A clone of a regressor in train mode, with a binder that reads labels, and its validation data."""

    def __init__(
        self,
        model: nn.Module,
        options: RuntimeOptions,
        label_fn: LabelFn | None,
        validation: Any,
        enhancer: nn.Module | None = None,
    ):
        self.model, self.enhancer = clone_trainable(model, options.device), clone_frozen(enhancer, options.device)
        self.binder, self.output_fn = options.create_binder(model).with_labels(label_fn), options.output_fn
        self.select_layout = LayoutSelector(self.model, options.output_fn)
        self.predicts_radians = is_reference_gaze_model(model) and options.output_fn is None
        if isinstance(validation, Iterator):
            validation = list(iterate_batches(validation, self.binder, False, MAX_SHORT_BATCHES))
        self._validation = validation
        self.model.train()  # a model may override this to keep some layers in eval mode
        self._batch_norms = [layer for layer in self.model.modules() if isinstance(layer, BatchNorm) and layer.training]
        with allow_untrained_head():
            self.validate(self.model)  # so that invalid validation data fails before training

    def prepare_step(self, source: LocalBatch, *others: LocalBatch) -> None:
        """Check the labels, and set the batch norms' mode for one pass over all these batches."""
        label = source.batch.label
        if self.predicts_radians and label is not None and not is_plausible_radians(label, outlier_fraction=0):
            raise LabelError(
                f"A reference model predicts (pitch, yaw) in radians, and a label is {label.abs().max():.3g}.",
                "Convert degrees, or scale other labels, with label_fn.",
                arguments=["label_fn"],
            )
        for layer in self._batch_norms:
            layer.training = source.global_size > 1 or bool(others)  # one sample has no batch statistics

    def predict(self, model: nn.Module, inputs: Inputs) -> Tensor:
        return call_model(model, self.select_layout(apply_enhancer(self.enhancer, inputs)), self.output_fn)

    def probe_output_fn(self, inputs: Inputs) -> list[Tensor]:
        """Return what `output_fn` makes of an output with fixed values, which depend on no weight or device."""
        generator = torch.Generator().manual_seed(0)

        def replace_values(tensor: Tensor) -> Tensor:
            return torch.rand(tensor.shape, generator=generator).to(tensor) if tensor.is_floating_point() else tensor

        def apply_output_fn(output: Any) -> Any:
            return (self.output_fn or select_prediction)(tree_map_only(Tensor, replace_values, output))

        with suppress(ModelError):  # such as a model for one batch size
            return [call_model(clone_module(self.model), apply_enhancer(self.enhancer, inputs), apply_output_fn)]
        return []

    def compute_error(self, model: nn.Module, batches: Iterable[Batch]) -> float:
        """Return the mean absolute error of `model` in eval mode. Large batches are split to bound memory."""
        model.eval()
        total = count = 0.0
        for batch in chain.from_iterable(split_batches([item], DEFAULT_BATCH_SIZE) for item in batches):
            total += len(batch) * float(compute_l1_loss(self.predict(model, batch.inputs), batch.label))
            count += len(batch)
        self.model.train()
        return total / count

    def validate(self, model: nn.Module) -> dict[str, float]:
        if self._validation is None:
            return {}
        return {"validation": self.compute_error(model, iterate_batches(self._validation, self.binder, progress=False))}
