import os
import signal
import subprocess
from typing import Literal, TypedDict

import anyio
import pytest

from quiesce import Call, Committed, Denied, Turn, Waiting, handler, hookimpl, tool
from tests.support import QUIESCE, kernel_with, plugin, quiesce, until


class Hit(TypedDict):
    title: str


@tool(effect="none")
async def search(query: str, language: Literal["en", "de"] = "en") -> list[Hit]:
    return [{"title": query.upper()}]


@pytest.fixture
def mailed():
    return []


@pytest.fixture
def mail(mailed):
    @tool
    async def mail(text: str, turn: Turn) -> None:
        mailed.append(text)
        turn.state.add("mails")

    return mail


async def call(kernel, name, /, scope=None, **args):
    ending = await kernel.run("call", {"tool": name, "args": args}, scope=scope)
    return ending.result if isinstance(ending, Committed) else ending.error


def limits(**values):
    return {"plugin": {"compose": values}}


async def test_a_program_calls_tools_and_returns_its_last_expression(mail, mailed):
    code = 'pages = await asyncio.gather(*[search(query=q) for q in "ab"])\n'
    code += 'await mail(text="x")\n[p[0]["title"] for p in pages]'
    async with kernel_with(search, mail) as kernel:
        assert await call(kernel, "compose", code=code) == ["A", "B"]
        assert await call(kernel, "compose", code='print("said")') == "said\n"
        assert mailed == ["x"] and await kernel.get("mails") == 1


async def test_calls_run_in_parallel():
    arrived = anyio.Event()

    @tool(effect="none")
    async def meet(first: bool) -> None:
        await arrived.wait() if first else arrived.set()

    async with kernel_with(meet) as kernel:
        assert (
            await call(kernel, "compose", code="await asyncio.gather(meet(first=True), meet(first=False))")
            == [None] * 2
        )


async def test_an_ill_typed_program_has_no_effect_and_its_error_names_the_line(mail, mailed):
    mistakes = {
        "await search(query=1)": "Expected `str`",
        "await search(qury='a')": "qury",
        "await search('a')": "query",
        "await search(query='a', language='fr')": "Literal",
        "(await search(query='a'))[0]['titel']": "titel",
        "await serch(query='a')": "serch",
        "hits = search(query='a')": "never awaited",
        "[search(query=q) for q in 'ab']": "never awaited",
        "await search(query=1)  # type: ignore": "ignore comments",
        "eval('mail(text=1)')": "eval is not allowed",
        "def f(): yield 1": "yield is not supported",
        "class Mine(ValueError): ...": "exception subclasses",
        "await asyncio.gather(search(query='a'), return_exceptions=True)": "return_exceptions",
        "import socket": "socket",
        "x = (": "never closed",
    }
    async with kernel_with(search, mail) as kernel:
        for line, message in mistakes.items():
            error = await call(kernel, "compose", code=f'await mail(text="x")\n{line}')
            assert error.startswith("the program was not run:\nline 2: ") and message in error, line
            assert len(error) < 600
    assert not mailed


async def test_a_failure_names_the_line_and_the_effects_and_drops_what_was_staged(mail):
    async with kernel_with(mail) as kernel:
        error = await call(kernel, "compose", code='await mail(text="x")\nint("y")')
        assert (
            error.startswith("line 2: ValueError")
            and "mail({'text': 'x'})" in error
            and await kernel.get("mails") is None
        )


async def test_stubs_follow_a_reload():
    @tool(effect="none", name="search")
    async def changed(query: int) -> int:
        return query

    async with kernel_with(search) as kernel:
        assert await call(kernel, "compose", code="await search(query='a')") == [{"title": "A"}]
        await kernel.load(plugin(changed))
        assert "not run" in await call(kernel, "compose", code="await search(query='a')")
        assert await call(kernel, "compose", code="await search(query=1) + 1") == 2


