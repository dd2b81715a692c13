"""The small text files that name a frame's columns and segments."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from convert import text
from convert.errors import ConvertError
from convert.formats.sframe.blocks import Type

_ARCHIVE_INI = "dir_archive.ini"
_PREFIX = "data"
_ARCHIVE_VERSION, _FRAME_VERSION, _ARRAY_VERSION = 1, 0, 2
_MAX_INDEX_BYTES = 256 << 20


class Part(NamedTuple):
    """One column's run of rows in one segment."""

    file: Path
    column: int
    """Its place in that segment's footer."""
    rows: int


class Column(NamedTuple):
    """A column's type, and where its values are stored."""

    type: Type
    parts: list[Part]


def segment_name(number: int) -> str:
    return f"{_PREFIX}.{number:04d}"


def index_files(columns: Mapping[str, Type], segments: Mapping[str, int]) -> dict[str, bytes]:
    """Names and contents, for segments with these numbers of rows."""
    sizes = _numbered([str(rows) for rows in segments.values()])
    layout = {
        "sarray": {"version": _ARRAY_VERSION, "num_segments": len(segments)},
        "segment_files": _numbered(list(segments)),
        "columns": [
            {"content_type": "", "metadata": {"__type__": str(kind.value)}, "segment_sizes": sizes}
            for kind in columns.values()
        ],
    }
    counts = {"num_segments": 0, "num_columns": len(columns), "nrows": sum(segments.values())}
    return {
        "objects.bin": b"",
        f"{_PREFIX}.sidx": json.dumps(layout, indent=1).encode(),
        f"{_PREFIX}.frame_idx": _ini(
            sframe={"version": _FRAME_VERSION, **counts},
            column_names=_numbered(list(columns)),
            column_files=_numbered([f"{_PREFIX}.sidx:{n}" for n in range(len(columns))]),
        ),
        _ARCHIVE_INI: _ini(
            archive={"version": _ARCHIVE_VERSION, "num_prefixes": 3},
            metadata={"contents": "sframe"},
            prefixes=_numbered([_ARCHIVE_INI, "objects.bin", _PREFIX]),
        ),
    }


def read_index(folder: Path) -> tuple[int, dict[str, Column]]:
    """The number of rows, and where each column's values lie."""
    with reading(folder / _ARCHIVE_INI):
        archive = _read_ini(folder / _ARCHIVE_INI)
        _check_version(folder / _ARCHIVE_INI, archive["archive"], _ARCHIVE_VERSION)
        if (contents := archive["metadata"]["contents"]) != "sframe":
            raise ConvertError(f"{text.show(folder)} holds a Turi {contents!r}, not an SFrame.")
        path = folder / f"{_listed(archive['prefixes'])[2]}.frame_idx"
    layouts: dict[Path, Any] = {}
    with reading(path):
        frame = _read_ini(path)
        _check_version(path, frame["sframe"], _FRAME_VERSION)
        rows = int(frame["sframe"]["nrows"])
        names, files = (_listed(frame.get(part, {})) for part in ("column_names", "column_files"))
        if not len(set(names)) == len(files) == int(frame["sframe"]["num_columns"]) or rows < 0:
            raise ValueError("its counts and its columns disagree")
        columns = {}
        for name, file in zip(names, files, strict=True):
            columns[name] = column = _column(*_file_and_column(path.parent, file, 0), layouts)
            if (held := sum(part.rows for part in column.parts)) != rows:
                raise ValueError(f"it gives {rows:,} rows, but {text.show(file)} gives {held:,}")
    return rows, columns


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConvertError(f"cannot read {text.show(path)}: {error.strerror}.") from None
    except KeyError as error:
        raise ConvertError(f"{text.show(path)} is damaged: {error} is missing.") from None
    except (ValueError, IndexError, TypeError, AttributeError, RecursionError) as error:
        raise ConvertError(f"{text.show(path)} is damaged: {error}.") from None


def _check_version(path: Path, section: Mapping[str, Any], known: int) -> None:
    if (version := int(section["version"])) != known:
        raise ConvertError(
            f"{text.show(path)} has version {version}, and convert reads version {known}, which "
            "Turi Create 6.4.1 saves."
        )


def _column(path: Path, number: int, layouts: dict[Path, Any]) -> Column:
    with reading(path):
        if path not in layouts:
            layouts[path] = json.loads(_read_text(path))
        layout = layouts[path]
        _check_version(path, layout["sarray"], _ARRAY_VERSION)
        column = layout["columns"][number]
        sizes = [int(size) for size in _listed(column["segment_sizes"])]
        files = _listed(layout["segment_files"])
        if len(sizes) != len(files) or not all(0 <= size < 2**40 for size in sizes):
            raise ValueError("its segments and their sizes disagree")
        places = (_file_and_column(path.parent, file, number) for file in files)
        parts = [
            Part(file, at, size) for (file, at), size in zip(places, sizes, strict=True) if size
        ]
        return Column(Type(int(column["metadata"]["__type__"])), parts)


def _file_and_column(folder: Path, name: str, default: int) -> tuple[Path, int]:
    """A name may end in a colon and a column's number."""
    match = re.fullmatch(r"(.*):([0-9]+)", name)
    return (folder / match[1], int(match[2])) if match else (folder / name, default)


def _numbered(values: Sequence[str]) -> dict[str, str]:
    return {f"{number:04d}": value for number, value in enumerate(values)}


def _listed(values: Any) -> list[Any]:
    if isinstance(values, dict):
        return [values[key] for key in sorted(values, key=int)]
    return list(values or ())


def _ini(**sections: Mapping[str, object]) -> bytes:
    lines = []
    for name, values in sections.items():
        lines += [f"[{name}]\n", *(f"{key}={value}\n" for key, value in values.items())]
    return "".join(lines).encode()


def _read_ini(path: Path) -> dict[str, dict[str, str]]:
    """Not configparser, which would change names that hold what it takes for syntax."""
    sections: dict[str, dict[str, str]] = {}
    section: dict[str, str] = {}
    for line in _read_text(path).split("\n"):
        key, equals, value = (part.strip(" \t\r") for part in line.partition("="))
        if equals:
            section[key] = value
        elif key.startswith("["):
            section = sections.setdefault(key.strip("[]"), {})
    return sections


def _read_text(path: Path) -> str:
    if path.stat().st_size > _MAX_INDEX_BYTES:
        raise ValueError("it is too large for an index")
    return path.read_bytes().decode("utf-8-sig", "surrogateescape")
