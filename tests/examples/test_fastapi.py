import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import httpx2
import msgspec
import pytest

from quiesce import Committed, Kernel, Output, Started, Update, admin
from tests.support import ROOT, until


@contextmanager
def process(arguments, environment, **options):
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT / "examples/fastapi", env=os.environ | environment, **options
    ) as started:
        try:
            yield started
        finally:
            started.kill()


@pytest.fixture(params=["local worker", "worker elsewhere"])
async def app(request, tmp_path):
    url = f"sqlite:///{tmp_path}/state.db"
    environment = {"QUIESCE_URL": url, "WORKER": "1" if request.param == "local worker" else "0"}
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        arguments = ["-m", "uvicorn", "app:app", "--fd", str(listener.fileno())]
        server = stack.enter_context(process(arguments, environment, pass_fds=[listener.fileno()]))
        if environment["WORKER"] == "0":
            stack.enter_context(process(["app.py"], environment))
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with (
            httpx2.AsyncClient(base_url=address, timeout=60, trust_env=False) as client,
            Kernel({"url": url}, role="client") as kernel,
        ):
            await until(lambda: admin.workers(kernel), 60)
            yield client, kernel, server


def post(client, key, text="Where is order 7?"):
    return client.stream("POST", "/sessions/s/messages", json={"text": text}, headers={"Idempotency-Key": key})


async def updates(client, key):
    async with post(client, key) as response:
        lines = [line async for line in response.aiter_lines() if line]
    return [msgspec.json.decode(line.removeprefix("data: "), type=Update) for line in lines]


async def test_the_app_streams_dedupes_survives_a_disconnect_and_keeps_its_signals(app):
    client, kernel, server = app
    first = await updates(client, "m1")
    assert isinstance(first[0], Started) and isinstance(first[-1], Committed)
    assert "".join(u.data for u in first if isinstance(u, Output) and u.kind == "text") == "Order 7 is on its way."
    assert await updates(client, "m1") == [first[-1]]

    async with post(client, "m2") as response:
        assert response.status_code == 200
    assert isinstance((await updates(client, "m2"))[-1], Committed)
    assert [turn.status for turn in await kernel.history("s")] == ["committed", "committed"]

    async with post(client, "k" * 600) as response:
        assert response.status_code == 422

    server.send_signal(signal.SIGTERM)
    await until(lambda: server.poll() is not None)
    assert server.returncode in (0, -signal.SIGTERM)  # uvicorn raises the signal again once it has shut down
