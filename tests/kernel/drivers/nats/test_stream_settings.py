"""What operators do to a server: mirrors, limits of size, and managed accounts."""

import json

import anyio
import pytest

from quiesce import Config, Event, Kernel, LedgerError, on
from quiesce.drivers import Batch, Wake
from quiesce.drivers.nats import _queue, connect
from tests.nats_servers import Server, bare_client, cluster, config_for
from tests.support import kernel_with, until

MANAGED = """
accounts {
  A { jetstream { max_bytes_required: true }, limits { max_payload: 100000 }, users: [{user: a, password: a}] }
}
no_auth_user: a
"""


async def api(config, operation, request=None):
    async with bare_client(config) as client:
        answer = json.loads((await client.request(f"$JS.API.{operation}", json.dumps(request or {}).encode(), 20)).data)
    assert "error" not in answer
    return answer


@pytest.mark.parametrize("keeps", [{}, {"max_msgs": 1}], ids=["what is erased", "too little"])
async def test_no_read_is_answered_by_a_mirror(on_nats, caplog, keeps):
    name = f"QUIESCE_{on_nats['nats']['namespace']}"

    async def values(log):
        return [record.value for record in await driver.ledger.read(log)]

    async def mirrored():
        return (await api(on_nats, f"STREAM.INFO.B{name}"))["state"]["last_seq"] >= 3

    async with connect(Config(on_nats)) as driver:
        await driver.ledger.commit(Batch(appends=[("kept", b"1"), ("erased", b"secret"), ("kept", b"2")]))
        mirror = {"name": f"B{name}", "mirror": {"name": name}, "allow_direct": True, "mirror_direct": True, **keeps}
        await api(on_nats, f"STREAM.CREATE.B{name}", mirror)
        await until(mirrored)
        await api(on_nats, f"STREAM.PURGE.{name}", {"filter": f"_quiesce.{name[8:]}.ledger.log.erased"})

        async def reads_are_right_and_the_mirror_has_answered():
            for _ in range(20):
                assert (await values("erased"), await values("kept")) == ([], [b"1", b"2"])
            return f"the mirror B{name} answers reads" in caplog.text

        await until(reads_are_right_and_the_mirror_has_answered)


async def test_a_managed_account_works_once_max_bytes_is_set(tmp_path):
    @on("in")
    async def repeat(event: Event):
        return event.data * 300_000  # past the account's own limit on a message

    with Server(tmp_path, MANAGED) as server:
        with pytest.raises(LedgerError, match=r"Set max_bytes in \[nats\]"):
            async with Kernel(config_for(server), role="client"):
                pass
        config = config_for(server, namespace="default", max_bytes=8 << 20)
        async with kernel_with(repeat, config=config) as kernel, bare_client(config) as client:
            await client.jetstream().publish("in", b"x")
            (record,) = await until(lambda: kernel.history("test.repeat"))
            assert record.result == "x" * 300_000
            assert not [plugin.error for plugin in kernel.plugins if plugin.error]


@pytest.mark.parametrize("keys", [10, 1200], ids=["one batch", "several"])
async def test_a_full_stream_refuses_a_commit_whole_and_loses_nothing(nats_server, keys):
    config = config_for(nats_server, max_bytes=1 << 20)
    batch = Batch(puts={f"k/{number}": b"x" * (1_200_000 // keys) for number in range(keys)})
    async with connect(Config(config)) as driver:
        await driver.ledger.commit(Batch(puts={"old": b"1"}))
        with pytest.raises(LedgerError, match="raise its max_bytes"):
            await driver.ledger.commit(batch)
        assert [key for key, _ in await driver.ledger.scan("")] == ["old"]
    config["nats"]["max_bytes"] = 8 << 20
    async with connect(Config(config)) as driver:
        await driver.ledger.commit(batch)
        assert len(await driver.ledger.scan("")) == keys + 1


async def test_a_distant_wake_needs_no_schedule_in_a_bounded_stream(nats_server, monkeypatch):
    monkeypatch.setattr(_queue, "_DISTANT", 0.1)
    config = Config(config_for(nats_server, max_bytes=1 << 20))
    async with connect(config) as first:
        await first.ledger.release(await first.ledger.claim("soon", 60), Wake("h", 0.3, idle=True))
        await first.ledger.release(await first.ledger.claim("never", 60), Wake("h", 1e18, idle=True))
    async with connect(config) as second:
        assert [lease.session for lease in await until(lambda: second.ledger.take(["h"], 5, 60))] == ["soon"]


async def test_a_limit_that_would_delete_state_is_neither_set_nor_accepted(on_nats):
    name = f"QUIESCE_{on_nats['nats']['namespace']}"
    async with connect(Config(on_nats)):
        config = (await api(on_nats, f"STREAM.INFO.{name}"))["config"]
    with pytest.raises(LedgerError, match="made without max_bytes"):
        async with connect(Config({**on_nats, "nats": {**on_nats["nats"], "max_bytes": 1 << 20}})):
            pass
    await api(on_nats, f"STREAM.UPDATE.{name}", {**config, "max_bytes": 1 << 20})
    with pytest.raises(LedgerError, match="max_bytes, which would delete state"):
        async with connect(Config(on_nats)):
            pass


async def replicas_of(config):
    streams = [info["config"] for info in (await api(config, "STREAM.LIST"))["streams"]]
    return {each["name"]: each["num_replicas"] for each in streams if config["nats"]["namespace"] in each["name"]}


async def test_each_stream_has_three_replicas_in_a_cluster_and_one_on_a_lone_server(tmp_path, on_nats, caplog):
    with cluster(tmp_path) as servers:
        async with Kernel(config := config_for(*servers.values())):
            assert list((await replicas_of(config)).values()) == [3, 3, 3]
    async with Kernel(on_nats):
        assert list((await replicas_of(on_nats)).values()) == [1, 1, 1]
    assert "Set replicas" not in caplog.text


async def test_a_worker_waits_for_a_cluster_that_is_still_forming(tmp_path, caplog):
    async def start_late(server):
        await anyio.sleep(0.5)
        server.start()

    with cluster(tmp_path) as servers:
        *early, late = servers.values()
        late.kill()
        async with connect(Config(config_for(*early, replicas=1))):  # the two have chosen a leader
            pass
        async with connect(Config(config := config_for(*early, timeout=2))):
            assert await replicas_of(config) == {f"QUIESCE_{config['nats']['namespace']}": 2}
        assert "is on 2 of the cluster's servers" in caplog.text
        with pytest.raises(LedgerError, match=r"replicas = 3.*no suitable peers"):
            async with connect(Config(config_for(*early, replicas=3, timeout=2))):
                pass
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(start_late, late)
            async with connect(Config(config_for(*early, replicas=3))) as driver:
                await driver.ledger.commit(Batch(puts={"k": b"1"}))
                assert (await driver.ledger.get("k")).value == b"1"
