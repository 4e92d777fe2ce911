"""Claude binds thinking to what came before it. The server is scripted, from our reading of that rule."""

import json

import pytest

from quiesce.contracts.messages import Message, Text
from quiesce.contracts.model import Request
from tests.plugins.models.anthropic_server import error_event, reply
from tests.plugins.models.dialects import KEY_VARIABLE, Heard, open_section, sse
from tests.plugins.tools.rig import web_server


class Binding:
    """Signs each thought with the instructions that it was made under."""

    def __init__(self, knows_drop):
        self.knows_drop, self.seen = knows_drop, []

    def __call__(self, request):
        body, self.seen = request.json, [*self.seen, None]
        binding = body.get("thinking", {}).get("block_binding")
        if binding and not (
            self.knows_drop and "thinking-binding-controls" in request.headers.get("anthropic-beta", "")
        ):
            return (
                400,
                {},
                error_event("invalid_request_error", "thinking.block_binding: Extra inputs are not permitted"),
            )
        prefix = "sales" if "sales" in json.dumps(body["system"]) else "billing"
        blocks = [block for message in body["messages"] for block in message["content"]]
        signatures = [block["signature"] for block in blocks if block["type"] == "thinking"]
        self.seen[-1] = [each for each in signatures if each.startswith(prefix)]
        if self.seen[-1] != signatures and binding != {"prefix_mismatch_behavior": "drop_block"}:
            said = "messages.1.content.0: Invalid `signature`. The block is bound to a different conversation."
            return 400, {}, error_event("invalid_request_error", said)
        thought = {"type": "thinking", "thinking": "hm", "signature": f"{prefix} {len(body['messages'])}"}
        return sse(reply(thought, "ok"), named=True)


@pytest.mark.parametrize(
    ("settings", "knows_drop", "refusals"),
    [
        ({"backend": "anthropic"}, True, 0),
        ({"backend": "anthropic", "thinking": "adaptive", "model": "claude-opus-5-6"}, True, 0),
        ({"backend": "pydantic-ai", "model": "anthropic:claude-sonnet-5-6"}, True, 0),
        ({"backend": "anthropic", "model": "claude-of-the-future"}, True, 1),
        ({"backend": "anthropic", "thinking": "between_tools"}, True, 1),
        ({"backend": "anthropic"}, False, 2),
    ],
)
async def test_later_thinking_survives_a_changed_prefix_with_one_request(settings, knows_drop, refusals):
    server, messages = Binding(knows_drop), []
    with web_server(server) as url:
        async with open_section({"base_url": url, "api_key_env": KEY_VARIABLE, **settings}) as model:
            for instructions in ["sales", "billing", "billing", "billing"]:
                messages.append(Message("user", [Text("hi")]))
                messages.append((await model.reply(Request([*messages], instructions), Heard())).message)
    assert len(server.seen) == 4 + refusals and server.seen[-1] == ["billing 3", "billing 5"]
