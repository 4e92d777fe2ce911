"""The floor under W1 with --loopback: the bare Anthropic SDK makes six streamed requests a turn, and stores nothing."""

import json
from collections import defaultdict
from contextlib import asynccontextmanager

import workload
from anthropic import AsyncAnthropic, AsyncStream

INTEGER = {"type": "integer"}
ADD = {
    "name": "add",
    "description": workload.add.__doc__,
    "input_schema": {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, "required": ["a", "b"]},
}


async def ask(client, messages):
    """The reply's one block. Events are read as plain JSON, which is the SDK's cheapest way."""
    request = {"model": workload.MODEL, "max_tokens": 1024, "tools": [ADD], "messages": messages, "stream": True}
    written = ""
    async with client.messages.with_streaming_response.create(**request) as response:
        async for event in await response.parse(to=AsyncStream[object]):
            if event["type"] == "content_block_start":
                block = event["content_block"]
            elif event["type"] == "content_block_delta":
                written += event["delta"].get("text") or event["delta"].get("partial_json", "")
    return block | ({"text": written} if block["type"] == "text" else {"input": json.loads(written)})


@asynccontextmanager
async def open_agent(flags, database):
    histories = defaultdict(list)

    async def run_turn(session):
        messages, said = histories[session], {"type": "text", "text": workload.PROMPT}
        while True:
            messages.append({"role": "user", "content": [said]})
            block = await ask(client, messages)
            messages.append({"role": "assistant", "content": [block]})
            if block["type"] == "text":
                return block["text"]
            result = await workload.add(**block["input"])
            said = {"type": "tool_result", "tool_use_id": block["id"], "content": str(result)}

    async with AsyncAnthropic(api_key=workload.DUMMY_KEY, base_url=workload.loopback_url(flags)) as client:
        yield run_turn


if __name__ == "__main__":
    parser = workload.parser(__doc__)
    flags = parser.parse_args()
    if not flags.loopback:
        parser.error("give --loopback the port that loopback.py prints")
    workload.run(open_agent, flags)
