"""Secrets, which the config names and never holds."""

from typing import Protocol

from quiesce.lowlevel import REFERENCE

__all__ = ["REFERENCE", "Secrets"]


class Secrets(Protocol):
    def expand(self, text: str) -> str:
        """As `Config.expand`, and from then on any secret that it has filled in is redacted.

        A name that has no value raises `InvalidInput`.
        """

    def redact(self, text: str) -> str:
        """Replace each known secret with `[secret NAME]`."""
