"""Files in and out. This package never imports torch or MONAI."""
