"""A project with brokers and PostgreSQL is simulated with no connection, and its files stay as they are."""

import os
import socket

import pytest

from quiesce import Event, Turn, on
from quiesce.testing import Violation, check_plugin
from quiesce.testing._inside import installed_plugins
from quiesce.testing._project import _LEFT_OUT
from tests.plugins.testing.test_check_plugin import GO, only
from tests.support import plugin

pytestmark = pytest.mark.filterwarnings("ignore::quiesce.testing.Unreached")


@pytest.fixture
def address():
    """Of a server to which nobody may connect."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(BlockingIOError):
            server.accept()


def test_sources_give_events_on_their_subjects_and_no_broker_or_ledger_is_reached(address):
    seen = set()

    @on("fleet.*", session="van-{headers.routing-key}")
    async def ping(turn: Turn, event: Event):
        data = event.data
        if data["speed"] > 120:
            turn.emit("alerts.speed", event.headers["driver"])
        seen.add(event.subject)

    @on("alerts.speed")
    async def alert(event: Event):
        seen.add(type(event.data))

    config = only("brokers", "secrets") | {
        "url": f"postgresql://user@{address}/fleet",
        "sources": [
            {"url": f"kafka://{address}", "topic": "pings", "subject": "fleet.ping"},
            {"url": "${NO_SUCH_BROKER}", "topic": "alerts", "subject": "alerts.{headers.kind}"},
            {"url": f"redis://{address}", "topic": "fuel", "subject": "fuel.low"},
        ],
        "sinks": [{"url": f"kafka://{address}", "topic": "out", "subject": "alerts.*"}],
    }
    report = check_plugin(plugin(ping, alert), config=config, examples=8)
    assert seen == {"fleet.ping", str, dict}  # an alert of its own, and one from the source
    assert (report.left_out, report.unheard, report.unguessed) == (["brokers"], ["fuel.low"], {})


@pytest.mark.parametrize("is_async", [False, True])
def test_psycopg_is_refused(address, is_async):
    psycopg = pytest.importorskip("psycopg")
    url = f"postgresql://user:hunter2@{address}/shop?connect_timeout=2"

    @on("go")
    async def work():
        if is_async:
            await psycopg.AsyncConnection.connect(url)
        else:
            psycopg.connect(url)

    with pytest.raises(Violation, match="connect to PostgreSQL") as found:
        check_plugin(plugin(work), GO, config=only())
    assert "hunter2" not in str(found.value)


CHANGES = {
    "mode": lambda file: file.chmod(0o400),
    "time": lambda file: os.utime(file, (1, 1)),
    "link": lambda file: os.link(file, file.with_name("other")),
    "symlink": lambda file: file.with_name("other").symlink_to(file),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_is_not_changed_without_being_opened(tmp_path, monkeypatch, change):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    file = tmp_path / "kept"
    file.touch()
    before = file.stat()

    @on("go")
    async def work():
        CHANGES[change](file)

    with pytest.raises(Violation, match="write to"):
        check_plugin(plugin(work), GO, config=only())
    assert file.stat() == before and not (tmp_path / "other").exists()


# None of these connects, listens or runs a program by itself. The tools of `everyday` are stood in for.
STAY_INSIDE = """
agent approvals batches budgets call catalogue chat-conversations children compaction data-retention errors everyday
expressions handles models permissions prefetch scripted secrets shared-limits skills steering stores timers triggers
"""


def test_each_bundled_plugin_is_left_out_or_known_to_stay_inside():
    bundled = {name for name, module in installed_plugins().items() if module.startswith("quiesce_plugins.")}
    assert bundled - set(_LEFT_OUT) == set(STAY_INSIDE.split())
