"""Recall on ToolE, and the time of a warm search: `python tests/benchmarks/retrieval.py FOLDER [--latency]`.

FOLDER holds tools.json and queries.jsonl. Defaults are chosen on the even queries, and reported on the odd ones.
"""

import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from quiesce import Kernel, Plugin, Tool, lifespan
from quiesce.contracts.search import Reranker, Search
from quiesce.contracts.tools import View


def kernel_of(tools, folder, reranker=None):
    async def run(turn, args):
        return None

    @lifespan
    def mount(plugin: Plugin):
        for tool in tools:
            plugin.mount(
                Tool(tool["name"], run, tool["description"], "none", meta={"examples": tool.get("examples", [])})
            )

    config = {"url": "memory://", "plugin": {"search": {"folder": str(folder)}}}
    services = {Reranker: reranker} if reranker else {}
    return Kernel(config, plugins=[SimpleNamespace(__name__="toole", mount=mount)], services=services, role="inspector")


def load(data):
    queries = [json.loads(line) for line in (data / "queries.jsonl").read_text().splitlines()]
    return json.loads((data / "tools.json").read_text()), queries


async def recall(kernel, queries):
    """The share of the queries whose tool is the first hit, and among the first five."""
    search, first, among = kernel.mounts.services(Search)["search"], 0, 0
    for query in queries:
        names = [hit.name for hit in await search.search(View(kernel.mounts), query["query"])]
        wanted = query["tool"].replace("&", "_")
        first, among = first + (names[:1] == [wanted]), among + (wanted in names)
    return first / len(queries), among / len(queries)


async def compare(tools, queries, folder):
    def only(score):
        return SimpleNamespace(rerank=lambda query, candidates: [1 + getattr(each, score) for each in candidates])

    lines = Path(__file__).with_name("toole_examples.txt").read_text().splitlines()[1:]
    with_examples = [tool | {"examples": [line]} for tool, line in zip(tools, lines, strict=True)]
    for name, described, reranker in [
        ("keywords", tools, only("keywords")),
        ("vectors", tools, only("similarity")),
        ("default", tools, None),
        ("examples", with_examples, None),
    ]:
        async with kernel_of(described, folder, reranker) as kernel:
            for half, rows in [("even", queries[0::2]), ("odd", queries[1::2])]:
                print("{:9} {:4} recall@1 {:.3f} recall@5 {:.3f}".format(name, half, *await recall(kernel, rows)))


async def latency(tools, queries, folder):
    choose = random.Random(0).choice
    many = [
        {
            "name": f"{choose(tools)['name']}_{n}",
            "description": f"{choose(tools)['description']} {choose(tools)['name']}",
        }
        for n in range(10_000)
    ]
    async with kernel_of(many, folder) as kernel:
        search, times, began = kernel.mounts.services(Search)["search"], [], time.perf_counter()
        await search.prepare(View(kernel.mounts))
        print(f"10,000 entries indexed in {time.perf_counter() - began:.0f} s")
        for query in queries[:320]:
            began = time.perf_counter()
            await search.search(View(kernel.mounts), query["query"])
            times.append((time.perf_counter() - began) * 1000)
    cuts = statistics.quantiles(times[20:], n=20)
    print(f"a warm search: median {cuts[9]:.1f} ms, 95th percentile {cuts[18]:.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run((latency if "--latency" in sys.argv else compare)(*load(Path(sys.argv[1])), scratch))
