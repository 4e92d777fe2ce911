import pytest

from quiesce import Config, Kernel, PluginError


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_it_is_refused_by_name_when_isolated():
    config = Config({"url": "memory://", "isolated": {"django": {"plugin": "django"}}})
    with pytest.raises(PluginError, match=r'"django".*its hook "around_turn"'):
        async with Kernel(config=config):
            pass
