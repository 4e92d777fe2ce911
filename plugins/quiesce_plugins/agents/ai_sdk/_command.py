"""`quiesce new chat-hook`."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from quiesce import InvalidInput
from quiesce.cli import show

_FILE = "use-stored-chat.ts"


def new_chat_hook(
    folder: Annotated[Path, typer.Argument(help="Where your page's source is.")] = Path(),
    force: Annotated[bool, typer.Option("--force", help="Replace a file that differs, as after an upgrade.")] = False,
) -> None:
    """Write use-stored-chat.ts, the React hook that keeps the AI SDK's useChat equal to the stored conversation."""
    source = files(__package__).joinpath(_FILE).read_bytes()
    target = folder / _FILE
    try:
        if target.exists() and target.read_bytes() != source and not force:
            raise InvalidInput(f"{target} exists and differs, so nothing was written. To replace it, add --force")
        folder.mkdir(parents=True, exist_ok=True)
        target.write_bytes(source)
    except OSError as error:
        raise InvalidInput(f"cannot write {target}: {error.strerror}") from None
    show(f"Wrote {target}. It needs the npm packages react and @ai-sdk/react.")
