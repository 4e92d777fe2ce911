"""What is counted of the HTTP exchanges in a hosted agent's turn. No request here leaves its mock transport."""

import gzip
import json
import pickle
import subprocess
import sys

import httpx
import httpx2
import pytest

from quiesce.adapters._overhearing import Hearing, overhear_http_clients, overhearing

CHAT = "http://model.test/chat/completions"
CLAUDE = "http://model.test/v1/messages"
GEMINI = "http://model.test/models/new:generateContent"
RESPONSES = "http://model.test/responses"
EMBEDDINGS = "http://model.test/embeddings"
ASKED = {"model": "new", "messages": [{"role": "user", "content": "why"}]}
USAGE = {"prompt_tokens": 900, "completion_tokens": 100}
TEXT = "word" * 100


@pytest.fixture(params=[httpx, httpx2], ids=["httpx", "httpx2"])
def package(request):
    overhear_http_clients()
    return request.param


class Counts(list):
    def hearing(self):
        return overhearing(Hearing(self.append))

    @property
    def tokens(self):
        return [(each.usage["input_tokens"], each.usage["output_tokens"]) for each in self]


@pytest.fixture
def counts():
    return Counts()


def answering(package, *replies):
    replies = iter(replies)
    transport = package.MockTransport(lambda request: package.Response(200, content=json.dumps(next(replies))))
    return package.Client(transport=transport)


def streaming(package, chunks, **headers):
    async def body():
        for chunk in chunks:
            yield chunk

    transport = package.MockTransport(lambda request: package.Response(200, headers=headers, content=body()))
    return package.AsyncClient(transport=transport)


def events(*values):
    return [f"data: {json.dumps(value)}\n\n".encode() for value in values]


@pytest.mark.parametrize(
    ("url", "reply"),
    [
        (CHAT, {"usage": USAGE}),
        (CHAT, {"usage": USAGE, "choices": [{"message": {"content": "half \ud83d"}}]}),
        (CHAT, {"usage": {"prompt_tokens": 900, "completion_tokens": 1, "total_tokens": 1000}}),
        (CHAT, {"usage": USAGE | {"total_tokens": "many", "prompt_tokens_details": {"cached_tokens": -5}}}),
        (RESPONSES, {"usage": {"input_tokens": 900, "output_tokens": 100}}),
        (CLAUDE, {"usage": {"input_tokens": 900, "output_tokens": 100}}),
        ("http://model.test/models/new:rawPredict", {"usage": USAGE}),
        (GEMINI, {"usageMetadata": {"promptTokenCount": 900, "candidatesTokenCount": 1, "thoughtsTokenCount": 99}}),
        (GEMINI, [{}, {"usageMetadata": {"promptTokenCount": 900, "candidatesTokenCount": 100}}]),
    ],
)
def test_the_provider_s_count_is_taken_for_a_model_that_no_price_list_has(package, counts, url, reply):
    with counts.hearing():
        assert answering(package, reply).post(url, json=ASKED).json() == reply
    assert counts.tokens == [(900, 100)] and counts[0].model == "new"


def test_embeddings_with_only_a_total_are_input(package, counts):
    with counts.hearing():
        answering(package, {"usage": {"total_tokens": 9}}).post(EMBEDDINGS, json={"model": "new", "input": "why"})
    assert counts.tokens == [(9, 0)]


@pytest.mark.parametrize(
    ("url", "key", "reply", "output"),
    [
        (CHAT, "prompt", {"choices": [{"text": TEXT}]}, 100),
        (CLAUDE, "messages", {"content": [{"type": "text", "text": TEXT}]}, 100),
        (RESPONSES, "input", {"output": [{"content": [{"text": TEXT}]}]}, 100),
        (GEMINI, "contents", {"candidates": [{"content": {"parts": [{"text": TEXT}]}}]}, 100),
        (EMBEDDINGS, "input", {"data": [{"embedding": [0.5]}]}, 0),
    ],
)
def test_a_reply_with_no_count_is_estimated(package, counts, url, key, reply, output):
    with counts.hearing():
        answering(package, reply).post(url, json={"model": "new", key: TEXT})
    assert counts.tokens == [(101, output)]


