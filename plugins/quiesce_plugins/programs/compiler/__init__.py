"""The skills compiler: a playbook that a model interprets becomes a program that is checked against what it did."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from quiesce import (
    Call,
    Denied,
    Generation,
    Handler,
    Kernel,
    Plugin,
    Tool,
    Turn,
    convert,
    hookimpl,
    lifespan,
    provide,
    settings,
    tool,
)
from quiesce.contracts.compiler import Compiler, Mined, Miner
from quiesce.contracts.control import Approvals, Children
from quiesce.contracts.names import CHILD_KIND
from quiesce.contracts.programs import Programs
from quiesce.contracts.skills import Skills
from quiesce.contracts.tools import Catalogue, Schemas, View
from quiesce.shared.transcripts import Transcript

from ._installed import Installed
from ._names import COMPILE, DEMONSTRATE, PERFORM, PROBE

if TYPE_CHECKING:
    from ._compile import Report
    from ._demonstrate import Demonstrator


@settings
class Settings(msgspec.Struct):
    model: str = "default"
    max_attempts: Annotated[int, msgspec.Meta(ge=1)] = 4
    compile_skill: bool = False


@provide
async def compiler(
    plugin: Plugin, kernel: Kernel, programs: Programs, catalogue: Catalogue, schemas: Schemas, skills: Skills
) -> Compiler:
    installed = Installed(plugin, kernel, programs, catalogue, schemas, skills)
    await installed.sync()
    plugin.spawn(installed.follow)
    return installed


class _Miner:
    def __init__(self, programs: Programs, catalogue: Catalogue) -> None:
        self._programs = programs
        self._catalogue = catalogue

    async def mine(self, mined: Sequence[Transcript], tried: Sequence[Transcript], mounts: Generation | None) -> Mined:
        from .mining._miner import mine

        return await mine(self._programs, mined, tried, self._catalogue.offers(View(mounts)) if mounts else None)


@provide
def miner(programs: Programs, catalogue: Catalogue) -> Miner:
    return _Miner(programs, catalogue)


@lifespan
def mount_compiler(
    plugin: Plugin,
    kernel: Kernel,
    own: Settings,
    programs: Programs,
    catalogue: Catalogue,
    skills: Skills,
    children: Children,
    approvals: Approvals,
) -> None:
    # Any worker may get a part of a build, and few ever do, so its modules are imported on first use.
    async def build(turn: Turn, order: Any) -> "Report":
        from ._compile import Build, Order

        steps = Build(kernel, programs, catalogue, skills, children, own.model, own.max_attempts)
        return await steps.run(turn, convert(order, Order))

    def demonstrator() -> "Demonstrator":
        from ._demonstrate import Demonstrator

        return Demonstrator(kernel, catalogue, approvals)

    @tool(effect="none", meta={"local": True, "ask": True})
    async def compile_skill(name: str, turn: Turn) -> str:
        """Turn a skill that is a procedure into a tool that does the same as code. No effect is performed."""
        report = await build(turn, {"skill": name})
        return f"{report.compiled.provenance.tool} will be a tool within a second of the end of this turn"

    plugin.mount(Handler(COMPILE, lambda turn, event: build(turn, event.data)))
    plugin.mount(Handler(DEMONSTRATE, lambda turn, event: demonstrator().demonstrate(turn, event)))
    for name, run in ((PERFORM, lambda turn, args: demonstrator().perform(turn, args)), (PROBE, _probe)):
        plugin.mount(Tool(name, run, "Part of a demonstration.", "none", kind="compiler", meta={"local": True}))
    if own.compile_skill:
        plugin.mount(compile_skill)


async def _probe(turn: Turn, args: dict[str, Any]) -> tuple[Any, bool]:
    """A call's result, and whether it staged anything."""
    return await turn.call(args["tool"], args["args"]), turn.staged


@hookimpl
def before_call(turn: Turn, call: Call) -> None:
    """A tool that is itself harmless may act through others."""
    if (call.tool.effect != "none" or call.tool.kind == CHILD_KIND) and turn.context.get("demonstrating"):
        raise Denied(f'"{call.name}" has an effect, so it does not run unseen inside a demonstration')
