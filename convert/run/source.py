"""From a job's ROOT and LIST to its entries, and a reader for their bytes."""

import io
import os
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from convert import text
from convert.dataset import source
from convert.entries import MAX_NAME_BYTES, Entries
from convert.errors import ConvertError
from convert.job import Job, PathLike, report_paths
from convert.labels import cifar, content, devkit
from convert.labels.boxes.voc import MAX_XML_BYTES, parse_voc
from convert.labels.class_file import read_classes
from convert.labels.folders import class_folders, is_junk
from convert.labels.lines import Exists
from convert.labels.rules import Rules
from convert.labels.spelling import respell
from convert.labels.textfile import read_document
from convert.storage.archive import Archive
from convert.storage.folder import Folder
from convert.storage.inventory import ArchiveNames
from convert.storage.root import Root, open_input, open_root


def load(job: Job) -> tuple[Entries, Root]:
    rules = _rules(job)
    if job.list_file is None and source.is_dataset(job.root):
        return source.load_dataset(job, rules.classes)
    if job.list_file is None and cifar.is_cifar(job):
        return cifar.load_cifar(job, rules)
    root = open_root(job)
    if job.list_file is None:
        names = _without_outputs(root.names(), job)
        packed = isinstance(root, Archive) and not root.inside
        entries = class_folders(names, text.show(job.root), rules, packed)
        cifar.refuse_download(entries)
        return _checked(entries), root
    if devkit.is_ground_truth(job.list_file):
        return devkit.load_ground_truth(job.list_file, rules), root
    origin = text.show(job.list_file)
    documents = _xml_files(job.list_file, job.retry_seconds)
    exists = root.exists
    if isinstance(root, Archive):
        # For VOC, one likely name after another is tried, so a guess would take the first.
        voc = documents is not None or origin.lower().endswith(".xml")
        exists = ArchiveNames(root).holds if voc else ArchiveNames(root).seems_to_hold
    if documents is not None:
        return _annotation_folder(documents, origin, exists, rules, job.to), root
    with open_input(job.list_file) as file:
        return read_entries(file, origin, exists, rules, job.to), root


def read_entries(file: BinaryIO, origin: str, exists: Exists, rules: Rules, to: str) -> Entries:
    return _checked(respell(content.parse(file, origin, exists, rules, to), exists))


def _rules(job: Job) -> Rules:
    if job.classes is None:
        return Rules(None, job.multi_label)
    if own := source.own_classes(job.classes):
        return Rules(own, job.multi_label)
    with open_input(job.classes) as file:
        return Rules(read_classes(file, text.show(job.classes)), job.multi_label)


def _without_outputs(names: Iterator[bytes], job: Job) -> Iterator[bytes]:
    """In `convert imageset . out`, what the job writes is no image."""
    root = os.path.realpath(job.root)
    out, *files = (
        os.fsencode(os.path.relpath(os.path.realpath(path), root))
        for path in (job.out, *report_paths(job), job.mean or job.out)
    )
    return (name for name in names if not name.startswith(out + b"/") and name not in files)


def _annotation_folder(
    documents: dict[bytes, bytes], origin: str, exists: Exists, rules: Rules, to: str
) -> Entries:
    if not documents:
        raise ConvertError(
            f"{origin} is a folder, and holds no Pascal VOC XML files. Give a file as "
            "LIST, or no LIST if ROOT has a folder for each class."
        )
    content.check_boxes_fit(origin, rules, to)
    named = (
        (path, f"{origin.rstrip('/')}/{text.show(path)}", documents.pop(path))
        for path in sorted(documents)
    )
    return _checked(respell(parse_voc(named, origin, exists, rules.classes), exists))


def _xml_files(folder: PathLike, retry_seconds: float) -> dict[bytes, bytes] | None:
    """The content of each, if LIST is a folder: on a disk, or in an archive."""
    location, files = os.fsdecode(folder), {}
    if os.path.isdir(location):
        for path in filter(_is_xml, Folder(location, retry_seconds).names()):
            with open_input(whole := os.path.join(location, os.fsdecode(path))) as file:
                files[path] = read_document(file, text.show(whole), MAX_XML_BYTES)
        return files
    archive = None if os.path.splitext(location)[1] else Archive.find(location, retry_seconds)
    if not archive or not archive.inside:
        return None
    with archive.walk() as walk:
        for member in walk:
            if (name := archive.relative(member)) and _is_xml(name) and not member.link:
                origin = f"{text.show(location)}/{text.show(name)}"
                files[name] = read_document(
                    io.BytesIO(archive.document(member)), origin, MAX_XML_BYTES
                )
    return files or None


def _is_xml(name: bytes) -> bool:
    return name.lower().endswith(b".xml") and not is_junk(name)


def _checked(entries: Entries) -> Entries:
    lengths = np.diff(entries.offsets)
    if lengths[longest := int(lengths.argmax())] - 1 > MAX_NAME_BYTES:
        raise ConvertError(
            f"{entries.origin}:{entries.lines[longest]}: the name "
            f"{text.show(entries.name(longest)[:60])}... is past the limit of {MAX_NAME_BYTES} "
            "bytes that a key holds. Move its first folders into ROOT."
        )
    return entries
