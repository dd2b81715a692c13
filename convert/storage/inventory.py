"""Whether an archive has a file, asked while its list is read.

Knowing may take a pass over the whole archive. So a name that can be read in one way only is
taken at its word, and the pass is made, once, for the first name that is in doubt.
"""

import logging
import re
import unicodedata
from functools import cached_property
from itertools import islice

from convert.labels.lines import HAS_IMAGE
from convert.storage import members
from convert.storage.archive import Archive

_FIRST_FILES = 200
# A commented line, several cells of a row, or a URL.
_DOUBTFUL = re.compile(rb"^#|[\t,;|]|://")
log = logging.getLogger("convert")


class ArchiveNames:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive

    def holds(self, name: bytes) -> bool:
        return members.clean(name) in self._names

    def seems_to_hold(self, name: bytes) -> bool:
        if not HAS_IMAGE.search(name):
            return not self._has_extensions and self.holds(name)
        if not self._archive.exists(name):
            return False
        in_doubt = _DOUBTFUL.search(name) or not _is_utf8(name) or self._accents_differ(name)
        return self.holds(name) if in_doubt else True

    def _accents_differ(self, name: bytes) -> bool:
        """macOS writes an accent apart from its letter, and most other systems as one with it."""
        return bool(form := _accent_form(name)) and form != self._first_accent_form

    @cached_property
    def _first_accent_form(self) -> frozenset[str] | None:
        with self._archive.walk() as walk:
            names = filter(None, map(self._archive.relative, walk))
            return next(filter(None, map(_accent_form, names)), None)

    @cached_property
    def _names(self) -> frozenset[bytes]:
        log.info("Listing the archive, as only its files can settle which ones LIST names.")
        return frozenset(self._archive.names())

    @cached_property
    def _has_extensions(self) -> bool:
        with self._archive.walk() as walk:
            return any(HAS_IMAGE.search(member.name) for member in islice(walk, _FIRST_FILES))


def _is_utf8(name: bytes) -> bool:
    return name.decode(errors="ignore").encode() == name


def _accent_form(name: bytes) -> frozenset[str]:
    """The normal forms that would change it: none, if it has no accents."""
    decoded = name.decode(errors="ignore")
    return frozenset(f for f in ("NFC", "NFD") if not unicodedata.is_normalized(f, decoded))
