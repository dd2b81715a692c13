"""Turn images into training datasets. Only the names in `__all__` are public."""

from convert._api import convert_imageset, dry_run, merge
from convert.errors import ConvertError
from convert.job import Job
from convert.report.result import Forecast, Result

__all__ = ["ConvertError", "Forecast", "Job", "Result", "convert_imageset", "dry_run", "merge"]
