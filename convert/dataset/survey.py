"""What a dataset without a manifest does not declare, and so must be learnt from its records."""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import groupby

from convert import text
from convert.dataset import foreign
from convert.dataset.classes import ClassSurvey, Numbering
from convert.dataset.records import RELEASE_EVERY, Records
from convert.errors import ConvertError
from convert.formats.base import Reader
from convert.formats.record import Labels

_RECORDS_PROBED, _SHARDS_PROBED = 256, 2


class Survey:
    """Learns a dataset's classes from the labels that are read through it."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._classes = ClassSurvey(text.show(records.info.path), records.declared_classes)
        for number in () if records.info.manifest else range(len(records.info.stores)):
            self._classes.add_list(records.reader(number).classes)

    def scan(self, positions: Iterable[int]) -> Iterator[Labels | None]:
        """Each record's labels, or None if they are damaged."""
        for index in positions:
            found = self._records.sound_labels(index)
            if found and not self._records.info.manifest:
                self._classes.add(self._records.store_at(index).path, found)
            yield found
        self._records.release()

    def probe(self) -> None:
        """Read a label of each shard, and all labels only if they name their classes."""
        records = self._records
        for number, own in enumerate(() if records.info.manifest else records.store_ranges()):
            unlisted = range(0) if records.reader(number).classes else own[:_RECORDS_PROBED]
            if found := _first_label(records, unlisted):
                self._classes.add(records.info.stores[number].path, found)
        if self._classes.has_named_records:
            self._add_all(records)

    def numbering(self) -> Numbering:
        info = self._records.info
        if info.manifest:
            return Numbering.of(info.manifest.classes, keeps_numbers=True)
        if info.format.recognizer and (self._classes.has_lists or self._classes.has_named_records):
            self._add_other_splits()
        return self._classes.numbering()

    def _add_other_splits(self) -> None:
        """A split is numbered together with the others, even if it is read alone."""
        classes, info = self._classes, self._records.info
        others = foreign.other_splits(info.format, info.stores)
        splits = [list(own) for _, own in groupby(others, lambda store: store.split)]
        firsts = [store for own in splits for store in own[:_SHARDS_PROBED]]
        for place, store in enumerate(dict.fromkeys([*firsts, *others])):
            # If the first shards of each split agree on the numbers, the rest need not be read.
            if place == len(firsts) and not (classes.has_lists or classes.goes_by_name()):
                break
            try:
                other = Records(info.of_store(store), self._records.skims)
                other.declared_classes = self._records.declared_classes
                if names := other.reader(0).classes:
                    classes.add_list(names)
                else:
                    self._add_all(other)
            except ConvertError as error:
                if classes.goes_by_name():
                    raise ConvertError(f"the splits are numbered together, but {error}") from None

    def _add_all(self, records: Records) -> None:
        for index in range(len(records)):
            if found := records.sound_labels(index):
                self._classes.add(records.store_at(index).path, found)
        records.release()


def numbering_of(records: Records) -> Numbering:
    """For a caller that does not read every label anyway."""
    survey = Survey(records)
    survey.probe()
    return survey.numbering()


def labelled_splits(records: Records) -> dict[range, Labels]:
    """The splits that have labels, with an example of each.

    A sample decides, as a large set of captions would otherwise be read for nothing.
    """
    samples = ((own, own[:: len(own) // _RECORDS_PROBED + 1]) for own in records.split_ranges())
    return {own: found for own, sample in samples if (found := _first_label(records, sample))}


def is_gray(records: Records) -> bool:
    """Whether every image has one channel.

    Without a manifest, this reads up to the first that has more. Raw records are all of one kind,
    so a sample of those is enough.
    """
    if (content := records.info.manifest) and content.shape:
        return content.shape["channels"][1] == 1
    index, seen = 0, False
    while index < len(records):
        step = 1
        with contextlib.suppress(ConvertError):
            channels, is_raw = records.read(index, _channels_and_raw)
            if channels != 1:
                return False
            seen, step = True, len(records) // _RECORDS_PROBED + 1 if is_raw else 1
        if (index := index + step) % RELEASE_EVERY == 0:
            records.release()
    return seen


def _first_label(records: Records, positions: range) -> Labels | None:
    for found in filter(None, map(records.sound_labels, positions)):
        if (found.label, found.class_name) != (None, None) or found.values or found.rects:
            return found
    return None


def _channels_and_raw(reader: Reader, index: int) -> tuple[int, bool]:
    image = reader.image(index)
    return image.shape()[0], image.pixels is not None
