"""The scheduler: leases woken sessions up to the concurrency limit, keeps the leases alive, and drains."""

from collections.abc import Mapping

import anyio
from anyio.abc import TaskGroup, TaskStatus

from .._loader._host import Host
from .._storage._ledger import Lease, Wake
from .._storage._runtime import Runtime, logger
from .._storage._waking import POLL, Signal, background
from .._values._errors import Fenced, Interrupted, LedgerError
from .._values._records import ANY_WORKER, CANCELLED, RECAP, WOKEN
from ._collector import pace
from ._kept import KeptTurns
from ._runner import Runner

_GRACE = 5.0  # for interrupted turns to store their journals


class Scheduler:
    def __init__(self, runtime: Runtime, host: Host, renamed: Mapping[str, str], only_followed: bool) -> None:
        self._renamed = renamed
        self._runtime = runtime
        self._host = host
        self._only_followed = only_followed
        self._followed: dict[str, None] = {}
        self._runners: dict[Runner, None] = {}
        self._kept = KeptTurns(runtime, host)
        self._work = Signal()
        self._cancels = Signal()
        self._draining = False
        self._taking = False  # it has asked the ledger for leases, and has no answer yet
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
                bus.subscribe(WOKEN, self._work.fire),
                bus.subscribe(CANCELLED, self._cancels.fire),
                bus.subscribe(RECAP, self._recap),
                background() as tasks,
            ):
                tasks.start_soon(self._renew_leases)
                tasks.start_soon(self._pass_on_cancels)
                task_status.started()
                while True:
                    work = self._work.next
                    await self._fill_slots(tasks)
                    now = self._runtime.loop.time()
                    self._due = [due for due in self._due if due > now]
                    await work.wait(min([now + self._runtime.poll, *self._due]) - now)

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
            while self._runners or self._taking:  # a lease on its way must be given back, or it blocks its session
                await self.released.next.wait()

    def _recap(self, asked: bytes) -> None:
        session = asked.decode(errors="replace")
        for runner in self._runners:
            if runner.lease.session == session and runner.attempt:
                runner.attempt.broadcast.recap()

    def _is_full(self) -> bool:
        return len(self._runners) >= self._runtime.settings.concurrency

    async def _fill_slots(self, tasks: TaskGroup) -> None:
        ledger = self._runtime.ledger
        settings = self._runtime.settings
        free = settings.concurrency - len(self._runners)
        if self._draining or not free:
            return
        self._taking = True
        try:
            if not self._only_followed:
                for lease in await ledger.take(self.handlers(), free, settings.lease):
                    self._start(tasks, lease)
            if self._followed:
                await self._claim_followed(tasks)
        except LedgerError as error:
            logger.warning("cannot take sessions: %s", error)
            self._due.append(self._runtime.loop.time() + POLL)
        self._taking = False
        if self._draining:
            self.released.fire()

    async def _claim_followed(self, tasks: TaskGroup) -> None:
        running = {runner.lease.session for runner in self._runners}
        for session in list(self._followed):
            if session in running or self._is_full():
                continue
            lease = await self._runtime.ledger.claim(session, self._runtime.settings.lease)
            if lease:
                self._start(tasks, lease)

    def _start(self, tasks: TaskGroup, lease: Lease) -> None:
        runner = Runner(self._runtime, self._host, lease, self._renamed, self._kept, self._work)
        runner.draining = self._draining
        self._runners[runner] = None
        tasks.start_soon(self._run_session, runner)

    async def _run_session(self, runner: Runner) -> None:
        session = runner.lease.session
        wake = None
        self._followed.pop(session, None)
        try:
            try:
                with pace:
                    wake = await runner.run(self._is_full)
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
        self._after_release(runner, wake)

    def _after_release(self, runner: Runner, wake: Wake | None) -> None:
        if wake and not wake.delay and (runner.progressed or self._draining):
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
