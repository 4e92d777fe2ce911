import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import msgspec
import pytest

from quiesce import InvalidInput, Kernel, Plugin, Tool, lifespan, provide
from quiesce.contracts.search import Reranker
from tests.benchmarks import retrieval
from tests.plugins.context.rig import (
    Replies,
    WordEmbedder,
    call,
    calling,
    found,
    need_the_model,
    results,
    searching_kernel,
)
from tests.support import kernel_with, plugin, quiesce, scripted, shared_data

RATES = {"type": "object", "properties": {"currency": {"type": "string"}}}


def tools(count=0, **described):
    async def run(turn, args):
        return {"ran": args}

    @lifespan
    def many(plugin: Plugin):
        for number in range(count):
            plugin.mount(Tool(f"filler_{number}", run, f"Does chore {number}.", "none"))
        for name, description in described.items():
            plugin.mount(Tool(name, run, description, "none", input_schema=RATES))

    return many


def names(request):
    return {spec.name for spec in request.tools}


async def first_request(*members, **config):
    async with searching_kernel(*members, config=scripted(model := Replies("ok")) | config) as kernel:
        await kernel.run("agent:default", "hello")
    return model.requests[0]


async def test_the_first_request_is_the_same_with_50_and_with_5000_tools_and_skills(tmp_path):
    sent = []
    for count in (25, 2500):
        for number in range(count):
            (folder := tmp_path / str(number)).mkdir(exist_ok=True)
            (folder / "SKILL.md").write_text(f"---\nname: s{number}\ndescription: Skill {number}\n---\nDo it.")
        sent.append(await first_request(tools(count), skills={"paths": [str(tmp_path)]}))
    assert msgspec.json.encode(sent[0]) == msgspec.json.encode(sent[1])
    assert {"contextual_search", "call_tool", "read_skill", "compose"} <= names(sent[0])


async def test_twenty_tools_stay_in_the_prompt_and_pinned_ones_always_do():
    few = names(await first_request(tools(20)))
    assert "filler_19" in few and not few & {"contextual_search", "call_tool", "read_skill", "remember"}
    assert "filler_19" not in names(await first_request(tools(21)))
    pinned = names(await first_request(tools(30), plugin={"search": {"pinned": ["filler_7"]}}))
    assert {name for name in pinned if name.startswith("filler")} == {"filler_7"}


async def test_a_hit_can_be_called_three_ways_and_the_prefix_never_changes():
    model = Replies(
        calling("contextual_search", query="exchange rate"),
        calling("get-rate", currency="a"),
        calling("call_tool", name="get-rate", arguments='{"currency": 2}'),  # mended twice: for each tool's schema
        calling("compose", code="await get_rate(currency='c')"),
        calling("contextual_search", query="zebra"),
        "done",
    )
    async with searching_kernel(tools(30, **{"get-rate": "The exchange rate."}), config=scripted(model)) as kernel:
        await kernel.run("agent:default", "go")
    pages, *ran, miss = [json.loads(result.content) for result in results(model.requests[-1])]
    assert pages["hits"][0]["name"] == "get-rate" and '"currency"' in pages["hits"][0]["text"]
    assert ran == [{"ran": {"currency": letter}} for letter in "a2c"]
    assert not miss["hits"] and "Nothing matches" in miss["note"]
    for before, after in zip(model.requests, model.requests[1:], strict=False):
        assert (after.tools, after.messages[: len(before.messages)]) == (before.tools, before.messages)


@pytest.mark.parametrize("others", [3, 1000])
async def test_an_agent_finds_and_calls_only_its_own_tools(others, tmp_path):
    (tmp_path / "SKILL.md").write_text("---\nname: chore\ndescription: Chore 1\n---")
    model = Replies(calling("contextual_search", query="chore 1"), calling("call_tool", name="rival_1"), "done")
    rivals = {f"rival_{number}": "Chore 1." for number in range(others)}
    config = scripted(model) | {"agents": {"default": {"tools": ["filler_*"]}}, "skills": {"paths": [str(tmp_path)]}}
    async with searching_kernel(tools(25, **rivals), config=config) as kernel:
        assert any(name.startswith("rival") for name in await found(kernel, "chore 1"))
        await kernel.run("agent:default", "go")
    pages, refused = results(model.requests[-1])
    hits = [hit["name"] for hit in json.loads(pages.content)["hits"]]
    assert len(hits) == 5 and hits[0] == "filler_1" and all(name.startswith("filler") for name in hits)
    assert refused.is_error and "no tool" in refused.content


async def test_the_index_follows_mounts_is_shared_and_is_rebuilt(tmp_path):
    config, embedder = {"plugin": {"search": {"folder": str(tmp_path / "index")}}}, WordEmbedder()
    async with (
        searching_kernel(tools(5), embedder=embedder, config=config) as kernel,
        searching_kernel(tools(5), embedder=embedder, config=config) as other,
    ):
        assert (await found(kernel, "chore 3"))[0] == "filler_3"
        embedder.embedded.clear()
        await kernel.load(plugin(tools(weather="Forecasts rain."), name="more"))
        assert (await found(kernel, "rain"))[0] == "weather"
        assert await found(other, "rain") == []
        assert [text for text in embedder.embedded if text != "rain"] == ["weather: Forecasts rain.\ncurrency"]
        assert (await found(kernel, "rain"))[0] == "weather"
        await kernel.unload("more")
        assert await found(kernel, "rain") == []
        shutil.rmtree(tmp_path / "index")
        assert (await found(kernel, "chore 3"))[0] == "filler_3"
    async with searching_kernel(tools(5), config=config) as kernel:
        await found(kernel, "chore 3")
    [file] = (tmp_path / "index").glob("*.db")
    file.write_bytes(b"damaged" * 100)
    async with searching_kernel(tools(5), config=config) as kernel:
        assert (await found(kernel, "chore 3"))[0] == "filler_3"


