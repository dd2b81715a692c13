"""One sample in a worker, from when all its files are decoded until it is a record."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from convert.decode.base import Work
from convert.entries import Row
from convert.fields import Schema
from convert.picture import Picture
from convert.settings import SIZE_FIELDS


@dataclass(slots=True)
class Assembled:
    """Its row has the values of all fields but the images."""

    row: Row
    images: list[Work]
    pictures: list[Picture] = field(default_factory=list)
    """The images, once they are encoded."""
    counts: Counter[str] | None = None
    """What has happened to it so far. That counts only if it is stored."""

    def set(self, schema: Schema, values: Mapping[str, Any]) -> None:
        """A field that is new, and gets no value, is None."""
        own = [*self.row.values, *[None] * (len(schema) - 1 - len(self.row.values))]
        for name, value in values.items():
            own[schema.places[name]] = value
        self.row = self.row._replace(values=own)

    def sizes(self) -> dict[str, int]:
        """Those that the job stores."""
        plan, pixels = self.images[0].plan, self.images[0].pixels
        if not plan.policy.size_fields:
            return {}
        size = plan.header.size if pixels is None else pixels.shape[1::-1]
        every = dict(zip(SIZE_FIELDS, (*size, *plan.header.upright), strict=True))
        return {name: every[name] for name in plan.policy.size_fields}