async def test_hooks_and_the_agents_list_hold_inside_a_program(mail, mailed):
    @hookimpl
    def before_call(call: Call):
        if call.name == "mail" and call.parent:
            raise Denied("no mail")

    @handler(retries=0)
    async def narrow(turn: Turn):
        return await turn.with_context(tools=["compose"]).call("compose", {"code": "await search(query='a')"})

    async with kernel_with(search, mail, before_call, narrow) as kernel:
        code = 'try:\n    await mail(text="x")\nexcept Exception as error:\n    print(error)'
        assert await call(kernel, "compose", code=code) == "no mail\n" and not mailed
        assert "`search` used when not defined" in (await kernel.run("test.narrow")).error


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("while True:\n    try: pass\n    except BaseException: pass", "time limit"),
        ("x = 'a' * 10**10", "MemoryError"),
        ("def f(n: int) -> int: return f(n + 1)\nf(0)", "RecursionError"),
        ("while True:\n    try: await search(query='a')\n    except BaseException: pass", "more than 20 calls"),
        ("await asyncio.sleep(2)\nawait asyncio.sleep(2)", "3 s|sleep"),
        ("c = 'c = %r\\nawait compose(code=c %% c)'\nawait compose(code=c % c)", "nested more than 4"),
        (f"open({__file__!r}).read()", "PermissionError|not run"),
        (f"from pathlib import Path\nPath({__file__!r}).read_text()", "PermissionError"),
        ("import os\nos.getenv('PATH')", "not supported|not implemented"),
        ("import subprocess", "not run"),
        ("(" * 5000 + ")" * 5000, "not run"),
        ("1" * 200_000, "longer than"),
    ],
    ids=lambda value: value[:20],
)
async def test_a_program_is_held_within_its_limits(code, message):
    async with kernel_with(search, config=limits(cpu_timeout=0.3, timeout=3, max_calls=20)) as kernel:
        error = await call(kernel, "compose", code=code)
        assert any(text in error for text in message.split("|")), error
        assert await call(kernel, "compose", code="1 + 1") == 2


@pytest.mark.parametrize("by", ["the operator", "the handler"])
async def test_a_cancelled_program_leaves_no_call_in_flight(by):
    flying, scope = [], []

    @tool(effect="none")
    async def hang(n: int) -> None:
        flying.append(n)
        try:
            await anyio.sleep_forever()
        finally:
            flying.remove(n)

    @handler
    async def start(turn: Turn):
        with anyio.CancelScope() as own:
            scope.append(own)
            await turn.call("compose", {"code": "await asyncio.gather(hang(n=1), hang(n=2))"})
        return flying

    async with kernel_with(hang, start) as kernel, kernel.stream("test.start") as stream:
        await until(lambda: len(flying) == 2)
        await kernel.cancel(stream.session) if by == "the operator" else scope[0].cancel()
        ending = await stream.ending()
        assert not flying and (ending.cancelled if by == "the operator" else ending.result == [])


async def test_a_program_that_waits_resumes_with_the_same_time_and_chance(mail, mailed):
    @tool(effect="none")
    async def ask(turn: Turn) -> str:
        return await turn.wait("answer")

    code = "import random, time\nawait mail(text=f'{random.random()} {time.time()}')\nawait ask()"
    message = {"tool": "compose", "args": {"code": code}}
    async with kernel_with(mail, ask) as kernel:
        assert isinstance(await kernel.run("call", message, id="m"), Waiting)
        await kernel.put("answer", "yes")
        assert (await kernel.run("call", message, id="m")).result == "yes" and len(mailed) == 1


CHARGE = """
import os, signal, pathlib
from quiesce import tool

@tool
async def charge(n: int) -> int:
    with open("charges", "a") as file:
        file.write(str(n))
    return n

@tool(effect="none")
async def crash() -> None:
    if not pathlib.Path("crashed").exists():
        pathlib.Path("crashed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_program_resumes_without_repeating_an_effect(tmp_path):
    (tmp_path / "shop.py").write_text(CHARGE)
    (tmp_path / "quiesce.toml").write_text('plugins = ["shop.py"]\n[worker]\nlease = 0.5')
    code = '{"code": "a = await charge(n=1)\\nawait crash()\\na + await charge(n=2)"}'
    quiesce("call", "compose", code, "--session", "s", cwd=tmp_path, status=-signal.SIGKILL)
    quiesce("serve", "--until-idle", cwd=tmp_path)
    assert (tmp_path / "charges").read_text() == "12"
    assert '"result":3' in quiesce("log", "s", "--turns", "--json", cwd=tmp_path).stdout


def test_a_short_command_always_exits_0(tmp_path):
    runs = 200 if os.environ.get("QUIESCE_LONG") else 8
    command = [*QUIESCE, "call", "compose", '{"code": "1 + 1"}']
    assert [subprocess.run(command, cwd=tmp_path, capture_output=True).returncode for _ in range(runs)] == [0] * runs


async def test_a_program_can_pass_a_tool_as_a_value_and_sleep():
    code = """import asyncio, time
time.sleep(0.01)
[(await each(query="a"))[0]["title"] for each in [search]] + [await asyncio.sleep(0.01, "woke")]"""
    async with kernel_with(search) as kernel:
        assert await call(kernel, "compose", code=code) == ["A", "woke"]
