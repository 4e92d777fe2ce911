"""A model that is asked through batches. No request is run by two of them, and each reply is to its own request."""

from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from random import Random
from typing import Any, TypeVar

import anyio
import msgspec

from quiesce import CallError, provide
from quiesce.contracts.batches import KEYS, BatchApi, Line, NoSuchBatch, Result, Undecided
from quiesce.contracts.messages import Message, Text
from quiesce.contracts.model import Backend, Listener, Reply, Request
from quiesce.contracts.names import model_call

from .._story import Story
from ._jobs import Doing, Part, operation

T = TypeVar("T")
_MODEL = "batched"
_TO_TIDY = 60.0  # seconds, once every turn has ended


class _Settings(msgspec.Struct):
    pass


@dataclass
class _Batch:
    prompts: dict[str, str]  # by the ids of its requests
    ends: float
    results: list[Result] | None = None


class _Provider:
    """Like Anthropic's, it shows whose a batch is only once that has ended."""

    most_requests = 3
    most_bytes = 10_000

    def __init__(self, part: Part) -> None:
        self._part = part
        self._batches: dict[str, _Batch] = {}
        self._paid: set[str] = set()
        self._asked = 0

    @property
    def _story(self) -> Story:
        return self._part.story

    async def _over_the_network(self, act: Callable[[], T]) -> T:
        """A worker may die, and a connection may fail, either before the provider acts or after."""
        self._asked += 1
        luck = self._story.roll("batch network", self._asked)
        await anyio.sleep(0.02)
        if luck < 0.05:
            raise CallError("the connection to the provider failed")
        result = act()
        await anyio.sleep(0.02)
        if luck < 0.15:
            raise CallError("the provider's answer was lost")
        return result

    def _batch(self, id: str) -> _Batch:
        if id not in self._batches:
            raise NoSuchBatch(CallError("there is no such batch", retry=False))
        batch = self._batches[id]
        if batch.results is None and anyio.current_time() >= batch.ends:
            batch.results = [self._run(*each) for each in batch.prompts.items()]
        return batch

    def _run(self, id: str, prompt: str) -> Result:
        self._asked += 1
        luck = self._story.roll("batch item", self._asked)
        if luck < 0.1:
            return Result(id)
        if luck < 0.2:
            return Result(id, error=CallError("the provider is overloaded", code="overloaded"))
        if prompt in self._paid:
            self._story.fail("paid once", f"two batches have run the request {prompt}")
        self._paid.add(prompt)
        return Result(id, prompt)

    def batches(self) -> BatchApi:
        return self

    async def reply(self, request: Request, listener: Listener) -> Reply:
        return self.read(request, request.messages[0].text, listener)

    async def count_tokens(self, request: Request) -> int:
        return 1

    def line(self, id: str, request: Request) -> Line:
        return Line(f"{id} {request.messages[0].text}".encode())

    async def prepare(self, name: str, lines: Sequence[Line]) -> str:
        return await self._over_the_network(str)

    async def submit(self, name: str, prepared: str, lines: Sequence[Line]) -> str:
        def submit() -> str:
            self._asked += 1
            id = f"batch-{self._asked}"
            pairs = [line.data.decode().partition(" ") for line in lines]
            length = 6 * self._story.roll("batch length", self._asked) ** 2
            self._batches[id] = _Batch({id: prompt for id, _, prompt in pairs}, anyio.current_time() + length)
            return id

        return await self._over_the_network(submit)

    async def find(self, name: str, prepared: str, size: int, others: Collection[str]) -> str | None:
        def find() -> str | None:
            alike = [id for id, batch in self._batches.items() if len(batch.prompts) == size and id not in others]
            ended = [id for id in alike if self._batch(id).results is not None]
            for id in ended:
                if min(self._batches[id].prompts).startswith(name):
                    return id
            if ended != alike:
                raise Undecided
            return None

        return await self._over_the_network(find)

    async def has_ended(self, id: str) -> bool:
        return await self._over_the_network(lambda: self._batch(id).results is not None)

    async def results(self, id: str) -> AsyncIterator[Result]:
        for result in await self._over_the_network(lambda: self._batch(id).results or []):
            yield result

    async def cancel(self, id: str) -> None:
        def cancel() -> None:
            batch = self._batch(id)
            batch.results = batch.results or []

        await self._over_the_network(cancel)

    async def discard(self, id: str | None, prepared: str) -> None:
        await self._over_the_network(lambda: self._batches.pop(id or "", None))

    def read(self, request: Request, body: Any, listener: Listener) -> Reply:
        listener.record_usage(input_tokens=1, output_tokens=1)
        return Reply(Message("assistant", [Text(body)]))


class ModelBatches(Part):
    needs = ("models", "batches")

    def __init__(self) -> None:
        self._provider = _Provider(self)

    def configure(self, config: dict[str, Any], chance: Random) -> None:
        batch = {"gather": 1, "poll": 1, "deadline": chance.choice([5, 3600])}
        section = {"backend": "batching", "price": {"input": 0, "output": 0}, "batch": batch}
        config.setdefault("models", {})[_MODEL] = section

    def plugins(self, worker: str) -> list[Any]:
        return [_Backend(self._provider)]

    @operation(3)
    async def ask_in_a_batch(self, doing: Doing) -> Any:
        prompt = f"{doing.label} {doing.job.word}"
        request = Request([Message("user", [Text(prompt)])])
        reply = await doing.turn.call(model_call(_MODEL), {"request": request}, type=Reply)
        if reply.message.text != prompt:
            return {"wrong": ["own reply", f"{doing.label} got the reply to another request"]}
        return None

    async def finish(self) -> None:
        with anyio.move_on_after(_TO_TIDY):
            while await self._left():
                await anyio.sleep(1)
        left = await self._left()
        if left:
            self.story.fail("tidied", f'every turn has ended, and "{left[0]}" is still stored')

    async def _left(self) -> list[str]:
        return [key for key in await self.story.kernel.scan() if KEYS in key]


class _Backend:
    def __init__(self, provider: _Provider) -> None:
        self._provider = provider

    @provide
    def batching(self) -> Backend:
        return Backend("batching", _Settings, lambda settings: nullcontext(self._provider))
