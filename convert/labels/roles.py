"""What each column of a table is for: as the options say, or else as its title and cells show."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from convert import formats, text
from convert.errors import ConvertError, doubt, log
from convert.fields import Text
from convert.labels.lines import ENDS_AS_IMAGE
from convert.labels.rules import Rules
from convert.labels.tables import Table
from convert.labels.textfile import suffix_of
from convert.storage.root import Exists

_ROWS_TRIED, _MANY_ROWS = 12, 50
_ROW_NUMBER = re.compile(rb"[0-9]{1,18}")
_LABEL_TITLE = re.compile(r".*(label|class|categor|target).*|y[0-9]*")
_PLAIN_LABEL_TITLE = re.compile(r"(label|class|category|target)(e?s|name|id|idx|index)?|y")
CAPTION_TITLE = re.compile(r".*(caption|prompt|sentence|transcript).*|(alt)?text|description")
_TAGS_TITLE = re.compile(r"tags?")
_COUNTER_TITLE = re.compile(r"|unnamed[0-9]*|(image|img|file)?id|index|idx")
_OTHER_TITLE = re.compile(
    _COUNTER_TITLE.pattern + r"|(image|img|file)?(width|height|size|url)|no|row|line"
    r"|notes?|comments?|reason|date|split|set|fold|source|license"
)
_STRUCTURE = re.compile(rb"\[\s*[-0-9\"'{[\]].*|\{\s*[\"'}].*|\([-0-9., ]+,[-0-9., ]+\)", re.S)
_FILE = re.compile(rb".*\.(?:txt|json|xml|np[yz]|mat|nii(?:\.gz)?|dcm|exr|wav|mp[34])", re.I)


@dataclass(frozen=True)
class Roles:
    """Which columns hold what, by index from 0."""

    image: int
    labels: list[int] | None = None
    """None for all the others in a row, however many it has."""
    boxes: list[int] = field(default_factory=list)
    frame: list[int] = field(default_factory=list)
    """The image's width and height, beside boxes."""
    angle: list[int] = field(default_factory=list)
    """By which a box is rotated."""
    keep: list[int] = field(default_factory=list)
    group: list[int] = field(default_factory=list)
    split: list[int] = field(default_factory=list)

    @property
    def used(self) -> set[int]:
        parts = self.labels or (), self.boxes, self.frame, self.keep, self.group, self.split
        return {self.image}.union(*parts, self.angle)

    def unused(self, table: Table) -> list[int]:
        """Empty columns without a title do not count."""
        used = self.used
        spare = (at for at in range(table.width) if at not in used)
        return [at for at in spare if table.titles[at] or table.cells(at)]

    def describe(self, table: Table) -> str:
        others = self.unused(table)
        labels, unused = (others, []) if self.labels is None else (self.labels, others)
        parts = {
            "image": [self.image],
            "labels" if len(labels) > 1 else "label": labels,
            "box": self.boxes,
            "image size": self.frame,
            "kept": self.keep,
            "group": self.group,
            "split": self.split,
            "unused": unused,
        }
        said = (f"{role}: {table.shown(columns)}" for role, columns in parts.items() if columns)
        return f"Columns: {'; '.join(said)}."


def named_roles(table: Table, rules: Rules) -> Roles:
    """The image's column, and those that the options name."""
    found = {
        option: [table.find(name, option) for name in names]
        for option, names in rules.columns.items()
    }
    image = found["--image-column"][0] if "--image-column" in found else table.name_column
    if image is None:
        raise ConvertError(
            f"{table.top}: none of the columns ({table.shown(range(table.width))}) names an image "
            "that is under ROOT. Check ROOT, or name the column with --image-column."
        )
    return Roles(
        image,
        found.get("--label-column"),
        found.get("--box-columns", []),
        keep=found.get("--keep", []),
        group=found.get("--group-column", []),
        split=found.get("--split-column", []),
    )


def image_column(table: Table, rules: Rules, exists: Exists, is_id: Exists) -> int | None:
    """Files are looked up only if no column ends in an image's extension, or several do."""
    options = ("--label-column", "--box-columns", "--split-column")
    taken = {table.find(name, flag) for flag in options for name in rules.columns.get(flag, ())}
    cells = {at: table.cells(at)[:_ROWS_TRIED] for at in range(table.width) if at not in taken}
    ending = [at for at, some in cells.items() if any(map(ENDS_AS_IMAGE.search, some))]
    local = [at for at in ending if b"://" not in cells[at][0]]
    if len(ending) == 1 and local:
        return ending[0]
    if there := [at for at in ending[:8] if b"\0" not in cells[at][0] and exists(cells[at][0])]:
        return there[0]
    if local:
        return local[0]
    for test in (exists, is_id):
        if (found := _best_column(table, list(cells)[:64], test)) is not None:
            return found
    return next(iter(ending), None)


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


def with_labels(table: Table, roles: Roles, rules: Rules) -> Roles:
    """Choose the label's columns, unless an option names them."""
    if roles.labels is not None:
        return roles
    if not table.header:
        roles = replace(roles, labels=roles.unused(table)) if len(roles.used) > 1 else roles
        columns = roles.unused(table) if roles.labels is None else roles.labels
        _refuse_row_numbers(table, columns)
        words = [at for at in columns if not table.is_numeric(at)]
        if words and not rules.tags and not (rules.multi_label and rules.classes):
            _refuse_several(table, columns, words[0])
    elif rules.multi_label and not rules.tags:
        return replace(roles, labels=_several_labels(table, roles))
    else:
        tags = [at for at in roles.unused(table) if _TAGS_TITLE.fullmatch(table.titles[at])]
        columns = tags if rules.tags and len(tags) == 1 else _one_label(table, roles)
        roles = replace(roles, labels=columns)
    if len(columns) == 1 and not rules.multi_label and not rules.classes:
        _refuse_other_content(table, columns[0])
    unused = label_candidates(table, roles)[1] if roles.keep else roles.unused(table)
    if not columns and unused:
        log.warning(
            f"{table.top}: no column is read as the label. If one of these is, name it with "
            f"--label-column: {table.shown(unused)}."
        )
    return roles


