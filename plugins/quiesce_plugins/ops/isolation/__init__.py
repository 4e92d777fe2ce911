"""Runs the plugin of each `[isolated.NAME]` in a child process, its guest.

In the worker, `_loading` makes a plugin that stands in for it, and a `_supervisor` keeps a `_process` running. In the
child, `_boot` starts `_guest`, which needs only the kernel's own libraries. They talk through a `_channel`.
"""
