"""Two workers share a SQLite ledger, and whichever reaches a point of a batch's life is killed there."""

import os
import subprocess
from collections import Counter

import pytest

from quiesce import Config, Kernel
from tests.plugins.models.batch_server import APIS, HANG_UP, POINTS, BatchServer
from tests.plugins.models.dialects import KEY_VARIABLE
from tests.support import QUIESCE, long, until

QUICK = pytest.param("anthropic", ["submitted"], id="anthropic-submitted")


@pytest.mark.parametrize(("api", "points"), [QUICK, *(pytest.param(api, POINTS, marks=long, id=api) for api in APIS)])
async def test_no_request_is_paid_for_twice(api, points, tmp_path):
    workers = {}

    def start():
        key = f"dummy-key-of-worker-{len(workers)}"
        workers[key] = subprocess.Popen([*QUIESCE, "serve"], cwd=tmp_path, env=os.environ | {KEY_VARIABLE: key})

    def kill(key):
        workers[key].kill()
        workers[key].wait()
        return HANG_UP

    with BatchServer(api) as server:
        config = tmp_path / "quiesce.toml"
        config.write_text(f"worker.lease = 2\n[models.default]\n{server.as_toml({'gather': 0.3})}")
        try:
            start()
            async with Kernel(Config.load(config), role="client") as client:
                for point in points:
                    start()
                    server.at[point] = kill
                    await ask_five(client, point)
                    await until(lambda: not server.at, timeout=60)
                    await until(lambda: is_empty(client), timeout=60)
        finally:
            for key in workers:
                kill(key)
    assert Counter(server.paid) == {f"{point} {number}": 1 for point in points for number in range(5)}
    assert sum(len(batch.requests) for batch in server.batches) == len(server.paid) and not server.live


async def ask_five(client, point):
    prompts = [f"{point} {number}" for number in range(5)]
    for prompt in prompts:
        await client.send("agent:default", prompt, session=prompt)
    for prompt in prompts:
        [turn] = await until(lambda prompt=prompt: client.history(prompt), timeout=90)
        assert turn.result == {"text": f"re: {prompt}"}
        assert sum(each.amounts.get("cost", 0) for each in turn.usage) == pytest.approx(0.01)


async def is_empty(client):
    return not await client.scan("batches")
