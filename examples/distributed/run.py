"""Starts nats-server and three workers on loopback, orders as a bare NATS client, and kills a worker half way."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import nats

from quiesce import Kernel, LedgerError, admin

HERE = Path(__file__).parent
CUSTOMERS = ["ada", "bo", "cy"]


def start(stack, *command, **options):
    process = stack.enter_context(subprocess.Popen(command, cwd=HERE, **options))
    stack.callback(process.terminate)
    return process


async def wait_for_workers(url):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        try:
            async with Kernel({"url": url}, role="inspector") as kernel:
                if len(await admin.workers(kernel)) == 3 and "price" in kernel.mounts.tools:
                    return
        except LedgerError:
            pass
        await asyncio.sleep(0.2)
    sys.exit("the workers did not start")


async def order(client, receipts, item):
    for customer in CUSTOMERS:
        await client.jetstream().publish(f"orders.{customer}", json.dumps({"item": item}).encode())
    endings = {}
    while len(endings) < len(CUSTOMERS):
        message = await receipts.next_msg(timeout=60)
        ending = json.loads(message.data)
        if ending["result"]["item"] == item:  # a reply comes at least once, so an old one may come again
            endings[message.subject] = ending["result"]
    for subject, result in sorted(endings.items()):
        print(f"  {subject}: {json.dumps(result)}")


async def main():
    server = shutil.which("nats-server") or sys.exit("this needs nats-server on PATH: `make cluster` gets one")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"nats://127.0.0.1:{port}"
    quiesce, env = [sys.executable, "-m", "quiesce"], os.environ | {"QUIESCE_URL": url}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        config = shutil.copy(HERE / "nats-server.conf", folder)
        nats_server = subprocess.Popen([server, "-c", config, "-p", str(port), "-l", "server.log"], cwd=folder)
        stack.enter_context(nats_server)
        stack.callback(nats_server.terminate)
        await wait_for_server(port)
        configs = ["quiesce.toml", "quiesce.toml", "pricing.toml"]
        workers = [start(stack, *quiesce, "serve", "--quiet", "--config", name, env=env) for name in configs]
        await wait_for_workers(url)
        print(f"$ QUIESCE_URL={url} quiesce workers", flush=True)
        subprocess.run([*quiesce, "workers"], cwd=HERE, env=env, check=True)

        client = await nats.connect(url)
        receipts = await client.subscribe("receipts.*")
        print("\nThree customers order tea. Only the third worker has the tool that prices it.")
        await order(client, receipts, "tea")
        workers[0].kill()
        print(f"\nWorker {workers[0].pid} is killed, and they order soup.")
        await order(client, receipts, "soup")
        await client.close()

        print("\n$ quiesce state get revenue", flush=True)
        subprocess.run([*quiesce, "state", "get", "revenue"], cwd=HERE, env=env, check=True)


async def wait_for_server(port):
    for _ in range(600):
        try:
            return socket.create_connection(("127.0.0.1", port)).close()
        except OSError:
            await asyncio.sleep(0.05)
    sys.exit("nats-server did not start")


if __name__ == "__main__":
    asyncio.run(main())
