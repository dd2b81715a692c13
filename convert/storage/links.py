"""The links of an archive, which lead where they would once it was unpacked."""

import posixpath
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from convert.storage.members import Member

_MOST_HOPS = 40  # As in Linux.
_LAST = sys.maxsize


class Target(NamedTuple):
    """The last member of this name that comes before a position."""

    name: bytes
    before: int = _LAST
    """A hard link keeps its content when a later member takes the name."""

    @property
    def is_hard(self) -> bool:
        return self.before != _LAST


class Links:
    """It is given every member in turn, and remembers only the links."""

    def __init__(self) -> None:
        self.targets: dict[bytes, Target] = {}

    def add(self, position: int, member: Member) -> None:
        if member.link is None:
            self.targets.pop(member.name, None)
        elif member.is_hard_link:
            self.targets[member.name] = self.targets.get(member.link, Target(member.link, position))
        else:
            self.targets[member.name] = Target(member.link)

    def follow(self, name: bytes) -> Target | None:
        """Through the links to files and to folders on its way. None for a loop."""
        for _ in range(_MOST_HOPS):
            end = name.find(b"/")
            while end >= 0 and name[:end] not in self.targets:
                end = name.find(b"/", end + 1)
            if end >= 0:
                name = (self.targets[name[:end]].name + name[end:]).lstrip(b"/")
            elif (target := self.targets.get(name)) is None:
                return Target(name)
            elif target.is_hard:
                return target
            else:
                name = target.name
        return None


class Tree:
    """The folders of an archive, for listing it through links to them."""

    def __init__(self, names: Collection[bytes], links: Links) -> None:
        self._names, self._links = names, links
        self._children: dict[bytes, list[bytes]] = defaultdict(list)
        self._has_folders: dict[bytes, bool] = {}
        for name in names:
            while name:
                parent, _, child = name.rpartition(b"/")
                name = b"" if parent in self._children else parent
                self._children[parent].append(child)

    def folder(self, name: bytes) -> bytes | None:
        """The folder that a name is or leads to."""
        target = self._links.follow(name)
        return target.name if target and target.name in self._children else None

    def is_missing_folder(self, name: bytes) -> bool:
        """Whether it is a link that leads nowhere, and stands among folders."""
        target = self._links.follow(name)
        if target and (target.name in self._names or target.name in self._children):
            return False
        if (parent := posixpath.dirname(name)) not in self._has_folders:
            beside = (posixpath.join(parent, other) for other in self._children[parent])
            self._has_folders[parent] = any(map(self.folder, beside))
        return self._has_folders[parent]

    def walk(self, top: bytes) -> Iterator[tuple[bytes, bytes | None]]:
        """Each path under `top`, with the name of its member, or None for a folder."""
        start = self.folder(top)
        waiting = [] if start is None else [(b"", start, frozenset([start]))]
        while waiting:
            path, folder, above = waiting.pop()
            for child in dict.fromkeys(self._children[folder]):
                name = posixpath.join(folder, child)
                is_plain = name not in self._links.targets and name not in self._children
                inner = None if is_plain else self.folder(name)
                if inner is None or (name in self._names and name not in self._links.targets):
                    yield path + child, name
                if inner is not None:
                    yield path + child, None
                    if inner not in above:  # A link back to a folder above would never end.
                        waiting.append((path + child + b"/", inner, above | {inner}))
