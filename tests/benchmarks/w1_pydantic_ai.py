"""W1 on Pydantic AI. Each turn loads its conversation from SQLite (WAL, full sync), and saves it at the end."""

from contextlib import asynccontextmanager

import workload
from pydantic_ai import Agent, Conversation
from pydantic_ai.usage import UsageLimits
from pydantic_ai_harness.conversation_store import SqliteConversationStore
from w1_pydantic_model import make_model

UNLIMITED = UsageLimits(request_limit=None)  # the default counts requests over a whole conversation


@asynccontextmanager
async def open_agent(flags, database):
    agent, conversations = Agent(make_model(flags), tools=[workload.add]), SqliteConversationStore(database=database)

    async def run_turn(session):
        so_far = await conversations.load(session) or Conversation(conversation_id=session)
        run = await agent.run(workload.PROMPT, conversation=so_far, usage_limits=UNLIMITED)
        await conversations.save(run.conversation)
        return run.output

    yield run_turn


if __name__ == "__main__":
    workload.run(open_agent, workload.parser(__doc__).parse_args())
