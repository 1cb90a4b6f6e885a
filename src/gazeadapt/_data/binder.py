"""Converts a loader's item, in any form, to a `Batch`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from torch import Tensor

from gazeadapt._data.batches import Batch, Inputs, Record, get_layout
from gazeadapt._data.columns import as_numbers, as_tensor, describe_value
from gazeadapt._data.labels import LabelFn, check_label, find_label_item, find_label_key
from gazeadapt._data.signature import Signature
from gazeadapt.errors import BatchError, LabelError

InputFn = Callable[[Any], Any]


class InputTransform:
    """An `input_fn` that is applied to the `Inputs` after they are bound, and may supply the `output_fn`."""

    @property
    def output_fn(self) -> Callable[[Any], Tensor] | None:
        return None

    def __call__(self, inputs: Any) -> Any:
        return inputs


@dataclass(frozen=True)
class Binder:
    """Makes a `Batch` from each item. `RuntimeOptions.create_binder` builds one for a model.

    Attributes:
        find_effective: Returns the name of the first extended call that the model accepts with another result.
        labels: Whether a batch gets a label. With "optional" and no `label_fn`, a missing one is None.
        feature_keys: Keys that each item must have, which are added to the inputs as keyword arguments.
        metadata_keys: Keys that are copied to the batch's metadata where an item has them.
    """

    signature: Signature
    find_effective: Callable[[Inputs, dict[str, Inputs]], str | None]
    input_fn: InputFn | None = None
    transform: InputTransform = field(default_factory=InputTransform)
    label_fn: LabelFn | None = None
    labels: Literal["ignored", "optional", "required"] = "ignored"
    feature_keys: tuple[str, ...] = ()
    metadata_keys: tuple[str, ...] = ()
    _unambiguous_layouts: set[str] = field(default_factory=set)

    @cached_property
    def passes_tensors(self) -> bool:
        """Whether a bare tensor is bound as it is, to the model's only input."""
        is_plain = self.input_fn is None and type(self.transform) is InputTransform and self.labels == "ignored"
        return is_plain and self.signature.input_count == 1 and not self.feature_keys

    def with_labels(self, label_fn: LabelFn | None, required: bool = True, metadata_keys: Sequence[str] = ()) -> Self:
        mode: Literal["optional", "required"] = "required" if required or label_fn else "optional"
        return replace(self, label_fn=label_fn, labels=mode, metadata_keys=tuple(metadata_keys))

    def __call__(self, item: Any) -> Batch:
        if type(item) is Tensor and self.passes_tensors and item.ndim:
            return Batch(Inputs((item.detach(),), {}))
        if isinstance(item, Batch | Inputs):
            return item if isinstance(item, Batch) else Batch(item)
        mapping = item if isinstance(item, Mapping) else {}
        # These are read first, because an input_fn may modify the item.
        metadata = {key: mapping[key] for key in self.metadata_keys if key in mapping}
        label = None if self.label_fn is None else self.label_fn(item)
        label_key = next((key for key, value in mapping.items() if value is label), None) if self.label_fn else None
        bound = self._bind(item, label)
        inputs = self._add_features(self.transform(_convert(bound)), item)
        if self.labels == "ignored":
            return Batch(inputs, None, metadata)
        if self.label_fn is None:
            label_key = find_label_key(mapping, bound.kwargs)
            label = mapping[label_key] if label_key else self._find_positional_label(item, bound)
        try:
            return Batch(inputs, check_label(label, item, len(inputs)), metadata, label_key)
        except LabelError:
            if self.labels == "required":
                raise
            return Batch(inputs, None, metadata, label_key)

    def check_single_batch(self, data: Any) -> None:
        """Reject a tuple of batches, as `tensor.split` returns: all but the first would be taken for labels."""
        if not isinstance(data, tuple) or self.input_fn is not None or self.signature.input_count > 1:
            return
        if len(data) > 1 and all(isinstance(item, Tensor | np.ndarray) and item.ndim for item in data):
            same_layout = len({(item.shape[1:], item.dtype) for item in data}) == 1
            if same_layout and (len(data) > 2 or len(data[0]) != len(data[-1]) or data[0].ndim > 2):
                raise BatchError(
                    f"A tuple is one batch of inputs and labels, but this looks like {len(data)} batches of "
                    f"{describe_value(data[0])}.",
                    "Pass list(data) if it is, or else the input alone, or select the input with input_fn.",
                )

    def remove_features(self, inputs: Inputs) -> Inputs:
        """Return the model's own arguments. A head pose may be both a feature and one of those."""
        unused = {key for key in self.feature_keys if not self.signature.accepts_keyword(key)}
        return Inputs(inputs.args, {key: value for key, value in inputs.kwargs.items() if key not in unused})

    def _bind(self, item: Any, label: Any) -> Inputs:
        explicit = self.input_fn is not None
        if self.input_fn is not None:
            item = self.input_fn(item)
        elif label is not None and isinstance(item, Mapping) and not isinstance(item, Record):
            item = {key: value for key, value in item.items() if value is not label}
        if isinstance(item, Mapping):
            return self.signature.bind_mapping(item, explicit)
        if not isinstance(item, list | tuple):
            return self.signature.bind_sequence([item])
        if explicit:
            return Inputs(tuple(item), {})
        inputs = self.signature.bind_sequence(item)
        for extra in item[max(1, len(inputs.args)) :]:
            if extra is not label and isinstance(extra, Tensor | np.ndarray) and extra.ndim:
                self._check_not_optional_input(inputs, extra)
        return inputs

    def _check_not_optional_input(self, inputs: Inputs, extra: Any) -> None:
        if not (extensions := self.signature.list_extensions(inputs, extra)) or not len(extra):
            return
        if (layout := get_layout(next(iter(extensions.values())).map_columns(as_tensor))) in self._unambiguous_layouts:
            return
        extensions = {name: self.transform(call.map_columns(as_tensor)) for name, call in extensions.items()}
        if name := self.find_effective(self.transform(_convert(inputs)), extensions):
            raise BatchError(
                f"The batch's {describe_value(extra)} item could be the model's optional input {name!r}, or a label.",
                "Select the inputs with input_fn, such as input_fn=lambda batch: batch[0], and a label with "
                "label_fn; or pass mappings.",
                arguments=["input_fn", "label_fn"],
            )
        self._unambiguous_layouts.add(layout)

    def _find_positional_label(self, item: Any, bound: Inputs) -> Any:
        if not isinstance(item, list | tuple):
            return None
        if self.input_fn is None:
            return find_label_item(item[max(1, len(bound.args)) :])
        # Among more than two items, nothing tells which of them the input_fn took.
        is_label = len(item) == 2 and not any(item[1] is value for value in (*bound.args, *bound.kwargs.values()))
        return item[1] if is_label else None

    def _add_features(self, inputs: Inputs, item: Any) -> Inputs:
        if not self.feature_keys:
            return inputs
        parts = item if isinstance(item, list | tuple) else [item]
        available = {key: value for part in parts[::-1] if isinstance(part, Mapping) for key, value in part.items()}
        features = {}
        for name in (name for name in self.feature_keys if name not in self.signature.get_named_arguments(inputs)):
            if name not in available:
                raise BatchError(
                    f"The calibration takes the feature {name!r}, and the batch {describe_value(item)} has no such "
                    "key.",
                    "Pass batches as mappings that hold it, or calibrate without it.",
                )
            features[name] = as_numbers(f"feature {name!r}", available[name])
            if len(features[name]) != len(inputs):
                raise BatchError(
                    f"The feature {name!r} must have {len(inputs)} rows, as its batch has; got "
                    f"{describe_value(available[name])}."
                )
        return Inputs(inputs.args, inputs.kwargs | features)


def _convert(bound: Inputs) -> Inputs:
    inputs = bound.map_columns(as_tensor)
    row_count = len(inputs)
    if any(len(column) != row_count for column in inputs.columns()):
        raise BatchError(
            f"The inputs ({inputs}) differ in their first dimension, which must index the samples.",
            "Select the inputs with input_fn, and keep what all samples share inside the model.",
            arguments=["input_fn"],
        )
    return inputs
