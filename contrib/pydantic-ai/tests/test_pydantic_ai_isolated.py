from tests.plugins.adapters.isolated import assert_refused_by_name

SOURCE = """
from pydantic_ai import Agent
from quiesce_pydantic_ai import durable
agent = Agent("test")
"""


def test_it_is_refused_by_name_when_isolated(tmp_path):
    assert_refused_by_name(SOURCE, tmp_path)
