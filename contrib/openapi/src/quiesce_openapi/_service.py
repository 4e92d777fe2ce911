"""Sending an operation's request, and what its answer or the lack of one means."""

import base64
import logging
import uuid
from contextlib import aclosing, suppress
from functools import cached_property
from typing import Any
from urllib.parse import quote

import anyio
import httpx2
import msgspec

from quiesce import InvalidInput, Turn
from quiesce.contracts.effects import failure, leaves_doubt, was_sent
from quiesce.lowlevel import read_variable
from quiesce.shared.documents import LARGEST_DOCUMENT, document, document_type

from ._encoding import request_of
from ._operations import Operation, essence, is_json
from ._settings import Api

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class Service:
    def __init__(self, api: Api, token: str) -> None:
        self._api = api
        self._secrets: list[str] = []
        self._use(token)
        logging.getLogger("httpx2").addFilter(self._is_harmless)

    def _use(self, token: str) -> None:
        api = self._api
        self._token = token
        self._headers = dict(api.headers)
        self._query = ""
        kind, _, name = api.auth.partition(" ")
        encoded = base64.b64encode(token.encode()).decode()
        self._secrets += filter(None, [token, quote(token, safe=""), encoded])
        if token and kind == "query":
            self._query = f"{name}={quote(token, safe='')}"
        elif token and kind == "header":
            self._headers[name] = token
        elif token:
            self._headers["Authorization"] = f"Basic {encoded}" if kind == "basic" else f"Bearer {token}"

    @cached_property
    def _client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(base_url=self._api.base_url, timeout=self._api.timeout)

    def _is_harmless(self, record: logging.LogRecord) -> bool:
        return not self._query or not any(secret in record.getMessage() for secret in self._secrets)

    async def aclose(self) -> None:
        logging.getLogger("httpx2").removeFilter(self._is_harmless)
        if "_client" in vars(self):
            await self._client.aclose()

    async def call(self, operation: Operation, turn: Turn, args: dict[str, Any]) -> Any:
        with suppress(InvalidInput):  # its file is being rewritten
            token = read_variable(self._api.token_env) if self._api.token_env else ""
            if token and token != self._token:
                self._use(token)
        key = turn.idempotency_key
        if operation.key and operation.key.is_uuid:
            key = str(uuid.UUID(bytes=uuid.uuid5(uuid.NAMESPACE_OID, key).bytes, version=4))
        request = request_of(operation, args, key)
        if self._query:
            request["url"] += ("&" if "?" in request["url"] else "?") + self._query
        return await self._send(request, operation)

    async def _send(self, request: dict[str, Any], operation: Operation) -> Any:
        effect = operation.effect
        built = self._client.build_request(**request)
        built.headers.update(self._headers)
        try:
            with anyio.fail_after(2 * self._api.timeout):  # the client's own is for each silence
                async with aclosing(await self._client.send(built, stream=True)) as response:
                    content = await _read(response)
        except (httpx2.HTTPError, TimeoutError) as error:
            raise failure(f"the request failed: {type(error).__name__}", effect, in_doubt=was_sent(error)) from None
        if response.is_success:
            return self._result(response, content)
        status = response.status_code
        said = response.headers.get("location") or self._text(response, content)
        # With a key, a 409 says that an earlier try is still being carried out.
        is_passing = status in (408, 429, 503) or (status == 409 and operation.key is not None)
        raise failure(
            f"HTTP {status}: {self._redact(said)[:1000]}",
            effect,
            in_doubt=leaves_doubt(status, response.headers),
            retry=is_passing,
            code=None if is_passing or status in (401, 403, 409) or status >= 500 else "refused",
        )

    def _result(self, response: httpx2.Response, content: bytes) -> Any:
        """The call has succeeded, so nothing about its answer makes it a failure."""
        label = essence(response.headers.get("content-type", ""))
        if len(content) > LARGEST_DOCUMENT:
            return f"[It succeeded, and its answer of more than {LARGEST_DOCUMENT:,} bytes was left out]"
        if content and (media_type := label if label in _IMAGES else document_type(response.url.path, label)):
            return document(content, media_type, "" if label in _IMAGES else response.url.path)
        if b"\0" in content and not response.charset_encoding:
            return f"[It succeeded, and its {len(content):,} bytes of {label or 'binary'} content were left out]"
        text = self._redact(self._text(response, content))
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(text.lstrip("\ufeff")) if is_json(label) else text or None
        return text or None

    def _text(self, response: httpx2.Response, content: bytes) -> str:
        return content.decode(response.encoding or "utf-8", errors="replace")

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return text


async def _read(response: httpx2.Response) -> bytes:
    content = bytearray()
    async for chunk in response.aiter_bytes():
        content += chunk
        if len(content) > LARGEST_DOCUMENT:
            break
    return bytes(content)
