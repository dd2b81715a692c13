"""The file that goes with each image: by another ending, or by its stem in another folder."""

import os
import posixpath
import re
import shlex
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import chain, filterfalse

import numpy as np

from convert import text
from convert.entries import Attachment, Entries
from convert.errors import ConvertError
from convert.fields import CAPTION, MASK, Field, Text
from convert.labels.files.matching import Index
from convert.labels.files.names import ENDS_AS_IMAGE, enclosing_folder, is_junk
from convert.paths import is_url
from convert.plan import first_mentions, name_hashes
from convert.storage.archive import Archive
from convert.storage.locations import open_root
from convert.storage.root import FileRoot

_ENDING = re.compile(r"[._-][^/]*(?<=\w)")
_TEXT = re.compile(rb"(?i)\.(txt|caption)")
_GAP = re.compile(rb"[._-]")
_SAMPLED, _DEEPEST, _ENDINGS_SHOWN = 200, 6, 4
_Rule = Callable[[list[bytes]], list[bytes]]
"""From the parts of an image's path to those of its partner's."""


def option_for(name: str) -> str:
    return {CAPTION: "--captions", MASK: "--masks"}.get(name, f"--pair {name}")


def is_ending(source: str) -> bool:
    return bool(_ENDING.fullmatch(source)) and "." in source and not os.path.isdir(source)


def _folder_and_ending(source: str) -> tuple[str, bytes]:
    """In gtFine/*_labelIds.png, the files of a folder have an ending of their own."""
    folder, star, ending = source.partition("/*")
    return (folder, os.fsencode(ending)) if star else (source.rstrip("/") or "/", b"")


def _as_given(folder: str) -> bool:
    return is_url(folder) or os.path.isdir(folder) or bool(Archive.find(folder))


def locations(source: str, top: str) -> list[str]:
    """Where its files may be, apart from inside ROOT."""
    if is_ending(source):
        return []
    folder = _folder_and_ending(source)[0]
    above = posixpath.dirname(top.rstrip("/") if is_url(top) else os.path.abspath(top))
    beside = [] if is_url(folder) else [posixpath.join(above, folder)]
    return list(filter(_as_given, [folder, *beside]))


def tester(sources: Mapping[str, str], top: str) -> Callable[[bytes], object]:
    """A test of whether a name under ROOT is one of these sources' files, or their folder."""
    patterns = []
    for source in sources.values():
        if is_ending(source):
            if not ENDS_AS_IMAGE.fullmatch(os.fsencode(source)):  # For .png, see `drop_partners`.
                patterns.append(re.escape(os.fsencode(source)) + rb"\Z")
            continue
        folder = _folder_and_ending(source)[0]
        inside = posixpath.relpath(*map(_whole, (folder, top)))
        patterns.append(rb"\A" + re.escape(os.fsencode(inside)) + b"/")
        patterns.append(rb"(\A|/)" + re.escape(os.fsencode(posixpath.normpath(folder))) + b"/")
    return re.compile(b"|".join(patterns)).search if patterns else lambda _: False


def _whole(location: str) -> str:
    return "/" + location if is_url(location) else os.path.realpath(location)


def drop_partners(files: dict[bytes, bytearray], sources: Mapping[str, str]) -> None:
    """Where an ending is only an image's extension, a file that has it may be an image too."""
    endings = tuple(filter(ENDS_AS_IMAGE.fullmatch, map(os.fsencode, sources.values())))
    for folder in files if endings else ():
        names = bytes(files[folder]).split(b"\0")[:-1]
        stems = {_stem(name) for name in names if not name.endswith(endings)}
        kept = (n for n in names if not (n.endswith(endings) and _stem(n) in stems))
        files[folder] = bytearray(b"".join(name + b"\0" for name in kept))


