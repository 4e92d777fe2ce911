"""What a case is, and the project that it is given to run in."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import NamedTuple

import anyio
import httpx2

from quiesce import Committed, Config, Kernel
from quiesce.shared.http import listening, serving
from quiesce_plugins.ops.inspector._server import console
from tests.benchmarks.processes import own_cpu_seconds
from tests.support import QUIESCE

PLUGIN = Path(__file__).with_name("plugin.py")
CASES = []


class Case(NamedTuple):
    feature: str
    interface: str
    work: str  # with {} for the size
    usual: int
    floor: dict[str, float]  # how many of each unit in `floors.py`, for each one of the size
    once: dict[str, float]  # and whatever the size
    run: Callable
    driver: str | None  # if only one has the feature

    @property
    def name(self):
        return f"{self.feature}/{self.interface}/{self.run.__name__}"


def case(feature, interface, *, usual, each=None, once=None, driver=None):
    """Marks `async def run(project, size)`. It times its work with `project.timed()`, and asserts its result.

    Its docstring names the work, with {} for the size. The floor is `each` times the size, and `once`.
    """

    def register(run):
        CASES.append(Case(feature, interface, run.__doc__, usual, each or {}, once or {}, run, driver))
        return run

    return register


class Cost(NamedTuple):
    cpu: float
    clock: float


class Project:
    """A folder with a config, an empty ledger, `plugin.py` and a scripted model."""

    def __init__(self, folder, url):
        self.folder = folder
        self.cost = None
        self.url = url
        self.configure("")

    def configure(self, settings):
        head = f"url = {json.dumps(self.url)}\nplugins = [{json.dumps(str(PLUGIN))}]\n"
        model = 'models.default = { backend = "scripted" }\n'
        (self.folder / "quiesce.toml").write_text(head + model + settings)

    def kernel(self, role="worker"):
        return Kernel(Config.load(self.folder / "quiesce.toml"), role=role)

    @contextmanager
    def timed(self):
        """The CPU is that of this process and of all that it has started: commands, sandboxes and the server."""
        cpu = own_cpu_seconds()
        clock = time.perf_counter()
        yield
        self.cost = Cost(own_cpu_seconds() - cpu, time.perf_counter() - clock)

    async def command(self, *words, lines=None):
        """Run `quiesce`, and return what it prints."""
        text = None if lines is None else "".join(f"{line}\n" for line in lines).encode()
        done = await anyio.run_process([*QUIESCE, *words], input=text, cwd=self.folder, check=False)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        return done.stdout.decode()

    async def json(self, *words):
        return json.loads(await self.command(*words, "--json"))


async def result(kernel, handler, data=None, **options):
    ending = await kernel.run(handler, data, through_waits=True, **options)
    assert isinstance(ending, Committed), ending
    return ending.result


async def together(function, size):
    """Call it with each number below `size`, 50 at a time."""
    results = []
    for start in range(0, size, 50):
        results += await asyncio.gather(*map(function, range(start, min(start + 50, size))))
    return results


def client_of(url, **options):
    async def check(response):
        if response.is_error:
            raise AssertionError(f"{response.status_code}: {await response.aread()}")

    hooks = {"response": [check]}
    return httpx2.AsyncClient(base_url=url, timeout=120, trust_env=False, event_hooks=hooks, **options)


@asynccontextmanager
async def served(app):
    """A client of an ASGI app on loopback."""
    with listening("127.0.0.1", 0) as bound:
        async with serving(app, bound), client_of(f"http://127.0.0.1:{bound.getsockname()[1]}") as client:
            yield client


@asynccontextmanager
async def api(kernel):
    """A client of the HTTP API that `quiesce ui` serves."""
    with listening("127.0.0.1", 0) as bound:
        async with console(kernel, bound) as link:
            url, token = link.split("#token=")
            async with client_of(f"{url}api/", headers={"authorization": f"Bearer {token}"}) as client:
                yield client


async def streamed(client, handler, data=None):
    """The result of a turn through the HTTP API."""
    response = await client.post("stream", json={"handler": handler, "data": data, "through_waits": True})
    ending = json.loads(response.text.strip().rpartition("data: ")[2])
    assert ending["type"].lower() == "committed", ending
    return ending["result"]


def call(tool, **args):
    """The handler and data of a turn that makes one call."""
    return "call", {"tool": tool, "args": args}
