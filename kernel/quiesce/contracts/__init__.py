"""Types and protocols that plugins share. The kernel proper does not import them.

No plugin knows another's names, context keys or config except through here. What several must do alike, such as `keys`,
`marking` and `text_files`, is plain functions.
"""
