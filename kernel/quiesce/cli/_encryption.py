"""The commands for encryption at rest."""

from pathlib import Path
from typing import Annotated

import typer

from .. import Config, admin
from .._storage._encryption import new_key as make_key
from ._command import ConfigOption, JsonOption, given_first, open_kernel, show, synchronous


def new_key() -> None:
    """Print a new random key."""
    print(make_key())


@synchronous
async def status(as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show which key opens the ledger, and which workers lack the newest."""
    async with open_kernel(config) as kernel:
        found = await admin.encryption_status(kernel)
    if as_json:
        show(found, as_json=True)
    elif found is None:
        show("the ledger is not encrypted")
    else:
        show(f"the ledger is encrypted with the key {found.key}. The config has: {', '.join(found.configured)}")
        if found.lacking:
            show(f"these workers lack {found.configured[0]}: {', '.join(found.lacking)}")


@synchronous
async def rotate(config: ConfigOption = None) -> None:
    """Make the first key of the config the ledger's. Workers go on."""
    async with open_kernel(config) as kernel:
        await admin.rotate_key(kernel)
        found = await admin.encryption_status(kernel)
    assert found
    show(f"the ledger is now encrypted with the key {found.key}. Keep earlier keys for the backups made with them.")


@synchronous
async def convert(
    file: Annotated[Path, typer.Argument(help="A new file, on a disk that lasts, for the data meanwhile.")],
    config: ConfigOption = None,
) -> None:
    """Encrypt all that a ledger holds. Stop all that uses it first."""
    count = await admin.encrypt(Config.load(config or given_first.get("config")), file)
    show(f"encrypted {count:,} keys and records. {file} is a backup of them, which you may delete.")
