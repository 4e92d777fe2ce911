"""Running this kernel's tools for turns that run in other processes."""

import copy
from collections.abc import Collection
from typing import Any

import anyio

from .._edge._call import validate
from .._loader._host import Host
from .._mounts._hooks import Call
from .._mounts._tool import Tool
from .._storage._runtime import Signal
from .._values import _json
from .._values._errors import CallError, describe, leaves, worth_retrying


class _Loan:
    def __init__(self) -> None:
        self.scope = anyio.CancelScope()

    def halt(self, reason: Exception, *, now: bool = False) -> None:
        self.scope.cancel()


class Lender:
    def __init__(self, host: Host) -> None:
        self.draining = False
        self._host = host
        self._loans: set[_Loan] = set()
        self._ended = Signal()

    async def run(self, tool: Tool, args: dict[str, Any], turn: Any, hooked: Collection[str]) -> bytes:
        self._loans.add(loan := _Loan())
        try:
            with self._host.pin(loan), loan.scope:
                return await self._through_hooks(tool, args, turn, hooked)
        except (Exception, SystemExit) as error:
            raise _call_error(error) from error
        finally:
            self._loans.remove(loan)
            self._ended.fire()
        raise CallError(f'"{tool.name}" was interrupted: its worker stopped or replaced it', code="interrupted")

    async def drain(self, patience: float) -> None:
        self.draining = True
        with anyio.move_on_after(patience):
            while self._loans:
                await self._ended.next.wait()
        for loan in self._loans:
            loan.scope.cancel()

    async def _through_hooks(self, tool: Tool, args: dict[str, Any], turn: Any, hooked: Collection[str]) -> bytes:
        hooks = copy.copy(self._host.generation._hooks)
        hooks.before_call = [hook for hook in hooks.before_call if hook.plugin not in hooked]
        hooks.after_call = [hook for hook in hooks.after_call if hook.plugin not in hooked]
        call, checked = Call(turn.idempotency_key, tool.name, args, tool, None), validate(tool, args)
        if hooks.before_call:
            call = await hooks.run_before_call(turn, call)
            checked = validate(tool, call.args)
        what = f'the result of "{tool.name}"'
        try:
            result = _json.encode(await tool.run(turn, checked), what)
        except (Exception, SystemExit) as error:
            await hooks.run_after_call(turn, call, None, _call_error(error))
            raise
        if hooks.after_call:
            result = _json.encode(await hooks.run_after_call(turn, call, _json.decode(result), None), what)
        return result


def _call_error(error: BaseException) -> CallError:
    first = next(leaves(error))
    code = first.code if isinstance(first, CallError) else None
    return CallError(describe(error), code=code, retry=worth_retrying(error))
