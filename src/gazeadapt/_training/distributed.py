"""Data-parallel training under torchrun. The ranks split each batch, and take the step that one process would."""

import atexit
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

# One bucket, which is reduced last. Where ranks use different parameters, smaller buckets would interleave with the
# batch norms' collectives in a different order on each rank.
BUCKET_MB = 2**20


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> Self:
        """Join the process group of torchrun, if it started this process."""
        is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
        if is_launched and device.type == "cuda":
            torch.cuda.set_device(device)
        if is_launched and not distributed.is_initialized():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)
        if distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size())
        return cls()

    def broadcast[T](self, compute: Callable[[], T]) -> T:
        """Return, on every rank, what `compute` returns on rank 0."""
        values: list[Any] = [compute() if self.rank == 0 else None]
        if self.world_size > 1:
            distributed.broadcast_object_list(values)
        result: T = values[0]
        return result

    def is_equal_across_ranks(self, compute: Callable[[], object]) -> bool:
        values: list[object] = [None] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, compute())
        return all(value == values[0] for value in values)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def create_reducer(self, parameters: Sequence[Tensor]) -> nn.Module:
        """Return an identity on a loss. Its backward pass averages the gradients of `parameters` over the ranks."""
        identity = nn.Identity()
        if self.world_size == 1:
            return identity
        identity.trained = nn.ParameterList(parameters)
        return DistributedDataParallel(identity, find_unused_parameters=True, bucket_cap_mb=BUCKET_MB)


def synchronize_batch_norms(enabled: bool) -> AbstractContextManager[object]:
    """Return a context in which batch norms use the statistics of all ranks' samples."""
    return _GlobalBatchNorm() if enabled else nullcontext()


class _GlobalBatchNorm(TorchFunctionMode):
    """Unlike torch's SyncBatchNorm, this runs on a CPU too, and does not replace the user's layers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.batch_norm and kwargs["training"]:
            return _batch_norm(*args, **kwargs)
        return func(*args, **(kwargs or {}))


class _AllReduce(torch.autograd.Function):
    """The sum over all ranks, which is its own gradient."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _AllReduce.forward(context, gradients[0])


def _batch_norm(
    features: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    upcast = features.to(torch.promote_types(features.dtype, torch.float32))
    local_variance, local_mean = map(Tensor.double, torch.var_mean(upcast, (0, *range(2, upcast.ndim)), correction=0))
    moments = torch.stack([torch.ones_like(local_mean), local_mean, local_variance + local_mean**2])
    count, total, squares = _AllReduce.apply(moments * (features.numel() / features.shape[1]))
    mean = total / count
    variance = squares / count - mean**2
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    offset = (0 if bias is None else bias) - mean * scale
    shape = (-1, *[1] * (features.ndim - 2))
    return torch.addcmul(offset.to(upcast).view(shape), upcast, scale.to(upcast).view(shape)).to(features.dtype)
