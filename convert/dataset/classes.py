"""One numbering for the classes of shards and splits that may each have their own."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from convert import text
from convert.dataset import foreign
from convert.dataset.records import PROBED, Records
from convert.errors import ConvertError, StorageError, log
from convert.formats.record import Labels
from convert.labels.classes import in_order

UNLABELLED = -1
"""A source's own way to say that an image has no label, as in a test set."""
_MAX_UNNAMED = 100_000
_SHARDS_PROBED = 2


def join(lists: Sequence[Sequence[str]], others: Iterable[str] = ()) -> tuple[str, ...]:
    """A list that has every class keeps its order. Otherwise they are sorted."""
    every = set(others).union(*lists)
    return tuple(next((names for names in lists if len(set(names)) == len(every)), in_order(every)))


class Numbering(NamedTuple):
    """The classes of a whole dataset."""

    names: tuple[str, ...]
    number_of: Mapping[str, int]
    keeps_numbers: bool
    """Whether a record keeps its own number. If not, its class is found by its name."""

    @classmethod
    def of(cls, names: Sequence[str], keeps_numbers: bool) -> "Numbering":
        numbers = {name: number for number, name in reversed(list(enumerate(names)))}
        return cls(tuple(text.unique_names(list(map(_encodable, names)))), numbers, keeps_numbers)

    def number(self, label: int | None, name: str | None) -> int | None:
        """Of a record that has this label and class name."""
        if name is None or label == UNLABELLED or (label is not None and self.keeps_numbers):
            return label
        return self.number_of.get(name)


class ClassCollector:
    """Collects all that a dataset says of its classes: in side files, in shards and in records."""

    def __init__(self, origin: str, declared: Mapping[int, str]) -> None:
        self._origin, self._declared = origin, declared
        self.lists: dict[tuple[str, ...], None] = {}
        self._pairs: set[tuple[int, str]] = set()
        self._bare_names: set[str] = set()
        self._bare_numbers: range | None = None
        """From the lowest to the highest label that came without a name."""
        self._latest: dict[str, tuple[object, int]] = {}
        self._homonyms: set[str] = set()
        """Names that have two numbers within one shard, such as ImageNet's two cranes."""

    @property
    def has_named_records(self) -> bool:
        return bool(self._pairs or self._bare_names)

    def goes_by_name(self) -> bool:
        """Whether the numbers depend on which classes there are."""
        return bool(self._bare_names - set(self._declared.values())) or self._name_of() is None

    def add_list(self, names: Sequence[str] | None) -> None:
        if names:
            self.lists[tuple(names)] = None

    def add(self, shard: object, found: Labels) -> None:
        """A shard's records must come one after the other."""
        label, name = found.label, found.class_name
        if found.rects:
            self._bare_names.update(rect.label for rect in found.rects)
        elif label == UNLABELLED or found.values:
            return
        elif name is None:
            if label is not None and label not in (seen := self._bare_numbers or range(0)):
                seen = seen or range(label, label + 1)
                self._bare_numbers = range(min(seen.start, label), max(seen.stop, label + 1))
        elif label is None:
            self._bare_names.add(name)
        elif (latest := self._latest.get(name)) != (shard, label):
            if latest and latest[0] == shard:
                self._homonyms.add(name)
            self._latest[name] = shard, label
            self._pairs.add((label, name))

    def numbering(self) -> Numbering:
        """The source's own numbers, if it has some and they agree."""
        name_of, has_numbers = self._name_of(), bool(self._pairs or self._bare_numbers)
        if name_of is None or (self._bare_names and not (has_numbers and name_of)):
            return self._by_name()
        if not name_of:
            return Numbering.of((), keeps_numbers=True)
        bare = self._bare_numbers or range(1)
        lowest, count = min(bare.start, *name_of), max(bare.stop, max(name_of) + 1)
        if lowest < 0 or count - len(name_of) > _MAX_UNNAMED:
            odd = f"{self._origin} has the label {lowest if lowest < 0 else count - 1}"
            if self._bare_names:
                raise ConvertError(f"{odd}, and labels that are names. They cannot be joined.")
            log.warning(f"{odd}, so its classes cannot be listed. They keep only their numbers.")
            return Numbering.of((), keeps_numbers=True)
        names = [name_of.get(number, str(number)) for number in range(count)]
        return Numbering.of([*names, *sorted(self._bare_names - set(names))], keeps_numbers=True)

    def _by_name(self) -> Numbering:
        if self._bare_numbers:
            raise ConvertError(
                f"{self._origin} has classes that must be joined by their names, but the label "
                f"{self._bare_numbers.start} comes without a name. Convert the parts that have "
                "names apart from those that have only numbers."
            )
        lists = [list(numbered.values()) for numbered in self._declarations()]
        if self.lists and (repeated := self._repeated()):
            raise ConvertError(
                f"the shards of {self._origin} number their classes differently, and two classes "
                f"are called '{text.show(min(repeated))}'. Convert the shards one by one."
            )
        return Numbering.of(join(lists, [*self._bare_names, *self._latest]), keeps_numbers=False)

    def _name_of(self) -> dict[int, str] | None:
        """Each number's name, or None if some shards or records disagree."""
        pairs = self._pairs.union(*(numbered.items() for numbered in self._declarations()))
        shared = {name for name, uses in Counter(name for _, name in pairs).items() if uses > 1}
        name_of = dict(pairs)
        agree = len(name_of) == len(pairs) and shared <= self._homonyms | self._repeated()
        return name_of if agree else None

    def _declarations(self) -> list[Mapping[int, str]]:
        """The lists of classes. A side file that shares no name with the shards is ignored."""
        lists: list[Mapping[int, str]] = [dict(enumerate(names)) for names in self.lists]
        used = self._bare_names.union(self._latest, *self.lists)
        is_about_these = not used or not used.isdisjoint(self._declared.values())
        return [self._declared, *lists] if self._declared and is_about_these else lists

    def _repeated(self) -> set[str]:
        counts = (Counter(numbered.values()) for numbered in self._declarations())
        return {name for uses in counts for name in uses if uses[name] > 1}


