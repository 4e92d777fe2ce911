"""One connection to the server, which is made again when it fails.

It speaks to libpq through `psycopg.pq`. A cursor would cost several times as much for each statement, and when it is
cancelled it waits for the server, which may be frozen.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGconn, PGresult

from ..._storage._waking import Latch
from ..._values._errors import LedgerError
from ._settings import Server

Parameter = str | int | bytes | None
# A lost connection, a server that stops or starts, one that has no connection to spare, and one that is now a standby.
_PASSING = ("08", "57P", "53300", "25006")
_SLOWEST = 1 << 20  # bytes a second, for the server to store a large statement


class Refused(LedgerError):
    """The server has answered that a statement failed, so nothing of it was applied."""

    def __init__(self, message: str, state: str) -> None:
        super().__init__(message)
        self.state = state


class Link:
    """It runs one statement at a time. Each must be safe to send twice."""

    def __init__(self, server: Server, on_notify: Callable[[], None] | None = None) -> None:
        self.server = server
        self.connections = 0  # how many it has made
        self._on_notify = on_notify
        self._loop = asyncio.get_running_loop()
        self._connection: psycopg.AsyncConnection[Any] | None = None
        self._socket = -1
        self._progress = Latch()
        self._failure = ""

    @property
    def backend_pid(self) -> int | None:
        """The process that the other end said it was. A pooler makes one up."""
        if self._connection:
            return self._connection.pgconn.backend_pid
        return None

    async def open(self) -> None:
        """Connect now, and fail at once if that cannot be done."""
        try:
            await self._connect()
        except psycopg.Error as error:
            raise LedgerError(f"cannot connect to {self.server.name}: {self.server.explain(error)}") from None

    async def run(self, sql: str, *parameters: Parameter) -> PGresult:
        """Rows come in binary. While the server cannot be reached, this tries again until the time-out."""
        give_up_at = self._loop.time() + self.server.timeout
        pause = 0.0
        while True:
            try:
                return await self._run_once(sql, parameters)
            except (psycopg.OperationalError, TimeoutError) as error:
                self.close()
                if self._loop.time() + pause >= give_up_at:
                    raise LedgerError(f"cannot reach {self.server.name}: {self.server.explain(error)}") from None
            except asyncio.CancelledError:
                self.close()  # its answer would be taken for the next statement's
                raise
            await asyncio.sleep(pause)
            pause = min(2 * pause + 0.02, 0.5)

    def close(self) -> None:
        connection = self._connection
        if connection:
            self._connection = None
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            connection.pgconn.finish()
            self._progress.set()

    async def _connect(self) -> psycopg.AsyncConnection[Any]:
        connection = await psycopg.AsyncConnection.connect(autocommit=True, **self.server.options)
        self._connection = connection
        self._socket = connection.pgconn.socket
        self._loop.add_reader(self._socket, self._receive)
        self.connections += 1
        return connection

    def _receive(self) -> None:
        assert self._connection
        wire = self._connection.pgconn
        try:
            wire.consume_input()
        except psycopg.OperationalError as error:
            self._failure = str(error)
            self.close()
            if self._on_notify:  # it would hear nothing more
                self._on_notify()
            return
        self._progress.set()
        self._pass_on_notifies(wire)

    def _pass_on_notifies(self, wire: PGconn) -> None:
        while self._on_notify and wire.notifies():
            self._on_notify()

    async def _run_once(self, sql: str, parameters: Sequence[Parameter]) -> PGresult:
        connection = self._connection or await self._connect()
        wire = connection.pgconn
        values = [*map(_encode, parameters)]
        formats = [int(isinstance(parameter, bytes)) for parameter in parameters]
        patience = self.server.timeout + sum(len(value) for value in values if value) / _SLOWEST
        wire.send_query_params(sql.encode(), values, None, formats, pq.Format.BINARY)
        while wire.flush():
            self._loop.add_writer(self._socket, lambda: self._progress.set())
            await self._wait(patience)
            self._loop.remove_writer(self._socket)
        results: list[PGresult] = []
        while True:
            while wire.is_busy():
                await self._wait(patience)
            result = wire.get_result()
            if result is None:
                self._pass_on_notifies(wire)  # libpq holds back those that came behind the answer
                return self._checked(results[-1])
            results.append(result)

    async def _wait(self, seconds: float) -> None:
        self._progress = Latch()
        if not await self._progress.wait(seconds):
            raise TimeoutError(f"it has not answered for {seconds:.0f} s")
        if not self._connection:
            raise psycopg.OperationalError(self._failure)

    def _checked(self, result: PGresult) -> PGresult:
        if result.status != pq.ExecStatus.FATAL_ERROR:
            return result
        state = (result.error_field(pq.DiagnosticField.SQLSTATE) or b"08").decode()
        message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        if state.startswith(_PASSING):
            raise psycopg.OperationalError(message.decode(errors="replace"))
        raise Refused(f"{self.server.name} says: {message.decode(errors='replace')}", state)


def _encode(parameter: Parameter) -> bytes | None:
    if parameter is None or isinstance(parameter, bytes):
        return parameter
    return str(parameter).encode()


def bytes_at(result: PGresult, row: int, column: int) -> bytes:
    return bytes(result.get_value(row, column) or b"")


def number_at(result: PGresult, row: int, column: int) -> int:
    """An integer or a boolean."""
    return int.from_bytes(result.get_value(row, column) or b"", signed=True)
