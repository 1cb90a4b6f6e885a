"""Everything between a model's inputs and the adapter's prediction, as one module."""

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from gazeadapt._data.batches import Inputs
from gazeadapt._data.binder import Binder
from gazeadapt._data.columns import as_numbers
from gazeadapt._torch.enhancing import apply_enhancer
from gazeadapt._torch.outputs import OutputFn, call_model, compute_std, reduce_members
from gazeadapt.calibration import Calibration
from gazeadapt.calibration.layers import record_activations
from gazeadapt.ensemble.checkpoint_ensemble import CheckpointEnsemble
from gazeadapt.errors import BatchError


class Pipeline(nn.Module):
    """The enhancer, the model and the calibration. Takes the model's arguments, and any features by keyword."""

    def __init__(
        self,
        model: nn.Module,
        enhancer: nn.Module | None,
        output_fn: OutputFn | None,
        binder: Binder,
        calibration: Calibration | None = None,
    ):
        super().__init__()
        self.enhancer, self.model, self.output_fn, self.calibration = enhancer, model, output_fn, calibration
        self.binder = replace(binder, feature_keys=() if calibration is None else calibration.feature_names)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.predict(*self.prepare(Inputs(args, kwargs)))[0]

    def prepare(self, inputs: Inputs) -> tuple[Inputs, Tensor | None]:
        """Return the model's arguments after the enhancer, and the features as one (N, F) matrix."""
        if not (names := self.binder.feature_keys):
            return apply_enhancer(self.enhancer, inputs), None
        arguments = self.binder.signature.get_named_arguments(inputs)
        if missing := [name for name in names if name not in arguments]:
            raise BatchError("The calibration needs features.", f"Call pipeline(..., {'=..., '.join(missing)}=...).")
        columns = [as_numbers(f"feature {name!r}", arguments[name]).unsqueeze(-1).flatten(1) for name in names]
        features = torch.cat([column.to(columns[0].device) for column in columns], 1)
        return apply_enhancer(self.enhancer, self.binder.remove_features(inputs)), features

    def predict(
        self, inputs: Inputs, features: Tensor | None, members: CheckpointEnsemble | None = None
    ) -> list[Tensor]:
        """Return the prediction for what `prepare` returned; with `members`, also their standard deviation."""
        outputs = None if members is None else members.outputs(inputs)
        if (calibration := self.calibration) is None:
            prediction = call_model(self.model, inputs, self.output_fn)
        else:
            prediction, activations = record_activations(self.model, inputs, self.output_fn, calibration.layers)
            prediction = calibration(prediction, features, activations)
            if outputs is not None:
                outputs = torch.stack([calibration(output, features, activations) for output in outputs])
        return [prediction] if outputs is None else [prediction, compute_std(reduce_members(outputs)[1])]

    def with_calibration(self, calibration: Calibration | None) -> "Pipeline":
        """Return another pipeline around the same enhancer and model."""
        return Pipeline(self.model, self.enhancer, self.output_fn, self.binder, calibration)

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, so that a sample's prediction never depends on its batch."""
        return super().train(False)
