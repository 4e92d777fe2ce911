"""One configured model, and its client."""

import logging
import re
from collections.abc import Awaitable, Callable
from json import JSONDecodeError
from typing import TYPE_CHECKING, TypeVar

import anyio
import anyio.to_thread
import msgspec

from quiesce import CallError
from quiesce.contracts.model import Listener, Reply, Request
from quiesce.shared.backends import WireTools, read_key

from ._errors import explain
from ._messages import Json, new_conversations
from ._request import build, mend
from ._settings import Settings
from ._stream import Assembler, malformed

if TYPE_CHECKING:
    from anthropic import APIError, AsyncAnthropic

T = TypeVar("T")

_MOST_MENDS = 8
_CONNECT_TIMEOUT = 10.0
_SCHEMA_REFUSED = re.compile(
    r"status 400: .*(schema is too complex|grammar|schemas contains|output_config.format)", re.I
)


class Claude:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client: AsyncAnthropic | None = None
        self._making_client = anyio.Lock()
        self._conversations = new_conversations()

    async def aclose(self) -> None:
        if self._client:
            await self._client.close()

    async def reply(self, request: Request, listener: Listener) -> Reply:
        tools = WireTools(request.tools, alias_keys=True)

        async def stream(client: "AsyncAnthropic", body: Json) -> Reply:
            assembler = Assembler((lambda kind, piece: None) if request.isolated else listener.output, tools)
            try:
                await _read_stream(client, {**body, "max_tokens": self._settings.max_tokens}, assembler)
            finally:
                listener.record_usage(**assembler.usage)
            return assembler.finish()

        return await self._send(request, tools, stream)

    async def count_tokens(self, request: Request) -> int:
        async def count(client: "AsyncAnthropic", body: Json) -> int:
            answer = await client.post("/v1/messages/count_tokens", cast_to=object, content=msgspec.json.encode(body))
            tokens = answer.get("input_tokens") if isinstance(answer, dict) else None
            if not isinstance(tokens, int):
                raise CallError('the answer holds no count of tokens. Check "base_url".', retry=False)
            return tokens

        return await self._send(request, WireTools(request.tools, alias_keys=True), count)

    async def _send(
        self, request: Request, tools: WireTools, send: Callable[["AsyncAnthropic", Json], Awaitable[T]]
    ) -> T:
        key = read_key(self._settings.api_key_env)
        client = await self._connect(key)
        from anthropic import APIError

        body, mends = build(request, tools, self._settings, self._conversations), 0
        while True:
            try:
                return await send(client, body)
            except APIError as error:
                failure = explain(error, self._settings, key)
                mended = mends < _MOST_MENDS and _mend(body, error)
            if not mended and "format" in body.get("output_config", ()) and _SCHEMA_REFUSED.search(str(failure)):
                body, mended = build(request, tools, self._settings, self._conversations, enforce=False), True
            if not mended:
                raise failure  # outside the handler, so that it does not carry the request and its headers
            mends += 1
            logging.getLogger("quiesce").warning("%s. Sending the request again without that part.", failure)

    async def _connect(self, key: str) -> "AsyncAnthropic":
        if self._client is None:
            async with self._making_client:  # importing the SDK takes seconds, in which leases must still be renewed
                self._client = self._client or await anyio.to_thread.run_sync(
                    self._make_client, key, abandon_on_cancel=True
                )
        self._client.api_key = key
        return self._client

    def _make_client(self, key: str) -> "AsyncAnthropic":
        from anthropic import AsyncAnthropic, Timeout

        settings = self._settings
        return AsyncAnthropic(
            api_key=key,  # given one, the SDK looks for no other credential
            base_url=settings.base_url,
            max_retries=settings.retries,
            timeout=Timeout(settings.timeout, connect=min(settings.timeout, _CONNECT_TIMEOUT)),
        )


async def _read_stream(client: "AsyncAnthropic", body: Json, assembler: Assembler) -> None:
    from anthropic import APIConnectionError, AsyncStream

    # Bytes, since the SDK would walk the whole history in Python. And plain JSON back, not the SDK's models, so that
    # a block which it does not know stays whole.
    content = msgspec.json.encode({**body, "stream": True})
    events = await client.post(
        "/v1/messages", cast_to=object, content=content, stream=True, stream_cls=AsyncStream[object]
    )
    try:
        async for event in events:
            assembler.feed(event)
    except (JSONDecodeError, UnicodeDecodeError, RecursionError):
        raise malformed("an event is not JSON") from None
    except APIConnectionError:
        if assembler.stop is None:  # or else the reply is whole, and paid for
            raise
    finally:
        with anyio.CancelScope(shield=True):
            await events.close()


def _mend(body: Json, error: "APIError") -> bool:
    from anthropic import BadRequestError

    if not isinstance(error, BadRequestError):
        return False
    paths = getattr(error.details, "paths", None) or []
    return mend(body, str(error.api_message), [str(path) for path in paths])
