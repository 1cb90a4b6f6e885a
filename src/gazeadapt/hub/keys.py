"""Finds a model's weights in a checkpoint, under whatever wrappers and prefixes they were saved."""

import copy
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor, nn

from gazeadapt._torch.modules import check_tensor_state, clone_module, diff_state_dicts, get_weights
from gazeadapt._torch.tensors import Tensors, select_by_prefix
from gazeadapt.errors import FileFormatError, LimitError
from gazeadapt.hub.checkpoint_io import MAX_NESTING

# The attributes of DataParallel, torch.compile, FSDP, activation checkpointing, Fabric and Opacus.
WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module", "_module")
# No prediction depends on these: batch norm's and AveragedModel's counters, and those of the THOP profiler.
COUNTERS = ("num_batches_tracked", "n_averaged", "total_ops", "total_params")
PROGRESS_KEY = re.compile(r"initted|((\w+_)?(epoch|step|iter|iteration|update)s?|(best|val)_\w+|loss|lr)")
MAX_PREFIX_DEPTH, MAX_PREFIXES = 10, 100


def match_weights(model: nn.Module, checkpoint: Any, origin: str) -> Tensors:
    """Return the checkpoint's tensors under the model's keys. A missing, extra or misshapen weight is an error.

    Args:
        model: The architecture. It is not modified.
        checkpoint: A state dict, or mappings that contain one.
        origin: Names the checkpoint in errors.
    """
    check_tensor_state(model)
    if isinstance(checkpoint, Mapping) and {"pytorch-lightning_version", "state_dict"} <= checkpoint.keys():
        checkpoint = checkpoint["state_dict"]  # Lightning loads no other set, such as `current_model_state`
    versions: dict[str, int] = {}
    own, saved = get_weights(model), dict(_flatten_tensors(checkpoint, versions))
    if not saved:
        raise FileFormatError(
            f"{origin} holds no state dict. A pickled or TorchScript model is not loaded, as that would run code.",
            "Save it with torch.save(model.state_dict(), path).",
        )
    saved = {plain: saved[key] for key, plain in _strip_wrappers(list(saved)).items()}
    matches, mismatches = {}, []
    for prefix, state in _iterate_candidates(_strip_wrappers(list(own)), saved, versions):
        weights = _run_load_hooks(model, _reconcile_keys(model, state))
        if problem := diff_state_dicts(own, weights):
            mismatches.append((len(own.keys() & weights.keys()), problem))
        else:
            matches[prefix] = weights
    if not matches:
        raise FileFormatError(
            f"{origin} does not fit {type(model).__name__} ({max(mismatches)[1]}).",
            "Pass the architecture that it was saved from. If its library renames weights as it saves, load it with "
            "that library and pass the module.",
        )
    first, *others = matches.values()
    if any(not torch.equal(first[key].cpu(), other[key].cpu()) for other in others for key in first):
        raise FileFormatError(
            f"{origin} holds several sets of weights that fit the model, under {sorted(matches)}.",
            "Pass one of those state dicts instead of the file.",
        )
    return first


def _flatten_tensors(value: Any, versions: dict[str, int], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor by its dotted path, and record each layer's version in `versions` by its key prefix."""
    if isinstance(value, Tensor) and path:
        yield ".".join(path), value
    elif isinstance(value, Mapping) and len(path) < MAX_NESTING:
        for layer, metadata in (getattr(value, "__dict__", {}).get("_metadata") or {}).items():
            if isinstance(version := metadata.get("version"), int):
                versions[_strip_key(".".join(filter(None, (*path, layer))) + ".").lstrip(".")] = version
        for key, item in value.items():
            yield from _flatten_tensors(item, versions, (*path, str(key)))


def _strip_key(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPERS)


def _strip_wrappers(keys: list[str]) -> dict[str, str]:
    plain = {key: _strip_key(key) for key in keys}
    return plain if len(set(plain.values())) == len(keys) else {key: key for key in keys}  # a layer named `module`


def _iterate_prefixes(key: str) -> Iterator[str]:
    prefix = ""
    for part in key.split(".", MAX_PREFIX_DEPTH):
        yield prefix
        if part.isdigit():  # a layer's index in a larger network, never a wrapper
            return
        prefix += f"{part}."


def _iterate_candidates(own: dict[str, str], saved: Tensors, versions: dict[str, int]) -> Iterator[tuple[str, Any]]:
    """Yield each prefix under which the model may have been saved, and the state dict there under the model's keys."""
    # The model may be the one with the prefix: a LightningModule around the network that was saved.
    for own_prefix in _iterate_prefixes(commonprefix(list(own.values()))):  # noqa: RUF071
        names = {plain.removeprefix(own_prefix): key for key, plain in own.items()}
        prefixes = {prefix for key in saved for prefix in _iterate_prefixes(key) if key[len(prefix) :] in names}
        if len(prefixes) > MAX_PREFIXES:
            raise LimitError(f"The checkpoint has the model's keys under over {MAX_PREFIXES} prefixes.")
        for prefix in sorted(prefixes) or _iterate_prefixes(next(iter(saved))):
            # The keys under the model's own prefix were tried one level up, together with any weights beside them.
            if own_prefix and prefix.split(".")[-2:] == own_prefix.split(".")[-2:]:
                continue
            selected = select_by_prefix(saved, prefix)
            state: Any = OrderedDict((names.get(key, own_prefix + key), value) for key, value in selected.items())
            state._metadata = {
                (own_prefix + layer.removeprefix(prefix)).removesuffix("."): {"version": version}
                for layer, version in versions.items()
                if layer.startswith(prefix)
            }
            yield prefix, state


def _reconcile_keys(model: nn.Module, state: Any) -> Any:
    """Add what a complete file may omit (counters, aliases of tied weights), and remove bookkeeping keys."""
    own = {key: value for key, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    tied = {id(own[key]): value for key, value in state.items() if key in own}
    buffers = dict(model.named_buffers())
    for key in own.keys() - state.keys():
        if id(own[key]) in tied or key.rpartition(".")[2] in COUNTERS:
            state[key] = tied.get(id(own[key]), own[key])
    for key in state.keys() - own.keys():
        value = state[key]
        is_counter = key.rpartition(".")[2] in COUNTERS or (value.numel() == 1 and PROGRESS_KEY.fullmatch(key))
        is_rng_state = value.dtype == torch.uint8 and "rng" in key
        # A buffer that the model now computes, such as `position_ids`, is redundant if it has the same values.
        is_buffer = key in buffers and buffers[key].shape == value.shape
        if is_counter or is_rng_state or (is_buffer and torch.equal(buffers[key], value.to(buffers[key]))):
            del state[key]
    return state


def _run_load_hooks(model: nn.Module, state: Any) -> Tensors:
    """Return the weights that `load_state_dict` makes of an older layout, or `state` if it needs or allows none."""
    own_metadata = getattr(model.state_dict(), "_metadata", {})
    is_current = all(own_metadata.get(name, saved).items() >= saved.items() for name, saved in state._metadata.items())
    if is_current and not diff_state_dicts(get_weights(model), state):
        return dict(state)
    trial = clone_module(model)
    if type(model).load_state_dict is not nn.Module.load_state_dict:  # an override may skip keys without an error
        for weight in filter(torch.is_floating_point, get_weights(trial).values()):
            weight.fill_(torch.nan)
    try:
        trial.load_state_dict(copy.copy(state))
    except (RuntimeError, LookupError, ValueError):
        return dict(state)  # the caller reports how it differs
    weights = get_weights(trial)
    return dict(state) if any(not value.is_meta and value.isnan().any() for value in weights.values()) else weights
