"""From the request to the decisions. Every option that was left open is settled here."""

import dataclasses
import math
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from convert import formats, text
from convert.columns import BoxColumn, ClassColumn
from convert.decode import buckets
from convert.decode.encode import DEFAULT_QUALITY
from convert.entries import Entries
from convert.errors import ConvertError, UsageError, log
from convert.fields import Image, Integer, Mask, Pair, Schema, Vector, free_name
from convert.formats.base import Format
from convert.job import OPTIONS, Job, is_table, stores_encoded, values_of
from convert.labels.boxes.objects import has_boxes
from convert.plan import is_training, listed_splits
from convert.run import user_function
from convert.run.image_type import best_type, lossy_share_by_name
from convert.settings import SIZE_FIELDS, ImagePolicy, Runtime, Sharding, Transform
from convert.storage.attached import WithAttached, with_attached
from convert.storage.root import Root

_Part = TypeVar("_Part", ImagePolicy, Runtime, Sharding)
MASK_PAD = 255  # The class that losses ignore, since Pascal VOC.
_BUCKET_STEP = 64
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
    transform: Transform | None = None

    def with_runtime(self, **changes: Any) -> "Settings":
        return self._replace(runtime=self.runtime._replace(**changes))


class Conversion(NamedTuple):
    """A job with its source open and nothing left to decide."""

    settings: Settings
    entries: Entries
    root: Root

    def without_attached(self) -> "Conversion":
        if not isinstance(self.root, WithAttached):
            return self
        entries = dataclasses.replace(self.entries, attached={}, made={})
        schema = entries.schema(self.settings.schema.policy._replace(size_fields=()))
        settings = self.settings._replace(schema=schema, transform=None)  # It may need them.
        return Conversion(settings, entries, self.root.main)


class _Options(dict[str, Any]):
    """A job's values. The first choice for an open option holds."""

    def __init__(self, job: Job) -> None:
        super().__init__(values_of(job))
        if is_table(job.list_file):  # These go to other processes.
            self["list_file"] = "a table"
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
    entries, shares = _with_splits(options, _fitted(options, entries, kind), kind)
    root = with_attached(root, entries, job.root)
    _choose_by_source(options, entries, root, draws=bool(job.split))
    _choose_by_format(options, entries, root, kind)
    options.update({name: value for name, value in _PLAIN.items() if options.is_open(name)})
    options["encoded"] = stores_encoded(job)
    own = {field.name for field in dataclasses.fields(kind)} & options.keys()
    kind = dataclasses.replace(kind, **{name: options[name] for name in own})
    background = None if options["background"] == "none" else options["background"]
    entries, size_fields = _with_sizes(options, entries)
    transform = _transform(options)
    policy = options.part(
        ImagePolicy,
        background=background,
        for_mean=job.mean is not None,
        for_transform=bool(transform),
        upscale=options["upscale"] is not False,
        size_fields=size_fields,
    )
    entries = _with_policies(options, entries, policy := kind.image_policy(policy), kind)
    schema = entries.schema(policy)
    kind.check(entries, schema, shares or ())
    _check(options, entries, schema)
    divides_train = options["split"] if options["split"] != shares else None
    sharding = options.part(Sharding, split=shares, divides_train=divides_train)
    runtime = options.part(Runtime)
    settings = Settings(kind, schema, sharding, runtime, options, options.chosen, transform)
    return Conversion(settings, entries, root)


def _transform(options: _Options) -> Transform | None:
    """Among the options, the function gives way to what a resume can compare."""
    if options["transform"] is None:
        return None
    function = user_function.find(options["transform"])
    options["transform"] = user_function.identity(function)
    return Transform(user_function.packed(function, bool(options["cluster"])), options["seed"])


