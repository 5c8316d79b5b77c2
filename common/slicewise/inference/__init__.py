"""Segmenting whole volumes. Only `config` and `torch_runtime` need torch."""
