import os
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import anyio
import django
import pytest
import quiesce_django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, transaction
from quiesce_django import _settings

from quiesce import Config, Event, Kernel, handler, on, tool
from tests.postgres_servers import PASSWORD, query
from tests.support import plugin

OUTLAST = """
import os
import psycopg
from django.db import connection
from quiesce import tool

def backend():
    with connection.cursor() as cursor:
        [(pid,)] = cursor.execute("SELECT pg_backend_pid()")
    connection.close()  # which gives it back to the pool
    return pid

@tool
def outlast() -> bool:
    first = backend()
    with psycopg.connect(os.environ["QUIESCE_URL"]) as other:
        other.execute("SELECT pg_terminate_backend(%s, 5000)", [first])
    return backend() != first
"""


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


@pytest.mark.parametrize("mark", [tool, handler])
async def test_a_dropped_connection_fails_no_later_async_code(postgres_server, mark):
    async def backend() -> int:
        return await sync_to_async(execute)("SELECT pg_backend_pid()")  # as the ORM's async methods do

    message = ("call", {"tool": "backend"}) if mark is tool else ("test.backend",)
    async with Kernel({"url": "memory://"}, plugins=[plugin(mark(backend))]) as kernel:
        first = await kernel.run(*message)
        assert (await kernel.run(*message)).result == first.result
        postgres_server.admin("SELECT pg_terminate_backend(%s, 5000)", first.result)
        assert (await kernel.run(*message)).result != first.result


def test_the_command_has_a_pool_test_its_connections_and_refuses_sqlite_in_a_line(postgres_server, tmp_path):
    def call_with(database):
        databases = {"default": database}
        (tmp_path / "project.py").write_text(f"INSTALLED_APPS = ['quiesce_django']\nDATABASES = {databases}")
        command = [sys.executable, "-B", "-m", "django", "quiesce", "call", "outlast"]
        environment = os.environ | {"DJANGO_SETTINGS_MODULE": "project"}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    (tmp_path / "quiesce.toml").write_text('plugins = ["tools.py"]\n[postgres]\nschema = "pooled"')
    (tmp_path / "tools.py").write_text(OUTLAST)
    login = {"NAME": "app", "USER": "app", "PASSWORD": PASSWORD, "HOST": "127.0.0.1", "PORT": postgres_server.port}
    pooled = call_with(
        {"ENGINE": "django.db.backends.postgresql", **login, "OPTIONS": {"pool": {"min_size": 1, "max_size": 1}}}
    )
    assert (pooled.returncode, pooled.stdout.strip()) == (0, "true"), pooled.stderr
    refused = call_with({"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"})
    assert refused.returncode == 2 and refused.stderr.startswith("quiesce can share only")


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
