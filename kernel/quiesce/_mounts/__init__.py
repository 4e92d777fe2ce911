"""The mount table, one of the kernel's four jobs: tools, handlers and hooks, in immutable generations.

The loader fills it, and each attempt at a turn reads one generation.
"""
