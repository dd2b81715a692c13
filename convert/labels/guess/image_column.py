"""Which column of a table names the images."""

from convert.errors import ConvertError
from convert.labels.files.names import ENDS_AS_IMAGE
from convert.labels.guess.label_columns import PLAIN_LABEL_TITLE
from convert.labels.tables.table import Table
from convert.storage.root import Exists

_ROWS_TRIED = 12


def image_column(table: Table, taken: set[int], exists: Exists, is_id: Exists) -> int:
    """Files are looked up only if no column ends in an image's extension, or several do."""
    cells = {at: table.cells(at)[:_ROWS_TRIED] for at in range(table.width) if at not in taken}
    ending = [at for at, some in cells.items() if any(map(ENDS_AS_IMAGE.search, some))]
    local = [at for at in ending if b"://" not in cells[at][0]]
    if len(ending) == 1 and local:
        return ending[0]
    there = [at for at in ending[:8] if b"\0" not in cells[at][0] and exists(cells[at][0])]
    if there or local:
        return (there or local)[0]
    for test in (exists, is_id):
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
        if PLAIN_LABEL_TITLE.fullmatch(table.titles[at]) or not any(map(test, cells[:3])):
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
