from typing import Annotated

import msgspec
import pytest
from mcp import Client

from quiesce import Turn, tool
from quiesce.contracts.tools import Catalogue, View
from quiesce_plugins.tools.mcp._server import Offering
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


@pytest.mark.parametrize(
    ("section", "rest"),
    [
        ("Args:\n    seats (int, optional): How many\n        seats.\n\n", "Returns:\n    A code."),
        ("Parameters\n----------\nseats : int\n    How many seats.\n\n", "Returns\n-------\nstr\n    A code."),
        (":param seats: How many\n    seats.\n:type seats: int\n", ":returns: A code."),
        ("", "Args:\n    seats: How many seats.\n    from_: Has an alias."),
    ],
)
async def test_models_and_mcp_clients_are_told_of_a_parameter_once(section, rest):
    async def book(seats: int) -> None: ...

    book.__doc__, model = f"Book.\n\n{section}{rest}", Replies("ok")
    async with agent_kernel(model, tool(book), tools=["book"]) as kernel:
        await kernel.run("agent:default", "Hello")
        async with Client(Offering(kernel, ["book"]).server()) as client:
            [listed] = (await client.list_tools()).tools
        stub = kernel.mounts.services(Catalogue)["catalogue"].offers(View(kernel.mounts))["book"].stub
    assert stub.startswith("# 'seats': How many seats.\nasync def book(")
    for spec in (model.requests[0].tools[0], listed):
        assert spec.description == f"Book.\n\n{rest}"
        assert spec.input_schema["properties"]["seats"]["description"] == "How many seats."
