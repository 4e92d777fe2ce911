"""Against a server that reads each request by the document, with openapi-core, and answers with what it read."""

import copy
import json
import socket
import threading
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote

import pytest
from openapi_core import Config, OpenAPI
from openapi_core.testing import MockRequest
from werkzeug.datastructures import ImmutableMultiDict

from quiesce import Committed, Kernel, QuiesceError

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TAGS, PRICE = {"type": "array", "items": TEXT}, {"type": "object", "properties": {"lt": NUMBER}}
FILE, ORDER = {"type": "string", "format": "binary"}, {"$ref": "#/components/schemas/Order"}
FORM = "application/x-www-form-urlencoded"


def fields(required=(), **properties):
    return {"type": "object", "properties": properties} | ({"required": [*required]} if required else {})


def parameter(name, schema, place="query", **more):
    return {"name": name, "in": place, "schema": schema, "required": place == "path", **more}


def operation(name, *parameters, body=None, **media):
    spec = {"operationId": name, "parameters": [*parameters], "responses": {"200": {"description": "ok"}}}
    return spec | ({"requestBody": {"required": True, "content": {body: media}}} if body else {})


PATHS = {
    "/map/{kinds}/{near}": {
        "get": operation(
            "map",
            parameter("kinds", TAGS, "path", style="label", explode=True),
            parameter("near", TAGS, "path", style="matrix"),
            parameter("spaced", TAGS, style="spaceDelimited", explode=False),
        )
    },
    "/find/{ids}": {
        "get": operation(
            "find",
            parameter("ids", TAGS, "path"),
            parameter("price", PRICE, style="deepObject", explode=True),
            parameter("tags", TAGS, explode=False),
            parameter("each", TAGS),
            parameter("piped", TAGS, style="pipeDelimited", explode=False),
            parameter("page[size]", NUMBER),
            parameter("X-Tags", TAGS, "header"),
            parameter("cart", TEXT, "cookie"),
            {"name": "where", "in": "query", "content": {"application/json": {"schema": PRICE}}},
        )
    },
    "/form": {
        "post": operation(
            "form",
            body=FORM,
            schema=fields(["To"], To=TEXT, Urls=TAGS, price=PRICE),
            encoding={"price": {"style": "deepObject", "explode": True}},
        )
    },
    "/nested": {"post": operation("nested", body=FORM, schema={}, encoding={"items": {"style": "deepObject"}})},
    "/upload": {"post": operation("upload", body="multipart/form-data", schema=fields(file=FILE, purpose=TEXT))},
    "/order": {
        "patch": operation("patch", body="application/merge-patch+json", schema=ORDER),
        "put": operation("raw", body="text/csv", schema=TEXT),
        "post": operation("pay"),
    },
    "/keyed": {
        "post": operation("keyed", parameter("Idempotency-Key", TEXT | {"format": "uuid"}, "header", required=True)),
        "patch": operation("inBody", body="application/json", schema=fields(["idempotency_key"], idempotency_key=TEXT)),
    },
}
BASE = fields(["id", "note"], id=TEXT | {"readOnly": True}, note=TEXT)
DOCUMENT = {
    "openapi": "3.0.3",
    "info": {"title": "Shop", "version": "1"},
    "paths": PATHS,
    "components": {"schemas": {"Base": BASE, "Order": {"allOf": [{"$ref": "#/components/schemas/Base"}]}}},
}


