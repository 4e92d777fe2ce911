import os

import pytest

from tests.plugins.models.dialects import KEY_VARIABLE


@pytest.fixture(autouse=True)
def _only_a_dummy_key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "dummy-key-for-loopback")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
