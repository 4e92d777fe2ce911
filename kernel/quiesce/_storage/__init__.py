"""The two ports, and what the kernel keeps behind them: state, sessions, their journals and their inboxes.

Every write is a compare-and-swap. `_runtime` hands the ports, the clock and ids to every other layer.
"""
