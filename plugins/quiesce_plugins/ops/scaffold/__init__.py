"""The commands that write a new project or a new plugin."""
