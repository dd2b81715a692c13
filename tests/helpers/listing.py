"""What the tests of lists, tables and annotations share."""

import io

import numpy as np
import pytest

from convert import Job
from convert.columns import ClassColumn, VectorsBuilder
from convert.entries import Entries
from convert.errors import BadImageError, ConvertError
from convert.labels.classes import Classes
from convert.labels.files.matching import Files
from convert.labels.load import read_entries
from convert.labels.rules import Rules
from convert.plan import make_plan
from convert.run.resolve import resolve
from convert.storage.root import Root


class _NoFiles(Root):
    def read(self, row):
        raise BadImageError("the file is missing")


class _Names(set):
    """As much of a root as reading a list needs."""

    def finder(self, exact):
        return self.__contains__

    def folders_to_list(self, names):
        return frozenset([b""])

    def names_in(self, folders):
        return iter(self)


def entries_of(names, labels=None, classes=(), origin="list", **more):
    """Each label is a class's number, or a row of numbers."""
    label = None
    if np.ndim(labels) == 1:
        label = ClassColumn(np.array(labels, np.int32))
    elif labels is not None:
        builder = VectorsBuilder(len(labels[0]))
        for row in labels:
            builder.add(list(row))
        label = builder.build()
    packed = b"".join((n if isinstance(n, bytes) else str(n).encode()) + b"\0" for n in names)
    return Entries.pack(origin, packed, label, **more).with_classes(classes)


def resolved(entries, earlier=None, **options):
    """A job for these entries, with every choice made."""
    return resolve(Job("root", "list", "out", **options), entries, _NoFiles(), earlier)


def plan_of(conversion, per_shard=None):
    settings = conversion.settings
    return make_plan(settings.sharding, settings.format.info, conversion.entries, per_shard)


def read(content, files=(), classes=None, **rules):
    """The entries of a list named L, under a root that holds `files`."""
    there = {name.encode() if isinstance(name, str) else name for name in files}
    named = classes and Classes(classes, "classes.txt")
    rules = Rules(named, **rules)
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    return read_entries(file, "L", Files(_Names(there), "/", exact=True), rules)


def refusal(*arguments, **settings):
    with pytest.raises(ConvertError) as caught:
        read(*arguments, **settings)
    return str(caught.value)


def rows(entries):
    return entries.rows(entries.spread(len(entries)), 0)


def labels_of(entries):
    """The one class that each entry counts as."""
    return entries.main_classes.tolist()


def numbers_of(entries):
    """Each entry's labels, as they would stand on its line."""
    return [list(entries.label_field.numbers(row.values[0])) for row in rows(entries)]


def annotations_of(entries):
    return [row.values[0] for row in rows(entries)]


def cells_of(entries):
    """Each entry's values beside its image and its label."""
    return [tuple(row.values[bool(entries.label) :]) for row in rows(entries)]


def pairs(entries):
    names = (row.name.decode(errors="surrogateescape") for row in rows(entries))
    return list(zip(names, labels_of(entries), strict=True))
