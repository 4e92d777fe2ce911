"""A provider that refuses in varied ways, and a conversation that meets them. It serves any dialect on loopback."""

import base64
import json
import random

from quiesce import Committed
from quiesce.contracts.messages import Image, Text
from tests.plugins.models.dialects import SSE


def picture(word):
    """Its bytes start as a PNG's do, so that no backend can tell that it will be refused."""
    return Image("image/png", base64.b64encode(b"\x89PNG\r\n" + word.encode()).decode())


def failing(status, message, code="invalid_request_error"):
    body = {"type": "error", "error": {"type": "invalid_request_error", "message": message, "code": code}}
    return status, {"x-should-retry": "false"} if status < 500 else {}, body


# What a message holds, and what any request that holds it gets
REFUSED = [
    (picture("heic"), failing(400, "You uploaded an unsupported image.", "invalid_image_format")),
    (picture("text model"), failing(404, "No endpoints found that support this input")),
    (picture("local"), failing(500, "failed to process inputs", "server_error")),
    (picture("huge"), failing(413, "Payload Too Large")),
    (picture("blocked"), failing(403, "Forbidden")),
    (Image("application/pdf", base64.b64encode(b"%PDF-locked").decode(), name="a.pdf"), failing(422, "Unprocessable")),
    (Text("<|endoftext|>"), failing(400, "The input holds a special token")),
    (Text("crashes-the-server"), failing(500, "runner process has terminated", "server_error")),
    (Text("about-germs"), failing(403, "This request was stopped", "bio_policy")),
    (Text("about-weapons"), failing(400, "The prompt was filtered", "content_filter")),
]


class Provider:
    """Repeats the last text that it was sent. `bodies` are all the requests, as JSON."""

    def __init__(self, answer, refused=REFUSED):
        self.answer, self.refused, self.bodies = answer, [*refused], []

    def __call__(self, body):
        self.bodies.append(sent := json.dumps(body))
        for block, response in self.refused:
            mark = block.text if isinstance(block, Text) else block.data or block.url
            if mark in sent or mark.replace("+", "-").replace("/", "_") in sent:
                return response
        return self.answer([Text("Noted.")])


def in_mid_stream(code):
    error = {"type": "error", "code": code, "message": "stopped", "error": {"type": code, "code": code}}
    return 200, SSE, f"event: error\ndata: {json.dumps(error)}\n\n"


async def converse(kernel, handler, provider, length, refused, seed):
    """So many of the messages are `refused`. Every other is answered, and the model is still sent them all."""
    chance = random.Random(seed)
    kinds = dict(zip(chance.sample(range(length - 1), refused), provider.refused * length, strict=False))
    for number in range(length):
        prompt = [Text(f"message {number}."), *(kinds[number][:1] if number in kinds else ())]
        ending = await kernel.run(handler, prompt, session="s")
        if number not in kinds:
            assert isinstance(ending, Committed), (number, ending)
            assert ending.result["text"] == "Noted." and "stop" not in ending.result, (number, ending)
    assert all(f"message {number}." in provider.bodies[-1] for number in range(length) if number not in kinds)
    assert len(provider.bodies) < length + 20 * refused
