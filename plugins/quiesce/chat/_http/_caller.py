"""Who makes a request."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Caller:
    """All callers of one `scope` share its conversations. The `context` goes with each of their messages.

    Any caller can answer the agent's questions. Only one that `may_approve` can approve a call, as `name`.
    """

    scope: str | None
    context: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    name: str = "the user"
    may_approve: bool = False
