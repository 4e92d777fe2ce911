"""What each page of the console costs on a large ledger, over its cost on one a tenth the size.

python -m tests.benchmarks.inspector sqlite|nats [--keep FOLDER]
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from quiesce import Config, Kernel
from tests.benchmarks.ledgers import add_rows, add_sessions
from tests.nats_servers import Server
from tests.plugins.ops.inspector.rig import serving
from tests.plugins.ops.inspector.stage import chromium

SIZES = {"small": (10_000, 200, 5_000), "large": (100_000, 2_000, 50_000)}  # sessions and events, turns, rows
ROUNDS = 7
CONFIG = """
plugin.inspector.record = true
models.default = { backend = "scripted", steps = [{ text = "Noted." }] }
triggers = [{ subject = "tickets.opened", session = "ticket-{data}" }]
"""


async def fill(config, sessions, turns, rows):
    async with Kernel(config, role="caller") as kernel:
        await add_sessions(kernel, sessions)
        await add_rows(kernel, rows)
        for number in range(turns):
            await kernel.run("agent:default", f"Note {number}", session="long")
    async with Kernel(config):  # which records the trigger
        pass


def pages(turns):
    """Each one's address, what it shows once it has loaded, and the requests that it makes."""
    session, turn = "../page/session?session=long", "../page/turn?session=long&number="
    return {
        "Overview": ("page=overview", ".groups", ["overview"]),
        "Overview of a day, by scope": ("page=overview&range=24h&by=scope", ".groups", ["overview?range=24h&by=scope"]),
        "Sessions": ("page=sessions", "tbody tr", ["../page/sessions"]),
        "Sessions by state": ("page=sessions&state=cancelled", "tbody tr", ["../page/sessions?state=cancelled"]),
        "Sessions by scope": ("page=sessions&scope=tenant-7", "tbody tr", ["../page/sessions?scope=tenant-7"]),
        "A search that fits one name": ("page=sessions&q=LON", "tbody tr", ["../page/sessions?q=LON"]),
        "The long session": ("session=long", ".frames", [session, f"{turn}{turns}"]),
        "A turn in its middle": (f"session=long&turn={turns // 2}", ".frames", [session, f"{turn}{turns // 2}"]),
        "Events": ("page=events", ".events tbody tr", ["../page/events"]),
        "All keys": ("page=stores", "tbody tr", ["../page/state"]),
        "A store": ("page=stores&collection=stores/orders", "td.right", ["../page/state?collection=stores/orders"]),
        "A filtered store": (
            "page=stores&collection=stores/orders&value=city-3",
            "td.right",
            ["../page/state?collection=stores/orders&value=city-3"],
        ),
    }


class Console:
    def __init__(self, stack, browser, folder, turns):
        began = time.monotonic()
        link, self._client = stack.enter_context(serving(folder, "--no-worker"))
        while not self._client.get("overview").json()["whole"]:
            time.sleep(0.5)
        self.start, self.pages, self._home = time.monotonic() - began, pages(turns), link.partition("#")[0]
        self._page = browser.new_page()
        self._page.goto(link)

    def server(self, name):
        began = time.perf_counter()
        for request in self.pages[name][2]:
            self._client.get(request).raise_for_status()
        return time.perf_counter() - began

    def browser(self, name):
        """From following a link to the page being drawn."""
        address, shown, _ = self.pages[name]
        self._page.goto(f"{self._home}#page=approvals")
        self._page.locator(".empty").wait_for()
        took = self._page.evaluate(
            """([address, shown]) => new Promise((done) => {
              const began = performance.now();
              new MutationObserver((_, observer) => {
                if (document.querySelector(shown)) observer.disconnect(), done(performance.now() - began);
              }).observe(document.body, { childList: true, subtree: true });
              location.hash = address;
            })""",
            [address, shown],
        )
        self._page.goto(f"{self._home}#page=approvals")
        return took / 1000


def prepare(stack, root, driver):
    for size, counts in SIZES.items():
        (folder := root / f"{driver}-{size}").mkdir(parents=True, exist_ok=True)
        url = stack.enter_context(Server(folder / "nats")).url if driver == "nats" else "sqlite:///state.db"
        (folder / "quiesce.toml").write_text(f"url = {json.dumps(url)}{CONFIG}")
        if not (folder / "filled").exists():
            asyncio.run(fill(Config.load(folder / "quiesce.toml"), *counts))
            (folder / "filled").touch()
        yield folder, counts[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("driver", choices=["sqlite", "nats"])
    parser.add_argument("--keep", type=Path, help="fill the ledgers here, unless that has been done")
    parser.add_argument("--only-fill", action="store_true")
    flags = parser.parse_args()
    with ExitStack() as stack:
        ledgers = list(
            prepare(stack, flags.keep or Path(stack.enter_context(tempfile.TemporaryDirectory())), flags.driver)
        )
        if flags.only_fill:
            return
        browser = stack.enter_context(chromium())
        consoles = [Console(stack, browser, *each) for each in ledgers]
        print(f"Reading every session at the start: {consoles[0].start:.1f} s and {consoles[1].start:.1f} s.\n")
        print("| Page | First visit, ms | Later, ms | Ratio | Its requests alone, ms | Ratio |\n" + "|---" * 6 + "|")
        for name in consoles[0].pages:
            cells = [" to ".join(f"{1000 * each.browser(name):.0f}" for each in consoles)]
            for measure in (Console.browser, Console.server):
                rounds = [[measure(each, name) for each in consoles] for _ in range(ROUNDS)]
                small, large = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
                cells += [f"{small:.0f} to {large:.0f}", f"{large / small:.1f}"]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
