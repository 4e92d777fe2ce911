"""A client of Anthropic's SDK or of OpenAI's, which have the same shape, and the one loop that reads their streams."""

import importlib
from json import JSONDecodeError
from typing import Any, Protocol

import anyio
import anyio.to_thread
import msgspec

from quiesce import CallError

_CONNECT_TIMEOUT = 10.0


class Connecting(Protocol):
    """The settings that a client takes."""

    @property
    def base_url(self) -> str | None: ...

    @property
    def retries(self) -> int: ...

    @property
    def timeout(self) -> float: ...


class StreamReader(Protocol):
    @property
    def ended(self) -> bool:
        """Whether the server has said that the reply is whole."""

    def feed(self, event: object) -> None: ...


def malformed(problem: object) -> CallError:
    return CallError(f"the model's stream is malformed: {problem}")


class SdkClient:
    """Made by its first request. Bodies go as bytes, since the SDK would walk the whole history in Python. Answers
    come as plain JSON and not as the SDK's models, so that what it does not know stays whole."""

    def __init__(self, package: str, class_name: str, settings: Connecting) -> None:
        self._package = package
        self._class_name = class_name
        self._settings = settings
        self.sdk: Any = None  # the package, and its own client, once it has connected
        self.own: Any = None
        self._making = anyio.Lock()

    async def aclose(self) -> None:
        if self.own:
            await self.own.close()

    async def connect(self, key: str) -> None:
        """Call it before each request, and before importing the SDK."""
        if self.own is None:
            async with self._making:  # importing the SDK takes seconds, in which leases must still be renewed
                self.own = self.own or await anyio.to_thread.run_sync(self._make, key, abandon_on_cancel=True)
        self.own.api_key = key

    def _make(self, key: str) -> Any:
        self.sdk = importlib.import_module(self._package)
        settings = self._settings
        return getattr(self.sdk, self._class_name)(
            api_key=key,  # given one, the SDK looks for no other credential
            base_url=settings.base_url,
            max_retries=settings.retries,
            timeout=self.sdk.Timeout(settings.timeout, connect=min(settings.timeout, _CONNECT_TIMEOUT)),
        )

    async def post(self, path: str, body: Any, headers: dict[str, str], **options: Any) -> Any:
        content = msgspec.json.encode(body)
        return await self.own.post(path, cast_to=object, content=content, options={"headers": headers}, **options)

    async def stream(self, path: str, body: Any, headers: dict[str, str], reader: StreamReader, kind: Any) -> Any:
        """Feeds the reader each event. `kind` is the SDK's class of stream, and the one that was read is returned."""
        events = await self.post(path, body, headers, stream=True, stream_cls=kind[object])
        try:
            async for event in events:
                reader.feed(event)
        except (JSONDecodeError, UnicodeDecodeError, RecursionError):
            raise malformed("an event is not JSON") from None
        except self.sdk.APIConnectionError:
            if not reader.ended:  # or else the reply is whole, and paid for
                raise
        finally:
            with anyio.CancelScope(shield=True):
                await events.close()
        return events

    def unreachable(self, error: Any) -> CallError:
        """For the SDK's error of a request that got no answer."""
        host = error.request.url.netloc.decode()
        if isinstance(error, self.sdk.APITimeoutError):
            limit = self._settings.timeout
            return CallError(f'{host} did not answer in time ("timeout" is {limit:g} s)', code="timeout")
        cause = str(error.__cause__ or "") or error.message
        return CallError(f"the connection to {host} failed: {cause.replace(self.own.api_key, '[the key]')}")
