"""Turn images into training datasets. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING

from convert._api import convert_imageset, dry_run, merge
from convert.errors import ConvertError
from convert.job import Job
from convert.report.result import Forecast, Result

__all__ = [
    "ConvertError",
    "Dataset",
    "Forecast",
    "Job",
    "Result",
    "convert_imageset",
    "dry_run",
    "merge",
    "open_dataset",
]

if TYPE_CHECKING:
    from convert.dataset.records import Dataset, open_dataset
else:

    def __getattr__(name: str) -> object:
        """These bring NumPy with them, which `--help` has no time for."""
        if name not in ("Dataset", "open_dataset"):
            raise AttributeError(f"module 'convert' has no attribute {name!r}")
        from convert.dataset import records

        return getattr(records, name)

    def __dir__() -> list[str]:
        return __all__
