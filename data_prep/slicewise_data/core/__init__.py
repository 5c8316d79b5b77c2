"""Volumes, structures, geometry, errors and files. Nothing here knows a file format."""
