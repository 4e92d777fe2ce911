"""OAuth, against the SDK's own authorization server."""

import webbrowser
from types import SimpleNamespace

import anyio
import httpx2
import pytest

from quiesce import Config, InvalidInput, Kernel, admin
from quiesce.contracts.logins import Logins
from tests.plugins.command import command as command
from tests.plugins.tools.hosted import Accounts, hosted
from tests.plugins.tools.rig import call, failure
from tests.support import stored_bytes, until

KEY = "a key of more than thirty-two characters"


async def agree(url):
    """What a browser does on the login page. Gives the address that it is sent back to."""
    async with httpx2.AsyncClient(trust_env=False) as browser:
        return (await browser.get(url)).headers["location"]


async def log_in(kernel, scope=None):
    logins = kernel.mounts.services(Logins)["mcp_logins"]
    back = await agree(await logins.start("web", scope=scope, browser="b"))
    with pytest.raises(InvalidInput, match="different user"):
        await logins.finish(back, scope="someone else", browser="b")
    assert await logins.finish(back, scope=scope, browser="b") == "web"
    await until(lambda: "web_who" in kernel.mounts.tools)


def config_for(url, ledger="memory://", **oauth):
    server = {"url": url, "oauth": {"redirect_uri": "http://127.0.0.1:1/back", **oauth}}
    return {"url": ledger, "mcp": {"servers": {"web": server}, "key": KEY}}


async def test_a_login_at_the_command_line_reaches_running_workers_which_share_one_refresh(
    command, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(webbrowser, "open", lambda url: httpx2.get(url, follow_redirects=True, trust_env=False))
    async with hosted([], accounts := Accounts()) as url:
        (path := tmp_path / "quiesce.toml").write_text(f'mcp.servers.web.url = "{url}"')
        async with Kernel(Config.load(path), role="caller") as one, Kernel(Config.load(path), role="caller") as other:
            assert "it needs a login: run `quiesce mcp login web`" in caplog.text
            await anyio.to_thread.run_sync(command, "mcp", "login", "web")
            await until(lambda: "web_who" in one.mounts.tools and "web_who" in other.mounts.tools)
            assert await call(one, "web_who") == "ada [secret]"
            tokens = [*accounts.access, *accounts.refresh]
            accounts.access.clear()
            async with anyio.create_task_group() as tasks:
                for kernel in (one, other, one, other):
                    tasks.start_soon(call, kernel, "web_who")
            assert accounts.refreshes == 1
            tokens += [*accounts.access, *accounts.refresh]
            await anyio.to_thread.run_sync(command, "mcp", "logout", "web")
            error = await failure(one, "web_who")
            assert "quiesce mcp login web" in error and "unknown" not in error
    stored = stored_bytes(tmp_path / ".quiesce/state.db") + caplog.text.encode()
    assert not [token for token in tokens if token.encode() in stored]
    assert (tmp_path / ".quiesce/mcp.key").stat().st_mode & 0o077 == 0


async def test_a_login_can_be_pasted_from_another_machine(command, tmp_path, monkeypatch, capsys):
    def paste():
        return httpx2.get(capsys.readouterr().out.strip(), trust_env=False).headers["location"] + "\n"

    monkeypatch.setattr("sys.stdin", SimpleNamespace(readline=paste))
    async with hosted([], Accounts()) as url:
        (tmp_path / "quiesce.toml").write_text(f'mcp.servers.web.url = "{url}"')
        await anyio.to_thread.run_sync(command, "mcp", "login", "web", "--paste")
        assert (await anyio.to_thread.run_sync(command, "mcp", "list")).stdout.split()[-2:] == ["web", "8"]


async def test_each_scope_calls_with_its_own_login_and_never_with_anothers():
    async def who(scope):
        ending = await kernel.run("call", {"tool": "web_who"}, scope=scope)
        return getattr(ending, "result", None) or ending.error

    async with hosted([], accounts := Accounts()) as url, Kernel(config_for(url, per_scope=True)) as kernel:
        for accounts.user, scope in [("operator", None), ("ada", "acme"), ("bo", "bolt")]:
            await log_in(kernel, scope)
        assert [await who(scope) for scope in ("acme", "bolt", None)] == [
            f"{user} [secret]" for user in ("ada", "bo", "operator")
        ]
        assert "quiesce mcp login web --scope crux" in await who("crux")
        await admin.erase(kernel, "acme")
        assert "--scope acme" in await who("acme") and await who("bolt") == "bo [secret]"


async def test_a_copy_of_a_login_is_used_but_not_refreshed_and_another_key_opens_none(tmp_path, caplog):
    async with hosted([], accounts := Accounts()) as url:
        async with Kernel(config := config_for(url, f"sqlite:///{tmp_path}/state.db")) as kernel:
            await log_in(kernel)
            kept = await kernel.scan("mcp")
        async with Kernel(config_for(url)) as scratch:
            for key, value in kept.items():
                await scratch.put(key, value)
            await until(lambda: "web_who" in scratch.mounts.tools)
            accounts.access.clear()
            assert "is not refreshed" in await failure(scratch, "web_who") and accounts.refreshes == 0
        config["mcp"]["key"] += "!"
        async with Kernel(config) as kernel:
            assert "web_who" not in kernel.mounts.tools and "stored under another key" in caplog.text
