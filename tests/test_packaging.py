import os
import subprocess
import sys
import sysconfig

from tests.support import ROOT


def test_the_wheel_alone_runs_a_new_project(tmp_path):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True, **options).stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", ".", ROOT)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", *tmp_path.glob("*.whl"))
    # -S keeps the checkout's editable install out of the path, and leaves the dependencies in it.
    path = {"env": os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{sysconfig.get_path('purelib')}"}}
    assert str(tmp_path) in run(sys.executable, "-S", "-c", "import quiesce; print(quiesce.__file__)", **path)
    run(sys.executable, "-S", "-m", "quiesce", "init", **path)
    assert run(sys.executable, "-S", "-m", "quiesce", "run", "Remember this", **path) == "Noted: this\n"


def test_heavy_libraries_are_not_imported_before_their_first_use(tmp_path):
    code = """
import asyncio, sys, quiesce, quiesce.cli, quiesce.testing._checkup, quiesce.testing._seeded
async def main():
    async with quiesce.Kernel(): pass
asyncio.run(main())
print(sorted({"anthropic", "hypothesis", "nats", "pytest", "pydantic_monty", "watchfiles"} & sys.modules.keys()))
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True).stdout == "[]\n"
