"""From a file's bytes to the pixels that are stored."""
