"""Tools whose SQL commits together with their result, when the ledger is in the same PostgreSQL database.

Each try opens a transaction and takes a lock that is the call's own. Under it, the try looks for the call's receipt,
and checks that its worker still has the session. Only then does it run the tool, and it inserts the receipt before it
commits. So a commit whose answer was lost is found by the next try, in any worker. And once a try has rolled back, no
earlier one can still commit: it would need the lock, and would then find that its session has been taken. The server
refuses any commit that comes before the receipt, such as the tool's own.
"""

import asyncio
import functools
import inspect
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from contextvars import Context
from typing import Any, Literal, overload

import msgspec

from ._edge._frame import Frame, Mark
from ._loader._marks import tool
from ._storage._receipts import Receipt
from ._storage._runtime import logger
from ._storage._waking import task_owner
from ._values import _json
from ._values._errors import CallError, LedgerError, OutcomeUnknown, Permanent, PluginError, describe
from ._values._records import RECEIPT, SESSION

__all__ = ["transactional"]

_Begin = Callable[[], AbstractContextManager[Any]]
_Function = Callable[..., Any]
_MOST_RUNS = 4  # of the tool's own code, while it meets deadlocks and lost connections


@overload
def transactional(function: _Function, /) -> _Function: ...
@overload
def transactional(
    *,
    begin: _Begin | None = None,
    name: str | None = None,
    timeout: float = 30.0,
    meta: Mapping[str, Any] | None = None,
) -> Callable[[_Function], _Function]: ...
def transactional(
    function: Any = None,
    /,
    *,
    begin: _Begin | None = None,
    name: str | None = None,
    timeout: float = 30.0,
    meta: Mapping[str, Any] | None = None,
) -> Any:
    """In place of `@tool`, for a plain `def` whose SQL must happen exactly once. If it raises, nothing has happened.

    Its parameter `connection`, if it has one, gets a psycopg connection in a transaction. Or it gets what `begin()`
    yields, as SQLAlchemy's `engine.begin` does. The server ends a statement, or a pause between two, after `timeout`.
    """
    if not 0.001 <= timeout <= 86400:
        raise PluginError(f"@transactional has timeout={timeout!r}: use seconds, up to a day")

    def decorate(function: _Function) -> _Function:
        if inspect.iscoroutinefunction(function):
            raise PluginError(f"@transactional needs a plain def, and {function.__name__}() is async")
        signature = inspect.signature(function)

        @functools.wraps(function)
        def run(**arguments: Any) -> Any:
            def body(connection: Any) -> Any:
                if "connection" in signature.parameters:
                    return function(**arguments, connection=connection)
                return function(**arguments)

            return _Call(name or function.__name__, begin, timeout).run(body)

        others = [parameter for parameter in signature.parameters.values() if parameter.name != "connection"]
        vars(run)["__signature__"] = signature.replace(parameters=others)
        run.__annotations__ = {key: hint for key, hint in function.__annotations__.items() if key != "connection"}
        return tool(effect="idempotent", name=name, retries=0, meta=meta)(run)

    if function is None:
        return decorate
    return decorate(function)


