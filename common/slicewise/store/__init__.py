"""A trained bundle on disk."""
