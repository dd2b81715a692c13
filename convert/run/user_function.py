"""The function of --transform: finding it, packing it for the workers, and knowing it again."""

import contextlib
import functools
import importlib
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from convert import text
from convert.errors import ConvertError, UsageError

Function = Callable[[dict[str, Any]], Any]
_INSTALLED = re.compile(rf"/(site|dist)-packages/|^{re.escape(sysconfig.get_path('stdlib'))}/")
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")
_NO_BEHAVIOUR = ("__module__", "__doc__", "__firstlineno__", "__slotnames__")


def find(given: Function | str) -> Function:
    """MODULE is one that Python finds from the current folder, or the path of its file."""
    if not isinstance(given, str):
        return given
    name, _, attributes = given.rpartition(":")
    folder, name = (Path(name).parent, Path(name).stem) if name.endswith(".py") else ("", name)
    if (folder := os.path.abspath(os.path.expanduser(folder))) not in sys.path:
        sys.path.insert(0, folder)
    try:
        module = importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            where = f"{text.show(folder)}, or installed"
            raise UsageError(f"--transform: no module {name!r} is in {where}.") from None
        said = "".join(traceback.format_exception(error)).rstrip()
        raise ConvertError(f"--transform: importing {name} failed:\n{said}") from None
    with contextlib.suppress(AttributeError):
        if callable(function := functools.reduce(getattr, attributes.split("."), module)):
            return function
    raise UsageError(
        f"--transform: {text.show(module.__file__ or name)} has no function {attributes!r}."
    )


def packed(function: Function, for_cluster: bool) -> bytes:
    """Other machines lack the user's own modules, so for them those go along."""
    import cloudpickle

    own = {sys.modules[name] for name in _Walk(function).modules} if for_cluster else set()
    with contextlib.ExitStack() as stack:
        for module in own:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(function))
        except Exception as error:
            raise UsageError(
                f"--transform cannot be sent to the workers: {error}. Create that object inside "
                "the function, or in a cached one that it calls."
            ) from None


def identity(function: Function) -> str:
    """Its name and a checksum, which another process finds again."""
    name = getattr(function, "__name__", type(function).__name__)
    return f"{name} (checksum {_Walk(function).checksum})"


class _Walk:
    """Through the user's own code, and the values that it uses. Comments and line numbers do not
    count. A library's object counts as it prints, since its insides may differ with each start."""

    def __init__(self, function: Function) -> None:
        self._home = str(function.__module__) if isinstance(function, FunctionType) else None
        """Its own code counts even if it is installed."""
        self._open = set[int]()
        self._done: dict[int, tuple[Any, str]] = {}
        self.modules = set[str]()
        """Those on the way that are not installed."""
        self.checksum = self._of(function)

    def _of(self, value: Any) -> str:
        if id(value) in self._open:
            return "again"
        if id(value) not in self._done:
            self._open.add(id(value))
            parts = "\0".join([type(value).__name__, *self._parts(value)])
            self._open.remove(id(value))
            self._done[id(value)] = value, xxhash.xxh3_64_hexdigest(parts.encode(errors="replace"))
        return self._done[id(value)][1]

    def _parts(self, value: Any) -> Iterator[str]:
        if isinstance(value, set | frozenset):
            yield from sorted(map(self._of, value))
        elif isinstance(value, dict):
            yield from sorted(self._of(key) + self._of(own) for key, own in value.items())
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield f"{value.dtype} {value.shape} {xxhash.xxh3_64_hexdigest(value.tobytes())}"
        elif (inner := self._inside(value)) is not None:
            yield from map(self._of, inner)
        elif isinstance(value, ModuleType | FunctionType):
            yield value.__name__
        else:
            yield ascii(value) if isinstance(value, str | bytes) else _ADDRESS.sub("", repr(value))

    def _inside(self, value: Any) -> list[Any] | None:
        match value:
            case list() | tuple():
                return list(value)
            case CodeType():
                return [value.co_code, value.co_consts, value.co_names]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case MethodType():
                return [value.__func__, value.__self__]
            case FunctionType() if self._is_own(value.__module__):
                return [value.__code__, value.__defaults__, value.__kwdefaults__, self._used(value)]
            case type() if self._is_own(value.__module__):
                own = {k: v for k, v in vars(value).items() if k not in _NO_BEHAVIOUR}
                return [value.__bases__, own]
            case property():
                return [value.fget]
            case _ if callable(value) and hasattr(value, "__wrapped__"):
                return [value.__wrapped__]
            case _ if self._is_own(type(value).__module__):
                return [type(value), getattr(value, "__dict__", None) or object.__getstate__(value)]
        return None

    def _used(self, function: FunctionType) -> list[Any]:
        """The variables from outside it, also those that it takes from the user's other modules."""
        names, used = _names(function.__code__), list[Any]()
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has no value yet.
                used.append(cell.cell_contents)
        used += [function.__globals__[name] for name in names if name in function.__globals__]
        modules = [m for m in used if isinstance(m, ModuleType) and self._is_own(m.__name__)]
        return used + [vars(own)[name] for own in modules for name in names if name in vars(own)]

    def _is_own(self, module: str | None) -> bool:
        name = str(module)
        file = getattr(sys.modules.get(name), "__file__", "")
        if name.partition(".")[0] != "convert" and file and not _INSTALLED.search(file):
            self.modules.add(name)
        return name in (*self.modules, self._home, "__main__")


def _names(code: CodeType) -> list[str]:
    inner = (_names(own) for own in code.co_consts if isinstance(own, CodeType))
    return sorted({*code.co_names, *(name for names in inner for name in names)})
