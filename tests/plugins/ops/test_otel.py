"""Traces and metrics, as a receiver on loopback gets them."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from quiesce import Committed, Kernel, QuiesceError, Turn, handler, tool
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
