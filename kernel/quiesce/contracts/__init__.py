"""Types and protocols that plugins share. The kernel proper does not import them.

`keys`, `marking` and `text_files` are conventions that several plugins must apply alike, so they are plain functions.
"""
