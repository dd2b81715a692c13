"""For --transform."""

from typing import Any


def unchanged(sample: dict[str, Any]) -> dict[str, Any]:
    return sample
