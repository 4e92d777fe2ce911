"""One configured model, its client, and what its errors mean."""

import os
import re
from json import JSONDecodeError
from typing import TYPE_CHECKING

import anyio
import anyio.to_thread
import msgspec

from quiesce import CallError
from quiesce.contracts.model import Busy, Listener, Reply, Request

from ._request import Json, build, wire_name
from ._settings import Settings
from ._stream import Assembler, malformed

if TYPE_CHECKING:
    from openai import APIError, AsyncOpenAI

_NO_KEY = "no-key-is-set"  # the SDK wants one, and local servers do not
_CONNECT_TIMEOUT = 10.0
_IMAGE_TOKENS = 1000
_IMAGE = re.compile(rb'"data:[^";]*;base64,[^"]*"')
_OVERFLOW = re.compile(r"context[ _](length|size|window)|(prompt|input) is too long|token count.{0,30}exceeds", re.I)


class ChatModel:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client: AsyncOpenAI | None = None
        self._making_client = anyio.Lock()

    async def aclose(self) -> None:
        if self._client:
            await self._client.close()

    async def reply(self, request: Request, listener: Listener) -> Reply:
        key = self._key()
        client = await self._connect(key)
        from openai import APIError

        body = build(request, self._settings)
        names = {wire_name(tool.name): tool.name for tool in request.tools}
        output = (lambda kind, piece: None) if request.isolated else listener.output
        assembler = Assembler(output, names, self._settings.provider)
        try:
            await _read_stream(client, body, assembler)
            return assembler.finish()
        except APIError as error:
            failure = self._explain(error, key)
        finally:
            listener.record_usage(**assembler.usage(_estimate(body)))
        raise failure  # outside the handler, so that it does not carry the request and its headers

    async def count_tokens(self, request: Request) -> int:
        return _estimate(build(request, self._settings))

    def _key(self) -> str:
        settings = self._settings
        key = os.environ.get(settings.key_variable, "").strip()
        if not key and (settings.api_key_env or not (settings.base_url or os.environ.get("OPENAI_BASE_URL"))):
            problem = "is not set: set it to your API key"
        elif not (key.isascii() and key.isprintable()):
            problem = "holds a character that no API key has: set it again"
        else:
            return key or _NO_KEY
        raise CallError(f"{settings.key_variable} {problem}", code="credentials", retry=False)

    async def _connect(self, key: str) -> "AsyncOpenAI":
        async with self._making_client:
            if self._client is None:  # importing the SDK takes seconds, in which leases must still be renewed
                self._client = await anyio.to_thread.run_sync(self._make_client, key, abandon_on_cancel=True)
        self._client.api_key = key
        return self._client

    def _make_client(self, key: str) -> "AsyncOpenAI":
        from openai import AsyncOpenAI, Timeout

        settings = self._settings
        timeout = Timeout(settings.timeout, connect=min(settings.timeout, _CONNECT_TIMEOUT))
        return AsyncOpenAI(api_key=key, base_url=settings.base_url, max_retries=settings.retries, timeout=timeout)

    def _explain(self, error: "APIError", key: str) -> CallError:
        from openai import APIConnectionError, APIStatusError, APITimeoutError

        settings, host = self._settings, error.request.url.netloc.decode()
        if isinstance(error, APITimeoutError):
            return CallError(f'{host} did not answer in time ("timeout" is {settings.timeout:g} s)', code="timeout")
        details = error.body if isinstance(error.body, dict) else {}
        said = str(details.get("message") or error.__cause__ or "") or error.message
        said = " ".join(said.replace(key, "[the key]").split())[:500]
        if isinstance(error, APIConnectionError):
            return CallError(f"the connection to {host} failed: {said}")
        if isinstance(error, APIStatusError):
            status, headers = error.status_code, dict(error.response.headers)
        else:  # in mid-stream, where some servers put a status in the code
            status, headers = int(str(error.code)) if str(error.code).isdecimal() else 500, {}
        message = f'"{settings.model}" failed with status {status}: {said}'
        if status in (401, 403):
            return CallError(f"{message}. Check the key in {settings.key_variable}.", code="credentials", retry=False)
        if status == 404:
            return CallError(f'{message}. Check "model" and "base_url", which often ends in /v1.', retry=False)
        if status == 413 or (status in (400, 500) and _OVERFLOW.search(f"{error.code} {said}")):
            return CallError(message, code="context_overflow", retry=False)
        if status in (429, 503, 529):
            code = "rate_limited" if status == 429 else "overloaded"
            return Busy(message, code=code, retry=error.code != "insufficient_quota", headers=headers)
        return CallError(message, retry=status in (408, 409) or status >= 500)


async def _read_stream(client: "AsyncOpenAI", body: Json, assembler: Assembler) -> None:
    from httpx2 import TimeoutException, TransportError
    from openai import APIConnectionError, AsyncStream

    # Plain JSON and not the SDK's models, which assume that a server keeps to OpenAI's own form.
    content = msgspec.json.encode(body)
    chunks = await client.post(
        "/chat/completions", cast_to=object, content=content, stream=True, stream_cls=AsyncStream[object]
    )
    try:
        async for chunk in chunks:
            assembler.feed(chunk)
    except (JSONDecodeError, UnicodeDecodeError, RecursionError):
        raise malformed("a chunk is not JSON") from None
    except (APIConnectionError, TransportError) as error:
        if assembler.finish_reason is not None:  # the reply is whole, and paid for
            return
        if isinstance(error, APIConnectionError):
            raise
        code = "timeout" if isinstance(error, TimeoutException) else None
        raise CallError(f"the model's stream broke off: {type(error).__name__}", code=code) from None
    finally:
        with anyio.CancelScope(shield=True):
            await chunks.close()


def _estimate(body: Json) -> int:
    """The protocol cannot count tokens."""
    text, images = _IMAGE.subn(b"", msgspec.json.encode([body["messages"], body.get("tools")]))
    return len(text) // 4 + images * _IMAGE_TOKENS
