"""Traces and metrics, as a receiver on loopback gets them."""

import hmac
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from quiesce import Committed, Kernel, QuiesceError, Turn, handler, on, tool
from quiesce.chat import Caller, asgi_app
from quiesce.contracts.sources import BrokerMessage
from quiesce.lowlevel import running_turn, trace_headers
from quiesce_plugins.ops.otel._hooks import _model
from quiesce_plugins.sources.brokers._arrivals import arrival_of
from quiesce_plugins.sources.brokers._settings import SourceSection
from quiesce_plugins.sources.brokers._sink import _outgoing
from quiesce_plugins.sources.webhooks._listener import Listener
from quiesce_plugins.sources.webhooks._settings import Route
from tests.nats_servers import nats_server as nats_server
from tests.nats_servers import on_nats as on_nats
from tests.support import kernel_with, plugin, until

STEPS = [{"calls": [{"name": "look", "arguments": {"word": "$prompt"}}]}]
MODELS = {"default": {"backend": "scripted", "model": "tiny", "steps": STEPS}}


class Receive(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        server.bodies += body
        if self.path == "/v1/traces":
            for each in ExportTraceServiceRequest.FromString(body).resource_spans:
                server.spans += [span for scope in each.scope_spans for span in scope.spans]
        else:
            for each in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                server.metrics |= {metric.name: metric for scope in each.scope_metrics for metric in scope.metrics}
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Receive) as server:
        server.spans, server.metrics, server.bodies = [], {}, b""
        server.settings = {"endpoint": f"http://127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


@tool(effect="none")
async def look(word: str) -> str:
    """Look a word up."""
    return word


@handler(name="parent")
async def parent(turn: Turn) -> None:
    await turn.send("ask", "private words", handler="agent:default", reply_key="reply")
    await turn.wait("reply")


@pytest.mark.parametrize("content", [False, True])
async def test_two_workers_make_one_trace_with_content_only_if_asked(receiver, tmp_path, content):
    config = {"url": f"sqlite:///{tmp_path}/state.db", "plugin": {"otel": receiver.settings | {"content": content}}}
    async with (
        Kernel(config | {"disabled": ["agent"]}, plugins=[plugin(parent)]) as first,
        Kernel(config | {"models": MODELS}, plugins=[plugin(look)]),
    ):
        assert isinstance(await first.run("parent", id="m1", through_waits=True), Committed)
    names = {span.span_id: span.name for span in receiver.spans}
    assert len({span.trace_id for span in receiver.spans}) == 1
    assert sorted((span.name, names.get(span.parent_span_id)) for span in receiver.spans) == [
        ("chat tiny", "invoke_agent default"),
        ("chat tiny", "invoke_agent default"),
        ("execute_tool look", "invoke_agent default"),
        ("invoke_agent default", "turn parent"),
        ("turn parent", None),
    ]
    chat = next({a.key: a.value for a in span.attributes} for span in receiver.spans if span.name == "chat tiny")
    assert chat["gen_ai.usage.input_tokens"].int_value > 0
    assert {"gen_ai.client.token.usage", "quiesce.turn.duration"} <= receiver.metrics.keys()
    assert (b"private words" in receiver.bodies) == content


async def test_conflicts_and_the_queue_are_counted(receiver):
    @handler(name="clash")
    async def clash(turn: Turn, kernel: Kernel) -> None:
        if not await turn.state.get("n"):
            await kernel.put("n", 1)
        turn.state.put("n", 2)

    def value(name, kind):
        return name in receiver.metrics and getattr(receiver.metrics[name], kind).data_points[0].as_int

    async with kernel_with(clash, config={"plugin": {"otel": receiver.settings | {"interval": 0.05}}}) as kernel:
        await kernel.run("clash")
        for _ in range(3):
            await kernel.send("absent", session="stuck")
        await until(lambda: value("quiesce.queue.depth", "gauge") == 3)
    assert value("quiesce.conflicts", "sum") == 1


async def test_an_endpoint_that_is_no_url_is_refused():
    with pytest.raises(QuiesceError, match="OTLP/HTTP"):
        async with kernel_with(config={"plugin": {"otel": {"endpoint": "collector"}}}):
            pass


TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
CALLER = "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{CALLER}-01"
tracer = trace.get_tracer("shop")


def tree(receiver):
    """Each span's name, with its parent's."""
    names = {span.span_id: span.name.replace("test.", "") for span in receiver.spans} | {
        bytes.fromhex(CALLER): "caller"
    }
    assert len(names) == len(receiver.spans) + 1
    return sorted((names[span.span_id], names.get(span.parent_span_id, "")) for span in receiver.spans)


@tool(effect="none")
def in_thread() -> None:
    """Open a span."""
    tracer.start_span("query").end()


@tool(effect="none")
async def in_loop(turn: Turn) -> None:
    """Open a span."""
    await turn.call("in_thread", {})
    tracer.start_span("fetch").end()


@on("orders.*", session="first")
async def first(turn: Turn) -> None:
    await turn.send("ask", handler="child", reply_key="reply")
    await turn.wait("reply")
    turn.emit("packed")


@on("orders.*", session="beside")
async def beside() -> None:
    pass


@on("packed", session="last")
async def last(turn: Turn) -> None:
    turn.state.put("done", True)


@handler(name="child")
async def child(turn: Turn) -> None:
    await turn.call("in_loop", {})
    tracer.start_span("think").end()


@pytest.mark.parametrize("header", ["traceparent", "Traceparent", "ce-traceparent", None])
async def test_a_trace_is_followed_through_routing_children_waits_and_workers(receiver, tmp_path, header):
    config = {"url": f"sqlite:///{tmp_path}/state.db", "plugin": {"otel": receiver.settings}}
    async with (
        Kernel(config, plugins=[plugin(first, beside, last)]) as kernel,
        Kernel(config, plugins=[plugin(child, in_loop, in_thread, name="other")]),
    ):
        await kernel.emit("orders.placed", headers={header: TRACEPARENT} if header else {"traceparent": "00-no"})
        await until(lambda: kernel.get("done"))
        await kernel.idle()
    above = "caller" if header else ""
    assert tree(receiver) == sorted(
        [
            ("turn first", above),
            ("turn beside", above),
            ("turn child", "turn first"),
            ("turn last", "turn first" if header else ""),
            ("think", "turn child"),
            ("execute_tool in_loop", "turn child"),
            ("fetch", "execute_tool in_loop"),
            ("execute_tool in_thread", "execute_tool in_loop"),
            ("query", "execute_tool in_thread"),
        ],
    )
    traces = {span.trace_id.hex() for span in receiver.spans}
    assert traces == {TRACE} if header else len(traces) == 3


async def test_a_chat_request_and_a_webhook_are_followed(receiver, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", "a-secret-for-hooks")
    config = {"plugin": {"otel": receiver.settings}, "models": {"default": {"backend": "scripted", "model": "tiny"}}}
    async with kernel_with(beside, config=config) as kernel:
        route = Route(path="/hook", subject="orders", scheme="github", secret_env="HOOK_SECRET")
        signature = hmac.new(b"a-secret-for-hooks", b"{}", "sha256").hexdigest()
        signed = {"x-hub-signature-256": f"sha256={signature}", "x-github-event": "push", "x-github-delivery": "1"}
        async with client_of(Listener(kernel, [route], 1000, 10)) as client:
            (await client.post("/hook", content=b"{}", headers=signed)).raise_for_status()
        said = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hello"}]}
        async with client_of(asgi_app(kernel, lambda request: Caller("ann"))) as client:
            (await client.post("/ai-sdk/default", json={"id": "c", "messages": [said]})).raise_for_status()
        await kernel.idle()
    assert [name for name, above in tree(receiver) if above == "caller"] == [
        "invoke_agent default",
        "turn beside",
    ]


def client_of(app):
    transport = httpx2.ASGITransport(app)
    return httpx2.AsyncClient(transport=transport, base_url="http://app", headers={"traceparent": TRACEPARENT})


@pytest.mark.parametrize("name", ["traceparent", "ce_traceparent"])
def test_a_trace_passes_through_a_source_and_a_sink(name):
    cloud = {"ce_specversion": "1.0", "ce_id": "1", "ce_source": "shop", "ce_type": "placed"}
    section = SourceSection(url="redis://127.0.0.1", topic="orders", subject="orders.placed")
    arrival = arrival_of(BrokerMessage(b"{}", "1", cloud | {name: TRACEPARENT}), section, 0.0, "")
    assert _outgoing(arrival.event, "").attributes["traceparent"] == TRACEPARENT


@pytest.mark.parametrize(
    "value", ["", f"00-{'0' * 32}-{CALLER}-01", f"00-{TRACE}-{'0' * 16}-01", f"ff{TRACEPARENT[2:]}", f"{TRACEPARENT}-x"]
)
def test_a_traceparent_that_is_not_valid_is_passed_over(value):
    assert trace_headers({"traceparent": value, "tracestate": "a=1"}) == {}


@pytest.mark.parametrize(
    ("section", "named"),
    [
        ({"backend": "openai", "model": "m", "base_url": "https://api.groq.com/openai/v1"}, ("groq", "m")),
        ({"backend": "openai", "model": "m", "base_url": "https://a.openai.azure.com/v1"}, ("azure.ai.openai", "m")),
        ({"backend": "openai", "model": "a:b", "base_url": "http://127.0.0.1:1/v1"}, ("127.0.0.1", "a:b")),
        ({"backend": "pydantic-ai", "model": "bedrock:nova:0"}, ("aws.bedrock", "nova:0")),
    ],
)
async def test_the_provider_is_named_and_not_the_protocol(section, named):
    async with kernel_with(config={"models": {"default": section}}) as kernel:  # no call is made
        attributes = _model(kernel.mounts.tools["model:default"])
    assert (attributes["gen_ai.provider.name"], attributes["gen_ai.request.model"]) == named


async def test_a_long_turn_that_is_traced_still_stays_in_memory_while_it_waits(receiver):
    runs = []

    @handler(name="long")
    async def long(turn: Turn) -> None:
        runs.append(turn.id)
        for number in range(300):
            await turn.call("look", {"word": str(number)})
        await turn.wait("go")

    async with kernel_with(long, look, config={"plugin": {"otel": receiver.settings}}) as kernel:
        await kernel.run("long", id="m")
        await kernel.put("go", True)
        assert isinstance(await kernel.run("long", id="m", through_waits=True), Committed)
    assert len(runs) == 1


LEAKY = """
import logging
import os

from opentelemetry import trace

from quiesce import tool


@tool(effect="none")
def leak(note: str) -> None:
    "Put a secret in each part of a span, and in the log."
    key = os.environ["SHOP_KEY"]
    logging.getLogger("shop").error("with %s", key)
    print("printed", "twice\\nover")
    link = trace.Link(trace.get_current_span().get_span_context(), {"key": key})
    given = {"url": f"https://shop/?key={key}", "all": [key], key: 1, "db": "postgresql://a:hunter22@db"}
    try:
        with trace.get_tracer("shop").start_as_current_span(f"GET {key}", attributes=given, links=[link]):
            raise ValueError(key)
    except ValueError:
        pass
"""


@pytest.mark.parametrize("place", ["here", "isolated"])
async def test_a_tools_own_span_is_joined_and_holds_no_secret(receiver, tmp_path, monkeypatch, caplog, place):
    @handler(name="ask")
    async def ask(turn: Turn) -> None:
        await turn.call("leak", {"note": "open-sesame-1234 " + "open-sesame-1234" * 2000})

    monkeypatch.setenv("SHOP_KEY", "open-sesame-1234")
    caplog.set_level(logging.INFO, "quiesce")
    file = tmp_path / "shop.py"
    file.write_text(LEAKY)
    config = {"plugin": {"otel": receiver.settings | {"content": True}}, "secrets": {"shop": {"env": "SHOP_KEY"}}}
    isolated = {"isolated": {"shop": {"plugin": str(file), "env": ["SHOP_KEY"]}}}
    async with kernel_with(
        ask, config=config | (isolated if place == "isolated" else {"plugins": [str(file)]})
    ) as kernel:
        ending = await kernel.run("ask", session="s")
    assert ("GET [secret shop]", "execute_tool leak") in tree(receiver)
    [own] = [span for span in receiver.spans if span.name.startswith("GET")]
    assert (own.status.message, len(own.events), len(own.links)) == ("ValueError: [secret shop]", 1, 1)
    assert b"open-s" not in receiver.bodies and b"hunter22" not in receiver.bodies
    if place == "isolated":
        labels = {"session": "s", "turn": ending.turn, "handler": "ask"}
        assert sorted(
            (each.levelname, each.message) for each in caplog.records if vars(each).get("fields") == labels
        ) == [
            ("ERROR", 'plugin "shop": with [secret shop]'),
            ("INFO", 'plugin "shop": over'),
            ("INFO", 'plugin "shop": printed twice'),
        ]


async def test_a_lent_tools_span_is_joined_and_its_log_knows_the_turn(receiver, on_nats):
    @tool(effect="none")
    def lent() -> dict[str, str]:
        """Open a span."""
        tracer.start_span("query").end()
        return running_turn()

    @handler(name="ask")
    async def ask(turn: Turn) -> dict[str, str]:
        return await turn.call("lent", {})

    config = on_nats | {"plugin": {"otel": receiver.settings}}
    async with Kernel(config, plugins=[plugin(lent, name="other")]), Kernel(config, plugins=[plugin(ask)]) as kernel:
        await until(lambda: "lent" in kernel.mounts.tools)
        ending = await kernel.run("ask", session="s")
    assert ending.result == {"session": "s", "turn": ending.turn, "handler": "ask"}
    assert tree(receiver) == [("execute_tool lent", "turn ask"), ("query", "execute_tool lent"), ("turn ask", "")]
