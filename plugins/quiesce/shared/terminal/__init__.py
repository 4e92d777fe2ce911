"""For commands that run a turn with a person watching."""

from ._following import follow_turn
from ._screen import Screen

__all__ = ["Screen", "follow_turn"]
