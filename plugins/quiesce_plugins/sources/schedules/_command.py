"""`quiesce schedules`."""

from datetime import datetime
from itertools import islice
from typing import Annotated

import typer

from quiesce import InvalidInput
from quiesce.cli import ConfigOption, JsonOption, open_kernel, show

from ._schedule import Schedule

schedules = typer.Typer(help="Show when schedules are due.", rich_markup_mode=None)


@schedules.command("next")
def next_(
    name: str,
    after: Annotated[str | None, typer.Option(help="An ISO time; without an offset, in the schedule's zone.")] = None,
    count: Annotated[int, typer.Option(min=1, max=10_000)] = 5,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Print a schedule's next occurrences."""
    loaded = open_kernel(config).config
    known = {each.name: each for each in loaded.parse(loaded.data.get("schedules", []), list[Schedule], "schedules")}
    if name not in known:
        raise InvalidInput(f'there is no schedule "{name}". There are: {", ".join(known) or "none"}.')
    zone = known[name].zone()
    try:
        start = datetime.fromisoformat(after) if after else datetime.now(zone)
    except ValueError:
        raise InvalidInput(f'--after must be an ISO time, such as 2027-03-02T09:00:00+01:00, not "{after}"') from None
    due = known[name].after((start if start.tzinfo else start.replace(tzinfo=zone)).timestamp())
    times = [datetime.fromtimestamp(at, zone).isoformat() for at in islice(due, count)]
    show(times if as_json else "\n".join(times), as_json=as_json)
