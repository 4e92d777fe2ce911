"""What stands behind a generation: the hooks that go with its mounts, and the way through them to a tool."""

import copy
import json
import operator
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import msgspec

from .._values import _json
from .._values._errors import CallError, InvalidInput
from .._values._fault import own_fault
from .._values._text import well_formed
from .._values._types import to_plain
from ._hooks import Call, Hooks
from ._mount import Generation, Mount
from ._tool import Tool


class MountTable:
    def __init__(self, number: int, mounts: Iterable[Mount], hooks: Hooks) -> None:
        self.hooks = hooks
        hooked = [hook.plugin for hook in (*hooks.before_call, *hooks.after_call)]
        self.generation = Generation(number, mounts, hooked)


async def through_hooks(
    hooks: Hooks,
    turn: Any,
    call: Call,
    invoke: Callable[[Call, Any], Awaitable[Any]],
    *,
    as_failure: Callable[[BaseException], CallError],
) -> msgspec.Raw:
    """Every route to a tool passes here. `invoke` runs it, given the call as the hooks left it and its arguments."""
    checked = _validate(call.tool, call.args)
    if hooks.before_call:
        given = call.args
        before: Any = None  # the arguments of other kinds need not be plain JSON
        if call.tool.kind == "tool":
            before = given.copy() if _json.is_flat(given) else _json.dumps(given)
        call = await hooks.run_before_call(turn, call)
        if call.args is not given or before is None or _is_edited(given, before):
            checked = _validate(call.tool, call.args)
    if hooks.stand_in:
        call = await hooks.run_stand_in(turn, call)
        checked = _validate(call.tool, call.args)
    what = f'the result of "{call.name}"'
    try:
        data, read_back = _write_result(await invoke(call, checked), what)
    except BaseException as error:
        if hooks.after_call:
            await hooks.run_after_failure(turn, call, as_failure(own_fault(error)))
        raise
    if hooks.after_call:
        before = copy.copy(read_back) if len(data) > _json.LARGE and _json.is_flat(read_back) else data
        result = await hooks.run_after_call(turn, call, read_back)
        if result is not read_back or _is_edited(read_back, before):
            data = _json.encode(result, what)
    return msgspec.Raw(data)


def _is_edited(value: Any, before: Any) -> bool:
    """A hook may change arguments or a result in place.

    `before` is its JSON, or a copy of a flat value, which spares writing a long text again.
    """
    if type(before) is dict:
        return [*value] != [*before] or any(map(operator.is_not, value.values(), before.values()))
    if type(before) is not bytes:
        return False
    try:
        return _json.dumps(value) != before
    except (TypeError, ValueError, OverflowError, RecursionError):
        return True


def write_result(result: Any, what: str) -> bytes:
    """A tool's result as JSON, as its caller would get it. Raises `InvalidInput`, which names it as `what`."""
    return _write_result(result, what)[0]


def _write_result(result: Any, what: str) -> tuple[bytes, Any]:
    """The tool has acted by now, so half of a character in its result must not cost the caller the rest."""
    try:
        return _json.write_and_read(result, what, as_view=True)
    except InvalidInput as error:
        if not isinstance(error.__context__, UnicodeEncodeError):
            raise
    plain = msgspec.to_builtins(result, enc_hook=to_plain, str_keys=True)
    return _json.write_and_read(json.loads(well_formed(json.dumps(plain, ensure_ascii=False))), what)


def _validate(tool: Tool, args: dict[str, Any]) -> Any:
    try:
        return tool.validate(args)
    except ValueError as error:
        raise CallError(f'invalid arguments for "{tool.name}": {error}', code="invalid", retry=False) from None
