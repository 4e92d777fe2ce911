"""Where the SDK keeps its tokens: in the ledger, so that all workers share one refresh, and sealed with a key."""

import base64
import hashlib
import logging
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from mcp.client.oauth import AuthorizationRequiredError, OAuthSteps, StepContext, StoreKey, Tokens

from quiesce import InvalidInput, Kernel
from quiesce.contracts.keys import scope_prefix

_LOGINS = "mcp/logins"
_STARTED = "mcp/started"
_NONCE = 12
_SHORTEST_KEY = 32
_OF_A_SCOPE = "scope:"


def user_of(scope: str | None) -> str:
    return "shared" if scope is None else _OF_A_SCOPE + scope


class _Sealed(msgspec.Struct):
    sealed: bytes
    expires: float | None
    lasting: bool  # it was written to a ledger that outlasts its process
    format: int = 1


class TokenStore:
    """The SDK's `OAuthStore`. Without a `key`, it makes one in `key_file`."""

    def __init__(self, kernel: Kernel, key: str, key_file: Path, *, lasting: bool) -> None:
        if key and len(key) < _SHORTEST_KEY:
            raise InvalidInput(f'"key" of [mcp] must be {_SHORTEST_KEY} or more random characters')
        self.is_a_copy = False
        self._kernel = kernel
        self._key = key
        self._key_file = key_file
        self._lasting = lasting
        self._warned = False

    async def get(self, key: StoreKey, /) -> str | None:
        return self._open(key, await self._kernel.get(_place(key), type=_Sealed))

    async def compare_and_set(self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        async def swap(keys: Any) -> bool:
            if self._open(key, await keys.get(_place(key), type=_Sealed)) != expected:
                return False
            if value is None:
                keys.delete(_place(key))
            else:
                keys.put(_place(key), self._seal(key, value, ttl))
            return True

        if key.context is None and expected is None:
            await self._drop_abandoned()
        return await self._kernel.transact(swap)

    async def _drop_abandoned(self) -> None:
        for place, stored in (await self._kernel.scan(_STARTED, type=_Sealed)).items():
            if stored.expires and stored.expires < time.time():
                await self._kernel.delete(place)

    def _seal(self, key: StoreKey, value: str, ttl: int | None) -> _Sealed:
        nonce = os.urandom(_NONCE)
        sealed = nonce + self._cipher().encrypt(nonce, value.encode(), str(key).encode())
        return _Sealed(sealed, ttl and time.time() + ttl, self._lasting or self.is_a_copy)

    def _open(self, key: StoreKey, stored: _Sealed | None) -> str | None:
        if stored is None or (stored.expires and stored.expires < time.time()):
            return None
        self.is_a_copy |= stored.lasting and not self._lasting
        with suppress(InvalidTag):
            return self._cipher().decrypt(stored.sealed[:_NONCE], stored.sealed[_NONCE:], str(key).encode()).decode()
        if not self._warned:
            self._warned = True
            logging.getLogger("quiesce").warning(
                'an MCP login was stored under another key: give every machine the same "key" in [mcp], or log in again'
            )
        return None

    def _cipher(self) -> AESGCM:
        if not self._key and not self._key_file.exists():
            self._key_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Only its owner can read such a file. Of several processes, the first to link its own wins.
            with tempfile.NamedTemporaryFile(dir=self._key_file.parent) as new, suppress(FileExistsError):
                new.write(base64.b64encode(os.urandom(_SHORTEST_KEY)))
                new.flush()
                os.fsync(new.fileno())
                os.link(new.name, self._key_file)
        self._key = self._key or self._key_file.read_text().strip()
        return AESGCM(hashlib.sha256(self._key.encode()).digest())


def _place(key: StoreKey) -> str:
    digest = hashlib.sha256(str(key).encode()).hexdigest()
    if key.context is None:
        return f"{_STARTED}/{digest}"
    user = key.context.user_id
    return f"{scope_prefix(user.removeprefix(_OF_A_SCOPE) if user.startswith(_OF_A_SCOPE) else None)}{_LOGINS}/{digest}"


class Steps(OAuthSteps):
    def __init__(self, store: TokenStore) -> None:
        self._store = store

    async def refresh(self, ctx: StepContext, tokens: Tokens, /, **params: str | None) -> Tokens:
        if self._store.is_a_copy:  # as in an evaluation. A refresh token may be good only once.
            raise AuthorizationRequiredError("a copy of a login is not refreshed: `quiesce mcp list` refreshes it")
        return await super().refresh(ctx, tokens, **params)
