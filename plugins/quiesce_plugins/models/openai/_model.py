"""One configured model, and its client."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from quiesce import CallError
from quiesce.contracts.batches import BatchApi
from quiesce.contracts.model import SAFETY, Listener, Reply, Request
from quiesce.shared.backends import Conversations, SdkClient, WireTools, estimate_body, malformed, read_key, tokens_of

from . import _chat_request, _responses_request
from ._chat_stream import ChatAssembler
from ._errors import refused, refused_with_status
from ._quirks import Quirks
from ._responses_stream import ResponsesAssembler
from ._settings import Settings
from ._wire import Assembler, Json, Show, StreamFailed, amounts

_NO_KEY = "no-key-is-set"  # the SDK wants one, and local servers do not


class _Api(NamedTuple):
    path: str
    new_conversations: Callable[[str], Conversations[Json]]
    build: Callable[[Request, list[Json], WireTools, Settings], Json]
    assembler: Callable[[Show, WireTools, str], Assembler]


_APIS = {
    "chat": _Api("/chat/completions", _chat_request.new_conversations, _chat_request.build, ChatAssembler),
    "responses": _Api("/responses", _responses_request.new_conversations, _responses_request.build, ResponsesAssembler),
}


class OpenAIModel:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._api = _APIS[settings.spoken_api()]
        self._provider = settings.provider()
        self._conversations = self._api.new_conversations(self._provider)
        self._quirks = Quirks()
        self._client = SdkClient("openai", "AsyncOpenAI", settings)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def reply(self, request: Request, listener: Listener) -> Reply:
        tools = self._tools(request)
        body = self._body(request, tools)
        show: Show = (lambda kind, piece: None) if request.isolated else listener.output
        while True:
            try:
                return await self._send(body, self._api.assembler(show, tools, self._provider), listener)
            except CallError as error:
                if error.retry or error.code == SAFETY:
                    raise
                request = self._quirks.learn(request, str(error))
                sent = body
                body = self._body(request, tools)
                if body == sent:
                    raise
                logging.getLogger("quiesce").warning("%s. Sending the request again, changed to suit.", error)

    async def count_tokens(self, request: Request) -> int:
        return estimate_body(self._body(request, self._tools(request)))

    def batches(self) -> BatchApi:
        from ._batches import FileBatches

        def body(request: Request) -> Json:
            return self._body(request, self._tools(request))

        return FileBatches(self._client, self._key, self._settings, self._api.path, body, self._read_whole)

    def _read_whole(self, request: Request, reply: Any, listener: Listener) -> Reply:
        tools = self._tools(request)
        is_chat = isinstance(reply, dict) and "choices" in reply  # "api" may have changed since it was asked for
        assembler = _APIS["chat" if is_chat else "responses"].assembler(lambda kind, piece: None, tools, self._provider)
        try:
            assembler.feed_whole(reply)
            return assembler.finish(True)
        except (AttributeError, TypeError):
            raise malformed("a reply has the wrong shape") from None
        except StreamFailed as error:
            raise refused(error.args[0], self._settings) from None
        finally:
            listener.record_usage(**assembler.usage or _estimated_usage(self._body(request, tools), assembler))

    def _key(self) -> str:
        return read_key(self._settings.key_variable, required=self._settings.needs_key()) or _NO_KEY

    def _tools(self, request: Request) -> WireTools:
        return WireTools(request.tools, alias_keys="claude" in self._settings.model.lower())  # behind a gateway

    def _body(self, request: Request, tools: WireTools) -> Json:
        messages = self._conversations.convert(tools.aliased(request.messages))
        return self._quirks.applied_to(self._api.build(request, messages, tools, self._settings))

    async def _send(self, body: Json, assembler: Assembler, listener: Listener) -> Reply:
        settings = self._settings
        await self._client.connect(self._key())
        from openai import APIConnectionError, APIError, APIStatusError

        from ._events import Events

        try:
            events = await self._client.stream(self._api.path, body, {}, assembler, Events)
            return assembler.finish(events.done)
        except APIConnectionError as error:
            failure = self._client.unreachable(error)
        except APIStatusError as error:
            failure = refused_with_status(error, settings)
        except APIError as error:
            failure = refused(error.body, settings)
        except StreamFailed as error:
            failure = refused(error.args[0], settings)
        finally:
            listener.record_usage(**assembler.usage or _estimated_usage(body, assembler))
        raise failure  # outside the handler, so that it does not carry the request and its headers


def _estimated_usage(body: Json, assembler: Assembler) -> dict[str, float]:
    """Where the server began a reply and gave no count, so that budgets still hold."""
    began = assembler.written or assembler.ended
    return amounts(estimate_body(body) if began else 0, tokens_of(assembler.written), 0, 0, 0)
