"""Calls that name a function, and events that carry a type."""

import subprocess
import sys
from dataclasses import dataclass
from datetime import date

import pytest

from quiesce import (
    CallError,
    Config,
    Event,
    InvalidInput,
    Permanent,
    PluginError,
    Subject,
    Turn,
    admin,
    handler,
    injected,
    on,
    tool,
)
from quiesce.testing._offline_checkup import check_offline
from tests.support import kernel_with, until


@dataclass
class Order:
    id: str
    due: date


PLACED = Subject("orders.placed", Order)
ORDER = Order("a", date(2026, 1, 2))


@tool(name="postpone")
async def later(order: Order, day: int, turn: Turn = injected) -> Order:
    turn.state.add("calls")
    return Order(order.id, order.due.replace(day=day))


@handler(retries=0)
async def child(event: Event[Order]) -> date:
    if event.data.id == "bad":
        raise Permanent("no such order")
    return event.data.due


async def test_a_call_and_a_child_give_their_declared_types():
    seen = []

    @on(PLACED, session="{data.id}")
    async def work(turn: Turn, event: Event[Order]):
        seen.append(await turn.run(child, await turn.call(later, event.data, day=9)))
        with pytest.raises(CallError, match="no such order"):
            await turn.run(child, Order("bad", date.min))

    async with kernel_with(later, child, work) as kernel:
        await kernel.emit(PLACED, ORDER)
        [record] = await until(lambda: kernel.history("a"))
        assert (record.status, set(seen), await kernel.get("calls")) == ("committed", {date(2026, 1, 9)}, 1)
        assert await kernel.scan("endings/a") == {}


async def test_an_ending_that_no_turn_has_read_goes_with_the_session():
    @handler(retries=0)
    async def work(turn: Turn):
        await turn.run(child, ORDER)
        raise Permanent("after the child")

    async with kernel_with(child, work) as kernel:
        await kernel.run(work, session="s")
        assert await kernel.scan("endings/s")
        await admin.delete_session(kernel, "s")
        assert await kernel.scan("endings/s") == {}


@pytest.mark.parametrize("parameter", [Event, Event[Order]])
async def test_an_event_that_does_not_fit_is_a_dead_letter_that_names_the_field(parameter):
    @on(PLACED)
    async def work(event: parameter):
        pytest.fail("it ran")

    async with kernel_with(work) as kernel:
        with pytest.raises(InvalidInput, match="due"):
            await kernel.emit(PLACED, {"id": "a"})
        await kernel.emit("orders.placed", {"id": "a", "due": "soon"})
        [letter] = await until(lambda: admin.dead_letters(kernel))
        assert "$.due" in letter.error


async def test_a_template_is_checked_at_loading():
    @on(PLACED, session="{data.di}")
    async def work(): ...

    with pytest.raises(PluginError, match='Order has no "di"'):
        async with kernel_with(work):
            pass


SHOP = """
from dataclasses import dataclass

from quiesce import Event, Subject, Turn, handler, injected, on, tool


@dataclass
class Line:
    article: str


@dataclass
class Order:
    id: str
    euros: int
    lines: list[Line] | None = None


PLACED = Subject("orders.placed", Order)


@tool
async def refund(order: str, euros: int, turn: Turn = injected) -> str:
    return order


@handler
async def ship(event: Event[Order]) -> int:
    return 3


@on(PLACED, session="{data.id}")
async def fulfil(turn: Turn, event: Event[Order]) -> None:
    if event.data.euros > 1_000_000:
        MISTAKE
"""
FOR_MYPY = [
    'await turn.call(refnud, "a", 1)',
    'await turn.call(refund, "a", euro=1)',
    'await turn.call(refund, "a", "1")',
    'await turn.call(refund, "a")',
    'print(await turn.call(refund, "a", 1) + 1)',
    'turn.undo(refund, "a", None)',
    'await turn.run(ship, "a")',
    "print((await turn.run(ship, event.data)).days)",
    "print(event.data.amount)",
    'turn.emit(PLACED, {"id": "a"})',
]
RIGHT = 'turn.emit(PLACED, Order(await turn.call(refund, "a", euros=1), await turn.run(ship, event.data)))'