class Checking(BaseHTTPRequestHandler):
    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append(self)
        if self.server.faults:
            fault = self.server.faults.pop(0)
            return self.connection.shutdown(socket.SHUT_RDWR) if fault == "hang up" else self.send(fault, {})
        path, _, query = self.path.partition("?")
        cookies = dict(parse_qsl(self.headers.get("cookie", ""), separator="; "))
        request = MockRequest("http://shop", self.command, unquote(path), headers=dict(self.headers), cookies=cookies)
        request.parameters.query = ImmutableMultiDict(parse_qsl(query))
        request.body, request.content_type = self.body or None, self.headers.get("content-type", "")
        read = self.server.api.unmarshal_request(request)
        if read.errors:
            return self.send(400, [f"{error} {error.__cause__}" for error in read.errors])
        given = read.parameters
        self.send(200, {**given.path, **given.query, **given.header, **given.cookie, "body": read.body})

    do_GET = do_POST = do_PATCH = do_PUT = answer

    def send(self, status, value):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value, default=lambda v: v.decode() if isinstance(v, bytes) else str(v)).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Checking) as server:
        readers = {"application/merge-patch+json": lambda body, **_: json.loads(body), "text/csv": bytes.decode}
        server.api = OpenAPI.from_dict(DOCUMENT, Config(extra_media_type_deserializers=readers))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def shop(server, tmp_path):
    server.seen, server.faults = [], []

    @asynccontextmanager
    async def shop(document=DOCUMENT, **settings):
        is_yaml = isinstance(document, str)
        (path := tmp_path / f"shop.{'yaml' if is_yaml else 'json'}").write_text(
            document if is_yaml else json.dumps(document)
        )
        api = {"document": str(path), "base_url": f"http://127.0.0.1:{server.server_port}", **settings}
        async with Kernel({"url": "memory://", "plugin": {"openapi": {"apis": {"shop": api}}}}) as kernel:

            async def call(name, /, **args):
                ending = await kernel.run("call", {"tool": f"shop_{name}", "args": args})
                return ending.result if isinstance(ending, Committed) else ending.error

            call.tools = kernel.mounts.tools
            yield call

    return shop


async def test_the_server_reads_each_style_as_the_arguments_that_were_given(shop, server):
    lists = {name: ["red", "tall"] for name in ("ids", "tags", "each", "piped", "X-Tags")}
    args = lists | {"price": {"lt": 50}, "where": {"lt": 1}, "page[size]": 5, "cart": "a;b=ü"}
    async with shop() as call:
        assert await call("find", **args) == args | {"body": None}
        assert "price[lt]=50" in unquote(server.seen[0].path) and "&tags=red,tall&" in server.seen[0].path
        await call("map", kinds=["a", "b"], near=["c", "d/e"], spaced=["f", "g"])  # openapi-core misreads these styles
        assert server.seen[1].path == "/map/.a.b/;near=c,d%2Fe?spaced=f%20g"
        assert "printable ASCII" in await call("find", **args | {"X-Tags": ["a\r\nHost: b"]})


async def test_each_body_is_sent_as_the_document_says(shop, server):
    async with shop() as call:
        form = {"To": "+1 & ü", "Urls": ["a", "b"], "price": {"lt": 50}}
        assert await call("form", body=form) == {"body": form}
        await call("nested", body={"items": [{"price": "p", "tags": ["a"]}], "plain": {"a": True}})
        assert unquote(server.seen[-1].body) == 'items[0][price]=p&items[0][tags][]=a&plain={"a":true}'
        sent = await call("upload", body={"file": {"name": "a.txt", "base64": "aGk="}, "purpose": "x"})
        assert sent == {"body": {"file": "hi", "purpose": "x"}} and b'filename="a.txt"' in server.seen[-1].body
        assert await call("raw", body="a,b") == {"body": "a,b"}
        for order in ({"note": "n"}, {"id": "as a GET gave it", "note": "n"}):
            assert await call("patch", body=order) == {"body": {"note": "n"}}
        assert '"note" is a required' in await call("patch", body={})
        assert '"id"' not in json.dumps(call.tools["shop_patch"].input_schema)


async def test_a_write_whose_answer_is_lost_has_an_unknown_outcome_and_is_not_sent_again(shop, server):
    server.faults += [502, 503, 504, "hang up", 500, 429]
    async with shop() as call:
        assert ["outcome unknown" in await call("pay") for _ in range(6)] == [True] * 5 + [False]
    assert len(server.seen) == 6
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        async with shop(base_url=f"http://127.0.0.1:{deaf.getsockname()[1]}", timeout=0.2) as call:
            assert await call("pay") == "the request failed: ConnectError"
            deaf.listen()
            assert "outcome unknown" in await call("pay")


async def test_a_write_that_takes_a_key_is_sent_again_with_the_same_one(shop, server):
    async with shop() as call:
        assert call.tools["shop_keyed"].effect == call.tools["shop_inBody"].effect == "idempotent"
        server.faults += [504]
        first, second = await call("keyed"), await call("keyed")
        keys = [request.headers["idempotency-key"] for request in server.seen]
        assert keys == [first["Idempotency-Key"]] * 2 + [second["Idempotency-Key"]] and first != second
        assert (await call("inBody", body={}))["body"]["idempotency_key"]
    server.faults += ["hang up", 409, 409]
    async with shop(idempotency_header="Request-Id") as call:
        assert call.tools["shop_pay"].effect == "idempotent" and "outcome unknown" in await call("pay")
        assert len({request.headers["request-id"] for request in server.seen[-3:]}) == 1


