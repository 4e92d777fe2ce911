"""What these tests share."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from quiesce import Committed, Failed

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
            status, headers, body = respond(self)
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
