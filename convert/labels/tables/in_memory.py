"""A LIST that is a DataFrame, an Arrow table or a list of dicts. Each reads as its file would."""

import io
import os
from collections.abc import Mapping
from typing import Any

from convert.errors import ConvertError, explain, require
from convert.labels.tables.table import Table
from convert.labels.tables.typed import json_table, parquet_table

ORIGIN = "LIST"


def table_of(given: Any) -> Table:
    if isinstance(given, list | tuple):
        return json_table(list(map(_record, enumerate(given, 1))), ORIGIN, "row")
    arrow, parquet = (
        require(name, "a table as LIST", "pyarrow", "parquet")
        for name in ("pyarrow", "pyarrow.parquet")
    )
    try:
        if hasattr(given, "assign"):  # pandas, whose columns may hold paths.
            frame = given.rename(columns=str)
            plain = {
                title: frame[title].map(_plain) for title in frame if frame.dtypes[title] == "O"
            }
            table = arrow.table(frame.assign(**plain))
            table = table.select([n for n in table.column_names if "__index_level_" not in n])
        else:
            table = arrow.table(given)
        parquet.write_table(table, file := io.BytesIO())
    except (arrow.ArrowException, TypeError, ValueError) as error:
        causes = "; ".join(map(str, error.args)) or explain(error)
        raise ConvertError(f"{ORIGIN} is no table that Arrow can hold: {causes}.") from None
    return parquet_table(file, ORIGIN)


def _record(numbered: tuple[int, Any]) -> tuple[int, dict[str, Any]]:
    number, row = numbered
    if not isinstance(row, Mapping):
        raise ConvertError(
            f"{ORIGIN}: row {number} is a {type(row).__name__}. Give a dict for each image, such "
            "as {'file_name': 'a.jpg', 'label': 'cat'}."
        )
    return number, {str(title): _plain(cell) for title, cell in row.items()}


def _plain(cell: Any) -> Any:
    if isinstance(cell, os.PathLike):
        return os.fsdecode(cell)
    return cell.tolist() if hasattr(cell, "tolist") else cell
