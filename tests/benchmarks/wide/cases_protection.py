"""Encryption at rest, and backups."""

from quiesce import admin
from quiesce._storage._encryption import new_key

from .case import case, result, together
from .cases_operating import fill


def set_a_key(project):
    project.configure(f'encryption.key = "{new_key()}"\nagents.main = {{}}')


@case("encryption", "library", usual=100, each={"turn": 1})
async def turns(project, size):
    """{} turns of an agent on an encrypted ledger"""
    set_a_key(project)
    async with project.kernel() as kernel:
        with project.timed():
            answers = await together(lambda number: result(kernel, "agent:main", f"Note {number}"), size)
    assert f"Note {size - 1}" in str(answers[-1])


@case("encryption", "CLI", usual=300, each={"row": 6}, once={"start": 1})
async def convert(project, size):
    """`encryption convert` of {} sessions"""
    await fill(project, size)
    set_a_key(project)
    with project.timed():
        await project.command("encryption", "convert", "kept")
    async with project.kernel("client") as kernel:
        assert await admin.encryption_status(kernel) and await kernel.history("ticket-0")


@case("backup", "library", usual=500, each={"row": 2})
async def backup(project, size):
    """a backup of {} sessions"""
    await fill(project, size)
    async with project.kernel("client") as kernel:
        with project.timed():
            assert await admin.backup(kernel, project.folder / "backup") >= 2 * size


@case("backup", "CLI", usual=300, each={"row": 2}, once={"start": 1})
async def backup_command(project, size):
    """`backup` of {} sessions"""
    await fill(project, size)
    with project.timed():
        await project.command("backup", "backup")
    assert len((project.folder / "backup").read_bytes().splitlines()) > 2 * size
