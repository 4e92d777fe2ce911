"""W1 on LangGraph, by LangChain's `create_agent`, with checkpoints in SQLite (WAL, full sync)."""

import itertools
from contextlib import asynccontextmanager
from typing import Annotated

import workload
from langchain.agents import AgentState, create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver


class Scripted(BaseChatModel):
    latency_ms: float
    _llm_type = "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, **_):
        raise NotImplementedError("W1 is asynchronous")

    async def _agenerate(self, messages, **_):
        result = messages[-1].content if messages[-1].type == "tool" else None
        if arguments := await workload.next_arguments(messages, result, self.latency_ms):
            said = AIMessage("", tool_calls=[{"id": f"call_{len(messages)}", "name": "add", "args": arguments}])
        else:
            said = AIMessage(result)
        return ChatResult(generations=[ChatGeneration(message=said)])


class StateOfDeltas(AgentState):
    messages: Annotated[list[AnyMessage], DeltaChannel(lambda held, writes: list(itertools.chain(held, *writes)))]


def make_model(flags):
    if not flags.loopback:
        return Scripted(latency_ms=flags.latency_ms)
    from langchain_anthropic import ChatAnthropic

    url = workload.loopback_url(flags)
    return ChatAnthropic(model=workload.MODEL, max_tokens=1024, base_url=url, api_key=workload.DUMMY_KEY)


@asynccontextmanager
async def open_agent(flags, database):
    async def run_turn(session):
        prompt, thread = {"messages": [HumanMessage(workload.PROMPT)]}, {"configurable": {"thread_id": session}}
        state = await graph.ainvoke(prompt, thread, durability="exit" if flags.exit else None)
        return state["messages"][-1].text

    async with AsyncSqliteSaver.from_conn_string(str(database)) as checkpoints:
        schema = StateOfDeltas if flags.delta else None
        graph = create_agent(make_model(flags), [workload.add], checkpointer=checkpoints, state_schema=schema)
        yield run_turn


if __name__ == "__main__":
    parser = workload.parser(__doc__)
    parser.add_argument("--exit", action="store_true", help="save when the turn ends, and not after each step")
    parser.add_argument("--delta", action="store_true", help="save new messages, and not the whole list")
    workload.run(open_agent, parser.parse_args())
