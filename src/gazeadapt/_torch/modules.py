"""Clones of users' modules, and their weights, device and dtype."""

import copy
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gazeadapt._torch.closures import rebind_functions
from gazeadapt._torch.rng import seed_rngs
from gazeadapt.errors import ModelError

Device = torch.device | str | None
ModelOrFactory = nn.Module | Callable[[], nn.Module]


def unwrap_module(model: nn.Module) -> nn.Module:
    """Return the user's own module inside DataParallel, DistributedDataParallel and torch.compile."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_module(model.module)
    # Found by its child's name, because importing torch.compile's wrapper class takes seconds.
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrap_module(compiled)


class _DetachOnDeepcopy(TorchFunctionMode):
    """deepcopy rejects non-leaf tensors, which weight norm and cached activations leave on modules."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def list_tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def clone_module(model: nn.Module, device: Device = None, shared: Iterable[Tensor] = ()) -> nn.Module:
    """Return an unwrapped clone in eval mode that shares no tensor with `model`, except for those in `shared`."""
    model = _check_cloneable(model)
    copies: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    with torch.inference_mode(False):
        try:
            with _DetachOnDeepcopy():
                clone = copy.deepcopy(model, copies)
        except torch.OutOfMemoryError:
            raise
        except (TypeError, RuntimeError) as error:
            raise TypeError(
                f"gazeadapt works on a clone, and this {type(model).__name__} cannot be copied ({error}). "
                "Remove the open file, lock or connection from the module first."
            ) from error
        owned = map(id, chain(model.modules(), model.parameters(), model.buffers()))
        rebind_functions(clone, {key: copies[key] for key in owned if key in copies})
        clone.to(device=device)  # also for None, as it flattens a copied RNN's weights for cuDNN again
    for layer in clone.modules():
        if vars(layer).get("_metric_attributes"):  # Lightning's cache of its metrics, keyed by the originals' ids
            vars(layer)["_metric_attributes"] = None
    clone.eval()
    return clone


def _check_cloneable(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        hint = " For an adapter or an autoencoder, pass its .model." if hasattr(type(model), "model") else ""
        raise TypeError(
            f"Expected a torch.nn.Module; got {type(model).__name__}. Build the model and pass it, or read "
            f"files and state dicts with CheckpointEnsemble.from_checkpoints(model, checkpoints).{hint}"
        )
    model = unwrap_module(model)
    if type(model).__module__.startswith("torch.jit."):  # by name, because torch is removing that package
        raise TypeError("A TorchScript module cannot be adapted. Pass the Python module that it was made from.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ModelError(f"This {type(model).__name__} has lazy layers with no weights yet. Run one batch through it.")
    return model


def check_batch_independent(model: nn.Module) -> None:
    """Reject a model in eval mode that normalises by batch statistics, or updates its running statistics."""
    for name, layer in model.named_modules():
        has_statistics = getattr(layer, "running_mean", None) is not None
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and not has_statistics:
            cause, remedy = "has no running statistics", "Train it with track_running_stats=True, or use GroupNorm."
        elif has_statistics and layer.training and getattr(layer, "track_running_stats", False):
            cause, remedy = (
                "stays in train mode after eval()",
                "Call eval() on that layer, or fix the train() override.",
            )
        else:
            continue
        raise ModelError(f"The layer {name!r} {cause}, so a sample's prediction would depend on its batch. {remedy}")


def build_module(model: ModelOrFactory, seed: int = 0) -> nn.Module:
    """Return a clone of an instance, or of what a class or function returns under `seed`."""
    if isinstance(model, nn.Module) or not callable(model):
        return clone_module(model)
    with seed_rngs(seed):
        return clone_module(model())


def clone_layers(model: nn.Module, names: Iterable[str] = ()) -> nn.Module:
    """Return a clone with its own hooks, in which only the layers in `names` have their own parameters and buffers."""
    copied = {id(tensor) for name in names for tensor in list_tensors(model.get_submodule(name))}
    return clone_module(model, shared=(tensor for tensor in list_tensors(model) if id(tensor) not in copied))


def clone_as_float32(model: nn.Module) -> nn.Module:
    """Return a clone in at least float32: half precision would round a small update away."""
    clone = clone_module(model)
    return clone.float() if get_device_and_dtype(clone)[1].itemsize < 4 else clone


def clone_trainable(model: nn.Module, device: Device = None) -> nn.Module:
    """Return a clone in eval mode and at least float32 that Adam can train."""
    clone = clone_as_float32(model).to(device=device)
    for layer in clone.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False  # Adam takes dense gradients only
    return clone


def clone_frozen(model: nn.Module | None, device: Device) -> nn.Module | None:
    return None if model is None else clone_module(model, device).requires_grad_(False)


def clone_with_weights(model: nn.Module, state: dict[str, Tensor]) -> nn.Module:
    """Return a clone of `model` in which the entries of `state` replace its own."""
    set_weights(clone := clone_module(model), state)
    return clone


def enable_rnn_gradients(model: nn.Module) -> nn.Module:
    """cuDNN differentiates an RNN only in train mode, which without dropout gives the outputs of eval mode."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            layer.dropout, layer.training = 0.0, True
    return model


def get_device_and_dtype(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Return the device and the floating-point dtype in which `model` expects its inputs."""
    first = None
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.is_floating_point():
            if tensor.ndim > 1:  # a half-precision model may keep its norm layers in float32
                return tensor.device, tensor.dtype
            first = first or (tensor.device, tensor.dtype)
    return first or (torch.device("cpu"), torch.get_default_dtype())


def get_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors of the state dict. They share memory with the model."""
    return {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}


def set_weights(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Load a partial state dict."""
    complete = model.state_dict()
    complete.update(state)
    model.load_state_dict(complete)


def get_changed_weights(model: nn.Module, other: nn.Module) -> dict[str, Tensor]:
    """Return those tensors of `model` that `other` lacks, or holds with other values."""
    others = get_weights(other)
    return {
        name: value
        for name, value in get_weights(model).items()
        if name not in others or not (value.is_set_to(cast := others[name].to(value)) or torch.equal(value, cast))
    }


def check_tensor_state(model: nn.Module) -> None:
    """Reject a state dict with entries that a safetensors file cannot hold."""
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor | None):
            raise ModelError(
                f"{type(model).__name__}'s state dict holds a {type(value).__name__} under {name!r}, and only tensors "
                "are stored and read. Keep that state in a tensor, or load the checkpoints yourself and pass modules."
            )


def diff_state_dicts(expected: dict[str, Tensor], actual: dict[str, Tensor]) -> str:
    """Describe how the names and shapes of `actual` differ from `expected`; empty if they do not."""
    problems = {
        "missing": [name for name in expected if name not in actual],
        "unexpected": [name for name in actual if name not in expected],
        "wrong shape": [
            f"{name} is {tuple(actual[name].shape)}, not {tuple(value.shape)}"
            for name, value in expected.items()
            if name in actual and actual[name].shape != value.shape
        ],
    }
    return "; ".join(
        f"{kind}: {', '.join(names[:3])}" + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        for kind, names in problems.items()
        if names
    )
