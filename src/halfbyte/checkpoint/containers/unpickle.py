"""Reads the data in a pickle without running it.

Python's own unpickler is not safe even with `find_class` overridden: a few bytes can make it
allocate gigabytes or hash a tuple for ever. This one knows only the opcodes that build plain
data, calls only the functions that it is handed, and charges all work to a budget.
"""

import pickletools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_MOST_STEPS = 3_000_000  # two vocabularies of 256,000 tokens take half of this
_DEEPEST = 32

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}


class MalformedPickleError(Exception):
    """The bytes are not a pickle of plain data of a sensible size."""


class ForbiddenGlobalError(Exception):
    """The pickle refers to code. The message is its dotted name."""


class _Namespace(dict[Any, Any]):
    """Stands for `argparse.Namespace`."""


def unpickle(data: bytes, allowed: Mapping[str, object], persistent: Callable[[Any], Any]) -> Any:
    """Returns the pickled value as a tree, with no cycles or shared containers.

    `allowed` gives what stands for each dotted name, besides OrderedDict and Namespace, which
    become dicts, and set. `persistent` resolves references to data outside the pickle.
    """
    machine = _Machine(allowed, persistent, budget=min(_MOST_STEPS, 1000 + 8 * len(data)))
    try:
        for opcode, argument, _ in pickletools.genops(data):
            machine.run(opcode.name, argument)
        (value,) = machine.stack
        return machine.copy_tree(value, depth=0)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, Warning) as error:
        raise MalformedPickleError(str(error)[:100]) from error


class _Machine:
    def __init__(
        self, allowed: Mapping[str, object], persistent: Callable[[Any], Any], budget: int
    ) -> None:
        self.stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._persistent = persistent
        self._budget = budget
        self._globals = {
            "argparse.Namespace": lambda: _Namespace(),
            "collections.OrderedDict": dict,
            "builtins.set": self._set,
            "__builtin__.set": self._set,
            **allowed,
        }

    def run(self, opcode: str, argument: Any) -> None:
        self._spend(1)
        stack = self.stack
        match opcode:
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case _ if opcode in _EMPTY:
                stack.append(_EMPTY[opcode]())
            case "MARK":
                self._outer_stacks.append(stack)
                self.stack = []
            case "TUPLE" | "APPENDS" | "SETITEMS" | "ADDITEMS":
                self.stack = self._outer_stacks.pop()
                self._collect(opcode, stack)
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(opcode[-1]))))
            case "APPEND":
                self._collect("APPENDS", self._pop(1))
            case "SETITEM":
                self._collect("SETITEMS", self._pop(2))
            case "GLOBAL":
                stack.append(self._find(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(self._find(*self._pop(2)))
            case "REDUCE" | "NEWOBJ":  # only what `_find` gave out can be callable
                function, arguments = self._pop(2)
                self._spend(len(arguments))
                stack.append(function(*arguments))
            case "BUILD":  # an OrderedDict's attributes only version its modules
                state = stack.pop()
                if isinstance(stack[-1], _Namespace):
                    self._spend(len(state))
                    stack[-1].update(state.items())
            case "BINPERSID":
                stack.append(self._persistent(stack.pop()))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise MalformedPickleError(f"it uses the opcode {opcode}")

    def copy_tree(self, value: Any, depth: int) -> Any:
        """Unshares containers, so that no caller can be led round a cycle or an exponential."""
        if depth > _DEEPEST:
            raise MalformedPickleError("it nests too deeply")
        if isinstance(value, dict):
            self._spend(len(value))
            return {key: self.copy_tree(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple | set):
            self._spend(len(value))
            return type(value)(self.copy_tree(item, depth + 1) for item in value)
        if isinstance(value, str | bytes):
            self._spend(len(value) // 64)
        return value

    def _collect(self, opcode: str, items: list[Any]) -> None:
        if opcode == "TUPLE":
            self.stack.append(tuple(items))
        elif opcode == "APPENDS":
            self.stack[-1].extend(items)
        elif opcode == "ADDITEMS":
            set.update(self.stack[-1], self._keys(items))
        else:
            dict.update(self.stack[-1], zip(self._keys(items[::2]), items[1::2], strict=True))

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _find(self, module: object, name: object) -> object:
        if not isinstance(module, str) or not isinstance(name, str):
            raise MalformedPickleError("it names a function by something other than text")
        dotted = f"{module[:100]}.{name[:100]}"
        if dotted not in self._globals:
            raise ForbiddenGlobalError(dotted)
        return self._globals[dotted]

    def _set(self, items: Iterable[Any] = ()) -> set[Any]:
        return set(self._keys(items))

    def _keys(self, keys: Iterable[Any]) -> Iterable[Any]:
        """Lets through only what is cheap to hash and cannot be made to collide."""
        for key in keys:
            small_integer = isinstance(key, int) and abs(key) < 1 << 60
            if not (small_integer or key is None or isinstance(key, str)):
                raise MalformedPickleError(f"it has a key of type {type(key).__name__}")
            self._spend(1 + len(key) // 64 if isinstance(key, str) else 1)
            yield key

    def _spend(self, steps: int) -> None:
        self._budget -= steps
        if self._budget < 0:
            raise MalformedPickleError("it unfolds into far more data than a checkpoint holds")
