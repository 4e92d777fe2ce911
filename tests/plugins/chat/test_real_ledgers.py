"""Another process joins an answer in mid-sentence, over each real bus."""

import anyio
import pytest

from quiesce import Kernel
from quiesce.chat import Conversations
from tests.nats_servers import nats_server as nats_server
from tests.nats_servers import on_nats as on_nats
from tests.plugins.chat.rig import texts
from tests.support import until


@pytest.mark.parametrize("ledger", ["sqlite", "nats"])
async def test_a_kernel_that_starts_late_gets_all_that_has_been_said(ledger, request, tmp_path):
    where = request.getfixturevalue("on_nats") if ledger == "nats" else {"url": f"sqlite:///{tmp_path}/state.db"}
    model = {"backend": "scripted", "function": lambda request: "first second", "pace": 600}
    async with Kernel(where | {"models": {"default": model}}) as worker:
        chats = Conversations(worker, "acme")
        answer = await chats.send("c", "hi")

        async def has_begun():
            return await texts(chats) == ["hi", "first "]

        await until(has_begun)
        async with Kernel(where, role="client") as late, Conversations(late, "acme").follow("c", answer) as values:
            with anyio.fail_after(30):
                while (await anext(values)).text != "first ":
                    pass
                assert [each.id for each in (await Conversations(late, "acme").recent()).conversations] == ["c"]
                await Conversations(late, "acme").cancel("c")
                assert [value.status async for value in values] == ["cancelled"]
