"""W1's model as a Messages API on 127.0.0.1. It prints its port, and serves until its standard input closes.

It searches a request's bytes and never parses them, so that a long history costs it next to nothing.
`GET /counts` gives the requests, the last one's messages and its own CPU time, since it was last asked.
"""

import itertools
import json
import re
import sys
import threading
import time
from collections import Counter
from socketserver import StreamRequestHandler, ThreadingTCPServer

import workload

PROMPT = re.compile(rb'(?s).*:\s?"%b"' % workload.PROMPT.encode())  # greedy, so that it finds the last
RESULT = re.compile(rb'"(?:content|text)":\s?"(\d+)"')
STREAMED = re.compile(rb'"stream":\s?true')
USAGE = {"input_tokens": 10, "output_tokens": 5}

numbers = itertools.count()
counts = Counter()


def next_message(request):
    results = RESULT.findall(request, PROMPT.match(request).end())
    total, number = int(results[-1]) if results else 0, next(numbers)
    if total == workload.STEPS:
        block, stop = {"type": "text", "text": str(total)}, "end_turn"
    else:
        block = {"type": "tool_use", "id": f"toolu_{number}", "name": "add", "input": {"a": total, "b": 1}}
        stop = "tool_use"
    head = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": workload.MODEL, "usage": USAGE}
    return head | {"content": [block], "stop_reason": stop, "stop_sequence": None}


def as_stream(message):
    [block] = message["content"]
    if block["type"] == "text":
        start, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
    else:
        start, delta = block | {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    events = {
        "message_start": {"message": message | {"content": [], "stop_reason": None}},
        "content_block_start": {"index": 0, "content_block": start},
        "content_block_delta": {"index": 0, "delta": delta},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": message["stop_reason"]}, "usage": USAGE},
        "message_stop": {},
    }
    return "".join(f"event: {kind}\ndata: {json.dumps({'type': kind} | rest)}\n\n" for kind, rest in events.items())


class Handler(StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        while line := self.rfile.readline():
            started, length = time.thread_time(), 0
            while header := self.rfile.readline().strip().lower():
                if header.startswith(b"content-length:"):
                    length = int(header.partition(b":")[2])
            if line.startswith(b"GET /counts"):
                taken = json.dumps(counts)
                counts.clear()
                self.send("application/json", taken)
                continue
            request = self.rfile.read(length)
            message, streamed = next_message(request), STREAMED.search(request)
            answer = (
                ("text/event-stream", as_stream(message)) if streamed else ("application/json", json.dumps(message))
            )
            counts["messages"] = request.count(b'"role"')
            counts.update(model=1, cpu_ms=(time.thread_time() - started) * 1000)
            self.send(*answer)

    def send(self, kind, text):
        self.wfile.write(
            f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode()
        )


if __name__ == "__main__":
    server = ThreadingTCPServer(("127.0.0.1", 0), Handler)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_address[1], flush=True)
    sys.stdin.read()
