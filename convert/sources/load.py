"""From a job's ROOT and LIST to its entries, and a reader for their bytes."""

import dataclasses
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from convert import text
from convert.entries import MAX_NAME_BYTES, Entries
from convert.errors import ConvertError
from convert.job import Job, PathLike
from convert.sources import cifar, content, dataset, devkit
from convert.sources.box_xml import MAX_XML_BYTES, parse_voc
from convert.sources.classes import read_classes
from convert.sources.folders import class_folders, is_litter
from convert.sources.labels import Rules
from convert.sources.lines import Exists
from convert.sources.root import Root, open_input, open_root, shown
from convert.sources.spelling import respell
from convert.sources.textfile import read_document

_ARCHIVE = re.compile(r"(?i)\.(tar|zip|tgz|tar\.\w+)/*$")
_NO_RULES = Rules()


def load(job: Job) -> tuple[Entries, Root]:
    if job.list_file is None and dataset.is_dataset(job.root):
        return dataset.load_dataset(job)
    rules = _rules(job)
    if job.list_file is None and cifar.is_cifar(job):
        return cifar.load_cifar(job, rules)
    root = open_root(job)
    if job.list_file is None:
        packed = bool(_ARCHIVE.search(os.fsdecode(job.root))) and not os.path.isdir(job.root)
        return _checked(class_folders(root.names(), shown(job.root), rules, packed)), root
    if devkit.is_ground_truth(job.list_file):
        return devkit.load_ground_truth(job.list_file, rules), root
    if os.path.isdir(job.list_file):
        return _annotation_folder(job, job.list_file, root.exists, rules), root
    with open_input(job.list_file) as file:
        return read_entries(file, shown(job.list_file), root.exists, rules, job.to), root


def read_entries(
    file: BinaryIO, origin: str, exists: Exists, rules: Rules = _NO_RULES, to: str = "lmdb"
) -> Entries:
    return _checked(respell(content.parse(file, origin, exists, rules, to), exists))


def _rules(job: Job) -> Rules:
    if job.classes is None:
        return Rules(None, job.multi_label)
    with open_input(job.classes) as file:
        return Rules(read_classes(file, shown(job.classes)), job.multi_label)


def _annotation_folder(job: Job, folder: PathLike, exists: Exists, rules: Rules) -> Entries:
    origin = shown(folder)
    names = open_root(dataclasses.replace(job, root=folder)).names()
    paths = sorted(name for name in names if name[-4:].lower() == b".xml" and not is_litter(name))
    if not paths:
        raise ConvertError(
            f"{origin} is a folder, and holds no Pascal VOC XML files. Give a file as LIST, or no "
            "LIST if ROOT has a folder for each class."
        )
    content.check_boxes_fit(origin, rules, job.to)

    def documents() -> Iterator[tuple[bytes, str, bytes]]:
        for path in paths:
            location = os.path.join(folder, os.fsdecode(path))
            with open_input(location) as file:
                document = read_document(file, shown(location), MAX_XML_BYTES)
            yield path, shown(location), document

    return _checked(respell(parse_voc(documents(), origin, exists, rules.classes), exists))


def _checked(entries: Entries) -> Entries:
    lengths = np.diff(entries.offsets)
    if lengths[longest := int(lengths.argmax())] - 1 > MAX_NAME_BYTES:
        raise ConvertError(
            f"{entries.origin}:{entries.lines[longest]}: the name "
            f"{text.show(entries.name(longest)[:60])}... is past the limit of {MAX_NAME_BYTES} "
            "bytes that a key holds. Move its first folders into ROOT."
        )
    return entries
