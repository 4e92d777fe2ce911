import os

import pytest


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True, scope="session")
def _no_outside_settings():
    for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "OPENAI_", "QUIESCE_URL"))]:
        del os.environ[name]