def test_a_request_with_no_prompt_is_not_counted(package, counts):
    with counts.hearing():
        answering(package, {"choices": [{"text": "red"}]}).post(CHAT, json={"model": "bicycle"})
    assert not counts


def test_a_model_is_priced_by_the_provider_at_its_address(package, counts):
    with counts.hearing():
        for url in ("https://api.deepseek.com/chat/completions", CHAT):
            answering(package, {"usage": USAGE}).post(url, json=ASKED | {"model": "deepseek-chat"})
    assert [each.provider for each in counts] == ["deepseek", "openai"]


def test_a_response_in_the_background_is_counted_once_when_it_is_complete(package, counts):
    queued = {"id": "r1", "model": "new", "status": "queued", "output": [], "usage": None}
    complete = queued | {"status": "completed", "usage": {"input_tokens": 900, "output_tokens": 100}}
    client = answering(package, queued, queued, complete, complete, complete)
    with counts.hearing():
        with counts.hearing():
            client.post(RESPONSES, json={"model": "new", "input": "why", "background": True})
        for name in ("r1", "r1", "r1", "of-another-turn"):
            client.get(f"{RESPONSES}/{name}")
    assert counts.tokens == [(900, 100)]


@pytest.mark.parametrize("way", ["aiter_raw", "aiter_bytes", "aiter_lines"])
async def test_a_compressed_stream_is_counted_however_it_is_read(package, counts, way):
    packed = gzip.compress(b"".join(events({"choices": []}, {"usage": USAGE})))
    client = streaming(package, [packed[:20], packed[20:]], **{"content-encoding": "gzip"})

    async def read():
        async with client.stream("POST", CHAT, json=ASKED) as response:
            chunks = [chunk async for chunk in getattr(response, way)()]
        assert response.elapsed.days == 0
        assert pickle.loads(pickle.dumps(response)).status_code == 200
        return chunks

    alone = await read()
    with counts.hearing():
        assert await read() == alone
    assert counts.tokens == [(900, 100)]


async def test_a_stream_is_counted_as_soon_as_it_is_closed(package, counts):
    client = streaming(package, events({"usage": USAGE}, "the end"))
    with counts.hearing():
        async with client.stream("POST", CHAT, json=ASKED) as response:
            chunks = response.aiter_bytes()
            await anext(chunks)
        assert counts.tokens == [(900, 100)]
        await chunks.aclose()
    assert len(counts) == 1


def test_a_response_that_a_hook_has_closed_unread_is_returned(package, counts):
    transport = package.MockTransport(lambda request: package.Response(200, content=iter([b"{}"])))
    client = package.Client(transport=transport, event_hooks={"response": [lambda response: response.close()]})
    with counts.hearing(), client.stream("POST", CHAT, json=ASKED) as response:
        assert response.status_code == 200


def test_a_request_that_a_transport_passes_on_is_counted_once_and_a_hook_s_own_too(package, counts):
    inner = answering(package, *[{"usage": USAGE}] * 2)

    def moderate(request):
        inner.post(CHAT, json=ASKED | {"messages": ["is it rude?"]})

    client = package.Client(transport=package.MockTransport(inner.send), event_hooks={"request": [moderate]})
    with counts.hearing():
        client.post(CHAT, json=ASKED)
    assert counts.tokens == [(900, 100)] * 2


def test_a_request_is_counted_once_where_httpx_is_an_alias_of_httpx2():
    program = f"""
import httpx2
httpx2.alias_httpx()
from quiesce.adapters._overhearing import Hearing, overhear_http_clients, overhearing
overhear_http_clients()
transport = httpx2.MockTransport(lambda request: httpx2.Response(200, json={{"usage": {USAGE}}}))
with overhearing(Hearing(print)):
    httpx2.Client(transport=transport).post({CHAT!r}, json={ASKED})
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).count("Billed") == 1
