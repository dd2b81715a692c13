"""Turi Create's SFrame: a folder with index files, and segments that hold blocks of values."""
