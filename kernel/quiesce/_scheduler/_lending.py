"""Running this kernel's tools for turns that run in other processes."""

from collections.abc import Collection, Container
from typing import Any

import anyio

from .._loader._host import Host
from .._mounts._failures import TRANSIENT, as_call_error, is_certain, retries_after
from .._mounts._hooks import Call
from .._mounts._table import through_hooks
from .._mounts._tool import Tool
from .._storage._runtime import Runtime
from .._storage._waking import Signal
from .._values._errors import CallError
from .._values._records import Effect


class _Loan:
    def __init__(self, tool: Tool) -> None:
        self.cancel_scope = anyio.CancelScope()
        self._tool = tool

    def interrupt(self, reason: Exception, replaced: Container[str]) -> bool:
        if self._tool.effect == "none" or self._tool.name in replaced:
            self.cancel_scope.cancel()
        return self.cancel_scope.cancel_called


class Lender:
    def __init__(self, runtime: Runtime, host: Host) -> None:
        self._runtime = runtime
        self.draining = False
        self._host = host
        self._loans: set[_Loan] = set()
        self._ended = Signal()

    async def run(self, tool: Tool, args: dict[str, Any], turn: Any, hooked: Collection[str]) -> bytes:
        hooks = self._host.table.hooks.without_call_hooks(hooked)
        call = Call(turn.idempotency_key, tool.name, args, tool, None)

        started: Effect = "none"
        may_have_acted = False
        is_transient = False

        def as_failure(error: BaseException) -> CallError:
            return as_call_error(error, started, in_doubt=may_have_acted)

        async def invoke(call: Call, checked: Any) -> Any:
            nonlocal started, may_have_acted, is_transient
            started = tool.effect
            try:
                result = await self._run_in_slot(tool, turn, checked)
            except Exception as error:
                if not is_certain(error):
                    may_have_acted = started != "none"
                    is_transient = retries_after(tool, error) > 0
                raise
            may_have_acted = started != "none"
            return result

        loan = _Loan(tool)
        self._loans.add(loan)
        try:
            with self._host.pin(loan), loan.cancel_scope:
                return bytes(await through_hooks(hooks, turn, call, invoke, as_failure=as_failure))
        except (Exception, SystemExit) as error:
            raw = as_failure(error)
            code = TRANSIENT if is_transient and raw.code == CallError.code else raw.code
            raise CallError(await hooks.run_show_error(error, str(raw)), code=code, retry=raw.retry) from error
        finally:
            self._loans.remove(loan)
            self._ended.fire()
        raise CallError(f'"{tool.name}" was interrupted: its worker stopped or replaced it', code="interrupted")

    async def _run_in_slot(self, tool: Tool, turn: Any, args: Any) -> Any:
        if not getattr(tool.run, "in_thread", False):
            return await tool.run(turn, args)
        async with self._runtime.thread_for(tool.name):
            return await tool.run(turn, args)

    async def drain(self, patience: float) -> None:
        self.draining = True
        with anyio.move_on_after(patience):
            while self._loans:
                await self._ended.next.wait()
        for loan in self._loans:
            loan.cancel_scope.cancel()
