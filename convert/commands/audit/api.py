"""`convert.audit`, for callers in Python."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from convert import text
from convert.commands.audit import SOURCE_OPTIONS, drop_list, findings, inputs, output
from convert.commands.audit.result import Audit, make_result
from convert.errors import UsageError, collected, explained, log
from convert.job import OPTIONS
from convert.paths import PathLike, any_path
from convert.report.report_files import write_in_place
from convert.system import process, resources


@explained()
def audit(
    path: PathLike | Sequence[PathLike],
    list_file: PathLike | None = None,
    *,
    report: PathLike | None = None,
    workers: int | None = None,
    **options: Any,
) -> Audit:
    """Find the copies in a dataset, a folder or an archive, in several, or in a ROOT with its LIST.

    `options` are those of a Job that say how to read LIST, such as `split_column`. `report` names
    a page to write. A leak is a result. Raises ConvertError if the input cannot be read.
    """
    given = path if isinstance(path, list | tuple) else [path]
    paths = [any_path("ROOT", one) for one in given]
    if not paths or (len(paths) > 1 and list_file is not None):
        raise UsageError(f"path has {len(paths)} paths. Give one, or several without list_file.")
    if unknown := sorted(options.keys() - SOURCE_OPTIONS):
        raise UsageError(f"audit has no option {unknown[0]}. Give {text.either(SOURCE_OPTIONS)}.")
    options = {name: value for name, value in options.items() if value is not None}
    workers = OPTIONS["workers"].checked("workers", workers) or resources.usable_cores()
    work = partial(_audit, paths, list_file, options, inputs.prepare_report(report), workers)
    # The audit forks, which is unsafe beside the caller's threads, and it turns off OpenCV's.
    result, warnings = process.call(work)
    for warning in warnings:
        log.warning(warning)
    return result


def _audit(
    paths: Sequence[PathLike],
    list_file: PathLike | None,
    options: Mapping[str, Any],
    report: Path | None,
    workers: int,
) -> tuple[Audit, list[str]]:
    with collected() as warnings, inputs.opened(paths, list_file, options) as collection:
        inputs.check_outputs(collection, report, None)
        found = findings.examine(collection, workers, show_progress=False)
        if report:
            write_in_place(report, output.as_page(found).encode())
        return make_result(found, drop_list.names_to_drop(found)), warnings
