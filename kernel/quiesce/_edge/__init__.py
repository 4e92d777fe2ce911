"""The edge, one of the kernel's four jobs: a turn stages its changes, and commits them whole when no call is in flight.

Read `_turn` for what a handler sees, `_run` for an attempt from start to end, `_call` for the path of each call, and
`_commit` for how a turn ends. `_order` explains how a rerun comes to see what the first run saw.
"""
