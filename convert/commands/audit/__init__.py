"""`convert audit`: copies, leaks between splits, conflicting labels and blank images."""

SOURCE_OPTIONS = (
    "split_column",
    "exclude",
    "classes",
    "multi_label",
    "image_column",
    "label_column",
    "tags",
    "label",
    "captions",
    "masks",
    "pair",
    "keep",
    "box_columns",
    "box_format",
)
"""The options of a Job that say how to read a ROOT and its LIST. The audit takes them too."""
