"""Kills apps and workers in the middle of orders, on PostgreSQL, and then checks that rows, events and effects agree.

An app inserts an order and emits its event in one transaction, and rolls a quarter of them back. A worker refunds each
order with a transactional tool. Both are forked from this process, so that a kill costs no start of Python.
"""

import argparse
import asyncio
import gc
import json
import logging
import mmap
import os
import random
import signal
import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager

import psycopg

from quiesce import Event, Kernel, Turn, admin, on
from quiesce.lowlevel import entry_points
from quiesce.postgres import transactional
from quiesce.sync import Client
from tests.postgres_servers import Server, query
from tests.support import plugin

ROLES = ["app", "app", "worker", "worker", "worker"]
STAGES = [
    "elsewhere",
    "before its event",
    "before its commit",
    "as it commits or rolls back",
    "in the tool",
    "just after the tool's commit",
]
stages = mmap.mmap(-1, len(ROLES))  # shared with the children: where each is
thread = threading.local()
own = {}  # in a child, its slot and the url


def reach(stage):
    """It lingers, so that kills land at every stage."""
    stages[own["slot"]] = STAGES.index(stage)
    time.sleep(random.uniform(0, 0.006))


@contextmanager
def begin():
    if not hasattr(thread, "connection"):
        thread.connection = psycopg.connect(own["url"], autocommit=True)
    with thread.connection.transaction():
        yield thread.connection
    reach("just after the tool's commit")
    stages[own["slot"]] = 0


@transactional(begin=begin)
def refund(order: int, connection: psycopg.Connection) -> int:
    [(id,)] = connection.execute("INSERT INTO refunds (of_order) VALUES (%s) RETURNING id", [order])
    reach("in the tool")
    return id


@on("orders.placed", session="s{data.shelf}")
async def take_order(turn: Turn, event: Event) -> int:
    return await turn.call("refund", {"order": event.data["order"]})


def worker_kernel(url):
    worker = {"lease": 0.5, "concurrency": 4}
    config = {"url": url, "worker": worker, "disabled": [*entry_points("quiesce")]}
    return Kernel(config, plugins=[plugin(refund, take_order)])


async def work(url):
    async with worker_kernel(url):
        await asyncio.Future()


def place_orders(url):
    with Client({"url": url}) as client, psycopg.connect(url) as connection:
        while True:
            [(order,)] = connection.execute("INSERT INTO orders DEFAULT VALUES RETURNING id")
            reach("before its event")
            data = {"order": order, "shelf": order % 64}
            if order % 2:
                client.emit("orders.placed", data, connection=connection)
            else:
                connection.execute("SELECT quiesce.emit('orders.placed', %s)", [json.dumps(data)])
            reach("before its commit")
            stages[own["slot"]] = STAGES.index("as it commits or rolls back")
            random.choice([connection.rollback, *[connection.commit] * 3])()
            stages[own["slot"]] = 0
            time.sleep(0.04)  # so that the workers keep up


def start(slot):
    stages[slot] = 0
    pid = os.fork()
    if pid:
        return pid
    try:
        own["slot"] = slot
        if ROLES[slot] == "app":
            place_orders(own["url"])
        asyncio.run(work(own["url"]))
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL, "it had ended by itself"


def at_an_order(role):
    slots = [slot for slot, each in enumerate(ROLES) if each == role]
    deadline = time.monotonic() + 0.5
    while not any(stages[slot] for slot in slots) and time.monotonic() < deadline:
        time.sleep(0.002)
    return random.choice([slot for slot in slots if stages[slot]] or slots)


def strike(kills):
    """Returns how many kills found each role at each stage."""
    found = Counter()
    pids = [start(slot) for slot in range(len(ROLES))]
    try:
        for _ in range(kills):
            slot = at_an_order(random.choice(ROLES))
            time.sleep(random.uniform(0, 0.008))
            kill(pids[slot])
            found[ROLES[slot], STAGES[stages[slot]]] += 1
            pids[slot] = start(slot)
    finally:
        for pid in pids:
            kill(pid)
    return found


async def finish(url):
    """Runs what is left, and returns every turn."""
    async with worker_kernel(url) as kernel:
        await kernel.idle()
        dead = await admin.dead_letters(kernel)
        assert not dead, Counter(letter.error for letter in dead)
        return [record for session in await kernel.sessions() for record in await kernel.history(session)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    kills = parser.parse_args().kills
    logging.getLogger("quiesce").setLevel(logging.ERROR)
    with Server() as server:
        url = server.url
        own.update(url=url, slot=0)
        query(url, "CREATE TABLE orders (id serial); CREATE TABLE refunds (id serial, of_order integer)")
        asyncio.run(finish(url))  # records the trigger, and imports all that a worker needs
        gc.freeze()  # or each child's collector would copy every page
        found = strike(kills)
        turns = asyncio.run(finish(url))
        orders = sorted(id for (id,) in query(url, "SELECT id FROM orders"))
        refunds = query(url, "SELECT of_order, id FROM refunds ORDER BY of_order")
    assert orders and sorted(turn.event.data["order"] for turn in turns) == orders, "rows and events differ"
    assert [order for order, _ in refunds] == orders, "an order was not refunded exactly once"
    assert sorted((turn.event.data["order"], turn.result) for turn in turns) == refunds, "a result is not its row's"
    for (role, stage), count in sorted(found.items()):
        print(f"{count:5} kills: {role}, {stage}")
    print(f"{len(orders)} of {orders[-1]} orders committed. Each has one event and one refund, and no other has any.")


if __name__ == "__main__":
    main()
