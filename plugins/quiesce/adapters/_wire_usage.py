"""The model and the tokens of one HTTP exchange with a provider, whole or streamed."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from quiesce.shared.backends import estimate_body, tokens_of

from ._asking import Billed

Json = dict[str, Any]


class Api(NamedTuple):
    """By the names that genai-prices has for it."""

    provider: str
    flavor: str
    usage_key: str = "usage"
    model_key: str = "model"


_GEMINI = Api("google", "default", "usageMetadata", "modelVersion")
_BY_PATH_ENDING = {
    "/completions": Api("openai", "chat"),
    "/responses": Api("openai", "responses"),
    "/responses/compact": Api("openai", "responses"),
    "/embeddings": Api("openai", "embeddings"),
    "/v1/messages": Api("anthropic", "default"),
    ":rawPredict": Api("anthropic", "default"),
    ":streamRawPredict": Api("anthropic", "default"),
    ":generateContent": _GEMINI,
    ":streamGenerateContent": _GEMINI,
}
# The keys under which a choice or a delta has what the model wrote
_WRITTEN = ("delta", "content", "text", "arguments", "partial_json", "thinking", "reasoning", "reasoning_content")


def api_at(path: str) -> Api | None:
    return next((api for ending, api in _BY_PATH_ENDING.items() if path.endswith(ending)), None)


def billed_in_exchange(api: Api, request: Any, answer: bytes) -> Billed | None:
    """None if no model began to answer, as where another kind of service has such a path."""
    asked: Json = {}
    with suppress(RuntimeError):  # a body that was streamed is gone
        asked = next(_objects_in(request.content), {})
    model = asked.get("model")
    usage: Json = {}
    written = 0
    for event in _objects_in(answer):
        written += _characters_in({"delta": event.get("delta"), "choices": event.get("choices")})
        for part in (event, event.get("response"), event.get("message")):
            if isinstance(part, dict):
                model = part.get(api.model_key) or model
                if isinstance(part.get(api.usage_key), dict):  # running totals, which a gateway may later give as 0
                    usage |= {key: value for key, value in part[api.usage_key].items() if value or key not in usage}
    if not isinstance(model, str):
        return None
    amounts = _amounts(api, model, usage)
    if written and not amounts:
        amounts = {"input_tokens": estimate_body(asked), "output_tokens": tokens_of(written)}
    elif written and api.provider == "anthropic" and b'"message_delta"' not in answer:  # which has the final count
        amounts["output_tokens"] = max(amounts["output_tokens"], tokens_of(written))
    return Billed(api.provider, model, amounts) if amounts else None


def _objects_in(body: bytes) -> Iterator[Json]:
    """A JSON body, or the events of a stream. One that was cut short is passed over."""
    is_whole = body.lstrip().startswith(b"{")
    texts = [body] if is_whole else [line[5:] for line in body.splitlines() if line.startswith(b"data:")]
    for text in texts:
        with suppress(ValueError, RecursionError):
            yield msgspec.json.decode(text, type=Json)


def _characters_in(value: Any, key: str = "") -> int:
    if isinstance(value, dict):
        return sum(_characters_in(each, name) for name, each in value.items())
    if isinstance(value, list):
        return sum(_characters_in(each, key) for each in value)
    return len(value) if isinstance(value, str) and key in _WRITTEN else 0


def _amounts(api: Api, model: str, usage: Json) -> dict[str, float]:
    """Empty if the provider gave no count."""
    from genai_prices import extract_usage

    reply = {api.model_key: model, api.usage_key: usage}
    try:
        used = extract_usage(reply, provider_id=api.provider, api_flavor=api.flavor).usage
    except (ValueError, LookupError, TypeError):
        return {}
    read = int(used.cache_read_tokens or 0)
    written = int(used.cache_write_tokens or 0)
    amounts: dict[str, float] = {
        "input_tokens": max(int(used.input_tokens or 0) - read - written, 0),
        "output_tokens": int(used.output_tokens or 0),
        "cache_read_tokens": read,
        "cache_write_tokens": written,
    }
    for_an_hour = getattr(used, "cache_write_1h_tokens", None)
    if for_an_hour:
        amounts["cache_write_1h_tokens"] = for_an_hour
    return amounts if any(amounts.values()) else {}
