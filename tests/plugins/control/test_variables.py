from pathlib import Path
from typing import Annotated, Any, Literal

import httpx2
import msgspec
import pytest

from quiesce import Config, InvalidInput, Kernel, QuiesceError, tool
from quiesce.contracts.backends import read_key
from quiesce.contracts.secrets import Secrets
from quiesce.lowlevel import AS_WRITTEN
from quiesce.shared.rotating import Rotating
from tests.nats_servers import free_port
from tests.plugins.tools.rig import call
from tests.support import kernel_with

SECRET = "hunter2/hunter@2"


class Own(msgspec.Struct):
    text: str = ""
    count: int = 0
    ratio: float = 0.0
    on: bool = False
    names: list[str] = []
    folder: Path | None = None
    size: Literal[1, 2] = 1
    colour: Literal["red"] = "red"
    free: dict[str, Any] = {}
    late: Annotated[str, AS_WRITTEN] = ""


@pytest.mark.parametrize(
    ("key", "written", "value", "expected"),
    [
        ("text", "${X}", "007", "007"),
        ("text", "a ${X} b ${Y:-c}", "${Y}", "a ${Y} b c"),
        ("text", "$5, $X, ${data.price}, ${data} and $${X}", "1", "$5, $X, ${data.price}, ${data} and ${X}"),
        ("text", "echo ${1} costs ${价格}", "", "echo ${1} costs ${价格}"),
        ("text", "redis://me:${X}@host", "a/b@c", "redis://me:a%2Fb%40c@host"),
        ("count", "${X}", "42\r\n", 42),
        ("count", "${X:-7}", "", 7),
        ("ratio", "${X}", "0.5", 0.5),
        ("on", "${X}", "True", True),
        ("on", "${X}", "0", False),
        ("names", "${X}", '["a", "b"]', ["a", "b"]),
        ("names", ["${X}"], "a", ["a"]),
        ("folder", "${X}", "/srv", Path("/srv")),
        ("folder", "${X:-}", "", None),
        ("size", "${X}", "2", 2),
        ("free", {"zip": "${X}"}, "01234", {"zip": "01234"}),
        ("late", "${X}", "1", "${X}"),
    ],
)
def test_a_reference_becomes_what_its_setting_takes(monkeypatch, key, written, value, expected):
    monkeypatch.setenv("X", value)
    assert getattr(Config().parse({key: written}, Own), key) == expected


def test_an_error_names_the_setting_and_the_variable_and_shows_no_secret(monkeypatch):
    monkeypatch.setenv("SHOP_KEY", SECRET)
    with pytest.raises(InvalidInput, match=r'\[shop.text\] "NOT_SET" has no value: set NOT_SET'):
        Config().parse({"text": "a ${NOT_SET}"}, Own, "shop")
    with pytest.raises(InvalidInput, match='"db_word" has no value'):
        Config().parse({"text": "redis://me:${db_word}@host"}, Own, "shop")
    for key in ("count", "colour"):
        with pytest.raises(InvalidInput, match=rf"shop.{key}.*\[secret SHOP_KEY\]") as raised:
            Config().parse({key: "${SHOP_KEY}"}, Own, "shop")
        assert "hunter" not in str(raised.value)


async def test_one_config_serves_the_kernel_a_model_and_an_agent(monkeypatch):
    monkeypatch.setenv("BACKEND", "scripted")
    monkeypatch.setenv("SHOP", "Ada's")
    config = {
        "url": "${LEDGER:-memory://}",
        "worker": {"concurrency": "${SLOTS:-3}"},
        "models": {"default": "${WHICH:-small}", "small": {"backend": "${BACKEND}"}},
        "agents": {"main": {"instructions": "You serve ${SHOP}. Tea is $3.", "max_steps": "${STEPS:-4}"}},
    }
    seen = []
    config["models"]["small"]["function"] = lambda request: seen.append(request) or "ok"
    async with Kernel(config) as kernel:
        await kernel.run("agent:main", "hello", session="s")
    assert "You serve Ada's. Tea is $3." in repr(seen).replace("\\'", "'")


