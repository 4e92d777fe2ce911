"""Requests that no framework reports: those of a provider's own SDK, and those that fail or are cancelled."""

import asyncio
import threading
from contextlib import suppress

import anyio
import anyio.to_thread
import httpx2
import pytest
from anthropic import AsyncAnthropic
from openai import OpenAI

from quiesce import Failed, hookimpl
from quiesce.adapters import current_turn
from quiesce.contracts.messages import Message, Text, ToolCall
from quiesce.contracts.model import Request
from tests.plugins.adapters import services
from tests.plugins.adapters.differential import Case, Run, finish, hosting, tokens_in
from tests.plugins.adapters.recorded import DUMMY_KEY, http_client, openai_client, serving_chat
from tests.plugins.models.dialects import chat_answer, sse
from tests.support import until

WHY = [{"role": "user", "content": "why"}]
OF_THE_AGENT = 30  # tokens, in its two requests


def broken_off(*blocks):
    status, headers, stream = chat_answer([*blocks])
    first = stream[: stream.index("\n\n")].replace('"delta": {', '"delta": {"role": "assistant", ')
    first = first.replace('"model": "m"', '"model": "gpt-4o"')
    return status, headers, first + '\n\ndata: {"error": {"message": "lost", "code": "brand_new"}}\n\n'


def claude_s_events():
    usage = {"input_tokens": 4, "output_tokens": 1, "cache_read_input_tokens": 6}
    message = {"id": "m", "role": "assistant", "model": "claude-sonnet-4-6", "content": [], "usage": usage}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "word " * 400}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 5}},
        {"type": "message_stop"},
    ]


def serving(world):
    """As the world does, with other providers' APIs and a model "broken"."""

    def on_chat(body):
        return broken_off(Text("word " * 400)) if body["model"] == "broken" else world(body)

    def on_another_path(request):
        if request.path == "/v1/messages":
            events = claude_s_events()
            return sse(events[:-2] if "never-ends" in request.json["model"] else events, named=True)
        if request.path.endswith(":generateContent"):
            usage = {"promptTokenCount": 10, "candidatesTokenCount": 2, "thoughtsTokenCount": 3}
            return 200, {}, {"modelVersion": "gemini-2.5-flash", "usageMetadata": usage}
        if request.path == "/responses":
            return services.saying(request.json, "Helped.", None)
        if request.path == "/embeddings":
            return services.embeddings(request.json)
        return 200, {}, {"choices": ["red"], "usage": {"input_tokens": 7}}

    return serving_chat(on_chat, on_another_path)


async def whole(url):
    await openai_client(url).chat.completions.create(model="gpt-4o", messages=WHY)


async def in_a_thread(url):
    client = OpenAI(base_url=url, api_key=DUMMY_KEY, http_client=httpx2.Client(verify=False, trust_env=False))
    await anyio.to_thread.run_sync(lambda: [*client.responses.create(model="gpt-4o", input=WHY, stream=True)])


async def streamed(url):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    async for _ in await openai_client(url).chat.completions.create(model="gpt-4o", messages=WHY, **options):
        pass


async def embedded(url):
    await openai_client(url).embeddings.create(model="text-embedding-3-small", input=["why"])


def claude_s_stream(url, model):
    client = AsyncAnthropic(base_url=url, api_key=DUMMY_KEY, http_client=http_client())
    return client.messages.stream(model=model, max_tokens=9, messages=WHY)


async def of_claude(url):
    async with claude_s_stream(url, "claude-sonnet-4-6") as stream:
        await stream.get_final_message()


async def with_no_sdk(url):
    await http_client().post(f"{url}/models/gemini-2.5-flash:generateContent", json={"contents": []})


async def of_no_model(url):
    await http_client().post(f"{url}/polls/1/completions", json={"model": "bicycle"})
    return 0


async def of_our_own_backend(url):
    await current_turn().call("model:ours", {"request": Request([Message("user", [Text("why")])])})


