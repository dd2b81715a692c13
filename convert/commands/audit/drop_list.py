"""The names that --exclude should get, so that one copy of each image stays."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.commands.audit.findings import Findings, Member
from convert.errors import log


def names_to_drop(findings: Findings) -> list[bytes]:
    """All but one of each group.

    --exclude drops every image that has a name. So a name that a kept record shares is not listed.
    """
    copies = (member for group in findings.groups for member in group.members[1:])
    dropped = [member for member in copies if member.labels.name]
    dropped.sort(key=lambda member: member.number)
    hashes, starts = findings.signatures.names, findings.collection.starts
    numbers = np.array([member.number for member in dropped], np.int64)
    kept, listed = ~findings.signatures.unreadable, np.ones(len(dropped), np.bool_)
    kept[numbers] = False
    for start, stop in pairwise(starts):
        own = (start <= numbers) & (numbers < stop)
        listed[own] = ~np.isin(hashes[numbers[own]], hashes[start:stop][kept[start:stop]])
    _warn(dropped, ~listed, "is not listed, since a record that stays has the same name")
    broken = np.array([len(member.labels.name.splitlines()) != 1 for member in dropped], np.bool_)
    _warn(dropped, listed & broken, "is not listed, since its name does not fit on a line")
    listed &= ~broken
    shared = listed & np.isin(hashes[numbers], hashes[kept])
    _warn(dropped, shared, "is listed, but would also drop a record to keep in another dataset")
    return list(dict.fromkeys(dropped[at].labels.name for at in np.flatnonzero(listed)))


def _warn(members: Sequence[Member], which: NDArray[np.bool_], problem: str) -> None:
    if which.any():
        first, count = members[int(which.argmax())], text.count(int(which.sum()), "such record")
        log.warning(
            f"{text.show(first.labels.name)} of {first.part.title} {problem} ({count} in all)."
        )
