"""Measures how much of the work stays out of the model. The command is `quiesce audit`."""
