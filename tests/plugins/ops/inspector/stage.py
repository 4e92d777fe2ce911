"""A deployment and its console, on a thread beside the browser. Each worker is a kernel with its own connections."""

import json
import shutil
import socket
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect, sync_playwright

from quiesce import Config, Kernel
from quiesce_plugins.ops.inspector._server import console
from tests.plugins.ops.inspector.office import BIG
from tests.support import missing, shared_data

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-pings"]
# The page's timers run faster, so that a test does not wait a second for each update.
HURRY = "{ const later = setTimeout; setTimeout = (run, delay, ...more) => later(run, delay / 10, ...more) }"
LATE = """Three orders are **late**:

| Order | Region | Days |
|---|---|--:|
| N1039 | north | 39 |
| S1039 | south | 39 |
| W1039 | west | 39 |

To see one, run:

```sh
shop orders show N1039
```"""
PROGRAM = """late = []
for region in ["north", "south", "west"]:
    found = await orders(region=region)
    late += [o["id"] for o in found if o["days"] > 38]
late"""


def step(when, text="", **calls):
    return {"when": when, "text": text, "calls": [{"name": name, "arguments": args} for name, args in calls.items()]}


STEPS = [
    step("late", "I will check each region in one program.", compose={"code": PROGRAM}),
    step("late", LATE),
    step("^Refund (?P<id>.+)", refund={"order": "$id", "account": BIG}),
    step("^Hold (?P<key>.+)", "Working on it.", hold={"key": "$key"}),
    step("^Ask", ask_user={"question": "Which colour?\nRed or green."}),
    step("^Bill me", transfer_to_billing={}),
    step("^Chase (?P<id>.+)", orders={"region": "north"}),
    step("^Chase (?P<id>.+)", refund={"order": "$id", "account": 7}),
    step("^Chase", "It went well: $result"),
    step("^Echo (?P<text>(?s:.+))", "$text"),
]
TRIGGERS = [
    {"name": "large", "subject": "refunds.asked", "when": "data.cents > 100", "session": "review-{data.id}"},
    {"name": "digest", "subject": "news", "session": "digest", "batch": {"seconds": 600, "size": 3}},
]


def settings(folder, **more):
    price = {"input": 3, "output": 15}
    return {
        "url": f"sqlite:///{folder}/state.db",
        "plugins": [str(folder / "office.py")],
        "worker": {"retries": 0, "backoff": 0.01, "lease": 3, "drain": 0.1},
        "permissions": {"ask": ["refund"]},
        "plugin": {"inspector": {"record": True}, "approvals": {"ask_user": True}},
        "agents": {"default": {"instructions": "You help the support team of a shop."}},
        "models": {"default": {"backend": "scripted", "steps": STEPS, "price": price}},
        "triggers": TRIGGERS,
    } | more


class Stage:
    def __init__(self, stack, folder, config):
        self.folder, self.done, self.workers = folder, Counter(), []
        self._stack, self._config, self._port = stack, config, 0
        self._portal = stack.enter_context(start_blocking_portal())
        shutil.copy(Path(__file__).with_name("office.py"), folder)
        self.kernel, _ = self._start("inspector")
        self.start_console()

    def _enter(self, context):
        own = self._stack.enter_context(ExitStack())
        return own.enter_context(self._portal.wrap_async_context_manager(context)), own.close

    def _start(self, role, **more):
        return self._enter(Kernel(Config(self._config | more), role=role, services={Counter: self.done}))

    def start_workers(self, count, **more):
        self.workers += [self._start("worker", **more) for _ in range(count)]

    def stop_workers(self):
        while self.workers:
            self.workers.pop()[1]()

    def start_console(self):
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port = listener.getsockname()[1]
        self.link, stop = self._enter(console(self.kernel, self._stack.enter_context(listener)))
        self.stop_console = lambda: (stop(), listener.close())

    def call(self, function, *args, **options):
        return self._portal.call(partial(function, *args, **options))

    def run(self, data, session, handler="agent:default", **options):
        return self.call(self.kernel.run, handler, data, session=session, **options)

    def put(self, key, value):
        self.call(self.kernel.put, key, value)


@contextmanager
def staged(folder, workers=1, **more):
    with ExitStack() as stack:
        stage = Stage(stack, folder, settings(folder, **more))
        stage.start_workers(workers)
        yield stage


@contextmanager
def chromium():
    program = shutil.which("chromium") or missing("needs chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


def recorded(id):
    """A stream that a real provider sent, as its events."""
    rows = map(json.loads, shared_data("recorded/streams.jsonl").read_text().splitlines())
    [body] = [row["body"] for row in rows if row["id"] == id]
    return [json.loads(line[5:]) for line in body.splitlines() if line.startswith("data:")]
