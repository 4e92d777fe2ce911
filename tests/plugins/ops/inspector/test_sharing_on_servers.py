"""The console's scopes on the drivers whose scans and listings a server makes, and under encryption."""

import secrets

import pytest

from quiesce import Kernel
from quiesce_plugins.ops.inspector import _streams
from tests.nats_servers import nats_server as nats_server
from tests.nats_servers import on_nats as on_nats
from tests.plugins.ops.inspector.test_sharing import (
    CONFIG,
    NOBODY,
    OTHER,
    OWN,
    answers,
    fill,
    mounted,
    order,
    refund,
    requests,
)
from tests.postgres_servers import on_postgres as on_postgres
from tests.postgres_servers import postgres_server as postgres_server
from tests.support import plugin


@pytest.mark.parametrize("server", ["on_nats", "on_postgres"])
async def test_no_route_shows_or_changes_another_scope(request, monkeypatch, server):
    monkeypatch.setattr(_streams, "LONGEST", 0.2)
    config = CONFIG | request.getfixturevalue(server) | {"encryption": {"key": secrets.token_hex(32)}}
    async with Kernel(config, plugins=[plugin(refund, order)]) as kernel, mounted(kernel) as team:
        team.kernel = kernel
        own = await fill(team, OWN)
        other = await fill(team, OTHER)
        member = team.client("operator", [OWN])
        reads = [line for line in requests(NOBODY) if line.startswith("GET")]
        shown = str(await answers(member, own, reads))
        assert f"Hello from {OWN}" in shown and "zeta" not in shown

        for after in ("a", "scopes/", f"scopes/{OTHER}/", "zzz"):  # a scan must not go on from outside its folder
            page = await member.get("/page/state", params={"collection": f"scopes/{OWN}", "after": after})
            assert all(row["key"].startswith(f"scopes/{OWN}/") for row in page.json()["rows"])

        aimed = await answers(member, other, requests(NOBODY))
        absent = await answers(member, NOBODY, requests(NOBODY))
        for key, (status, text) in aimed.items():
            assert status == absent[key][0] and f"from {OTHER}" not in text, key
        left = (await team.client("viewer", [OTHER]).get("/api/attention")).json()
        assert [each["id"] for each in left["approvals"] + left["dead"]] == [other.question, other.letter]
