"""A hosted agent under `[isolated]`."""

import anyio
import pytest

from quiesce import Config, Event, Kernel, PluginError
from quiesce.testing import check_plugin


def assert_refused_by_name(source, folder):
    """By a worker and by the simulator alike. `source` makes `agent`, and imports `durable`."""
    (folder / "bot.py").write_text(f'{source}\nsupport = durable(agent, name="support")')
    (folder / "quiesce.toml").write_text('url = "memory://"\n[isolated.bot]\nplugin = "bot.py"')
    config = Config.load(folder / "quiesce.toml")
    refusal = r'"bot".*Hosted.*Load it under `plugins`'

    async def load():
        async with Kernel(config):
            pass

    with pytest.raises(PluginError, match=refusal):
        anyio.run(load)
    with pytest.raises(PluginError, match=refusal):
        check_plugin([], [Event("tick")], config=config, examples=1)
