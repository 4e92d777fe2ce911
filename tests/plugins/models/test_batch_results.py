"""Results that are damaged, short or repeated. What is paid for and can be read is never asked for again."""

import asyncio
import json

import pytest

from tests.plugins.models.batch_server import Error
from tests.plugins.models.test_batches import each_api, each_provider, result, running, server  # noqa: F401

JUNK = [b"\r\n", b"<html>\n", b"[]\n", b"{}\n", b'{"custom_id": 7}\n', b"\xff\xfe\n", b"[" * 5000 + b"\n"]


async def ask_three(server):  # noqa: F811
    async with running(server, batch={"gather": 0.3}, worker={"lease": 0.5}) as kernel:
        return await asyncio.gather(*(result(kernel, each) for each in "abc"))


@each_provider
@pytest.mark.parametrize("how", ["junk", "short", "cut", "twice", "error first"])
async def test_damage_costs_nothing(server, how):  # noqa: F811
    downloads = []

    def damage(lines):
        downloads.append(lines)
        line = server._anthropic_line if server.api == "anthropic" else server._openai_line
        error = {"custom_id": json.loads(lines[0])["custom_id"], **line(Error(400, "invalid_request_error"))}
        damaged = {
            "junk": [*JUNK, *lines],
            "twice": lines + lines,
            "error first": [json.dumps(error).encode() + b"\n", *lines],
            "short": lines[:-1] if len(downloads) == 1 else lines,
            "cut": [*lines[:-1], lines[-1][:50]] if len(downloads) == 1 else lines,
        }
        return damaged[how]

    server.damage = damage
    assert await ask_three(server) == ["re: a", "re: b", "re: c"]
    assert sorted(server.paid) == ["a", "b", "c"] and not server.live


@each_provider
async def test_only_the_request_whose_result_stays_unreadable_is_asked_again(server):  # noqa: F811
    def damage(lines):
        return [b"?" + line if b"re: b" in line and server.paid.count("b") == 1 else line for line in lines]

    server.damage = damage
    assert await ask_three(server) == ["re: a", "re: b", "re: c"]
    assert sorted(server.paid) == ["a", "b", "b", "c"] and not server.live


@each_api
async def test_half_of_a_utf16_pair_holds_up_no_other_reply(server):  # noqa: F811
    server.damage = lambda lines: [line.replace(b"re: b", rb"re: \ud83d") for line in lines]
    assert await ask_three(server) == ["re: a", "re: \ufffd", "re: c"]
    assert sorted(server.paid) == ["a", "b", "c"]


@each_api
async def test_a_reply_with_nothing_in_it_is_an_error(server):  # noqa: F811
    empty = {"result": {"type": "succeeded", "message": {}}, "response": {"status_code": 200, "body": {}}}
    server.damage = lambda lines: [json.dumps(json.loads(line) | empty).encode() + b"\n" for line in lines]
    assert await ask_three(server) == ["error"] * 3
