"""A small MONAI Label app over the library. MONAI Label is optional: see `install`."""
