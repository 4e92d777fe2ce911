"""An event-driven plugin microkernel for LLM agents."""

from ._config import Config
from ._errors import (
    CallError,
    Denied,
    Diverged,
    InvalidInput,
    LedgerError,
    OutcomeUnknown,
    Permanent,
    PluginError,
    QuiesceError,
)
from ._event import Event, check_subject
from ._hooks import Call, hookimpl
from ._host import PluginStatus
from ._json import convert, json_schema
from ._kernel import Kernel
from ._marks import handler, lifespan, on, provide, settings, tool
from ._mount import Generation, Mount
from ._plugin import Plugin
from ._records import LogEntry, Tally, TurnRecord, Usage
from ._stream import Stream
from ._tool import Handler, Tool
from ._trace import Trace
from ._trigger import Trigger
from ._turn import State, Turn
from ._updates import Committed, Ending, Failed, Output, Started, Update, Waiting

__all__ = [
    "Call", "CallError", "Committed", "Config", "Denied", "Diverged", "Ending", "Event", "Failed", "Generation",
    "Handler", "InvalidInput", "Kernel", "LedgerError", "LogEntry", "Mount", "OutcomeUnknown", "Output", "Permanent",
    "Plugin", "PluginError", "PluginStatus", "QuiesceError", "Started", "State", "Stream", "Tally", "Tool", "Trace",
    "Trigger", "Turn", "TurnRecord", "Update", "Usage", "Waiting", "check_subject", "convert", "handler", "hookimpl",
    "json_schema", "lifespan", "on", "provide", "settings", "tool",
]  # fmt: skip
