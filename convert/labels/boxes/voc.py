"""Boxes in Pascal VOC's XML: a file for each image, or one file with many <annotation>s."""

import math
import posixpath
from collections.abc import Iterable
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from convert import text
from convert.entries import Entries
from convert.errors import ConvertError, doubt
from convert.labels.boxes.builder import BoxesBuilder, Edges, from_centre, from_corners, number
from convert.labels.classes import Classes
from convert.labels.errors import LineError
from convert.labels.files.documents import read_documents
from convert.labels.files.left_out import with_left_out
from convert.labels.files.matching import respell
from convert.labels.files.names import ENDS_AS_IMAGE, is_junk
from convert.labels.rules import Rules
from convert.labels.textfile import raw, without_query
from convert.names import plain_name
from convert.storage.root import Exists, FileRoot, folder_of

_USUAL_SUFFIXES = (b".jpg", b".JPEG", b".png", b".jpeg", b".JPG")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_file(content: bytes, origin: str, exists: Exists, classes: Classes | None) -> Entries:
    path = raw(posixpath.basename(without_query(origin)))
    return _parse([(path, origin, content)], origin, exists, classes)


def read_folder(location: str, names: list[bytes], root: FileRoot, rules: Rules) -> Entries:
    origin, xml = text.show(location), {name for name in names if name[-4:].lower() == b".xml"}
    documents = read_documents(location, xml, as_saved=True)
    # Likely names are tried in turn, and an inexact finder would accept the first.
    exists = root.finder(exact=True)
    named = ((p, text.child_path(origin, p), documents.pop(p)) for p in sorted(documents))
    entries = respell(_parse(named, origin, exists, rules.classes), exists)
    reason = "it has no XML file. If it shows no object, give it one without <object>"
    return with_left_out(entries, dict.fromkeys(_unlisted_neighbours(entries, root), reason))


def _unlisted_neighbours(entries: Entries, root: FileRoot) -> list[bytes]:
    """The other images in the folders of these. Those elsewhere may be masks, or another split."""
    listed = {plain_name(name) for _, names in entries.name_batches() for name in names}
    places, stems = set(map(folder_of, listed)), {name.rpartition(b".")[0] for name in listed}
    images = (
        name for name in root.names_in(places) if ENDS_AS_IMAGE.search(name) and not is_junk(name)
    )
    return [
        name
        for name in images
        if (plain := plain_name(name)).rpartition(b".")[0] not in stems
        and folder_of(plain) in places
    ]


def _parse(
    documents: Iterable[tuple[bytes, str, bytes]],
    origin: str,
    exists: Exists,
    classes: Classes | None,
) -> Entries:
    """Each document is its path inside LIST, its name for messages, and its content."""
    builder, place = BoxesBuilder(origin, classes), 0
    for path, shown, content in documents:
        top = _tree(content, shown)
        annotations = [top] if top.tag == "annotation" else top.findall("annotation")
        if not annotations:
            raise ConvertError(
                f"{shown}: this is not Pascal VOC XML, which has <annotation>. CVAT's own format "
                "is not read, so export such a task as COCO, PASCAL VOC or YOLO."
            )
        for annotation in annotations:
            line, place = annotation.attrib["line"], place + 1
            try:
                name = _image_name(annotation, path if annotation is top else b"", exists)
                if name in builder:
                    raise LineError(
                        f"{text.show(name)} has two <annotation>s. Correct <filename>, or "
                        "remove it to use the image that has the XML file's name"
                    )
                if annotation is top and (other := _image_named_like_file(path, name, exists)):
                    doubt(
                        f"{shown}:{line}: <filename> is {text.show(name)}, but the boxes may also "
                        f"belong to {text.show(other)}. If the files were renamed after labelling, "
                        "remove <filename>. Otherwise name the XML file after its image."
                    )
                frame = (_text(annotation, f"size/{side}") for side in ("width", "height"))
                image = builder.image(name, place, *frame)
            except LineError as error:
                raise error.at(shown, line) from None
            for item in annotation.findall("object"):
                with builder.one_box(image, f"{shown}:{item.attrib['line']}"):
                    difficult = _text(item, "difficult").lower() in ("1", "true")
                    members = {"difficult": int(difficult)}
                    builder.box(image, _text(item, "name"), *_box(item), members)
    return builder.entries()


