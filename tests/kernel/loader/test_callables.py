import pytest

from quiesce import Kernel, PluginError

SHOP = '''
from __future__ import annotations
import functools, textwrap
from datetime import date
from quiesce import Plugin, Turn, lifespan, tool

async def price(currency: str, day: date, *, api_key: str, turn: Turn) -> str:
    """The price."""
    return f"{currency} {day.year} {api_key}"

class Client:
    def price(self, day: date) -> str:
        """The price."""
        return f"EUR {day.year} secret"

class Pricer:
    """The price."""
    async def __call__(self, day: date) -> str:
        return f"EUR {day.year} secret"
'''
METHOD = '''
class Shop:
    {above}
    @tool(name="it")
    {below}
    def price({first}day: date) -> str:
        """The price."""
        return f"EUR {{day.year}} secret"
'''
MARKED = METHOD.format(above="", below="", first="self, ")


def shop(tmp_path, code):
    (tmp_path / "shop.py").write_text(SHOP + code)
    return Kernel({"url": "memory://", "plugins": [str(tmp_path / "shop.py")]})


@pytest.mark.parametrize(
    "code",
    [
        'it = tool(name="it")(functools.partial(price, "EUR", api_key="secret"))',
        'it = tool(name="it")(Client().price)',
        'it = tool(name="it")(functools.partial(Client.price, Client()))',
        'it = tool(name="it")(Pricer())',
        'it = tool(name="it")(functools.cache(Client().price))',
        MARKED + "it = Shop().price",
        MARKED + "@lifespan\ndef start(plugin: Plugin): plugin.mount(Shop().price)",
        METHOD.format(above="", below="@staticmethod", first="") + "it = Shop.price",
        METHOD.format(above="", below="@classmethod", first="cls, ") + "it = Shop.price",
    ],
    ids=["partial", "bound", "partial method", "object", "cached", "method", "mounted", "static", "class"],
)
async def test_any_callable_can_be_a_tool(tmp_path, caplog, code):
    async with shop(tmp_path, code) as kernel:
        await kernel.reload("shop")
        ending = await kernel.run("call", {"tool": "it", "args": {"day": "2027-01-02"}})
        mounted = kernel.mounts.tools["it"]
    assert ending.result == "EUR 2027 secret" and not caplog.messages
    assert mounted.description == "The price." and list(mounted.input_schema["properties"]) == ["day"]


@pytest.mark.parametrize(
    ("code", "name"),
    [
        (MARKED, "Shop.price"),
        ("@(lambda f: lambda: f())\n@tool\ndef hidden(): ...", "hidden"),
        ("tool(Client().price)", "Client.price"),
        ("def far(): ...\nfar.__module__ = 'elsewhere'\ntool(far)", "far"),
    ],
)
async def test_loading_names_what_is_marked_and_not_mounted(tmp_path, caplog, code, name):
    async with shop(tmp_path, code):
        [warning] = caplog.messages
    assert f'plugin "shop" marks {name}, which is not mounted' in warning


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("@tool\ndef lines(): yield 1", r"lines\(\) yields"),
        ("@tool\nasync def lines(): yield 1", r"lines\(\) yields"),
        ("@tool\ndef add(*numbers): ...", "cannot be passed by name"),
        ("it = tool(len)", "cannot be passed by name"),
    ],
)
async def test_loading_says_why_a_callable_cannot_be_a_tool(tmp_path, code, cause):
    with pytest.raises(PluginError, match=cause):
        async with shop(tmp_path, code):
            pass
