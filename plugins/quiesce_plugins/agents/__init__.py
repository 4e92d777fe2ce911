"""Agents and their conversations: the loop, subagents, messages to a busy session, and the commands to chat and to
manage sessions.
"""
