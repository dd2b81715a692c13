"""What older releases stored, brought up to date as it is read. No other code knows of them."""

from typing import Any

UNRECORDED = "0.1.0"
"""The version of the releases that did not record theirs."""
OLD_RELEASE: dict[str, Any] = {"convert_version": UNRECORDED, "defaults_of": UNRECORDED}
