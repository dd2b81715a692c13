"""Images under ROOT that its layout gives no label. They become entries, to be skipped."""

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

import numpy as np

from convert import text
from convert.entries import Entries, Faults
from convert.errors import ConvertError

_ARCHIVE = re.compile(
    rb"(?i)(.*)\.(?:zip|7z|rar|tgz|tbz2?|txz|tar(?:\.(?:gz|bz2|xz|zst|lz4))?)", re.S
)
_UNOPENED = "it is an archive inside ROOT, which is not opened. Unpack it"


def with_left_out(entries: Entries, reasons: Mapping[bytes, str]) -> Entries:
    """These names come last, so that the other entries keep their places."""
    if not reasons:
        return entries
    names, count, added = sorted(reasons), len(entries), len(reasons)
    faults = {count + at: reasons[name] for at, name in enumerate(names)}
    if entries.faults:
        earlier = np.flatnonzero(entries.faults.codes).astype(np.uint32)
        faults |= dict(zip(earlier.tolist(), entries.faults.at(earlier), strict=True))
    folds = entries.folds
    return replace(
        entries,
        label=entries.label and entries.label.padded(added),
        lines=np.append(entries.lines, np.arange(count + 1, count + added + 1, dtype=np.uint32)),
        folds=folds and folds.take(np.pad(np.arange(count, dtype=np.uint32), (0, added))),
        faults=Faults.of(count + added, faults),
        left_out=added,
    ).with_names(entries.names + b"\0".join([*names, b""]))


def without_left_out(entries: Entries) -> Entries:
    if not entries.left_out:
        return entries
    return entries.take(np.arange(len(entries) - entries.left_out, dtype=np.uint32))


def unopened_archives(
    names: Iterable[bytes], folders: Container[bytes], origin: str, nested: bool, may_skip: bool
) -> dict[bytes, str]:
    """The archives among `names` whose images would be lost. They are `nested` if ROOT is in one.

    Each counts as one skip and may hold thousands, so a run stops unless it `may_skip`.
    """
    found = [m[0] for m in map(_ARCHIVE.fullmatch, names) if m and m[1] + b"/" not in folders]
    on_top = [name for name in found if b"/" not in name]
    if not nested and len(on_top) == 1:  # The download from which the folders were unpacked.
        found.remove(on_top[0])
    if found and (nested or len(on_top) > 1) and not may_skip:
        raise ConvertError(
            f"{origin} holds {text.count(len(found), 'archive')} whose images would be lost, such "
            f"as {text.show(min(found))}. Unpack everything into a folder, and give that as ROOT. "
            f"To go on without them, add --max-skipped {len(found)}."
        )
    return dict.fromkeys(found, _UNOPENED)
