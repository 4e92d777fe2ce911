"""A stand-in for Anthropic's and OpenAI's batches, on loopback, which keeps the bill. It answers live requests too.

`answer(heard)` gets the conversation as `dialects` reads it, and returns blocks, an `Error` or `EXPIRED`.
`at[POINT]` is called once, with the request's key, at that point. It may return a status, or `HANG_UP`.
"""

import email
import itertools
import json
import re
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from quiesce.contracts.messages import Text
from tests.plugins.models import anthropic_server, dialects

APIS = ("anthropic", "chat", "responses")
POINTS = ("preparing", "submitting", "submitted", "polling", "collecting", "discarding")
EXPIRED = object()
HANG_UP = object()
_PAGE = 2  # so that a list has several


class Error(NamedTuple):
    status: int
    kind: str
    message: str = "it failed"


@dataclass
class Batch:
    id: str
    requests: dict  # each body, by its custom id
    file: str = ""
    made: float = field(default_factory=time.time)
    results: dict | None = None
    is_cancelled: bool = False
    is_deleted: bool = False
    never_ends: bool = False
    failure: str | None = None


def said_back(heard):
    return [Text(f"re: {heard[-1][1]}")]


class BatchServer:
    def __init__(self, api, answer=said_back):
        self.api = api
        self.answer = answer
        self.is_held = False  # batches do not end until they are cancelled
        self.finishes_on_cancel = False
        self.failures = []  # the codes with which OpenAI's next batches fail
        self.at = {}
        self.damage = lambda lines: lines  # what a download makes of a file's lines
        self.batches = []
        self.files = {}
        self.paid = []  # the last thing said in each request that a batch has answered
        self.live = []
        self._ids = itertools.count(1)
        self._lock = threading.RLock()
        self._http = anthropic_server.Http(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def section(self, batch=None, **more):
        section = {"model": "m", "api_key_env": dialects.KEY_VARIABLE, "price": {"input": 1000, "output": 2000}}
        section["batch"] = {"gather": 0.05, "poll": 0.05, **(batch or {})}
        if self.api == "anthropic":
            return section | {"backend": "anthropic", "base_url": self.url} | more
        return section | {"backend": "openai", "api": self.api, "base_url": f"{self.url}/v1"} | more

    def as_toml(self, batch=None):
        def written(value):
            if isinstance(value, dict):
                return "{ " + ", ".join(f"{key} = {each}" for key, each in value.items()) + " }"
            return json.dumps(value)

        return "".join(f"{key} = {written(value)}\n" for key, value in self.section(batch).items())

    def add_a_strangers_batch(self, size):
        body = {"messages": [{"role": "user", "content": [{"type": "text", "text": "a stranger's"}]}]}
        self.batches.append(Batch(f"batch_{next(self._ids)}", {f"theirs-{n}": body for n in range(size)}))

    @property
    def is_clean(self):
        """It keeps no request and no reply."""
        return all(batch.is_deleted for batch in self.batches) if self.api == "anthropic" else not self.files

    def heard(self, body):
        return [*getattr(dialects, f"{self.api}_heard")(body)]

    def serve(self, method, path, query, headers, data):
        key = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
        point = self._point(method, path)
        with self._lock:
            answer = self._meet(point, key) or self._route(method, path, query, headers, data)
            if point == "submitting" and answer is not HANG_UP and answer[0] == 200:
                return self._meet("submitted", key) or answer
            return answer

    def _meet(self, point, key):
        instead = self.at.pop(point)(key) if point in self.at else None
        return self._refusal(instead) if isinstance(instead, Error) else instead

    def _point(self, method, path):
        if method == "DELETE":
            return "discarding"
        if path.endswith(("/results", "/content")):
            return "collecting"
        if path.endswith("/batches"):
            return "submitting" if method == "POST" else "preparing" if self.api == "anthropic" else None
        if path.endswith("/files"):
            return "preparing"
        return "polling" if method == "GET" else None

    def _route(self, method, path, query, headers, data):
        match method, path.removeprefix("/v1/").replace("messages/batches", "batches").split("/"):
            case "POST", ["messages"] | ["chat", "completions"] | ["responses"]:
                return self._live(json.loads(data))
            case "POST", ["files"]:
                return self._upload(headers["content-type"], data)
            case "GET", ["files", id, "content"] if id in self.files:
                return 200, self._downloaded(self.files[id])
            case "DELETE", ["files", id] if id in self.files:
                del self.files[id]
                return 200, {"id": id, "deleted": True}
            case "POST", ["batches"]:
                return self._create(json.loads(data))
            case "GET", ["batches"]:
                return self._list(query)
            case _, ["batches", id, *verb] if found := [b for b in self.batches if b.id == id and not b.is_deleted]:
                return self._on_batch(method, found[0], verb)
        return self._refusal(Error(404, "not_found_error"))

    def _downloaded(self, file):
        return b"".join(self.damage(file.splitlines(keepends=True)))

    def _live(self, body):
        heard = self.heard(body)
        self.live.append(heard[-1][1])
        said = self.answer(heard)
        if isinstance(said, Error):
            return self._refusal(said)
        status, headers, stream = getattr(dialects, f"{self.api}_answer")(said_back(heard) if said is EXPIRED else said)
        return status, anthropic_server.Response(status, stream.encode(), headers)

    def _refusal(self, error):
        return error.status, {"type": "error", "error": {"type": error.kind, "message": error.message}}

    def _upload(self, kind, data):
        form = email.message_from_bytes(f"content-type: {kind}\r\n\r\n".encode() + data)
        parts = {part.get_param("name", header="content-disposition"): part for part in form.get_payload()}
        assert parts["purpose"].get_payload() == "batch" and parts["file"].get_filename().endswith(".jsonl")
        id = f"file_{next(self._ids)}"
        self.files[id] = parts["file"].get_payload(decode=True)
        return 200, {"id": id, "object": "file", "created_at": int(time.time())}

    def _create(self, body):
        if self.api == "anthropic":
            pairs = [(line["custom_id"], line["params"]) for line in body["requests"]]
            assert not [problem for _, params in pairs for problem in anthropic_server.problems(params)]
        elif body["input_file_id"] not in self.files:
            return self._refusal(Error(400, "invalid_request_error", "no such file"))
        else:
            lines = [*map(json.loads, self.files[body["input_file_id"]].splitlines())]
            endpoint = {"chat": "/v1/chat/completions", "responses": "/v1/responses"}[self.api]
            assert {line["url"] for line in lines} == {body["endpoint"]} == {endpoint}
            pairs = [(line["custom_id"], line["body"]) for line in lines]
        assert len(dict(pairs)) == len(pairs) and all(re.fullmatch(r"[\w-]{1,64}", id) for id, _ in pairs)
        assert not any(request.keys() & {"stream", "stream_options"} for _, request in pairs)
        batch = Batch(f"batch_{next(self._ids)}", dict(pairs), body.get("input_file_id", ""))
        if self.failures:
            batch.failure = self.failures.pop(0)
            batch.results = {}
        self.batches.append(batch)
        return 200, self._shown(batch)

    def _list(self, query):
        batches = [batch for batch in reversed(self.batches) if not batch.is_deleted]
        after = query.get("after") or query.get("after_id")
        if after:
            batches = [batch for batch in batches if int(batch.id[6:]) < int(after[0][6:])]
        page = batches[: min(int(query["limit"][0]), _PAGE)]
        for batch in page:
            self._advance(batch)
        last = page[-1].id if page else None
        return 200, {"data": [*map(self._shown, page)], "has_more": len(batches) > len(page), "last_id": last}

    def _on_batch(self, method, batch, verb):
        if verb == ["results"]:
            return 200, self._downloaded(self._lines(batch, batch.results))
        if verb == ["cancel"]:
            batch.is_cancelled = True
        elif method == "DELETE":
            assert batch.results is not None
            batch.is_deleted = True
        else:
            self._advance(batch)
        return 200, self._shown(batch)

    def _advance(self, batch):
        if batch.results is not None or batch.never_ends or (self.is_held and not batch.is_cancelled):
            return
        batch.results = {}
        for id, body in reversed(batch.requests.items()):
            is_run = self.finishes_on_cancel or not batch.is_cancelled
            batch.results[id] = self.answer(self.heard(body)) if is_run else EXPIRED
            if isinstance(batch.results[id], list):
                self.paid.append(self.heard(body)[-1][1])
        if self.api != "anthropic":
            good = {id: said for id, said in batch.results.items() if isinstance(said, list)}
            bad = {id: said for id, said in batch.results.items() if id not in good}
            for name, results in (("output", good), ("error", bad)):
                if results:
                    self.files[f"{name}_{batch.id}"] = self._lines(batch, results)

    def _shown(self, batch):
        has_ended = batch.results is not None
        if self.api == "anthropic":
            counts = dict.fromkeys(["processing", "succeeded", "errored", "canceled", "expired"], 0)
            return {
                "id": batch.id,
                "created_at": datetime.fromtimestamp(batch.made, UTC).isoformat(),
                "processing_status": "ended" if has_ended else "in_progress",
                "request_counts": counts | {"succeeded" if has_ended else "processing": len(batch.requests)},
                "results_url": f"{self.url}/v1/messages/batches/{batch.id}/results" if has_ended else None,
            }
        shown = {"id": batch.id, "created_at": int(batch.made), "input_file_id": batch.file}
        shown["status"] = "failed" if batch.failure else "completed" if has_ended else "in_progress"
        if batch.failure:
            shown["errors"] = {"data": [{"code": batch.failure, "message": "the batch is refused"}]}
        files = {f"{name}_file_id": f"{name}_{batch.id}" for name in ("output", "error")}
        return shown | {name: id for name, id in files.items() if id in self.files}

    def _lines(self, batch, results):
        line = self._anthropic_line if self.api == "anthropic" else self._openai_line
        lines = [json.dumps({"custom_id": id, **line(said)}, ensure_ascii=False) for id, said in results.items()]
        return "".join(f"{each}\n" for each in lines).encode()

    def _anthropic_line(self, said):
        if said is EXPIRED:
            return {"result": {"type": "expired"}}
        if isinstance(said, Error):
            return {"result": {"type": "errored", "error": self._refusal(said)[1]}}
        content = [
            {"type": "text", "text": block.text}
            if isinstance(block, Text)
            else block
            if isinstance(block, dict)
            else anthropic_server.tool_use(block.name, block.arguments, block.id)
            for block in said
        ]
        stop = "tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn"
        message = {"type": "message", "role": "assistant", "content": content, "stop_reason": stop}
        return {"result": {"type": "succeeded", "message": message | {"usage": _usage("input", "output")}}}

    def _openai_line(self, said):
        if said is EXPIRED:
            return {"response": None, "error": {"code": "batch_expired", "message": "it was not run"}}
        if isinstance(said, Error):
            return {"response": {"status_code": said.status, "body": self._refusal(said)[1]}, "error": None}
        if self.api == "responses":
            output = [dialects.responses_item(block, at) for at, block in enumerate(said)]
            body = {"status": "completed", "output": output, "usage": _usage("input", "output")}
        else:
            calls = [
                {"id": block.id, "function": {"name": block.name, "arguments": json.dumps(block.arguments)}}
                for block in said
                if not isinstance(block, Text)
            ]
            text = "".join(block.text for block in said if isinstance(block, Text))
            message = {"role": "assistant", "content": text or None, "tool_calls": calls or None}
            choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
            body = {"choices": [choice], "usage": _usage("prompt", "completion")}
        return {"response": {"status_code": 200, "body": body}, "error": None}


def _usage(taken, given):
    return {f"{taken}_tokens": 10, f"{given}_tokens": 5}


class _Handler(anthropic_server.QuietHandler):
    def _serve(self):
        length = int(self.headers.get("content-length", 0))
        data = self.rfile.read(length)
        if len(data) < length:
            raise ConnectionResetError
        url = urlsplit(self.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = self.server.owner.serve(self.command, url.path, parse_qs(url.query), headers, data)
        if answer is HANG_UP:
            raise ConnectionResetError
        status, body = answer
        if isinstance(body, dict):
            body = anthropic_server.Response(status, json.dumps(body).encode(), {"content-type": "application/json"})
        elif isinstance(body, bytes):
            body = anthropic_server.Response(status, body, {"content-type": "application/binary"})
        self.send_response(status)
        for name, value in {**body.headers, "content-length": len(body.body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.body)

    do_GET = do_POST = do_DELETE = _serve
