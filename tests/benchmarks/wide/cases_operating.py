"""Evaluation, export, erasure, retention and the console."""

import json

import anyio

from quiesce import admin
from quiesce.console import Console, Member
from quiesce_plugins.ops.retention._sweep import Retention
from tests.benchmarks.ledgers import SCOPES, add_sessions

from .case import api, case, served


async def fill(project, size):
    async with project.kernel("client") as kernel:
        await add_sessions(kernel, size)


@case("eval", "CLI", usual=20, each={"turn": 1}, once={"start": 1})
async def evaluate(project, size):
    """`eval` of {} cases"""
    cases = [json.dumps({"input": f"Note {number}", "contains": [f"Note {number}"]}) for number in range(size)]
    (project.folder / "cases.jsonl").write_text("\n".join(cases))
    with project.timed():
        assert (await project.json("eval", "cases.jsonl"))["passed"] == size


@case("export", "library", usual=500, each={"row": 2})
async def export(project, size):
    """an export of {} sessions"""
    await fill(project, size)
    async with project.kernel("client") as kernel:
        with project.timed():
            assert await admin.export(kernel, project.folder / "export") >= 2 * size


@case("export", "CLI", usual=300, each={"row": 2}, once={"start": 1})
async def export_command(project, size):
    """`export` of {} sessions"""
    await fill(project, size)
    with project.timed():
        await project.command("export", "export")
    assert len((project.folder / "export").read_bytes().splitlines()) > 2 * size


@case("erase", "library", usual=500, each={"row": 2})
async def erase(project, size):
    """erasing one scope in a hundred, of {} sessions"""
    await fill(project, size)
    async with project.kernel("inspector") as kernel:
        with project.timed():
            assert (await admin.erase(kernel, "tenant-1")).sessions == len(range(1, size, SCOPES))


@case("erase", "CLI", usual=300, each={"row": 2}, once={"start": 1})
async def erase_command(project, size):
    """`erase` of one scope in a hundred, of {} sessions"""
    await fill(project, size)
    with project.timed():
        assert (await project.json("erase", "tenant-1"))["sessions"] == len(range(1, size, SCOPES))


@case("retention", "library", usual=500, each={"row": 1})
async def sweep(project, size):
    """a sweep of {} sessions that finds none old enough"""
    await fill(project, size)
    project.configure('retention.sessions = "30d"')
    async with project.kernel("inspector") as kernel:
        with project.timed():
            removed = await kernel.mounts.services(Retention)["retention"].sweep()
        assert not removed["sessions"]
        assert await kernel.history("ticket-0")


@case("retention", "CLI", usual=100, each={"row": 1, "commit": 1}, once={"start": 1})
async def prune(project, size):
    """`prune` of {} sessions that are all too old"""
    await fill(project, size)
    project.configure('retention.sessions = "1s"')
    with project.timed():
        assert (await project.json("prune"))["sessions"] == size


@case("console", "HTTP", usual=1000, each={"row": 1}, once={"request": 1})
async def start(project, size):
    """the console's start on {} sessions, until its overview is whole"""
    await fill(project, size)
    async with project.kernel("inspector") as kernel:
        with project.timed():
            async with api(kernel) as client:
                while not (await client.get("overview")).json()["whole"]:
                    await anyio.sleep(0.1)
                overview = (await client.get("overview?range=24h")).json()
    assert overview["sessions"] == size, overview


@case("console", "HTTP", usual=1000, each={"row": 1}, once={"request": 1})
async def start_scoped(project, size):
    """a mounted console's start on {} sessions, until one scope's overview is whole"""
    await fill(project, size)
    async with project.kernel("client") as kernel:
        console = Console(kernel, lambda request: Member("ann", "viewer", ["tenant-1"]))
        with project.timed():
            async with console.running(), served(console) as client:
                while not (overview := (await client.get("api/overview")).json())["whole"]:
                    await anyio.sleep(0.1)
    assert overview["sessions"] == len(range(1, size, SCOPES)), overview


@case("console", "CLI", usual=300, each={"row": 1}, once={"start": 1})
async def list_sessions(project, size):
    """`sessions list` of {}"""
    await fill(project, size)
    with project.timed():
        assert len(await project.json("sessions", "list")) == size
