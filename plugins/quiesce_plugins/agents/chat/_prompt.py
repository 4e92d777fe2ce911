"""The line editor."""

from collections.abc import Callable

from prompt_toolkit import PromptSession
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings


def open_prompt(said: list[str], status: Callable[[], str]) -> PromptSession[str]:
    """The history comes from the ledger and is not written to a file, so `quiesce erase` leaves nothing behind."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return PromptSession([("bold", "> ")], history=InMemoryHistory(said), bottom_toolbar=status, key_bindings=keys)
