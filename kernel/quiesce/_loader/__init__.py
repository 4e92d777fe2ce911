"""From a module to a running plugin: its marks are read, its services injected, and its mounts published.

Each change builds the next generation aside, so plugins load, reload and unload while turns run.
"""
