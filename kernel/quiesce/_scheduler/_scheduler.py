"""The scheduler: leases woken sessions up to the concurrency limit, keeps the leases alive, and drains."""

import asyncio
from collections.abc import Mapping
from contextvars import Context, copy_context

import anyio
from anyio.abc import TaskStatus

from .._loader._host import Host
from .._storage._ledger import Batch, Claim, Lease, Wake
from .._storage._runtime import Runtime, logger
from .._storage._waking import POLL, Signal, background
from .._values._errors import Fenced, Interrupted, LedgerError
from .._values._records import ANY_WORKER, CANCELLED, RECAP, WOKEN
from ._collector import pace
from ._kept import KeptTurns
from ._runner import Runner
from ._suspects import Suspects

_GRACE = 5.0  # for interrupted turns to store their journals
# A commit leases what it wakes only while the worker has fewer sessions than this, or a caller here awaits the turn.
# Beyond that one `take` serves many sessions, and the other workers get their share.
_FEW_SESSIONS = 8
_LATE_GRANT = 1.0  # how long a commit may take to land after its caller was cancelled


class Scheduler:
    def __init__(self, runtime: Runtime, host: Host, renamed: Mapping[str, str], only_followed: bool) -> None:
        self._renamed = renamed
        self._runtime = runtime
        self._host = host
        self._only_followed = only_followed
        self._followed: dict[str, None] = {}
        self._runners: dict[Runner, asyncio.Task[None]] = {}
        self._running = 0  # of those. The rest wait for a slot.
        self._context = Context()  # for the runners, so that nothing of a sender's reaches a turn
        self._kept = KeptTurns(runtime, host)
        self._suspects = Suspects(runtime, lambda: self._running)
        self._work = Signal()
        self._cancels = Signal()
        self._draining = False
        self._taking = False  # it has asked the ledger for leases, and has no answer yet
        self._claims = 0  # sessions that commits on their way may lease
        self._notices = 0  # of woken sessions
        self._notices_served = 0  # those that came before the last take that has ended
        self._may_have_backlog = False  # that take left over half the slots in use
        self._is_closed = False
        self._due: list[float] = []  # when to look for work, sooner than the usual poll
        self._cancel_scope = anyio.CancelScope()
        self.released = Signal()

    @property
    def busy(self) -> bool:
        return bool(self._runners)

    def handlers(self) -> list[str]:
        mounted = self._host.table.generation.handlers
        return [ANY_WORKER, *mounted, *(old for old, new in self._renamed.items() if new in mounted)]

    def follow(self, session: str) -> None:
        """Make a session one of those that a kernel which is not a worker still runs."""
        if self._only_followed:
            self._followed[session] = None
            self._work.fire()

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        bus = self._runtime.bus
        with self._cancel_scope, self._host.on_change(self._work.fire), self._host.on_change(self._kept.drop_outdated):
            async with (
                self._kept,
                bus.subscribe(WOKEN, self._hear_woken),
                bus.subscribe(CANCELLED, self._cancels.fire),
                bus.subscribe(RECAP, self._recap),
                background() as tasks,
            ):
                tasks.start_soon(self._renew_leases)
                tasks.start_soon(self._pass_on_cancels)
                self._context = copy_context()
                if not self._only_followed:
                    self._runtime.dispatcher = self
                task_status.started()
                try:
                    await self._keep_slots_filled()
                finally:
                    await self._close()

    def _hear_woken(self, _: bytes) -> None:
        self._notices += 1
        self._work.fire()

    async def _keep_slots_filled(self) -> None:
        while True:
            work = self._work.next
            await self._fill_slots()
            now = self._runtime.loop.time()
            self._due = [due for due in self._due if due > now]
            await work.wait(min([now + self._runtime.poll, *self._due]) - now)

    async def _close(self) -> None:
        """The runners are in no task group, since a driver's callback starts some, and it has no task of its own."""
        self._runtime.dispatcher = None
        self._is_closed = True
        for runner, task in self._runners.items():
            runner.draining = True
            task.cancel()
        if self._runners:
            with anyio.CancelScope(shield=True):
                await asyncio.wait(self._runners.values())

    async def commit_and_take(self, batch: Batch) -> tuple[dict[str, int], bool]:
        sessions = self._sessions_to_claim(batch)
        notices = self._notices
        awaited = set(sessions)

        def grant(lease: Lease) -> None:
            if lease.session in awaited:
                awaited.remove(lease.session)
                self._claims -= 1
            self._start(lease, notices)

        batch.claim = Claim(sessions, self._runtime.settings.lease, grant) if sessions else None
        self._claims += len(sessions)
        is_cancelled = False
        try:
            positions = await self._runtime.ledger.commit(batch)
            return positions, bool(sessions) and not awaited
        except asyncio.CancelledError:
            is_cancelled = True
            raise
        finally:
            if awaited and is_cancelled:  # the commit may still land, and a drain must wait to give its leases back
                self._runtime.loop.call_later(_LATE_GRANT, self._stop_awaiting, awaited, context=Context())
            elif awaited:
                self._stop_awaiting(awaited)

    def _stop_awaiting(self, sessions: set[str]) -> None:
        self._claims -= len(sessions)
        sessions.clear()
        if self._draining:
            self.released.fire()

    def _sessions_to_claim(self, batch: Batch) -> list[str]:
        """All that a batch wakes, or none. It passes no session that waits for a slot, as far as this worker knows."""
        most = self._runtime.settings.concurrency // 2
        if not batch.is_awaited:
            most = min(most, _FEW_SESSIONS)
        if self._draining or self._suspects.is_reserved:
            return []
        if len(self._runners) + self._claims + len(batch.wakes) > most:
            return []
        # A take that is on its way counts on the free slots, and would give a scope those that are kept for others.
        if self._may_have_backlog or (batch.lanes and self._notices != self._notices_served):
            return []
        mounted = self._host.table.generation.handlers
        sessions = []
        for session, handler in batch.wakes:
            if handler not in mounted:
                return []
            if session not in sessions:
                sessions.append(session)
        return sessions

    async def drain(self, patience: float) -> None:
        """Take no more sessions and let running turns end. Those that outlast `patience` resume from their journals."""
        self._draining = True
        for runner in self._runners:
            runner.draining = True
        await self._until_empty(patience)
        for runner in self._runners:
            runner.halt(Interrupted("the worker stopped"))
        await self._until_empty(_GRACE)
        self._cancel_scope.cancel()

    async def _until_empty(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            # A lease on its way must be given back, or it blocks its session.
            while self._runners or self._taking or self._claims:
                await self.released.next.wait()

    def _recap(self, asked: bytes) -> None:
        session = asked.decode(errors="replace")
        for runner in self._runners:
            if runner.lease.session == session and runner.attempt:
                runner.attempt.broadcast.recap()

    def _is_full(self) -> bool:
        return len(self._runners) >= self._runtime.settings.concurrency

    async def _fill_slots(self) -> None:
        ledger = self._runtime.ledger
        settings = self._runtime.settings
        free = settings.concurrency - len(self._runners) - self._claims
        if self._draining or self._suspects.is_reserved or free <= 0:
            return
        self._taking = True
        notices = self._notices
        try:
            if not self._only_followed:
                for lease in await ledger.take(self.handlers(), free, settings.lease):
                    self._start(lease)
            if self._followed:
                await self._claim_followed()
        except LedgerError as error:
            logger.warning("cannot take sessions: %s", error)
            self._due.append(self._runtime.loop.time() + POLL)
        self._taking = False
        self._notices_served = notices
        self._may_have_backlog = len(self._runners) > settings.concurrency // 2
        if self._draining:
            self.released.fire()

    async def _claim_followed(self) -> None:
        running = {runner.lease.session for runner in self._runners}
        for session in list(self._followed):
            if session in running or self._is_full():
                continue
            lease = await self._runtime.ledger.claim(session, self._runtime.settings.lease)
            if lease:
                self._start(lease)

    def _start(self, lease: Lease, claimed_at: int | None = None) -> None:
        """`claimed_at` is the count of notices when a commit asked for the lease, if one did."""
        if self._is_closed:
            return
        runner = Runner(self._runtime, self._host, lease, self._renamed, self._kept, self._work, self._suspects)
        runner.draining = self._draining
        self._runners[runner] = asyncio.Task(self._run_session(runner, claimed_at), context=self._context.copy())

    async def _run_in_slot(self, runner: Runner) -> Wake | None:
        if self._suspects.is_reserved:  # its lease was on the way
            return Wake(ANY_WORKER, POLL)
        while self._running >= self._runtime.settings.concurrency:  # a `take` and a claim have crossed
            await self.released.next.wait()
        self._running += 1
        try:
            with pace:
                return await runner.run(self._is_full)
        finally:
            self._running -= 1

    async def _run_session(self, runner: Runner, claimed_at: int | None) -> None:
        session = runner.lease.session
        wake = None
        self._followed.pop(session, None)
        try:
            try:
                wake = await self._run_in_slot(runner)
            except Fenced:
                logger.info('another worker has taken session "%s"', session)
                wake = Wake(ANY_WORKER, POLL)
            except Exception as error:
                logger.error(
                    'session "%s" will be tried again: %s', session, error, exc_info=not isinstance(error, LedgerError)
                )
                wake = Wake(ANY_WORKER, self._runtime.settings.lease)
            await self._runtime.ledger.release(runner.lease, wake)
        except LedgerError as error:
            logger.warning('the lease on session "%s" is left to run out: %s', session, error)
        finally:
            del self._runners[runner]
            self.released.fire()
        # If nothing was woken during a claim, and nothing waits for its slot, there is nothing to look for.
        was_crowded = len(self._runners) >= self._runtime.settings.concurrency // 2
        if wake or claimed_at != self._notices or was_crowded:
            self._after_release(runner, wake)

    def _after_release(self, runner: Runner, wake: Wake | None) -> None:
        if wake and not wake.delay and (runner.progressed or self._draining or self._is_for_another(wake)):
            self._runtime.bus.publish(WOKEN, b"")  # an idle worker may take it
        if wake and 0 < wake.delay < POLL:
            self._due.append(self._runtime.loop.time() + wake.delay)
        if not self._only_followed:
            self._work.fire()
            return
        # A claim needs no wake, so looking again at once is only for when there is something new.
        fresh = [child for child in runner.children if child not in self._followed]
        asked_again = runner.lease.session in self._followed
        if runner.session.unfinished or wake:
            self._followed[runner.lease.session] = None
        if runner.progressed or asked_again:
            self._followed.update(dict.fromkeys(fresh))
            self._work.fire()

    def _is_for_another(self, wake: Wake) -> bool:
        """Never said by a caller, which would hear its own notice and claim the session again."""
        return not self._only_followed and wake.handler not in self.handlers()

    async def _renew_leases(self) -> None:
        runtime = self._runtime
        ttl = self._runtime.settings.lease
        while True:
            due = runtime.loop.time() + ttl / 4
            await anyio.sleep_until(due)
            late = runtime.loop.time() - due
            if late > ttl / 2:
                runtime.longest_stall = max(runtime.longest_stall, late + ttl / 4)
            runners = list(self._runners)
            try:
                for length in {runner.lease_length for runner in runners}:
                    group = {runner.lease: runner for runner in runners if runner.lease_length == length}
                    for lease in await runtime.ledger.renew([*group], length):
                        group[lease].draining = True
                        group[lease].halt(Fenced())
            except LedgerError as error:
                logger.warning("cannot renew leases: %s", error)

    async def _pass_on_cancels(self) -> None:
        while True:
            notice = self._cancels.next
            try:
                for runner in list(self._runners):
                    await runner.check_cancel()
            except LedgerError as error:
                logger.warning("cannot look for cancels: %s", error)
            await notice.wait(4 * POLL)
