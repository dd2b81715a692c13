"""Decoding through NVIDIA DALI, on a GPU or on its CPU operators."""
