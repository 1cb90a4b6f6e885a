"""Runs a network in eval mode, channels last, with each batch norm folded into its convolution or linear layer.

This intercepts the calls to torch's functions, so it works for any subclass and does not modify the model.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

FUSIBLE = (torch.conv1d, torch.conv2d, torch.conv3d, F.linear)
FoldedWeights = dict[tuple[int, int], tuple[Tensor, Tensor]]  # by the ids of the weight and the running mean


class FusedPair(NamedTuple):
    """The arguments of a convolution or linear layer, and of the batch norm that is the only consumer of its output."""

    weight: Tensor
    bias: Tensor | None
    mean: Tensor
    variance: Tensor
    eps: float
    scale: Tensor | None
    offset: Tensor | None


def to_channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _fold(pair: FusedPair, channels_last: bool) -> tuple[Tensor, Tensor]:
    weight, bias = fuse_conv_bn_weights(*pair)
    return to_channels_last(weight.detach()) if channels_last else weight.detach(), bias.detach()


class FusionMode(TorchFunctionMode):
    """Inside this mode, each pair runs as one layer. The model must call its layers as when it was traced."""

    def __init__(self, pairs: list[FusedPair], cache: FoldedWeights, channels_last: bool):
        super().__init__()
        self._channels_last = channels_last
        for pair in pairs:
            if (key := (id(pair.weight), id(pair.mean))) not in cache:
                cache[key] = _fold(pair, channels_last)
        self._mean_ids = {id(pair.mean) for pair in pairs}
        self._folded = {id(pair.weight): cache[id(pair.weight), id(pair.mean)] for pair in pairs}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in FUSIBLE and len(args) > 2:
            signal, weight, bias, *rest = args
            if func is torch.conv2d and self._channels_last:
                signal = to_channels_last(signal)
            args = (signal, *self._folded.get(id(weight), (weight, bias)), *rest)
        elif func is F.batch_norm and id(args[1]) in self._mean_ids:
            return args[0]
        return func(*args, **kwargs or {})
