"""The command `quiesce chat`."""