@pytest.mark.parametrize("damage", ["vector = NULL", "vector = zeroblob(length(vector))", "terms = x''"])
async def test_a_row_that_is_damaged_in_a_sound_file_is_embedded_again(tmp_path, damage):
    async def embedded():
        embedder = WordEmbedder()
        config = {"plugin": {"search": {"folder": str(tmp_path)}}}
        async with searching_kernel(tools(5), embedder=embedder, config=config) as kernel:
            assert (await found(kernel, "chore 3"))[0] == "filler_3"
        return sum(text.startswith("filler") for text in embedder.embedded)

    assert [await embedded(), await embedded()] == [5, 0]
    [file] = tmp_path.glob("*.db")
    with closing(sqlite3.connect(file)) as database:
        database.executescript(f"UPDATE entries SET {damage}")
    assert await embedded() == 5


async def test_an_embedder_that_fails_is_named_and_costs_the_index_nothing(tmp_path):
    class Down(WordEmbedder):
        def embed(self, texts):
            if any("Forecasts" in text for text in texts):
                raise ConnectionError("down")
            return super().embed(texts)

    config = {"plugin": {"search": {"folder": str(tmp_path)}}}
    async with searching_kernel(tools(5), embedder=Down(), config=config) as kernel:
        assert await found(kernel, "chore")
        saved = sorted(tmp_path.rglob("*"))
        await kernel.load(plugin(tools(weather="Forecasts rain."), name="more"))
        assert 'the embedder "words" failed' in await call(kernel, "contextual_search", query="rain")
    assert sorted(tmp_path.rglob("*")) == saved


async def test_any_text_is_a_query():
    async with searching_kernel(tools(weather="Forecasts rain.")) as kernel:
        for query in ('"rain', "rain' OR 1=1 --", "text:rain AND (", "rain " * 5000):
            assert await found(kernel, query) == ["weather"]
        assert await found(kernel, "?!") == await found(kernel, "the") == []
        assert "the query is empty" in await call(kernel, "contextual_search", query=" ")


async def test_a_plugin_can_swap_the_reranker():
    @provide
    def longest() -> Reranker:
        return SimpleNamespace(rerank=lambda query, candidates: [len(each.text) for each in candidates])

    async with searching_kernel(tools(a="Rain.", b="Something else altogether."), longest) as kernel:
        assert await found(kernel, "rain") == ["b", "a"]


async def test_a_missing_model_names_the_fix(tmp_path):
    async with kernel_with(tools(1), config={"plugin": {"search": {"model": str(tmp_path)}}}) as kernel:
        with pytest.raises(InvalidInput, match=r"holds no tokenizer\.json: set model in \[plugin\.search\]"):
            await found(kernel, "chore")


WITHOUT_SEARCHING = """
import asyncio, sys
from quiesce import Kernel
from tests.plugins.context.test_search import call, first_request, names, searching_kernel, tools

async def main():
    if "lacking" in sys.argv:
        sys.modules["onnxruntime"] = None
    print("filler_0" in names(await first_request(tools(50))), any(map(sys.modules.get, ("numpy", "onnxruntime"))))
    if "lacking" in sys.argv:
        async with searching_kernel(tools(1)) as kernel:
            print(await call(kernel, "contextual_search", query="chore"))
asyncio.run(main())
"""


def run_without_searching(request, *args):
    command = [sys.executable, "-c", WITHOUT_SEARCHING, *args]
    return subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, check=True)


def test_a_project_that_never_searches_never_imports_its_libraries(request):
    assert run_without_searching(request).stdout == "False False\n"


def test_without_the_extra_an_agent_gets_all_its_tools_and_a_search_names_the_fix(request):
    done = run_without_searching(request, "lacking")
    assert done.stdout.startswith("True False\n") and "pip install 'quiesce[search]'" in done.stdout
    assert "tools go in each request" in done.stderr


def test_the_command_answers_each_line(tmp_path):
    need_the_model()
    quiesce("init", cwd=tmp_path)
    (tmp_path / "tools.py").write_text(
        'from quiesce import tool\n@tool\ndef forecast(city: str):\n  "Says what the weather will be."\n'
        '@tool\ndef refund(order: str):\n  "Gives a customer their money back."\n'
    )
    lines = "\ufeffwill it rain tomorrow?\r\n\nreimburse the buyer"
    done = quiesce("search", "--lines", "--json", "--limit", "1", input=lines, cwd=tmp_path)
    answers = [[(hit["name"], hit["kind"]) for hit in json.loads(line)] for line in done.stdout.splitlines()]
    assert answers == [[("forecast", "tool")], [], [("refund", "tool")]] and not done.stderr


async def test_recall_on_the_held_out_half_of_toole(tmp_path):
    described, queries = retrieval.load(shared_data("toole"))
    need_the_model()
    kernel: Kernel = retrieval.kernel_of(described, tmp_path)
    async with kernel:
        assert (await retrieval.recall(kernel, queries[1::2]))[1] >= 0.80
