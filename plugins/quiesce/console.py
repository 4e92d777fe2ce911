"""The web console, as an ASGI app to mount behind an application's own sign-in."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Literal, get_args

from quiesce import InvalidInput, Kernel, QuiesceError
from quiesce.lowlevel import check_name, entry_points

__all__ = ["Console", "Member", "Role"]

Role = Literal["viewer", "approver", "operator"]
_ROLES = get_args(Role)


@dataclass(frozen=True)
class Member:
    """Who uses the console. A viewer reads, an approver also answers, and an operator takes any action.

    One with a list of `scopes` sees nothing of any other, and nothing that has no scope. They know of, and
    can send to, only the agent `default`, those that their scopes have used, and any in `agents`.
    """

    name: str
    role: Role
    scopes: Collection[str] | Literal["all"]
    agents: Collection[str] = ()

    def __post_init__(self) -> None:
        check_name(self.name, "a member's name")
        if self.role not in _ROLES:
            raise InvalidInput(f'role must be "viewer", "approver" or "operator", not {self.role!r:.80}')
        if isinstance(self.agents, str) or not isinstance(self.agents, Collection):
            raise InvalidInput(f"agents must be a list of names, not {self.agents!r:.80}")
        object.__setattr__(self, "agents", frozenset(check_name(agent, "an agent") for agent in self.agents))
        if self.scopes == "all":
            return
        if isinstance(self.scopes, str) or not isinstance(self.scopes, Collection):
            raise InvalidInput(f'scopes must be a list of scopes, or "all", not {self.scopes!r:.80}')
        object.__setattr__(self, "scopes", frozenset(check_name(scope, "a scope") for scope in self.scopes))

    def may_act_as(self, role: Role) -> bool:
        """Each role includes those below it."""
        return _ROLES.index(self.role) >= _ROLES.index(role)


class Console:
    """Mount it in FastAPI or Starlette, and enter `running` in the app's lifespan. A `Kernel` in any role will do.

    `identify` takes a Starlette `Request`, and returns who makes it, or None for a 401.
    """

    def __init__(self, kernel: Kernel, identify: Callable[[Any], Member | Awaitable[Member | None] | None]) -> None:
        installed = entry_points("quiesce.console").get("inspector")
        if installed is None:
            raise QuiesceError('the plugin "inspector" is not installed')
        self._app = installed.load()(kernel, identify)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Follow the ledger, whose kernel must be running. Outside this block, the console's routes answer 503."""
        async with self._app.running():
            yield

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await self._app(scope, receive, send)
