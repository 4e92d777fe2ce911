"""The command `quiesce doctor`."""
