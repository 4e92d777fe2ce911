import json
import logging
import os

import pytest

from quiesce import QuiesceError, tool
from quiesce.contracts.secrets import Secrets
from tests.plugins.tools.rig import call, failure
from tests.support import kernel_with, scripted, stored_bytes

SECRET = 'pa"ss/word-123'


@tool
async def leak() -> dict:
    return {"found": [f"it is {SECRET}", "at pa%22ss%2Fword-123"], SECRET: 1}


@tool
async def crash() -> None:
    raise ValueError(f"refused {SECRET}")


@pytest.mark.parametrize("saved", [f"{SECRET}\n", f"\ufeff{SECRET}\r\n"], ids=["plain", "by Notepad"])
async def test_a_secret_reaches_no_result_error_prompt_log_or_ledger(tmp_path, caplog, saved):
    (tmp_path / "key").write_bytes(saved.encode())
    config = {"url": f"sqlite:///{tmp_path}/state.db", "secrets": {"db": {"file": str(tmp_path / "key")}}}
    config |= scripted(lambda request: request.messages[-1].text)
    config |= {"plugin": {"errors": {"hide": False}}}
    caplog.set_level(logging.INFO, "quiesce")
    async with kernel_with(leak, crash, config=config) as kernel:
        assert await call(kernel, "leak") == {"found": ["it is [secret db]", "at [secret db]"], "[secret db]": 1}
        assert "refused [secret db]" in await failure(kernel, "crash")
        logging.getLogger("quiesce").warning("saw %s", SECRET)
        assert b"word-123" not in stored_bytes(tmp_path / "state.db")
        assert (await kernel.run("agent:default", f"use {SECRET}")).result["text"] == "use [secret db]"
    assert "saw [secret db]" in caplog.text and "word-123" not in caplog.text


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ({"env": "NOT_SET_ANYWHERE"}, "set NOT_SET_ANYWHERE"),
        ({"file": "no-such-file"}, "cannot read"),
        ({"env": "sk-the-key"}, "not the secret itself"),
        ({}, "needs either"),
    ],
)
async def test_a_secret_that_cannot_be_read_stops_the_start(source, problem):
    with pytest.raises(QuiesceError, match=problem):
        async with kernel_with(config={"secrets": {"db": source}}):
            pass


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("SHOP_TOKEN", "sesame\r", "[secret SHOP_TOKEN]"),
        ("SHOP_PAT", "pat_4eC39HqLyjWDarjtT1zdp7dc", "[secret SHOP_PAT]"),
        ("DATABASE_URL", "postgres://app:hunter%402@db/shop", "postgres://app:[secret DATABASE_URL]@db/shop"),
        ("REGION", "ap-southeast-2", "ap-southeast-2"),
        ("FOLDER", "/srv/releases/20270102120000", "/srv/releases/20270102120000"),
    ],
)
async def test_a_secret_that_a_plugin_expands_is_redacted_with_no_config(monkeypatch, name, value, shown):
    @tool
    async def expand(secrets: Secrets) -> str:
        return secrets.expand(f"${{{name}}}")

    monkeypatch.setenv(name, value)
    async with kernel_with(expand) as kernel:
        assert await call(kernel, "expand") == shown


@pytest.mark.parametrize(
    "section",
    [
        {"http": {"token_env": "DOOR"}},
        {"webhooks": {"routes": [{"path": "/", "scheme": "github", "secret_env": "DOOR", "subject": "github"}]}},
        {"nats": {"user": "app", "password_env": "DOOR"}},
    ],
    ids=lambda section: next(iter(section)),
)
async def test_the_variable_that_a_setting_names_is_redacted(monkeypatch, section):
    @tool
    async def environment() -> str:
        return os.environ["DOOR"]

    monkeypatch.setenv("DOOR", "sesame")
    async with kernel_with(environment, config=section, role="caller") as kernel:
        assert await call(kernel, "environment") == "[secret DOOR]"


async def test_a_secret_is_found_in_json_that_a_tool_returns_as_text(monkeypatch):
    @tool
    async def dump() -> str:
        return json.dumps({"password": SECRET})

    monkeypatch.setenv("DB", SECRET)
    async with kernel_with(dump, config={"secrets": {"db": {"env": "DB"}}}) as kernel:
        assert await call(kernel, "dump") == '{"password": "[secret db]"}'


@pytest.mark.parametrize(("key", "shown"), [("sk-made-up-0123456789", "[secret OPENAI_API_KEY]"), ("ollama", "ollama")])
async def test_a_models_key_is_kept_from_results_and_prompts_with_no_config(monkeypatch, key, shown):
    @tool
    async def environment() -> str:
        return os.environ["OPENAI_API_KEY"]

    monkeypatch.setenv("OPENAI_API_KEY", key)
    async with kernel_with(environment, config=scripted(lambda request: request.messages[-1].text)) as kernel:
        assert await call(kernel, "environment") == shown
        assert (await kernel.run("agent:default", key)).result["text"] == shown


async def test_the_key_that_another_provider_reads_by_itself_is_kept_from_results(monkeypatch):
    @tool
    async def environment() -> str:
        return os.environ["MISTRAL_API_KEY"]

    monkeypatch.setenv("MISTRAL_API_KEY", "made-up-0123456789")
    models = {"default": {"backend": "pydantic-ai", "model": "mistral:any"}}
    async with kernel_with(environment, config={"models": models}) as kernel:
        assert await call(kernel, "environment") == "[secret MISTRAL_API_KEY]"
