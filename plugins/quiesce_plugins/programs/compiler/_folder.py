"""What a compiled skill consists of, in the ledger and as a plugin folder."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec

from quiesce import InvalidInput
from quiesce.contracts.tools import Offer
from quiesce.lowlevel import decode_text

FORMAT = 1

_PLUGIN = '''"""A compiled skill. List this folder under `plugins`, and program.py runs as a tool, in the sandbox."""

from collections.abc import AsyncIterator
from pathlib import Path

from quiesce import lifespan
from quiesce.contracts.compiler import Compiler


@lifespan
async def mount(compiler: Compiler) -> AsyncIterator[None]:
    async with compiler.mounted(Path(__file__).parent):
        yield
'''


class Recorded(msgspec.Struct, omit_defaults=True):
    """One call, as a program would write it. Calls of the same step may come in any order."""

    step: int
    tool: str
    args: dict[str, Any]
    result: Any = None
    error: str | None = None
    effect: bool = False


class Case(msgspec.Struct):
    inputs: dict[str, Any]
    calls: list[Recorded]
    answer: Any  # the demonstration's
    defaults: dict[str, dict[str, Any]] = {}  # by tool; an argument that has its default is as good as none
    output: Any = msgspec.UNSET  # the program's, once it has passed


class Provenance(msgspec.Struct):
    format: int
    tool: str
    skill: str | None  # None if it came from an audit
    skill_digest: str
    contracts: dict[str, str]
    model: str  # that wrote it, or "" if none did
    compiled_at: str
    unreached: list[str]


class Compiled(msgspec.Struct):
    code: str
    provenance: Provenance
    cases: list[Case] = []


def contract(offer: Offer) -> str:
    shape = [offer.tool.effect, offer.tool.input_schema, offer.tool.output_schema]
    return hashlib.sha256(msgspec.json.encode(shape, order="sorted")).hexdigest()[:16]


def check_writable(folder: Path) -> None:
    if folder.exists() and not (
        folder.is_dir() and ((folder / "provenance.json").exists() or not any(folder.iterdir()))
    ):
        raise InvalidInput(f"{folder} holds something that is not a compiled skill: choose another --out")


def write(folder: Path, compiled: Compiled) -> None:
    files = {
        "__init__.py": _PLUGIN.encode(),
        "program.py": compiled.code.encode(),
        "cases.json": msgspec.json.format(msgspec.json.encode(compiled.cases)) + b"\n",
        "provenance.json": msgspec.json.format(msgspec.json.encode(compiled.provenance)) + b"\n",
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise InvalidInput(f"cannot write {error.filename}: {error.strerror}") from None


def read(folder: Path) -> Compiled:
    def load(name: str, kind: Any) -> Any:
        try:
            text = decode_text((folder / name).read_bytes()).replace("\r\n", "\n")
            return text if kind is None else msgspec.json.decode(text, type=kind)
        except (OSError, ValueError, RecursionError) as error:
            raise InvalidInput(f"cannot read {folder / name}: {getattr(error, 'strerror', error)}") from None

    found = load("provenance.json", dict).get("format")
    if found != FORMAT:
        raise InvalidInput(f"{folder} has format {found}, and this quiesce reads {FORMAT}: upgrade quiesce")
    return Compiled(load("program.py", None), load("provenance.json", Provenance), load("cases.json", list[Case]))
