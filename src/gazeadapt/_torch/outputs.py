"""Calls a model, and selects the prediction from its output."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gazeadapt._data.batches import Inputs
from gazeadapt._data.columns import describe_value
from gazeadapt._torch.modules import get_device_and_dtype
from gazeadapt.errors import BatchError, GazeAdaptError, ModelError, OutputError

OutputFn = Callable[[Any], Tensor]
MAX_PLAIN_WIDTH = 16  # a wider output that comes with a narrower one may be features or logits over bins
WRAP_MARGIN = 0.35  # in radians
_STACK_HINT = "A list or deque counts as a loader: join single samples with torch.stack, and pass a batch as a tuple."


def call_model(model: nn.Module, inputs: Inputs, output_fn: OutputFn | None = None) -> Tensor:
    """Return the model's prediction, with one row for each sample, in at least float32."""
    inputs = inputs.copy_to(*get_device_and_dtype(model))
    try:
        output = model(*inputs.args, **inputs.kwargs)
    except (RuntimeError, TypeError, IndexError, KeyError, AttributeError, ValueError, AssertionError) as error:
        if is_out_of_memory(error) or isinstance(error, GazeAdaptError):
            raise
        problem = f"{type(model).__name__} could not run on ({inputs}): {type(error).__name__}: {error}\n"
        raise ModelError(problem, _suggest_remedy(inputs), arguments=["input_fn"]) from error
    prediction = select_prediction(output) if output_fn is None else output_fn(output)
    if not isinstance(prediction, Tensor) or not prediction.is_floating_point():
        raise TypeError(
            f"Expected a floating-point prediction; got {describe_value(prediction)}. A classifier cannot be adapted. "
            "Pass output_fn to select a floating-point output, or to convert logits over bins to values."
        )
    row_count = inputs.row_count
    if row_count == 1 and prediction.shape[:1] != (1,):  # the model ends in squeeze()
        prediction = prediction[None]
    if prediction.shape[:1] != (row_count,):
        raise OutputError(
            f"The prediction is {describe_value(prediction)} for {row_count} samples, but needs one row for each.",
            f"Check that the inputs have a batch dimension, or select the prediction with output_fn. {_STACK_HINT}",
            arguments=["output_fn"],
        )
    return prediction.to(torch.promote_types(prediction.dtype, torch.float32))


def call_members(models: Iterable[nn.Module], inputs: Inputs, output_fn: OutputFn | None) -> Tensor:
    """Return every model's prediction, stacked along a new first dimension."""
    return torch.stack([call_model(model, inputs, output_fn) for model in models])


def select_prediction(output: Any) -> Any:
    """Return the first item of a tuple, or a mapping's `logits` or only entry, unless another could be meant."""
    if isinstance(output, Mapping):
        keys = [key for key, value in output.items() if key != "loss" and value is not None]
        chosen = "logits" if "logits" in keys else keys[0] if len(keys) == 1 else None
        if chosen is not None and not _is_ambiguous(output[chosen], [output[key] for key in keys if key != chosen]):
            return output[chosen]
        remedy = "Select one with output_fn=lambda output: output[key]."
    elif isinstance(output, list | tuple) and output:
        if not _is_ambiguous(first := select_prediction(output[0]), output[1:]):
            return first
        remedy = (
            "Select one with output_fn=lambda output: output[0], or join them with "
            "output_fn=lambda output: torch.column_stack(output)."
        )
    else:
        return getattr(output, "logits", output)
    raise OutputError(
        f"The model's output is {describe_value(output)}, so the prediction is ambiguous.",
        remedy,
        arguments=["output_fn"],
    )


def _is_ambiguous(candidate: Any, others: Iterable[Any]) -> bool:
    if not isinstance(candidate, Tensor):
        return False
    width = math.prod(candidate.shape[1:])
    return any(
        (other_width := math.prod(other.shape[1:])) == width or other_width <= MAX_PLAIN_WIDTH < width
        for other in others
        if isinstance(other, Tensor) and other.is_floating_point() and other.shape[:1] == candidate.shape[:1]
    )


def reduce_members(predictions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of (K, N, ...) predictions, and their deviations from it.

    A pair of angles in radians is averaged across the discontinuity at ±π where the members straddle it: all lie
    within `WRAP_MARGIN` of ±π in one column, and agree on a valid pitch in the other.
    """
    if predictions.shape[2:] != (2,) or len(predictions) == 1:
        return (mean := predictions.mean(0)), predictions - mean
    low, high, size = predictions.amin(0), predictions.amax(0), predictions.abs()
    is_pitch = (size.amax(0) <= math.pi / 2) & (high - low < WRAP_MARGIN)
    near_cut = (size.amin(0) > math.pi - WRAP_MARGIN) & (size.amax(0) < math.pi + 1e-3)
    wraps = near_cut & (low < 0) & (high > 0) & is_pitch.flip(-1)
    unwrapped = torch.where(wraps & (predictions < 0), predictions + math.tau, predictions)
    mean = unwrapped.mean(0)
    return torch.where(wraps & (mean > math.pi), mean - math.tau, mean), unwrapped - mean


def compute_std(deviations: Tensor) -> Tensor:
    """Return the standard deviation, with the divisor K - 1, from the (K, N, ...) deviations of `reduce_members`."""
    return (deviations.square().sum(0) / (len(deviations) - 1)).sqrt()


def flatten_predictions(parts: list[Tensor]) -> Tensor:
    """Join the (K, B, ...) predictions of K models for each batch into one (K, N, D) tensor."""
    # Predictions whose length varies, as a sequence's may, have no columns to align: each value gets a row.
    width = parts[0][0, 0].numel() if len({part.shape[2:] for part in parts}) == 1 else 1
    return torch.cat([part.reshape(len(part), -1, width) for part in parts], 1)


def compute_rms(values: Tensor) -> float:
    return float(values.double().square().mean().sqrt())


def is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError, which only its text identifies.
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def check_finite(prediction: Tensor, inputs: Inputs) -> Tensor:
    """Return the prediction, or raise an error that tells whether the inputs or the model made it non-finite."""
    if math.isfinite(prediction.detach().sum()) or prediction.isfinite().all():  # the sum is faster, but may overflow
        return prediction
    if any(not tensor.isfinite().all() for tensor in inputs.tensors()):
        raise BatchError(f"The inputs ({inputs}) contain NaN or infinite values. Drop or fill those samples.")
    raise OutputError(
        "The prediction is NaN or infinite although the inputs are finite. Check the weights for NaN, that the "
        "inputs are scaled as in training, and whether half precision overflows (try model.float())."
    )


def _suggest_remedy(inputs: Inputs) -> str:
    tensors = inputs.tensors()
    if any(tensor.dtype == torch.uint8 for tensor in tensors):
        scaling = "The input holds 0..255 integers. Scale them as in training, such as input_fn=lambda x: x / 255."
        return f"{scaling} {_STACK_HINT}"
    if inputs.args and isinstance(inputs.args[0], Mapping):
        return (
            "No key of the batch names a parameter of forward, so the model got the whole mapping. "
            "Select its input with input_fn=lambda batch: batch[key]."
        )
    device_hint = " If the model keeps tensors on the CPU, pass device='cpu'." * any(
        tensor.is_cuda for tensor in tensors
    )
    return f"Inputs must be shaped as in training, samples first; input_fn can prepare them. {_STACK_HINT}{device_hint}"