@pytest.mark.parametrize(
    ("auth", "sent"),
    [("basic", "Basic dXNlcjpzZWNyZXQ="), ("header X-Key", "user:secret"), ("query key", "key=user%3A")],
)
async def test_a_token_goes_where_the_config_says_and_into_no_log(auth, sent, shop, server, monkeypatch, caplog):
    monkeypatch.setenv("SHOP_TOKEN", "user:secret")
    caplog.set_level("INFO")
    async with shop(token_env="SHOP_TOKEN", auth=auth) as call:
        await call("pay")
    assert sent in f"{server.seen[0].path} {server.seen[0].headers}" and sent not in caplog.text


@pytest.mark.parametrize("auth", ["bearer", "header X-Key", "query key"])
async def test_a_rotated_token_is_sent_and_logged_no_more_than_the_first(
    auth, shop, server, tmp_path, monkeypatch, caplog
):
    file = tmp_path / "token"
    file.write_text("first-token")
    monkeypatch.delenv("SHOP_TOKEN", raising=False)
    monkeypatch.setenv("SHOP_TOKEN_FILE", str(file))
    caplog.set_level("INFO")
    async with shop(token_env="SHOP_TOKEN", auth=auth) as call:
        for text in ("", "second-token"):  # it is empty for a moment as it is rewritten
            file.write_text(text)
            await call("pay")
    first, second = (f"{request.path} {request.headers}" for request in server.seen)
    assert "first-token" in first
    assert "second-token" in second and "first-token" not in second
    assert "first-token" not in caplog.text and "second-token" not in caplog.text


async def test_one_odd_corner_costs_at_most_its_own_operation(shop, caplog):
    document = copy.deepcopy(DOCUMENT)
    elsewhere = {"$ref": "../policies.yaml"}
    tree = fields(size={"maximum": "9", "required": True}, parts={"items": {"$recursiveRef": "#"}})
    document["components"]["schemas"]["Tree"] = tree | {
        "$recursiveAnchor": True,
        "x-policy": elsewhere,
        "additionalProperties": "true",
    }
    odd = {
        "tree": operation("tree", body="application/json", schema={"$ref": "#/components/schemas/Tree"}),
        "untyped": operation("untyped") | {"responses": {"200": elsewhere}},
        "twin": operation("pay"),
        "outside": operation("outside", elsewhere),
        "wrongType": operation("wrongType", parameter("a", {"type": "text"})),
        "shapeless": operation("shapeless", body="application/json", schema={"properties": 3}),
    }
    document["paths"] |= {f"/{name}": {"post": spec} for name, spec in odd.items()} | {"/gone": elsewhere, "x-a": 1}
    async with shop(document, operations=["*", "fnid"]) as call:
        assert {"shop_find", "shop_tree", "shop_untyped", "shop_pay", "shop_pay_post_twin"} <= call.tools.keys()
        assert "maximum of 9" in await call("tree", body={"parts": [{"size": 10}]})
    assert all(f'left out "{name}"' in caplog.text for name in ("outside", "wrongType", "shapeless", "/gone"))
    assert '"untyped" has no type' in caplog.text and 'Did you mean "find"' in caplog.text
    caplog.clear()
    async with shop(document, operations=["find"]):
        assert "outside" not in caplog.text  # what is not chosen is not looked into


async def test_yaml_is_read_as_openapi_means_it_and_a_file_that_is_none_is_named(shop):
    text = """
    openapi: 3.1.0
    x-usual: &usual {in: query, name: a}
    paths: {/a: {get: {parameters: [{<<: *usual, schema: {enum: [on, NO, =, 2024-01-01]}}]}}}
    """
    async with shop(text) as call:
        assert call.tools["shop_get_a"].input_schema["properties"] == {"a": {"enum": ["on", "NO", "=", "2024-01-01"]}}
    for broken, problem in [("swagger: '2.0'", "Swagger 2"), ("a: [\nb", "line 2"), ("", "not an OpenAPI 3")]:
        with pytest.raises(QuiesceError, match=problem):
            async with shop(broken):
                pass
