"""The small files from which a run goes on: JSON with a version and a checksum, perhaps with a
binary tail."""

import json
from pathlib import Path
from typing import Any

import xxhash

from convert import text
from convert.errors import DamageError
from convert.formats.manifest import check_version
from convert.system import disk
from convert.upgrade.run import predates_checksums
from convert.validate import Test

VERSION = 2


def save(path: Path, fields: dict[str, Any], tail: bytes = b"") -> None:
    disk.replace(path, [head(fields, tail), tail])


def head(fields: dict[str, Any], tail: bytes) -> bytes:
    """The line before the tail."""
    fields = {"format_version": VERSION, **fields}
    return json.dumps(fields | {"checksum": _checksum(fields, tail)}).encode() + b"\n"


def load(path: Path, shape: Test, advice: str) -> tuple[dict[str, Any], bytes]:
    """The fields and the tail. Raises DamageError with the `advice`."""
    return parse(path.read_bytes(), path, shape, advice)


def parse(content: bytes, path: Path, shape: Test, advice: str) -> tuple[dict[str, Any], bytes]:
    try:
        fields, end = json.JSONDecoder().raw_decode(content.decode("latin-1"))
        tail = content[end + 1 :]
        if not isinstance(fields, dict) or "format_version" not in fields:
            raise ValueError("it is not what convert writes")
        check_version(path, fields, VERSION)
        if not predates_checksums(fields) and fields.pop("checksum", 0) != _checksum(fields, tail):
            raise ValueError("its checksum is wrong")
        shape(fields)
    except (ValueError, RecursionError) as error:
        raise damaged(path, error, advice) from None
    return fields, tail


def damaged(path: Path, cause: object, advice: str) -> DamageError:
    return DamageError(f"{text.show(path)} is damaged ({cause}). {advice}")


def _checksum(fields: dict[str, Any], tail: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(tail, xxhash.xxh3_64_intdigest(json.dumps(fields).encode()))
