"""The types and names that plugins share. No plugin knows another's names, context keys or config except through here.

A name that is not in its module's `__all__` is for the bundled plugins alone, and may change. Code that several
plugins run is in `quiesce.shared`.
"""
