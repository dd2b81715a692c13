"""Annotations of boxes, in each tool's format."""
