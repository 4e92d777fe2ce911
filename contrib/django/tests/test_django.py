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
from asgiref.sync import sync_to_async
from django.db import connection
from quiesce import Turn, tool

def pid():
    with connection.cursor() as cursor:
        return cursor.execute("SELECT pg_backend_pid()").fetchone()[0]

@tool
def plain() -> int:
    return pid()

@tool
async def awaiting() -> int:
    return await sync_to_async(pid)()

@tool
async def outlast(turn: Turn) -> int:
    pids = set()
    for name in ("plain", "awaiting", "awaiting"):
        found = await turn.call(name)
        pids.add(found)
        with psycopg.connect(os.environ["QUIESCE_URL"]) as other:
            other.execute("SELECT pg_terminate_backend(%s, 5000)", [found])
    return len(pids)
"""
EMITTING = """
import quiesce_django
from django.test import TestCase

class Orders(TestCase):
    def test_it(self):
        quiesce_django.emit("orders.placed")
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


@pytest.fixture
def manage(postgres_server, tmp_path):
    """Runs a command in a project of its own, with some settings of its database changed."""

    def manage(*arguments, **changes):
        login = {"NAME": "app", "USER": "app", "PASSWORD": PASSWORD, "HOST": "127.0.0.1", "PORT": postgres_server.port}
        databases = {"default": {"ENGINE": "django.db.backends.postgresql", **login, **changes}}
        (tmp_path / "project.py").write_text(f"INSTALLED_APPS = ['quiesce_django']\nDATABASES = {databases}")
        environment = os.environ | {"DJANGO_SETTINGS_MODULE": "project"}
        command = [sys.executable, "-m", "django", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return manage


def test_a_pooled_connection_that_was_dropped_fails_no_later_tool(manage, tmp_path):
    (tmp_path / "quiesce.toml").write_text('plugins = ["tools.py"]\n[postgres]\nschema = "pooled"')
    (tmp_path / "tools.py").write_text(OUTLAST)
    done = manage("quiesce", "call", "outlast", OPTIONS={"pool": {"min_size": 1, "max_size": 1}})
    assert (done.returncode, done.stdout.strip()) == (0, "3"), done.stderr


def test_the_command_refuses_another_engine_in_a_line(manage):
    done = manage("quiesce", "workers", ENGINE="django.db.backends.sqlite3")
    assert done.returncode == 2 and done.stderr.startswith("quiesce can share only")


def test_the_command_takes_djangos_settings_and_pythonpath(manage, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/other.py").write_text("from project import *\nQUIESCE_CONFIG = 'other.toml'")
    (tmp_path / "other.toml").write_text('url = "memory://"')
    done = manage("quiesce", "--settings=other", "workers", "--pythonpath", "elsewhere", "--json", NAME="absent")
    assert (done.returncode, done.stdout.strip()) == (0, "[]"), done.stderr
    assert "serve" in manage("help", "quiesce").stdout.split()


def test_a_projects_tests_may_emit_and_their_database_is_dropped(postgres_server, manage, tmp_path):
    postgres_server.admin("ALTER ROLE app CREATEDB")
    (tmp_path / "test_orders.py").write_text(EMITTING)
    done = manage("test", "--noinput")
    assert done.returncode == 0 and "Ran 1 test" in done.stderr, done.stderr
    assert not postgres_server.admin("SELECT FROM pg_database WHERE datname = 'test_app'")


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
