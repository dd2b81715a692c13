"""The fields that the user's function adds or changes. A format must know them before it writes,
so the function is tried on a few samples."""

import contextlib
from collections.abc import Generator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from convert import formats, text
from convert.cell_types import NoTypeError, Unknown, common_to_all, common_type, settled
from convert.entries import NO_VALUE
from convert.errors import ConvertError
from convert.fields import Field, Image, Mask, Scalar
from convert.metrics import Metrics
from convert.plan import Shard
from convert.run.pools import open_pool
from convert.run.resolve import MASK_PAD, Conversion
from convert.storage.attached import WithAttached
from convert.storage.root import Sweep
from convert.workers.batch import FilePlace, Locator, Outcome, Place

_TRIED, _MOST_TRIED = 100, 2_000
_Types = dict[str, Field]


class _Swept(Locator):
    """The files of some rows, from one pass over a root that allows no other way."""

    def __init__(self, conversion: Conversion, order: NDArray[np.uint32]) -> None:
        _, entries, root = conversion
        self._per_row = 1 + len(root.parts)
        self._files: list[FilePlace] = [NO_VALUE] * (len(order) * self._per_row)
        have = np.zeros(len(self._files), np.bool_)
        sweep = Sweep.of(entries, order)._replace(wanted=~have, have=have)
        sweep_files = root.sweep_all if isinstance(root, WithAttached) else root.sweep
        with contextlib.closing(sweep_files(sweep, Metrics())) as found:
            for places, content in found:
                have[places] = True
                for place in places:
                    self._files[place] = content if isinstance(content, bytes) else str(content)
                if have.all():
                    break

    def places(self, shard: Shard, start: int, stop: int) -> list[Place]:
        step = self._per_row
        return [self._files[at * step : (at + 1) * step] for at in range(start, stop)]


def with_added_fields(conversion: Conversion) -> Conversion:
    """The same samples are tried each time, so a resume finds the same fields."""
    settings, entries, root = conversion
    if not settings.transform:
        return conversion
    found, given, kind = _types_returned(conversion), settings.schema.others, settings.format
    made = dict(entries.made)
    for title in dict.fromkeys(title for types in found for title in types):
        field = _one_type(title, [own[title] for own in found if title in own], given.get(title))
        if not kind.holds(field):
            raise ConvertError(
                f"--transform returns {title!r}, and {kind.info.title} records have no place for "
                f"{field.noun}. Use --to {formats.that_hold(field)}."
            )
        if isinstance(field, Image):
            pad = MASK_PAD if isinstance(field, Mask) else None
            policy = settings.schema.policy._replace(for_mean=False, pad_value=pad)
            field = type(field)(policy._replace(encode_type="png"))
        made[title] = field
    entries = replace(entries, made=made)
    kind.check(entries, schema := entries.schema(settings.schema.policy), ())
    return Conversion(settings._replace(schema=schema), entries, root)


def _types_returned(conversion: Conversion) -> list[_Types]:
    """If it drops all the first samples, more are tried, until it keeps one."""
    outcomes = list(_tried(conversion, _TRIED))
    if found := [types for outcome in outcomes for types in outcome.types]:
        return found
    if failure := next((outcome.failure for outcome in outcomes if outcome.failure), None):
        raise ConvertError(failure)
    if len(conversion.entries) > _TRIED and any(outcome.drops for outcome in outcomes):
        with contextlib.closing(_tried(conversion, _MOST_TRIED)) as more:
            return next((outcome.types[:1] for outcome in more if outcome.types), [])
    return []


def _tried(conversion: Conversion, count: int) -> Generator[Outcome]:
    _, entries, root = conversion
    if (order := root.read_order("auto")) == "archive":
        some = entries.take(np.arange(min(count, len(entries)), dtype=np.uint32))
    else:
        some = entries.take(entries.spread(count))
    conversion = conversion._replace(entries=root.locate(some, order))
    shard = Shard(0, "", 0, conversion.entries, np.arange(len(some), dtype=np.uint32))
    locator = _Swept(conversion, shard.order) if order == "archive" else Locator()
    with open_pool(conversion, "cpu", locator, only_types=True) as pool:
        yield from (batch.outcome for batch in pool.stream(shard, 0) if batch)


def _one_type(title: str, found: list[Field], given: Field | None) -> Field:
    """A field that the source has keeps its type, if that holds the values as well."""
    known = list(dict.fromkeys(own for own in found if not isinstance(own, Unknown)))
    cells = [own for own in known if isinstance(own, Scalar)]
    if len(known) == 1 and not (cells or given):
        return known[0]
    with contextlib.suppress(NoTypeError):
        if cells == known:
            field = common_to_all(cells)
            with contextlib.suppress(NoTypeError):
                if isinstance(given, Scalar) and (not cells or type(field) is type(given)):
                    field = common_type(given, field)
            return settled(field)
    kinds = text.either(dict.fromkeys(own.type_name for own in (*known, *filter(None, [given]))))
    raise ConvertError(f"--transform gives {title!r} values of no one type ({kinds}).")