@pytest.mark.parametrize(
    "section",
    [
        {"agents": {"main": {"instructions": "Use ${SHOP_KEY}"}}},
        {"triggers": [{"on": "a", "agent": "main", "prompt": "Use ${SHOP_KEY}"}]},
        {"schedules": [{"name": "n", "every": 5, "subject": "a", "data": {"key": "${SHOP_KEY}"}}]},
    ],
    ids=lambda section: next(iter(section)),
)
async def test_a_secret_is_refused_where_it_would_be_stored(monkeypatch, section):
    monkeypatch.setenv("SHOP_KEY", SECRET)
    with pytest.raises(QuiesceError, match='refers to the secret "SHOP_KEY"'):
        async with Kernel({"url": "memory://", **section}):
            pass


async def test_secrets_are_redacted_through_a_rotation_and_harmless_values_are_not(tmp_path, monkeypatch):
    file = tmp_path / "key"
    file.write_text("first-secret-key\n")
    monkeypatch.setenv("ANTHROPIC_API_KEY_FILE", str(file))
    values = {"SHOP_KEY": SECRET, "MODEL": "gpt4oproduction2025", "MAX_TOKENS": "100000"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)

    @tool
    async def tell() -> list[str]:
        return [read_key("ANTHROPIC_API_KEY"), *values.values()]

    config = {"worker": {"group": "${SHOP_KEY} ${MODEL} ${MAX_TOKENS}"}}
    expected = ["[secret ANTHROPIC_API_KEY]", "[secret SHOP_KEY]", "gpt4oproduction2025", "100000"]
    async with kernel_with(tell, config=config) as kernel:
        assert await call(kernel, "tell") == expected
        file.write_text("the-second-secret-key\n")
        assert read_key("ANTHROPIC_API_KEY") == "the-second-secret-key"
        assert await call(kernel, "tell") == expected
        [secrets] = kernel.mounts.services(Secrets).values()
        assert secrets.redact("first-secret-key") == expected[0]


def test_a_token_outlasts_the_moment_in_which_its_file_is_rewritten(tmp_path, monkeypatch):
    file = tmp_path / "token"
    file.write_text("one")
    monkeypatch.setenv("DOOR_FILE", str(file))
    token = Rotating("DOOR")
    file.write_text("")
    assert token.now() == "one"
    monkeypatch.setenv("DOOR_KEY_FILE", str(file))
    with pytest.raises(InvalidInput, match=r'"DOOR_KEY" has no value: .*token is empty'):
        Config().expand("${DOOR_KEY}")
    file.unlink()
    assert token.now() == "one"
    file.write_text("two")
    assert token.now() == "two"
    assert Config().expand("${DOOR:-shut}") == "shut"  # only a secret's name has such a file


async def test_a_webhook_and_http_take_a_rotated_token_and_refuse_the_old_one(tmp_path, monkeypatch):
    file = tmp_path / "token"
    file.write_text("the-first-token")
    monkeypatch.setenv("DOOR_TOKEN_FILE", str(file))
    ports = free_port(), free_port()
    route = {"path": "/in", "scheme": "cloudevents", "secret_env": "DOOR_TOKEN", "subject": "in"}
    config = {"http": {"token_env": "DOOR_TOKEN", "port": ports[0]}, "webhooks": {"port": ports[1], "routes": [route]}}

    async def refusals(token):
        headers = {"authorization": f"Bearer {token}"}
        async with httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as client:
            listed = await client.get(f"http://127.0.0.1:{ports[0]}/conversations")
            posted = await client.post(f"http://127.0.0.1:{ports[1]}/in", json={})
        return [listed.status_code == 401, posted.status_code == 401]

    async with kernel_with(config=config):
        assert await refusals("the-first-token") == [False, False]
        file.write_text("the-second-token")
        assert await refusals("the-first-token") == [True, True]
        assert await refusals("the-second-token") == [False, False]