def test_mypy_finds_each_planted_mistake(tmp_path, pytestconfig):
    (tmp_path / "shop.py").write_text(SHOP.replace("MISTAKE", "\n        ".join([RIGHT, *FOR_MYPY])))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(tmp_path / "shop.py")]
    found = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True).stdout
    lines = (tmp_path / "shop.py").read_text().splitlines()
    wrong = {lines[int(line.split(":")[1]) - 1].strip() for line in found.splitlines() if ": error:" in line}
    assert wrong == set(FOR_MYPY), found


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (RIGHT, None),
        ('if "audit" in turn.mounts.tools: await turn.call("audit")', None),
        ('await turn.call("billing.charge")', None),
        ('await turn.call("refund", {"order": "a", **vars(event.data)})', None),
        ('await turn.call("refnud")', 'no tool "refnud". Did you mean "refund"?'),
        ('await turn.with_context(a=1).call("refund", {"order": "a", "euro": 1})', 'takes no "euro"'),
        ('turn.undo("refund", {"order": "a"})', 'needs "euros"'),
        ('await turn.send("x", handler="shop.shp")', 'mean "shop.ship"'),
        ('await turn.call("refund", dict(order="a"))', 'needs "euros"'),
        ("print(event.data.euro)", 'Order has no "euro"'),
        ("print(event.data.lines[0].articel.upper())", 'Line has no "articel". Did you mean "article"?'),
        ("print(event.data.lines[0].article.upper(), event.data.lines[1:], event.data.euros.real)", None),
        ('await turn.call("refund", {"order": "a", "euros": "5"})', "cannot take '5' as \"euros\""),
        ('await turn.call("refund", {"order": "a", "euros": f"{event.id}"})', 'as "euros"'),
        ('await turn.call("refund", {"order": event.data.euros, "euros": 1})', 'event.data.euros as "order"'),
        ('await turn.call("refund", {"order": f"{event.id}", "euros": event.data.euros})', None),
        ('await turn.call("refund", {"order": event.data.lines[0].article, "euros": len(event.id)})', None),
    ],
)
async def test_the_check_reads_the_names_in_a_branch_that_no_event_reaches(line, problem, tmp_path):
    (tmp_path / "shop.py").write_text(SHOP.replace("MISTAKE", line))
    findings = await check_offline(Config(), str(tmp_path / "shop.py"), elsewhere=["billing.*"])
    details = [finding.detail for finding in findings if finding.status != "ok"]
    assert len(details) == bool(problem) and all(problem in detail for detail in details), details


@pytest.mark.parametrize(
    ("parameters", "is_found"),
    [
        ("t: Turn | None", True),
        ("t: 'Optional[quiesce.Turn]'", True),
        ("t: Renamed", True),
        ("t: list[Turn]", False),
        ("t: Turn, TOOL: str", False),
    ],
)
async def test_the_check_follows_constants_and_other_spellings_of_turn(parameters, is_found, tmp_path):
    head = "from quiesce import Turn, Turn as Renamed, tool\nTOOL = 'refnud'\n@tool\ndef refund() -> None: 'Pay back.'"
    (tmp_path / "shop.py").write_text(f"{head}\nasync def helper({parameters}): await t.call(TOOL)")
    findings = await check_offline(Config(), str(tmp_path / "shop.py"))
    assert any('no tool "refnud"' in finding.detail for finding in findings) == is_found


async def test_the_check_lets_pass_a_value_that_the_tools_own_types_take(tmp_path):
    (tmp_path / "shop.py").write_text("""
from decimal import Decimal
from pydantic import PositiveInt
from quiesce import tool
@tool
def pay(euros: Decimal, times: PositiveInt) -> None: 'Pay.'
async def helper(turn, n):
    await turn.call("pay", {"euros": 5.5, "times": "2"})
    await turn.call("pay", {"euros": f"{n}", "times": f"{n}"})
    await turn.call("pay", {"euros": "5", "times": 0})
""")
    [problem] = [each.detail for each in await check_offline(Config(), str(tmp_path / "shop.py")) if each.detail]
    assert problem.startswith('shop.py:10: "pay" cannot take 0 as "times"')


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ({"handler": "shop.shp"}, 'Did you mean "shop.ship"?'),
        ({"handler": "billing.charge"}, None),
        ({"prompt": "{data.lines.0.articel}"}, 'no "articel"'),
        ({"prompt": "{data.lines.0.article}", "when": "true"}, None),
        ({"prompt": "{data.0.data}", "batch": {"seconds": 1}}, None),
        ({"subject": "other", "handler": "shop.ship", "when": "true", "session": "{data.di}"}, 'no "di"'),
    ],
)
async def test_the_check_reads_the_triggers_of_the_config(entry, problem, tmp_path):
    (tmp_path / "shop.py").write_text(SHOP.replace("MISTAKE", "pass"))
    config = Config({"triggers": [{"subject": "orders.placed", **entry}]})
    findings = await check_offline(config, str(tmp_path / "shop.py"), elsewhere=["billing.*"])
    details = [finding.detail for finding in findings if finding.status != "ok"]
    assert len(details) == bool(problem) and all(problem in detail for detail in details), details


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Pydantic 1 does not run there")
@pytest.mark.parametrize("signature", ["(old: Old)", "(old: Old | None = None)", "(old: list[Old])", "() -> Old"])
async def test_a_model_of_pydantic_1_in_a_signature_is_refused_as_that(signature, tmp_path):
    head = "import pydantic.v1, quiesce\nclass Old(pydantic.v1.BaseModel): n: int"
    (tmp_path / "shop.py").write_text(f"{head}\n@quiesce.tool\ndef pay{signature}: 'Pay.'")
    [finding] = await check_offline(Config(), str(tmp_path / "shop.py"))
    assert "Old is a model of Pydantic 1" in finding.detail
