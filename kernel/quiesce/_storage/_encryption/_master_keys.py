"""The keys in `[encryption]`."""

import base64
import hashlib
import os
from contextlib import suppress

from ..._values._config import Config, encryption_key
from ..._values._errors import InvalidInput

_BYTES = 32


def new_key() -> str:
    return base64.b64encode(os.urandom(_BYTES)).decode()


class MasterKeys:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._keys = self._read()

    def now(self) -> dict[str, bytes]:
        """By id, the newest first. While their file is being rewritten, the last ones stand."""
        with suppress(InvalidInput):
            self._keys = self._read()
        return self._keys

    def _read(self) -> dict[str, bytes]:
        words = encryption_key(self._config).replace(",", " ").split()
        if not words:
            raise self._config.error("encryption", "needs a key. `quiesce encryption new-key` makes one.")
        keys = [self._decode(word) for word in words]
        return {hashlib.sha256(b"quiesce key id " + key).hexdigest()[:8]: key for key in keys}

    def _decode(self, word: str) -> bytes:
        with suppress(ValueError):
            is_hex = len(word) == 2 * _BYTES
            key = bytes.fromhex(word) if is_hex else base64.b64decode(word, altchars=b"-_", validate=True)
            if len(key) == _BYTES:
                return key
        problem = f"each key must be {_BYTES} random bytes, in base64 or hex. `quiesce encryption new-key` makes one."
        raise self._config.error("encryption", problem)
