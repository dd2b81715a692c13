"""What the tests of lists, tables and annotations share."""

import io

import pytest

from convert.errors import ConvertError
from convert.labels.classes import Classes
from convert.labels.load import read_entries
from convert.labels.rules import Rules


def read(content, files=(), classes=None, multi_label=False, to="lmdb"):
    """The entries of a list named L, under a root that holds `files`."""
    there = {name.encode() if isinstance(name, str) else name for name in files}
    rules = Rules(classes and Classes(classes, "classes.txt"), multi_label)
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    return read_entries(file, "L", there.__contains__, rules, to)


def refusal(*arguments, **settings):
    with pytest.raises(ConvertError) as caught:
        read(*arguments, **settings)
    return str(caught.value)


def rows(entries):
    return entries.rows(entries.spread(len(entries)), 0)


def pairs(entries):
    return [(row.name.decode(errors="surrogateescape"), row.label) for row in rows(entries)]
