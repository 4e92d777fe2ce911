import ast
import http.server
import json
import re
import threading

import jsonschema_rs
import pytest

from quiesce import InvalidInput, Plugin, Turn, handler, lifespan
from quiesce.contracts.messages import ToolCall
from quiesce.contracts.tools import Catalogue, Schemas
from tests.plugins.programs.test_programs import call
from tests.support import kernel_with, scripted, shared_data

ADDRESS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FOLDER = {"type": "object", "properties": {"folders": {"type": "array", "items": {"$ref": "#/$defs/Folder"}}}}


def kernel_for(schemas_by_name, refused=None, config=None):
    async def echo(turn, args):
        return args

    @lifespan
    def mount(plugin: Plugin, schemas: Schemas):
        for name, schema in schemas_by_name.items():
            try:
                plugin.mount(schemas.tool(name, echo, schema, effect="none"))
            except InvalidInput as error:
                refused[name] = str(error)

    @handler
    async def offers(turn: Turn, catalogue: Catalogue):
        return {
            o.tool.name: {"alias": o.alias, "stub": o.stub, "spec": o.spec} for o in catalogue.offers(turn).values()
        }

    return kernel_with(mount, offers, config=config)


def assert_acceptable(offer):
    schema = offer["spec"]["input_schema"]
    assert re.fullmatch(r"[\w-]{1,64}", offer["spec"]["name"], re.ASCII)
    assert (
        schema["type"] == "object"
        and "properties" in schema
        and not {"oneOf", "anyOf", "allOf", "$ref"} & schema.keys()
    )
    for reference in re.findall(r'"\$ref": "(.*?)"', json.dumps(schema)):
        assert reference.removeprefix("#/$defs/") in schema["$defs"]
    jsonschema_rs.validator_for(schema, offline=True)

    # The checker reports no fault in a stub, so Python itself is asked whether every name in it resolves.
    names = {}
    exec("from typing import *\n" + offer["stub"], names)
    for fields in (node for node in ast.walk(ast.parse(offer["stub"])) if isinstance(node, ast.Dict)):
        for field in fields.values:
            eval(getattr(field, "slice", field).value, names)
    assert ast.parse(offer["stub"]).body[-1].name == offer["alias"]


def obj(**properties):
    return {"type": "object", "properties": properties}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            obj(ship_to={"$ref": "#/$defs/Address"}) | {"$defs": {"Address": ADDRESS}},
            "ship_to={'city': 'x'}",
            "ship_to={}",
        ),
        (
            obj(tree=obj(label={"type": "string"}), leaf=obj(name={"$ref": "#/properties/tree/properties/label"})),
            "leaf={'name': 'a'}",
            "leaf={'name': 1}",
        ),
        (
            obj(root={"$ref": "#/$defs/Folder"}) | {"$defs": {"Folder": FOLDER}},
            "root={'folders': [{'folders': [{'folders': []}]}]}",
            "root={'folders': [{'folders': [1]}]}",
        ),
        ({"$ref": "#/definitions/A", "definitions": {"A": ADDRESS}}, "city='x'", ""),
        (obj(child={"$ref": "#"}, n={"type": "integer"}), "child={'child': {'n': 1}}", "child={'n': 'x'}"),
        (
            {
                "oneOf": [
                    obj(id={"type": "integer"}) | {"required": ["id"]},
                    obj(url={"type": "string"}) | {"required": ["url"]},
                ]
            },
            "url='u'",
            "id=1, url='u'",
        ),
        ({"allOf": [ADDRESS, obj(zip={"type": ["string", "null"]})]}, "city='x', zip=None", "zip='1'"),
        ({"type": "object"}, "", None),
        (obj(limit={"description": "Any", "maximum": 5}), "limit='many'", "limit=6"),
        (obj(default={"enum": [1.5, 2.5]}, anything=True), "default=1.5, anything=[]", "default=2"),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, "whatever=1", "whatever='x'"),
    ],
)
async def test_an_odd_schema_is_offered_plainly_and_checked_against_the_original(schema, good, bad):
    async with kernel_for({"odd": schema}) as kernel:
        assert_acceptable((await kernel.run("test.offers")).result["odd"])
        assert await call(kernel, "compose", code=f"await odd({good})") == eval(f"dict({good})")
        if bad is not None:
            assert re.search("not run|invalid arguments", await call(kernel, "compose", code=f"await odd({bad})"))
            assert "invalid arguments" in await call(kernel, "odd", **eval(f"dict({bad})"))


async def test_any_name_gets_a_unique_alias_and_the_tool_receives_the_original():
    rates = obj(**{"from": {"type": "string"}, "max-age": {"type": "integer"}})
    names = ["fetch-page", "a.b", "a-b", "a_b", "class", "list", "9lives", "größe", "x" * 80, "x" * 81]
    replies = [[ToolCall("", "a_b", {}), ToolCall("", "gr__e", {"from": "x"})], "done"]
    seen = []
    async with kernel_for(
        dict.fromkeys(names, rates), config=scripted(lambda r: seen.append(r) or replies.pop(0))
    ) as kernel:
        offers = (await kernel.run("test.offers")).result
        assert len({offers[name]["alias"] for name in names}) == len(names)
        assert (offers["fetch-page"]["alias"], offers["a_b"]["alias"]) == ("fetch_page", "a_b")
        assert (
            "fetch_page for fetch-page, from_ for from, max_age for max-age"
            in offers["fetch-page"]["spec"]["description"]
        )
        for name in names:
            assert_acceptable(offers[name])
        calls = ", ".join(f"{offers[name]['alias']}(from_='a', max_age=1)" for name in names)
        assert (
            await call(kernel, "compose", code=f"await asyncio.gather({calls})") == [{"from": "a", "max-age": 1}] * 10
        )
        await kernel.run("agent:default", "go")
    assert [block.content for block in seen[-1].messages[-1].content] == ["{}", '{"from":"x"}']


async def test_no_reference_is_ever_fetched(tmp_path):
    asked = []

    class Recorder(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)

    (file := tmp_path / "schema.json").write_text("{}")
    with http.server.HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        references = {"web": f"http://127.0.0.1:{server.server_port}/s", "file": file.as_uri(), "lost": "#/$defs/Gone"}
        async with kernel_for({name: obj(x={"$ref": to}) for name, to in references.items()}, refused := {}):
            assert refused.keys() == references.keys() and not asked
        server.shutdown()


async def test_real_schemas_give_a_working_stub_or_say_why_not():
    lines = (shared_data("tool-schemas") / "schemas.jsonl").read_text().splitlines()
    schemas = {entry["name"]: entry["inputSchema"] for entry in map(json.loads, lines)}
    async with kernel_for(schemas, refused := {}) as kernel:
        assert list(refused) == list(schemas)[75:]
        assert all("is not a type; use object" in why for why in refused.values()), refused
        offers = (await kernel.run("test.offers")).result
        for name in list(schemas)[:75]:
            assert_acceptable(offer := offers[name])
            error = await call(kernel, "compose", code=f"await {offer['alias']}(1)")
            assert "not run" in error and "not defined" not in error, name
            function = ast.parse(offer["stub"]).body[-1]
            given = ", ".join(f"{parameter.arg}=value" for parameter in function.args.kwonlyargs)
            code = f"from typing import Any\nasync def use(value: Any):\n    await {offer['alias']}({given})\n'fits'"
            assert await call(kernel, "compose", code=code) == "fits", name
