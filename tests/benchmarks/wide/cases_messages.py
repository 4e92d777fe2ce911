"""Sending messages, and emitting events."""

import hashlib
import hmac
import json
import os
from unittest import mock

from tests.nats_servers import free_port

from .case import api, case, client_of, streamed, together


@case("send", "library", usual=50, each={"commit": 2})
async def one_session(project, size):
    """{} messages to one session, until all are handled"""
    async with project.kernel() as kernel:
        with project.timed():
            for number in range(size):
                await kernel.send("echo", number, session="s")
            await kernel.idle()
        assert [turn.result for turn in await kernel.history("s")] == list(range(size))


@case("send", "library", usual=50, each={"commit": 2})
async def many_sessions(project, size):
    """a message to each of {} sessions, until all are handled"""
    async with project.kernel() as kernel:
        with project.timed():
            await together(lambda number: kernel.send("echo", number, session=f"s{number}"), size)
            await kernel.idle()
        histories = await together(lambda number: kernel.history(f"s{number}"), size)
        assert [turn.result for (turn,) in histories] == list(range(size))


@case("send", "CLI", usual=20, each={"read": 1}, once={"start": 1, "turn": 1})
async def run(project, size):
    """`run` in a session of {} turns"""
    async with project.kernel() as kernel:
        for number in range(size):
            await kernel.run("agent:default", f"Note {number}", session="s")
    with project.timed():
        answer = await project.json("run", "Hello", "--session", "s")
    assert answer["text"].endswith("Hello")


@case("send", "HTTP", usual=30, each={"request": 1, "turn": 1, "commit": 2})
async def stream(project, size):
    """{} turns by `/api/stream`"""
    async with project.kernel() as kernel, api(kernel) as client:
        with project.timed():
            results = [await streamed(client, "echo", number) for number in range(size)]
    assert results == list(range(size))


@case("emit", "library", usual=50, each={"commit": 2})
async def emit(project, size):
    """{} events, until all are handled"""
    async with project.kernel() as kernel:
        with project.timed():
            await together(lambda number: kernel.emit("counts.one", number, id=str(number)), size)
            await kernel.idle()
        assert await kernel.get("counted") == size


@case("emit", "CLI", usual=100, each={"row": 1}, once={"start": 1})
async def lines(project, size):
    """`emit --lines` of {} events"""
    with project.timed():
        await project.command("emit", "counts.one", "--lines", lines=range(size))
    async with project.kernel() as kernel:
        await kernel.idle()
        assert await kernel.get("counted") == size


@case("emit", "HTTP", usual=30, each={"request": 1, "commit": 2})
async def webhook(project, size):
    """{} signed webhooks, until all are handled"""
    port = free_port()
    route = '{ path = "/hook", scheme = "github", secret_env = "WIDE_SECRET", subject = "counts" }'
    project.configure(f"webhooks = {{ port = {port}, rate = 100000, routes = [{route}] }}")
    with mock.patch.dict(os.environ, WIDE_SECRET="a-secret-for-this-benchmark"):
        async with project.kernel() as kernel, client_of(f"http://127.0.0.1:{port}") as client:
            with project.timed():
                for number in range(size):
                    await client.post("/hook", **signed(number))
                await kernel.idle()
            assert await kernel.get("counted") == size


def signed(number):
    body = json.dumps({"number": number}).encode()
    signature = hmac.new(os.environ["WIDE_SECRET"].encode(), body, hashlib.sha256).hexdigest()
    headers = {
        "content-type": "application/json",
        "x-github-event": "push",
        "x-github-delivery": str(number),
        "x-hub-signature-256": f"sha256={signature}",
    }
    return {"content": body, "headers": headers}
