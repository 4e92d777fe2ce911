import pytest

from quiesce import Config, Kernel, PluginError


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_it_is_refused_by_name_when_isolated():
    config = Config({"url": "memory://", "isolated": {"telegram": {"plugin": "telegram"}}})
    with pytest.raises(PluginError, match=r'"telegram".*Approvals of plugin "approvals"'):
        async with Kernel(config=config):
            pass
