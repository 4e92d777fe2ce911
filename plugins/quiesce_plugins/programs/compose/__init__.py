"""Composition: the model writes one program that calls tools, and only its result enters the context."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from quiesce import Turn, provide, tool
from quiesce.contracts.names import COMPOSE
from quiesce.contracts.programs import Programs
from quiesce.contracts.tools import Catalogue, Lenience

from ._erasure import erase_scope
from ._program import Runner
from ._sandbox import Limits, Sandbox
from ._saved import after_edge, follow_saved, save_program, saved_programs

__all__ = ["Limits", "after_edge", "erase_scope", "follow_saved", "save_program", "saved_programs"]


@provide
async def programs(limits: Limits, catalogue: Catalogue, lenience: Lenience | None) -> AsyncIterator[Programs]:
    async with aclosing(Sandbox(limits)) as sandbox:
        yield Runner(sandbox, catalogue, limits, lenience)


@tool(name=COMPOSE, effect="none", meta={"local": True, "pinned": True})
async def compose(code: str, turn: Turn, programs: Programs) -> Any:
    """Run a Python program that calls your other tools, so that their results stay out of the conversation.

    Await tools by name with keyword arguments; run them in parallel with asyncio.gather. Objects are dicts. Only the
    last expression is returned. Use single_turn where a step needs judgement. The program is type-checked first.
    It can import asyncio, json, re, math, datetime, collections, itertools, statistics and csv. It has no files or
    network, and no yield, del, async with, exception subclasses, wait_for or return_exceptions.
    """
    return await programs.run(turn, code)
