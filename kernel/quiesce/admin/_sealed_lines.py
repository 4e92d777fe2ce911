"""The lines of an encrypted export. It has a data key of its own, and each line is sealed whole, names too."""

from .._storage._encryption import Keyring, MasterKeys, WrappedKeys
from .._values import _json
from .._values._errors import InvalidInput, LedgerError


class Sealer:
    """A line opens only at its own place in the file."""

    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        self._count = 0

    @classmethod
    def new(cls, masters: MasterKeys) -> tuple["Sealer", bytes]:
        """Also the wrapped key, for the first line."""
        keyring = Keyring.new()
        return cls(keyring), _json.dumps(keyring.wrap(masters.now()))

    @classmethod
    def of_file(cls, name: str, wrapped: bytes, masters: MasterKeys | None) -> "Sealer":
        if masters is None:
            raise InvalidInput(f"{name} is encrypted: set its key in [encryption]")
        try:
            return cls(Keyring.unwrap(_json.decode(wrapped, WrappedKeys), masters.now(), name))
        except LedgerError as error:
            raise InvalidInput(str(error)) from None

    def seal(self, line: bytes) -> bytes:
        return self._keyring.seal(self._next_name(), line)

    def open(self, sealed: bytes) -> bytes | None:
        """None if it has been changed or moved."""
        try:
            return self._keyring.open(self._next_name(), sealed)
        except LedgerError:
            return None

    def _next_name(self) -> str:
        self._count += 1
        return f"line {self._count}"
