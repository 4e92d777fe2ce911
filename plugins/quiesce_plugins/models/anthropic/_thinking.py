"""Thinking that the API no longer takes back.

Newer models bind each thinking block to all that came before it. So a hand-off, a compaction or a new tool voids the
earlier blocks, and a request that holds one is refused unless it asks for such blocks to be dropped.
"""

import re

from ._messages import Json, is_thinking

_BETA = "thinking-binding-controls-2026-08-01"
_BINDS = re.compile(r"claude-(fable-5-[12]|mythos-5-2|(opus|sonnet)-5-[56]|haiku-5-5)")
_BOUND = "bound to a different conversation"
_NO_BINDING = re.compile(rf"block_binding|{_BETA}")
_BLOCK_PATH = re.compile(r"messages\.(\d+)\.content\.(\d+)")
_REMEMBERED = 20_000


class StaleThinking:
    """Asks the API to drop such blocks. Where it cannot, those of a refused request are not sent again."""

    def __init__(self, model: str) -> None:
        self._asks_for_drop = bool(_BINDS.search(model))
        self._knows_drop = True  # until a proxy refuses the field
        self._refused: dict[int, None] = {}  # by the hash of their signatures, oldest first

    def prepare(self, body: Json) -> dict[str, str]:
        """Changes the body, and returns the headers that it needs."""
        if self._refused:
            body["messages"] = [*map(self._without_refused, body["messages"])]
            if body.get("thinking", {}).get("type") == "enabled" and began_without_thinking(body["messages"]):
                del body["thinking"]
        thinking = body.get("thinking", {"type": "adaptive"})  # which is what these models do unless told
        may_ask = self._asks_for_drop and self._knows_drop and thinking["type"] == "adaptive"
        if not (may_ask and any(is_thinking(block) for each in body["messages"] for block in each["content"])):
            return {}
        body["thinking"] = {**thinking, "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        return {"anthropic-beta": _BETA}

    def learn(self, body: Json, complaint: str, paths: list[str]) -> bool:
        """Returns whether the request was refused for its thinking, so that it is worth preparing again."""
        is_bound = _BOUND in complaint
        if "block_binding" in body.get("thinking", ()) and not is_bound and _NO_BINDING.search(complaint):
            self._knows_drop = False
            return True
        if not (is_bound or any(_is_thinking_at(body, path) for path in paths or [complaint])):
            return False
        self._asks_for_drop |= is_bound
        sent = [_key(block) for message in body["messages"] for block in message["content"] if is_thinking(block)]
        self._refused |= dict.fromkeys(sent)
        while len(self._refused) > _REMEMBERED:
            del self._refused[next(iter(self._refused))]
        return bool(sent)

    def _without_refused(self, message: Json) -> Json:
        kept = [block for block in message["content"] if not (is_thinking(block) and _key(block) in self._refused)]
        return {**message, "content": kept}


def began_without_thinking(messages: list[Json]) -> bool:
    """A thinking budget is refused in the middle of a run of tool calls that began without one."""
    opening = None
    for message in reversed(messages):
        if message["role"] == "assistant":
            opening = message["content"][0]
        elif message["content"][0].get("type") != "tool_result":
            break
    return opening is not None and not is_thinking(opening)


def _key(block: Json) -> int:
    return hash(block.get("signature") or block.get("data"))


def _is_thinking_at(body: Json, path: str) -> bool:
    found = _BLOCK_PATH.match(path)
    try:
        return bool(found and is_thinking(body["messages"][int(found[1])]["content"][int(found[2])]))
    except LookupError:
        return False
