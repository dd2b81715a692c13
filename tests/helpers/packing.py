"""Tars and zips of any members, and what a source yields without a whole run."""

import io
import stat
import struct
import tarfile
import threading
import zipfile
import zlib
from functools import partial
from typing import NamedTuple

import numpy as np

from convert import Job
from convert.metrics import Metrics
from convert.run.source import load
from convert.storage.root import Sweep, content_or_reason


class Link(NamedTuple):
    """In place of a member's content."""

    target: str
    hard: bool = False


def _pairs(files):
    return files.items() if isinstance(files, dict) else files


def tar_of(files, mode="w", dialect=tarfile.PAX_FORMAT):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode, format=dialect, encoding="utf-8") as tar:
        for name, data in _pairs(files):
            info = tarfile.TarInfo(name)
            if isinstance(data, Link):
                info.type = tarfile.LNKTYPE if data.hard else tarfile.SYMTYPE
                info.linkname, data = data.target, b""
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return content.getvalue()


def zip_of(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in _pairs(files):
            info = zipfile.ZipInfo(name)
            if isinstance(data, Link):
                info.external_attr, data = stat.S_IFLNK << 16, data.target
            archive.writestr(info, data, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def windows_zip_of(files, code_page, unicode_path):
    """zipfile writes only ASCII and UTF-8, so each name is put in afterwards."""
    content, written = io.BytesIO(), {}
    with zipfile.ZipFile(content, "w") as archive:
        for number, (name, data) in enumerate(files.items()):
            raw = name.encode(code_page)
            info = zipfile.ZipInfo(f"Q{number}".ljust(len(raw), "Q"))
            written[info.filename.encode()] = raw
            if unicode_path:
                field = struct.pack("<BI", 1, zlib.crc32(raw)) + name.encode()
                info.extra = struct.pack("<HH", 0x7075, len(field)) + field
            archive.writestr(info, data)
    packed = content.getvalue()
    for stand_in, raw in written.items():
        packed = packed.replace(stand_in, raw)
    return packed


def sweep_of(entries):
    count = len(entries)
    order, have = np.arange(count, dtype=np.uint32), np.zeros(count, np.bool_)
    return Sweep(entries, order, ~have, have, {}, None, threading.Event())


def take(found, sweep, contents):
    """As the buckets do."""
    for places, content in found:
        sweep.have[places] = True
        contents |= dict.fromkeys(places, content)


def contents_of(path, listed=None, order="list"):
    """Each entry's name, with its bytes or the reason that it is skipped."""
    entries, root = load(Job(path, listed, "out"))
    root.check(entries)
    entries, contents = root.locate(entries, order), {}
    rows = entries.rows(np.arange(len(entries), dtype=np.uint32), 0)
    if order == "list" and root.read_order("auto") == "list":
        contents = [content_or_reason(partial(root.read, row)) for row in rows]
    else:
        take(root.sweep(sweep := sweep_of(entries), Metrics()), sweep, contents)
    return {row.name.decode(errors="surrogateescape"): contents[row.number] for row in rows}
