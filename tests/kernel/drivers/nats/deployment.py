"""Workers as real processes, and a bare client that feeds them."""

import json
import subprocess
from contextlib import suppress

import anyio
import nats.errors

from quiesce import admin
from tests.support import QUIESCE, until


def write_config(folder, config, *plugins, **worker):
    folder.mkdir(exist_ok=True)
    tables = {name: table for name, table in config.items() if name != "url"} | {"worker": worker}
    lines = [f"url = {json.dumps(config['url'])}", f"plugins = {json.dumps(plugins)}"]
    for name, table in tables.items():
        lines += [f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    (folder / "quiesce.toml").write_text("\n".join(lines))


class Workers:
    def __init__(self, kernel):
        self._kernel = kernel
        self._started = []

    def spawn(self, folder):
        with (folder / "workers.log").open("a") as log:
            self._started.append(subprocess.Popen([*QUIESCE, "serve", "--quiet"], cwd=folder, stderr=log))
        return self._started[-1]

    async def start(self, folder, count=1):
        processes = [self.spawn(folder) for _ in range(count)]

        async def listed():
            assert all(process.poll() is None for process in processes), (folder / "workers.log").read_text()
            return {process.pid for process in processes} <= {
                worker.pid for worker in await admin.workers(self._kernel)
            }

        await until(listed, 90)
        return processes

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()


async def publish(client, subject, data, id):
    """Try until a stream has it. The id makes the retries harmless."""
    while True:
        with suppress(nats.errors.Error, TimeoutError):
            return await client.jetstream().publish(subject, json.dumps(data).encode(), 2, headers={"Nats-Msg-Id": id})
        await anyio.sleep(0.1)
