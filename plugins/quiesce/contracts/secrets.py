"""Secrets, which the config names and never holds."""

import re
from typing import Protocol

__all__ = ["REFERENCE", "Secrets"]

REFERENCE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")  # a name, and perhaps a default


class Secrets(Protocol):
    def expand(self, text: str) -> str:
        """Fill in each `${NAME}` or `${NAME:-default}` from `[secrets]`, or else from the environment.

        A name that has no value raises `InvalidInput`.
        """

    def redact(self, text: str) -> str:
        """Replace each known secret with `[secret NAME]`."""
