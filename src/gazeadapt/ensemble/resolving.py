"""Resolves whatever a user passes as a model: a module, a list of them, an ensemble or a reference model's name."""

from typing import Any

import torch
from torch import Tensor, nn

from gazeadapt._data.loaders import iterate_batches
from gazeadapt._torch.modules import build_module
from gazeadapt._torch.options import RuntimeOptions
from gazeadapt._torch.prediction import concatenate_results
from gazeadapt.ensemble.checkpoint_ensemble import CheckpointEnsemble, check_enhancer_not_required
from gazeadapt.errors import ArgumentError
from gazeadapt.models.predictor import OutputKind, Predictor


def resolve_module(model: Any, options: RuntimeOptions) -> nn.Module:
    """Return one private module in eval mode on `options.device`. Checkpoints are merged, and a factory is called."""
    if callable(model) and not isinstance(model, nn.Module):
        model = build_module(model, options.seed)
    ensemble = CheckpointEnsemble(model, **options.to_dict())
    return ensemble[0] if len(ensemble) == 1 else ensemble.merge()


def resolve_predictor(model: Any, **options: Any) -> Predictor:
    """Return `model` if it is a predictor, or else wrap it. `options` are `input_fn`, `output_fn` and `device`."""
    check_enhancer_not_required(model)
    options = {name: value for name, value in options.items() if value is not None}
    # A module's own `predict` may take anything, so a module is always called through `forward`.
    if isinstance(model, nn.Module) or not hasattr(model, "predict"):
        is_ready = isinstance(model, CheckpointEnsemble) and not options
        return model if is_ready else CheckpointEnsemble(model, **options, progress=False)
    if options:
        name = next(iter(options))
        raise ArgumentError(f"A {type(model).__name__} keeps its own {name}. Set it there.", arguments=[name])
    return model if isinstance(model, Predictor) else _PredictWrapper(model)


class _PredictWrapper:
    """A user's object whose `predict` takes the loader's items as they are."""

    output_kind: OutputKind = "unknown"

    def __init__(self, target: Any):
        self._target = target
        self.options = RuntimeOptions(lambda item: (tuple(item) if isinstance(item, list) else item,), progress=False)
        self.binder = self.options.create_binder(nn.Identity())

    @property
    def pipeline(self) -> nn.Module:
        raise TypeError(f"A {type(self._target).__name__} is not a torch.nn.Module. Pass the module that it runs.")

    def predict(self, data: Any) -> Tensor:
        items = (batch.inputs.args[0] for batch in iterate_batches(data, self.binder, progress=False))
        return concatenate_results([[torch.as_tensor(self._target.predict(item)).cpu()] for item in items])[0]
