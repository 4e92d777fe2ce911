"""One configured model, and its client."""

import logging
import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

from quiesce import CallError
from quiesce.contracts.batches import BatchApi
from quiesce.contracts.model import Listener, Reply, Request
from quiesce.shared.backends import SdkClient, WireTools, read_key

from ._errors import refused
from ._messages import Json, new_conversations
from ._request import build
from ._settings import Settings
from ._stream import Assembler
from ._thinking import StaleThinking

T = TypeVar("T")

_MOST_MENDS = 4
_SCHEMA_REFUSED = re.compile(
    r"status 400: .*(schema is too complex|grammar|schemas contains|output_config.format)", re.I
)


class Claude:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client = SdkClient("anthropic", "AsyncAnthropic", settings)
        self._conversations = new_conversations()
        self._stale = StaleThinking(settings.model)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def reply(self, request: Request, listener: Listener) -> Reply:
        tools = WireTools(request.tools, alias_keys=True)

        async def stream(body: Json, headers: dict[str, str]) -> Reply:
            from anthropic import AsyncStream

            assembler = Assembler((lambda kind, piece: None) if request.isolated else listener.output, tools)
            body = {**body, "max_tokens": self._settings.max_tokens, "stream": True}
            try:
                await self._client.stream("/v1/messages", body, headers, assembler, AsyncStream)
            finally:
                listener.record_usage(**assembler.usage)
            return assembler.finish()

        return await self._send(request, tools, stream)

    async def count_tokens(self, request: Request) -> int:
        async def count(body: Json, headers: dict[str, str]) -> int:
            answer = await self._client.post("/v1/messages/count_tokens", body, headers)
            tokens = answer.get("input_tokens") if isinstance(answer, dict) else None
            if not isinstance(tokens, int):
                raise CallError('the answer holds no count of tokens. Check "base_url".', retry=False)
            return tokens

        return await self._send(request, WireTools(request.tools, alias_keys=True), count)

    def batches(self) -> BatchApi:
        from ._batches import MessageBatches

        def prepared(request: Request) -> tuple[Json, dict[str, str]]:
            body = build(request, WireTools(request.tools, alias_keys=True), self._settings, self._conversations)
            headers = self._stale.prepare(body)
            return {**body, "max_tokens": self._settings.max_tokens}, headers

        return MessageBatches(self._client, self._settings, prepared)

    async def _send(
        self, request: Request, tools: WireTools, send: Callable[[Json, dict[str, str]], Awaitable[T]]
    ) -> T:
        await self._client.connect(read_key(self._settings.api_key_env))
        from anthropic import APIError, APIStatusError

        enforce = True
        mends = 0
        while True:
            body = build(request, tools, self._settings, self._conversations, enforce)
            headers = self._stale.prepare(body)
            mended = False
            try:
                return await send(body, headers)
            except APIStatusError as error:
                failure = refused(error, self._settings)
                if error.status_code == 400 and failure.code == CallError.code:
                    paths = [str(path) for path in getattr(error.details, "paths", None) or []]
                    mended = self._stale.learn(body, str(error.api_message), paths)
            except APIError as error:
                failure = self._client.unreachable(error)
            if not mended and "format" in body.get("output_config", ()) and _SCHEMA_REFUSED.search(str(failure)):
                enforce = False
                mended = True
            if not mended or mends == _MOST_MENDS:
                raise failure  # outside the handler, so that it does not carry the request and its headers
            mends += 1
            logging.getLogger("quiesce").warning("%s. Sending the request again without that part.", failure)
