"""The commands `quiesce sessions` and `quiesce erase`."""
