"""The names by which one plugin reaches what another mounts. Ledgers hold them, so they never change."""

import re
from collections.abc import Iterable

__all__ = [
    "CALL", "CALL_TOOL", "COMPACT", "COMPOSE", "CONTEXTUAL_SEARCH", "HAND_OFF", "MODEL_KIND", "PREFETCH", "READ_RESULT",
    "SAVE_PROGRAM", "SINGLE_TURN", "TOKENS_KIND", "agent_handler", "agent_of", "model_call", "model_of",
]  # fmt: skip

HAND_OFF = "hand_off"  # in the `meta` of the call that passes a conversation on: to which agent
ERRORS_PLUGIN = "errors"  # its hook must run in a tool's own process, since an exception crosses to no other
SECRETS_PLUGIN = "secrets"  # and so must its hooks, since that process may know secrets that the caller does not

# Handlers
CALL = "call"  # takes {"tool": ..., "args": ...}, and makes that call a turn of its own
COMPACT = "compact"  # compacts its session
TIMER = "timers.ring"  # waits in a session of its own for one timer

# Tools
CALL_TOOL = "call_tool"  # takes {"name": ..., "arguments": ...}, and calls a tool that a search has found
COMPOSE = "compose"
CONTEXTUAL_SEARCH = "contextual_search"
LOAD_HANDLE = "handle:load"  # takes {"handle": ...}, and gives the whole value
PREFETCH = "prefetch:step"  # makes the reads that run ahead of a model, or learns from its turn
READ_RESULT = "read_result"  # a handle is of no use to a model that is not offered this
SAVE_PROGRAM = "save_program"
SINGLE_TURN = "single_turn"
SAVED = "saved:"  # begins the name of a saved program
COMPILED = "compiled:"  # begins the name of a compiled skill

# Values of `Tool.kind`, beside the default, "tool", which is the only kind that models are offered
CHILD_KIND = "child"
MODEL_KIND = "model"
STEP_KIND = "step"  # work of an agent, ours or another framework's, that is neither a tool nor a model
TOKENS_KIND = "tokens"

_AGENT = "agent:"
_MODEL = "model:"


def agent_handler(agent: str) -> str:
    return _AGENT + agent


def agent_of(handler: str) -> str | None:
    """The agent that a handler runs, if it is an agent's."""
    if handler.startswith(_AGENT):
        return handler.removeprefix(_AGENT)
    return None


def agents_among(handlers: Iterable[str]) -> list[str]:
    return [agent for handler in handlers if (agent := agent_of(handler)) is not None]


def child_session(turn: str) -> str:
    """The session of a child that `turn.send` was given no name for."""
    return f"child-{turn}"


def is_child_session(session: str) -> bool:
    """Whether it was made for a child, a helper of some plugin, or a turn's undo calls."""
    return re.fullmatch(r"(child|undo)-[0-9a-f]{20}(-\d+)?", session) is not None


def model_call(model: str) -> str:
    return _MODEL + model


def model_of(call: str) -> str | None:
    """The model that a call asks, if it is a model's."""
    if call.startswith(_MODEL):
        return call.removeprefix(_MODEL)
    return None


def is_program(call: str) -> bool:
    return call == COMPOSE or call.startswith((SAVED, COMPILED))