class _Call:
    """It runs in the tool's thread."""

    def __init__(self, name: str, begin: _Begin | None, timeout: float) -> None:
        frame = task_owner.get(None)
        if not (isinstance(frame, Frame) and frame.attempt and frame.name == name):
            raise Permanent(f'"{name}" is transactional, so it runs only as a call of its own: use turn.call')
        self._frame = frame
        self._attempt = frame.attempt
        self._runtime = frame.attempt.runtime
        if not self._runtime.app_database:
            raise Permanent(f'"{name}" is transactional, so it needs a url that starts with postgresql://')
        self._database = self._runtime.app_database
        self._begin = begin or self._database.begin
        self._is_sure_to_commit = begin is None
        self._timeout = timeout
        self._key = RECEIPT + frame.id
        self._runs = 0
        self._failure: Exception | None = None  # to raise, in place of another run
        self._stage: Literal["locking", "running", "committing"] = "locking"

    def run(self, body: Callable[[Any], Any]) -> Any:
        pause = 0.0
        while True:
            self._stage = "locking"
            try:
                return self._try(body)
            except Exception as error:
                if self._is_final(error):
                    raise
                logger.warning('the transaction of "%s" will be tried again: %s', self._frame.name, describe(error))
            except BaseException:  # such as the tool's SystemExit
                self._frame.is_rolled_back = self._is_in_the_tool()
                raise
            time.sleep(pause)
            pause = min(2 * pause + 0.05, 2.0)

    def _is_final(self, error: Exception) -> bool:
        is_passing = self._database.is_passing(error)
        if self._stage == "locking":  # nothing is known yet of earlier tries, so only a wrong set-up ends this
            if not is_passing and not self._runs and not self._is_given_up():
                self._frame.is_rolled_back = self._look()[0] is None
            return not is_passing or self._is_given_up()
        if self._database.was_ended_early(error):
            raise OutcomeUnknown(f'"{self._frame.name}" ended its transaction itself') from error
        if not is_passing or self._runs >= _MOST_RUNS:
            self._failure = error
        if self._stage == "running" and error is self._failure:
            self._frame.is_rolled_back = True
            return True
        return self._is_given_up()  # or the next try shows whether the commit landed

    def _is_in_the_tool(self) -> bool:
        return self._stage == "running"

    def _try(self, body: Callable[[Any], Any]) -> Any:
        with self._begin() as connection:
            self._database.lock(connection, self._key, self._timeout)
            stored, has_session = self._look()
            if stored is not None:
                self._database.keep(connection, self._key, None)
                return _json.decode(_json.decode(stored, Receipt).result)
            self._stage = "running"
            if not has_session:
                raise CallError("the turn was cancelled, or another worker has taken it")
            if self._failure:
                raise self._failure
            self._runs += 1
            staged = self._staged()  # by hooks
            result = body(connection)
            self._check_ending(staged)
            written, _ = _json.write_and_read(result, f'the result of "{self._frame.name}"', as_view=True)
            receipt = Receipt(self._attempt.session.name, self._attempt.delivery.id, msgspec.Raw(written))
            self._database.keep(connection, self._key, _json.dumps(receipt))
            self._stage = "committing"
        if self._stage != "committing":  # the transaction has swallowed an exception, as psycopg's does a `Rollback`
            raise CallError(f'"{self._frame.name}" rolled its transaction back')
        if not self._is_sure_to_commit:
            self._check_committed()
        return result

    def _check_committed(self) -> None:
        """SQLAlchemy's `engine.connect` and `Session` look like its `begin`, and roll back without a word."""
        with suppress(CallError):  # the call was cancelled meanwhile
            if self._look()[0] is None:
                raise Permanent(
                    f'"{self._frame.name}" has done nothing, since its begin= does not commit as its block ends. '
                    "With SQLAlchemy, give it engine.begin, or the begin of a sessionmaker."
                )

    def _staged(self) -> Mark:
        return msgspec.structs.replace(self._frame.mark(), step_counts={})

    def _check_ending(self, staged: Mark) -> None:
        if self._is_given_up():
            raise CallError("the call was cancelled")
        if self._staged() != staged:
            raise Permanent(
                f'"{self._frame.name}" is transactional, so it may not stage anything through its turn: after a '
                "crash only its result would be known. Leave that to its caller, or emit with connection=."
            )

    def _is_given_up(self) -> bool:
        return self._frame.is_cancelled() or not self._frame.attempt

    def _look(self) -> tuple[bytes | None, bool]:
        """The receipt, and whether this worker has the session. It waits for as long as the ledger is out of reach."""
        asked = Context().run(asyncio.run_coroutine_threadsafe, self._look_on_loop(), self._runtime.loop)
        while not self._is_given_up():
            try:
                return asked.result(0.5)
            except TimeoutError:
                continue
        asked.cancel()
        raise CallError("the call was cancelled")

    async def _look_on_loop(self) -> tuple[bytes | None, bool]:
        ledger = self._runtime.ledger
        session = self._attempt.session
        while True:
            try:
                stored = await ledger.get(self._key)  # first, since it goes once the turn has ended
                async with session.lock:
                    last = await ledger.last(SESSION + session.name)
                    return stored.value, last is not None and last.position == session.version
            except LedgerError as error:
                logger.warning('the transaction of "%s" waits for the ledger: %s', self._frame.name, error)
                await asyncio.sleep(0.5)
