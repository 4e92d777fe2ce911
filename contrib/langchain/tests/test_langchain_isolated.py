from tests.plugins.adapters.isolated import assert_refused_by_name

SOURCE = """
from langchain.agents import create_agent
from langchain_core.language_models import FakeListChatModel
from quiesce_langchain import Durability, durable
agent = create_agent(FakeListChatModel(responses=["hi"]), middleware=[Durability()])
"""


def test_it_is_refused_by_name_when_isolated(tmp_path):
    assert_refused_by_name(SOURCE, tmp_path)
