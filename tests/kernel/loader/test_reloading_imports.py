"""A reload and the modules that the plugin imports."""

import importlib
import sys

import pytest

from quiesce import Config, Kernel, PluginError
from tests.kernel.rig import INSTALLED

QUOTE = "from quiesce import handler\n{imports}\n@handler\nasync def quote():\n    {body}\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    def write(name, text):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        file.write_text(text)
        importlib.invalidate_caches()

    def kernel(*plugins):
        config = {"url": "memory://", "disabled": INSTALLED, "plugins": [*plugins]}
        return Kernel(Config(config, path=tmp_path / "quiesce.toml"))

    write.kernel = kernel
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    yield write
    for name, module in [*sys.modules.items()]:
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


async def quote(kernel, plugin="app"):
    return (await kernel.run(f"{plugin}.quote")).result


@pytest.mark.parametrize(
    ("imports", "body"),
    [
        ("from shop.rates import RATE", "return RATE"),
        ("from shop import rates", "return rates.RATE"),
        ("import shop.rates", "return shop.rates.RATE"),
        ("from shop.prices import RATE", "return RATE"),
        ("", "from shop import rates; return rates.RATE"),
        ("import importlib", "return importlib.import_module('shop.rates').RATE"),
    ],
)
async def test_a_reload_takes_a_changed_module_however_it_is_imported(project, imports, body):
    project("shop/__init__.py", "")
    project("shop/prices.py", "from .rates import RATE")
    project("shop/rates.py", "RATE = 1")
    project("app.py", QUOTE.format(imports=imports, body=body))
    async with project.kernel("app.py") as kernel:
        assert await quote(kernel) == 1
        for rate in (22, 333):
            project("shop/rates.py", f"RATE = {rate}")
            await kernel.reload("app")
            assert await quote(kernel) == rate


async def test_plugins_that_share_it_change_together_or_not_at_all(project):
    project("rates.py", "RATE = 1")
    project("counter.py", "seen = []")
    project("app.py", QUOTE.format(imports="import counter", body="import rates; return rates.RATE"))
    project("other.py", QUOTE.format(imports="from rates import RATE", body="return RATE"))
    async with project.kernel("app.py", "other.py") as kernel:
        unchanged = sys.modules["counter"]
        project("rates.py", "RATES = 2")
        with pytest.raises(PluginError, match="RATE"):
            await kernel.reload("app")
        assert (await quote(kernel), await quote(kernel, "other")) == (1, 1)
        project("rates.py", "RATE = 333")
        await kernel.reload("app")
        assert (await quote(kernel), await quote(kernel, "other")) == (333, 333)
        assert sys.modules["counter"] is unchanged


async def test_a_plugin_that_imports_another_follows_it(project):
    project("app.py", QUOTE.format(imports="from rates import RATE", body="return RATE"))
    project("rates.py", "RATE = 1")
    async with project.kernel("app.py", "rates.py") as kernel:
        project("rates.py", "RATE = 22")
        await kernel.reload("rates")
        assert await quote(kernel) == 22


async def test_a_changed_file_reloads_the_plugins_that_import_it(project, tmp_path):
    project("quiesce.toml", f"url = 'memory://'\nplugins = ['app.py']\ndisabled = {INSTALLED}")
    project("rates.py", "RATE = 1")
    project("app.py", QUOTE.format(imports="from rates import RATE", body="return RATE"))
    async with project.kernel("app.py") as kernel:
        project("rates.py", "RATE = 22")
        await kernel.refresh([tmp_path / "rates.py"])
        assert await quote(kernel) == 22


async def test_a_module_that_the_application_holds_is_refused(project, tmp_path, monkeypatch):
    project("rates.py", "RATE = 1")
    project("app.py", QUOTE.format(imports="from rates import RATE", body="return RATE"))
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("rates")
    async with project.kernel("app.py") as kernel:
        project("rates.py", "RATE = 22")
        with pytest.raises(PluginError, match=r"rates.py has changed.*Restart"):
            await kernel.reload("app")
        assert await quote(kernel) == 1


@pytest.fixture
def install(project, tmp_path):
    def install(name, version, text, requires=""):
        for record in (tmp_path / "site-packages").glob(f"{name}-*.dist-info"):
            record.rename(tmp_path / record.name)
        record = f"site-packages/{name}-{version}.dist-info"
        project(f"site-packages/{name}/__init__.py", text)
        project(f"{record}/METADATA", f"Name: {name}\nVersion: {version}\n{requires and 'Requires-Dist: '}{requires}")
        project(f"{record}/top_level.txt", name)

    return install


async def test_an_upgraded_library_is_refused_only_where_it_is_needed(project, install):
    install("tariffs", 1, "RATE = 1")
    install("pricing", 1, "from tariffs import RATE", requires="tariffs>=1")
    project("app.py", QUOTE.format(imports="from pricing import RATE", body="return RATE"))
    project("other.py", QUOTE.format(imports="", body="return 0"))
    async with project.kernel("app.py", "other.py") as kernel:
        install("tariffs", 2, "RATE = 22")
        await kernel.reload("other")
        with pytest.raises(PluginError, match=r"tariffs was installed again.*Restart"):
            await kernel.reload("app")
        assert await quote(kernel) == 1


async def test_an_upgraded_plugin_brings_the_rest_of_its_package(project, install):
    project("site-packages/vendor/app.py", QUOTE.format(imports="from . import RATE", body="return RATE"))
    install("vendor", 1, "RATE = 1")
    async with project.kernel("vendor.app") as kernel:
        install("vendor", 2, "RATE = 22")
        await kernel.reload("app")
        assert await quote(kernel) == 22
