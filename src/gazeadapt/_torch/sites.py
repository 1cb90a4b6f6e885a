"""Sites: the layers at which channel statistics are measured, and into whose weights a correction folds."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gazeadapt._data.batches import Inputs
from gazeadapt._torch.moments import Affine
from gazeadapt._torch.outputs import OutputFn, call_model, check_finite, compute_rms

BatchNorm = nn.modules.batchnorm._BatchNorm
InstanceNorm = nn.modules.instancenorm._InstanceNorm
Norm = nn.GroupNorm | nn.LayerNorm | InstanceNorm
Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d
Visitor = Callable[[str, Tensor], Tensor]

FOLD_TOLERANCE = 1e-2  # a GPU may convolve in TF32
MAX_CHANNELS = 4096  # a wider input is a flattened image
MAX_EARLY_DEPTH = 6  # a ResNet's stem and first stage, and the entry of its second
MAX_SHALLOW_DEPTH = 12  # a deeper branch amplifies what a correction of its early sites leaves
MIDDLE_FRACTION = 0.6  # of a deep branch; the statistics after that follow the labels


@dataclass(frozen=True)
class Site:
    """One measured layer.

    Attributes:
        axis: The channel axis of the measured activation: 1, or -1 for channels last.
        is_signal: Whether a sample has several positions there, as an image has, and a table's row has not.
        is_foldable: Whether `fold_affine` is exact and effective on the layer, and changes no frozen parameter.
        depth: The number of sites, without inner layer norms, on the longest path to this one. A root has depth 0.
        roots: The names of the roots from which it is reached.
        branch_depth: The number of sites on the longest path through its branch.
        is_head: Whether it is a last linear layer, after the sites of an image or a signal.
    """

    name: str
    axis: int
    is_signal: bool
    is_foldable: bool
    depth: int
    roots: frozenset[str]
    call_count: int = 1
    branch_depth: int = 1
    is_head: bool = False

    @property
    def is_early(self) -> bool:
        return not self.is_head and self.depth < min(MAX_EARLY_DEPTH, max(1, round(self.branch_depth / 3)))

    @property
    def is_middle(self) -> bool:
        is_deep = self.is_signal and self.branch_depth > MAX_SHALLOW_DEPTH
        return is_deep and not self.is_early and self.depth < MIDDLE_FRACTION * self.branch_depth


def get_running_moments(layer: nn.Module) -> Tensor | None:
    """Return the (2, channels) running mean and variance of any layer that keeps them, in float64 on the CPU."""
    mean, variance = getattr(layer, "running_mean", None), getattr(layer, "running_var", None)
    if isinstance(mean, Tensor) and isinstance(variance, Tensor):
        return torch.stack([mean.detach().flatten(), variance.detach().flatten()]).cpu().double()
    return None


def is_measured_at_input(layer: nn.Module) -> bool:
    """Running statistics and linear layers take a correction of their input; other layers, one of their output."""
    return isinstance(layer, nn.Linear) or getattr(layer, "running_var", None) is not None


def has_channels_last(layer: nn.Linear | nn.LayerNorm, activation: Tensor) -> bool:
    # ConvNeXt's LayerNorm2d is a LayerNorm that takes its channels first.
    return not type(layer).__name__.endswith("2d") and activation.shape[-1] == len(layer.weight)


def list_candidate_layers(model: nn.Module) -> list[str]:
    """Return the names of the layers that could be sites."""
    tracked = {name: layer for name, layer in model.named_modules() if getattr(layer, "running_var", None) is not None}
    # A convolution is mostly followed by a batch norm, which would measure the same activation again.
    has_batch_norms = any(not isinstance(layer, nn.BatchNorm1d) for layer in tracked.values())
    types = nn.Linear | Norm if has_batch_norms else nn.Linear | Norm | Convolution
    return [
        name
        for name, layer in model.named_modules()
        if name in tracked or (isinstance(layer, types) and layer.bias is not None and layer.bias.ndim == 1)
    ]


def project_to_outputs(head: nn.Module, inputs: Tensor) -> Tensor:
    """Return a head's outputs without its bias, for (..., channels) inputs in float64 on the CPU."""
    return inputs @ head.get_parameter("weight").detach().cpu().double().T