def _with_sizes(options: _Options, entries: Entries) -> tuple[Entries, tuple[str, ...]]:
    """A dataset's own width and height follow its images, and its original ones stay."""
    types = {title: type(own.field) for title, own in entries.columns.items()}
    pairs = [SIZE_FIELDS[:2], SIZE_FIELDS[2:]]
    has = [entries.unit == "record" and {types.get(t) for t in own} == {Integer} for own in pairs]
    titles: tuple[str, ...]
    if not options["sizes"]:
        is_stale = has[0] and (options["resize"] or options["transform"] is not None)
        titles = pairs[0] if is_stale else ()
    else:
        titles = pairs[0] if has[1] else SIZE_FIELDS
    taken = [title for title in titles[2 * has[0] :] if title in entries.others]
    names = {title: title for title in entries.others}
    for title in taken:
        names[title] = free_name(title, names)
        log.info(f"{text.show(title)} is stored as {text.show(names[title])}.")
    made = dict.fromkeys(titles, Integer())
    return dataclasses.replace(_renamed(entries, names), made=made), titles


def _renamed(entries: Entries, titles: Mapping[str, str]) -> Entries:
    """With only these of the fields beside the image and the label."""
    return dataclasses.replace(
        entries,
        columns={titles[t]: own for t, own in entries.columns.items() if t in titles},
        attached={titles[t]: own for t, own in entries.attached.items() if t in titles},
    )


def _checked_choices(earlier: Mapping[str, Any]) -> dict[str, Any]:
    known = (name for name in earlier if name in OPTIONS and name != "shard_size")  # In the plan.
    try:
        checked = {name: OPTIONS[name].checked(name, earlier[name]) for name in known}
    except UsageError as error:
        raise ConvertError(f"the choices of the run to resume are damaged: {error}") from None
    return {name: OPTIONS[name].kind.plain(v) for name, v in checked.items() if v is not None}


def _fitted(options: _Options, entries: Entries, kind: Format) -> Entries:
    """Without what nobody asked for, and the format has no place for. Images are never left out
    unasked. Where all columns are kept, one that has the name of a format's own gets another."""
    label, keep = entries.label, options["keep"]
    if isinstance(label, BoxColumn) and not (len(label.labels) or kind.holds(label.field)):
        entries = dataclasses.replace(entries, label=None)
    lost = {
        title: own.field
        for title, own in entries.others.items()
        if not (
            kind.holds(own.field) or isinstance(own.field, Image) or keep not in (None, ("none",))
        )
    }
    if lost:
        log.warning(
            f"{entries.origin} also holds {', '.join(map(text.show, lost))}. To store those, add "
            f"--to {formats.that_hold(next(iter(lost.values())))}."
        )
    titles = {title: title for title in entries.others if title not in lost}
    if options["resize"] and not keep and (stale := [t for t in titles if "/bbox/" in t]):
        log.warning(
            f"{', '.join(map(text.show, stale))} would not follow --resize, and are left out."
        )
        titles = {title: title for title in titles if title not in stale}
    for title in titles if keep in (None, ("all",)) else ():
        if title in kind.own_columns and title not in (options["pair"] or ()):
            titles[title] = free_name(title, [*titles, *kind.own_columns])
            log.info(f"{text.show(title)} is stored as {text.show(titles[title])}.")
    keys = entries.keys if entries.keys and kind.takes_keys(entries) else None
    return dataclasses.replace(_renamed(entries, titles), keys=keys)


def _with_policies(options: _Options, entries: Entries, main: ImagePolicy, kind: Format) -> Entries:
    """Masks and pairs are treated as the main image is, but each has its own type of file."""
    attached, main = dict(entries.attached), main._replace(for_mean=False)
    for title, column in attached.items():
        field = Pair() if type(column.field) is Image else column.field
        if main.resize and field is not column.field:
            own = shlex.quote(text.show(title))
            raise ConvertError(
                f"the images in {own} have one channel, and may be masks or pictures. Add --masks "
                f"{own} to keep their values, or --pair NAME={own} to resize them smoothly."
            )
        if isinstance(field, Mask):
            pad = MASK_PAD if options["mask_pad"] is None else options["mask_pad"]
            policy = main._replace(encode_type="png", pad_value=pad)
        elif not isinstance(field, Pair):
            continue
        elif kind.needs_one_type and "encode_type" in options.chosen and not main.quality:
            is_lossy = lossy_share_by_name(column.files, otherwise=0) > 0.5
            policy = main._replace(encode_type="jpg" if is_lossy else "png")
        else:
            policy = main
        attached[title] = dataclasses.replace(column, field=type(field)(policy))
    return dataclasses.replace(entries, attached=attached)


