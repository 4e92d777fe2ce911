"""The model and the tokens of one HTTP exchange with a provider, whole or streamed."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from quiesce.shared.backends import estimate_body, tokens_of

from ._asking import Billed

Json = dict[str, Any]
Amounts = dict[str, float]

# The keys under which a request has what the model is to read
_PROMPT = ("messages", "input", "prompt", "contents", "previous_response_id", "conversation")
_BESIDE_THE_PROMPT = ("instructions", "system", "systemInstruction", "tools")
# The keys under which a part of a reply has what the model wrote
_WRITTEN = ("delta", "content", "text", "arguments", "partial_json", "thinking", "reasoning", "reasoning_content")
_SURROGATE = re.compile(r"(?<=\\u)[dD](?=[89a-fA-F])")
_MODEL_IN_A_PATH = re.compile(r"/models/([^/:]+):\w+$")
_LARGEST_COUNT = 2**53


def _count(usage: Any, *path: str) -> int:
    """0 for what is missing, or is no count."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return int(usage) if isinstance(usage, int | float) and 0 < usage < _LARGEST_COUNT else 0


def _amounts(uncached: int, output: int, cache_read: int, cache_write: int) -> Amounts:
    return {
        "input_tokens": max(uncached, 0),
        "output_tokens": output,
        "cache_read_tokens": cache_read,
        "cache_write_tokens": cache_write,
    }


def _as_openai_counts(usage: Json) -> Amounts:
    prompt = _count(usage, "prompt_tokens") or _count(usage, "input_tokens")
    output = _count(usage, "completion_tokens") or _count(usage, "output_tokens")
    total = _count(usage, "total_tokens")
    prompt = prompt or max(total - output, 0)  # some give only the total for embeddings
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    read = _count(details, "cached_tokens") or _count(usage, "prompt_cache_hit_tokens")
    written = _count(details, "cache_write_tokens") or _count(usage, "cache_creation_input_tokens")
    # Some count thinking in the total alone, and bill it as output.
    return _amounts(prompt - read - written, max(output, total - prompt), read, written)


def _as_anthropic_counts(usage: Json) -> Amounts:
    if "prompt_tokens" in usage:  # Vertex serves other makers' models at the same path
        return _as_openai_counts(usage)
    read = _count(usage, "cache_read_input_tokens")
    written = _count(usage, "cache_creation_input_tokens")
    amounts = _amounts(_count(usage, "input_tokens"), _count(usage, "output_tokens"), read, written)
    for_an_hour = min(_count(usage, "cache_creation", "ephemeral_1h_input_tokens"), written)
    if for_an_hour:
        amounts["cache_write_1h_tokens"] = for_an_hour
    return amounts


def _as_gemini_counts(usage: Json) -> Amounts:
    prompt = _count(usage, "promptTokenCount") + _count(usage, "toolUsePromptTokenCount")
    output = _count(usage, "candidatesTokenCount") + _count(usage, "thoughtsTokenCount")
    read = _count(usage, "cachedContentTokenCount")
    return _amounts(prompt - read, output, read, 0)


class Api(NamedTuple):
    provider: str  # whose prices hold at an address that has none of its own
    amounts_in: Callable[[Json], Amounts]
    reply_keys: tuple[str, ...]  # one of which a reply has, or an event of its stream
    usage_key: str = "usage"
    model_key: str = "model"


RESPONSES = Api("openai", _as_openai_counts, ("output", "response", "delta"))
_MESSAGES = Api("anthropic", _as_anthropic_counts, ("content", "delta", "choices"))
_GEMINI = Api("google", _as_gemini_counts, ("candidates",), "usageMetadata", "modelVersion")
_BY_PATH_ENDING = {
    "/completions": Api("openai", _as_openai_counts, ("choices",)),
    "/responses": RESPONSES,
    "/responses/compact": RESPONSES,
    "/embeddings": Api("openai", _as_openai_counts, ("data",)),
    "/v1/messages": _MESSAGES,
    ":rawPredict": _MESSAGES,
    ":streamRawPredict": _MESSAGES,
    ":generateContent": _GEMINI,
    ":streamGenerateContent": _GEMINI,
}


