"""Replies that OpenAI's Responses API once streamed, served again on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

from tests.plugins.tools.rig import web_server
from tests.support import shared_data

MODEL, DUMMY_KEY = "gpt-4o", "dummy-key-for-loopback"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write(self.server.body.encode())

    def log_message(self, *_):
        pass


def _replies():
    """The shortest that end in text and call no function, with that text."""
    rows = map(json.loads, shared_data("recorded/streams.jsonl").read_text().splitlines())
    for body in sorted((row["body"] for row in rows if row["api"] == "responses"), key=len):
        events = [json.loads(line[5:]) for line in body.splitlines() if line.startswith("data: {")]
        text = "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")
        kinds = [item["type"] for item in events[-1].get("response", {}).get("output", ())]
        if text and kinds.count("message") == 1 and set(kinds) <= {"message", "reasoning", "web_search_call"}:
            yield body, text


@contextmanager
def serving_recorded_replies():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.requests, server.replies = f"http://127.0.0.1:{server.server_port}", [], [*_replies()][:3]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def serving_chat(respond, other=None):
    """Chat Completions. `respond(body)` always gives a stream, which is joined for a request that wants none.

    `other(request)` answers any other path.
    """

    def serve(request):
        if other and request.path != "/chat/completions":
            return other(request)
        status, headers, body = respond(request.json)
        return (status, headers, body) if status != 200 or request.json.get("stream") else (200, {}, _joined(body))

    with web_server(serve) as url:
        yield url


def http_client():
    """For loopback. A default client spends 40 ms on reading certificates."""
    return httpx2.AsyncClient(verify=False, trust_env=False)


def openai_client(url):
    from openai import AsyncOpenAI

    return AsyncOpenAI(base_url=url, api_key=DUMMY_KEY, max_retries=0, http_client=http_client())


def _joined(stream):
    chunks = [json.loads(line[5:]) for line in stream.splitlines() if line.startswith("data: {")]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    message = {"role": "assistant", "content": "".join(each["delta"].get("content", "") for each in choices)}
    if calls := [call for each in choices for call in each["delta"].get("tool_calls", ())]:
        message["tool_calls"] = calls
    choice = {"index": 0, "message": message, "finish_reason": choices[-1]["finish_reason"]}
    return chunks[-1] | {"object": "chat.completion", "choices": [choice]}
