"""dropped.tsv: the images that a run left out for no fault of theirs."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from convert.entries import Entries
from convert.labels.lists.skipped import format_rows
from convert.output.shard import DROP_MARK
from convert.plan import Shard, split_numbers

HEADER = b"name\tlabel\tline\tcopy_of\tsplit\treason\n"
_ROW = re.compile(rb'((?:"(?:[^"]|"")*"|[^\t]*)\t[^\t]*\t[^\t]*\t)([^\n]*)\n')


def separate(listed: Iterable[bytes], plan: Sequence[Shard]) -> tuple[bytes, bytes]:
    """The shards list both in one file. Returns the rows of skipped.tsv and of dropped.tsv."""
    entries, splits = plan[0].entries, split_numbers(plan)
    names = list(dict.fromkeys(str(shard.split).encode() for shard in plan))
    skipped, dropped = bytearray(), bytearray()
    for row in (row for rows in listed for row in _ROW.finditer(rows)):
        if (reason := row[2].removeprefix(DROP_MARK.encode())) == row[2]:
            skipped += row[0]
        elif reason.isdigit():
            original = _name_cell(entries, int(reason)), names[splits[int(reason)]]
            dropped += b"%b%b\t%b\ta later split has the same file\n" % (row[1], *original)
        else:
            dropped += b"%b\t\t%b\n" % (row[1], reason)
    return bytes(skipped), bytes(dropped)


def _name_cell(entries: Entries, index: int) -> bytes:
    (row,) = entries.rows(np.array([index], np.uint32), 0)
    return format_rows([(row, "")], None).rsplit(b"\t", 3)[0]
