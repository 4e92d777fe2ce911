"""Stable aliases for names that a provider would refuse."""

import hashlib
import re

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_NOT_IN_A_KEY = re.compile(r"[^A-Za-z0-9_.-]")


def wire_name(name: str, longest: int = 64) -> str:
    """For a tool's name, or a call's id."""
    return _alias(name, _NOT_IN_A_NAME, longest)


def wire_key(key: str) -> str:
    """For a parameter's name."""
    return _alias(key, _NOT_IN_A_KEY, 64)


def _alias(name: str, refused: re.Pattern[str], longest: int) -> str:
    if 0 < len(name) <= longest and not refused.search(name):
        return name
    return f"{refused.sub('_', name)[: longest - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
