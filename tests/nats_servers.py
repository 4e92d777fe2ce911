"""Real NATS servers on loopback, for tests."""

import json
import secrets
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager

import nats
import pytest

from tests.support import missing


def server_program():
    return shutil.which("nats-server") or missing("needs nats-server on PATH: `make nats-server` puts one in .venv/bin")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    """It chooses its own port, and keeps it when it is started again."""

    def __init__(self, folder, settings="", *, jetstream=""):
        self.program = server_program()
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.port, self.process = folder, -1, None
        store = "" if jetstream is None else f'jetstream {{ store_dir: "{folder}/store", {jetstream} }}'
        (folder / "server.conf").write_text(f"{store}\n{settings}\n")

    @property
    def url(self):
        return f"nats://127.0.0.1:{self.port}"

    def start(self):
        command = [self.program, "-c", "server.conf", "-a", "127.0.0.1", "-p", str(self.port), "--ports_file_dir", "."]
        self.process = subprocess.Popen([*command, "-l", "server.log"], cwd=self.folder)
        ports, deadline = self.folder / f"nats-server_{self.process.pid}.ports", time.monotonic() + 60
        while not (ports.exists() and ports.read_text()):
            assert self.process.poll() is None and time.monotonic() < deadline, (self.folder / "server.log").read_text()
            time.sleep(0.01)
        self.port = int(json.loads(ports.read_text())["nats"][0].rpartition(":")[2])

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


@contextmanager
def cluster(folder, jetstream="", *, ports=None, route=lambda name, other, port: port):
    """Three servers, by name. They pass on no address that works, so that nothing gets round a proxy."""
    ports = ports or {f"n{number}": free_port() for number in range(3)}
    with ExitStack() as stack:
        nowhere = stack.enter_context(socket.socket())
        nowhere.bind(("127.0.0.1", 0))
        servers = {}
        for name, port in ports.items():
            routes = [f"nats://127.0.0.1:{route(name, other, at)}" for other, at in ports.items() if other != name]
            hidden = f'no_advertise: true, advertise: "127.0.0.1:{nowhere.getsockname()[1]}"'
            routing = f'name: test, listen: "127.0.0.1:{port}", routes: {json.dumps(routes)}, {hidden}'
            settings = f"server_name: {name}\ncluster {{ {routing} }}"
            servers[name] = stack.enter_context(Server(folder / name, settings, jetstream=jetstream))
        yield servers


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def config_for(*servers, **settings):
    """The config of a deployment in a new namespace."""
    url = ",".join(server.url for server in servers)
    return {"url": url, "nats": {"namespace": f"t{secrets.token_hex(4)}", "timeout": 20, **settings}}


@asynccontextmanager
async def bare_client(config):
    client = await nats.connect(config["url"].split(","))
    try:
        yield client
    finally:
        await client.close()


@pytest.fixture(scope="session")
def nats_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("nats")) as server:
        yield server


@pytest.fixture
def on_nats(nats_server):
    return config_for(nats_server)
