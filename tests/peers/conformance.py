"""Runs the MCP project's conformance suite against `quiesce mcp serve --http`. It is also the plugin served."""

import os
import re
import secrets
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import SocketAttribute

from quiesce import CallError, tool
from quiesce.contracts.messages import Image
from tests.plugins.tools.rig import PEERS, serving_http
from tests.support import ROOT

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
NOT_OFFERED = {
    "resources-|prompts-|completion-": "the server offers only tools",
    "logging|progress": "it sends no log or progress notices",
    "sampling|elicitation": "a tool cannot ask the client anything",
    "audio|embedded-resource|mixed-content": "a result holds only text and images",
}


@tool(effect="none")
async def test_simple_text() -> str:
    """Returns text."""
    return "some text"


@tool(effect="none")
async def test_image_content() -> Image:
    """Returns an image."""
    return Image("image/png", PIXEL)


@tool(effect="none")
async def test_error_handling() -> None:
    """Fails."""
    raise CallError("it failed on purpose")


async def run_suite(port: int, token: str) -> str:
    """The suite cannot send a token, so a relay adds one to each request and changes nothing else."""

    async def copy(source, sink, scope):
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for chunk in source:
                header = f"\\g<0>Authorization: Bearer {token}\r\n".encode()
                await sink.send(re.sub(rb"^[A-Z]+ /mcp HTTP/1.1\r\n", header, chunk))
        scope.cancel()

    async def relay(client):
        async with client, await anyio.connect_tcp("127.0.0.1", port) as server, anyio.create_task_group() as tasks:
            tasks.start_soon(copy, client, server, tasks.cancel_scope)
            tasks.start_soon(copy, server, client, tasks.cancel_scope)

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, relay)
        url = f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}/mcp"
        done = await anyio.run_process(
            ["node", PEERS / "conformance/dist/index.js", "server", "--url", url], check=False
        )
        tasks.cancel_scope.cancel()
    return done.stdout.decode()


def main() -> int:
    token = secrets.token_hex(16)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("quiesce.toml").write_text(f"plugins = ['{__file__}']")
        with serving_http(folder, token, "--tool", "test_*", PYTHONPATH=str(ROOT)) as port:
            report = anyio.run(run_suite, port, token)
    if not (scenarios := re.findall(r"^\S+ ([\w-]+): \d+ passed, (\d+) failed", report, re.MULTILINE)):
        sys.exit("the suite ran no scenario: it needs Node 22 or later")
    verdicts = []
    for name, failed in scenarios:
        # These are not counted, whatever the suite says of them.
        reason = next((why for names, why in NOT_OFFERED.items() if re.search(names, name)), None)
        verdicts.append(f"does not apply: {reason}" if reason else "FAILED" if int(failed) else "passed")
        print(f"{name:36} {verdicts[-1]}")
    print(f"{verdicts.count('passed')} of {len(verdicts)} passed, and {verdicts.count('FAILED')} failed")
    return "FAILED" in verdicts


if __name__ == "__main__":
    sys.exit(main())
