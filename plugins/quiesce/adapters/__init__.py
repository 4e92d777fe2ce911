"""For running another framework's agent as a handler. The packages in `contrib/` are built on this.

The framework keeps its loop. An `Adapter` starts that loop, and passes each of its model calls and tool calls to the
`Run`, which makes it a call of the turn. Read `_run.py` first.
"""

from ._asking import Asking, Billed, Response, estimated, stop_for
from ._dialect import Dialect
from ._mounting import Adapter, Options, host
from ._outcome import Outcome
from ._run import Run, current_turn
from ._wrapping import require, wrap, wrap_subclasses

__all__ = [
    "Adapter",
    "Asking",
    "Billed",
    "Dialect",
    "Options",
    "Outcome",
    "Response",
    "Run",
    "current_turn",
    "estimated",
    "host",
    "require",
    "stop_for",
    "wrap",
    "wrap_subclasses",
]