@contextmanager
def visit_layers(model: nn.Module, names: Iterable[str], visit: Visitor) -> Iterator[None]:
    """Replace each named layer's measured activation with what `visit` returns for it."""

    def visit_input(name: str, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (visit(name, args[0]), *args[1:]) if args and isinstance(args[0], Tensor) else args

    def visit_output(name: str, layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return visit(name, output) if isinstance(output, Tensor) else output

    with ExitStack() as hooks:
        for name in names:
            if is_measured_at_input(layer := model.get_submodule(name)):
                hooks.enter_context(layer.register_forward_pre_hook(partial(visit_input, name)))
            else:
                hooks.enter_context(layer.register_forward_hook(partial(visit_output, name)))
        yield


@torch.no_grad()
def fold_affine(layer: Any, affine: Affine) -> None:
    """Change the layer's tensors so that it acts as if `affine` had been applied to its measured activation."""
    if (running := get_running_moments(layer)) is not None:
        eps = getattr(layer, "eps", 0.0)
        mean, variance = affine.invert().transform_moments(running[0], running[1] + eps)
        layer.running_mean.copy_(mean.view_as(layer.running_mean))
        layer.running_var.copy_((variance - eps).clamp_min(0).view_as(layer.running_var))
        return
    weight, bias, scale = layer.weight.cpu().double(), layer.bias.cpu().double(), affine.scale
    if isinstance(layer, nn.Linear):
        weight, bias = weight * scale, bias + weight @ affine.offset
    else:
        weight, bias = weight * scale.view(-1, *[1] * (weight.ndim - 1)), bias * scale + affine.offset
    layer.weight.copy_(weight)
    layer.bias.copy_(bias)


def recover_affine(source: Any, folded: Any) -> Affine:
    """Return the correction that `fold_affine` wrote into `folded`, or else the nearest by least squares."""
    before, after = get_running_moments(source), get_running_moments(folded)
    if before is not None and after is not None:
        eps = getattr(source, "eps", 0.0) + torch.finfo(torch.float32).tiny
        scale = ((before[1] + eps) / (after[1] + eps)).sqrt()
        return Affine(scale, before[0] - scale * after[0])
    weight, new_weight, bias, new_bias = (
        tensor.detach().cpu().double() for tensor in (source.weight, folded.weight, source.bias, folded.bias)
    )
    rows, new_rows = (
        tensor.T if isinstance(source, nn.Linear) else tensor.reshape(len(tensor), -1)
        for tensor in (weight, new_weight)
    )
    scale = ((rows * new_rows).sum(1) / rows.square().sum(1)).nan_to_num(1)
    if isinstance(source, nn.Linear):
        return Affine(scale, torch.linalg.pinv(weight) @ (new_bias - bias))
    return Affine(scale, new_bias - scale * bias)


@torch.no_grad()
def trace_sites(model: nn.Module, names: Collection[str], batch: Inputs, output_fn: OutputFn | None) -> dict[str, Site]:
    """Run two samples of `batch`, and return the sites among the named layers, in the order of their first call.

    If any site sees an image or a signal, only those and the heads count: a side input has no sensor to correct.
    """
    probe = batch.take_first(2)
    tracer = _SiteTracer(model, probe)
    with visit_layers(model, names, tracer.visit), ExitStack() as hooks:
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(tracer.record_call, name)))
        with tracer:
            prediction = call_model(model, probe, output_fn)
    check_finite(prediction, probe)
    sites = [site for site in tracer.sites.values() if site.is_signal] or list(tracer.sites.values())
    depths = {site.roots: site.depth + 1 for site in sorted(sites, key=lambda site: site.depth)}
    sites += tracer.list_heads()
    return {
        site.name: replace(
            site,
            is_foldable=site.is_foldable and _is_foldable(model.get_submodule(site.name), tracer.arguments[site.name]),
            branch_depth=max((depth for roots, depth in depths.items() if roots >= site.roots), default=1),
        )
        for site in sites
    }


