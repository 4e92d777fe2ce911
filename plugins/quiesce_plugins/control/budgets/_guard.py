"""Holding calls to their budgets.

What is known before a call, that it is one and its price, is added to each account in the step that admits it. What
only its end will tell is set aside as an estimate while it runs, and added when it ends. A turn marks in its usage
what it has added, and its edge adds whatever is left. So a held call, whose usage is taken back, counts once.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

import anyio

from quiesce import Call, Denied, Kernel, LedgerError, QuiesceError, Turn
from quiesce.contracts.batches import BATCH, Batcher
from quiesce.contracts.model import Prices
from quiesce.contracts.names import MODEL_KIND, model_of
from quiesce.contracts.usage import COST, INPUT_TOKENS

from ._accounts import Account, Amounts, Section, accounts_of, first_agents, note_hand_off, payer, present_agents
from ._books import Books, Page
from ._estimates import Estimates, size_of

T = TypeVar("T")
logger = logging.getLogger("quiesce")

_LONGEST_PAUSE = 1.0
_LONGEST_HOLD = 60.0
_has_room = ContextVar("has_room", default=False)  # whether a call that encloses this one has something set aside


class Guard:
    def __init__(self, kernel: Kernel, section: Section, prices: Prices | None, batcher: Batcher | None) -> None:
        self.books = Books(kernel, batcher)
        self._kernel = kernel
        self._section = section
        self._prices = prices
        self._estimates = Estimates()
        self._roots: dict[str, Turn] = {}  # by id, each running turn as its handler has it

    @asynccontextmanager
    async def during(self, turn: Turn) -> AsyncIterator[None]:
        self._roots[turn.id] = turn
        try:
            yield
        finally:
            if self._roots.get(turn.id) is turn:
                del self._roots[turn.id]

    def accounts(self, turn: Turn) -> list[Account]:
        """Those that a call draws on, the most widely shared last."""
        session = payer(turn.session, turn.handler, turn.event)
        agents = present_agents(turn)
        accounts = accounts_of(self._section, turn.id, session, turn.scope, turn.context, self._kernel.clock())
        return [account for account in accounts if account.agent is None or account.agent in agents]

    async def admit(self, turn: Turn, call: Call) -> None:
        """Count a call and its price, or deny it if a budget is spent."""
        if _is_back_from_a_batch(turn, call):
            return
        accounts = self.accounts(turn)
        await self._require_price(turn, call, accounts)
        known = {"calls": 1, "money": call.tool.meta.get("price", 0)}
        charges = [{measure: known[measure] for measure in each.limits if known.get(measure)} for each in accounts]

        async def step(page: Page) -> Denied | None:
            for account in accounts:
                for measure, limit in account.limits.items():
                    if await page.spent(account, measure) >= limit:
                        return _denial(account, measure)
            for account, charge in zip(accounts, charges, strict=True):
                await page.add(account, charge)
            return None

        if accounts and (denial := await self._patiently(turn, accounts, step)):
            raise denial
        if self._section.agents:
            note_hand_off(turn)
        turn.record_usage(calls=1, **({COST: known["money"]} if "price" in call.tool.meta else {}))
        self._mark(turn, accounts, charges)

    @asynccontextmanager
    async def running(self, turn: Turn, call: Call, accounts: list[Account]) -> AsyncIterator[None]:
        is_weighed = any(measure != "calls" for account in accounts for measure in account.limits)
        size = size_of(call) if is_weighed else 1
        # It shares the room of a call that encloses it. If it needed its own, two turns could wait for each other.
        if _has_room.get() and BATCH not in call.tool.meta:  # a parked turn keeps only the room of its batched calls
            set_aside = []
        elif _is_back_from_a_batch(turn, call) and await self._has_its_request_stored(turn, call, accounts):
            set_aside = accounts
        else:
            set_aside = await self._make_room(turn, call, accounts, size)
        token = _has_room.set(_has_room.get() or bool(set_aside))
        began = self._kernel.clock()
        used_before = len(turn.usage)
        is_stopped = False

        async def give_back(page: Page) -> None:
            for account in set_aside:
                await page.set_aside(account, call.id, {})

        async def leave(page: Page) -> None:
            for account in set_aside:
                await page.leave(account, call.id)

        try:
            yield
        except anyio.get_cancelled_exc_class():
            is_stopped = True
            raise
        except Exception:
            self._record_time(turn, call, began)
            raise
        else:
            self._record_time(turn, call, began)
            self._estimates.learn(call, size, turn.usage[used_before:])
        finally:
            _has_room.reset(token)
            with suppress(LedgerError):  # what is set aside lapses, and the edge adds what is left
                if accounts and not is_stopped:
                    await self._change(turn, accounts, give_back)
                elif set_aside:  # its usage may be stored already, and can then take no mark
                    await self.books.change(accounts[-1], leave)

    async def _has_its_request_stored(self, turn: Turn, call: Call, accounts: list[Account]) -> bool:
        """Or else it stopped just before, and has not kept its room."""
        return not accounts or await self._patiently(turn, accounts, lambda page: page.is_in_a_batch(call.id))

    def _record_time(self, turn: Turn, call: Call, began: float) -> None:
        if call.parent is None:  # a nested call's time is part of its parent's
            turn.record_usage(seconds=round(max(self._kernel.clock() - began, 0), 4))

    async def _make_room(self, turn: Turn, call: Call, accounts: list[Account], size: int) -> list[Account]:
        """Set an estimate aside, and return where. While the calls in flight may spend all that is left, it waits."""
        price = {"money": call.tool.meta.get("price", 0)}  # which has been added, and does not count against it
        expected: list[tuple[Account, Amounts]] = []
        is_behind_a_batch = False

        async def step(page: Page) -> Denied | Account | None:
            nonlocal is_behind_a_batch
            for account, amounts in expected:
                for measure in amounts:
                    left = account.limits[measure] - await page.spent(account, measure) + price.get(measure, 0)
                    if left <= 0:
                        return _denial(account, measure)
                    if await page.in_flight(account, measure, but=call.id) >= left:
                        is_behind_a_batch = await page.awaits_a_batch(account)
                        return account
            for account, amounts in expected:
                await page.set_aside(account, call.id, amounts, parks=turn.id if BATCH in call.tool.meta else "")
            return None

        pause = 0.01
        while True:
            estimates = [(account, self._estimates.expect(call, size, account.limits)) for account in accounts]
            expected = [(account, amounts) for account, amounts in estimates if amounts]
            obstacle = await self._patiently(turn, accounts, step) if expected else None
            if obstacle is None:
                return [account for account, _ in expected]
            if isinstance(obstacle, Denied):
                raise obstacle
            if is_behind_a_batch and isinstance(turn, Turn):  # which may take hours, so it gives up its worker
                waited = self._kernel.clock() - turn.event.time
                timeout = min(max(waited / 10, _LONGEST_PAUSE), _LONGEST_HOLD)
                await turn.hold(f"{obstacle.key}/room", timeout=timeout, reason=("budget", obstacle.name))
                continue
            if pause < _LONGEST_PAUSE <= 2 * pause:
                message = 'session "%s" waits for the calls in flight, which may spend the rest of the %s budget'
                logger.warning(message, turn.session, obstacle.name)
            pause = min(2 * pause, _LONGEST_PAUSE)
            await anyio.sleep(pause)

    async def _patiently(self, turn: Turn, accounts: list[Account], step: Callable[[Page], Awaitable[T]]) -> T:
        """The ledger's failure is not the call's."""
        while True:
            try:
                return await self._change(turn, accounts, step)
            except LedgerError as error:
                logger.warning("a budget cannot be looked up, and will be tried again: %s", error)
                await anyio.sleep(_LONGEST_PAUSE)

    async def _change(self, turn: Turn, accounts: list[Account], step: Callable[[Page], Awaitable[T]]) -> T:
        """Add what the turn has spent since it last did, and then run a step."""
        usage = turn.usage
        first = first_agents(turn)
        dues = [account.uncounted(usage, first) for account in accounts]

        async def add_and_run(page: Page) -> T:
            for account, due in zip(accounts, dues, strict=True):
                await page.add(account, due)
            return await step(page)

        self._mark(turn, accounts, dues)  # first, so that a parallel call does not add the same
        try:
            return await self.books.change(accounts[-1], add_and_run)
        except LedgerError:
            self._mark(turn, accounts, [{measure: -amount for measure, amount in due.items()} for due in dues])
            raise

    def _mark(self, turn: Turn, accounts: list[Account], added: list[Amounts]) -> None:
        marks = {
            account.mark(measure): amount
            for account, amounts in zip(accounts, added, strict=True)
            for measure, amount in amounts.items()
        }
        if marks:
            # As the handler's usage, since what a hook records for a call is taken back if that call is held.
            self._roots.get(turn.id, turn).record_usage(**marks)

    async def _require_price(self, turn: Turn, call: Call, accounts: list[Account]) -> None:
        """A model that has no price would spend without limit."""
        name = next((account.name for account in accounts if "money" in account.limits), None)
        if name is None:
            return
        if self._prices and (model := model_of(call.tool.name)):  # such as a child's, or a summariser
            try:
                await self._prices.require(model, f"the {name} budget")
            except QuiesceError as error:
                raise Denied(str(error), code="budget") from None
        if any(INPUT_TOKENS in each.amounts and COST not in each.amounts for each in turn.usage):
            problem = f"the {name} budget limits money, but a model has no price: set one in [models]"
            raise Denied(problem, code="budget")


def _is_back_from_a_batch(turn: Turn, call: Call) -> bool:
    """It has been counted, and its reply may be paid for already."""
    return call.tool.kind == MODEL_KIND and isinstance(turn, Turn) and BATCH in (turn.paused or ())


def _denial(account: Account, measure: str) -> Denied:
    return Denied(f"the {account.name} budget of {account.limits[measure]:g} {measure} is spent", code="budget")
