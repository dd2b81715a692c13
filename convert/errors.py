"""What can go wrong. A bad image is a result, a warning goes to `log`, and the rest is fatal."""

import errno
import importlib
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from convert import text
from convert.system import resources

PROCESS_LIMIT = "the limit on processes and threads is reached (ulimit -u, or a cgroup's pids.max)"
_NO_THREAD = "can't start new thread"
_warnings = ContextVar[list[str] | None]("warnings", default=None)
_is_sure = ContextVar("is_sure", default=False)
_is_silenced = ContextVar("is_silenced", default=False)


class _Log(logging.LoggerAdapter):  # type: ignore[type-arg]
    """The `convert` logger is the caller's to configure, and all threads share it. So a call's
    warnings are collected, or dropped, before they reach it."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if _is_silenced.get():
            return
        message = text.without_secrets(str(msg) % args if args else str(msg))
        if level == logging.WARNING and (warnings := _warnings.get()) is not None:
            warnings.append(message)
        self.logger.log(level, message, stacklevel=2, **kwargs)


log = _Log(logging.getLogger("convert"))


class ConvertError(Exception):
    """A failure whose message tells the user its cause and what to do."""

    def __init__(self, message: str = "") -> None:
        super().__init__(text.without_secrets(message))


class UsageError(ConvertError, ValueError):
    """Settings that cannot work, found before anything is read."""


class ChangedLabelsError(ConvertError):
    """A job that appends has stopped, and would go on with `relabel`."""


class DamageError(ConvertError):
    """Stored data is missing, or is not what was written."""


class TakenError(ConvertError):
    """The work is finished and kept, but something else has its place."""


class BusyError(ConvertError):
    """Another run is writing the same output."""


class StorageError(ConvertError):
    """A store refused a request, or kept failing. That says nothing of the data."""


class AccessError(StorageError):
    """The credentials do not allow a request."""


class BadImageError(Exception):
    """One image cannot be converted. The message is the reason, as skipped.tsv gives it."""


class DroppedError(BadImageError):
    """An image is left out, as the user asked. That is no fault, so no limit on skips counts it."""

    def __init__(self, option: str, reason: str) -> None:
        super().__init__(reason)
        self.option = option


def explain(error: BaseException) -> str:
    """A library's or the system's failure in words, without a full stop."""
    first = error.args[0] if error.args else ""
    message = getattr(error, "strerror", None) or (
        text.show(first) if isinstance(first, bytes) else str(error)
    )
    if _NO_THREAD in message:  # The system does not say which of the two it was.
        or_memory = f", or it is out of memory{memory_limit()}" if memory_limit() else ""
        return f"cannot start a thread: {PROCESS_LIMIT}{or_memory}"
    lacks_memory = os.strerror(errno.ENOMEM) in message
    if isinstance(error, MemoryError) or lacks_memory:
        return (f"{message}: " if lacks_memory else "") + f"out of memory{memory_limit()}"
    return message.removesuffix(".")


def memory_limit() -> str:
    """Words to follow "out of memory", where a limit of this process may be the cause."""
    limit = resources.address_space()
    return f", under a limit of {text.size(limit)} (ulimit -v or -d)" if limit < sys.maxsize else ""


@contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextmanager
def ignoring_damage(*also: type[Exception]) -> Iterator[None]:
    """Suppress a ConvertError, but for a fault of the store, which says nothing of the data."""
    suppressed: tuple[type[Exception], ...] = ConvertError, *also
    try:
        yield
    except StorageError:
        raise
    except suppressed:
        pass


def doubt(error: str | Exception) -> None:
    """Stop at a source that can be read, but likely not as its author meant."""
    if not _is_sure.get():
        raise ConvertError(error) if isinstance(error, str) else error


def without_doubts() -> AbstractContextManager[bool]:
    """For work that has begun, and that a stop would only throw away."""
    return _set(_is_sure, True)


def silenced() -> AbstractContextManager[bool]:
    """Drop the warnings of a read that is only a check, or that will be repeated."""
    return _set(_is_silenced, True)


def collected() -> AbstractContextManager[list[str]]:
    """The warnings that this thread logs meanwhile, and those of the threads that work for it."""
    return _set(_warnings, [])


@contextmanager
def explained() -> Iterator[None]:
    """Turn any system error that is still unhandled into a ConvertError."""
    try:
        yield
    except (OSError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and _NO_THREAD not in str(error):
            raise
        path = getattr(error, "filename", None)
        where = f"{text.show(path)}: " if isinstance(path, str | bytes | os.PathLike) else ""
        failure = ConvertError(f"{where}{explain(error)}.")
        failure.__notes__ = getattr(error, "__notes__", [])
        raise failure from error


def install_hint(extra: str, packages: str) -> str:
    """The name convert on PyPI is another project's, so its extras are found in a checkout."""
    return f"Install it with: pip install {packages} (or, in a checkout: pip install '.[{extra}]')"


def require(module: str, purpose: str, packages: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConvertError(
            f"{purpose} needs {module}, which did not load ({error}). "
            + install_hint(extra, packages)
        ) from error
