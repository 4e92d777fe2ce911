"""Describes turns and calls by the GenAI conventions."""

from collections.abc import Mapping
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

import msgspec

from quiesce import Call, CallError, Kernel, Plugin, Tool, Turn, TurnRecord, hookimpl
from quiesce.contracts.context import ORIGIN
from quiesce.contracts.names import MODEL_KIND, TOKENS_KIND, agent_of, model_of
from quiesce.contracts.usage import COST, INPUT_TOKENS, PROMPT_TOKENS

from ._ids import TurnIds
from ._metrics import Metrics
from ._own_spans import Under
from ._providers import provider_and_model
from ._spans import Spans

_LONGEST = 16_384


def mount_hooks(plugin: Plugin, kernel: Kernel, spans: Spans, metrics: Metrics, content: bool) -> None:
    started: WeakKeyDictionary[Turn, tuple[float, int, str]] = WeakKeyDictionary()  # each call has its own Turn
    origins: dict[str, str] = {}

    @hookimpl(trylast=True)
    def before_call(turn: Turn, call: Call) -> None:
        id = uuid4().hex if call.tool.kind == MODEL_KIND else call.id  # a model's retries share the call's id
        started[turn] = kernel.clock(), len(turn.usage), id

    @hookimpl
    def around_turn(turn: Turn) -> Under:
        return Under(_ids(turn).own)

    @hookimpl
    def around_call(turn: Turn, call: Call) -> Under | None:
        if turn not in started or call.tool.kind == TOKENS_KIND:
            return None
        return Under(_ids(turn).named(started[turn][2]))

    @hookimpl(trylast=True)  # after secrets are redacted
    def after_call(turn: Turn, call: Call, result: Any, error: CallError | None) -> None:
        if turn not in started or call.tool.kind == TOKENS_KIND:
            return
        start, counted, id = started.pop(turn)
        end = kernel.clock()
        is_model = call.tool.kind == MODEL_KIND
        ids = _ids(turn)
        attributes: dict[str, Any] = {"error.type": error.code} if error else {}
        if is_model:
            attributes |= _model(call.tool)
            name = f"chat {attributes['gen_ai.request.model']}"
            metrics.requests.record(max(end - start, 0), attributes)
            # The last, since parallel calls to one model record theirs under the same name.
            used = [u.amounts for u in turn.usage[counted:] if u.call == call.name and INPUT_TOKENS in u.amounts]
            if used:
                tokens = {
                    "input": sum(used[-1].get(n, 0) for n in PROMPT_TOKENS),
                    "output": used[-1].get("output_tokens", 0),
                }
                for kind, count in tokens.items():
                    metrics.tokens.record(count, {**attributes, "gen_ai.token.type": kind})
                attributes |= {f"gen_ai.usage.{kind}_tokens": int(count) for kind, count in tokens.items()}
                attributes["quiesce.cost"] = used[-1].get(COST)
            if isinstance(result, dict):
                attributes["gen_ai.response.finish_reasons"] = [str(result.get("stop", "end"))]
        else:
            name = f"execute_tool {call.name}"
            attributes |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": call.name}
            attributes["gen_ai.tool.call.id"] = call.id
        if content:
            prefix = "quiesce.model" if is_model else "gen_ai.tool.call"
            attributes[f"{prefix}.arguments"] = _text(call.args, spans)
            attributes[f"{prefix}.result"] = _text(str(error) if error else result, spans)
        spans.add(
            name,
            attributes | {"gen_ai.conversation.id": turn.session},
            own=ids.named(id),
            parent=ids.named(call.parent) if call.parent else ids.own,
            start=start,
            end=end,
            client=is_model,
        )

    @hookimpl
    def count_turn(record: TurnRecord, context: Mapping[str, Any]) -> None:
        if ORIGIN in context:  # after_edge is not told the context; noting it twice does no harm
            origins[record.id] = context[ORIGIN]["turn"]

    @hookimpl
    def after_edge(session: str, record: TurnRecord) -> None:
        origin = origins.pop(record.id, None)
        event = record.event
        name = f"turn {record.handler}"
        start = event.time or record.time
        attributes: dict[str, Any] = {"quiesce.handler": record.handler, "quiesce.turn.status": record.status}
        metrics.turns.record(max(record.time - start, 0), attributes)
        attributes |= {
            "gen_ai.conversation.id": session,
            "quiesce.turn.id": record.id,
            "quiesce.event.id": event.id,
            "quiesce.event.cause": event.cause,
            "error.type": "failed" if record.status == "failed" else None,
        }
        agent = agent_of(record.handler)
        if agent:
            name = f"invoke_agent {agent}"
            attributes |= {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent}
        ids = TurnIds(record.id, event, origin)
        spans.add(name, attributes, own=ids.own, parent=ids.parent, start=start, end=record.time)

    for hook in (before_call, around_turn, around_call, after_call, count_turn, after_edge):
        plugin.mount(hook)


def _ids(turn: Turn) -> TurnIds:
    return TurnIds(turn.id, turn.event, turn.context.get(ORIGIN, {}).get("turn"))


def _model(tool: Tool) -> dict[str, str]:
    provider, model = provider_and_model(tool.meta, tool.meta.get("model", model_of(tool.name) or tool.name))
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
    }


def _text(value: Any, spans: Spans) -> str:
    """Redacted before it is cut, since half of a secret would not be."""
    return spans.sink.redact(msgspec.json.encode(value, enc_hook=str).decode())[:_LONGEST]
