"""The types and names that plugins share. No plugin knows another's names, context keys or config except through here.

Code that several plugins run is in `quiesce.shared`.
"""
