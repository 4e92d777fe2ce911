"""Data keys, and the form of a sealed value: a mark, its key's number, a nonce, and the ciphertext with its tag.

The cipher is AES-256-GCM-SIV (RFC 8452). Plain GCM allows only 2**32 random nonces for a key, which a busy deployment
would use up within weeks.
"""

import os
import zlib
from collections.abc import Mapping

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
from cryptography.hazmat.primitives.keywrap import InvalidUnwrap, aes_key_unwrap, aes_key_wrap

from ..._values._errors import LedgerError
from ..._values._records import SEALED

_NUMBER_END = len(SEALED) + 4
_NONCE_END = _NUMBER_END + 12
_AS_IT_IS = b"\0"
_DEFLATED = b"\1"
_WORTH_DEFLATING = range(1024, 1 << 20)  # ciphertext does not compress, so no driver can do it afterwards


class Unsealable(LedgerError):
    """A value is not as it was sealed under its name."""


class UnknownDataKey(Unsealable):
    """There may have been a rotation since the keyring was read."""


class WrappedKeys(msgspec.Struct, frozen=True):
    """A keyring as it is stored. The last of its keys seals."""

    master: str  # the id of the key that wraps them
    keys: list[bytes]


class Keyring:
    def __init__(self, keys: list[bytes]) -> None:
        self._keys = keys
        self._ciphers = {SEALED + number.to_bytes(4): AESGCMSIV(key) for number, key in enumerate(keys)}
        self._start = next(reversed(self._ciphers), b"")

    def __len__(self) -> int:
        return len(self._keys)

    @classmethod
    def new(cls) -> "Keyring":
        return cls([]).with_a_new_key()

    @classmethod
    def unwrap(cls, wrapped: WrappedKeys, masters: Mapping[str, bytes], what: str) -> "Keyring":
        if wrapped.master not in masters:
            raise LedgerError(
                f"{what} is encrypted with the key whose id is {wrapped.master}, and [encryption] has only "
                f"{', '.join(masters)}. Add that key."
            )
        try:
            return cls([aes_key_unwrap(masters[wrapped.master], key) for key in wrapped.keys])
        except (InvalidUnwrap, ValueError):
            raise LedgerError(f"the keyring of {what} is damaged") from None

    def wrap(self, masters: Mapping[str, bytes]) -> WrappedKeys:
        id, master = next(iter(masters.items()))
        return WrappedKeys(id, [aes_key_wrap(master, key) for key in self._keys])

    def with_a_new_key(self) -> "Keyring":
        return Keyring([*self._keys, os.urandom(32)])

    def seal(self, name: str, value: bytes) -> bytes:
        """It opens only under the same name, so nobody can move it to another."""
        packed = _DEFLATED + zlib.compress(value, 1) if len(value) in _WORTH_DEFLATING else _AS_IT_IS + value
        nonce = os.urandom(_NONCE_END - _NUMBER_END)
        return self._start + nonce + self._ciphers[self._start].encrypt(nonce, packed, name.encode())

    def open(self, name: str, sealed: bytes) -> bytes:
        if not sealed.startswith(SEALED):
            raise Unsealable(f"the {name} is not encrypted: a process without the key has written it")
        cipher = self._ciphers.get(sealed[:_NUMBER_END])
        if cipher is None:
            raise UnknownDataKey(f"the {name} is sealed with a data key that this process has not read")
        try:
            packed = cipher.decrypt(sealed[_NUMBER_END:_NONCE_END], sealed[_NONCE_END:], name.encode())
        except (InvalidTag, ValueError):
            raise Unsealable(f"the {name} is damaged, or has been changed") from None
        if packed.startswith(_DEFLATED):
            return zlib.decompress(packed[1:])
        return packed[1:]
