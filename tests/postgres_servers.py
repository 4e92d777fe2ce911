"""PostgreSQL and PgBouncer, in temporary folders and on loopback, for tests, benchmarks and examples."""

import glob
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from tests.benchmarks.processes import family
from tests.nats_servers import free_port
from tests.support import missing

USER = "nobody" if os.geteuid() == 0 else None  # the servers refuse to run as root
PASSWORD = "s3cret-word"
POOLER = """
[databases]
app = host=127.0.0.1 port={server} user=app password={password}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 8
"""


def programs():
    """The folder of the server's programs, or None."""
    initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return initdb and Path(initdb).resolve().parent


class _Process:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="quiesce-postgres-"))
        shutil.chown(self.folder, USER or os.geteuid())
        self.port = free_port()
        self.url = f"postgresql://app:{PASSWORD}@127.0.0.1:{self.port}/app"  # as a role that is no superuser
        self.process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def _start(self, command, url):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, user=USER, stdout=log, stderr=log)
        deadline = time.monotonic() + 90
        while True:
            with suppress(psycopg.OperationalError), psycopg.connect(url):
                return
            assert self.process.poll() is None and time.monotonic() < deadline, (self.folder / "log").read_text()
            time.sleep(0.03)

    def _signal(self, number):
        """Each of the server's processes is in a group of its own. The first is stopped so that it starts no more."""
        self.process.send_signal(signal.SIGSTOP)
        members = list(family(self.process.pid))
        for pid in reversed(members):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self):
        if self.process and self.process.poll() is None:
            self._signal(signal.SIGKILL)
            self.process.wait()

    @contextmanager
    def frozen(self):
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)


class Server(_Process):
    """With `synced` it has PostgreSQL's defaults. Without, it outlasts a kill and not a power cut."""

    def __init__(self, *, synced=False, standby_of=None):
        if not programs():
            missing("PostgreSQL's initdb is not installed")
        super().__init__()
        self.admin_url = f"postgresql://admin@127.0.0.1:{self.port}/postgres"
        self._options = [] if synced else ["-F", "-c", "max_connections=300", "-c", "shared_buffers=32MB"]
        if standby_of:
            self._run("pg_basebackup", "-d", standby_of.admin_url, "-R", "-c", "fast", "--no-sync")
            self.start()
            return
        self._run("initdb", "--no-sync", "-U", "admin", "-E", "UTF8", "--locale", "C", "-A", "trust")
        rules = self.folder / "data/pg_hba.conf"
        rules.write_text("host all app 127.0.0.1/32 password\n" + rules.read_text())
        self.start()
        self.admin(f"CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'")
        try:  # most databases sort by a language's rules, and not by bytes
            self.admin("CREATE DATABASE app OWNER app TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'")
        except psycopg.Error:  # a server that was built without them
            self.admin("CREATE DATABASE app OWNER app")

    def _run(self, program, *arguments):
        command = [programs() / program, "-D", "data", *arguments]
        subprocess.run(command, user=USER, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        command = [programs() / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self._start([*command, *self._options], self.admin_url)

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGQUIT)  # a kill would leave its shared memory behind
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        super().__exit__()

    def admin(self, sql, *parameters):
        return query(self.admin_url, sql, *parameters)


class Pooler(_Process):
    """PgBouncer in transaction mode."""

    def __init__(self, server):
        program = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
        if not program:
            missing("PgBouncer is not installed")
        super().__init__()
        (self.folder / "pooler.ini").write_text(POOLER.format(server=server.port, port=self.port, password=PASSWORD))
        self._start([program, "-q", "pooler.ini"], self.url)


def query(url, sql, *parameters):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql, parameters or None)
        return cursor.fetchall() if cursor.description is not None else None


def config_for(server, **settings):
    """The config of a deployment in a new schema."""
    return {"url": server.url, "postgres": {"schema": f"t{secrets.token_hex(4)}", "timeout": 30, **settings}}


_SERVER = pytest.StashKey()


@pytest.fixture(scope="session")
def postgres_server(request):
    """One for each process of the suite, however many modules import this fixture."""
    stash = request.config.stash
    if _SERVER not in stash:
        stash[_SERVER] = Server()
        request.config.add_cleanup(stash[_SERVER].__exit__)
    return stash[_SERVER]


@pytest.fixture(scope="module")
def pooler(postgres_server):
    with Pooler(postgres_server) as pooler:
        yield pooler


@pytest.fixture
def on_postgres(postgres_server):
    return config_for(postgres_server)
