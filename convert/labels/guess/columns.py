"""Which columns of a table hold the images and the labels, as their titles and cells show."""

import re
import shlex
from collections.abc import Collection

from convert import text
from convert.entries import Entries
from convert.errors import ConvertError, doubt, log
from convert.labels.files.matching import Files
from convert.labels.files.names import ENDS_AS_IMAGE
from convert.labels.rules import Rules
from convert.labels.splits import names_splits
from convert.labels.tables.table import Roles, Table
from convert.labels.textfile import raw, suffix_of
from convert.storage.root import Exists

_ROWS_TRIED = 12
_LABEL_TITLE = re.compile(r".*(label|class|categor|target).*|y[0-9]*")
_PLAIN_LABEL_TITLE = re.compile(r"(label|class|category|target)(e?s|name|id|idx|index)?|y")
_CAPTION_TITLE = re.compile(r".*(caption|prompt|sentence|transcript).*|(alt)?text|description")
_COUNTER_TITLE = re.compile(r"|unnamed[0-9]*|(image|img|file)?id|index|idx")
_OTHER_TITLE = re.compile(
    _COUNTER_TITLE.pattern + r"|(image|img|file)?(width|height|size|url)|no|row|line"
    r"|notes?|comments?|reason|date|split|subset|set|fold|source|license"
)
_ROW_NUMBER = re.compile(rb"[0-9]{1,18}")
_MANY_ROWS = 50
_NAMES_SAMPLED, _FEW_CLASSES, _WORDS_IN_A_CAPTION = 20_000, 20, 4
_STRUCTURE = re.compile(r"\[\s*[-0-9\"'{[\]].*|\{\s*[\"'}].*|\([-0-9., ]+,[-0-9., ]+\)")
_FILE = re.compile(r".*\.(?:txt|json|xml|np[yz]|mat|nii(?:\.gz)?|dcm|exr|wav|mp[34])", re.I)


def image_column(table: Table, taken: set[int], files: Files) -> int:
    """Files are looked up only if no column ends in an image's extension, or several do."""
    cells = {at: table.cells(at)[:_ROWS_TRIED] for at in range(table.width) if at not in taken}
    ending = [at for at, some in cells.items() if any(map(ENDS_AS_IMAGE.search, some))]
    local = [at for at in ending if b"://" not in cells[at][0]]
    if len(ending) == 1 and local:
        return ending[0]
    there = [at for at in ending[:8] if b"\0" not in cells[at][0] and files.exists(cells[at][0])]
    if there or local:
        return (there or local)[0]
    for test in (files.exists, files.has_id):
        if (found := _best_column(table, list(cells)[:64], test)) is not None:
            return found
    if ending:
        return ending[0]
    raise ConvertError(
        f"{table.top}: none of the columns ({table.shown(range(table.width))}) names an image "
        "that is under ROOT. Check ROOT, or name the column with --image-column."
    )


def _best_column(table: Table, columns: list[int], test: Exists) -> int | None:
    """Where files are numbered, labels and row numbers name files too, but fewer."""
    found: dict[int, list[bytes]] = {}
    for at in columns:
        cells = [cell for cell in table.cells(at)[:_ROWS_TRIED] if b"\0" not in cell]
        if _PLAIN_LABEL_TITLE.fullmatch(table.titles[at]) or not any(map(test, cells[:3])):
            continue
        there = list(filter(test, distinct := dict.fromkeys(cells)))
        if 2 * len(there) + (at == 0) > len(distinct):
            found[at] = there
    most = max(map(len, found.values()), default=0)
    best = [at for at in found if len(found[at]) == most]
    if any(found[at] != found[best[0]] for at in best):
        raise ConvertError(
            f"{table.top}: several columns may name the image ({table.shown(best)}). Choose one "
            "with --image-column."
        )
    return best[-1] if best else None


def label_columns(table: Table, roles: Roles, rules: Rules) -> list[int] | None:
    """None stands for all the cells beside the image, where rows may differ in length."""
    unused = roles.unused(table)
    if (roles.sources or rules.sources or rules.keep_word() == "all") and not rules.multi_label:
        titled = [at for at in unused if _PLAIN_LABEL_TITLE.fullmatch(table.titles[at])]
        exact = [at for at in titled if table.titles[at] == "label"]
        if len(exact or titled) > 1:
            raise _which_label(table, titled)
        return exact or titled
    if not table.header:
        _refuse_row_numbers(table, unused)
        return unused if len(roles.used) > 1 else None
    if rules.multi_label and not rules.tags:
        return _several_labels(table, roles)
    tags = [at for at in unused if table.titles[at] in ("tag", "tags")]
    columns = tags if rules.tags and len(tags) == 1 else _one_label(table, roles)
    if not columns and (spare := label_candidates(table, roles)[1] if roles.keep else unused):
        log.warning(
            f"{table.top}: no column is read as the label. If one of these is, name it with "
            f"--label-column: {table.shown(spare)}."
        )
    return columns


