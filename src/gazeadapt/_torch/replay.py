"""Records the torch calls of a function, and replays them without the Python code between them.

Each value that Python read from a tensor or a global variable becomes a guard, which the replay checks.
"""

import dis
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from operator import getitem
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Their Python code depends only on its arguments and on the modules' attributes.
TRUSTED_PACKAGES = {"torch", "torchvision", "timm", "gazeadapt", "math"}
STORE_OPCODES = {dis.opmap[name] for name in ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL")}
GUARD_TYPES = (int, str, torch.Size, torch.dtype, torch.device, torch.layout, type(None))
CONSTANT_TYPES = (*GUARD_TYPES, float, list, tuple, slice, type(...), torch.memory_format)
# The inputs' signature determines their results.
STATIC_QUERIES = {Tensor.dim, Tensor.is_floating_point, torch.promote_types}
STATIC_QUERIES |= {getattr(Tensor, name).__get__ for name in ("ndim", "dtype", "device")}
CONVERSIONS = (Tensor.to, Tensor.contiguous)  # without effect if they return their operand


@dataclass(slots=True)
class _Call:
    """`operands`, `result` and `released` index the program's values."""

    function: Callable[..., Any]
    operands: list[int]
    result: int
    is_guard: bool
    released: list[int] = field(default_factory=list)


class Program:
    """Recorded calls, for inputs with the recorded shapes, strides, dtypes and devices."""

    def __init__(self, calls: list[_Call], constants: list[Any], input_count: int):
        self._calls, self._constants = calls, constants[input_count:]
        last_uses = {index: call for call in calls for index in call.operands}
        for index, call in last_uses.items():
            if constants[index] is None:
                call.released.append(index)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """Return the function's results, or None if a guard fails."""
        values: list[Any] = [*tensors, *self._constants]
        for call in self._calls:
            result = call.function(*[values[index] for index in call.operands])
            if not call.is_guard:
                values[call.result] = result
            elif result != values[call.result]:
                return None
            for index in call.released:
                values[index] = None
        results: list[Tensor] = values[self._calls[-1].result]
        return results


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor], weights: Iterable[Tensor]):
        super().__init__()
        self.calls: list[_Call] = []
        self.constants: list[Any] = [None] * len(inputs)  # None where the value is computed
        # Each entry holds its value, so that the id is not reused.
        self._computed: dict[int, tuple[int, Any]] = {id(value): (index, value) for index, value in enumerate(inputs)}
        self.is_replayable = len(self._computed) == len(inputs)
        self._weight_ids = set(map(id, weights))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        self.is_replayable &= not is_autocast_enabled()
        is_weight_query = isinstance(result, GUARD_TYPES) and len(args) == 1 and id(args[0]) in self._weight_ids
        if not (is_weight_query or func in STATIC_QUERIES or (func in CONVERSIONS and result is args[0])):
            self._add_result(func, args, kwargs, result)
        return result

    def _add_result(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        is_guard = isinstance(result, GUARD_TYPES)
        index = self.add_call(function, args, kwargs, is_guard, result if is_guard else None)
        if isinstance(result, Tensor | list | tuple) and not is_guard:
            self._computed[id(result)] = index, result
            if not isinstance(result, Tensor):
                self._add_result(len, [result], {}, len(result))
                for position, item in enumerate(result):
                    self._add_result(getitem, [result, position], {}, item)
                del self._computed[id(result)]  # Python may modify a list
        elif not is_guard:  # such as a float or an array, which differs on each call
            self.is_replayable = False

    def add_call(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], is_guard: bool = False, expected: Any = None
    ) -> int:
        """Append a call, and return the index of its result."""
        if not all(isinstance(value, (*GUARD_TYPES, float)) for value in kwargs.values()):
            function, args = partial(_call_with_keywords, function, list(kwargs)), [*args, *kwargs.values()]
        elif kwargs:
            function = partial(function, **kwargs)
        operands = list(map(self._add_operand, args))
        self.calls.append(_Call(function, operands, len(self.constants), is_guard))
        self.constants.append(expected)
        return len(self.constants) - 1

    def _add_operand(self, value: Any) -> int:
        if id(value) in self._computed:
            return self._computed[id(value)][0]
        if isinstance(value, list | tuple) and not all(isinstance(item, GUARD_TYPES) for item in value):
            return self.add_call(_pack_list if isinstance(value, list) else _pack_tuple, value, {})
        if isinstance(value, slice) and any(isinstance(end, Tensor) for end in (value.start, value.stop, value.step)):
            return self.add_call(slice, (value.start, value.stop, value.step), {})
        # Any other tensor may be state from an earlier call, or come from code that was not recorded.
        self.is_replayable &= id(value) in self._weight_ids or isinstance(value, CONSTANT_TYPES)
        self.constants.append(value.copy() if type(value) is list else value)
        return len(self.constants) - 1

    def inspect_frame(self, frame: FrameType, event: str, _: Any) -> None:
        """A profile function. The user's code must store nothing, and read no mutable object outside the model."""
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if event != "call" or package in TRUSTED_PACKAGES or package in sys.stdlib_module_names:
            return
        code = frame.f_code
        self.is_replayable &= set(code.co_freevars) <= {"__class__"} and STORE_OPCODES.isdisjoint(code.co_code[::2])
        self.is_replayable &= isinstance(frame.f_locals.get("self"), nn.Module | None)
        for name in {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}:
            value = frame.f_globals.get(name)
            origin = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
            if isinstance(value, int | float | str | FunctionType | None):
                self.add_call(frame.f_globals.get, [name], {}, is_guard=True, expected=value)
            elif isinstance(value, Tensor) or str(origin).partition(".")[0] not in TRUSTED_PACKAGES:
                self.is_replayable = False


def _call_with_keywords(function: Callable[..., Any], names: list[str], *values: Any) -> Any:
    return function(*values[: -len(names)], **dict(zip(names, values[-len(names) :], strict=True)))


def _pack_list(*items: Any) -> list[Any]:
    return list(items)


def _pack_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def is_autocast_enabled() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def has_class_state(root: object) -> bool:
    """Return True if `root` holds an object whose own class has a data attribute, which a clone would share."""
    pending, visited = [root], set()
    while pending:
        if id(value := pending.pop()) in visited or isinstance(value, Tensor | FunctionType):
            continue
        visited.add(id(value))
        if isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] not in TRUSTED_PACKAGES:
                return True
        elif isinstance(value, type):
            package = value.__module__.partition(".")[0]
            if package not in TRUSTED_PACKAGES and package not in sys.stdlib_module_names:
                attributes = (item for name, item in vars(value).items() if not name.startswith("__"))
                if not all(hasattr(item, "__get__") for item in attributes):  # methods and properties are descriptors
                    return True
            pending += value.__bases__
        else:
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
            pending += [type(value), *items, *getattr(value, "__dict__", {}).values()]
    return False


def record_program(
    function: Callable[..., list[Tensor]], inputs: Sequence[Tensor], weights: Iterable[Tensor]
) -> tuple[list[Tensor], Program | None]:
    """Return `function(*inputs)`, and a program if it can be replayed. It may read `weights`, which must not change."""
    recorder, rng_state = _Recorder(inputs, weights), torch.get_rng_state()
    with ExitStack() as stack:
        stack.callback(sys.setprofile, sys.getprofile())
        sys.setprofile(recorder.inspect_frame)
        with recorder:
            results = function(*inputs)
    recorder.add_call(_pack_list, results, {})
    is_replayable = recorder.is_replayable and rng_state.equal(torch.get_rng_state())
    return results, Program(recorder.calls, recorder.constants, len(inputs)) if is_replayable else None
