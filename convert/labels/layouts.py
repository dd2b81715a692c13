"""What else a folder of images may be than class folders, as the files among them show."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from itertools import islice

from convert import text
from convert.errors import doubt, ignoring_damage
from convert.labels.files.documents import read_documents
from convert.labels.textfile import as_name
from convert.storage.locations import open_input

Images = Mapping[bytes, bytearray]
"""By folder, as `folders.by_folder` gives them."""
CAPTION_ENDINGS = (".txt", ".caption")
_SAMPLED, _READ, _DOCUMENTS_TRIED, _HEAD_BYTES = 50, 8, 4, 1 << 20
_YOLO_ROW = re.compile(rb"\W*[0-9]+(\.0+)?(\s+-?[0-9.]+(e-?[0-9]+)?){4,}\s*")
_ANNOTATIONS = re.compile(rb"(?i)(^|/)(_annotations[^/]*|instances_[^/]*|[^/]*\.coco)\.(json|csv)$")
_BOX_KEYS = re.compile(rb'"(bbox|coordinates)"\s*:|\A[^\n]*\b(x_?min|bbox)')
_COCO_KEYS = re.compile(rb'(?s)\A\W*\{.*"images"\s*:\s*\[\s*\{.*"file_name"')
_DOWNLOADED = re.compile(rb"(^|/)[0-9]{5,}_stats\.json$")


def sample(images: Images) -> list[bytes]:
    """Some from each folder."""
    most = max(2, _SAMPLED * 20 // len(images))
    return [
        folder + name
        for folder, names in images.items()
        for name in bytes(names[: 600 * most]).split(b"\0")[:-1][:most]
    ]


def _stem(name: bytes) -> bytes:
    return posixpath.splitext(name)[0]


def _beside(images: Images, others: list[bytes], ending: str) -> tuple[list[bytes], float]:
    """Some images' files with this ending, and the share of the images that have one."""
    if not (stems := {_stem(name): name for name in others if name.endswith(ending.encode())}):
        return [], 0
    every = (f + name for f, own in images.items() for name in bytes(own).split(b"\0")[:-1])
    found = list(map(stems.get, map(_stem, every)))
    return sorted(filter(None, found)), 1 - found.count(None) / len(found)


def has_yolo_rows(images: Images, others: list[bytes], top: str) -> bool:
    """Whether the text files beside the images hold boxes."""
    found = _beside(images, others, ".txt")[0]
    some = set(found[:: len(found) // _READ + 1])
    texts = read_documents(top, some, as_saved=True).values() if some else []
    rows = [row for own in texts for row in own.splitlines() if row.strip()]
    return bool(rows) and all(map(_YOLO_ROW.fullmatch, rows))


def caption_ending(images: Images, others: list[bytes], least_share: float) -> str | None:
    share, ending = max((_beside(images, others, own)[1], own) for own in CAPTION_ENDINGS)
    return ending if share > least_share else None


def is_downloaded(others: list[bytes]) -> bool:
    """Whether its folders are img2dataset's shards."""
    return any(map(_DOWNLOADED.search, others))


def refuse_annotations(images: Images, others: list[bytes], top: str) -> None:
    """A detection set needs its LIST."""
    origin, folders = text.show(top), sorted(images)
    xml = [name for name in others if name.lower().endswith(b".xml")]
    stems = {_stem(posixpath.basename(name)) for name in xml}
    some = [posixpath.basename(name) for name in sample(images)] if xml else []
    has_layout = any(b"/JPEGImages/" in b"/" + folder for folder in folders)
    if xml and (has_layout or 2 * sum(_stem(name) in stems for name in some) > len(some)):
        places = (
            text.child_path(origin, posixpath.commonpath(own)).rstrip("/")
            for own in (
                [f for f in folders if b"JPEGImages" in f] or folders,
                list(map(posixpath.dirname, xml)),
            )
        )
        doubt(
            f"{origin} is a Pascal VOC set, whose folders are no classes. Give {next(places)} as "
            f"ROOT, and {next(places)} as LIST. For the folders as classes, add --box-format none."
        )
    if found := next(_annotation_files(images, others, top), None):
        words = re.findall(rb"[a-z]+[0-9]*", found.lower())
        inside = [folder for folder in folders if folder.startswith(posixpath.dirname(found))]
        named = [f for f in folders if set(f.lower().split(b"/")) & set(words) - {b"images"}]
        place = posixpath.commonpath(named or inside or folders)
        doubt(
            f"{origin} has annotations, so its folders are no classes. Give "
            f"{text.child_path(origin, place).rstrip('/')} as ROOT, or else the folder in which "
            f"its names begin, and {text.child_path(origin, found)} as LIST. For the folders as "
            "classes, add --box-format none."
        )


def _annotation_files(images: Images, others: list[bytes], top: str) -> Iterator[bytes]:
    yield from sorted(filter(_ANNOTATIONS.search, others))
    stems = set(map(_stem, sample(images)))
    documents = [name for name in others if name.lower().endswith((b".json", b".csv"))]
    if not stems.isdisjoint(map(_stem, documents)):  # Each image has its own.
        return
    for name in islice(sorted(documents, key=len), _DOCUMENTS_TRIED):
        with (
            ignoring_damage(),
            open_input(posixpath.join(top, as_name(name))) as file,
        ):
            head = file.read(_HEAD_BYTES)
            if _BOX_KEYS.search(head) or (
                len(images) <= _DOCUMENTS_TRIED and _COCO_KEYS.match(head)
            ):
                yield name
