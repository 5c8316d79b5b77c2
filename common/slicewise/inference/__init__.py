"""Segmenting whole volumes. Only `engines` and `torch_runtime` need torch."""
