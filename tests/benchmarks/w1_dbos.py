"""W1 on Pydantic AI with DBOS on SQLite (full sync). A turn is a workflow, given the history, and a call is a step."""

from collections import defaultdict
from contextlib import asynccontextmanager

import workload
from dbos import DBOS
from pydantic_ai import Agent
from pydantic_ai.durable_exec.dbos import DBOSDurability
from w1_pydantic_model import make_model


@asynccontextmanager
async def open_agent(flags, database):
    quiet = {"log_level": "ERROR", "enable_otlp": False}
    DBOS(config={"name": "benchmark", "system_database_url": f"sqlite:///{database}", **quiet})
    agent = Agent(make_model(flags), name="adder", tools=[DBOS.step()(workload.add)], capabilities=[DBOSDurability()])
    histories = defaultdict(list)

    @DBOS.workflow()
    async def continue_from(history):
        run = await agent.run(workload.PROMPT, message_history=history)
        return run.new_messages(), run.output

    async def run_turn(session):
        added, text = await continue_from(histories[session])
        histories[session] += added
        return text

    DBOS.launch()
    try:
        yield run_turn
    finally:
        DBOS.destroy()


if __name__ == "__main__":
    workload.run(open_agent, workload.parser(__doc__).parse_args())
