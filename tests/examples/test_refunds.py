"""The example's one short test passes on the workflow, and finds each of ten bugs that are planted in it."""

import importlib.util
import os
import shutil
import sys

import pytest

from quiesce.testing import Violation, _search
from tests.support import ROOT

LONG = os.environ.get("QUIESCE_LONG") == "1"
EXAMPLE = ROOT / "examples/refunds"
IMPORTS = "import time, uuid\nfrom quiesce import CallError, Kernel\nCLOSED = set()\n"
UNDO = '    turn.undo("release", order)\n'
HOLD = '    await turn.call("hold", order)\n'
IS_CLOSED = 'await turn.state.get(f"closed/{request.order}") is not None'
TOTAL = 'turn.state.add("refunded", sum(paid))'

# Each has what it changes, and what the failure must say.
BUGS = {
    "a new key for each try": ({'key=f"refund-{item}"': "key=str(uuid.uuid4())"}, "refunded twice"),
    "no undo call": ({UNDO: ""}, "money is still held"),
    "an undo call that comes too late": ({UNDO + HOLD: HOLD + UNDO}, "money is still held"),
    "a wait for a key that nobody sets": (
        {'"parcels/{request.order}", timeout=14 * DAY': '"parcel/{request.order}"'},
        'never finish: session "order-." .* waits for the key "parcel/."',
    ),
    "a time-out that skips the clean-up": (
        {'\n    await turn.call("release", order)': '\n        await turn.call("release", order)'},
        "(?s)money is still held.*days pass",
    ),
    "a denial that nothing catches": (
        {"except Denied": "except KeyError"},
        "dead letter.*(was denied|nobody approved)",
    ),
    "a failure that counts as paid": (
        {"    return item.price": "    except CallError:\n        pass\n    return item.price"},
        "was not paid",
    ),
    "state in a module's variable": (
        {IS_CLOSED: "request.order in CLOSED", TOTAL: f"{TOTAL}\n        CLOSED.add(request.order)"},
        "total is wrong|money is still held|dead letter",
    ),
    "a write outside the turn": (
        {
            "timers: Timers)": "timers: Timers, kernel: Kernel)",
            TOTAL: 'await kernel.put("refunded", await kernel.get("refunded", 0) + sum(paid))',
        },
        "total is wrong",
    ),
    "the clock in a call's arguments": (
        {
            "def hold(order: str,": "def hold(order: str, at: float,",
            '"hold", order)': '"hold", {**order, "at": time.time()})',
        },
        "departs from its earlier call",
    ),
}
QUICK = ["a wait for a key that nobody sets", "the clock in a call's arguments"]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    spec = importlib.util.spec_from_file_location("test_of_the_example", EXAMPLE / "test_refunds.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    yield module
    del sys.modules["payments"]


def test_the_workflow_passes_and_all_of_it_is_reached(example, capsys):
    example.test_refunds(examples=300 if LONG else 40)
    assert "Every handler, tool and branch was reached" in capsys.readouterr().out
    assert len((EXAMPLE / "test_refunds.py").read_text().splitlines()) < 30


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found(bug, example, tmp_path, monkeypatch):
    if not LONG and bug not in QUICK:
        pytest.skip("it takes up to 15 s: set QUIESCE_LONG=1")
    changes, said = BUGS[bug]
    code = (EXAMPLE / "refunds.py").read_text()
    for old, new in changes.items():
        assert code.count(old) == 1
        code = code.replace(old, new)
    (tmp_path / "refunds.py").write_text(IMPORTS + code)
    shutil.copy(EXAMPLE / "quiesce.toml", tmp_path)
    if not LONG:
        monkeypatch.setattr(_search, "_SHRINKING", 0)
    with pytest.raises(Violation, match=said):
        example.test_refunds(tmp_path)
