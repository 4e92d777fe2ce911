"""Triggers, one of the kernel's four jobs: how an accepted event reaches a session's inbox.

Beside the routing are the duties of a worker that need no session: heartbeats, retention and outside messages.
"""
