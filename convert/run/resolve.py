"""From the request to the decisions. Every option that was left open is settled here."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from convert import formats, text
from convert.columns import BoxColumn, ClassColumn
from convert.decode.encode import DEFAULT_QUALITY
from convert.entries import Entries
from convert.errors import ConvertError, UsageError, log
from convert.fields import Schema, Vector
from convert.formats.base import Format
from convert.job import OPTIONS, Job, stores_encoded, values_of
from convert.plan import listed_splits
from convert.run.image_type import best_type, lossy_share_by_name
from convert.settings import ImagePolicy, Runtime, Sharding
from convert.storage.root import Root

_Part = TypeVar("_Part", ImagePolicy, Runtime, Sharding)
# What these are if nothing speaks for another value. That is no choice, and is not printed.
_PLAIN = {
    "fit": "squash",
    "resample": "linear",
    "gray": False,
    "multi_label": False,
    "split_stable": False,
    "background": "white",
    "box_format": "xyxy",
    "label_offset": 0,
}


class Settings(NamedTuple):
    """All that is decided about a job. Each part of the program gets only the parts it needs."""

    format: Format
    schema: Schema
    """With the image policy."""
    sharding: Sharding
    runtime: Runtime
    options: Mapping[str, Any]
    """The value of each option, for storing and comparing."""
    chosen: Mapping[str, Any]
    """Those that were automatic choices."""

    def with_runtime(self, **changes: Any) -> "Settings":
        return self._replace(runtime=self.runtime._replace(**changes))


class Conversion(NamedTuple):
    """A job with its source open and nothing left to decide."""

    settings: Settings
    entries: Entries
    root: Root


class _Options(dict[str, Any]):
    """A job's values. The first choice for an open option holds."""

    def __init__(self, job: Job) -> None:
        super().__init__(values_of(job))
        self.chosen: dict[str, Any] = {}

    def is_open(self, name: str) -> bool:
        return name not in self.chosen and self[name] == OPTIONS[name].default

    def choose(self, **choices: Any) -> None:
        for name, value in choices.items():
            if self.is_open(name):
                self[name] = self.chosen[name] = value

    def part(self, kind: type[_Part], **more: Any) -> _Part:
        return kind(**{name: self[name] for name in kind._fields if name in self} | more)


def resolve(
    job: Job, entries: Entries, root: Root, earlier: Mapping[str, Any] | None = None
) -> Conversion:
    """`earlier` has the choices of the run that this one resumes, which are not made again."""
    options, kind = _Options(job), formats.get(job.to)
    options.choose(**_checked_choices(earlier or {}))
    entries = _with_splits(options, _fitted(entries, kind))
    _choose_by_source(options, entries, root)
    _choose_by_format(options, entries, root, kind)
    options.update({name: value for name, value in _PLAIN.items() if options.is_open(name)})
    options["encoded"] = stores_encoded(job)
    own = {field.name for field in dataclasses.fields(kind)} & options.keys()
    kind = dataclasses.replace(kind, **{name: options[name] for name in own})
    background = None if options["background"] == "none" else options["background"]
    policy = options.part(ImagePolicy, background=background, for_mean=job.mean is not None)
    schema = entries.schema(kind.image_policy(policy))
    kind.check(entries, schema, options["split"] or ())
    _check(options, entries, schema)
    sharding, runtime = options.part(Sharding), options.part(Runtime)
    return Conversion(
        Settings(kind, schema, sharding, runtime, options, options.chosen), entries, root
    )


def _checked_choices(earlier: Mapping[str, Any]) -> dict[str, Any]:
    known = (name for name in earlier if name in OPTIONS and name != "shard_size")  # In the plan.
    try:
        checked = {name: OPTIONS[name].checked(name, earlier[name]) for name in known}
    except UsageError as error:
        raise ConvertError(f"the choices of the run to resume are damaged: {error}") from None
    return {name: OPTIONS[name].kind.plain(v) for name, v in checked.items() if v is not None}


def _fitted(entries: Entries, kind: Format) -> Entries:
    """Without what nobody asked for, and the format has no place for."""
    label = entries.label
    if isinstance(label, BoxColumn) and not (len(label.labels) or kind.holds(label.field)):
        entries = dataclasses.replace(entries, label=None)
    if lost := {t: own.field for t, own in entries.columns.items() if not kind.holds(own.field)}:
        log.warning(
            f"{entries.origin} also holds {', '.join(map(text.show, lost))}. To store those, add "
            f"--to {formats.that_hold(next(iter(lost.values())))}."
        )
    kept = {title: column for title, column in entries.columns.items() if title not in lost}
    return dataclasses.replace(entries, columns=kept)


def _with_splits(options: _Options, entries: Entries) -> Entries:
    """If the source names its splits, those are the job's. One alone may be divided."""
    if not entries.folds:
        return entries
    names, assigned = listed_splits(entries, entries.folds)
    if not options["split"]:
        shares = (np.bincount(assigned) / len(entries)).tolist()
        options.update(split=dict(zip(names, shares, strict=True)), split_column=None)
        return entries
    if len(names) > 1:
        raise ConvertError(
            f"{entries.origin} has splits of its own ({', '.join(names)}). Drop --split."
        )
    return dataclasses.replace(entries, folds=None)


def _choose_by_source(options: _Options, entries: Entries, root: Root) -> None:
    if options["split"] and not entries.folds:
        options.choose(split_stable=True)
    if root.keeps_order or not entries.label:
        options.choose(shuffle=False)
    if root.keeps_order and isinstance(entries.label_field, Vector):
        if options["multi_label"] is False:
            raise UsageError(
                f"{entries.origin} has several labels, or fractions. Drop --nomulti-label."
            )
        options.choose(multi_label=True)
    needs_colour = any(len(options[name] or ()) == 3 for name in ("pixel_mean", "pixel_std"))
    if options.is_open("gray") and not needs_colour and root.is_gray():
        options.choose(gray=True)


def _choose_by_format(options: _Options, entries: Entries, root: Root, kind: Format) -> None:
    defaults = kind.defaults(entries)
    if not options["resize"]:
        del defaults["fit"], defaults["resample"]
    options.choose(**defaults)
    if options["quality"] and not kind.info.holds_pixels:
        options.choose(encode_type="jpg")
    if kind.needs_one_type and options.is_open("encode_type"):
        options.choose(encode_type=best_type(entries, root))


def _check(options: _Options, entries: Entries, schema: Schema) -> None:
    """Refuse what this source would make us ignore, and labels that name no class."""
    label, policy = entries.label, schema.policy
    if options["multi_label"] and isinstance(label, BoxColumn):
        raise UsageError(f"{entries.origin} holds boxes, which have one class. Drop --multi-label.")
    # The usual quality only asks that files are encoded again.
    has_quality = not policy.encode_type and policy.quality not in (None, DEFAULT_QUALITY)
    if has_quality and not lossy_share_by_name(entries, otherwise=1):
        raise UsageError(
            f"the images of {entries.origin} would stay lossless, and have no quality. Add "
            "--encode-type jpg, or drop --quality."
        )
    if not (isinstance(label, ClassColumn) and (count := len(entries.classes))):
        return
    if (unknown := (label.labels < -1) | (label.labels >= count)).any():
        row = int(unknown.argmax())
        raise ConvertError(
            f"{entries.describe(row)}: the label {label.labels[row]} is neither -1 nor one of the "
            f"classes 0 to {count - 1:,}."
        )
