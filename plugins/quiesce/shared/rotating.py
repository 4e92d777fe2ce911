"""A key or token that may be replaced while its plugin runs."""

from contextlib import suppress

from quiesce import InvalidInput
from quiesce.lowlevel import read_variable

__all__ = ["Rotating"]


class Rotating:
    def __init__(self, variable: str) -> None:
        self._variable = variable
        self._value = read_variable(variable)

    def now(self) -> str:
        """While its file is missing or empty, as it is for a moment when it is rewritten, the last value stands."""
        with suppress(InvalidInput):
            self._value = read_variable(self._variable) or self._value
        return self._value
