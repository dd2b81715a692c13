"""The release's number. Each manifest and each unfinished run records it."""

VERSION = "0.2.0"
