"""What every layer passes around: errors, JSON, events and triggers, stored records, updates, traces and the config.

Nothing here waits, stores or runs a plugin.
"""
