"""Many open streams on one worker: the delay of a token and the memory of a stream, beside a bare Starlette app.

Each server is a process of its own, and a stand-in for a model writes into each token the time at which it is due.
So a token's delay includes any wait for a busy event loop. Only tokens that are due while all streams are open count.
"""

import argparse
import asyncio
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

FLOOR, PROTOCOLS = "floor: bare Starlette", ["ai-sdk", "ag-ui"]
DUE = re.compile(rb"@(\d+\.\d{4}) ")


async def tokens(prompt):
    rate, until = map(float, prompt.split())
    due = time.monotonic()
    while (due := due + 1 / rate) < until:
        if due > time.monotonic():  # those that are overdue come together, as from a socket
            await asyncio.sleep(due - time.monotonic())
        yield f"@{due:.4f} "


def serve_floor(port):
    import uvicorn
    from starlette.applications import Starlette
    from starlette.responses import StreamingResponse
    from starlette.routing import Route

    async def chat(request):
        prompt = (await request.json())["messages"][0]["content"]
        chunks = (json.dumps({"type": "text-delta", "id": "t", "delta": token}) async for token in tokens(prompt))
        return StreamingResponse((f"data: {chunk}\n\n" async for chunk in chunks), media_type="text/event-stream")

    uvicorn.run(Starlette(routes=[Route("/{path:path}", chat, methods=["POST"])]), port=port, log_level="error")


async def serve_quiesce(port, url, streams):
    import gc
    from types import SimpleNamespace

    from quiesce import Kernel, provide
    from quiesce.contracts.messages import Message, Text
    from quiesce.contracts.model import Backend, Reply

    class Ticking:
        async def reply(self, request, listener):
            said = []
            async for token in tokens(request.messages[-1].text):
                said.append(token)
                listener.output("text", token)
            return Reply(Message("assistant", [Text("".join(said))]))

    @provide
    def ticking() -> Backend:
        return Backend("ticking", dict, lambda settings: nullcontext(Ticking()))

    gc.set_threshold(20_000)  # as `quiesce serve` does
    config = {"url": url, "worker": {"concurrency": streams}, "models": {"default": {"backend": "ticking"}}}
    config["http"] = {"port": port, "token_env": "BENCH_TOKEN"}
    async with Kernel(config, plugins=[SimpleNamespace(__name__="ticking", ticking=ticking)]):
        await asyncio.Event().wait()


class Reader(asyncio.Protocol):
    """As little as a client can do, so that it measures the server."""

    def __init__(self, seen):
        self.seen, self.rest, self.first, self.ended = seen, b"", None, asyncio.Future()

    def data_received(self, data):
        now, (whole, _, self.rest) = time.monotonic(), (self.rest + data).rpartition(b"\n")
        if found := DUE.findall(whole):
            self.first = self.first or now
            self.seen += [(float(due), now) for due in found]

    def connection_lost(self, error):
        self.ended.set_result(None)


async def open_stream(port, path, name, rate, until, seen):
    prompt = f"{rate} {until}"
    message = {"id": "m", "role": "user", "content": prompt, "parts": [{"type": "text", "text": prompt}]}
    body = json.dumps({"id": name, "threadId": name, "runId": "r", "messages": [message]})
    head = f"POST {path} HTTP/1.1\r\nhost: bench\r\nauthorization: Bearer bench\r\nconnection: close\r\n"
    transport, reader = await asyncio.get_running_loop().create_connection(lambda: Reader(seen), "127.0.0.1", port)
    reader.sent = time.monotonic()
    transport.write(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
    return reader


def used_by(process):
    """Resident KiB, and CPU seconds."""
    status, stat = (Path(f"/proc/{process.pid}/{name}").read_text() for name in ("status", "stat"))
    ticks = sum(map(int, stat.rpartition(")")[2].split()[11:13]))
    return int(re.search(r"VmRSS:\s+(\d+)", status)[1]), ticks / os.sysconf("SC_CLK_TCK")


async def measure(process, port, path, options):
    while True:
        try:
            await (await open_stream(port, path, "warm", 100, time.monotonic() + 0.5, [])).ended
            break
        except ConnectionError:
            assert process.poll() is None, "the server has stopped"
            await asyncio.sleep(0.1)
    idle, seen, readers = used_by(process)[0], [], []
    opening = options.streams / options.arrivals
    begins = time.monotonic() + opening * 1.25 + 0.5
    ends = begins + options.seconds
    for number in range(options.streams):
        readers.append(await open_stream(port, path, f"c{number}", options.rate, ends + 0.5, seen))
        await asyncio.sleep(readers[0].sent + number / options.arrivals - time.monotonic())
    await asyncio.sleep(begins - time.monotonic())
    cpu_before, streaming = used_by(process)[1], sum(reader.first is not None for reader in readers)
    await asyncio.sleep(ends - time.monotonic())
    resident, cpu = used_by(process)
    await asyncio.gather(*(reader.ended for reader in readers))
    delays = [1000 * (came - due) for due, came in seen if begins <= due < ends]
    return {
        "streams open": streaming,
        "tokens a second": len(delays) / options.seconds,
        "delay p50, ms": statistics.median(delays),
        "delay p99, ms": statistics.quantiles(delays, n=100)[98],
        "CPU a token, µs": 1e6 * (cpu - cpu_before) / len(delays),
        "KiB a stream": (resident - idle) / options.streams,
        "start p50, ms": 1000 * statistics.median(r.first - r.sent - 1 / options.rate for r in readers if r.first),
    }


def run(server, options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        url = "" if server == FLOOR else f"sqlite:///{folder}/state.db"
        command = [sys.executable, __file__, "--serve", str(port), "--url", url, "--streams", str(options.streams)]
        with subprocess.Popen(command, env={"BENCH_TOKEN": "bench"}) as process:
            try:
                path = "/" if server == FLOOR else f"/{server}/default"
                return asyncio.run(measure(process, port, path, options))
            finally:
                process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=500)
    parser.add_argument("--rate", type=float, default=10, help="tokens a second in each stream")
    parser.add_argument("--arrivals", type=float, default=100, help="new streams a second")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--only", nargs="+", choices=PROTOCOLS, default=PROTOCOLS)
    parser.add_argument("--url", default="", help=argparse.SUPPRESS)
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        port = options.serve
        return asyncio.run(serve_quiesce(port, options.url, options.streams)) if options.url else serve_floor(port)
    rows = {server: run(server, options) for server in (FLOOR, *options.only)}
    print("| |", " | ".join(rows), "|\n|---" + "|---" * len(rows) + "|")
    for measured, floor in rows[FLOOR].items():
        ours = [rows[server][measured] for server in options.only]
        cells = [f"{value:,.1f}" + (f" ({value / floor:.1f}x)" if floor > 0 else "") for value in ours]
        print(f"| {measured} | {floor:,.1f} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