def api_at(path: str) -> Api | None:
    return next((api for ending, api in _BY_PATH_ENDING.items() if path.endswith(ending)), None)


def prompt_in(asked: Json) -> list[Any]:
    return [asked[key] for key in _PROMPT if key in asked]


def background_id(events: list[Json]) -> str | None:
    """That of a response which the provider is still working on."""
    if len(events) == 1 and events[0].get("status") in ("queued", "in_progress"):
        return str(events[0].get("id"))
    return None


def billed_in_exchange(api: Api, address: str, asked: Json, events: list[Json]) -> Billed | None:
    """None if no model began to answer, as where another kind of service has such a path.

    `asked` is empty if the request's body is not known.
    """
    if (asked and not prompt_in(asked)) or background_id(events):
        return None
    in_the_path = _MODEL_IN_A_PATH.search(address)
    model = in_the_path[1] if in_the_path else asked.get("model")
    usage: Json = {}
    for event in events:
        for part in (event, event.get("response"), event.get("message")):
            if isinstance(part, dict):
                model = part.get(api.model_key) or model
                if isinstance(part.get(api.usage_key), dict):  # running totals, which a gateway may later give as 0
                    usage |= {key: value for key, value in part[api.usage_key].items() if value or key not in usage}
    if not isinstance(model, str):
        return None
    amounts = api.amounts_in(usage)
    replies = [{key: event[key]} for event in events for key in api.reply_keys if key in event]
    if not any(amounts.values()):
        if not (asked and replies):
            return None
        sent = [*prompt_in(asked), *(asked[key] for key in _BESIDE_THE_PROMPT if key in asked)]
        amounts = {"input_tokens": estimate_body({"input": sent}), "output_tokens": _estimate_output(replies)}
    elif _lacks_claude_s_final_count(events):
        amounts["output_tokens"] = max(amounts["output_tokens"], _estimate_output(replies))
    return Billed(_provider_at(address, model) or api.provider, model, amounts)


def _lacks_claude_s_final_count(events: list[Json]) -> bool:
    kinds = [event.get("type") for event in events]
    return "message_start" in kinds and "message_delta" not in kinds


def _provider_at(address: str, model: str) -> str | None:
    """Many providers serve OpenAI's API, each at its own prices."""
    from genai_prices import Usage, calc_price

    try:
        return calc_price(Usage(input_tokens=1), model, provider_api_url=address).provider.id
    except LookupError:
        return None


def objects_in(body: bytes) -> list[Json]:
    """A JSON body, or the events of a stream. One that was cut short is passed over."""
    is_whole = body.lstrip().startswith((b"{", b"["))
    texts = [body] if is_whole else [line[5:] for line in body.splitlines() if line.startswith(b"data:")]
    values: list[Any] = []
    for text in texts:
        with suppress(ValueError, RecursionError):
            # The parser refuses half of a UTF-16 pair. Here only a text's length matters, so any character will do.
            value = msgspec.json.decode(_SURROGATE.sub("0", text.decode(errors="replace")))
            values += value if isinstance(value, list) else [value]
    return [value for value in values if isinstance(value, dict)]


def _estimate_output(replies: list[Json]) -> int:
    # A stream's "response" repeats its deltas, and "data" are embeddings.
    return tokens_of(_characters_in([each for each in replies if each.keys().isdisjoint(["response", "data"])]))


def _characters_in(value: Any, key: str = "") -> int:
    if isinstance(value, dict):
        return sum(_characters_in(each, name) for name, each in value.items())
    if isinstance(value, list):
        return sum(_characters_in(each, key) for each in value)
    return len(value) if isinstance(value, str) and key in _WRITTEN else 0
