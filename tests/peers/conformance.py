"""Runs the MCP project's conformance suite against the server and the client. It is also the plugin served."""

import os
import re
import secrets
import shlex
import subprocess
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import anyio
from anyio.abc import SocketAttribute

from quiesce import CallError, Turn, tool
from quiesce.contracts.control import Approvals
from quiesce.contracts.messages import Image, Text
from quiesce.shared.documents import document
from tests.plugins.tools.rig import PEERS, serving_http
from tests.support import ROOT

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
NOT_OFFERED = {
    "resources-|prompts-|completion-": "the server offers only tools",
    "logging|sampling": "the protocol has deprecated it",
    "audio": "a result holds no audio",
    "cross-app-access": "the client exchanges no identity provider's tokens",
}
REFUSED = {"auth/2025-03-26-oauth-metadata-backcompat": "its metadata names another issuer, which RFC 8414 forbids"}
SUITE = ["node", PEERS / "conformance/dist/index.js"]
PDF = document(b"%PDF-1.4", "application/pdf", "a.pdf")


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


@tool(effect="none")
async def test_embedded_resource() -> Image:
    """Returns a document."""
    return PDF


@tool(effect="none")
async def test_multiple_content_types() -> list[Text | Image]:
    """Returns text, an image and a document."""
    return [Text("some text"), Image("image/png", PIXEL), PDF]


@tool(effect="none")
async def test_tool_with_progress(turn: Turn) -> str:
    """Says how far it is."""
    for step in ("starting", "half way", "nearly there"):
        turn.output("progress", step)
        await anyio.sleep(0.05)
    return "done"


async def fill_in(turn, desk, message, **fields):
    form = {"type": "object", "properties": fields}
    return str((await desk.ask(turn, "question", "a form", {"question": message, "form": form})).answer)


@tool(effect="none")
async def test_elicitation(turn: Turn, desk: Approvals, message: str) -> str:
    """Asks."""
    return await fill_in(turn, desk, message, username={"type": "string"}, email={"type": "string"})


@tool(effect="none")
async def test_elicitation_sep1034_defaults(turn: Turn, desk: Approvals) -> str:
    """Asks, with the defaults that the suite looks for."""
    usual = {"name": "John Doe", "age": 30, "score": 95.5, "status": "active", "verified": True}
    types = {str: "string", int: "integer", float: "number", bool: "boolean"}
    fields = {name: {"type": types[type(value)], "default": value} for name, value in usual.items()}
    fields["status"]["enum"] = ["active", "inactive", "pending"]
    return await fill_in(turn, desk, "Who?", **fields)


@tool(effect="none")
async def test_elicitation_sep1330_enums(turn: Turn, desk: Approvals) -> str:
    """Asks, with each kind of choice."""
    plain, titled = {"type": "string", "enum": ["a", "b"]}, [{"const": "a", "title": "A"}]
    fields = {
        "untitledSingle": plain,
        "titledSingle": {"type": "string", "oneOf": titled},
        "legacyEnum": plain | {"enumNames": ["A", "B"]},
        "untitledMulti": {"type": "array", "items": plain},
        "titledMulti": {"type": "array", "items": {"anyOf": titled}},
    }
    return await fill_in(turn, desk, "Which?", **fields)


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
        done = await anyio.run_process([*SUITE, "server", "--url", url], check=False)
        tasks.cancel_scope.cancel()
    return done.stdout.decode()


def as_server() -> dict[str, bool]:
    token = secrets.token_hex(16)
    Path("quiesce.toml").write_text(f"plugins = ['{__file__}']")
    with serving_http(".", token, "--tool", "test_*", PYTHONPATH=str(ROOT)) as port:
        report = anyio.run(run_suite, port, token)
    return {
        name: failed == "0" for name, failed in re.findall(r"^\S+ ([\w-]+): \d+ passed, (\d+) failed", report, re.M)
    }


def as_client() -> dict[str, bool]:
    def passes(scenario):
        client = shlex.join([sys.executable, "-m", "tests.peers.conformance_client"])
        command = [*SUITE, "client", "--command", client, "--scenario", scenario]
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
        if done.returncode and os.environ.get("VERBOSE"):
            print(scenario, done.stdout, done.stderr, file=sys.stderr)
        return done.returncode == 0

    listed = subprocess.run([*SUITE, "list", "--client"], capture_output=True, text=True).stdout
    return {scenario: passes(scenario) for scenario in re.findall(r"^  - (\S+)", listed, re.M)}


def main() -> int:
    failed = False
    for side in (as_server, as_client):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            if not (scenarios := side()):
                sys.exit("the suite ran no scenario: it needs Node 22 or later")
        verdicts = []
        for name, passed in scenarios.items():
            # These are not counted, whatever the suite says of them.
            reason = next((why for names, why in NOT_OFFERED.items() if re.search(names, name)), None)
            verdicts.append(f"does not apply: {reason}" if reason else "passed" if passed else "FAILED")
            print(f"{name:44} {verdicts[-1]} {'' if passed else REFUSED.get(name, '')}")
            failed |= verdicts[-1] == "FAILED" and name not in REFUSED
        passes, failures = verdicts.count("passed"), verdicts.count("FAILED")
        print(f"{side.__name__}: {passes} of {len(verdicts)} passed, and {failures} failed\n")
    return failed


if __name__ == "__main__":
    sys.exit(main())
