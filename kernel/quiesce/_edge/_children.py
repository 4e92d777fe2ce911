"""Running a child turn to its result."""

from collections.abc import Callable
from typing import Any

from .._mounts._marked import handler_name, result_type
from .._values import _json
from .._values._errors import CallError, InvalidInput
from .._values._keys import endings_of
from .._values._updates import Committed, Failed


async def run_child(turn: Any, handler: Callable[..., Any], data: Any, session: str | None) -> Any:
    """`turn` may be in another process."""
    name = handler_name(handler)
    if session == turn.session:
        raise InvalidInput("run() cannot wait for a later turn of its own session")
    key = f"{endings_of(turn.session, turn.scope)}/{turn.new_id()}"
    child = await turn.send("message", data, handler=name, session=session, reply_key=key)
    ending = await turn.wait(key, type=Committed | Failed, reason=("child", session or f"child-{child}"))
    turn.state.delete(key)
    if isinstance(ending, Failed):
        code = "cancelled" if ending.cancelled else None
        raise CallError(f'the child "{name}" failed: {ending.error}', code=code, retry=False)
    return _json.decode(_json.dumps(ending.result), result_type(handler), f'the result of "{name}"')
