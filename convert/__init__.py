"""Turn images into training datasets. Only `__version__` and `__all__`'s names are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from convert.errors import ConvertError
from convert.job import Job
from convert.report.result import Forecast, Result
from convert.version import VERSION

__version__ = VERSION
__all__ = [
    "Audit",
    "ConvertError",
    "Dataset",
    "Forecast",
    "Job",
    "Result",
    "Verification",
    "audit",
    "convert_imageset",
    "dry_run",
    "merge",
    "open_dataset",
    "verify",
]
# These import NumPy, which would slow `--help`, so they are loaded on first use.
_MODULES = {
    "Audit": "commands.audit.result",
    "audit": "commands.audit.api",
    "convert_imageset": "run.imageset",
    "dry_run": "commands.dry_run",
    "merge": "commands.merge.api",
    "Dataset": "dataset.training",
    "open_dataset": "dataset.training",
    "Verification": "commands.verify",
    "verify": "commands.verify",
}

if TYPE_CHECKING:
    from convert.commands.audit.api import audit
    from convert.commands.audit.result import Audit
    from convert.commands.dry_run import dry_run
    from convert.commands.merge.api import merge
    from convert.commands.verify import Verification, verify
    from convert.dataset.training import Dataset, open_dataset
    from convert.run.imageset import convert_imageset
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'convert' has no attribute {name!r}")
        return getattr(import_module(f"convert.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
