"""Selects the layers whose inputs a calibration uses, and records those inputs without modifying the model."""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gazeadapt._data.batches import Inputs
from gazeadapt._torch.outputs import OutputFn, call_model
from gazeadapt.calibration.samples import MAX_LINEAR_WIDTH, standardize

LAYER_COUNT = 4
MAX_LAYER_WEIGHTS = 4096  # a feature map is pooled to the finest grid that needs no more weights
GRID_SIZES = (4, 2)
MAX_IMAGE_CHANNELS = 4
MAX_COMPONENTS = 256
PRIVATE_ATTRIBUTES = ("_modules", "_forward_pre_hooks")  # of a shallow copy

Layers = Mapping[str, int]  # each layer's name, and the size of the square grid that its input is pooled to


def select_layers(model: nn.Module, inputs: Inputs, output_fn: OutputFn | None, label_width: int) -> Layers:
    """Return up to `LAYER_COUNT` layers, evenly spaced in execution order and ending with the last.

    A candidate is a linear layer that takes a vector for each sample, or a 2-D convolution. Sequences are left out,
    because their padding depends on the batch, and so is the model's own input.
    """
    if label_width > MAX_LINEAR_WIDTH:
        return {}
    shapes, other_shapes = (_trace_shapes(model, inputs.take([0] * count), output_fn) for count in (2, 3))
    names = [name for name, shape in shapes.items() if shape[0] <= MAX_LAYER_WEIGHTS and name in other_shapes]
    layers = {}
    for step in range(1, LAYER_COUNT + 1 if names else 0):
        name = names[math.ceil(len(names) * step / LAYER_COUNT) - 1]
        channels, *sides = shapes[name]
        limit = min(min(sides, default=1), math.sqrt(MAX_LAYER_WEIGHTS / channels / max(label_width, 2)))
        layers[name] = next((size for size in GRID_SIZES if size <= limit), 1)
    return layers


def record_activations(
    model: nn.Module, inputs: Inputs, output_fn: OutputFn | None, layers: Layers
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the model's prediction, and the pooled input of each of `layers` that ran, as a matrix."""
    activations: dict[str, Tensor] = {}

    def record(name: str, value: Tensor) -> None:
        pooled = F.adaptive_avg_pool2d(value, layers[name]) if value.ndim == 4 else value.clone()
        activations[name] = pooled.flatten(1)

    copies = _copy_with_hooks(model, list(layers), record)
    prediction = call_model(copies.get(model, model), inputs, output_fn)
    for module, copy in copies.items():  # keep what `forward` stored on a copy
        vars(module).update({key: value for key, value in vars(copy).items() if key not in PRIVATE_ATTRIBUTES})
    return prediction, activations


def compress_activations(activations: Tensor, widths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return `scores` and `basis`, where `scores = activations @ basis` has at most `MAX_COMPONENTS` columns.

    The layers, of the given `widths`, contribute equal variances. Up to that many samples, nothing is lost.
    """
    if not widths:
        return activations.double(), torch.empty(0, 0, dtype=torch.float64)
    rows = activations[:: math.ceil(len(activations) / MAX_COMPONENTS)].double()
    rows = (rows - rows.mean(0)) * (standardize(rows)[1] > 0)
    factors = torch.cat([(1 / part.norm()).nan_to_num(0, 0).expand(part.shape[1]) for part in rows.split([*widths], 1)])
    basis = factors[:, None] * torch.linalg.qr((rows * factors).T).Q
    return torch.cat([part.double() @ basis for part in activations.split(MAX_COMPONENTS)]), basis


def _trace_shapes(model: nn.Module, inputs: Inputs, output_fn: OutputFn | None) -> dict[str, torch.Size]:
    """Return the shape of one sample's input to each candidate layer, in execution order."""
    candidates = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
    shapes: dict[str, torch.Size] = {}

    def record(name: str, value: Tensor) -> None:
        shapes.pop(name, None)  # a layer that runs twice is recorded at its last call
        if isinstance(candidates[name], nn.Conv2d):
            is_candidate = value.ndim == 4 and value.shape[1] > MAX_IMAGE_CHANNELS
        else:
            is_candidate = value.ndim == 2 and not any(_has_same_values(value, raw) for raw in inputs.tensors())
        if is_candidate and len(value) == len(inputs):
            shapes[name] = value.shape[1:]

    call_model(_copy_with_hooks(model, list(candidates), record).get(model, model), inputs, output_fn)
    return shapes


def _has_same_values(first: Tensor, second: Tensor) -> bool:
    return first.numel() == second.numel() and torch.equal(first.flatten(), second.flatten().to(first))


def _copy_with_hooks(
    model: nn.Module, names: Sequence[str], record: Callable[[str, Tensor], None]
) -> dict[nn.Module, nn.Module]:
    """Return a shallow copy of each module on the paths to the named layers. Those call `record` with their input.

    The copies share the weights and take microseconds, so each call has its own, and other threads see no hook.
    """
    copies: dict[nn.Module, nn.Module] = {}

    def get_copy(module: Any) -> nn.Module:
        if module not in copies:
            copies[module] = object.__new__(type(module))  # copy.copy is slower, and parametrized modules reject it
            vars(copies[module]).update(vars(module), _modules=dict(module._modules))
        return copies[module]

    def call_record(name: str, layer: nn.Module, args: tuple[Any, ...]) -> None:
        if args:
            record(name, args[0])

    for name in names:
        module = model
        for key in filter(None, name.split(".")):
            parent, module = get_copy(module), getattr(module, key)
            parent._modules[key] = get_copy(module)
        get_copy(module)._forward_pre_hooks = OrderedDict({-1: partial(call_record, name)} | module._forward_pre_hooks)
    return copies
