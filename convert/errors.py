"""What can go wrong. A bad image is a result; everything else ends the run."""

import importlib
from types import ModuleType


class ConvertError(Exception):
    """A failure whose message tells the user its cause and what to do."""


class UsageError(ConvertError, ValueError):
    """Settings that cannot work, found before anything is read."""


class BadImageError(Exception):
    """One image cannot be converted. The message is the reason, as skipped.tsv gives it."""


def require(module: str, purpose: str, packages: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConvertError(
            f"{purpose} needs {module}, which did not load ({error}). "
            f"Install it with: pip install {packages}"
        ) from error
