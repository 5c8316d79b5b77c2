"""From a scan to the network's input and back. The arithmetic needs no torch; `dictionary` wraps it for MONAI."""
