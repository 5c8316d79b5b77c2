"""One file per job of the command line."""
