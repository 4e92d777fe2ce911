from tests.plugins.adapters import on_openai_agents as rig
from tests.plugins.adapters.counting import UnreportedSuite
from tests.plugins.adapters.differential import world as world


class TestUnreported(UnreportedSuite):
    rig = rig
