"""Generated handlers see the same on every attempt, wherever they are stopped."""

import asyncio

import pytest

from quiesce import Config
from quiesce._edge import _order, _replay
from quiesce._remote import _far
from quiesce.drivers import nats, postgres, sqlite
from quiesce.testing import Violation, check_reruns
from quiesce.testing._reruns import reruns
from quiesce.testing._trees import tree_of
from tests.nats_servers import nats_server, on_nats  # noqa: F401
from tests.postgres_servers import on_postgres, postgres_server  # noqa: F401
from tests.support import long


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_in_memory(first):
    assert check_reruns(range(first, first + 100)) > 400


def test_as_an_isolated_plugin():
    assert check_reruns(range(100), far=True) > 400


def test_an_isolated_plugin_that_is_not_kept_in_lockstep_is_found(monkeypatch):
    monkeypatch.setattr(_far.Code, "receive", lambda self, answer: (self._hand_over(answer), self._settle()))
    monkeypatch.setattr(_order.Outcomes, "_is_handing", lambda self: self._handing is not None)
    with pytest.raises(Violation, match=r"^repeatable: "):
        check_reruns(range(300), far=True)


def test_a_tool_that_is_cancelled_while_it_replays():
    check_reruns(range(4275, 4299))


@pytest.mark.parametrize("handlers", [12, pytest.param(500, marks=long)])
@pytest.mark.parametrize("ledger", ["SQLite", "NATS", "PostgreSQL"])
async def test_in_real_time(ledger, handlers, request, tmp_path):
    if ledger == "NATS":
        opened = nats.connect(Config(request.getfixturevalue("on_nats")))
    elif ledger == "PostgreSQL":
        opened = postgres.connect(Config(request.getfixturevalue("on_postgres")))
    else:
        opened = sqlite.connect(Config({"url": f"sqlite:///{tmp_path}/state.db"}))
    async with reruns(opened, tick=0.02) as worker:
        for first in range(0, handlers, 12):
            await asyncio.gather(*(worker.check(f"seed{seed}", tree_of(seed)) for seed in range(first, first + 12)))
        assert worker.runs > 3 * handlers


@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [
        (_replay.Replay, "history_of", lambda self, frame: []),
        (_replay.Replay, "note_given_up", lambda self, step, name: None),
        (_replay.Replay, "observe", lambda self, frame, entry: None),
        (_order.Outcomes, "_pump", lambda self: (vars(self).update(_is_pumping=False), self._advance())),
    ],
    ids=["no order", "no record of a cancel", "no record of reads and timers", "no wait for the tasks to block"],
)
def test_a_planted_bug_is_found(owner, name, bug, monkeypatch):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(Violation, match=r"^repeatable: "):
        check_reruns(range(300))
