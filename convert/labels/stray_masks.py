"""Masks that no option names. They would be stored as images, and their folder as a class."""

import math
import posixpath
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Set

from convert import text
from convert.errors import doubt, log
from convert.fields import MASK, is_mask_title
from convert.labels.files import partners
from convert.labels.files.documents import read_documents
from convert.labels.files.names import is_like_split
from convert.labels.layouts import Images, sample
from convert.labels.rules import Rules
from convert.labels.textfile import as_name, raw

_OF_IMAGES = re.compile(rb"(?i)(^|/|_)(jpeg)?(images?|imgs?|leftimg8bit|rgb|photos|frames)/")
_OF_MASKS = re.compile(rb"(?i)^gt(fine|coarse)|^anns?(_dir)?$|annot$|ground[ _-]?truth")
_MASK_ENDING = re.compile(rb"(?i)(.+?)([._-](masks?|seg\w*|labels?|gt)\.(png|tiff?|bmp|gif))")
_OF_PARTNER = re.compile(rb"(?i)\.\w+|.*[a-z].*\.(png|tiff?|bmp|gif)")
_GRAY_OR_PALETTE = re.compile(rb"(?s)\x89PNG.{21}[\0\3]")


def without_masks(images: dict[bytes, bytearray], top: str, rules: Rules) -> dict[bytes, bytearray]:
    """Stops at them. Only once --masks has chosen a folder are those in other folders ignored."""
    origin = text.show(top)
    if ending := _ending_beside(images) or _extension_beside(images, top):
        shown = text.show(ending)
        _doubt(origin, f"files that end in {shown}", f"add --masks {shown}")
    found = defaultdict[bytes, dict[bytes, bytearray]](dict)
    for folder in images:
        found[_mask_folder(folder)][folder] = images[folder]
    if not (others := found.pop(b"", None)) or not found:
        return images
    names = set(_names(others))
    stems, source = partners.stems_of(names), rules.sources.get(MASK)
    strays = sorted(t for t, own in found.items() if _are_masks(t, own, others, names, stems))
    if not strays:
        return images
    if source and not partners.is_ending(source):
        log.warning(f"{origin}: ignored the masks in {', '.join(map(text.show, strays))}.")
        return {folder: own for folder, own in images.items() if _mask_folder(folder) not in strays}
    endings = partners.endings(stems, sample(masks := found[strays[0]]))
    endings.update([raw(source)] if source else [])  # Its files are no longer among the images.
    advice = _advice(origin, strays[0], masks, others, endings)
    _doubt(origin, f"a folder {text.show(strays[0])}", advice)
    return images


def _names(images: Images) -> Iterable[bytes]:
    return (name for own in images.values() for name in bytes(own).split(b"\0")[:-1])


def _stem(name: bytes) -> bytes:
    return posixpath.splitext(name)[0]


def _ending_beside(images: Images) -> bytes | None:
    """As in 0.jpg and 0_mask.png."""
    some = sample(images)
    endings = Counter(found[2] for found in map(_MASK_ENDING.fullmatch, some) if found)
    for ending, count in endings.most_common(1):
        stems = set(map(_stem, _names(images)))
        masks = (posixpath.basename(n).removesuffix(ending) for n in some if n.endswith(ending))
        beside = 2 * sum(ending + b"\0" in own for own in images.values()) > len(images)
        if beside and 2 * sum(name in stems for name in masks) > count:
            return ending
    return None


def _extension_beside(images: Images, top: str) -> bytes | None:
    """As in 0.jpg and 0.png, if every PNG has its JPEG and the first has one channel."""
    masks = []
    for folder, own in images.items():
        if b".png\0" not in own:
            return None
        names = set(_names({folder: own}))
        pngs = [name for name in names if name.endswith(b".png")]
        if any(_stem(name) + b".jpg" not in names for name in pngs):
            return None
        masks.append(folder + min(pngs))
    first = read_documents(top, {min(masks)}, as_saved=True)
    return b".png" if any(map(_GRAY_OR_PALETTE.match, first.values())) else None


def _mask_folder(folder: bytes) -> bytes:
    """The parts of its path that are named for masks, as annotations/trimaps."""
    parts = folder.split(b"/")
    named = [at for at, p in enumerate(parts) if is_mask_title(as_name(p)) or _OF_MASKS.search(p)]
    return b"/".join(parts[named[0] : named[-1] + 1]) if named else b""


def _are_masks(
    title: bytes, masks: Images, others: Images, names: Set[bytes], stems: Set[bytes]
) -> bool:
    """A class may be called mask, and number its files as the other classes do. `names` and
    `stems` are those of the `others`."""
    if _depth_of_images(others) < _depth_of_images(own.replace(title, b"-") for own in masks):
        return True  # Unlike images/segway beside images/bike, or segway/images beside bike/images.
    of_split = any(is_like_split(own[:-1]) and title.startswith(own[:-1]) for own in others)
    some = list(map(posixpath.basename, sample(masks)))
    is_plain = of_split or title.lower() == b"masks"
    endings = partners.endings(stems, (name for name in some if is_plain or name not in names))
    return 2 * sum(n for own, n in endings.items() if _OF_PARTNER.fullmatch(own)) > len(some)


def _depth_of_images(folders: Iterable[bytes]) -> float:
    """That of the highest folder with a name such as images."""
    found = filter(None, map(_OF_IMAGES.search, folders))
    return min((own.string.count(b"/", 0, own.end()) for own in found), default=math.inf)


def _advice(
    origin: str, title: bytes, masks: Images, others: Images, endings: Counter[bytes]
) -> str:
    """Where only some folders have these masks, ROOT must be the one around them."""
    some = sample(masks)
    stems = ((folder, partners.stems_of(_names({folder: own}))) for folder, own in others.items())
    around = posixpath.commonpath([f for f, own in stems if partners.endings(own, some)] or [b""])
    if around and not all(folder.startswith(around + b"/") for folder in others):
        place = text.child_path(origin, min(masks).partition(title + b"/")[0] + title)
        flags = partners.as_flags("--masks", place, endings)
        return f"give {shlex.quote(text.child_path(origin, around))} as ROOT, and add {flags}"
    return f"add {partners.as_flags('--masks', text.show(title), endings)}"


def _doubt(origin: str, what: str, advice: str) -> None:
    doubt(
        f"{origin} has {what}, which must be masks and not images. To store them with their "
        f"images, {advice}. Otherwise move them away, or name the classes with --classes."
    )
