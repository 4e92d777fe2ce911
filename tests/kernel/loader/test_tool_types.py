import dataclasses
import threading
from typing import Annotated, TypedDict

import jsonschema_rs
import msgspec
import pydantic
import pytest

from quiesce import Turn, tool
from tests.support import kernel_with


class AsStruct(msgspec.Struct):
    city: str


@dataclasses.dataclass
class AsDataclass:
    city: str


class AsTypedDict(TypedDict):
    city: str


class AsModel(pydantic.BaseModel):
    city: str


class Folder(pydantic.BaseModel):
    address: AsModel
    folders: list["Folder"] = []


async def call(function, **args):
    async with kernel_with(function) as kernel:
        ending = await kernel.run("call", {"tool": function.__name__, "args": args})
        return ending, kernel.mounts.tools[function.__name__]


@pytest.mark.parametrize("kind", [AsStruct, AsDataclass, AsTypedDict, AsModel])
async def test_arguments_and_results_may_be_of_any_common_kind(kind):
    @tool(effect="none")
    async def echo(to: kind, turn: Turn) -> list[kind]:
        assert isinstance(to, dict if kind is AsTypedDict else kind)
        return [to]

    ending, mounted = await call(echo, to={"city": "Oslo"})
    assert ending.result == [{"city": "Oslo"}]
    assert mounted.input_schema["type"] == "object" and list(mounted.input_schema["properties"]) == ["to"]
    validator = jsonschema_rs.validator_for(mounted.input_schema, offline=True)
    assert validator.is_valid({"to": {"city": "Oslo"}}) and not validator.is_valid({"to": {"city": 1}})
    assert jsonschema_rs.validator_for(mounted.output_schema, offline=True).is_valid(ending.result)
    assert "city" in (await call(echo, to={"city": 1}))[0].error


async def test_a_recursive_model_has_a_schema_whose_references_resolve():
    @tool
    def depth(root: Folder) -> str:
        return root.folders[0].address.city

    value = {"address": {"city": "a"}, "folders": [{"address": {"city": "b"}}]}
    ending, mounted = await call(depth, root=value)
    assert ending.result == "b"
    assert jsonschema_rs.validator_for(mounted.input_schema, offline=True).is_valid({"root": value})


async def test_a_plain_function_runs_in_a_thread_with_its_defaults_and_limits():
    @tool
    def where(limit: Annotated[int, msgspec.Meta(ge=1, description="At most")] = 2) -> list:
        """Say where."""
        return [limit, threading.current_thread() is threading.main_thread()]

    ending, mounted = await call(where)
    assert ending.result == [2, False] and mounted.description == "Say where."
    assert mounted.input_schema["properties"]["limit"]["description"] == "At most"
    assert ">= 1" in (await call(where, limit=0))[0].error
