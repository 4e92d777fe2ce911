"""The ledger port on PostgreSQL."""

import itertools
import secrets
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from ..._storage._ledger import PLAIN
from .. import Batch, Conflict, Lease, Wake
from ._groups import Groups
from ._lanes import Lanes
from ._link import Link, bytes_at
from ._reads import Reads
from ._settings import Server
from ._writes import Answer, Claims, Group, Release, Renew, Take, Write, fitting

_decode_answer = msgspec.json.Decoder(Answer).decode


class PostgresLedger(Reads):
    def __init__(self, server: Server, schema: str, read_link: Link) -> None:
        super().__init__(server, schema, read_link)
        self._write_link = Link(server)
        self._writes = Groups(self._send_writes, fitting)
        self._writer = secrets.randbits(62)
        self._serials = itertools.count(1)
        self._lanes = Lanes()

    async def aclose(self) -> None:
        await self._writes.aclose()
        self._write_link.close()
        await super().aclose()

    async def commit(self, batch: Batch) -> dict[str, int]:
        positions: dict[str, int] = await self._writes.ask(batch)
        return positions

    async def take(self, handlers: Collection[str], limit: int, ttl: float) -> list[Lease]:
        leases: list[Lease] = await self._writes.ask(self._lanes.request(handlers, limit, ttl))
        for lease in leases:
            self._lanes.hold(lease.session)
        while len(leases) < limit:
            picked = self._lanes.pick(handlers, limit - len(leases))
            if not picked:
                break
            try:
                leases += await self._writes.ask(Claims(picked, ttl))
            except BaseException:
                picked.update((lease.session, None) for lease in leases)
                leases = []
                raise
            finally:
                for session in picked.keys() - {lease.session for lease in leases}:
                    self._lanes.let_go(session)
        return leases

    async def claim(self, session: str, ttl: float) -> Lease | None:
        leases: list[Lease] = await self._writes.ask(Claims({session: None}, ttl))
        return next(iter(leases), None)

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[Lease]:
        lost: list[Lease] = await self._writes.ask(Renew(leases, ttl))
        return lost

    async def release(self, lease: Lease, wake: Wake | None = None) -> None:
        self._lanes.let_go(lease.session)
        await self._writes.ask(Release(lease, wake))

    async def _send_writes(self, writes: Sequence[Write]) -> list[Any]:
        group = Group(writes)
        sql = f"CALL {self._schema}._write($1, $2, $3, $4, NULL)"
        rows = await self._write_link.run(sql, self._writer, next(self._serials), group.json(), bytes(group.blob))
        answer = _decode_answer(bytes_at(rows, 0, 0))
        return [self._outcome(request, write, group, answer) for request, write in enumerate(writes)]

    def _outcome(self, request: int, write: Write, group: Group, answer: Answer) -> Any:
        if request in answer.conflicts:
            return Conflict("a key or a log has changed")
        if isinstance(write, Batch):
            self._note_landed(request, write, answer)
            return {log: answer.first + number for log, number in group.last_appends[request].items()}
        if isinstance(write, Renew):
            return [lease for lease in write.leases if lease.token in answer.lost]
        if isinstance(write, Release):
            return None
        if isinstance(write, Take):
            self._lanes.note(write, answer)
        return answer.leases_of(request)

    def _note_landed(self, request: int, batch: Batch, answer: Answer) -> None:
        for key, value in batch.puts.items():
            if value is not None:
                batch.versions[key] = answer.first
        if batch.claim:
            for lease in answer.leases_of(request):
                self._lanes.hold(lease.session, batch.lanes.get(lease.session, PLAIN))
                batch.claim.grant(lease)
