"""While a command's turn waits: ask the person at the terminal, or say what it waits for and leave."""

import getpass
import sys

import anyio
import typer

from quiesce import InvalidInput, Kernel, Stream
from quiesce.cli import harmless
from quiesce.contracts import batches
from quiesce.contracts.control import Approvals, Question
from quiesce.lowlevel import dump_json

_LOOK = 0.1
_SET_BY_ITSELF = ("children/", "answers/", batches.KEYS)  # parts of keys for which nobody need act


async def attend(kernel: Kernel, stream: Stream) -> None:
    """Returns never. Exits 3 if the turn can go on only with something that this command cannot give."""
    desk = kernel.mounts.services(Approvals).get("approvals")
    while True:
        await anyio.sleep(_LOOK)
        keys = await stream.waiting_for()
        if not keys:
            continue
        questions = await desk.pending(stream.session) if desk else []
        if desk and questions and sys.stdin.isatty():
            await _ask(desk, questions[0])
        elif questions:
            _leave([f"{_describe(q)}\n  quiesce approvals {_VERBS[q.kind].format(q.id)}" for q in questions], stream)
        elif not any(part in key for key in keys for part in _SET_BY_ITSELF):
            _leave(keys, stream)


_VERBS = {"approval": "approve|deny {}", "question": "answer {} TEXT", "unknown": "settle|deny {}"}


def _describe(question: Question) -> str:
    call = f"{question.tool} {dump_json(question.args).decode()}"
    if question.kind == "question":
        return str(question.args["question"])
    return f"Allow {call}?" if question.kind == "approval" else f"{call} was interrupted. Did it happen?"


def _leave(reasons: list[str], stream: Stream) -> None:
    print(harmless("\n".join([f'session "{stream.session}" is waiting for:', *reasons])), file=sys.stderr)
    raise typer.Exit(3)


async def _ask(desk: Approvals, question: Question) -> None:
    free_text = question.kind == "question"
    print(f"\n{harmless(_describe(question))} {'' if free_text else '[y/N] '}", end="", file=sys.stderr, flush=True)
    await anyio.wait_readable(sys.stdin.fileno())
    said = sys.stdin.readline().strip()
    approved = bool(said) if free_text else said.lower() in ("y", "yes")
    try:
        await desk.answer(question.id, approved, by=getpass.getuser(), answer=said if free_text and said else None)
    except InvalidInput as error:  # someone else was quicker
        print(error, file=sys.stderr)
