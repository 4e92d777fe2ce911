"""An event-driven plugin microkernel."""

import pkgutil as _pkgutil

from ._edge._turn import Turn
from ._kernel import Kernel
from ._loader._host import PluginStatus
from ._loader._marks import handler, lifespan, on, provide, settings, tool
from ._loader._plugin import Plugin
from ._mounts._hook_specs import Call, hookimpl
from ._mounts._marked import injected
from ._mounts._mount import Generation, Mount
from ._mounts._tool import Handler, Tool
from ._scheduler._stream import Stream
from ._storage._state_protocol import State
from ._storage._transaction import Transaction
from ._values._config import Config
from ._values._errors import (
    CallError,
    Denied,
    Diverged,
    InvalidInput,
    LedgerError,
    OutcomeUnknown,
    Permanent,
    PluginError,
    QuiesceError,
    suggest,
)
from ._values._event import Event, check_subject
from ._values._json import convert
from ._values._records import LogEntry, Tally, TurnRecord, Usage
from ._values._subject import Subject
from ._values._trace import Trace
from ._values._trigger import Trigger
from ._values._types import json_schema
from ._values._updates import Committed, Ending, Failed, Output, Started, Update, Waiting

__all__ = [
    "Call", "CallError", "Committed", "Config", "Denied", "Diverged", "Ending", "Event", "Failed", "Generation",
    "Handler", "InvalidInput", "Kernel", "LedgerError", "LogEntry", "Mount", "OutcomeUnknown", "Output", "Permanent",
    "Plugin", "PluginError", "PluginStatus", "QuiesceError", "Started", "State", "Stream", "Subject", "Tally", "Tool",
    "Trace", "Transaction", "Trigger", "Turn", "TurnRecord", "Update", "Usage", "Waiting", "check_subject", "convert",
    "handler", "hookimpl", "injected", "json_schema", "lifespan", "on", "provide", "settings", "suggest", "tool",
]  # fmt: skip

# In a checkout, some subpackages are beside the bundled plugins, in a second folder. A wheel has them all in one.
__path__ = _pkgutil.extend_path(__path__, __name__)
