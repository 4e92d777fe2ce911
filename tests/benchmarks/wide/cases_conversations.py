"""Conversations, with the scripted model."""

import json

from quiesce import admin
from quiesce.chat import Caller, Conversations, asgi_app

from .case import case, result, served, together


async def say(chats, id, text):
    async with chats.follow(id, await chats.send(id, text)) as values:
        answers = [message.text async for message in values]
    assert answers[-1].endswith(text)


@case("conversations", "library", usual=20, each={"turn": 1, "commit": 1})
async def long(project, size):
    """{} messages in one conversation, each followed"""
    async with project.kernel() as kernel:
        chats = Conversations(kernel, scope="ann")
        with project.timed():
            for number in range(size):
                await say(chats, "c", f"Note {number}")
        assert len(await chats.messages("c", limit=2 * size)) == 2 * size


@case("conversations", "library", usual=20, each={"turn": 1, "commit": 1})
async def many(project, size):
    """{} new conversations of one user, each followed, and the list of them"""
    async with project.kernel() as kernel:
        chats = Conversations(kernel, scope="ann")
        with project.timed():
            for number in range(size):
                await say(chats, f"c{number}", "Hello")
                assert (await chats.recent()).conversations[0].id == f"c{number}"


@case("conversations", "CLI", usual=20, each={"read": 1}, once={"start": 1})
async def log(project, size):
    """`log` of {} turns"""
    async with project.kernel() as kernel:
        await together(lambda number: kernel.run("agent:default", f"Note {number}", session="s"), size)
    with project.timed():
        assert len(await project.json("log", "s", "--turns")) == size


CLERK = """
[models.clerk]
backend = "scripted"
steps = [
  { calls = [{ name = "double", arguments = { number = 1 } }] },
  { calls = [{ name = "double", arguments = { number = 2 } }] },
  { text = "Done." },
]

[agents.clerk]
model = "clerk"
tools = ["double"]
prefetch = true
"""


@case("prefetch", "library", usual=20, each={"turn": 1})
async def learning(project, size):
    """{} turns of an agent that learns a rule and reads ahead"""
    project.configure(CLERK)
    async with project.kernel() as kernel:
        with project.timed():
            for _ in range(size + 2):
                await result(kernel, "agent:clerk", "Go")
    assert (await project.json("audit"))["prefetch"]["rules"]


@case("prefetch", "CLI", usual=20, each={"turn": 1}, once={"start": 1})
async def forecast(project, size):
    """`audit` of a file of {} conversations"""
    messages = [{"role": "user", "content": "Go"}]
    for number in range(1, 6):
        call = {"id": "c", "name": "get_next", "arguments": {"number": number}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "id": "c", "content": f"[{number + 1}]"},
        ]
    (project.folder / "talks.jsonl").write_text(f"{json.dumps({'messages': messages})}\n" * (size + 2))
    with project.timed():
        assert (await project.json("audit", "talks.jsonl"))["prefetch"]["forecast"]["rules"]


@case("forks", "library", usual=20, each={"turn": 1, "commit": 1, "read": 6})
async def from_a_step(project, size):
    """{} forks from the second step of one turn"""
    project.configure(CLERK)
    async with project.kernel() as kernel:
        await kernel.run("agent:clerk", "Go", session="s")
        with project.timed():
            for number in range(size):
                await admin.fork_session(kernel, "s", f"fork-{number}", step=2)
            await kernel.idle()
        assert (await kernel.history(f"fork-{size - 1}"))[0].result["text"] == "Done."


def app_of(kernel):
    return asgi_app(kernel, lambda request: Caller("ann"))


@case("conversations", "HTTP", usual=20, each={"request": 1, "turn": 1, "commit": 1})
async def ai_sdk(project, size):
    """{} messages in one conversation, by the AI SDK's protocol"""
    async with project.kernel() as kernel, served(app_of(kernel)) as client:
        with project.timed():
            for number in range(size):
                message = {"id": f"m{number}", "role": "user", "parts": [{"type": "text", "text": f"Note-{number}"}]}
                response = await client.post("/ai-sdk/default", json={"id": "c", "message": message})
                assert f"Note-{number}" in response.text


PAINTER = """
[models.painter]
backend = "scripted"
steps = [{ when = "Paint", calls = [{ name = "paint" }] }]

[agents.painter]
model = "painter"
tools = []
"""


@case("client tools", "HTTP", usual=20, each={"request": 4, "turn": 2, "commit": 4, "read": 30})
async def client_tools(project, size):
    """{} messages in one conversation, each with a call to the client, as `useStoredChat` sends and syncs them"""
    project.configure(PAINTER)
    async with project.kernel() as kernel:
        app = asgi_app(kernel, lambda request: Caller("ann"), agents=["painter"])
        async with served(app) as client:
            after = ""

            async def post_and_sync(message):
                body = {"id": "c", "message": message, "tools": {"paint": {}}, "stream": False}
                id = (await client.post("/ai-sdk/painter", json=body)).json()["answer"]
                lines = (await client.get(f"/ai-sdk/painter/c/sync?after={after}")).text.splitlines()
                events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
                return id, events[-2]["messages"][-1]["parts"][-1]

            with project.timed():
                for number in range(size):
                    asking = {"id": f"m{number}", "role": "user", "parts": [{"type": "text", "text": "Paint"}]}
                    answer, call = await post_and_sync(asking)
                    result = call | {"state": "output-available", "output": f"Coat-{number}"}
                    after, last = await post_and_sync({"id": answer, "role": "assistant", "parts": [result]})
                    assert f"Coat-{number}" in last["text"]


@case("conversations", "HTTP", usual=20, once={"request": 20, "read": 200})
async def last_page(project, size):
    """20 reads of the last 10 messages of {} turns"""
    async with project.kernel() as kernel, served(app_of(kernel)) as client:
        chats = Conversations(kernel, scope="ann")
        for number in range(size):
            await chats.send("c", f"Note {number}")
        await kernel.idle()
        with project.timed():
            for _ in range(20):
                response = await client.get("/conversations/c/messages?limit=10")
                assert f"You said: Note {size - 1}" in response.text
