"""A stand-in for the Messages API, on loopback. It refuses the requests that the API is known to refuse.

    with AnthropicServer() as server:
        server.queue(reply(tool_use("add", {"a": 1})), reply("It is 1."))    # or: server.respond = lambda body: ...
        config = {"models": {"default": server.settings()}}                  # with ENV in the environment

It runs in threads, so it serves other processes too. Leaving the block fails if it had to refuse a request.
"""

import base64
import itertools
import json
import re
import threading
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "dummy-key-for-loopback"
ENV = {"ANTHROPIC_API_KEY": KEY}
HANG_UP = object()  # among a stream's events: drop the connection. A threading.Event there pauses until it is set.

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_THINKING = ("thinking", "redacted_thinking")
_PARAMETERS = {"model", "messages", "system", "tools", "thinking", "output_config", "cache_control"}
_IMAGE_STARTS = {"image/png": b"\x89PNG", "image/jpeg": b"\xff\xd8", "image/gif": b"GIF8", "image/webp": b"RIFF"}
_ids = itertools.count(1)


@dataclass
class Response:
    """An answer that is not a stream."""

    status: int
    body: object
    headers: dict = field(default_factory=dict)


def error_event(kind, message="it failed", **details):
    return {"type": "error", "error": {"type": kind, "message": message, **({"details": details} if details else {})}}


def error(status, kind, message="it failed", headers=None, **details):
    return Response(status, error_event(kind, message, **details), headers or {})


def tool_use(name, input=None, id=None):
    """An `input` that is text is streamed as it is, valid or not."""
    return {
        "type": "tool_use",
        "id": id or f"toolu_{next(_ids)}",
        "name": name,
        "input": {} if input is None else input,
    }


def thinking(text):
    return {"type": "thinking", "thinking": text, "signature": _sign(text)}


def reply(*blocks, stop=None, **usage):
    """The events of a whole stream, as a list that a test can cut or change. A block may be plain text."""
    blocks = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
    stop = stop or ("tool_use" if any(block["type"] == "tool_use" for block in blocks) else "end_turn")
    usage = {"input_tokens": 10, "output_tokens": 5, **usage}
    message = {"id": f"msg_{next(_ids)}", "type": "message", "role": "assistant", "model": "test", "content": []}
    events = [{"type": "message_start", "message": {**message, "usage": {**usage, "output_tokens": 1}}}]
    for index, block in enumerate(blocks):
        start, deltas = _split(block)
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    end = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": usage["output_tokens"]}}
    return [*events, end, {"type": "message_stop"}]


def _sign(text):
    return base64.b64encode(f"signed {text}".encode()).decode()


