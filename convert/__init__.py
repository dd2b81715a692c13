"""Turn images into training datasets. Only the names in `__all__` are public."""

from convert._api import convert_imageset, merge
from convert.errors import ConvertError
from convert.job import Job
from convert.report.result import Result

__all__ = ["ConvertError", "Job", "Result", "convert_imageset", "merge"]
