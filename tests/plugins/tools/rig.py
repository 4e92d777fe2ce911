"""What these tests share."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from quiesce import Committed, Failed
from tests.support import QUIESCE, ROOT, missing

PEERS = ROOT / "examples/mcp_gateway/node_modules/@modelcontextprotocol"
UPSTREAM = {"command": sys.executable, "args": [str(Path(__file__).with_name("upstream.py"))], "start_timeout": 60}


async def call(kernel, tool, /, **args):
    ending = await kernel.run("call", {"tool": tool, "args": args})
    assert isinstance(ending, Committed), ending
    return ending.result


async def failure(kernel, tool, /, **args):
    ending = await kernel.run("call", {"tool": tool, "args": args})
    assert isinstance(ending, Failed), ending
    return ending.error


@contextmanager
def web_server(respond, host="127.0.0.1"):
    """Yields its address. `respond(request)` returns a status, headers and a body; `request.json` is what was sent."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
            self.json = json.loads(self.body) if self.body else None
            if (response := respond(self)) is None:  # it hangs up
                return
            status, headers, body = response
            if not isinstance(body, (str, bytes)):
                headers, body = {"content-type": "application/json", **headers}, json.dumps(body)
            body = body.encode() if isinstance(body, str) else body
            self.send_response(status)
            for name, value in {**headers, "content-length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = do_DELETE = answer

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}"
        finally:
            server.shutdown()


def need_peers():
    if not (PEERS.exists() and shutil.which("node")):
        missing("the reference MCP servers are not installed: run `make mcp-peers`, which needs npm")


@contextmanager
def serving_http(folder, token, *options, **env):
    """Runs `quiesce mcp serve --http`, and yields its port."""
    command, env = [*QUIESCE, "mcp", "serve", "--http", "0", *options], os.environ | env | {"QUIESCE_MCP_TOKEN": token}
    with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True) as server:
        try:
            ports = (re.search(r"serving http://127.0.0.1:(\d+)", line) for line in server.stderr)
            yield int(next(filter(None, ports))[1])
        finally:
            server.terminate()
            said = server.communicate()[1]
    assert server.returncode == 0, said
