from tests.plugins.adapters.isolated import assert_refused_by_name

SOURCE = """
from agents import Agent
from quiesce_openai_agents import durable
agent = Agent(name="support")
"""


def test_it_is_refused_by_name_when_isolated(tmp_path):
    assert_refused_by_name(SOURCE, tmp_path)
