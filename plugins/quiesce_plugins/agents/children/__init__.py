"""Subagents, pipelines and background jobs: turns that start other turns."""

from typing import Any

import msgspec

from quiesce import Config, Kernel, Plugin, Tool, Turn, convert, hookimpl, json_schema, lifespan, provide, settings
from quiesce.contracts.control import Children
from quiesce.contracts.keys import Cleanup
from quiesce.contracts.names import CHILD_KIND, agent_handler
from quiesce.shared.sections import warn_of_unknown_agents

from ._children import RUN, START, Family, finish_job, run_child, start_child
from ._endings import keys_of
from ._lanes import Lanes

__all__ = ["finish_job"]


@settings
class Settings(msgspec.Struct):
    agents: dict[str, str] = {}  # the agents to offer as tools, each with what it is for


class _Task(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str
    background: bool = False


@provide
def children() -> Children:
    return Family()


@lifespan
def mount_subagents(plugin: Plugin, kernel: Kernel, config: Config, own: Settings, family: Children) -> None:
    plugin.mount(Tool(RUN, run_child, "Runs a child turn.", "none", kind=CHILD_KIND, meta={"local": True}))
    plugin.mount(Tool(START, start_child, "Starts a child turn.", "none", kind=CHILD_KIND, meta={"local": True}))
    for part in Lanes(kernel).mounts():
        plugin.mount(part)
    for name, purpose in own.agents.items():
        plugin.mount(_subagent(name, purpose, family))
    if own.agents:
        plugin.spawn(warn_of_unknown_agents, kernel, config, "plugin.children.agents", own.agents)


@hookimpl
async def delete_session(session: str, scope: str | None, cleanup: Cleanup) -> None:
    await cleanup.drop(keys_of(session, scope))


def _subagent(name: str, purpose: str, family: Children) -> Tool:
    async def ask(turn: Turn, task: _Task) -> Any:
        if task.background:
            return f"started job {await family.start(turn, agent_handler(name), task.prompt)}; its outcome will follow"
        return await family.run(turn, agent_handler(name), task.prompt)

    schema = {key: value for key, value in json_schema(_Task).items() if key != "title"}
    description = f"{purpose}\nIt sees only the prompt. With `background`, go on now and be told its answer later."
    return Tool(
        f"ask_{name}",
        ask,
        description,
        "none",
        input_schema=schema,
        validate=lambda args: convert(args, _Task),
        meta={"local": True},
    )
