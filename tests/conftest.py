import os
import sys

import pytest

PROVIDERS = ("ANTHROPIC_", "OPENAI_", "GOOGLE_", "GEMINI_", "AWS_", "AZURE_", "MISTRAL_", "LANGSMITH_", "LANGCHAIN_")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True, scope="session")
def _no_outside_settings():
    for name in [name for name in os.environ if name.startswith((*PROVIDERS, "QUIESCE_URL"))]:
        del os.environ[name]
    os.environ |= {"PYDANTIC_AI_NO_BANNER": "1", "PYDANTIC_AI_NO_VERSION_CHECK": "1"}


@pytest.fixture(autouse=True)
def _undo_reloads():
    """A reload imports a bundled plugin afresh. Later tests would then patch modules that no kernel uses."""
    before = {name: module for name, module in sys.modules.copy().items() if name.startswith("quiesce_plugins.")}
    yield
    for name, module in before.items():
        if sys.modules.get(name) is not module:
            sys.modules[name] = module
            parent, _, last = name.rpartition(".")
            setattr(sys.modules[parent], last, module)