def label_candidates(table: Table, roles: Roles) -> tuple[list[int], list[int]]:
    """The columns whose titles suggest a label, and all whose titles suggest nothing else."""
    free, titles = roles.unused(table), table.titles
    also = [at for at in roles.keep if _PLAIN_LABEL_TITLE.fullmatch(titles[at])]
    titled = [at for at in sorted({*free, *also}) if _LABEL_TITLE.fullmatch(titles[at])]
    return titled, sorted({*also, *(at for at in free if not _OTHER_TITLE.fullmatch(titles[at]))})


def _one_label(table: Table, roles: Roles) -> list[int]:
    (titled, useful), titles = label_candidates(table, roles), table.titles
    columns, free = titled or useful, roles.unused(table)
    has_captions = any(CAPTION_TITLE.fullmatch(titles[at]) for at in roles.keep)
    if has_captions and not titled:  # Such a table need have no label.
        cells = table.cells(useful[0]) if len(useful) == 1 else []
        columns = useful if 1 < len(set(cells)) < len(cells) else []
    if len(columns) == 1 and not _PLAIN_LABEL_TITLE.fullmatch(titles[columns[0]]):
        one_hot = _one_hot(table, free)
        if columns[0] in one_hot and (len(one_hot) > 2 or len(useful) > 1):
            columns = one_hot
        elif len(useful) > 1:
            doubt(_which_label(table, sorted({*columns, *useful})))
    if len(columns) > 1:
        exact = [at for at in columns if titles[at] == "label"]
        if len(exact) != 1:
            raise _which_label(table, columns)
        return exact
    if not columns and table.width == 2 and len(free) == 1 and not titles[free[0]]:
        return free
    return columns


def _which_label(table: Table, columns: list[int]) -> ConvertError:
    numbers = all(map(table.is_numeric, columns))
    return ConvertError(
        f"{table.top}: several columns may hold the label ({table.shown(columns)}). Choose "
        f"one with --label-column{', or add --multi-label to keep all' if numbers else ''}."
    )


def _several_labels(table: Table, roles: Roles) -> list[int]:
    (titled, useful), titles = label_candidates(table, roles), table.titles
    free = [at for at in roles.unused(table) if not _COUNTER_TITLE.fullmatch(titles[at])]
    kept = {*titled, *filter(table.is_numeric, useful)} & set(useful) or set(useful)
    if kept and kept < (one_hot := set(_one_hot(table, free))):
        kept = one_hot
    if words := [at for at in useful if at not in kept]:
        log.warning(
            f"{table.top}: columns that hold no plain numbers are not read: {table.shown(words)}."
        )
    if numbers := [at for at in free if at not in kept and table.is_numeric(at)]:
        log.warning(
            f"{table.top}: by their titles, these columns are not read as labels: "
            f"{table.shown(numbers)}. To choose, name all the labels with --label-column."
        )
    return sorted(kept)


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
            f"a label. To read the others, add --label-column {option_value(table, columns[1:])}."
        )


def _refuse_several(table: Table, columns: list[int], likely: int) -> None:
    """For a table without a header, in which some of these columns hold words."""
    first = table.sample[0][1]
    if sum(any(first[at : at + 1]) for at in columns) > 1:
        raise ConvertError(
            f"{table.origin}:{table.sample[0][0]}: several columns may hold the label "
            f"({table.shown(columns)}). Choose one, as in --label-column {likely + 1}."
        )


def _one_hot(table: Table, columns: Iterable[int]) -> list[int]:
    """The columns of zeros and ones, if each row has a single one among them."""
    ones, zeros = {b"1", b"1.0"}, {b"0", b"0.0"}
    binary = [at for at in columns if (cells := set(table.cells(at))) and cells <= ones | zeros]
    sums = {sum(row[at] in ones for at in binary if at < len(row)) for _, row in table.sample}
    return binary if sums == {1} else []


def _refuse_other_content(table: Table, column: int) -> None:
    cells, name = table.cells(column), option_value(table, [column])
    if cells and all(map(_STRUCTURE.fullmatch, cells)):
        what, advice = "lists or objects", "If they are lists of tags, add --tags ','. "
        if all(re.fullmatch(rb"\[[-+0-9.eE, ]*\]", cell) for cell in cells):
            advice += "If they are vectors, add --multi-label. "
        elif b"{" in cells[0]:
            advice = ""
    elif cells and all(ENDS_AS_IMAGE.search(cell) or _FILE.fullmatch(cell) for cell in cells):
        what, advice = "names of files", "If those are the images, add --image-column. "
    else:
        return
    raise ConvertError(
        f"{table.top}: the column {table.shown([column])} holds {what}, such as "
        f"{text.show(cells[0][:60])}, and no classes. {advice}{keep_advice(name)} To take "
        f"them as classes anyway, add --label-column {name}."
    )


def is_titled_as_label(table: Table, column: int) -> bool:
    return bool(_LABEL_TITLE.fullmatch(table.titles[column]))


def keep_advice(name: str) -> str:
    return f"To store it as it is, add --keep {name}, with --to {formats.that_hold(Text())}."


def option_value(table: Table, columns: Iterable[int]) -> str:
    """The columns as the user would type them after an option, quoted for a shell."""
    names = ((table.name(at), str(at + 1)) for at in columns)
    return shlex.quote(",".join(n if n.isprintable() and "," not in n else at for n, at in names))