def find(
    entries: Entries,
    name: str,
    field: Field,
    source: str,
    root: FileRoot | None,
    top: str,
) -> Attachment:
    """`name` is the field's. A file that is missing gets the name that it should have."""
    option, shown = option_for(name), text.show(source)
    if is_ending(source) and root:
        ending, names = os.fsencode(source), bytearray()
        for _, some in entries.name_batches():
            names += b"".join(_stem(own) + ending + b"\0" for own in some)
        files = Entries.pack(entries.origin, names, None, entries.lines, unit=entries.unit)
        own = (at for at in range(len(entries)) if files.name(at) == entries.name(at))
        is_own = np.zeros(len(entries), np.bool_)
        is_own[list(own) if ENDS_AS_IMAGE.fullmatch(ending) else []] = True
        return Attachment(field, files.with_faults(is_own, "that is the image itself"))
    folder, ending = _folder_and_ending(source)
    search = _Search(entries, _TEXT if isinstance(field, Text) else ENDS_AS_IMAGE, ending)
    inside = os.fsencode(posixpath.normpath(folder)).split(b"/")
    tries = [partial(search.in_folder, place) for place in locations(source, top)]
    if root and not (is_url(folder) or os.path.isabs(folder)):
        tries.insert(int(_as_given(folder)), partial(search.in_root, root, inside))
    if found := next(filter(None, (attempt() for attempt in tries)), None):
        _refuse_shared(entries, found[1], option)
        return Attachment(field, found[1], found[0])
    if others := search.endings(root, inside, locations(source, top)):
        raise ConvertError(
            f"{option}: the files in {text.show(folder)} have more in their names than the images' "
            f"stems. Give their ending too: {as_flags(option, text.show(folder), others)}."
        )
    titles = ", ".join(map(text.show, entries.others))
    raise ConvertError(
        f"{option}: {shown} is no column of {entries.origin}{titles and f' (it has {titles})'}, "
        f"and no folder with a file for {text.show(entries.name(0))} or the other images. Give a "
        "column's title, an ending such as _mask.png, or a folder whose files have the same stems."
    )


def stems_of(images: Iterable[bytes]) -> set[bytes]:
    """Without their folders. Also without a word that they all end in, such as _leftImg8bit."""
    stems = {_stem(image.rpartition(b"/")[2]) for image in images}
    tail = next(iter(stems), b"").rpartition(b"_")[2]
    if not tail.isdigit() and all(stem.endswith(b"_" + tail) for stem in stems):
        stems |= {stem.removesuffix(b"_" + tail) for stem in stems}
    return stems


def endings(stems: Container[bytes], names: Iterable[bytes]) -> Counter[bytes]:
    """What follows one of the stems in each of these files' names."""
    found = Counter[bytes]()
    for name in map(posixpath.basename, names):
        cuts = [gap.start() for gap in _GAP.finditer(name) if name[: gap.start()] in stems]
        found.update(name[cut:] for cut in cuts[-1:])
    return found


def as_flags(option: str, folder: str, found: Counter[bytes]) -> str:
    """The option for each of the commonest endings in a folder."""
    common = sorted(ending for ending, _ in found.most_common(_ENDINGS_SHOWN))
    sources = [f"{folder}/*{text.show(own)}" for own in common]
    if not common or any(own.rfind(b".") == 0 for own in common):
        sources = [f"{folder}/"]
    gap = "=" if " " in option else " "
    return text.either([option + gap + shlex.quote(source) for source in sources])