def split_column(table: Table, taken: set[int]) -> list[int]:
    titled = (at for at in range(table.width) if at not in taken)
    return [at for at in titled if names_splits(table.titles[at], table.cells(at))][:1]


def label_candidates(table: Table, roles: Roles) -> tuple[list[int], list[int]]:
    """The columns whose titles suggest a label, and all whose titles suggest nothing else."""
    free, titles = roles.unused(table), table.titles
    also = [at for at in roles.keep if _PLAIN_LABEL_TITLE.fullmatch(titles[at])]
    titled = [at for at in sorted({*free, *also}) if _LABEL_TITLE.fullmatch(titles[at])]
    return titled, sorted({*also, *(at for at in free if not _OTHER_TITLE.fullmatch(titles[at]))})


def _one_label(table: Table, roles: Roles) -> list[int]:
    (titled, useful), titles = label_candidates(table, roles), table.titles
    columns, free = titled or useful, roles.unused(table)
    has_captions = any(_CAPTION_TITLE.fullmatch(titles[at]) for at in roles.keep)
    if has_captions and not titled:  # Such a table need have no label.
        cells = table.cells(useful[0]) if len(useful) == 1 else []
        columns = useful if 1 < len(set(cells)) < len(cells) else []
    if len(columns) > 1:
        exact = [at for at in columns if titles[at] == "label"]
        if len(exact) != 1:
            raise _which_label(table, columns)
        return exact
    if columns and len(useful) > 1 and not _PLAIN_LABEL_TITLE.fullmatch(titles[columns[0]]):
        doubt(_which_label(table, useful))
    if not columns and table.width == 2 and len(free) == 1 and not titles[free[0]]:
        return free
    return columns


def _which_label(table: Table, columns: list[int]) -> ConvertError:
    numbers = all(map(table.is_numeric, columns))
    return ConvertError(
        f"{table.top}: several columns may hold the label ({table.shown(columns)}). Choose "
        f"one with --label-column{', or add --multi-label to keep all' if numbers else ''}. For "
        "none, add --nolabel."
    )


def _several_labels(table: Table, roles: Roles) -> list[int]:
    (titled, useful), titles = label_candidates(table, roles), table.titles
    free = [at for at in roles.unused(table) if not _COUNTER_TITLE.fullmatch(titles[at])]
    kept = [at for at in useful if at in titled or table.is_numeric(at)] or useful
    if words := sorted({*useful} - {*kept}):
        log.warning(
            f"{table.top}: columns that hold no plain numbers are not read: {table.shown(words)}."
        )
    if numbers := sorted(filter(table.is_numeric, {*free} - {*kept})):
        doubt(
            f"{table.top}: the columns {table.shown(numbers)} hold numbers, but their titles are "
            "not those of labels. Name all the labels with --label-column."
        )
    return kept


def _refuse_row_numbers(table: Table, columns: list[int]) -> None:
    """MXNet's .lst files have no header, and begin each row with its number. So may pandas'."""
    cells = table.cells(0)
    if columns[:1] != [0] or len(columns) < 2 or not all(map(_ROW_NUMBER.fullmatch, cells)):
        return
    numbers = set(map(int, cells))
    counts_up = len(numbers) > 2 and max(numbers) <= len(numbers)
    if len(numbers) == len(table.sample) and (
        counts_up or len(numbers) >= _MANY_ROWS or suffix_of(table.origin) == ".lst"
    ):
        doubt(
            f"{table.origin}:{table.sample[0][0]}: the first column looks like a row number, not "
            f"a label. To read the others, add --label-column {table.typed(columns[1:])}."
        )


def refuse_unlikely_classes(entries: Entries, table: Table, column: int) -> None:
    """For a column that was taken for the label, and turns out to hold no classes."""
    names, title = entries.classes[:_NAMES_SAMPLED], table.titles[column]
    example, typed = names[0], table.typed([column])
    advice = f"To store it as it is, add --keep {typed}."
    if all(map(_STRUCTURE.fullmatch, names)):
        what = "lists or objects"
        advice += " For lists of tags, add --tags ',', and for vectors, --multi-label."
    elif all(ENDS_AS_IMAGE.search(raw(name)) or _FILE.fullmatch(name) for name in names):
        what = "names of files"
        advice += (
            f" If those are the images, add --image-column. For masks, add --masks {typed}, and "
            f"for second images, --pair NAME={typed}."
        )
    elif not _LABEL_TITLE.fullmatch(title) and _are_texts(entries, title):
        what, advice = "text", f"To store it, add --captions {typed} or --keep {typed}."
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
    if _CAPTION_TITLE.fullmatch(title) and (words > 1 or count == len(entries)):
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
