"""Checking a program against the tools mounted now, and running it as calls of the turn."""

import ast
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import anyio

from quiesce import CallError, Turn
from quiesce.contracts.context import PAST_EFFECTS, PROGRAM_DEPTH, TOOL_CALL
from quiesce.contracts.names import LOAD_HANDLE
from quiesce.contracts.programs import Signature
from quiesce.contracts.tools import Catalogue, Lenience, Offer
from quiesce.shared.past_effects import PastEffects

from ._host_calls import HostFunction
from ._lint import lint, parse
from ._recorded import call_in_fork
from ._sandbox import Limits, Sandbox, refusal
from ._signature import signature_of

_HANDLE = re.compile(r"result_[0-9a-f]{16}")
_HEADER = "from typing import Any, Literal, NotRequired, TypedDict"
_VERDICTS = 4096
_LISTED = 20


class _Program:
    """Code, with the stubs of only those tools that it names: the check's cost follows their number."""

    def __init__(self, code: str, offers: Mapping[str, Offer]) -> None:
        self.code = code
        self.tree = parse(code)
        names = {node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)}
        names -= _defined(self.tree)
        self.tools = {offer.alias: offer for offer in offers.values() if offer.alias in names}
        self.handles = sorted(filter(_HANDLE.fullmatch, names))
        declared = [*(offer.stub for offer in self.tools.values()), *(f"{handle}: Any" for handle in self.handles)]
        self.stubs = "\n".join([_HEADER, *declared])
        self.digest = hashlib.sha256(f"{code}\0{self.stubs}".encode()).hexdigest()
        # Models write `asyncio.gather` and forget the import, which is not worth a round trip.
        self.imports: list[str] = [module for module in ("asyncio", "json") if module in names]


def _defined(tree: ast.Module) -> set[str]:
    """Names that the program takes for its own functions and imports."""
    imported = {(node.asname or node.name) for node in ast.walk(tree) if isinstance(node, ast.alias)}
    return imported | {node.name for node in tree.body if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))}


class Runner:
    def __init__(self, sandbox: Sandbox, catalogue: Catalogue, limits: Limits, lenience: Lenience | None) -> None:
        self._lenience = lenience
        self._sandbox = sandbox
        self._catalogue = catalogue
        self._limits = limits
        self._passed: dict[str, None] = {}

    def signature(self, code: str) -> Signature:
        return signature_of(code)

    async def check(self, turn: Turn, code: str) -> str:
        return (await self._checked(turn, code)).digest

    async def run(self, turn: Turn, code: str) -> Any:
        return await self._run(turn, await self._checked(turn, code), "", {})

    async def call(self, turn: Turn, code: str, function: str, args: Mapping[str, Any], checked: str = "") -> Any:
        program = await self._checked(turn, code, checked)
        return await self._run(turn, program, f"\nawait {function}(**_arguments)", {"_arguments": dict(args)})

    async def rehearse(self, code: str, functions: Mapping[str, HostFunction], inputs: Mapping[str, Any]) -> Any:
        with anyio.move_on_after(self._limits.timeout):
            return await self._sandbox.run(code, _Program(code, {}).imports, functions, dict(inputs), 0.0, "")
        raise CallError(f"the program ran past {self._limits.timeout:g} s", retry=False)

    async def _checked(self, turn: Turn, code: str, checked: str = "") -> _Program:
        program = _Program(code, self._catalogue.offers(turn))
        if program.digest != checked and program.digest not in self._passed:
            lint(code, program.tree, program.tools)
            await self._sandbox.check(code, program.stubs, program.imports)
            self._passed[program.digest] = None
            if len(self._passed) > _VERDICTS:
                del self._passed[next(iter(self._passed))]
        return program

    async def _run(self, turn: Turn, program: _Program, ending: str, inputs: dict[str, Any]) -> Any:
        depth = turn.context.get(PROGRAM_DEPTH, 0)
        if depth >= self._limits.max_depth:
            raise refusal([f"programs are nested more than {self._limits.max_depth} deep"])
        asked_in, model_call = turn.context.get(TOOL_CALL) or ("", "")
        turn.keep_calls(model_call if asked_in == turn.id else "")  # for a fork, which must not repeat them
        past = PastEffects(turn, self._lenience) if PAST_EFFECTS in turn.context else None
        calls = _Calls(turn.with_context(**{PROGRAM_DEPTH: depth + 1}), self._limits, past)
        for handle in program.handles:
            inputs[handle] = await turn.call(LOAD_HANDLE, {"handle": handle})
        functions = {alias: calls.function(offer) for alias, offer in program.tools.items()}
        try:
            with turn.awake_time(), anyio.move_on_after(self._limits.timeout), calls.cancel_scope:
                return await self._sandbox.run(
                    program.code + ending, program.imports, functions, inputs, turn.now(), turn.new_id()
                )
            made = f"made more than {self._limits.max_calls} calls"
            raise CallError(
                f"the program {made if calls.cancel_scope.cancel_called else f'ran past {self._limits.timeout:g} s'}",
                retry=False,
            )
        except CallError as error:
            more = [f"and {len(calls.effects) - _LISTED} more"] if len(calls.effects) > _LISTED else []
            effects = ", ".join([*calls.effects[:_LISTED], *more])
            raise CallError(
                f"{error}\nCalls with effects, already tried: {effects}" if effects else str(error),
                retry=error.retry and not effects,
            ) from None


class _Calls:
    """The only way out of the sandbox."""

    def __init__(self, turn: Turn, limits: Limits, past: PastEffects | None) -> None:
        self.cancel_scope = anyio.CancelScope()
        self.effects: list[str] = []
        self._turn = turn
        self._past = past
        self._left = limits.max_calls
        self._slots = anyio.Semaphore(limits.max_parallel, fast_acquire=True)

    def function(self, offer: Offer) -> HostFunction:
        async def call(**arguments: Any) -> Any:
            self._left -= 1
            if self._left < 0:  # not an exception, which the program could catch and go on from
                self.cancel_scope.cancel()
                await anyio.sleep_forever()
            async with self._slots:
                args = {offer.parameters.get(name, name): value for name, value in arguments.items()}
                if offer.tool.effect != "none":
                    self.effects.append(f"{offer.alias}({str(arguments)[:200]})")
                if self._past:
                    return await call_in_fork(self._turn, self._past, offer, args)
                return await self._turn.call(offer.tool.name, args)

        return call
