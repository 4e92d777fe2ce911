"""A model that is asked through its provider's batches, on loopback."""

import asyncio
import os
from unittest.mock import patch

from tests.plugins.models.batch_server import BatchServer
from tests.plugins.models.dialects import KEY_VARIABLE

from .case import case, result


@case("batches", "library", usual=30, each={"turn": 2, "commit": 4})
async def batched_turns(project, size):
    """{} turns of an agent at once, each with a call in a batch"""

    def ask(kernel, number):
        return result(kernel, "agent:batched", str(number))

    with BatchServer("anthropic") as server, patch.dict(os.environ, {KEY_VARIABLE: "dummy-key-for-loopback"}):
        project.configure(f'[agents.batched]\nmodel = "batched"\n[models.batched]\n{server.as_toml()}')
        async with project.kernel() as kernel:
            await ask(kernel, -1)  # it imports the SDK
            with project.timed():
                answers = await asyncio.gather(*(ask(kernel, number) for number in range(size)))
    assert answers == [{"text": f"re: {number}"} for number in range(size)] and not server.live
