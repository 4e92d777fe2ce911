import subprocess
import sys

DEFERRED = {
    "quiesce_plugins.programs.compiler._compile",
    "quiesce_plugins.programs.compiler._demonstrate",
    "quiesce_plugins.context.knowledge._chunks",
    "quiesce_plugins.models.openai._model",
    "quiesce_plugins.context.skills._parse",
    "quiesce_plugins.tools.stores._rows",
    "quiesce_plugins.sources.webhooks._listener",
    "cel",
    "jsonschema_rs",
    "statistics",
    "yaml",
    "zoneinfo",
}


def test_a_turn_imports_little_of_the_plugins_that_it_does_not_use(tmp_path):
    code = """
import asyncio, sys, quiesce
async def main():
    config = {"url": "memory://", "models": {"default": {"backend": "scripted", "function": lambda request: "ok"}}}
    async with quiesce.Kernel(config) as kernel:
        assert (await kernel.run("agent:default", "hi")).result == {"text": "ok"}
asyncio.run(main())
print(*sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = set(done.stdout.split())
    assert "quiesce_plugins.programs.compiler" in imported and not DEFERRED & imported
