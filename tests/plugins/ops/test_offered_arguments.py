"""A tool that runs elsewhere, isolated or on another worker, takes the arguments that it takes at home."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated

import pytest
from pydantic import BaseModel, BeforeValidator, Field

from quiesce import Kernel, tool
from quiesce.lowlevel import decode_json, dump_json
from quiesce.shared.offers import Offer, offer_of
from quiesce.shared.readings import readings
from tests.support import plugin


class Line(BaseModel):
    count: int = 0
    price: float | None = None
    is_gift: bool = False


class Odd(BaseModel):
    either: int | bool = 0
    when: datetime | None = None
    pair: tuple[int, bool] = (0, False)
    tags: Annotated[list[str], BeforeValidator(lambda text: str(text).split(","))] = []


@tool
def order(
    plain: int = 0, size: Annotated[int, Field(le=5)] = 0, lines: list[Line] | None = None, odd: Odd | None = None
) -> None: ...


SCALARS = [
    "3", " 3 ", "3.0", "3.5", "1_0", "+3", "1e2", "9", "inf", "", "x", "yes", "OFF", "1", "a,b", 0, 1, 2, 1.0, 2.5,
    True, False, None, [], {},
]  # fmt: skip
PLAIN = [
    *({name: value} for name in ("size", "unknown") for value in SCALARS),
    *({"lines": [{name: value}]} for name in Line.model_fields for value in SCALARS),
]
ODD = [{"odd": {name: value}} for name in Odd.model_fields for value in [*SCALARS, ["3", "no"]]]


@pytest.fixture
async def tools():
    async with Kernel({"url": "memory://"}, plugins=[plugin(order)]) as kernel:
        home = kernel.mounts.tools["order"]
    isolated = decode_json(dump_json(offer_of(home)), Offer).as_tool(home.run)
    return home, offer_of(isolated).as_tool(home.run)


def takes(tool, args):
    with suppress(ValueError):
        tool.validate(args)
        return True
    return False


async def test_it_refuses_nothing_that_it_takes_at_home_and_rules_see_the_same_or_nothing(tools):
    home, away = tools
    unjudged = []
    for args in filter(lambda args: takes(home, args), [*PLAIN, *ODD]):
        assert away.validate(args) is args
        seen = readings(away, args)
        if not seen:
            unjudged.append(args)
            continue
        if not args.get("odd", {}).keys() & {"when", "tags"}:
            assert seen[0] == readings(home, args)[0]
    assert [args for args in unjudged if "odd" not in args] == [{"lines": [{"price": "inf"}]}]
    assert {"odd": {"tags": "a,b"}} in unjudged


@pytest.mark.parametrize("args", [{"plain": "3"}, {"size": "9"}, {"size": "x"}, {"lines": [{"is_gift": 2}]}])
async def test_what_is_surely_wrong_is_refused_before_it_is_sent(tools, args):
    assert not any(takes(each, args) for each in tools)
