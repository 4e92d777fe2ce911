"""`quiesce ui` and `quiesce replay`."""

import sys
from contextlib import ExitStack
from typing import Annotated

import typer

from quiesce import Config, InvalidInput, admin
from quiesce.cli import ConfigOption, JsonOption, open_kernel, show, synchronous
from quiesce.shared.http import listening

from ._recorded import read_traces
from ._recordings import HOW_TO_RECORD
from ._settings import Proxy, Section


@synchronous
async def ui(
    port: Annotated[int, typer.Option(min=0, max=65535, help="By default, any that is free.")] = 0,
    worker: Annotated[bool | None, typer.Option(help="Also run turns. By default, if no worker is running.")] = None,
    proxy: Annotated[bool, typer.Option("--proxy", help="Serve the proxy in [plugin.inspector.proxy].")] = False,
    host: Annotated[str, typer.Option(help="With --proxy, the address to listen on.")] = "127.0.0.1",
    config: ConfigOption = None,
) -> None:
    """Serve the web console and its HTTP API, by default on loopback with a token, and print the link."""
    from ._server import serve

    if host != "127.0.0.1" and not proxy:
        raise InvalidInput("--host needs --proxy, since the link's token is only for this machine")
    section = _proxy_section(open_kernel(config).config) if proxy else None
    with ExitStack() as stack:
        try:
            listener = stack.enter_context(listening(host, port))
        except InvalidInput as error:
            raise InvalidInput(f"{error}. Choose another with --port") from None
        if worker is None:
            async with open_kernel(config) as kernel:
                worker = not await admin.workers(kernel)
        async with open_kernel(config, role="worker" if worker else "inspector") as kernel:
            print("This process runs turns too." if worker else "Turns are left to other workers.", file=sys.stderr)
            await serve(kernel, listener, section)


def _proxy_section(config: Config) -> Proxy:
    section: Section = config.parse(config.data.get("plugin", {}).get("inspector", {}), Section, "plugin.inspector")
    if section.proxy is None:
        raise InvalidInput("--proxy needs [plugin.inspector.proxy] in the config, with `secret_env` and `groups`")
    return section.proxy


@synchronous
async def replay(
    session: str,
    turn: Annotated[int | None, typer.Option(help="The turn's number. By default, the last.")] = None,
    enter: Annotated[list[str] | None, typer.Option(help='Also run this tool, whose effect is "none".')] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Run a recorded turn again with no effects. Exits 1 if the code departs from the record."""
    async with open_kernel(config, role="inspector") as kernel:
        turns = await kernel.history(session)
        chosen = [record for record in turns if turn in (None, record.number)]
        if not chosen:
            lacks = f"turn {turn}: its last is {turns[-1].number}" if turns else "finished turn to replay"
            raise InvalidInput(f'session "{session}" has no {lacks}')
        record = chosen[-1]
        traces = await read_traces(kernel, session, record.scope, record.id, record.number)
        if not traces:
            raise InvalidInput(f'turn {record.number} of "{session}" was not recorded. {HOW_TO_RECORD}')
        # The last attempt may have skipped calls that the journal answered, so the earlier ones say what they were.
        last = traces[-1]
        made = {call.id for call in last.calls}
        inner = {call.id: call for trace in traces for call in trace.calls if call.parent != last.turn}
        last.calls += [call for id, call in inner.items() if id not in made]
        replayed = await admin.replay(kernel, record, last, enter=enter or ())
    if as_json:
        show(replayed, as_json=True)
    else:
        verdict = "departs from" if replayed.departures else "follows"
        show(f'turn {record.number} of "{session}" {verdict} the record, after {len(replayed.calls)} calls')
        for departure in replayed.departures:
            show(f"- {departure}")
        show(replayed.error or replayed.result)
    if replayed.departures:
        raise typer.Exit(1)
