"""The way to one server, for one scope: a child process, or HTTP with its login."""

import io
import re
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import httpx2
from dotenv import dotenv_values
from mcp import MCPError
from mcp.client.oauth import AuthorizationRequiredError, OAuthError, UserAuth
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from quiesce import InvalidInput, LedgerError
from quiesce.contracts.secrets import Secrets
from quiesce.shared.text_files import read_text

from ._halves import mend_halves
from ._logins import ServerLogins
from ._pending import note_response
from ._process import Child
from ._settings import Server

_LARGEST_ENV_FILE = 1 << 20
_LONGEST_EVENT = 64 * 2**20
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 6


def _first(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def needs_login(error: BaseException) -> bool:
    return isinstance(_first(error), AuthorizationRequiredError)


class Line:
    def __init__(
        self, name: str, server: Server, root: Path, secrets: Secrets, logins: ServerLogins, scope: str | None
    ) -> None:
        self._name = name
        self._server = server
        self._root = root
        self._secrets = secrets
        self._logins = logins
        self._scope = scope
        self._child: Child | None = None
        self._auth: UserAuth | None = None
        self._from_file: list[str] = []  # secrets that only this server is given, so that only it could repeat them
        self._tokens: deque[str] = deque(maxlen=3)

    @property
    def has_ended(self) -> bool:
        return bool(self._child and self._child.ending)

    async def open(self, stack: AsyncExitStack, on_end: Callable[[], None]) -> Any:
        """A transport for the SDK's client."""
        server = self._server
        expand = self._secrets.expand
        self._child = None
        if server.command:
            env = self._read_env_file() | {name: expand(value) for name, value in server.env.items()}
            command = [*map(expand, [server.command, *server.args])]
            self._child = Child(command, env, self._root / expand(server.cwd), on_end)
            return self._child.transport()
        url = expand(server.url or "")
        headers = {name: text for name, value in server.headers.items() if (text := expand(value).strip())}
        has_own_login = "authorization" in map(str.lower, headers) or httpx2.URL(url).userinfo
        self._auth = None if has_own_login else self._logins.auth(self._name, self._scope)
        hooks: Any = {"request": [self._note_token], "response": [note_response, mend_halves]}
        http = httpx2.AsyncClient(headers=headers, auth=self._auth, timeout=None, event_hooks=hooks)
        if server.sse:
            return sse_client(url, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=_LONGEST_EVENT)
        await stack.enter_async_context(http)
        return streamable_http_client(
            url, http_client=http, max_sse_event_size=_LONGEST_EVENT, keep_open_on_network_error=True
        )

    def _read_env_file(self) -> dict[str, str]:
        if not self._server.env_file:
            return {}
        path = self._root / self._secrets.expand(self._server.env_file)
        if not path.is_file():
            raise InvalidInput(f"there is no file {path}")
        try:
            text = io.StringIO(read_text(path, _LARGEST_ENV_FILE))
        except InvalidInput as error:
            raise InvalidInput(f"{path}: {error}") from None
        env = {name: value or "" for name, value in dotenv_values(stream=text).items()}
        self._from_file = [value for name, value in env.items() if _SECRET_NAME.search(name)]
        return env

    async def _note_token(self, request: httpx2.Request) -> None:
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self._auth and token and token not in self._tokens:
            self._tokens.append(token)

    async def token(self) -> str | None:
        with suppress(OAuthError):
            return tokens.access_token if self._auth and (tokens := await self._auth.get_tokens()) else None
        return None

    def redact(self, text: str) -> str:
        for secret in (*self._tokens, *self._from_file):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[secret]")
        return self._secrets.redact(text)

    async def explain(self, error: BaseException, timeout: float) -> str:
        error = _first(error)
        if self._child and self._child.ending:
            said = " ".join(self.redact(self._child.stderr.decode(errors="replace")).split())[-500:]
            return self._child.ending + (f" and said: {said}" if said else "")
        if isinstance(error, TimeoutError):
            return f"it did not answer within {timeout:g} s"
        if isinstance(error, AuthorizationRequiredError):
            with suppress(LedgerError):
                await self._logins.note_refusal(self._name, self._scope, error)
            return self._logins.advice(self._name, self._scope, error)
        cause = error.__cause__ if isinstance(error, MCPError | OAuthError) else None
        return self.redact((str(error) or type(error).__name__) + (f" ({cause})" if cause else ""))[:1000]
