"""Cases for an agent that has `prefetch = true`."""

import json
from pathlib import Path

import pytest

from quiesce_plugins.context.prefetch import _prefetcher
from tests.plugins.command import command as command

SHOP = """
from quiesce import tool
from tests.plugins.context.test_prefetch import Clerk

@tool(effect="none")
async def customer(name: str) -> dict:
    return {"orders": [f"{name}-1", f"{name}-2"]}

@tool(effect="none")
async def order(id: str) -> str:
    return f"{id} is on its way"

def model(request):
    return Clerk("customer", *([] if request.messages[0].text == "brief" else ["order 1", "order 2"]))(request)
"""
CONFIG = """
plugins = ["shop.py"]
[agents.default]
prefetch = true
[models.default]
backend = "scripted"
function = "shop:model"
"""


@pytest.fixture(autouse=True)
def shop(command, monkeypatch):
    monkeypatch.setattr(_prefetcher, "_HELD_OUT", 2**200)
    Path("shop.py").write_text(SHOP)
    Path("quiesce.toml").write_text(CONFIG)


def test_a_verdict_does_not_depend_on_the_cases_before(command):
    cases = [{"input": f"pupil{number}", "text": "Done."} for number in range(4)]
    cases.append({"input": "brief", "calls": ["customer"], "extra": "none"})
    Path("cases.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))
    report = json.loads(command("eval", "cases.jsonl", "--json", "--parallel", 1).stdout)
    assert [call["name"] for call in report["cases"][-1]["runs"][0]["calls"]] == ["customer"]


def test_a_sessions_case_has_the_results_that_were_read_ahead(command):
    for name in ("pupil", "ann"):
        command("run", "--session", name, name)
    case = json.loads(command("cases", "ann").stdout)
    assert [call["name"] for call in case["calls"]] == ["customer"]
    assert [each["result"] for each in case["results"][1:]] == ["ann-1 is on its way", "ann-2 is on its way"]
