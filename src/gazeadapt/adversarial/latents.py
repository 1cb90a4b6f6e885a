"""Reads the latent out of a regressor while it runs."""

import difflib
import threading
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from gazeadapt._data.batches import Inputs
from gazeadapt._data.columns import describe_value
from gazeadapt._torch.outputs import OutputFn, call_model
from gazeadapt._torch.sites import has_channels_last
from gazeadapt.errors import ArgumentError, ModelError
from gazeadapt.models import Estimator
from gazeadapt.models.networks import LATENT_LAYER

MAX_FLATTENED_WIDTH = 8192
MAX_LISTED_LAYERS = 40


def resolve_feature_layer(model: nn.Module, name: object) -> str:
    """Return `name` if `model` has that layer. A reference model has a default."""
    names = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
    if name is None and isinstance(model, Estimator):
        name = next((path for path in (f"network.{LATENT_LAYER}", "network.global_pool") if path in names), None)
    if isinstance(name, str) and name in names:
        return name
    close = difflib.get_close_matches(str(name), names) if name is not None else []
    raise ArgumentError(
        f"feature_layer must name the layer of {type(model).__name__} whose output holds its features, usually the "
        f"last before its head; got {name!r}.",
        f"{f'Did you mean one of {close}? ' * bool(close)}"
        f"{'Its layers end in' if len(names) > MAX_LISTED_LAYERS else 'Its layers are'} {names[-MAX_LISTED_LAYERS:]}.",
        arguments=["feature_layer"],
    )


def encode(model: nn.Module, layer: str, inputs: Inputs, output_fn: OutputFn | None) -> tuple[Tensor, Tensor]:
    """Return the prediction and the (N, width) latent. A layer that runs twice, as for two eyes, gives both outputs."""
    outputs: list[Any] = []
    caller = threading.get_ident()

    def record_output(_: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() != caller:  # the hook is on a layer that all threads share
            return
        first = output[0] if isinstance(output, tuple) else getattr(output, "last_hidden_state", output)
        outputs.append(first.clone() if isinstance(first, Tensor) else first)  # the next layer may work in place

    with model.get_submodule(layer).register_forward_hook(record_output):
        prediction = call_model(model, inputs, output_fn)
    if not outputs or not all(isinstance(item, Tensor) and item.shape[:1] == (len(inputs),) for item in outputs):
        raise ModelError(
            f"The layer {layer!r} {f'gave {describe_value(outputs)}' if outputs else 'did not run'}; expected a tensor "
            f"with a row for each of {len(inputs)} samples.",
            "Name another one as feature_layer.",
        )
    return prediction, torch.cat([_pool_features(output, model, layer) for output in outputs], 1).float()


def _pool_features(features: Tensor, model: nn.Module, layer: str) -> Tensor:
    """Flatten the features. Maps and long sequences are averaged over their positions."""
    if features.ndim < 3 or (features.ndim == 3 and features[0].numel() <= MAX_FLATTENED_WIDTH):
        return features.reshape(len(features), -1)
    producer = _find_last_weighted_layer(model, layer)
    channels_last = isinstance(producer, nn.Linear | nn.LayerNorm) and has_channels_last(producer, features)
    return features.flatten(1, -2).mean(1) if channels_last else features.flatten(2).mean(2)


def _find_last_weighted_layer(model: nn.Module, layer: str) -> Any:
    """Search inside `layer`, and then before it."""
    last = [*model.get_submodule(layer).modules()][-1]
    before = takewhile(lambda module: module is not last, model.modules())
    return next(
        (module for module in [last, *[*before][::-1]] if isinstance(getattr(module, "weight", None), Tensor)), None
    )


def find_main_input(inputs: Inputs) -> Tensor | None:
    """Return the input to reconstruct: the largest float or uint8 one. Token ids have no metric."""
    continuous = [tensor for tensor in inputs.tensors() if tensor.is_floating_point() or tensor.dtype == torch.uint8]
    return max(continuous, key=Tensor.numel, default=None)
