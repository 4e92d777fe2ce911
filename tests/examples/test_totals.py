import importlib

from tests.support import ROOT


async def test_a_composed_total_is_the_same_and_its_bill_does_not_grow_with_the_rows(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/totals")
    totals = importlib.import_module("totals")
    (plain_answer, plain), (answer, composed) = await totals.measure(False), await totals.measure(True)
    assert answer == plain_answer and composed < plain / 10
    monkeypatch.setattr(totals, "INVOICES", 10)
    assert composed - (await totals.measure(True))[1] <= 2
