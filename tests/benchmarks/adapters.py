"""What durability adds to a turn of W1 on another framework, over that framework alone, which stores nothing.

All run in one process, on SQLite at full sync, in short interleaved rounds. Each turn is a new conversation,
but with --history one conversation grows.
"""

import argparse
import asyncio
import importlib
import statistics
import sys
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import workload

from quiesce import Committed, Kernel
from quiesce.contracts.messages import ToolCall, ToolResult

sys.path.append(str(Path(__file__).parents[2]))
BARE = "alone"


def reply(messages, *_):
    last = messages[-1].content[0]
    total = int(last.parts[0].text) if isinstance(last, ToolResult) else 0
    return str(total) if total == workload.STEPS else [ToolCall(f"call_{len(messages)}", "add", {"a": total, "b": 1})]


@asynccontextmanager
async def on_quiesce(mounted, database):
    async def run_turn(session):
        ending = await kernel.run("adder", workload.PROMPT, session=session)
        assert isinstance(ending, Committed), ending
        return ending.result["text"]

    async with Kernel({"url": f"sqlite:///{database}"}, plugins=[mounted]) as kernel:
        yield run_turn


async def runners_of(framework, stack, folder, with_dbos):
    rig, flags = (
        importlib.import_module(f"tests.plugins.adapters.on_{framework}"),
        SimpleNamespace(loopback=0, latency_ms=0),
    )
    agent = bare = streaming = rig.agent(reply, [workload.add])
    if framework == "pydantic_ai":  # with the model that the peers' benchmark gives it, and DBOS
        from w1_pydantic_model import make_model

        agent = bare = rig.Agent(make_model(flags), tools=[workload.add])
    elif framework == "langchain":
        bare = rig.create_agent(rig.Scripted(reply=reply), [workload.add], system_prompt="Be brief.")
    runners = {BARE: lambda session: rig.run_plainly(bare, workload.PROMPT)}
    for number, (name, given, options) in enumerate(
        [
            ("quiesce", agent, {"stream": False}),
            ('quiesce, `effects={"add": "none"}`', agent, {"stream": False, "effects": {"add": "none"}}),
            ("quiesce, streaming", streaming, {}),
        ]
    ):
        mounted = rig.durable(given, name="adder", **options)
        runners[name] = await stack.enter_async_context(on_quiesce(mounted, folder / f"{framework}{number}.db"))
    if framework == "pydantic_ai":
        idle = rig.Agent(
            make_model(flags), name="adder", tools=[workload.add], capabilities=[engine_that_does_nothing()]
        )
        runners["an engine that stores nothing"] = lambda session: rig.run_plainly(idle, workload.PROMPT)
        runners["alone, streaming"] = lambda session: streamed(streaming)
    if framework == "langchain":
        runners["middleware that does nothing"] = lambda session: rig.run_plainly(agent, workload.PROMPT)
    if framework == "pydantic_ai" and with_dbos:
        from w1_dbos import open_agent

        runners["DBOS"] = await stack.enter_async_context(open_agent(flags, folder / "dbos.db"))
    return runners, bare


def engine_that_does_nothing():
    """What Pydantic AI's own layer for durable engines costs."""
    from pydantic_ai import durable_exec

    class Backend(durable_exec.JournalCallableOperationBackend):
        async def execute(self, *, body, **_):
            return await body()

    class Engine(durable_exec.BaseDurabilityCapability):
        nouns = {"durable_unit_noun": "step", "durable_container_noun": "run"}  # noqa: RUF012
        engine_spec = durable_exec.DurabilityEngineSpec(engine_name="none", codec=durable_exec.JSON_CODEC, **nouns)
        in_durable_context = True

        def get_durable_operation_backend(self):
            config = durable_exec.RoleBasedOperationConfig(model={}, event={}, capability={}, tool={})
            return Backend(agent_name="adder", config=config)

    return Engine()


async def streamed(agent):
    async def consume(ctx, events):
        async for _ in events:
            pass

    return (await agent.run(workload.PROMPT, event_stream_handler=consume)).output


async def measure(framework, folder, options):
    async with AsyncExitStack() as stack:
        runners, _ = await runners_of(framework, stack, folder, not options.no_dbos)
        sessions = map(str, count())
        times = {name: [] for name in runners}
        for round in range(options.rounds + 1):
            for name, run_turn in runners.items():
                for _ in range(options.turns if round else workload.WARM_UP):
                    workload.counts.clear()
                    with workload.Stopwatch() as watch:
                        answer = await run_turn(next(sessions))
                    assert (answer, workload.counts["tool"]) == (str(workload.STEPS), workload.STEPS)
                    times[name] += [watch.ms] if round else []
    bare = statistics.median(times[BARE])
    for name, all_ms in times.items():
        ms = statistics.median(all_ms)
        print(f"| {framework} | {name} | {ms:.1f} | {ms - bare:.1f} | {ms / bare - 1:.0%} |")


def conversation_alone(framework, agent):
    """Runs turn after turn of one conversation, which is kept in memory."""
    history = []

    async def run_turn(session):
        if framework == "pydantic_ai":
            result = await agent.run(workload.PROMPT, message_history=history)
            history[:] = result.all_messages()
            return result.output
        if framework == "langchain":
            history[:] = (await agent.ainvoke({"messages": [*history, workload.PROMPT]}))["messages"]
            return history[-1].text
        result = await importlib.import_module("agents").Runner.run(
            agent, [*history, {"role": "user", "content": workload.PROMPT}]
        )
        history[:] = result.to_input_list()
        return result.final_output

    return run_turn


async def measure_history(framework, folder, options):
    """In CPU time, as medians of the five turns up to a tenth of the length, and of the last five."""
    async with AsyncExitStack() as stack:
        runners, bare = await runners_of(framework, stack, folder, with_dbos=False)
        pair = [conversation_alone(framework, bare), runners["quiesce"]]
        times = [[], []]
        for _ in range(options.history):
            for run_turn, taken in zip(pair, times, strict=True):
                with workload.Stopwatch() as watch:
                    assert await run_turn("long") == str(workload.STEPS)
                taken.append(watch.cpu_ms)
    for end in (max(options.history // 10, 1), options.history):
        alone, hosted = (statistics.median(taken[max(end - 5, 0) : end]) for taken in times)
        print(f"| {framework} | turn {end} | {hosted:.1f} | {hosted - alone:.1f} | {hosted / alone - 1:.0%} |")


def main():
    frameworks = ["pydantic_ai", "openai_agents", "langchain"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=frameworks, default=frameworks)
    parser.add_argument("--rounds", type=workload.positive, default=8)
    parser.add_argument("--turns", type=workload.positive, default=5, help="in each round")
    parser.add_argument("--no-dbos", action="store_true")
    parser.add_argument("--history", type=workload.positive, metavar="TURNS")
    options = parser.parse_args()
    workload.go_offline()
    print("| Framework | Run | Median, ms | Added, ms | Added |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for framework in options.only:
            asyncio.run((measure_history if options.history else measure)(framework, Path(folder), options))


if __name__ == "__main__":
    main()