def _box(item: Element) -> tuple[Edges, float]:
    """With its rotation in degrees, as roLabelImg and CVAT write it."""
    if item.find("bndbox") is None and item.find("robndbox") is not None:
        tags = ("cx", "cy", "w", "h", "angle")
        *edges, angle = (number(_text(item, f"robndbox/{tag}"), f"<{tag}>") for tag in tags)
        return from_centre(*edges), math.degrees(angle)
    corners = (number(_text(item, f"bndbox/{tag}"), f"<{tag}>") for tag in _CORNERS)
    turn = _text(item, "attributes/attribute[name='rotation']/value")
    return from_corners(*corners), number(turn or 0, "its rotation")


def _image_named_like_file(path: bytes, name: bytes, exists: Exists) -> bytes | None:
    """An image other than `name` that has the XML file's name."""
    stem = posixpath.splitext(posixpath.basename(path))[0]
    own, extension = posixpath.splitext(posixpath.basename(name))
    if not stem or stem in (own, own + extension):
        return None
    beside = posixpath.join(posixpath.dirname(name), stem)
    return next(filter(exists, (beside + end for end in (extension, *_USUAL_SUFFIXES))), None)


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _image_name(annotation: Element, path: bytes, exists: Exists) -> bytes:
    """<filename> often lacks its folder or extension, or dates from before a renaming."""
    given, folder = (_text(annotation, tag).encode() for tag in ("filename", "folder"))
    given = given.replace(b"\\", b"/")
    beside, stem = posixpath.dirname(path), posixpath.splitext(posixpath.basename(path))[0]
    if ENDS_AS_IMAGE.search(given):
        names = [given, posixpath.basename(given), stem + posixpath.splitext(given)[1]]
    else:
        names = [given + extension for extension in (b"", *_USUAL_SUFFIXES) if given]
    names += [stem + extension for extension in _USUAL_SUFFIXES if stem]
    if not names:
        raise LineError("<filename> is missing")
    places = (beside, b"", folder, b"JPEGImages")
    tried = dict.fromkeys(posixpath.join(place, name) for name in names for place in places)
    found = next(filter(exists, tried), next(iter(tried)))
    own, extension = posixpath.splitext(found)
    if not given.endswith(extension):  # It was guessed, so another may fit as well.
        others = (own + end for end in _USUAL_SUFFIXES if end.lower() != extension.lower())
        if other := next(filter(exists, others), None):
            raise LineError(
                f"its image may be {text.show(found)} or {text.show(other)}. Write the whole name "
                "in <filename>, or move one away"
            )
    return found


def _tree(content: bytes, shown: str) -> Element:
    document = content.lstrip()  # Expat wants the declaration at the very start.
    above = content.count(b"\n", 0, len(content) - len(document))
    tree, parser = TreeBuilder(), expat.ParserCreate()

    def start(tag: str, _: object) -> None:
        tree.start(tag, {"line": str(above + parser.CurrentLineNumber)})

    def refuse(*_: object) -> None:  # An entity can expand without limit.
        line = above + parser.CurrentLineNumber
        raise ConvertError(f"{shown}:{line}: this declares an entity. Remove the DOCTYPE.")

    parser.StartElementHandler, parser.EndElementHandler = start, tree.end
    parser.CharacterDataHandler, parser.EntityDeclHandler = tree.data, refuse
    try:
        parser.Parse(document, True)
    except expat.ExpatError as error:
        raise ConvertError(
            f"{shown}:{above + error.lineno}: this is not valid XML: "
            f"{expat.ErrorString(error.code)}. It must be UTF-8, or declare its encoding."
        ) from None
    except (ValueError, LookupError):  # Expat lacks those of several bytes, such as GBK.
        raise ConvertError(f"{shown}: its encoding cannot be read. Save it as UTF-8.") from None
    return tree.close()
