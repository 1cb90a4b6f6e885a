"""Finds the label in a loader's item, and compares a prediction with it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gazeadapt._data.columns import as_tensor, describe_value
from gazeadapt.errors import LabelError

LabelFn = Callable[[Any], Any]
# In order of precedence. Any other key may hold a person's id or a head pose.
_KEY_GROUPS = ({"label", "labels", "label_ids", "target", "targets", "y"}, {"gaze"}, {"point"})
LABEL_KEYS = frozenset[str]().union(*_KEY_GROUPS)


def find_label_key(item: Mapping[str, Any], input_keys: Collection[str]) -> str | None:
    """Return the key of the mapping's label, or None if there is none or more than one."""
    for group in _KEY_GROUPS:
        if keys := [key for key in item if key in group and key not in input_keys]:
            return keys[0] if len(keys) == 1 else None
    return None


def find_label_item(items: Sequence[Any]) -> Any:
    """Return the first of the items after the inputs, or None if a later one could be the label instead."""
    if not items or not isinstance(first := as_tensor(items[0]), Tensor):
        return items[0] if items else None
    for other in (as_tensor(item) for item in items[1:] if isinstance(item, Tensor | np.ndarray)):
        if not isinstance(other, Tensor):
            continue
        # A head pose has the shape of a gaze, and an integer column before a float one may be the samples' index.
        is_index = first.is_floating_point() and not other.is_floating_point()
        follows_index = other.is_floating_point() and not first.is_floating_point()
        if other.shape == first.shape or follows_index or (other.numel() == first.numel() and not is_index):
            return None
    return first


def check_label(label: Any, item: Any, row_count: int) -> Tensor:
    """Return the label that was found in `item` as a tensor with `row_count` rows."""
    if label is None:
        raise LabelError(
            f"Expected one label, but the batch {describe_value(item)} has none, or several candidates.",
            "Put it last, after the inputs, in a tuple or under the key 'label', or select it with label_fn. "
            "A bare list counts as a loader.",
            arguments=["label_fn"],
        )
    if not isinstance(tensor := as_tensor(label), Tensor) or tensor.shape[:1] != (row_count,):
        raise LabelError(
            f"The label is {describe_value(label)}, but must be a tensor with a row for each of {row_count} samples.",
            "Build it with label_fn; or if these are single samples, put them in a DataLoader.",
            arguments=["label_fn"],
        )
    return tensor


def match_label_shape(label: Tensor | None, prediction: Tensor) -> Tensor:
    """Return the label in the prediction's shape and dtype. Only dimensions of size 1 may differ."""
    if label is not None and label.shape == prediction.shape:
        return label.to(prediction)
    if label is None or label.squeeze().shape != prediction.squeeze().shape:
        raise LabelError(
            f"The prediction is {describe_value(prediction)} and the label {describe_value(label)}, but their "
            "shapes must agree.",
            "Change one with output_fn or label_fn.",
            arguments=["label_fn"],
        )
    return label.to(prediction).reshape(prediction.shape)


def compute_l1_loss(prediction: Tensor, label: Tensor | None) -> Tensor:
    return (prediction - match_label_shape(label, prediction)).abs().mean()
