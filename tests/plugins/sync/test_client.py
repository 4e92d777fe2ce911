"""The client for threads, against a worker in another process."""

import gc
import inspect
import os
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg
import pytest

from quiesce import Committed, InvalidInput, Kernel, LedgerError, Output, Waiting
from quiesce.sync import Client
from tests.kernel.drivers.nats.deployment import Workers, write_config
from tests.nats_servers import config_for as nats_config
from tests.nats_servers import free_port, nats_server  # noqa: F401
from tests.postgres_servers import config_for, postgres_server  # noqa: F401
from tests.support import long

SHOP = """
from quiesce import Event, Turn, on, tool

@tool(meta={"ask": True})
def refund() -> str:
    return "refunded"

@on("ping", session="{data}")
async def echo(turn: Turn, event: Event):
    turn.output("text", event.data)
    return event.data
"""


@pytest.fixture(scope="module", params=["sqlite", "postgres", pytest.param("nats", marks=long)])
def config(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    config = {"url": f"sqlite:///{folder}/state.db"}
    if request.param == "postgres":
        config = config_for(request.getfixturevalue("postgres_server"))
    elif request.param == "nats":
        config = nats_config(request.getfixturevalue("nats_server"))
    write_config(folder, config | {"models.default": {"backend": "scripted"}}, "shop.py")
    (folder / "shop.py").write_text(SHOP)
    with Workers(None) as workers, Client(config) as client:
        workers.spawn(folder)
        assert client.run("shop.echo").result is None
        yield config


@pytest.fixture
def client(config):
    with Client(config) as client:
        yield client


def eventually(look):
    deadline = time.monotonic() + 60
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def test_it_has_each_of_a_kernels_methods_and_leaves_no_thread():
    before = set(threading.enumerate())
    with Client({"url": "memory://"}) as client:
        names = [name for name, _ in inspect.getmembers(Kernel) if not name.startswith("_")]
        assert names and set(names) <= set(dir(client))
        assert not [name for name in names if inspect.iscoroutinefunction(getattr(client, name))]
        client.put("k", 1)
        assert (client.get("k"), client.scan(), client.role) == (1, {"k": 1}, "client")
        with pytest.raises(InvalidInput, match="not a subject"):
            client.emit("a b")
    assert set(threading.enumerate()) <= before


def test_a_path_in_place_of_a_config_is_told_how_to_load_it():
    with pytest.raises(InvalidInput, match=r"pass Config.load\('quiesce.toml'\)"):
        Client("quiesce.toml")


def test_one_that_is_dropped_stops_its_thread():
    before = set(threading.enumerate())
    Client({"url": "memory://"}).get("k")
    gc.collect()
    eventually(lambda: set(threading.enumerate()) <= before)


def test_a_failure_to_connect_is_raised_as_it_is_and_leaves_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(LedgerError, match="refused"), Client({"url": f"postgresql://127.0.0.1:{free_port()}/x"}):
        pass
    assert set(threading.enumerate()) <= before


def test_streams_conversations_and_approvals(client):
    with client.stream("shop.echo", "hi") as updates:
        seen = list(updates)
    assert [each.data for each in seen if isinstance(each, Output)] == ["hi"] and isinstance(seen[-1], Committed)
    with pytest.raises(KeyError), client.stream("shop.echo", "left early"):
        raise KeyError

    chats = client.conversations("ann")
    with chats.follow("c", chats.send("c", "Hello")) as answers:
        assert list(answers)[-1].text == "(scripted) You said: Hello"

    waiting = client.run("call", {"tool": "refund"})
    assert isinstance(waiting, Waiting)
    (question,) = client.desk.pending()
    client.desk.answer(question.id, True, by="boss")
    with client.follow(waiting.session, waiting.turn, through_waits=True) as stream:
        assert stream.ending().result == "refunded"
    assert len(client.admin.workers()) == 1


def test_threads_share_one(client):
    def increment(state):
        state.put("n", state.get("n", 0) + 1)

    def work(number):
        client.transact(increment)
        return client.run("shop.echo", number).result

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(24))) == list(range(24))
    assert client.get("n") == 24


