import importlib

import pytest

from tests.support import ROOT


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/research")
    return importlib.import_module("compare")


INTERMEDIATE = "intermediate tokens in the main context"


async def test_composition_gives_the_same_answer_with_99_percent_fewer_intermediate_tokens(compare):
    (plain_answer, plain), (answer, composed) = await compare.measure(False), await compare.measure(True)
    assert answer == plain_answer and "exception" in answer
    assert composed[INTERMEDIATE] <= plain[INTERMEDIATE] / 100


async def test_the_main_context_is_the_same_size_for_5_and_500_documents(compare, monkeypatch):
    page = compare.library.topics["try"]
    monkeypatch.setattr(compare.library, "topics", {f"page {number}": page for number in range(500)})
    (_, few), (_, many) = await compare.measure(True, 5), await compare.measure(True, 500)
    assert many[INTERMEDIATE] - few[INTERMEDIATE] <= 1  # "500" is two characters longer
    assert many["billed tokens, isolated call included"] > 50 * few["billed tokens, isolated call included"]
