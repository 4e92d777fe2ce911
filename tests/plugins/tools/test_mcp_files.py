"""Other clients' files, as they write them."""

import json

import pytest

from quiesce import Config, QuiesceError
from quiesce_plugins.tools.mcp._files import configured
from quiesce_plugins.tools.mcp._settings import OAuth, Section, Server
from tests.plugins.tools.rig import UPSTREAM, call
from tests.support import kernel_with

NPX, URL = {"command": "npx", "args": ["-y", "a"]}, "https://a.example/mcp"


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="utf-8"):
        (path := tmp_path / ".mcp.json").write_text(
            content if isinstance(content, str) else json.dumps(content), encoding
        )
        return configured(Section(files=[path]), Config({}, path=tmp_path / "quiesce.toml"))

    return read


@pytest.mark.parametrize(
    "content",
    [
        {"a": NPX, "$schema": "s", "_comment": "c"},
        {"mcpServers": {"a": NPX, "off": NPX | {"disabled": True}}, "recommendedCategories": ["chat"]},
        {"servers": {"a": NPX | {"type": "stdio"}}, "inputs": []},
        {"mcp": {"servers": {"a": NPX}}, "editor.fontSize": 12},
        {"mcp": {"a": {"type": "local", "command": ["npx", "-y", "a"]}, "off": NPX | {"enabled": False}}},
        {"mcpServers": [NPX | {"name": "a"}]},
        {"a": {"command": "npx -y a", "env": None, "autoApprove": []}},
        {"a": {"command": "cmd", "args": ["/c", "npx", "-y", "a"]}},
        '// ours\n{"servers": {"a": {"command": "npx", "args": ["-y", "a",],},},}',
    ],
)
def test_each_clients_form_gives_the_same_server(content, read, caplog):
    assert read(content) == read(content, "utf-16") == {"a": Server(**NPX)} and not caplog.text


def test_keys_and_variables_are_read_as_their_clients_mean_them(read, tmp_path):
    env = {"PORT": 80, "ON": True, "A": "${env:A}", "B": "${input:api-key}", "C": "${user_config.c}", "D": "${D:-d}"}
    assert read(
        {
            "mcp": {"command": "${CLAUDE_PLUGIN_ROOT}/run", "args": ["${workspaceFolder}", 1], "env": env},
            "old": {"type": "sse", "serverUrl": URL, "timeout": "120000", "disabledTools": ["drop"]},
            "nested": {"transport": {"type": "http", "url": URL}, "oauth": {"clientId": "c", "callbackPort": 3118}},
        }
    ) == {
        "mcp": Server(
            f"${{CLAUDE_PLUGIN_ROOT:-{tmp_path}}}/run",
            [str(tmp_path), "1"],
            {"PORT": "80", "ON": "true", "A": "${A}", "B": "${API_KEY}", "C": "${C}", "D": "${D:-d}"},
        ),
        "old": Server(url=URL, sse=True, timeout=120, exclude=["drop"]),
        "nested": Server(url=URL, oauth=OAuth(client_id="c", redirect_uri="http://localhost:3118/callback")),
    }


def test_a_bad_entry_is_named_and_the_others_load(read, caplog):
    odd = {"empty": {"url": ""}, "text": "npx", "socket": {"type": "ws", "url": "wss://a"}, "args": NPX | {"args": {}}}
    assert [*read({"mcpServers": odd | {"good": {"url": URL, "headersHelper": "./sign"}}})] == ["good"]
    assert all(f'"{name}" of .mcp.json is left out' in caplog.text for name in odd)
    assert '"headersHelper" has no effect' in caplog.text
    for broken, problem in [('{\n"a": }', "line 2"), ("[1]", "servers by name"), ("[" * 10**5, "not JSON")]:
        with pytest.raises(QuiesceError, match=problem):
            read(broken)


async def test_an_env_file_is_read_and_its_secrets_stay_secret(tmp_path):
    (tmp_path / ".env").write_text('GIVEN="${MY_TOKEN}"\nMY_TOKEN=hunter2-hunter2\nUNRELATED="it is ${MY_TOKEN}"')
    entry = UPSTREAM | {"envFile": str(tmp_path / ".env"), "env": {"GIVEN": "given"}, "excludeTools": ["die"]}
    (file := tmp_path / ".mcp.json").write_text(json.dumps({"up": entry}))
    async with kernel_with(config={"mcp": {"files": [str(file)]}}) as kernel:
        assert await call(kernel, "up_env") == "given it is [secret]" and "up_die" not in kernel.mounts.tools
