"""The same Pydantic AI agent on DBOS, for `kills.py`. A turn is a workflow, and each tool is a step."""

from dbos import DBOS, SetWorkflowID
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.usage import UsageLimits

from tests.plugins.adapters import on_pydantic_ai as rig
from tests.plugins.adapters.script import in_our_words, words_in


async def talk(episode):
    url = f"sqlite:///{episode.folder}/state.db"
    DBOS(config={"name": "kills", "system_database_url": url, "log_level": "ERROR", "application_version": "1"})
    tools = [rig.any_arguments(name, DBOS.step(name=name)(episode.tool(name))) for name in episode.tools]
    options = {"instructions": episode.instructions, "name": "airline", "capabilities": [DBOSDurability()]}
    agent = rig.agent(episode.reply, tools, **options)

    @DBOS.workflow(max_recovery_attempts=1000)
    async def answer(prompt, history):
        run = await agent.run(prompt, message_history=history, usage_limits=UsageLimits(request_limit=None))
        return run.new_messages()

    DBOS.launch()  # which takes up the workflow that was killed
    history = []
    for number, prompt in enumerate(episode.prompts):
        if await DBOS.get_workflow_status_async(str(number)):
            handle = await DBOS.retrieve_workflow_async(str(number))
        else:
            with SetWorkflowID(str(number)):
                handle = await DBOS.start_workflow_async(answer, prompt, history)
        history = [*history, *await handle.get_result(polling_interval_sec=0.02)]
    return words_in(in_our_words(rig.DIALECT, history))
