"""A root, with those in which its images' masks, pairs and captions lie."""

import contextlib
from collections.abc import Generator, Sequence
from dataclasses import replace

import numpy as np

from convert.entries import Entries, Row
from convert.metrics import Metrics
from convert.paths import PathLike
from convert.picture import Content
from convert.storage.locations import open_root
from convert.storage.loose_files import LooseFiles
from convert.storage.profile import StorageProfile
from convert.storage.root import Found, Root, Sweep


class WithAttached(Root):
    """Files that share a root are found, or swept, in one pass."""

    def __init__(self, main: Root, parts: Sequence[Root]) -> None:
        self.main, self.parts, self.keeps_order = main, parts, main.keeps_order
        self._groups: list[tuple[Root, list[int]]] = []
        """Each root, and which of a row's files it has."""
        every = [main, *parts]
        for root in dict.fromkeys(every):
            self._groups.append((root, [at for at, own in enumerate(every) if own is root]))

    def is_gray(self) -> bool:
        return self.main.is_gray()

    def check(self, entries: Entries) -> None:
        self.main.check(entries)

    def profile(self, entries: Entries) -> StorageProfile:
        return self.main.profile(entries)

    def first_files(self, entries: Entries, count: int) -> Generator[bytes] | None:
        return self.main.first_files(entries, count)

    def read(self, row: Row) -> Content:
        return self.main.read(row)

    def sweep(self, sweep: Sweep, metrics: Metrics) -> Found:
        return self.main.sweep(sweep, metrics)

    def sweep_sample(
        self, entries: Entries, readers: int | None, metrics: Metrics
    ) -> Generator[tuple[bytes, float]]:
        return self.main.sweep_sample(entries, readers, metrics)

    def version(self) -> str:
        return " ".join(root.version() for root, _ in self._groups)

    def read_order(self, asked: str) -> str:
        """If one of them can only be read in one pass, all are swept."""
        others = [root.read_order("auto") for root, _ in self._groups[1:]]
        return "archive" if "archive" in others else self.main.read_order(asked)

    def locate(self, entries: Entries, read_order: str) -> Entries:
        files = _files_of(entries)
        for root, members in self._groups:
            joined = _joined([files[at] for at in members])
            if (located := root.locate(joined, read_order)) is not joined:
                assert located.spans is not None
                for at, spans in zip(members, np.split(located.spans, len(members)), strict=True):
                    files[at] = replace(files[at], spans=spans)
        pairs = zip(entries.attached.items(), files[1:], strict=True)
        return replace(files[0], attached={t: replace(own, files=f) for (t, own), f in pairs})

    def sweep_all(self, sweep: Sweep, metrics: Metrics) -> Found:
        files, per_row = _files_of(sweep.entries), 1 + len(self.parts)
        for root, members in self._groups:
            if (notes := sweep.notes.setdefault(f"root {members[0]}", {})).get("complete"):
                continue
            count = len(members)
            starts = np.arange(count, dtype=np.uint32) * np.uint32(len(sweep.entries))
            wanted = sweep.wanted.reshape(-1, per_row)[:, members].ravel()
            have = sweep.have.reshape(-1, per_row)[:, members].ravel()
            own = sweep._replace(
                entries=_joined([files[at] for at in members]),
                order=(sweep.order[:, None] + starts).ravel(),
                wanted=wanted,
                have=have,
                notes=notes,
            )
            with contextlib.closing(root.sweep(own, metrics)) as found:
                for places, content in found:
                    yield [at // count * per_row + members[at % count] for at in places], content
                    have[places] = True
            notes["complete"] = not sweep.stop.is_set()


def with_attached(root: Root, entries: Entries, location: PathLike) -> Root:
    """Loose files get a root of their own. ROOT's may have listed its files, and would take a
    missing one for lost storage."""
    roots = {} if isinstance(root, LooseFiles) else {"": root}
    for own in entries.attached.values():
        if own.location not in roots:
            roots[own.location] = open_root(own.location or location)
    parts = [roots[own.location] for own in entries.attached.values()]
    return WithAttached(root, parts) if parts else root


def _files_of(entries: Entries) -> list[Entries]:
    return [entries, *(column.files for column in entries.attached.values())]


def _joined(parts: list[Entries]) -> Entries:
    """One after the other, with only what a root needs to find them."""
    if len(parts) == 1:
        return parts[0]
    spans = None
    if known := [part.spans for part in parts if part.spans is not None]:
        none = np.full_like(known[0], -1)
        spans = np.concatenate([none if part.spans is None else part.spans for part in parts])
    names, lines = b"".join(p.names for p in parts), np.concatenate([p.lines for p in parts])
    return Entries.pack(parts[0].origin, names, None, lines, spans=spans, unit=parts[0].unit)
