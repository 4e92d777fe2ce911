"""Runs the graph for a turn, with the session's log in place of its checkpointer."""

import asyncio
import copy
from functools import partial
from typing import Any

import anyio
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command, Interrupt

from quiesce import InvalidInput, Permanent
from quiesce.adapters import Run, current_turn
from quiesce.contracts.agent import Answer, Hosted
from quiesce.contracts.messages import ToolCall

from ._messages import MESSAGES, call_of
from ._middleware import MARK, ShowText
from ._survey import asking_a_decision_model, may_change_text, middleware_of
from ._values import dump, load

Graph = CompiledStateGraph[Any, Any, Any, Any]

_OF_EVERY_AGENT = {"messages", "jump_to", "structured_response", MARK}
# LangChain's own middleware whose steps touch nothing outside the state, but for a chat model.
_PURE = (
    "HumanInTheLoop",
    "ModelCallLimit",
    "ToolCallLimit",
    "PII",
    "TodoList",
    "ContextEditing",
    "Summarization",
    "ToolSearch",
)


class LangChain:
    dialect = MESSAGES

    def __init__(self, graph: Graph, config: RunnableConfig) -> None:
        self._graph = graph.copy({"checkpointer": None})
        self._config = config
        self._graph.nodes = {name: _off_the_loop(name, node) for name, node in graph.nodes.items()}
        self._keys = {*graph.builder.channels} - _OF_EVERY_AGENT
        self._steps = sorted({name.rpartition(".")[0] for name in graph.nodes if "." in name})

    def survey(self) -> Hosted:
        graph = self._graph
        if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
            raise InvalidInput("interrupt_before and interrupt_after are not durable: use HumanInTheLoopMiddleware")
        if any(step.startswith("ShellToolMiddleware") for step in self._steps):
            raise InvalidInput("the shell of ShellToolMiddleware does not outlive its process: use the mounted one")
        middleware = middleware_of(graph)
        for name in asking_a_decision_model(middleware):
            problem = "which cannot be journalled or counted: ask a chat model in middleware of your own"
            raise InvalidInput(f"{name} asks a decision model, {problem}")
        again = "run again after a crash or a wait, so they must have no effect"
        unjournalled = [step for step in self._steps if not step.startswith(_PURE)]
        return Hosted(
            tools=frozenset(getattr(graph.nodes["tools"].bound, "tools_by_name", ())),
            not_durable=tuple(f"the steps of {step} {again}" for step in unjournalled),
            checks_output=may_change_text(middleware),
        )

    async def run(self, run: Run[BaseMessage]) -> Answer | str:
        own: RunnableConfig = {"configurable": {"thread_id": current_turn().session}}
        config = merge_configs(self._config, own, {"callbacks": [ShowText()]} if run.streams else None)
        try:
            if self._keys or self._steps:
                state = await self._run_with_state(run, config)
            else:
                messages = [*run.history, *run.translated(run.prompt)]
                state = await self._graph.ainvoke({"messages": messages}, config, context=run.dependencies)
        except GraphRecursionError as error:
            raise Permanent(f"the agent did not finish: {error}") from None
        if "__interrupt__" in state:
            raise Permanent("a middleware calls interrupt(), and only that of HumanInTheLoopMiddleware can be answered")
        await run.save(state["messages"], {key: dump(value) for key, value in state.items() if key in self._keys})
        last = state["messages"][-1]
        output = state.get("structured_response")
        if output is None:
            return str(last.text)
        return run.typed_answer(output)

    async def _run_with_state(self, run: Run[BaseMessage], config: RunnableConfig) -> dict[str, Any]:
        """Only a checkpointer reaches a graph's private keys, or gets past an interrupt. This one lasts an attempt."""
        graph = self._graph.copy({"checkpointer": InMemorySaver()})
        given: Any = {"messages": [*run.history, *run.translated(run.prompt)]}
        kept = {key: load(value) for key, value in run.state.items() if key in self._keys}
        if kept:
            await graph.aupdate_state(config, kept, as_node="model")  # as input, its private keys would be dropped
        while True:
            result = await graph.ainvoke(given, config, context=run.dependencies, durability="exit")
            state: dict[str, Any] = (await graph.aget_state(config)).values
            interrupts = result.get("__interrupt__")
            if not interrupts:
                return state
            given = Command(resume=await _decisions(run, interrupts, state["messages"]))


def _off_the_loop(name: str, node: Any) -> Any:
    """LangGraph runs a sync hook on the event loop, where a model that it asks could not be a call of the turn."""
    if name.startswith(_PURE) or getattr(node.bound, "afunc", True):
        return node
    bound = copy.copy(node.bound)
    bound.afunc = partial(asyncio.to_thread, bound.func)
    return node.copy({"bound": bound})


async def _decisions(run: Run[Any], interrupts: list[Interrupt], messages: list[BaseMessage]) -> dict[str, Any]:
    """What HumanInTheLoopMiddleware asks for becomes our approvals, all open at once."""
    calls = [*map(call_of, next(each for each in reversed(messages) if isinstance(each, AIMessage)).tool_calls)]
    resumed: dict[str, Any] = {}

    def asked_about(action: dict[str, Any]) -> ToolCall:
        call = next(call for call in calls if (call.name, call.arguments) == (action["name"], action["args"]))
        calls.remove(call)
        return call

    async def decide(call: ToolCall, decision: dict[str, Any]) -> None:
        denial = await run.approve(call)
        decision.update({"type": "reject", "message": denial} if denial else {"type": "approve"})

    asking: list[tuple[ToolCall, dict[str, Any]]] = []
    for interrupt in interrupts:
        value = interrupt.value if isinstance(interrupt.value, dict) else {}
        if "action_requests" in value:
            batch = [(asked_about(action), dict[str, Any]()) for action in value["action_requests"]]
            resumed[interrupt.id] = {"decisions": [decision for _, decision in batch]}
            asking += batch
        elif value.get("type") == "tool_approval":
            asking.append((asked_about(value), resumed.setdefault(interrupt.id, {})))
        else:
            raise Permanent("a middleware calls interrupt(), and only HumanInTheLoopMiddleware's can be answered")
    async with anyio.create_task_group() as tasks:
        for call, decision in asking:
            tasks.start_soon(decide, call, decision)
    return resumed