def _split(block):
    def halves(kind, name, whole):
        return [{"type": kind, name: half} for half in (whole[: len(whole) // 2], whole[len(whole) // 2 :])]

    if block["type"] == "text":
        return {**block, "text": ""}, halves("text_delta", "text", block["text"])
    if block["type"] == "thinking":
        signature = {"type": "signature_delta", "signature": block["signature"]}
        deltas = [*halves("thinking_delta", "thinking", block["thinking"]), signature]
        return {**block, "thinking": "", "signature": ""}, deltas
    if "input" in block:
        written = block["input"] if isinstance(block["input"], str) else json.dumps(block["input"])
        return {**block, "input": {}}, halves("input_json_delta", "partial_json", written)
    return block, []


def problems(body, *, counting=False):
    """Each reason why the API would refuse a request."""
    for key in body.keys() - _PARAMETERS - (set() if counting else {"max_tokens", "stream"}):
        yield f"{key}: not a parameter"
    for key in ["model", "messages", *([] if counting else ["max_tokens"])]:
        if not body.get(key):
            yield f"{key}: required"
    for at, block in enumerate(_blocks(body.get("system", []))):
        yield from _block_problems(block, f"system.{at}", ["text"])
    yield from _tool_problems(body.get("tools", []))
    yield from _conversation_problems(body.get("messages", []))
    yield from _budget_problems(body)
    if output := body.get("output_config", {}).get("format"):
        yield from _output_problems(output["schema"], output["schema"], ())
    if json.dumps(body).count('"cache_control": {') > 4:
        yield "cache_control: at most 4 breakpoints"


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _tool_problems(tools):
    for at, tool in enumerate(tools):
        if not _NAME.fullmatch(tool["name"]) or tool["name"] in [other["name"] for other in tools[:at]]:
            yield f"tools.{at}.name: invalid or repeated"
        if tool["input_schema"].get("type") != "object" or tool["input_schema"].keys() & {"oneOf", "anyOf", "allOf"}:
            yield f"tools.{at}.input_schema: the root must be a plain object"
        if not all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key) for key in tool["input_schema"].get("properties", ())):
            yield f"tools.{at}.input_schema.properties: a key is invalid"


def _conversation_problems(messages):
    if messages and messages[0]["role"] != "user":
        yield "messages.0: the first message must be the user's"
    seen, waiting = set(), []
    for at, message in enumerate(messages):
        blocks, is_user = _blocks(message["content"]), message["role"] == "user"
        if not blocks:
            yield f"messages.{at}: empty content"
            continue
        allowed = ["text", "image", "tool_result"] if is_user else ["text", "tool_use", *_THINKING]
        for index, block in enumerate(blocks):
            yield from _block_problems(block, f"messages.{at}.content.{index}", allowed)
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        if sorted(results) != sorted(waiting) or any(b["type"] != "tool_result" for b in blocks[: len(results)]):
            yield f"messages.{at}: must start with one result for each of {waiting}, and has {results}"
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        for id in waiting:
            if id in seen or not _NAME.fullmatch(id):
                yield f"messages.{at}: the call id {id!r} is invalid or repeated"
            seen.add(id)
        if blocks[-1]["type"] in _THINKING:
            yield f"messages.{at}: cannot end in thinking"
        if at == len(messages) - 1 and not is_user and blocks[-1].get("text", "")[-1:].isspace():
            yield f"messages.{at}: a final assistant message cannot end in white space"
    if waiting:
        yield f"messages: no results for {waiting}"


def _block_problems(block, where, allowed):
    kind = block["type"]
    if kind not in allowed and kind in ("text", "image", "tool_use", "tool_result", *_THINKING):
        yield f"{where}: a {kind} block is not allowed here"
    elif kind == "text" and not block["text"].strip():
        yield f"{where}: blank text"
    elif kind == "thinking" and block != thinking(block["thinking"]):
        yield f"{where}: invalid signature in thinking block"
    elif kind == "tool_use" and not (isinstance(block["input"], dict) and _NAME.fullmatch(block["name"])):
        yield f"{where}: invalid name or input"
    elif kind == "image" and not _is_image(block["source"]):
        yield f"{where}.image.source: not an image of its media type"
    elif kind == "tool_result":
        if block.get("is_error") and not block.get("content"):
            yield f"{where}: an error needs content"
        for at, inner in enumerate(_blocks(block.get("content") or [])):
            kinds = ["text"] if block.get("is_error") else ["text", "image"]
            yield from _block_problems(inner, f"{where}.content.{at}", kinds)


def _is_image(source):
    if source["type"] == "url":
        return source["url"].startswith(("http://", "https://"))
    try:
        return base64.b64decode(source["data"], validate=True).startswith(_IMAGE_STARTS[source["media_type"]])
    except (KeyError, ValueError):
        return False


def _budget_problems(body):
    if body.get("thinking", {}).get("type") != "enabled":
        return
    if not 1024 <= body["thinking"]["budget_tokens"] < body.get("max_tokens", float("inf")):
        yield "thinking.budget_tokens: out of range"
    starts = [(message["role"], _blocks(message["content"])[0]["type"]) for message in body["messages"]]
    prompt = max(at for at, (role, kind) in enumerate(starts) if role == "user" and kind != "tool_result")
    if starts[prompt + 1 :] and starts[prompt + 1][1] not in _THINKING:
        yield f"messages.{prompt + 1}: with a thinking budget, the assistant's turn must start with thinking"


def _output_problems(schema, root, within):
    if reference := schema.get("$ref"):
        if reference in within:
            yield "output_config.format: recursive schema"
        else:
            yield from _output_problems(root["$defs"][reference.rpartition("/")[2]], root, (*within, reference))
    if schema.get("type") == "object" and schema.get("additionalProperties") is not False:
        yield "output_config.format: additionalProperties must be false"
    for key in schema.keys() & {"minimum", "maximum", "minLength", "maxLength", "maxItems", "oneOf", "prefixItems"}:
        yield f"output_config.format: {key} is not supported"
    for inner in [*schema.get("properties", {}).values(), *schema.get("anyOf", []), schema.get("items")]:
        yield from _output_problems(inner, root, within) if inner else ()


class AnthropicServer:
    """`requests` are the bodies that it accepted, in order, and `refused` the reasons that it gave for the others."""

    def __init__(self, respond=None):
        self.respond = respond  # takes a body, and answers once the queue is empty
        self.requests, self.counted, self.refused, self.headers = [], [], [], []
        self._queue = deque()
        self._http = Http(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self._closing = threading.Event()
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, kind, *_):
        self._closing.set()
        self._http.shutdown()
        self._http.server_close()
        assert kind or not self.refused, self.refused

    def settings(self, **more):
        return {"backend": "anthropic", "base_url": self.url, **more}

    def queue(self, *answers):
        self._queue.extend(answers)

    def _answer(self, path, headers, body):
        self.headers.append(headers)
        if KEY not in (headers.get("x-api-key"), headers.get("authorization", "").removeprefix("Bearer ")):
            return error(401, "authentication_error", f"invalid key: {headers.get('authorization')}")
        counting = path == "/v1/messages/count_tokens"
        if not counting and path != "/v1/messages":
            return error(404, "not_found_error", "no such path")
        if problem := next(problems(body, counting=counting), None):
            self.refused.append(problem)
            return error(400, "invalid_request_error", problem)
        if counting:
            self.counted.append(body)
            return Response(200, {"input_tokens": len(json.dumps(body)) // 4})
        self.requests.append(body)
        if self._queue:
            return self._queue.popleft()
        return self.respond(body) if self.respond else error(400, "invalid_request_error", "no reply is queued")


class Http(ThreadingHTTPServer):
    request_queue_size = 256


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        try:
            super().handle()
        except ConnectionError:  # the client was cancelled or killed
            self.close_connection = True


class _Handler(QuietHandler):
    def do_POST(self):
        data = self.rfile.read(length := int(self.headers["content-length"]))
        if len(data) < length:
            raise ConnectionResetError
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = self.server.owner._answer(self.path, headers, json.loads(data))
        if isinstance(answer, Response):
            payload = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
            self._begin(answer.status, {"content-type": "application/json", **answer.headers})
            self._chunk(payload)
        else:
            self._begin(200, {"content-type": "text/event-stream"})
            for event in answer:
                self._send_event(event)
        self.wfile.write(b"0\r\n\r\n")

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in {"transfer-encoding": "chunked", "request-id": "req_test", **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_event(self, event):
        if event is HANG_UP:
            raise ConnectionResetError
        if isinstance(event, threading.Event):
            while not event.wait(0.05):
                if self.server.owner._closing.is_set():
                    raise ConnectionResetError
        elif isinstance(event, bytes):
            self._chunk(event)
        else:
            self._chunk(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def _chunk(self, data):
        if data:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
