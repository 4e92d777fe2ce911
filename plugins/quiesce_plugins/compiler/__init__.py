"""The skills compiler: a playbook that a model interprets becomes a program that is checked against what it did."""

from typing import Annotated, Any

import msgspec

from quiesce import Event, Handler, Kernel, Plugin, Turn, lifespan, provide, settings, tool
from quiesce.contracts.compiler import Compiler
from quiesce.contracts.control import Approvals, Children
from quiesce.contracts.programs import Programs
from quiesce.contracts.skills import Skills
from quiesce.contracts.tools import Catalogue, Schemas

from ._compile import COMPILE, Build, Order
from ._demonstrate import Demonstrator, before_call
from ._installed import Installed

__all__ = ["before_call"]


@settings
class Settings(msgspec.Struct):
    model: str = "default"
    attempts: Annotated[int, msgspec.Meta(ge=1)] = 4
    tool: bool = False


@provide
async def compiler(
    plugin: Plugin, kernel: Kernel, programs: Programs, catalogue: Catalogue, schemas: Schemas, skills: Skills
) -> Compiler:
    installed = Installed(plugin, kernel, programs, catalogue, schemas, skills)
    await installed.sync()
    plugin.spawn(installed.follow)
    return installed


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
    build = Build(kernel, programs, catalogue, skills, children, own.model, own.attempts)

    @tool(effect="none", meta={"local": True, "ask": True})
    async def compile_skill(name: str, turn: Turn) -> str:
        """Turn a skill that is a procedure into a tool that does the same as code. No effect is performed."""
        report = await build.run(turn, Order(skill=name))
        return f"{report.compiled.provenance.tool} will be a tool from the next turn on"

    async def run(turn: Turn, event: Event) -> Any:
        return await build.run(turn, event.data_as(Order))

    plugin.mount(Handler(COMPILE, run))
    for service in Demonstrator(kernel, catalogue, approvals).mounts():
        plugin.mount(service)
    if own.tool:
        plugin.mount(compile_skill)
