"""Parses a pickle into plain containers. Nothing that it names is imported or called."""

import pickletools
from collections.abc import Iterable
from typing import Any

from gazeadapt.errors import LimitError

MAX_OPCODES, MAX_NAME_LENGTH = 5_000_000, 500
CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
SEQUENCES = ("EMPTY_LIST", "EMPTY_TUPLE", "EMPTY_SET", "LIST", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "FROZENSET")
# The opcodes that push their own argument: numbers, strings and bytes.
LITERALS = {op.name for op in pickletools.opcodes if op.arg and op.stack_after not in ([], [pickletools.anyobject])}


class PickledObject(dict[str, Any]):
    """A dict, a global, or the call of a global. Its items are those that the pickle assigns to it.

    Attributes:
        name: The qualified name of the global.
        args: The arguments of the call.
        state: What `__setstate__` would receive.
    """

    __slots__ = ("args", "name", "state")

    def __init__(self, name: str = "dict", args: Any = ()):
        self.name, self.args = name, args
        self.state: Any = None

    def set_items(self, pairs: Iterable[Any]) -> None:
        for key, value in pairs:
            # Only short strings are hashed: a nested tuple or colliding integers would take unbounded time.
            if (isinstance(key, str) and len(key) <= MAX_NAME_LENGTH) or (isinstance(key, int) and abs(key) < 2**63):
                self[str(key)] = value


class PickleParser:
    """A stack machine for pickle protocols 1 to 5, linear in time and memory. Tuples and sets become lists.

    Attributes:
        persistent_ids: Every persistent id so far. Each also appears in the result as itself.
        opcode_count: The number of opcodes so far, at most `MAX_OPCODES`.
    """

    def __init__(self) -> None:
        self.persistent_ids: list[Any] = []
        self.opcode_count = 0

    def parse(self, stream: Any) -> Any:
        """Return the next pickle in `stream`, whose `read(size)` must not allocate more than it returns."""
        frames: list[list[Any]] = [[]]  # one stack for each open MARK
        memo: dict[int, Any] = {}
        for opcode, argument, _ in pickletools.genops(stream):
            self.opcode_count += 1
            if self.opcode_count > MAX_OPCODES:
                raise LimitError(f"Its pickle has over {MAX_OPCODES:,} opcodes.")
            match opcode.name:
                case "MARK":
                    frames.append([])
                case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                    memo[len(memo) if argument is None else argument] = frames[-1][-1]
                case "BINGET" | "LONG_BINGET":
                    frames[-1].append(memo[argument])  # type: ignore[index]
                case name if name not in ("PROTO", "FRAME", "STOP"):
                    result = self._execute(name, argument, _pop_operands(opcode, frames))
                    frames[-1] += [result] * len(opcode.stack_after)
        return frames[-1].pop()

    def _execute(self, name: str, argument: Any, operands: list[Any]) -> Any:
        """Return what the opcode pushes."""
        match name:
            case _ if name in LITERALS or name in CONSTANTS:
                return CONSTANTS.get(name, argument)
            case "EMPTY_DICT":
                return PickledObject()
            case "GLOBAL":
                return PickledObject(argument[:MAX_NAME_LENGTH].replace(" ", "."))
            case "STACK_GLOBAL":
                return PickledObject(".".join(part[:MAX_NAME_LENGTH] for part in operands))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return _record_call(*operands[:2])
            case "SETITEM" | "SETITEMS":
                operands[0].set_items(zip(operands[1::2], operands[2::2], strict=True))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                if isinstance(operands[0], list):
                    operands[0].extend(operands[1:])
            case "BUILD":
                operands[0].state = operands[1]
            case "BINPERSID":
                self.persistent_ids.append(operands[0])
            case "POP" | "POP_MARK" | "DUP":
                pass
            case "OBJ" | "INST":  # Python 2's old-style classes
                return PickledObject("instance")
            case _ if name in SEQUENCES:
                return operands
            case _:
                raise ValueError(f"unsupported pickle opcode {name}")
        return operands[0] if operands else None


def _pop_operands(opcode: pickletools.OpcodeInfo, frames: list[list[Any]]) -> list[Any]:
    count, marked = len(opcode.stack_before), []
    if pickletools.markobject in opcode.stack_before:
        count, marked = opcode.stack_before.index(pickletools.markobject), frames.pop()
    return [frames[-1].pop() for _ in range(count)][::-1] + marked


def _record_call(function: Any, args: Any) -> PickledObject:
    call = PickledObject(getattr(function, "name", ""), args)  # before torch 1.6, a module's class is a persistent id
    if call.name == "collections.OrderedDict" and args:  # Python 2 passes the items as an argument
        call.set_items(args[0])
        args[0].clear()  # so that repeating the call cannot repeat the work
    return call
