"""Rebinds the functions on a cloned module to the clone.

deepcopy shares functions, so a lambda, a hook or a wrapped `forward` would go on using the caller's own layers.
"""

from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

MAX_DEPTH = 3  # of functions that call functions


def rebind_functions(clone: nn.Module, copies: dict[int, Any]) -> None:
    """`copies` maps the id of each original layer and tensor to its copy."""
    for layer in clone.modules():
        _rebind_inside(vars(layer), copies, levels=1)  # hooks lie one level down


def _rebind_inside(container: Any, copies: dict[int, Any], levels: int) -> None:
    for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
        if isinstance(value, FunctionType):
            container[key] = _rebind(getattr(value, "_torchdynamo_orig_callable", value), copies, MAX_DEPTH)
        elif levels and isinstance(value, dict | list) and value:
            _rebind_inside(value, copies, levels - 1)
        elif levels and type(value) is tuple:
            _rebind_inside(items := list(value), copies, levels - 1)
            container[key] = tuple(items)


def _rebind(value: Any, copies: dict[int, Any], depth: int) -> Any:
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if not isinstance(value, FunctionType) or not depth:
        return copies.get(id(value), value)

    def rebind_values(values: dict[Any, Any]) -> dict[Any, Any]:
        return {key: new for key, old in values.items() if (new := _rebind(old, copies, depth - 1)) is not old}

    cells, defaults = dict(enumerate(value.__closure__ or ())), dict(enumerate(value.__defaults__ or ()))
    enclosed = {}
    for index, cell in cells.items():
        with suppress(ValueError):  # a variable that was never assigned
            enclosed[index] = cell.cell_contents
    new_cells, new_defaults = rebind_values(enclosed), rebind_values(defaults)
    new_globals = rebind_values({name: value.__globals__.get(name) for name in value.__code__.co_names})
    if not (new_cells or new_defaults or new_globals):
        return value
    function = FunctionType(
        value.__code__,
        value.__globals__ | new_globals,
        argdefs=tuple((defaults | new_defaults).values()),
        closure=tuple((cells | {index: CellType(new) for index, new in new_cells.items()}).values()),
    )
    function.__kwdefaults__ = value.__kwdefaults__
    vars(function).update(vars(value) | rebind_values(vars(value)))
    return function