def test_an_event_commits_with_a_connection(config, client):
    if not config["url"].startswith("postgres"):
        with pytest.raises(InvalidInput, match="postgresql://"):
            client.emit("ping", connection=object())
        return
    with psycopg.connect(config["url"]) as connection:
        client.emit("ping", "rolled-back", connection=connection)
        connection.rollback()
        client.emit("ping", "committed", connection=connection)
    eventually(lambda: client.history("committed"))
    assert not client.history("rolled-back")


APP = """
import os
from celery import Celery
from quiesce.sync import Client

client = Client({config})
chats = client.conversations("forks")
client.run("shop.echo")  # so that it is open when the master forks

def answer():
    chats.recent()
    return client.run("shop.echo", os.getpid()).result

def web(environ, start_response):
    start_response("200 OK", [])
    return [b"%d" % answer()]

folders = dict.fromkeys(["data_folder_in", "data_folder_out", "control_folder"], "queue")
tasks = Celery(broker="filesystem://", broker_transport_options=folders)

@tasks.task(name="note")
def note(number):
    client.put(f"celery/{{number}}", answer())
"""
FORKS = """
import os, sys
from app import answer, client

with client:
    for _ in range(2):
        child = os.fork()
        assert answer() == os.getpid()
        if not child:
            sys.exit()  # through the end of the block, and the interpreter's own
        assert os.waitpid(child, 0)[1] == 0
    assert answer() == os.getpid()
client.get("left open")
"""

GREENLETS = """
from gevent import monkey
monkey.patch_all()
import asyncio, os
import gevent
from quiesce.sync import Client

def ask(number):
    assert client.run("shop.echo", number).result == number
    assert asyncio._get_running_loop() is None  # as Django asks before each query

with Client({config}) as client:
    child = os.fork()
    gevent.joinall([gevent.spawn(ask, number) for number in range(8)], raise_error=True)
assert not child or os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture
def app(config, tmp_path):
    (tmp_path / "app.py").write_text(APP.format(config=config))
    (tmp_path / "queue").mkdir()
    return tmp_path


@contextmanager
def running(folder, *command):
    environment = os.environ | {"C_FORCE_ROOT": "1", "HOME": str(folder)}
    with subprocess.Popen([sys.executable, "-m", *command], cwd=folder, env=environment) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_a_forked_child_and_its_parent_both_go_on(app):
    done = subprocess.run([sys.executable, "-c", FORKS], cwd=app, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0 and "Error" not in done.stderr, done.stderr


def test_under_gevent_its_loop_is_in_no_greenlet(config):
    command = [sys.executable, "-c", GREENLETS.format(config=config)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0 and "Error" not in done.stderr, done.stderr


@long
def test_under_gunicorn(app):
    def ask():
        with suppress(OSError):
            return int(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}").read())

    address = f"127.0.0.1:{free_port()}"
    flags = ["--preload", "--workers", "2", "--max-requests", "2", "--bind", address]
    with running(app, "gunicorn", *flags, "app:web") as master:
        pids = {eventually(ask) for _ in range(8)}
    assert len(pids) > 2 and master.pid not in pids


@long
def test_under_celery(app, client):
    subprocess.run([sys.executable, "-c", "import app; [app.note.delay(n) for n in range(4)]"], cwd=app, check=True)
    flags = ["--concurrency", "2", "--max-tasks-per-child", "1", "--without-mingle", "--without-gossip"]
    with running(app, "celery", "-A", "app.tasks", "worker", *flags) as master:
        eventually(lambda: len(client.scan("celery/")) == 4)
    assert len({*client.scan("celery/").values()} - {master.pid}) == 4


def test_a_clients_first_write_may_be_in_the_apps_transaction(postgres_server):  # noqa: F811
    config = config_for(postgres_server)
    with Client(config) as client, psycopg.connect(config["url"]) as connection:
        session, turn = client.send("later", connection=connection)
        connection.commit()
        assert client.cancel(session, turn)
