"""Recall on ToolE, and the time of a warm search: `python tests/benchmarks/retrieval.py FOLDER [MEASURE] [--model M]`.

FOLDER holds tools.json and queries.jsonl. Defaults are chosen on the even queries, and reported on the odd ones.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

from quiesce import Kernel, Plugin, Tool, lifespan
from quiesce.contracts.messages import ToolCall
from quiesce.contracts.search import Embedder, Reranker, Search
from quiesce.contracts.tools import View
from quiesce_plugins.context.search._embedder import DEFAULT_MODEL, OnnxEmbedder
from quiesce_plugins.context.search._finder import Fusion
from quiesce_plugins.context.search._writing import WRITE, Order

FOLDS, USES = 5, 5


class Remembering:
    """Embeds each text once, however many rankings are tried."""

    def __init__(self, model):
        self.name, self._embedder, self._vectors = model, OnnxEmbedder(model, Path.cwd()), {}

    def embed(self, texts):
        new = [text for text in texts if text not in self._vectors]
        self._vectors.update(zip(new, self._embedder.embed(new), strict=True))
        return [self._vectors[text] for text in texts]


def kernel_of(tools, folder=None, services=None, script=None):
    async def run(turn, args):
        return None

    @lifespan
    def mount(plugin: Plugin):
        for tool in tools:
            plugin.mount(Tool(tool["name"], run, tool["description"], "none"))

    config = {"url": "memory://", "plugin": {"search": {"folder": folder and str(folder)}}}
    config["models"] = {"default": {"backend": "scripted", "function": script}}
    return Kernel(config, plugins=[SimpleNamespace(__name__="toole", mount=mount)], services=services, role="caller")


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


def report(name, half, first, among):
    print(f"{name:22} {half:4} recall@1 {first:.3f} recall@5 {among:.3f}", flush=True)


async def report_halves(name, kernel, queries):
    for half, rows in [("even", queries[0::2]), ("odd", queries[1::2])]:
        report(name, half, *await recall(kernel, rows))


async def rankings(tools, queries, embedder):
    def only(score):
        return SimpleNamespace(rerank=lambda query, candidates: [1 + getattr(each, score) for each in candidates])

    for name, reranker in [("keywords", only("keywords")), ("vectors", only("similarity")), ("default", Fusion())]:
        async with kernel_of(tools, services={Embedder: embedder, Reranker: reranker}) as kernel:
            await report_halves(name, kernel, queries)


async def written(tools, queries, embedder):
    """As `quiesce examples` does it, with a scripted model that gives the requests in toole_examples.txt."""
    lines = iter(Path(__file__).with_name("toole_examples.txt").read_text().splitlines()[1:])

    def script(request):
        return re.sub(r"(?<=[.?!]) ", "\n", next(lines))

    async with kernel_of(tools, services={Embedder: embedder}, script=script) as kernel:
        for tool in tools:
            await kernel.run(WRITE, Order(tool["name"].replace("&", "_"), tool["description"], "default", 5))
        await report_halves("written examples", kernel, queries)


def searches_then_calls(request):
    """An agent that always ends up at the right tool, whether or not its search found it."""
    use = json.loads(request.messages[0].text)
    steps = [
        [ToolCall("", "contextual_search", {"query": use["query"]})],
        [ToolCall("", "call_tool", {"name": use["tool"].replace("&", "_")})],
        "done",
    ]
    return steps[len(request.messages) // 2]


async def learning(tools, queries, embedder):
    """Each fifth of the odd queries is tried after up to five uses of each tool, drawn from all the other queries."""
    found = defaultdict(list)
    for fold in range(FOLDS):
        unseen, uses = queries[1::2][fold::FOLDS], defaultdict(list)
        for query in random.Random(fold).sample(queries, len(queries)):
            if query not in unseen and len(uses[query["tool"]]) < USES:
                uses[query["tool"]].append(query)
        for name, every in (("every tool used", 1), ("every other tool used", 2)):
            used = {tool["name"] for tool in tools[::every]}
            async with kernel_of(tools, services={Embedder: embedder}, script=searches_then_calls) as kernel:
                for query in (query for query in unseen if every == 1):
                    found[kind_of(query, uses) + ", before"].append(await recall(kernel, [query]))
                for query in (query for query in unseen if query["tool"] not in used):
                    found["unused tools, before"].append(await recall(kernel, [query]))
                for use in (use for tool in sorted(used) for use in uses[tool]):
                    await kernel.run("agent:default", json.dumps(use))
                for query in unseen:
                    kinds = (
                        [name, kind_of(query, uses)] if every == 1 else ["unused tools"] * (query["tool"] not in used)
                    )
                    for kind in kinds:
                        found[kind].append(await recall(kernel, [query]))
    for name, rows in sorted(found.items()):
        report(f"{name} ({len(rows)})", "odd", *map(statistics.fmean, zip(*rows, strict=True)))


def kind_of(query, uses):
    return "five uses" if len(uses[query["tool"]]) == USES else "fewer uses"


async def latency(tools, queries, folder, model):
    choose = random.Random(0).choice
    many = [
        {
            "name": f"{choose(tools)['name']}_{n}",
            "description": f"{choose(tools)['description']} {choose(tools)['name']}",
        }
        for n in range(10_000)
    ]
    async with kernel_of(many, folder, {Embedder: OnnxEmbedder(model, Path.cwd())}) as kernel:
        search, times, began = kernel.mounts.services(Search)["search"], [], time.perf_counter()
        await search.prepare(View(kernel.mounts))
        print(f"10,000 entries indexed in {time.perf_counter() - began:.0f} s")
        for query in queries[:320]:
            began = time.perf_counter()
            await search.search(View(kernel.mounts), query["query"])
            times.append((time.perf_counter() - began) * 1000)
        cuts = statistics.quantiles(times[20:], n=20)
        print(f"a warm search: median {cuts[9]:.1f} ms, 95th percentile {cuts[18]:.1f} ms")
        began = time.perf_counter()
        await asyncio.gather(*(search.search(View(kernel.mounts), query["query"]) for query in queries[20:320]))
        print(f"300 at once go {sum(times[20:]) / 1000 / (time.perf_counter() - began):.1f} times as fast as in turn")


async def main():
    measures = {each.__name__: each for each in (rankings, written, learning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("measure", nargs="?", choices=[*measures, "latency"], help="by default, all but the latency")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options = parser.parse_args()
    tools, queries = load(options.folder)
    if options.measure == "latency":
        with tempfile.TemporaryDirectory() as scratch:
            return await latency(tools, queries, scratch, options.model)
    embedder = Remembering(options.model)
    for name in [options.measure] if options.measure else measures:
        await measures[name](tools, queries, embedder)


if __name__ == "__main__":
    asyncio.run(main())