class Survey:
    """Learns a dataset's classes from the labels that are read through it."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._classes = ClassCollector(text.show(records.info.path), records.declared_classes)
        for number in () if records.info.manifest else range(len(records.info.stores)):
            self._classes.add_list(records.reader(number).classes)

    def read(self, records: Records, index: int) -> Labels | None:
        """A record's labels, or None if they are damaged."""
        if (found := records.sound_labels(index)) and not records.info.manifest:
            self._classes.add(records.store_at(index).path, found)
        return found

    def probe(self) -> "Survey":
        """Read a label of each shard, and all labels only if they name their classes."""
        records = self._records
        for number, own in enumerate(() if records.info.manifest else records.store_ranges()):
            if not records.reader(number).classes and (found := records.first_label(own[:PROBED])):
                self._classes.add(records.info.stores[number].path, found)
        if self._classes.has_named_records:
            self._read_all(records)
        return self

    def numbering(self) -> Numbering:
        info = self._records.info
        if info.manifest:
            return Numbering.of(info.manifest.classes, keeps_numbers=True)
        if info.format.recognizer and (self._classes.lists or self._classes.has_named_records):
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
            if place == len(firsts) and not (classes.lists or classes.goes_by_name()):
                break
            try:
                other = Records(info.of_store(store), self._records.skims)
                other.declared_classes = self._records.declared_classes
                if names := other.reader(0).classes:
                    classes.add_list(names)
                else:
                    self._read_all(other)
            except ConvertError as error:
                if classes.goes_by_name() or isinstance(error, StorageError):
                    raise ConvertError(f"the splits are numbered together, but {error}") from None

    def _read_all(self, records: Records) -> None:
        for index in range(len(records)):
            self.read(records, index)
        records.release()


def numbering_of(records: Records) -> Numbering:
    """For a caller that does not read every label anyway."""
    return Survey(records).probe().numbering()


def _encodable(name: str) -> str:
    """JSON can spell half of a surrogate pair, which no file can hold."""
    try:
        name.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return name.encode("utf-8", "backslashreplace").decode()
    return name
