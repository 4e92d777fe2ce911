"""Usage: measure.py MODEL. Compiles each skill here with a model of quiesce.toml, and counts the right outcomes."""

import asyncio
import sys
from pathlib import Path

from quiesce import Committed, Config, Kernel

SHOULD_COMPILE = {"release-notes": True, "count-fixes": True, "commit-style": False}


async def main(model: str) -> None:
    loaded = Config.load(Path(__file__).with_name("quiesce.toml"))
    config = Config({**loaded.data, "url": "memory://", "plugin": {"compiler": {"model": model}}}, path=loaded.path)
    right = 0
    async with Kernel(config) as kernel:
        for skill, expected in SHOULD_COMPILE.items():
            ending = await kernel.run("compiler.compile", {"skill": skill}, through_waits=True)
            compiled = isinstance(ending, Committed)
            right += compiled if expected else not compiled and "is not a procedure" in ending.error
            print(
                f"{skill}: "
                + (f"compiled at attempt {len(ending.result['rejected']) + 1}" if compiled else ending.error)
            )
    print(f"{right} of {len(SHOULD_COMPILE)} right")


if len(sys.argv) != 2:
    sys.exit(__doc__)
asyncio.run(main(sys.argv[1]))
