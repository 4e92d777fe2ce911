"""Which hooks there are, and what each is given."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TYPE_CHECKING, Any

import msgspec
import pluggy

from .._values._errors import CallError
from .._values._event import Event
from .._values._records import TurnRecord
from .._values._trace import Trace
from ._tool import Tool

if TYPE_CHECKING:
    from .._edge._turn import Turn

hookimpl = pluggy.HookimplMarker("quiesce")
_hookspec = pluggy.HookspecMarker("quiesce")


class Call(msgspec.Struct, frozen=True):
    """A call, as hooks see it. `id` is the same on every attempt; `parent` is the id of the call that made it."""

    id: str
    name: str
    args: dict[str, Any]
    tool: Tool
    parent: str | None


class EverydaySpecs:
    """For guarding, changing and watching turns and calls, and for cleaning up."""

    @_hookspec
    def before_turn(self, turn: "Turn", event: Event) -> Event | None:
        """Runs before each attempt's handler. Return an event to replace it, or raise to fail the turn."""

    @_hookspec
    def after_turn(self, turn: "Turn", event: Event, result: Any) -> Any:
        """Runs after the handler and before the edge. Return a result to replace it, or raise to fail the turn."""

    @_hookspec
    def before_call(self, turn: "Turn", call: Call) -> dict[str, Any] | None:
        """Return arguments to replace the call's, or raise to deny it."""

    @_hookspec
    def after_call(self, turn: "Turn", call: Call, result: Any, error: CallError | None) -> Any:
        """Return a result to replace a successful one, or raise to withhold it or to replace an `error`."""

    @_hookspec
    def after_edge(self, session: str, record: TurnRecord) -> None:
        """Observes a turn that has ended in any way. It is skipped if the worker dies first."""

    @_hookspec
    def delete_session(self, session: str, scope: str | None, cleanup: Any) -> None:
        """Remove what the plugin keeps of a session. `cleanup` is a `contracts.keys.Cleanup`. It is asked again."""

    @_hookspec
    def erase_scope(self, scope: str, cleanup: Any) -> None:
        """Remove what the plugin keeps of a scope outside its sessions and `scopes/SCOPE/`. It is asked again."""


class LowLevelSpecs:
    """For plugins that extend the machine itself, such as limits, budgets and indexes."""

    @_hookspec
    def before_edge(self, turn: "Turn", keys: Sequence[str]) -> None:
        """Runs last in a turn that is about to commit writes to these keys. It may stage more, or raise to fail it."""

    @_hookspec
    def after_attempt(self, trace: Trace) -> None:
        """Observes what an attempt did, before its edge. Calls are traced only while a plugin has this hook."""

    @_hookspec
    def stand_in(self, turn: "Turn", call: Call) -> Tool | None:
        """Return a tool to run in place of the call's own, once every `before_call` has let the call pass."""

    @_hookspec
    def around_call(self, turn: "Turn", call: Call) -> AbstractAsyncContextManager[Any] | None:
        """Return a context to run the tool in. It is entered after every `before_call`, and may `turn.hold`.

        A parked turn is kept in memory only if each context around it has `holds_nothing = True`.
        """

    @_hookspec
    def around_turn(self, turn: "Turn", resumed: bool) -> AbstractAsyncContextManager[Any] | None:
        """Return a context to run an attempt's handler in. A `resumed` turn has a journal from an earlier one."""

    @_hookspec
    def around_thread(self, name: str) -> AbstractContextManager[Any] | None:
        """Return a context to run a plain `def` tool or handler in. Both this and the context run in its own thread."""

    @_hookspec
    def settle_call(self, turn: "Turn", call: Call) -> Any:
        """A "once" call was interrupted. Return its result, raise its `CallError`, or leave its outcome unknown.

        It may send and wait. For a result of null, return `msgspec.Raw(b"null")`.
        """

    @_hookspec
    def show_error(self, error: BaseException, text: str) -> str | None:
        """Return other text for what a failed call's or turn's caller is told. Dead letters and logs keep the whole."""

    @_hookspec
    def redact_error(self, text: str) -> str | None:
        """Return other text for the whole error that is stored for operators, as in a dead letter."""

    @_hookspec
    def count_turn(self, session: str, record: TurnRecord, context: Mapping[str, Any]) -> Mapping[str, float] | None:
        """Return amounts to add to keys in the edge's own commit, however the turn ends. It may be asked again."""


class Specs(EverydaySpecs, LowLevelSpecs):
    pass


HOOK_NAMES = [name for name in dir(Specs) if not name.startswith("_")]