def _with_splits(
    options: _Options, entries: Entries, kind: Format
) -> tuple[Entries, Mapping[str, float] | None]:
    """The source's own splits are the job's, and --split divides its training set."""
    given, without = options["split"], dataclasses.replace(entries, folds=None)
    if not entries.folds:
        return entries, given
    names, assigned = listed_splits(entries, entries.folds)
    shares = dict(zip(names, (np.bincount(assigned) / len(entries)).tolist(), strict=True))
    if not given:
        # These formats have a split as a folder or a file in OUT, where the user means OUT itself.
        if len(names) == 1 and not (entries.declares_splits or kind.info.shard_bytes):
            return without, None
        options.update(split=shares, split_column=None)
        return entries, shares
    if len(names) == 1 and (is_training(names[0]) or not any(map(is_training, given))):
        return without, given
    if not is_training(names[0]):
        raise ConvertError(
            f"--split divides a training set, and {entries.origin} has only {', '.join(names)}. "
            "To draw new splits from all of it, add --join-splits."
        )
    if taken := [name for name in names[1:] if name.lower() in map(str.lower, given)]:
        raise ConvertError(
            f"{entries.origin} has a split {taken[0]} already. Drop --split, or give the new one "
            "another name. To draw all the splits anew, add --join-splits."
        )
    whole = shares.pop(names[0])
    return entries, {name: whole * share for name, share in given.items()} | shares


def _choose_by_source(options: _Options, entries: Entries, root: Root, draws: bool) -> None:
    if draws:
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
    if options["fit"] in ("longer", "bucket"):
        options.choose(upscale=False)
    if options["fit"] == "bucket":
        _choose_buckets(options, kind)
    if options["quality"] and not kind.info.holds_pixels:
        options.choose(encode_type="jpg")
    if kind.needs_one_type and options.is_open("encode_type"):
        options.choose(encode_type=best_type(entries, root))


def _choose_buckets(options: _Options, kind: Format) -> None:
    options.choose(bucket_step=_BUCKET_STEP, **({"sizes": True} if kind.holds(Integer()) else {}))
    size, step = options["resize"], options["bucket_step"]
    if math.prod(size) < step * step:
        raise UsageError(f"--resize is smaller than one --bucket-step of {step}. Lower that.")
    options.choose(bucket_sides=buckets.usual_sides(size, step))
    least, most = options["bucket_sides"]
    if least % step or most % step or not least**2 <= math.prod(size) < (most + step) ** 2:
        raise UsageError(
            f"--bucket-sides is {least},{most}. Give multiples of {step}, one on each side of "
            "--resize."
        )


def _check(options: _Options, entries: Entries, schema: Schema) -> None:
    """Refuse what this source would make us ignore, and labels that name no class."""
    label, policy = entries.label, schema.policy
    if options["multi_label"] and isinstance(label, BoxColumn):
        raise UsageError(f"{entries.origin} holds boxes, which have one class. Drop --multi-label.")
    if options["box_format"] not in ("xyxy", "none") and not isinstance(label, BoxColumn):
        raise UsageError("--box-format says how to read --box-columns. Add those.")
    if options["mask_pad"] is not None and not any(isinstance(f, Mask) for f in schema.values()):
        raise UsageError(f"{entries.origin} has no masks. Add --masks, or drop --mask-pad.")
    for title, field in schema.others.items() if policy.resize and not options["keep"] else ():
        if has_boxes(field):
            raise ConvertError(
                f"the boxes in {text.show(title)} would not follow --resize. To make them the "
                f"label, add --label-column {shlex.quote(text.show(title))}. Or name the columns "
                "to store with --keep."
            )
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
