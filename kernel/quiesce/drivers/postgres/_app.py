"""The driver's part in an app's own transactions. `sql/app.sql` is its other half."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import psycopg
from psycopg.rows import tuple_row
from psycopg_pool import ConnectionPool

from ..._values._errors import InvalidInput
from ._settings import Server

_MOST_CONNECTIONS = 10
# A lost connection, a deadlock or a failure to serialize, a server that stops or starts, one that has no connection to
# spare, one that is now a standby, and a transaction that the server ended for being idle.
_PASSING = ("08", "40", "57P", "53300", "25006", "25P03")
_TIMED_OUT = {"55P03", "57014"}  # by the lock_timeout or the statement_timeout that the app has set
_ENDED_EARLY = "QU001"
_NO_SCHEMA = "3F000"


class PostgresApp:
    """The port `AppDatabase`."""

    def __init__(self, server: Server, schema: str, ledger_id: str) -> None:
        self._server = server
        self._schema = schema
        self._ledger_id = ledger_id
        self._pool: ConnectionPool[Any] | None = None
        self._opening = threading.Lock()

    def close(self) -> None:
        if self._pool:
            self._pool.close(timeout=1)  # it warns of each thread that has not stopped by then

    async def post(self, connection: Any, posted: bytes) -> None:
        try:
            called = self._call(connection, "_post", self._ledger_id, posted.decode())
            if inspect.isawaitable(called):
                await called
        except Exception as error:
            if _NO_SCHEMA in map(_state_of, _causes(error)):
                error.add_note("This connection is to another database than the url of quiesce names.")
            raise

    @contextmanager
    def begin(self) -> Iterator[Any]:
        with self._opening:
            # With the keepalives, a thread does not wait for ever on a machine that has gone.
            options = {"prepare_threshold": None, "keepalives_idle": 10, "keepalives_interval": 3}
            options |= self._server.options
            if not self._pool:
                self._pool = ConnectionPool(kwargs=options, min_size=0, max_size=_MOST_CONNECTIONS, open=True)
            self._pool.kwargs = options  # the password may have been rotated
        with self._pool.connection(self._server.timeout) as connection:
            try:
                with connection.transaction():
                    connection.row_factory = tuple_row  # an earlier tool may have set another
                    yield connection
            finally:
                if connection.broken:  # after a restart they all are, and each would cost a call a try and a pause
                    self._pool.check()

    def lock(self, connection: Any, receipt: str, timeout: float) -> None:
        try:
            self._call(connection, "_lock_call", self._ledger_id, receipt, f"{timeout * 1000:.0f}")
        except Exception as error:
            if _TIMED_OUT.isdisjoint(map(_state_of, _causes(error))):
                raise
            raise psycopg.OperationalError("an earlier try of this call is still in its transaction") from None

    def keep(self, connection: Any, receipt: str, value: bytes | None) -> None:
        self._call(connection, "_keep_receipt", receipt, value.decode() if value else None)

    def is_passing(self, error: BaseException) -> bool:
        for cause in _causes(error):
            state = _state_of(cause)
            if state:
                return state.startswith(_PASSING)
        # Each library has classes of these names, and the server gives no code for a connection that has gone.
        return any(_is_lost_connection(cause) for cause in _causes(error))

    def was_ended_early(self, error: BaseException) -> bool:
        return _ENDED_EARLY in map(_state_of, _causes(error))

    def _call(self, connection: Any, function: str, *arguments: str | None) -> Any:
        """Returns something to await if the connection is async."""
        start = f"SELECT {self._schema}.{function}"
        named = {f"argument{number}": argument for number, argument in enumerate(arguments)}
        connection = getattr(connection, "driver_connection", connection)  # of SQLAlchemy's `raw_connection()`
        if any(kind.__module__.startswith("sqlalchemy.") for kind in type(connection).__mro__):
            if hasattr(connection, "execute"):  # an Engine has no transaction
                sql = f"{start}({', '.join(f':{name}' for name in named)})"
                return connection.execute(import_module("sqlalchemy").text(sql), named)
        elif hasattr(connection, "cursor"):
            sql = f"{start}({', '.join(f'%({name})s' for name in named)})"
            # The connection's own kind of cursor may take other placeholders.
            if isinstance(connection, psycopg.Connection):
                return psycopg.Cursor(connection).execute(sql, named, prepare=False)
            if isinstance(connection, psycopg.AsyncConnection):
                return psycopg.AsyncCursor(connection).execute(sql, named, prepare=False)
            if getattr(connection, "vendor", None) == "postgresql":  # Django's
                with connection.cursor() as cursor:
                    cursor.execute(sql, named)
                return None
        raise InvalidInput(
            "connection must be one to PostgreSQL: psycopg 3's, Django's, or a Connection or Session of SQLAlchemy. "
            f"It is a {type(connection).__module__}.{type(connection).__name__}. "
            f"Any other can call {self._schema}.emit or {self._schema}.send in SQL."
        )


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Django and SQLAlchemy raise errors of their own from those of psycopg."""
    cause: BaseException | None = error
    while cause:
        yield cause
        cause = cause.__cause__


def _state_of(error: BaseException) -> str | None:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def _is_lost_connection(error: BaseException) -> bool:
    return any(kind.__name__ in ("OperationalError", "InterfaceError") for kind in type(error).__mro__)
