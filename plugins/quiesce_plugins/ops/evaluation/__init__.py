"""Runs cases against an agent. The commands are `quiesce eval` and `quiesce cases`; a worker loads none of this."""
