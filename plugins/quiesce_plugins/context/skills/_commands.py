"""`quiesce skills`."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from quiesce import InvalidInput, Kernel, suggest
from quiesce.cli import ConfigOption, JsonOption, open_kernel, show, show_table, synchronous
from quiesce.contracts.skills import Skill, Skills

from ._folders import Folders, Problem

skills = typer.Typer(help="List, show or check skills.", no_args_is_help=True, rich_markup_mode=None)


def _service(kernel: Kernel) -> Folders:
    service = kernel.mounts.services(Skills).get("skills")
    if not isinstance(service, Folders):
        errors = "".join(f": {plugin.error}" for plugin in kernel.plugins if plugin.name == "skills" and plugin.error)
        raise InvalidInput(f'the plugin "skills" is not active{errors}')
    return service


def _row(item: Skill | Problem) -> dict[str, Any]:
    return msgspec.structs.asdict(item) | {"path": str(item.path).encode(errors="replace").decode()}


@skills.command("list")
@synchronous
async def list_skills(as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show each skill's name and description."""
    async with open_kernel(config, role="inspector") as kernel:
        found = await _service(kernel).all()
    rows = [{key: value for key, value in _row(skill).items() if key != "text"} for skill in found.values()]
    short = [row | {"description": row["description"][:100]} for row in rows]
    show_table(rows if as_json else short, ["name", "description"], as_json=as_json)


@skills.command("show")
@synchronous
async def show_skill(name: str, as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Print a skill as an agent reads it."""
    async with open_kernel(config, role="inspector") as kernel:
        found = await _service(kernel).all()
    skill = found.get(name)
    if not skill:
        raise InvalidInput(f'there is no skill "{name}".{suggest(name, found)}')
    show(_row(skill) if as_json else f"{skill.name}: {skill.description}\n\n{skill.text}")


@skills.command()
@synchronous
async def check(
    paths: Annotated[list[Path] | None, typer.Argument(help="Files or folders. By default, the project's.")] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Report each duplicate name, missing field and unreadable file. Exits 1 if there is one."""
    if paths:
        service = Folders(paths, paths[0])
    else:
        async with open_kernel(config, role="inspector") as kernel:
            service = _service(kernel)
    problems = await service.problems()
    if as_json:
        show([_row(problem) for problem in problems], as_json=True)
    else:
        for row in map(_row, problems):
            show(f"{row['path']}: {row['message']}")
        show(f"skills: {len(await service.all())}, problems: {len(problems)}")
    raise typer.Exit(1 if problems else 0)