class _SiteTracer(TorchFunctionMode):
    """Tags every tensor that depends on a measured input with the count of sites before it, and with their roots."""

    def __init__(self, model: nn.Module, probe: Inputs):
        super().__init__()
        inputs = [tensor for tensor in probe.tensors() if tensor.is_floating_point() or tensor.ndim > 2]
        self._model, self._sample_count = model, len(probe)
        self._has_signal = any(tensor.ndim > 2 for tensor in inputs)
        self._tags = WeakIdKeyDictionary()
        for tensor in inputs:
            self._tags[tensor] = (0, frozenset())
        self.sites: dict[str, Site] = {}
        self.arguments: dict[str, tuple[Any, ...]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        operands = _list_tensors([args, list((kwargs or {}).values())])
        if tags := [self._tags[tensor] for tensor in operands if tensor in self._tags]:
            tag = max(depth for depth, _ in tags), frozenset().union(*(roots for _, roots in tags))
            for tensor in _list_tensors(args[0] if func is Tensor.__setitem__ else result):
                self._tags[tensor] = tag
        return result

    def list_heads(self) -> list[Site]:
        """Return the last site if it is a linear layer after a signal, and the others that take the same input."""
        sites = list(self.sites.values())
        if not any(site.is_signal for site in sites) or sites[-1].is_signal or not sites[-1].depth:
            return []
        pointer = self.arguments[sites[-1].name][0].data_ptr()
        return [
            replace(site, is_head=True)
            for site in sites
            if isinstance(self._model.get_submodule(site.name), nn.Linear)
            and not site.is_signal
            and self.arguments[site.name][0].data_ptr() == pointer
        ]

    def record_call(self, name: str, layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self.arguments.setdefault(name, args)

    def visit(self, name: str, activation: Tensor) -> Tensor:
        if activation not in self._tags or activation.is_nested or activation.ndim < 2:
            return activation
        depth, roots = self._tags[activation]
        if name in self.sites:
            self.sites[name] = replace(self.sites[name], call_count=self.sites[name].call_count + 1)
        elif site := self._create_site(name, activation, depth, roots):
            self.sites[name] = site
        else:
            return activation
        alias = activation.view_as(activation)  # a shortcut that bypasses the layer keeps the earlier tag
        if self.sites[name].is_foldable and (self.sites[name].is_signal or not self._has_signal):
            self._tags[alias] = depth + 1, roots or self.sites[name].roots
        return alias

    def _create_site(self, name: str, activation: Tensor, depth: int, roots: frozenset[str]) -> Site | None:
        layer = self._model.get_submodule(name)
        is_linear, is_layer_norm = isinstance(layer, nn.Linear), isinstance(layer, nn.LayerNorm)
        axis = -1 if is_linear or (isinstance(layer, nn.LayerNorm) and has_channels_last(layer, activation)) else 1
        channel_count = activation.shape[axis]
        is_signal = activation.numel() > len(activation) * channel_count
        if len(activation) % self._sample_count or channel_count > MAX_CHANNELS:
            return None
        if is_linear and is_signal and depth > 0:
            return None
        if (is_linear or is_layer_norm) and is_signal and not self._has_signal:  # a transformer over a table's columns
            return None
        is_foldable = not (is_layer_norm and is_signal and depth > 0)  # a correction there misses the residual path
        return Site(name, axis, is_signal, is_foldable, depth, roots or frozenset([name]))


def _list_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _list_tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _is_foldable(layer: Any, args: tuple[Any, ...]) -> bool:
    """Try a fold on a copy, because a subclass may standardise its weights or end in an activation."""
    if isinstance(layer, BatchNorm):
        return True
    running = get_running_moments(layer)
    tensors = (layer.weight, layer.bias) if running is None else ()
    if not args or not all(isinstance(tensor, nn.Parameter) and tensor.requires_grad for tensor in tensors):
        return False
    if running is not None:
        channel_count = running.shape[1]
    else:
        channel_count = layer.in_features if isinstance(layer, nn.Linear) else len(layer.bias)
    ones, folded = torch.ones(channel_count, dtype=torch.float64), copy.deepcopy(layer)
    fold_affine(folded, Affine(0.5 * ones, -ones))
    if is_measured_at_input(layer):
        expected = layer.forward(0.5 * args[0] - 1, *args[1:])
    else:
        expected = 0.5 * layer.forward(*args) - 1
    return compute_rms(folded.forward(*args) - expected) <= FOLD_TOLERANCE * (1 + compute_rms(expected))
