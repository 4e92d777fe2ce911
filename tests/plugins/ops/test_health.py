import json

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from quiesce import Event, PluginError, Turn, handler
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


async def test_metrics_give_the_backlog_the_waits_and_what_was_spent():
    @handler(name='odd "name"\\')
    async def work(turn: Turn, event: Event):
        await turn.sleep(event.data["seconds"])

    model = {"backend": "scripted", "function": lambda request: "ok", "price": {"input": 1, "output": 1}}
    config = {"plugin": {"health": {"port": (port := free_port())}}, "models": {"default": model}}
    async with kernel_with(work, config=config) as kernel, httpx2.AsyncClient(trust_env=False) as client:
        usage = (await kernel.run("agent:default", "hi")).usage[0].amounts
        for data in ({}, {"seconds": 100}, {"seconds": 100}):
            await kernel.run('odd "name"\\', data, session="s")
        response = await client.get(f"http://127.0.0.1:{port}/metrics")
    families = list(text_string_to_metric_families(response.text))
    found = {
        (each.name, *map(each.labels.get, sorted(each.labels))): each.value
        for family in families
        for each in family.samples
    }
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert 0 < found["quiesce_oldest_turn_age_seconds",] < 60 and all(family.type != "unknown" for family in families)
    assert not [key for key, _ in found.items() if key[0].endswith("_created")]
    assert found.items() >= {
        (("quiesce_backlog_turns",), 2),
        (("quiesce_waiting_sessions", "time"), 1),
        (("quiesce_waiting_sessions", "limit"), 0),
        (("quiesce_dead_letters",), 1),
        (("quiesce_conflicts_total",), 0),
        (("quiesce_turns_total", 'odd "name"\\', "failed"), 1),
        (("quiesce_tokens_total", "input", "default"), usage["input_tokens"]),
        (("quiesce_cost_dollars_total", "model:default"), usage["cost"]),
    }
