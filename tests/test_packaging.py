import os
import subprocess
import sys
import sysconfig
import tomllib
from itertools import chain

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT


def test_the_wheel_alone_runs_a_new_project(tmp_path):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True, **options).stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", ".", ROOT)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", *tmp_path.glob("*.whl"))
    assert (tmp_path / "site/quiesce/py.typed").exists()
    # -S keeps the checkout's editable install out of the path, and leaves the dependencies in it.
    path = {"env": os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{sysconfig.get_path('purelib')}"}}
    assert str(tmp_path) in run(sys.executable, "-S", "-c", "import quiesce; print(quiesce.__file__)", **path)
    run(sys.executable, "-S", "-m", "quiesce", "init", **path)
    assert run(sys.executable, "-S", "-m", "quiesce", "run", "Remember this", **path) == "Noted: this\n"
    run(sys.executable, "-S", "-m", "quiesce", "new", "chat-hook", "src", **path)
    assert "export function useStoredChat" in (tmp_path / "src/use-stored-chat.ts").read_text()


def test_heavy_libraries_are_not_imported_before_their_first_use(tmp_path):
    code = """
import asyncio, sys, quiesce, quiesce.cli, quiesce.testing._checkup, quiesce.testing._campaign
import quiesce.testing._plugin_checks
async def main():
    async with quiesce.Kernel(): pass
asyncio.run(main())
print(sorted({"anthropic", "hypothesis", "nats", "pytest", "pydantic_monty", "watchfiles"} & sys.modules.keys()))
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True).stdout == "[]\n"


def test_ci_pins_every_dependency_to_a_version_that_fits_and_names_no_registry():
    pins = [Requirement(line) for line in (ROOT / ".ci/constraints.txt").read_text().splitlines()]
    assert all(pin.url is None and str(pin.specifier).startswith("==") for pin in pins)
    pinned = {canonicalize_name(pin.name): str(pin.specifier).removeprefix("==") for pin in pins}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    [everything] = map(Requirement, extras["all"])
    lists = [project["project"]["dependencies"], project["dependency-groups"]["dev"]]
    lists += [extras[name] for name in everything.extras]
    unpinned = []
    for wanted in map(Requirement, chain(*lists)):
        version = pinned.get(canonicalize_name(wanted.name))
        if wanted.name != "quiesce" and not (version and wanted.specifier.contains(version, prereleases=True)):
            unpinned.append(str(wanted))
    assert not unpinned, "run `make pins`"
