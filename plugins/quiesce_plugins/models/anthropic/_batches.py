"""The Message Batches API."""

from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import msgspec

from quiesce.contracts.batches import Line, NoSuchBatch, Result, Undecided
from quiesce.contracts.model import Listener, Reply, Request
from quiesce.shared.backends import SdkClient, WireTools, batch_client, read_key, read_results

from ._errors import failed, refused
from ._messages import Json
from ._settings import Settings
from ._stream import Assembler

_PAGE = 100
_REMEMBERED = 20
_NOT_RUN = ("expired", "canceled")
_CLOCKS_DIFFER = 60.0  # seconds, between the provider's own machines


class MessageBatches:
    most_requests = 100_000
    most_bytes = 256_000_000

    def __init__(
        self, client: SdkClient, settings: Settings, prepared: Callable[[Request], tuple[Json, dict[str, str]]]
    ) -> None:
        self._settings = settings
        self._prepared = prepared
        key = partial(read_key, settings.api_key_env)
        self._client = partial(batch_client, client, key, partial(refused, settings=settings))

    def line(self, id: str, request: Request) -> Line:
        body, headers = self._prepared(request)
        return Line(msgspec.json.encode({"custom_id": id, "params": body}), headers)

    async def prepare(self, name: str, lines: Sequence[Line]) -> str:
        """When the newest batch was made, by the provider's own clock, and the ids of the newest few."""
        async with self._client() as client:
            page = await client.messages.batches.list(limit=_REMEMBERED)
        newest = max((batch.created_at.timestamp() for batch in page.data), default=0)
        return " ".join([str(newest), *(batch.id for batch in page.data)])

    async def submit(self, name: str, prepared: str, lines: Sequence[Line]) -> str:
        content = b'{"requests":[%b]}' % b",".join(line.data for line in lines)
        headers = {header: value for line in lines for header, value in line.headers.items()}
        options = {"headers": headers, "max_retries": 0}
        async with self._client() as client:
            batch = await client.post("/v1/messages/batches", cast_to=object, content=content, options=options)
        return str(batch["id"])

    async def find(self, name: str, prepared: str, size: int, others: Collection[str]) -> str | None:
        """A batch has no metadata. Until it ends, it shows only its age and its size."""
        newest, *earlier = prepared.split()
        may_be_running = False
        async with self._client() as client:
            async for batch in client.messages.batches.list(limit=_PAGE):
                if batch.created_at.timestamp() < float(newest) - _CLOCKS_DIFFER:
                    break
                if batch.id in others or batch.id in earlier or batch.archived_at or _size_of(batch) != size:
                    continue
                if batch.processing_status != "ended":
                    may_be_running = True
                elif await self._is_named(batch.id, name):
                    return str(batch.id)
        if may_be_running:
            raise Undecided
        return None

    async def _is_named(self, id: str, name: str) -> bool:
        with suppress(NoSuchBatch):  # its owner has just deleted it
            results: Any = self.results(id)
            async with aclosing(results):
                async for result in results:
                    return bool(result.id.startswith(name))
        return False

    async def has_ended(self, id: str) -> bool:
        async with self._client() as client:
            batch = await client.messages.batches.retrieve(id)
        return bool(batch.processing_status == "ended")

    async def results(self, id: str) -> AsyncIterator[Result]:
        async with self._client() as client:
            lines = await client.messages.batches.results(id)
            try:
                async for result in read_results(lines.http_response.aiter_bytes(), self._result):
                    yield result
            finally:
                await lines.close()

    def _result(self, line: Json) -> Result:
        id = str(line["custom_id"])
        result = line["result"]
        if result["type"] == "succeeded":
            return Result(id, result["message"])
        if result["type"] in _NOT_RUN:
            return Result(id)
        error = result["error"].get("error", result["error"])
        return Result(id, error=failed(str(error.get("type")), str(error.get("message")), self._settings))

    async def cancel(self, id: str) -> None:
        async with self._client() as client:
            await client.messages.batches.cancel(id)

    async def discard(self, id: str | None, prepared: str) -> None:
        if id:
            async with self._client() as client:
                await client.messages.batches.delete(id)

    def read(self, request: Request, body: Any, listener: Listener) -> Reply:
        assembler = Assembler(lambda kind, piece: None, WireTools(request.tools, alias_keys=True))
        try:
            assembler.feed_whole(body)
        finally:
            listener.record_usage(**assembler.usage)
        return assembler.finish()


def _size_of(batch: Any) -> int:
    return sum(count for count in batch.request_counts.to_dict().values() if isinstance(count, int))
