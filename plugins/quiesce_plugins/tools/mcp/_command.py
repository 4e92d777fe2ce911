"""`quiesce mcp`."""

import secrets
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import anyio
import anyio.to_thread
import typer

from quiesce import Config, InvalidInput, Kernel
from quiesce.cli import ConfigOption, JsonOption, open_kernel, show, show_table, synchronous
from quiesce.contracts.secrets import Secrets
from quiesce.lowlevel import read_variable

from ._files import configured
from ._logins import LOOPBACK, ServerLogins
from ._servers import Servers
from ._settings import Section

_TOKEN = "QUIESCE_MCP_TOKEN"
_SHORTEST_TOKEN = 16
_NOBODY_LISTENS = LOOPBACK.replace(":0/", ":8932/")

mcp = typer.Typer(help="Log in to MCP servers, and offer tools and agents to MCP clients.", no_args_is_help=True)
Scope = Annotated[str | None, typer.Option(help="Whose login it is, for a server with oauth.per_scope.")]


@mcp.command("list")
@synchronous
async def list_(as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Connect to each server, and show how many tools it has or why it has none. Exits 1 if one is down."""
    async with open_kernel(config, role="inspector") as kernel:
        servers = kernel.mounts.services(Servers).get("mcp_servers")
        if not servers:
            raise InvalidInput('the plugin "mcp" is not active: see `quiesce plugins`')
        origins = [tool.meta["mcp"]["server"] for tool in kernel.mounts.tools.values() if "mcp" in tool.meta]
        rows = [
            {"name": name, "tools": origins.count(name), "problem": connection.problem.partition('" ')[2]}
            for name, connection in servers.shared.items()
        ]
    show_table(rows, ["name", "tools", "problem"], as_json=as_json)
    raise typer.Exit(any(row["problem"] for row in rows))


@mcp.command()
@synchronous
async def login(
    name: Annotated[str, typer.Argument(help="The server.")],
    scope: Scope = None,
    paste: Annotated[bool, typer.Option("--paste", help="Use a browser on another machine.")] = False,
    config: ConfigOption = None,
) -> None:
    """Log in to a server with OAuth. Running workers use the login at once."""
    async with _logins(config) as logins:
        if paste:
            browser = secrets.token_hex(16)
            show(await logins.start(name, scope=scope, browser=browser, redirect_uri=_NOBODY_LISTENS))
            print("Open that. It ends at a page that may not load: paste its address here.", file=sys.stderr)
            sys.stdout.flush()
            pasted = await anyio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)
            await logins.finish(pasted.strip(), scope=scope, browser=browser)
        else:
            await logins.in_browser(name, scope)
        show(f'logged in to "{name}"')
        if scope is not None and not await logins.auth(name, None).get_tokens():
            show("If it lists its tools only to those who have logged in, log in once without --scope too.")


@mcp.command()
@synchronous
async def logout(
    name: Annotated[str, typer.Argument(help="The server.")], scope: Scope = None, config: ConfigOption = None
) -> None:
    """Forget a login, and revoke it where the server can."""
    async with _logins(config) as logins:
        await logins.logout(name, scope=scope)
    show(f'logged out of "{name}"')


@asynccontextmanager
async def _logins(path: Path | None) -> AsyncIterator[ServerLogins]:
    """On a kernel that starts no server."""
    config = open_kernel(path).config
    section = config.parse(config.data.get("mcp", {}), Section, "mcp")
    servers = configured(section, config)
    async with Kernel(Config({**config.data, "mcp": {}}, path=config.path), role="inspector") as kernel:
        for vault in kernel.mounts.services(Secrets).values():
            yield ServerLogins(kernel, config, servers, section.key, vault)
            return
        raise InvalidInput('a login needs the plugin "secrets": see `quiesce plugins`')


@mcp.command()
@synchronous
async def serve(
    tool: Annotated[list[str] | None, typer.Option(help="A tool or pattern to offer. Repeat it for more.")] = None,
    agent: Annotated[list[str] | None, typer.Option(help="An agent to offer, as ask_NAME.")] = None,
    gateway: Annotated[bool, typer.Option("--gateway", help="Offer only contextual_search and compose.")] = False,
    http: Annotated[int | None, typer.Option(min=0, max=65535, help=f"A loopback port. Needs {_TOKEN}.")] = None,
    scope: Annotated[str | None, typer.Option(help="Whom the calls serve.")] = None,
    client_approves: Annotated[
        bool, typer.Option("--client-approves", help="Let the client's user give approvals.")
    ] = False,
    config: ConfigOption = None,
) -> None:
    """Run an MCP server, on standard input and output unless --http is given."""
    if not (tool or agent or gateway):
        raise InvalidInput("say what to offer, with --tool, --agent or --gateway")
    token = read_variable(_TOKEN)
    if http is not None and len(token) < _SHORTEST_TOKEN:
        raise InvalidInput(f"--http needs a token: set {_TOKEN} to {_SHORTEST_TOKEN} or more random characters")
    from mcp.server.stdio import stdio_server

    from ._http import serve_http
    from ._server import Offering

    async with AsyncExitStack() as stack:
        with redirect_stdout(sys.stderr):  # what a plugin prints as it loads must not reach the client
            kernel = await stack.enter_async_context(open_kernel(config, role="caller"))
        server = Offering(kernel, tool or [], agent or [], gateway, scope, client_approves).server()
        if http is None:
            async with stdio_server() as (incoming, outgoing):
                with redirect_stdout(sys.stderr):
                    await server.run(incoming, outgoing, server.create_initialization_options())
            return
        try:
            with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(serve_http, server, http, token)
                    await anext(signals)
                    tasks.cancel_scope.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
