"""`quiesce mcp`."""

import os
import signal
import sys
from contextlib import AsyncExitStack, redirect_stdout
from typing import Annotated

import anyio
import typer

from quiesce import InvalidInput
from quiesce.cli import ConfigOption, open_kernel, synchronous

_TOKEN = "QUIESCE_MCP_TOKEN"
_SHORTEST_TOKEN = 16

mcp = typer.Typer(help="Offer tools and agents to MCP clients.", no_args_is_help=True)


@mcp.callback()
def _group() -> None:
    """Keeps `serve` a subcommand while it is the only one."""


@mcp.command()
@synchronous
async def serve(
    tool: Annotated[list[str] | None, typer.Option(help="A tool or pattern to offer. Repeat it for more.")] = None,
    agent: Annotated[list[str] | None, typer.Option(help="An agent to offer, as ask_NAME.")] = None,
    gateway: Annotated[bool, typer.Option("--gateway", help="Offer only contextual_search and compose.")] = False,
    http: Annotated[int | None, typer.Option(min=0, max=65535, help=f"A loopback port. Needs {_TOKEN}.")] = None,
    scope: Annotated[str | None, typer.Option(help="Whom the calls serve.")] = None,
    config: ConfigOption = None,
) -> None:
    """Run an MCP server, on standard input and output unless --http is given."""
    if not (tool or agent or gateway):
        raise InvalidInput("say what to offer, with --tool, --agent or --gateway")
    token = os.environ.get(_TOKEN, "").strip()
    if http is not None and len(token) < _SHORTEST_TOKEN:
        raise InvalidInput(f"--http needs a token: set {_TOKEN} to {_SHORTEST_TOKEN} or more random characters")
    from mcp.server.stdio import stdio_server

    from ._http import serve_http
    from ._server import Offering

    async with AsyncExitStack() as stack:
        with redirect_stdout(sys.stderr):  # what a plugin prints as it loads must not reach the client
            kernel = await stack.enter_async_context(open_kernel(config, role="caller"))
        server = Offering(kernel, tool or [], agent or [], gateway, scope).server()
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
