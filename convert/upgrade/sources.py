"""The sources that an older release read in another way, so that its runs cannot simply go on.

No old parser is kept. Each test tells only that a fix may apply to a job.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from convert import formats
from convert.columns import BoxColumn, TagColumn
from convert.entries import Entries
from convert.fields import Boxes
from convert.formats.webdataset.codecs import caption_title
from convert.labels.files.left_out import without_left_out
from convert.labels.files.names import SPLITS
from convert.labels.rules import Rules
from convert.names import plain_cell, plain_names
from convert.plan import name_hashes
from convert.upgrade import UNRECORDED


def older_rules(rules: Rules, to: str) -> Rules:
    """Skips had no limit, and splits and fields were read only when asked for. In a format without
    boxes, --label-column asked for the labels alone."""
    if "--label-column" in rules.columns and not formats.get(to).holds(Boxes()):
        rules = replace(rules, box_format="none")
    return replace(rules, may_skip=True, join_splits=True, finds_fields=False)


def older_entries(entries: Entries) -> Entries:
    """Samples got new keys, and boxes had nothing beside their class."""
    label = entries.label.bare() if isinstance(entries.label, BoxColumn) else entries.label
    return replace(entries, keys=None, label=label)


def as_begun(stored: dict[str, Any], entries: Entries) -> Entries:
    """A run goes on without what this release adds to its list, if it began without that."""
    if entries.fingerprint() == stored.get("list"):
        return entries
    before = without_left_out(entries)
    columns = {title: cells for title, cells in before.columns.items() if title != "image_id"}
    candidates = before, replace(before, columns=columns)  # COCO's ids were not stored.
    return next((each for each in candidates if each.fingerprint() == stored.get("list")), entries)


def revision(
    stored: dict[str, Any], options: Mapping[str, Any], entries: Entries, list_differs: bool
) -> str | None:
    """What this release does otherwise than the one that wrote `stored`, for this job."""
    if stored["convert_version"] != UNRECORDED:
        return None
    if not list_differs:
        return next(_other_records(options, entries), None)
    cause = next(_other_lists(options, entries, stored["list"]["images"]), None)
    return cause and f"{cause} (unless the source itself has changed)"


def _other_lists(options: Mapping[str, Any], entries: Entries, images_before: int) -> Iterator[str]:
    same_length, classes = images_before == len(without_left_out(entries)), entries.classes
    has_tags, has_boxes = (isinstance(entries.label, kind) for kind in (TagColumn, BoxColumn))
    if same_length and os.path.basename(options["classes"] or "") == "classes.json":
        yield "gives all the splits of a recipe one numbering of the classes"
    is_subset = options["limit"] or options["max_per_class"] or options["exclude"]
    if is_subset and _has_odd_names(entries):
        yield "chooses an image in the same way however its name is spelled"
    if options["max_per_class"] and has_tags:
        yield "counts each of the tags as a class"
    if entries.attached:
        yield "stores a sample's other images too"
    if options["list_file"] is None and entries.unit == "record":
        yield "finds a dataset's shards and samples in another way, and joins its classes by name"
    elif options["list_file"] is None and _has_split_folders(entries):
        yield "takes no folder such as train or val for a class"
    elif options["list_file"] is None and not os.path.isdir(options["root"]):
        yield "reads the links and the names in an archive, or at a URL, in another way"
    if same_length and all(map(str.isdigit, classes)) and list(classes) != sorted(classes):
        yield "sorts classes whose names are numerals as numbers"
    if options["list_file"] is None and len(np.setdiff1d(entries.main_classes, -1)) < len(classes):
        yield "gives an empty class folder its number"
    if has_boxes and entries.faults:
        yield "skips an image that has an unreadable box"
    if has_boxes or entries.unit == "image":
        yield "numbers every class that a source declares, and matches its images more exactly"
    is_table = entries.columns or options["group_column"] or has_tags or entries.unit == "row"
    if same_length and is_table:
        yield "reads a table's text, columns, tags and declared classes in another way"
    if entries.classes and (entries.main_classes == -1).any():
        yield "keeps the label -1, and makes no class of it"


def _other_records(options: Mapping[str, Any], entries: Entries) -> Iterator[str]:
    is_drawn, is_stable = options["split"] and not entries.folds, options["split_stable"]
    has_tags, has_boxes = (isinstance(entries.label, kind) for kind in (TagColumn, BoxColumn))
    if is_drawn and (groups := entries.groups):
        cells = map(groups.text, range(len(groups)))
        if any(plain_cell(cell) != cell.strip() for cell in cells):
            yield "keeps a group together however it is spelled"
    elif is_drawn and _has_odd_names(entries) and (is_stable or _has_repeats(entries)):
        yield "gives an image the same split however its name is spelled"
    elif is_drawn and has_tags and not is_stable:
        yield "gives each split its share of all the tags"
    kinds = {title: column.field for title, column in entries.columns.items()}
    if options["to"] == "webdataset" and caption_title(kinds) not in (None, "caption"):
        yield "also stores the text as each sample's .txt"
    keeps_files = options["encoded"] and not (
        options["resize"] or options["quality"] or options["encode_type"][:1].isalpha()
    )
    if options["to"] in ("lmdb", "leveldb") and options["gray"] and keeps_files:
        yield "applies --gray to the files that --encoded keeps"
    if options["label_offset"] and not has_boxes and (entries.main_classes < 0).any():
        yield "does not add --label-offset to a negative label"


def _has_split_folders(entries: Entries) -> bool:
    return any(part.lower() in SPLITS for part in entries.name(0).split(b"/")[:-1])


def _has_odd_names(entries: Entries) -> bool:
    return any(plain_names(names) != names for _, names in entries.name_batches())


def _has_repeats(entries: Entries) -> bool:
    return len(np.unique(name_hashes(entries))) < len(entries)