class UnreportedSuite:
    def asking(self, url, ask):
        async def consult() -> str:
            """Ask another model."""
            with suppress(Exception):
                await ask()
            return "asked"

        return Case(self.rig.on_chat(url, tools=[consult]))

    @pytest.mark.parametrize(
        "ask", [whole, in_a_thread, streamed, embedded, of_claude, with_no_sdk, of_no_model, of_our_own_backend]
    )
    async def test_a_request_that_a_tool_makes_by_itself_is_counted_and_priced_once(self, world, ask, monkeypatch):
        spent = []

        async def note():
            tokens = await ask(url)
            spent.append(15 if tokens is None else tokens)

        @hookimpl
        async def before_call(turn, call):
            if call.tool.name == "model:shop":
                await turn.wait(f"go/{call.id}")

        monkeypatch.setenv("OPENAI_API_KEY", DUMMY_KEY)
        with serving(world) as url:
            config = {"models": {"ours": {"backend": "openai", "base_url": url, "model": "gpt-4o"}}}
            found = Run()
            async with (
                hosting(self.rig, self.asking(url, note), before_call, config=config) as kernel,
                kernel.watch("s", found.watch),
            ):
                await kernel.send("shop", "consult {}", session="s")
                record = await finish(kernel, found)
        assert [tokens_in(record) - OF_THE_AGENT] == spent
        assert all(each.amounts["cost"] > 0 for each in record.usage)

    @pytest.mark.parametrize("reads_on", [True, False])
    async def test_a_tool_s_stream_that_fails_or_is_dropped_is_estimated(self, world, reads_on):
        kept = []

        async def ask(url):
            kept.append(await openai_client(url).chat.completions.create(model="broken", messages=WHY, stream=True))
            await anext(kept[0])
            if reads_on:
                await anext(kept[0])

        assert 250 < await self.tokens_of_a_helper(world, ask) < 290
        await kept[0].close()

    async def test_claude_s_stream_that_is_left_has_its_own_count_of_the_input(self, world):
        async def ask(url):
            async with claude_s_stream(url, "claude-that-never-ends") as stream:
                await anext(stream.text_stream)

        assert await self.tokens_of_a_helper(world, ask) == 4 + 6 + 500

    @pytest.mark.parametrize("outlives_the_turn", [False, True])
    async def test_a_task_that_a_tool_leaves_running_may_ask_a_model(self, world, outlives_the_turn):
        may_ask = asyncio.Event()
        tasks = []

        async def later():
            await may_ask.wait()
            return await self.rig.run_plainly(self.rig.on_chat(world.url, "helper"), "why")

        async def start() -> str:
            """Leave a task running."""
            tasks.append(asyncio.create_task(later(), name="idle"))
            return "started"

        async def collect() -> str:
            """Wait for that task."""
            may_ask.set()
            return await tasks[0]

        async with hosting(self.rig, Case(self.rig.on_chat(world.url, tools=[start, collect]))) as kernel:
            ending = await kernel.run("shop", "start {}" if outlives_the_turn else "start {} ; collect {}")
            assert len(ending.usage) == len(world.requests) == (2 if outlives_the_turn else 4)
            assert await collect() == "Helped."

    async def tokens_of_a_helper(self, world, ask):
        with serving(world) as url:
            async with hosting(self.rig, self.asking(url, lambda: ask(url))) as kernel:
                return tokens_in(await kernel.run("shop", "consult {}")) - OF_THE_AGENT

    async def test_a_reply_that_breaks_off_within_a_call_s_arguments_is_estimated(self):
        with serving_chat(lambda body: broken_off(ToolCall("c", "write", {"text": "word " * 400}))) as url:
            async with hosting(self.rig, Case(self.rig.on_chat(url))) as kernel:
                ending = await kernel.run("shop", "hi")
        assert isinstance(ending, Failed) and tokens_in(ending) > 250

    async def test_a_whole_request_that_is_cancelled_counts_its_prompt(self):
        asked = threading.Event()
        ended = threading.Event()

        def never(body):
            asked.set()
            ended.wait()
            return 500, {}, ""

        with serving_chat(never) as url:
            async with hosting(self.rig, Case(self.rig.on_chat(url), options={"stream": False})) as kernel:
                try:
                    await kernel.send("shop", "word " * 400, session="s")
                    await until(asked.is_set)
                    await kernel.cancel("s")
                    [record] = await until(lambda: kernel.history("s"))
                finally:
                    ended.set()
        assert 500 <= tokens_in(record) < 550
