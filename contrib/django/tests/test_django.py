from contextlib import suppress
from types import SimpleNamespace

import anyio
import django
import pytest
import quiesce_django
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, transaction
from quiesce_django import _settings

from quiesce import Config, Event, Kernel, handler, on, tool
from tests.postgres_servers import PASSWORD, query
from tests.support import plugin


@pytest.fixture(scope="module", autouse=True)
def project(postgres_server, tmp_path_factory):
    password = PASSWORD + " @/%:é"
    postgres_server.admin(f"CREATE ROLE shop LOGIN PASSWORD '{password}' IN ROLE app")
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": "app",
        "USER": "shop",
        "PASSWORD": password,
        "HOST": "127.0.0.1",
        "PORT": postgres_server.port,
        "CONN_MAX_AGE": None,
        "OPTIONS": {"assume_role": "app", "server_side_binding": True, "application_name": "the shop"},
    }
    settings.configure(BASE_DIR=tmp_path_factory.mktemp("project"), DATABASES={"default": database})
    django.setup()
    query(postgres_server.url, "CREATE TABLE refunds (id integer)")
    yield
    quiesce_django.client().close()


def worker(*members):
    return Kernel(quiesce_django.config(), plugins=[plugin(*members)])


def execute(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]


async def test_events_and_messages_follow_atomic_blocks_and_their_savepoints():
    @on("placed", session="s")
    async def note(event: Event):
        seen.append(event.data)

    def view():
        with transaction.atomic():
            quiesce_django.emit("placed", "kept")
            with suppress(KeyError), transaction.atomic():
                quiesce_django.emit("placed", "dropped")
                quiesce_django.send("test.note", "dropped")
                raise KeyError
            quiesce_django.send("test.note", "sent")
        quiesce_django.emit("placed", "outside")
        connection.close()

    seen = []
    async with worker(note) as kernel:
        await anyio.to_thread.run_sync(view)
        await kernel.idle()
    assert sorted(seen) == ["kept", "outside", "sent"]


@pytest.mark.parametrize("has_plugin", [True, False])
async def test_a_dropped_connection_fails_no_later_tool(postgres_server, has_plugin):
    @tool
    def backend() -> int:
        return execute("SELECT pg_backend_pid()")

    config = Config({"url": "memory://", "disabled": [] if has_plugin else ["django"]})
    async with Kernel(config, plugins=[plugin(backend)]) as kernel:
        first = await kernel.run("call", {"tool": "backend"})
        postgres_server.admin("SELECT pg_terminate_backend(%s, 5000)", first.result)
        second = await kernel.run("call", {"tool": "backend"})
    assert hasattr(second, "result") == has_plugin


async def test_a_transactional_tool_outlasts_a_dropped_connection_and_may_emit(postgres_server):
    @quiesce_django.transactional
    def refund(order: int) -> int:
        runs.append(execute(f"INSERT INTO refunds VALUES ({order}) RETURNING id"))
        quiesce_django.send("test.refunded", len(runs))
        if len(runs) == 1:
            postgres_server.admin("SELECT pg_terminate_backend(%s, 5000)", execute("SELECT pg_backend_pid()"))
        return len(runs)

    @handler
    async def refunded(event: Event):
        seen.append(event.data)

    runs, seen = [], []
    async with worker(refund, refunded) as kernel:
        assert (await kernel.run("call", {"tool": "refund", "args": {"order": 7}})).result == 2
        await kernel.idle()
    assert (query(postgres_server.url, "SELECT * FROM refunds"), seen) == ([(7,)], [2])


def test_the_url_keeps_an_odd_password_and_another_engine_is_refused():
    from psycopg.conninfo import conninfo_to_dict

    assert conninfo_to_dict(quiesce_django.config().url)["password"] == settings.DATABASES["default"]["PASSWORD"]
    with pytest.raises(ImproperlyConfigured, match="only a PostgreSQL database"):
        _settings._url_of(SimpleNamespace(vendor="sqlite", alias="default", display_name="SQLite"))
