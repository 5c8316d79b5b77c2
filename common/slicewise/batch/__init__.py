"""Running a task over every scan under a path, so that it can be stopped at any moment and finished later."""