class _Search:
    """Finds the one rule by which most of a sample of the images have a partner."""

    def __init__(self, entries: Entries, wanted: re.Pattern[bytes], ending: bytes) -> None:
        self._entries, self._suffix = entries, _stem(ending) if b"." in ending else ending
        extension = ending[len(self._suffix) :]
        self._kind = wanted
        self._wanted = re.compile(re.escape(extension)) if extension else wanted
        self._some = list(map(entries.name, entries.spread(_SAMPLED).tolist()))
        # Cityscapes' images all end in _leftImg8bit, which their masks lack.
        tails = {b"_" + _stem(name).rpartition(b"_")[2] for name in self._some}
        self._tails = [b"", *tails] if len(tails) == 1 and self._suffix else [b""]

    def in_folder(self, location: str) -> tuple[str, Entries] | None:
        """It has the same folders as ROOT, or the last ones, or none. In an archive, they may
        lie in one more."""
        root = open_root(location)
        names = filter(self._wanted.search, root.names()) if root.is_packed else ()
        tops = list[bytes](), enclosing_folder(filterfalse(is_junk, names)).split(b"/")[:-1]
        found = self._best(root, [partial(_from, top, d) for top in tops for d in range(_DEEPEST)])
        return (location, found) if found else None

    def in_root(self, root: FileRoot, folder: list[bytes]) -> tuple[str, Entries] | None:
        """It replaces one of an image's folders, or comes before one, or replaces the last ones."""
        rules = [
            partial(_replaced, folder, depth, count)
            for count in (1, 0, _DEEPEST)
            for depth in range(_DEEPEST)
        ]
        found = self._best(root, rules)
        return ("", found) if found else None

    def endings(
        self, root: FileRoot | None, folder: list[bytes], places: list[str]
    ) -> Counter[bytes]:
        """Those that a folder's files have, for one in which no rule has found any."""
        inside = b"/".join([b"", *folder, b""])
        names = chain(
            (name for name in (root.names() if root else ()) if inside in b"/" + name),
            *(open_root(place).names() for place in places),
        )
        found = endings(stems_of(self._some), (n for n in names if self._kind.search(n)))
        return Counter({own: count for own, count in found.items() if own.rfind(b".")})

    def _stems(self, rule: _Rule, tail: bytes, names: list[bytes]) -> list[bytes]:
        paths = (_stem(name).removesuffix(tail).lstrip(b"/").split(b"/") for name in names)
        return [b"/".join(rule(parts)) + self._suffix for parts in paths]

    def _best(self, root: FileRoot, rules: Sequence[_Rule]) -> Entries | None:
        index_of = cache(lambda folders: Index(root.names_in(folders), self._wanted))

        def hits(stems: list[bytes]) -> int:
            return int(np.count_nonzero(index_of(root.folders_to_list(stems)).find(stems)[:, 0]))

        ways = [partial(self._stems, rule, tail) for tail in self._tails for rule in rules]
        if not hits((best := max(ways, key=lambda way: hits(way(self._some))))(self._some)):
            return None
        entries, names = self._entries, bytearray()
        index = index_of(
            root.folders_to_list(stem for _, own in entries.name_batches() for stem in best(own))
        )
        usual = np.bincount(index.find(best(self._some))[:, 0])[1:].argmax() + 1
        for start, own in entries.name_batches():
            found = index.find(stems := best(own))
            if found[:, 1].any():
                at = int(found[:, 1].argmax())
                both = sorted(
                    text.show(stems[at] + index.extensions[n]) for n in found[at].tolist()
                )
                raise ConvertError(
                    f"{entries.describe(start + at)} may go with {text.either(both)}. Remove one."
                )
            ends = (index.extensions[kind or usual] for kind in found[:, 0].tolist())
            names += b"".join(stem + end + b"\0" for stem, end in zip(stems, ends, strict=True))
        return Entries.pack(entries.origin, names, None, entries.lines, unit=entries.unit)


def _from(top: list[bytes], depth: int, parts: list[bytes]) -> list[bytes]:
    return top + parts[min(depth, len(parts) - 1) :]


def _replaced(folder: list[bytes], depth: int, count: int, parts: list[bytes]) -> list[bytes]:
    *folders, stem = parts
    return [*folders[:depth], *folder, *folders[depth + count :], stem]


def _refuse_shared(entries: Entries, files: Entries, option: str) -> None:
    """cat/0.jpg and dog/0.jpg cannot both go with masks/0.png."""
    theirs, ours = first_mentions(files), name_hashes(entries)
    if theirs is not None and (differs := ours != ours[theirs]).any():
        at = int(differs.argmax())
        raise ConvertError(
            f"{option}: {text.show(files.name(at))} would go with both "
            f"{text.show(entries.name(int(theirs[at])))} and {text.show(entries.name(at))}. Give "
            "it the same folders as the images have, or rename one."
        )


def _stem(name: bytes) -> bytes:
    return posixpath.splitext(name)[0]
