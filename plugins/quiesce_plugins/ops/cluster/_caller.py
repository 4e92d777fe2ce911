"""Calling a tool of another process. The kernel has already run the hooks and written the journal."""

import functools
import math
import secrets
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from random import random
from typing import Any, NoReturn

import anyio
import msgspec

from quiesce import CallError, InvalidInput, LedgerError, OutcomeUnknown, Turn
from quiesce.contracts.effects import failure
from quiesce.contracts.network import EXPIRY, Network

from . import _wire
from ._wire import HEARTBEAT, Answer, Ask, Offer, Problem, Result, Unavailable, encode

_TRIES = 3  # of a call that is safe to repeat, and whose providers fall silent
_PAUSE = 0.1
_PART = ("after", "before", "limit", "reverse")  # of a collection


def validator(offer: Offer) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Arguments are checked here too, so that a bad call is refused before it counts as an effect."""

    @functools.cache
    def compiled() -> Any:
        import jsonschema_rs

        return jsonschema_rs.validator_for(offer.input_schema, retriever=_fetch_nothing)

    def validate(args: dict[str, Any]) -> dict[str, Any]:
        if offer.kind == "tool":
            try:
                schema = compiled()
            except Exception:  # a schema that only its provider understands is left to its provider
                return args
            for error in schema.iter_errors(args):
                raise ValueError(f"{error.message[:300]} - at `{'.'.join(map(str, ['$', *error.instance_path]))}`")
        return args

    return validate


def _fetch_nothing(uri: str) -> NoReturn:
    raise ValueError("a schema may refer only to itself")


class Caller:
    def __init__(self, network: Network, providers: Callable[[str, str], list[str]]) -> None:
        self._network = network
        self._providers = providers
        self._in_flight: Counter[str] = Counter()

    async def call(self, offer: Offer, contract: str, turn: Turn, args: dict[str, Any]) -> Any:
        refused = set[str]()
        silent = set[str]()
        waited = 0.0
        while waited < EXPIRY:
            providers = [p for p in self._providers(offer.name, contract) if p not in refused | silent]
            if not providers:
                refused.clear()
                waited += _PAUSE
                await anyio.sleep(_PAUSE)
                continue
            provider = min(providers, key=lambda each: (self._in_flight[each], random()))
            exchange = _Exchange(self._network, provider, turn)
            self._in_flight[provider] += 1
            try:
                outcome = await exchange.run(self._request(exchange.id, offer, contract, turn, args))
            finally:
                self._in_flight -= Counter([provider])
            if isinstance(outcome, Result):
                return outcome.value
            if isinstance(outcome, Unavailable):
                refused.add(provider)
                continue
            if outcome and outcome.code != "interrupted":
                if silent and offer.effect != "none":  # this refusal says nothing of what the silent one did
                    raise OutcomeUnknown(outcome.message, retry=outcome.retry)
                raise CallError(outcome.message, code=outcome.code, retry=outcome.retry)
            silent.add(provider)
            if offer.effect == "once" or exchange.seen_from_outside or len(silent) == _TRIES:
                break
        if silent:
            lost = f'the provider of "{offer.name}" stopped in mid-call'
            raise failure(lost, offer.effect, in_doubt=True, code="unavailable")
        raise CallError(f'no provider of "{offer.name}" is answering', code="unavailable")

    def _request(self, id: str, offer: Offer, contract: str, turn: Turn, args: dict[str, Any]) -> bytes:
        left = anyio.current_effective_deadline() - anyio.current_time()
        context = _wire.Context(
            turn.id, turn.session, turn.scope, turn.number, turn.handler, dict(turn.context), dict(turn.options),
            msgspec.Raw(encode(turn.event)),
        )  # fmt: skip
        timeout = None if left == math.inf else max(left, 0)
        hooked = turn.mounts.hooked
        return encode(_wire.Call(id, offer.name, contract, args, turn.idempotency_key, timeout, context, hooked))


class _Exchange:
    """One call to one provider."""

    def __init__(self, network: Network, provider: str, turn: Turn) -> None:
        self.id = secrets.token_hex(12)
        self.seen_from_outside = False  # it has shown output or made calls, which another try would repeat
        self._network = network
        self._address = _wire.provider_address(provider)
        self._turn = turn

    async def run(self, request: bytes) -> Result | Problem | Unavailable | None:
        """None if the provider falls silent."""
        outcome = None
        reply = _wire.call_address(self.id)
        arrive, frames = anyio.create_memory_object_stream[bytes | None](math.inf)
        with arrive, frames:
            async with self._network.listen(reply, arrive.send_nowait):
                if not self._network.connected:
                    return Unavailable()
                try:
                    async with anyio.create_task_group() as tasks:
                        await self._send(request, reply)
                        silence = 0.0
                        while outcome is None and silence < EXPIRY:
                            silence += HEARTBEAT / 2  # in steps, so that a stall of our own counts as one
                            with anyio.move_on_after(HEARTBEAT / 2):
                                frame = _read(await frames.receive())
                                silence = 0
                                if isinstance(frame, Ask):
                                    tasks.start_soon(self._answer, frame)
                                else:
                                    outcome = self._take(frame)
                        tasks.cancel_scope.cancel()
                finally:
                    if outcome is None:
                        with anyio.move_on_after(1, shield=True):
                            await self._send(encode(_wire.Cancel(self.id)))
        return outcome

    async def _send(self, frame: bytes, reply: str | None = None) -> None:
        with suppress(LedgerError):  # a lost frame shows as silence
            await self._network.send(self._address, frame, reply)

    def _take(self, frame: _wire.ToCaller) -> Result | Problem | Unavailable | None:
        try:
            if isinstance(frame, _wire.Output):
                self.seen_from_outside = True
                self._turn.output(frame.kind, frame.data)
            elif isinstance(frame, _wire.Usage):
                self._turn.record_usage(**frame.amounts)
        except InvalidInput as error:
            return Problem(str(error), retry=False)
        return frame if isinstance(frame, (Result, Problem, Unavailable)) else None

    async def _answer(self, ask: Ask) -> None:
        answer = Answer(self.id, ask.number)
        turn = self._turn
        absent = object()
        try:
            if ask.verb == "get":
                answer.value = [] if (value := await turn.state.get(ask.name, absent)) is absent else [value]
            elif ask.verb == "scan":
                answer.value = await turn.state.scan(
                    ask.name, **{name: ask.args[name] for name in _PART if name in ask.args}
                )
            else:
                self.seen_from_outside = True
                answer.value = await turn.call(ask.name, ask.args, key=ask.key)
        except CallError as error:
            answer.error = Problem(str(error), error.code, error.retry)
        except InvalidInput as error:
            answer.error = Problem(str(error), "invalid", False)
        await self._send(encode(answer))


def _read(data: bytes | None) -> _wire.ToCaller:
    if data is None:
        return Unavailable()
    try:
        frame: _wire.ToCaller = _wire.decode_for_caller(data)
    except (ValueError, RecursionError) as error:
        return Problem(f"the provider sent something that is not in the wire format: {error}", retry=False)
    return frame
