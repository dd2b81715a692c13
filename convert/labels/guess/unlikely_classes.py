"""Stops for a column that was taken for the label, and turns out to hold no classes."""

import re
import shlex
from collections.abc import Collection

from convert import text
from convert.entries import Entries
from convert.errors import doubt, log
from convert.labels.files.names import ENDS_AS_IMAGE
from convert.labels.guess.label_columns import CAPTION_TITLE, LABEL_TITLE
from convert.labels.tables.table import Table
from convert.labels.textfile import raw

_NAMES_SAMPLED, _FEW_CLASSES, _WORDS_IN_A_CAPTION = 20_000, 20, 4
_STRUCTURE = re.compile(r"\[\s*[-0-9\"'{[\]].*|\{\s*[\"'}].*|\([-0-9., ]+,[-0-9., ]+\)")
_FILE = re.compile(r".*\.(?:txt|json|xml|np[yz]|mat|nii(?:\.gz)?|dcm|exr|wav|mp[34])", re.I)


def refuse_unlikely_classes(entries: Entries, table: Table, column: int) -> None:
    if table.class_names(column):  # The file itself says that they are classes.
        return
    names, title = entries.classes[:_NAMES_SAMPLED], table.titles[column]
    example, typed = names[0], table.typed([column])
    advice = f"To store it as it is, add --keep {typed}."
    if all(map(_STRUCTURE.fullmatch, names)):
        what = "lists or objects"
        advice += " For lists of tags, add --tags ',', and for vectors, --multi-label."
    elif all(ENDS_AS_IMAGE.search(raw(name)) or _FILE.fullmatch(name) for name in names):
        what = "names of files"
        advice += " If those are the images, add --image-column."
    elif not LABEL_TITLE.fullmatch(title) and _are_texts(entries, title):
        what = "text"
    elif separator := _tag_separator(names):
        what, example = "several tags in a cell", next(one for one in names if separator in one)
        advice = f"To keep them all, add --tags {shlex.quote(separator)}."
    else:
        if _are_made_of_others(names, " "):
            log.warning(
                f"{table.top}: some classes in the column {table.shown([column])} are made of "
                "other classes' names. If a cell holds several tags, add --tags ' '."
            )
        return
    doubt(
        f"{table.top}: the column {table.shown([column])} seems to hold {what}, such as "
        f"'{text.show(example[:60])}'. {advice} To take each cell as a class, add --label-column "
        f"{typed}."
    )


def _are_texts(entries: Entries, title: str) -> bool:
    """Captions, paths and the like, which hardly repeat."""
    names, count = entries.classes[:_NAMES_SAMPLED], len(entries.classes)
    words = sum(len(name.split()) for name in names) / len(names)
    is_long = words >= _WORDS_IN_A_CAPTION
    if CAPTION_TITLE.fullmatch(title) and (words > 1 or count == len(entries)):
        return True
    if count == len(entries) > 1:
        return is_long or count > _FEW_CLASSES or all("/" in name for name in names)
    return is_long and count > max(_FEW_CLASSES, len(entries) / 2)


def _tag_separator(names: Collection[str]) -> str | None:
    """The character at which some names fall into parts that look like classes of their own."""
    for separator in "|;,+/":
        parts = [{part.strip() for part in name.split(separator)} - {""} for name in names]
        if not (several := [some for some in parts if len(some) > 1]):
            continue
        uses = sum(map(len, parts)) / len(set().union(*parts))
        reused = separator in ",+" and len(several) > 1 and uses >= 1.3
        if separator in "|;" or reused or _are_made_of_others(names, separator):
            return separator
    return None


def _are_made_of_others(names: Collection[str], separator: str) -> bool:
    whole = set(names)
    several = [{*map(str.strip, name.split(separator))} for name in names if separator in name]
    return sum(parts <= whole for parts in several) > len(several) / 4
