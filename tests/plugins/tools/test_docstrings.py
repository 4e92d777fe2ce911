from typing import Annotated

import msgspec
import pytest

from quiesce import Turn, tool
from tests.plugins.agents.test_agent import Replies, agent_kernel

STYLES = {
    "google": "Book.\n\nArgs:\n    seats (int): How many\n        seats.\n    day: Not this.\n    turn: Hidden.",
    "only a section": "\n    Args:\n        seats: How many seats.\n    ",
    "numpy": "Book.\n\nParameters\n----------\nseats : int\n    How many seats.\nday : str\n    Not this.",
    "sphinx": "Book.\n\n:param int seats: How many seats.\n:returns: Nothing.",
    "epydoc": "Book.\n\n@param seats: How many seats.",
}


async def offered(docstring):
    async def book(seats: int, day: Annotated[str, msgspec.Meta(description="Its own.")], turn: Turn) -> None: ...

    book.__doc__, model = docstring, Replies("ok")
    async with agent_kernel(model, tool(book), tools=["book"]) as kernel:
        await kernel.run("agent:default", "Hello")
    return {
        name: each.get("description") for name, each in model.requests[0].tools[0].input_schema["properties"].items()
    }


@pytest.mark.parametrize("style", STYLES)
async def test_a_docstring_describes_the_parameters_that_have_no_description(style):
    assert await offered(STYLES[style]) == {"seats": "How many seats.", "day": "Its own."}


async def test_a_docstring_in_no_style_is_only_a_description():
    assert await offered("Book.\n\nArgs:\n    whatever you like\n:param") == {"seats": None, "day": "Its own."}
