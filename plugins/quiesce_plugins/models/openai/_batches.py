"""The Batch API, for Responses and for Chat Completions. A batch is a file of requests, and gives files of results."""

from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from quiesce.contracts.batches import BatchFailed, Line, NoSuchBatch, Result
from quiesce.contracts.model import Busy, Listener, Reply, Request
from quiesce.shared.backends import SdkClient, batch_client, read_results

from ._errors import refused, refused_with_status
from ._settings import Settings
from ._wire import Json

_PAGE = 100
_CLOCKS_DIFFER = 60  # seconds, between the provider's own machines
_TAG = "quiesce"
_ENDED = ("completed", "failed", "expired", "cancelled")
_NOT_RUN = ("batch_expired", "batch_cancelled")
_QUEUE_IS_FULL = "token_limit_exceeded"
_STREAMING = ("stream", "stream_options")


class FileBatches:
    most_requests = 50_000
    most_bytes = 200_000_000

    def __init__(
        self,
        client: SdkClient,
        key: Callable[[], str],
        settings: Settings,
        path: str,
        body: Callable[[Request], Json],
        read: Callable[[Request, Any, Listener], Reply],
    ) -> None:
        self._settings = settings
        self._endpoint = f"/v1{path}"
        self._body = body
        self._read = read
        self._client = partial(batch_client, client, key, partial(refused_with_status, settings=settings))

    def line(self, id: str, request: Request) -> Line:
        body = {key: value for key, value in self._body(request).items() if key not in _STREAMING}
        return Line(msgspec.json.encode({"custom_id": id, "method": "POST", "url": self._endpoint, "body": body}))

    async def prepare(self, name: str, lines: Sequence[Line]) -> str:
        """The id of the file of requests, and when it was made. By the provider's own clock, the batch is not older."""
        content = b"".join(line.data + b"\n" for line in lines)
        async with self._client() as client:
            file = await client.files.create(file=(f"{_TAG}-{name}.jsonl", content), purpose="batch")
        return f"{file.id} {file.created_at or 0}"

    async def submit(self, name: str, prepared: str, lines: Sequence[Line]) -> str:
        async with self._client() as client:
            batch = await client.with_options(max_retries=0).batches.create(
                input_file_id=prepared.split()[0],
                endpoint=self._endpoint,
                completion_window="24h",
                metadata={_TAG: name},
            )
        return str(batch.id)

    async def find(self, name: str, prepared: str, size: int, others: Collection[str]) -> str | None:
        file, uploaded = prepared.split()
        async with self._client() as client:
            async for batch in client.batches.list(limit=_PAGE):
                if batch.input_file_id == file:
                    return str(batch.id)
                if batch.created_at < float(uploaded) - _CLOCKS_DIFFER:
                    break
        return None

    async def has_ended(self, id: str) -> bool:
        async with self._client() as client:
            batch = await client.batches.retrieve(id)
        return batch.status in _ENDED

    async def results(self, id: str) -> AsyncIterator[Result]:
        async with self._client() as client:
            batch = await client.batches.retrieve(id)
            for file in filter(None, (batch.output_file_id, batch.error_file_id)):
                async with client.files.with_streaming_response.content(file) as content:
                    async for result in read_results(content.iter_bytes(), self._result):
                        yield result
        if batch.status == "failed":
            raise self._failure(batch)

    def _result(self, line: Json) -> Result:
        id = str(line["custom_id"])
        response = line.get("response") or {}
        body = response.get("body") or {}
        status = response.get("status_code") or 0
        if status == 200:
            return Result(id, body)
        error = line.get("error") or body.get("error") or body
        if not (error or status):
            raise ValueError("it has neither a response nor an error")
        if isinstance(error, dict) and error.get("code") in _NOT_RUN:
            return Result(id)
        return Result(id, error=refused(error, self._settings, status))

    def _failure(self, batch: Any) -> BatchFailed:
        errors = (batch.errors and batch.errors.data) or []
        error = errors[0].to_dict() if errors else {"message": "the batch failed"}
        failure = refused(error, self._settings)
        if error.get("code") == _QUEUE_IS_FULL:
            failure = Busy(str(failure), code="rate_limited")
        return BatchFailed(failure)

    async def cancel(self, id: str) -> None:
        async with self._client() as client:
            await client.batches.cancel(id)

    async def discard(self, id: str | None, prepared: str) -> None:
        files = [prepared.split()[0]]
        if id:
            async with self._client() as client:
                batch = await client.batches.retrieve(id)
            files += filter(None, (batch.output_file_id, batch.error_file_id))
        for file in files:
            with suppress(NoSuchBatch):
                async with self._client() as client:
                    await client.files.delete(file)

    def read(self, request: Request, body: Any, listener: Listener) -> Reply:
        return self._read(request, body, listener)
