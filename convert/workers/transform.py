"""Giving a sample to the user's function, and taking back what that makes of it."""

import hashlib
import os
import pickle
import threading
import traceback
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence
from numpy.typing import NDArray

from convert import text
from convert.decode import boxes, masks
from convert.decode.base import Work
from convert.decode.encode import takes_planes
from convert.decode.geometry import cut_to
from convert.decode.header import Header
from convert.decode.plan import Plan
from convert.errors import BadImageError, ConvertError, DroppedError
from convert.fields import Boxes, Class, Field, Image, Label, Mask, Scalar
from convert.stats import JOINED_CLASS, LEFT_CLASS
from convert.workers import user_values
from convert.workers.assembled import Assembled
from convert.workers.batch import Outcome, Setup
from convert.workers.user_values import UnfitError

IMAGE, LABEL, NAME, RNG = "image", "label", "name", "rng"


class _Seed(ISeedSequence):
    """NumPy's own mixing would take a twentieth of a sample's time."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> NDArray[Any]:
        size = n_words * np.dtype(dtype).itemsize
        return np.frombuffer(hashlib.shake_128(self._key).digest(size), dtype)


class Transformer:
    """A worker's lanes share one, and take turns at the function."""

    def __init__(self, setup: Setup) -> None:
        assert setup.transform
        self._transform, self._schema = setup.transform, setup.schema
        self._only_types, self._lock = setup.only_types, threading.Lock()
        own = [IMAGE, LABEL] if setup.schema.label else [IMAGE]
        self._titles = dict(zip(own, setup.schema, strict=False))
        """By their keys in the function's dict. It does not see a column whose title is taken."""
        self._titles |= {t: t for t in setup.schema.others if t not in (*own, RNG)}
        there = {*own, *setup.schema.given, *setup.schema.policy.size_fields}
        self._shown = {key: title for key, title in self._titles.items() if key in there}
        """Without those that it is yet to add."""

    def load(self) -> None:
        np.random.seed()  # Forked workers would all draw the same numbers.
        try:
            self._function = pickle.loads(self._transform.pickled)
        except Exception as error:
            raise ConvertError(f"a worker cannot load --transform:\n{_traceback(error)}") from None

    def apply(self, sample: Assembled, outcome: Outcome) -> None:
        """Raises BadImageError, also once it has put the function's failure in `outcome`."""
        given, name = self._as_dict(sample), text.show(sample.row.name)
        try:
            with self._lock:
                returned = self._function(dict(given))
                print(end="", flush=True)  # A worker ends without writing what is left.
        except (Exception, SystemExit) as error:
            raise _failed(outcome, f"--transform failed at {name}:\n{_traceback(error)}") from None
        if returned is None:
            raise DroppedError("transform", "--transform returned None")
        try:
            returned = self._own_fields(returned, given)
            if self._only_types:
                outcome.types.append(self._types(returned))
                raise DroppedError("transform", "")
            self._take(sample, returned)
        except UnfitError as error:
            raise _failed(outcome, f"at {name}, --transform returned {error}") from None

    def _as_dict(self, sample: Assembled) -> dict[str, Any]:
        """Raises BadImageError if its boxes do not fit its image."""
        row, given, sample.counts = sample.row, self._schema.given, Counter()
        values: dict[str, Any] = dict(zip(self._schema, (None, *row.values), strict=True))
        for title, image in zip(self._schema.images, sample.images, strict=False):
            assert image.pixels is not None
            if image.plan.policy.pad_value is None:
                values[title] = user_values.as_rgb(image.pixels, must_copy=image.plan.keeps_file)
            else:
                values[title] = masks.as_rgb_or_plane(image.pixels)
        if label := given.label:
            title = self._titles[LABEL]
            if isinstance(label, Boxes):
                values[title] = boxes.moved(values[title], sample.images[0].plan, sample.counts)
            values[title] = user_values.label_for_user(label, values[title])
        seed: Any = _Seed(b"%d %d %b" % (self._transform.seed, row.number, row.name))
        lent = {NAME: os.fsdecode(row.name), RNG: np.random.Generator(np.random.PCG64(seed))}
        return lent | {key: values[title] for key, title in self._shown.items()}

    def _own_fields(self, returned: Any, given: dict[str, Any]) -> dict[str, Any]:
        """Without what we only lend it."""
        if not isinstance(returned, Mapping):
            raise UnfitError(f"{user_values.described(returned)}. Return the dict, or None.")
        if NAME not in self._titles and returned.get(NAME, given[NAME]) != given[NAME]:
            raise UnfitError("another name. Put that in a field of its own.")
        lent = {NAME, RNG} - self._titles.keys()
        return {text.utf8(str(key)): own for key, own in returned.items() if key not in lent}

    def _types(self, returned: dict[str, Any]) -> dict[str, Field]:
        """Of the fields whose type it may choose."""
        known = {key: self._schema[title] for key, title in self._titles.items()}
        return {
            key: user_values.type_of(key, value)
            for key, value in returned.items()
            if not isinstance(known.get(key), Image | Label)
        }

    def _take(self, sample: Assembled, returned: dict[str, Any]) -> None:
        schema, values = self._schema, {}
        if new := [
            key for key in returned if key not in self._titles and returned[key] is not None
        ]:
            raise UnfitError(
                f"a field {new[0]!r}, which it did not return for the first samples. Give it "
                "to every sample."
            )
        for key, title in self._titles.items():
            field, value = schema[title], returned.get(key)
            if isinstance(field, Scalar):
                values[title] = user_values.cell(key, field, value)
            elif value is None:
                raise UnfitError(f"no {key!r}. Keep that in the dict.")
            elif isinstance(field, Image):
                self._take_image(sample, schema.images.index(title), key, field, value)
        if schema.label:
            values[self._titles[LABEL]] = self._label(sample, schema.label, returned[LABEL])
        sample.set(schema, values | sample.sizes())

    def _take_image(self, sample: Assembled, at: int, key: str, field: Image, value: Any) -> None:
        """A file that is kept stays so, unless its pixels have changed."""
        if at == len(sample.images):
            plan = Plan(
                field.policy,
                Header("pixels", (1, 1), "RGB"),
                False,
                cut_to((1, 1), (1, 1)),
                file_type="png",
            )
            sample.images.append(Work(sample.row.name, b"", plan))
        image, main = sample.images[at], sample.images[0].pixels
        if isinstance(field, Mask):
            image.pixels = user_values.mask(key, value)
            if main is not None and (size := image.pixels.shape[:2]) != main.shape[:2]:
                raise UnfitError(
                    f"a {key!r} of {size[1]}x{size[0]}, and an image of {main.shape[1]}x"
                    f"{main.shape[0]}. Change both alike."
                )
            return
        if image.plan.keeps_file:
            assert image.pixels is not None
            if np.array_equal(value, user_values.as_rgb(image.pixels, must_copy=False)):
                return
            image.plan, image.data = image.plan._replace(keeps_file=False), b""
        image.pixels = user_values.pixels(key, value, field.policy.gray, takes_planes(image.plan))

    def _label(self, sample: Assembled, field: Label, value: Any) -> Any:
        label, before = user_values.label(field, value), sample.row.values[0]
        pixels, counts = sample.images[0].pixels, sample.counts
        assert pixels is not None
        assert counts is not None
        if isinstance(field, Boxes):
            return boxes.inside(label, (pixels.shape[1], pixels.shape[0]), counts)
        if isinstance(field, Class) and label != before:
            counts.update([f"{LEFT_CLASS}{before}", f"{JOINED_CLASS}{label}"])
        return label


def _failed(outcome: Outcome, message: str) -> BadImageError:
    outcome.failure = outcome.failure or message
    return BadImageError("--transform failed")


def _traceback(error: BaseException) -> str:
    """From the user's own code on."""
    below = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, below)).rstrip()
