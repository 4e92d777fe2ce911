"""Calling a tool of another process. The kernel has already run the hooks and written the journal."""

from collections import Counter
from collections.abc import Callable
from random import random
from typing import Any

import anyio

from quiesce import CallError, OutcomeUnknown, Turn
from quiesce.contracts.effects import failure
from quiesce.contracts.network import EXPIRY, Network
from quiesce.shared.offers import Offer

from ._exchange import Exchange
from ._wire import Result, Unavailable

_TRIES = 3  # of a call that is safe to repeat, and whose providers fall silent
_PAUSE = 0.1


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
            exchange = Exchange(self._network, provider, turn)
            self._in_flight[provider] += 1
            try:
                outcome = await exchange.run(offer.name, contract, args)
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
