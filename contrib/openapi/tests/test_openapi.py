import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from quiesce import Committed

DOCUMENT = """
openapi: 3.0.3
paths:
  /orders/{id}:
    parameters: [{$ref: "#/components/parameters/Id"}]
    get:
      operationId: getOrder
      parameters: [{name: with-lines, in: query, schema: {type: boolean}}]
      responses:
        200: {content: {application/json: {schema: {$ref: "#/components/schemas/Order"}}}}
  /orders:
    post:
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Order"}}}}
components:
  parameters:
    Id: {name: id, in: path, schema: {type: string}}
  schemas:
    Order:
      type: object
      required: [path]
      properties:
        path: {type: string}
        note: {type: string, nullable: true}
        total: {type: number, minimum: 0, exclusiveMinimum: true}
        parent: {$ref: "#/components/schemas/Order"}
"""


class Shop(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(404 if "missing" in self.path else 200, {"path": self.path, "note": self.headers["authorization"]})

    def do_POST(self):
        self.answer(201, json.loads(self.rfile.read(int(self.headers["content-length"]))))

    def answer(self, status, value):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def quiesce_config(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "dummy-token")
    (document := tmp_path / "shop.yaml").write_text(DOCUMENT)
    with HTTPServer(("127.0.0.1", 0), Shop) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        shop = {
            "document": str(document),
            "base_url": f"http://127.0.0.1:{server.server_port}/v1",
            "token_env": "SHOP_TOKEN",
        }
        yield {"plugin": {"openapi": {"apis": {"shop": shop}}}}
        server.shutdown()


async def call(kernel, tool, **args):
    ending = await kernel.run("call", {"tool": tool, "args": args})
    return ending.result if isinstance(ending, Committed) else ending.error


async def test_arguments_stay_text_and_the_token_stays_secret(kernel):
    found = await call(kernel, "shop_getOrder", **{"id": "../a?b", "with-lines": True})
    assert found == {"path": "/v1/orders/..%2Fa%3Fb?with-lines=true", "note": "Bearer [secret]"}
    assert "cannot be a part of a path" in await call(kernel, "shop_getOrder", id="..")
    assert (await call(kernel, "shop_getOrder", id="missing")).startswith("HTTP 404")


async def test_tools_are_typed_and_declare_their_effects(kernel):
    assert [kernel.mounts.tools[name].effect for name in ("shop_getOrder", "shop_post_orders")] == ["none", "once"]
    order = {"path": "p", "note": None, "parent": {"path": "q", "total": 1}}
    assert await call(kernel, "shop_post_orders", body=order) == order
    assert "invalid arguments" in await call(kernel, "shop_post_orders", body={"path": "p", "total": 0})
    assert "Unknown key" in await call(kernel, "compose", code='(await shop_getOrder(id="1"))["pth"]')
