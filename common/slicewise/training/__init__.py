"""Training on slices, with validation on whole volumes."""
