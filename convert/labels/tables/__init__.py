"""LISTs that have columns."""
