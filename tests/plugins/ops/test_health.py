import json

import httpx2
import pytest

from quiesce import PluginError
from tests.nats_servers import free_port
from tests.support import kernel_with, quiesce


async def test_a_worker_is_healthy_until_it_drains():
    port = free_port()
    client = httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False)
    async with kernel_with(config={"plugin": {"health": {"port": port}}}) as kernel, client:
        assert (await client.get("/health")).json() == {"status": "ok"}
        assert (await client.get("/other")).status_code == 404
        await kernel.drain()
        assert (await client.get("/health")).status_code == 503


async def test_health_reloads_and_keeps_its_port_to_itself():
    port = free_port()

    async def status():
        async with httpx2.AsyncClient(trust_env=False) as client:
            return (await client.get(f"http://127.0.0.1:{port}/health?probe=1")).status_code

    config = {"plugin": {"health": {"port": port}}}
    async with kernel_with(config=config) as kernel:
        for _ in range(2):
            await kernel.reload("health")
            assert await status() == 200
        with pytest.raises(PluginError, match=r"\[plugin.health\] cannot listen on"):
            async with kernel_with(config=config):  # or a probe would be answered by either worker
                pass
    with pytest.raises(httpx2.ConnectError):
        await status()


def test_a_worker_logs_json_lines(tmp_path):
    (tmp_path / "quiesce.toml").write_text('plugins = ["shop.py"]')
    (tmp_path / "shop.py").write_text('from quiesce import on\n@on("ping", session="s")\nasync def pong(): ...')
    quiesce("emit", "ping", cwd=tmp_path)
    lines = map(json.loads, quiesce("serve", "--until-idle", "--json", cwd=tmp_path).stderr.splitlines())
    [ended] = [line for line in lines if "turn" in line]
    assert (ended["level"], ended["session"], ended["status"]) == ("info", "s", "committed")
