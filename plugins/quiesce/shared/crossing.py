"""The hooks that a plugin may have in a process of its own."""

from collections.abc import Iterable
from typing import Any

from quiesce import PluginError

__all__ = ["CROSSING", "hook_name", "refuse_live_hooks"]

# Each hook that can cross, with all that it is offered. The others take or return live objects.
CROSSING = {
    "before_turn": ("turn", "event"),
    "after_turn": ("turn", "event", "result"),
    "before_call": ("turn", "call"),
    "after_call": ("turn", "call", "result", "error"),
    "settle_call": ("turn", "call"),
    "before_edge": ("turn", "keys"),
    "after_edge": ("session", "record"),
    "after_attempt": ("trace",),
    "count_turn": ("session", "record", "context"),
    "delete_session": ("session", "scope", "cleanup"),
    "erase_scope": ("scope", "cleanup"),
}
_STAYING = "around_thread"  # it serves the guest's own threads


def hook_name(hook: Any) -> str:
    """Of one of `LonePlugin.hooks`."""
    name: str = hook.options.get("specname") or hook.name
    return name


def refuse_live_hooks(hooks: Iterable[Any]) -> None:
    for hook in hooks:
        name = hook_name(hook)
        if name not in CROSSING and name != _STAYING and not hook.options.get("optionalhook"):
            problem = f'its hook "{name}" works with live objects, so it cannot be isolated'
            raise PluginError(f"{problem}. Load it under `plugins` instead.")
