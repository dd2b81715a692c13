"""LISTs with an image on each line, and no columns to choose."""
