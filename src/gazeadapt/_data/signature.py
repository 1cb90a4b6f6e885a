"""Matches the items or keys of a batch to the parameters of a model's `forward`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from gazeadapt._data.batches import Inputs, Record
from gazeadapt._data.columns import describe_value
from gazeadapt._data.labels import LABEL_KEYS
from gazeadapt.errors import BatchError

HEAD_PARAMETERS = ("head", "pose", "head_pose")


class Signature:
    """The parameters of one model's `forward`.

    Attributes:
        input_count: How many items of a tuple are inputs.
    """

    def __init__(self, model: nn.Module):
        parameters = inspect.signature(model.forward).parameters.values()
        named = [
            parameter
            for parameter in parameters
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        self._names = [parameter.name for parameter in named]
        self._positional = [parameter.name for parameter in named if parameter.kind is not parameter.KEYWORD_ONLY]
        self._required = [parameter.name for parameter in named if parameter.default is parameter.empty]
        self._has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self.input_count = max(1, len(self._required))
        optional = (parameter for parameter in named[self.input_count :] if parameter.name not in LABEL_KEYS)
        self._optional_inputs = [parameter.name for parameter in optional if _may_take_tensor(parameter)]
        self._var_positional = next(
            (parameter.name for parameter in parameters if parameter.kind is parameter.VAR_POSITIONAL), None
        )

    def list_extensions(self, inputs: Inputs, extra: Any) -> dict[str, Inputs]:
        """Return, by the name of each optional parameter that could take `extra`, the call that passes it there."""
        names = (name for name in self._optional_inputs if name not in inputs.kwargs)
        extensions = {name: Inputs(inputs.args, inputs.kwargs | {name: extra}) for name in names}
        if self._var_positional and len(inputs.args) >= len(self._positional):
            extensions[self._var_positional] = Inputs((*inputs.args, extra), inputs.kwargs)
        return extensions

    def accepts_keyword(self, name: str) -> bool:
        """Return True if a batch's key of this name goes to the model as a keyword argument."""
        return name in self._names or (not self._names and self._has_var_keyword)

    def get_named_arguments(self, inputs: Inputs) -> dict[str, Any]:
        """Return the arguments that have a name, in the order of the parameters and then as passed."""
        arguments = dict(zip(self._names, inputs.args, strict=False)) | inputs.kwargs
        return {name: arguments[name] for name in self._names if name in arguments} | arguments

    def normalize(self, inputs: Inputs) -> Inputs:
        """Return the same call in canonical form: positional as far as possible, then by sorted keyword."""
        args, kwargs = list(inputs.args), dict(sorted(inputs.kwargs.items()))
        while len(args) < len(self._positional) and self._positional[len(args)] in kwargs:
            args.append(kwargs.pop(self._positional[len(args)]))
        return Inputs(tuple(args), kwargs)

    def bind_sequence(self, items: Sequence[Any]) -> Inputs:
        first = items[0] if items else None
        if isinstance(first, Mapping) and (self.input_count == 1 or set(self._required) <= set(first)):
            return self.bind_mapping(first)
        if len(items) < self.input_count:
            raise BatchError(
                f"The model's forward needs {self.input_count} inputs ({', '.join(self._required)}), but the batch "
                f"is {describe_value(items)}.",
                "Pass them as a tuple or a mapping, or build them with input_fn.",
                arguments=["input_fn"],
            )
        return Inputs(tuple(items[: self.input_count]), {})

    def bind_mapping(self, batch: Mapping[str, Any], explicit: bool = False) -> Inputs:
        """Bind by key. Label keys are withheld unless the mapping is `explicit`, as an `input_fn`'s result is."""
        if isinstance(batch, Record):
            return self._bind_record(batch)
        # forward(x, y) may mean two inputs, but a required `labels` is always a label.
        inputs_by_name = set(self._required) - {"label", "labels"}
        offered = {k: v for k, v in batch.items() if explicit or k in inputs_by_name or k not in LABEL_KEYS}
        matched = {key: value for key, value in offered.items() if key in self._names}
        missing = [name for name in self._required if name not in matched]
        if matched and not missing:
            return Inputs((), offered if self._has_var_keyword and explicit else matched)
        if not self._names and self._has_var_keyword:
            return Inputs((), offered)
        if len(self._required) <= 1:
            return Inputs((offered,), {})
        raise BatchError(
            f"The model's forward needs {missing}, but the batch has the keys {list(batch)}, and labels are never "
            "passed.",
            "Rename the keys, or build the inputs with input_fn.",
            arguments=["input_fn"],
        )

    def _bind_record(self, batch: Record) -> Inputs:
        heads = {name: batch["head"] for name in self._names[1:] if name in HEAD_PARAMETERS and "head" in batch}
        if missing := [name for name in self._required[1:] if name not in heads]:
            raise BatchError(
                f"The model's forward needs {missing} after the image, but the samples have the keys {list(batch)}. "
                f"A head pose goes to a parameter named one of {HEAD_PARAMETERS}.",
                "Build other inputs with input_fn.",
                arguments=["input_fn"],
            )
        return Inputs((batch["image"],), heads)


def _may_take_tensor(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.default, Tensor | None) or "Tensor" in str(parameter.annotation)
