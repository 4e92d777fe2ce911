"""W1 on the OpenAI Agents SDK, without tracing. History is in a `SQLiteSession` (WAL, full sync)."""

import json
from contextlib import asynccontextmanager, closing

import workload
from agents import Agent, Model, ModelResponse, Runner, SQLiteSession, Usage, function_tool, set_tracing_disabled
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText


class Scripted(Model):
    def __init__(self, latency_ms):
        self._latency_ms = latency_ms

    async def get_response(self, system_instructions, input, *_, **__):
        result, id = input[-1].get("output"), f"item_{len(input)}"
        if arguments := await workload.next_arguments(input, result, self._latency_ms):
            said = ResponseFunctionToolCall(
                type="function_call", name="add", call_id=id, arguments=json.dumps(arguments)
            )
        else:
            content = [ResponseOutputText(type="output_text", annotations=[], text=result)]
            said = ResponseOutputMessage(type="message", role="assistant", status="completed", id=id, content=content)
        return ModelResponse([said], Usage(), None)

    def stream_response(self, *_, **__):
        raise NotImplementedError("W1 does not stream")


@asynccontextmanager
async def open_agent(flags, database):
    set_tracing_disabled(True)
    agent = Agent("adder", model=Scripted(flags.latency_ms), tools=[function_tool(workload.add)])

    async def run_turn(session):
        with closing(SQLiteSession(session, database)) as history:
            return (await Runner.run(agent, workload.PROMPT, session=history)).final_output

    # Were no connection left open, the end of each turn would pay for a checkpoint of the write-ahead log.
    with closing(SQLiteSession("held-open", database)) as held:
        await held.get_items()
        yield run_turn


if __name__ == "__main__":
    parser = workload.parser(__doc__)
    flags = parser.parse_args()
    if flags.loopback:
        parser.error("this peer has no Anthropic model class of its own")
    workload.run(open_agent, flags)
