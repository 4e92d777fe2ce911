"""Each engine's server, on loopback and syncing every commit. Each gives its address and its process id."""

import glob
import shutil
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

from tests import postgres_servers
from tests.benchmarks.environments import FOLDER
from tests.nats_servers import Server, free_port

RESTATE, TEMPORAL = "@restatedev/restate-server@1.8.1", "temporalio-cli=1.7.0"


class CannotRun(Exception):
    pass


@contextmanager
def _running(command, folder, is_ready, **options):
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, **options)
    try:
        deadline = time.monotonic() + 90
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise CannotRun(f"its server did not start: {(folder / 'log').read_text()[-500:]}")
            time.sleep(0.2)
        yield process.pid
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()


def _succeeds(*command):
    return subprocess.run(command, capture_output=True).returncode == 0


def _installed(pattern, installer, *arguments):
    if not glob.glob(str(pattern)):
        if not shutil.which(installer):
            raise CannotRun(f"its server is installed with {installer}, which is not on PATH")
        subprocess.run([installer, *arguments], check=True, stdout=subprocess.DEVNULL)
    return glob.glob(str(pattern))[0]


@contextmanager
def nats(folder):
    with Server(folder, jetstream="sync_interval: always") as server:
        yield server.url, server.process.pid


@contextmanager
def postgres(folder):
    """With its defaults, which are `fsync` and `synchronous_commit`."""
    if not postgres_servers.programs():
        raise CannotRun("PostgreSQL's initdb is not installed")
    with postgres_servers.Server(synced=True) as server:
        yield server.url, server.process.pid


@contextmanager
def temporal(folder):
    home = FOLDER / "temporal-server"
    program = _installed(
        home / "bin/temporal", "micromamba", "create", "-qy", "-p", home, "-c", "conda-forge", TEMPORAL
    )
    address = f"127.0.0.1:{(port := free_port())}"
    command = [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port), "-f", "db"]
    asking = [program, "operator", "namespace", "describe", "-n", "default", "--address", address]
    with _running(command, folder, lambda: _succeeds(*asking)) as pid:
        yield address, pid


@contextmanager
def restate(folder):
    """With its defaults, which sync its log, and with its telemetry off."""
    home = FOLDER / "restate-server"
    pattern = home / "node_modules/@restatedev/restate-server-*/bin/restate-server"
    program = _installed(pattern, "npm", "install", "--ignore-scripts", "--no-audit", "--prefix", home, RESTATE)
    node, ingress, admin = (f"127.0.0.1:{free_port()}" for _ in range(3))
    (folder / "restate.toml").write_text(
        f'disable-telemetry = true\nlisten-mode = "tcp"\nbind-address = "{node}"\nadvertised-address = "http://{node}"\n'
        f'[ingress]\nbind-address = "{ingress}"\n[admin]\nbind-address = "{admin}"\n'
    )

    def is_ready():
        with suppress(OSError):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return all(
                opener.open(f"http://{at}", timeout=5) for at in (f"{admin}/health", f"{ingress}/restate/health")
            )
        return False

    with _running([program, "-c", "restate.toml"], folder, is_ready) as pid:
        yield f"{ingress},{admin}", pid
