import json
from pathlib import Path

import pytest

from quiesce import tool
from quiesce.contracts.skills import Skills
from tests.plugins.context.rig import call, found, searching_kernel
from tests.support import quiesce, shared_data, until


def write(folder, text, name="SKILL.md"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def skill(name, description, body="Do it."):
    return f"---\nname: {name}\ndescription: {description}\n---\n{body}"


def kernel_on(*paths):
    return searching_kernel(config={"skills": {"paths": [str(path) for path in paths]}})


async def load(*paths):
    async with kernel_on(*paths) as kernel:
        skills = kernel.mounts.services(Skills)["skills"]
        return await skills.all(), await skills.problems()


async def test_all_230_real_skills_load_as_yaml_reads_them():
    import yaml

    skills, problems = await load(shared_data("skills"))
    assert len(skills) == 230 and all(each.description and each.text for each in skills.values())
    (duplicate,) = problems
    assert "openai__skills" in str(duplicate.path) and "anthropics__skills" in duplicate.message
    compared = 0
    for each in skills.values():
        try:
            fields = yaml.safe_load(each.path.read_text().split("\n---")[0])
        except yaml.YAMLError:
            continue
        compared += 1
        assert each.name.rpartition("/")[2] == fields["name"]
        assert each.description.split() == fields["description"].split()
    assert compared == 224


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Plans a trip: flights, hotels", "Plans a trip: flights, hotels"),
        (">\n  Plans\n  a trip", "Plans a trip"),
        ("|-\n  Plans\n\n  a: trip", "Plans\n\na: trip"),
        (">\n\tPlans\n\ta trip", "Plans a trip"),
        ("\n  Plans\n  a trip", "Plans a trip"),
        ("Plans\na trip", "Plans a trip"),
        ("Fixes issue #12 in C#", "Fixes issue #12 in C#"),
        ('"Says \\"hi\\"" # why', 'Says "hi"'),
        ('"Says "hi" to C:\\Users"', 'Says "hi" to C:\\Users'),
        ('"Trips" and more', '"Trips" and more'),
        ("[beta] *Plans* {trips}", "[beta] *Plans* {trips}"),
        ("no\n# a comment\nmetadata:\n  description: other", "no"),
    ],
)
async def test_descriptions_as_people_write_them(tmp_path, written, read):
    write(tmp_path, skill("trip", written))
    skills, problems = await load(tmp_path)
    assert (skills["trip"].description, skills["trip"].text, problems) == (read, "Do it.", [])


PLAIN = skill("trip", "Caf\xe9s", "One\n\n---\n\nTwo\n")


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        "\n<!-- licence -->\n" + PLAIN.replace("---\n", "--- \n", 2),
        PLAIN.replace("name: trip", "Name:trip  # short"),
        PLAIN.replace("\nname", "\n  name").replace("\ndesc", "\n  desc"),
    ],
)
async def test_files_as_editors_save_them(tmp_path, data):
    write(tmp_path, data, "skill.md")
    (only,) = (await load(tmp_path))[0].values()
    assert (only.name, only.description, only.text) == ("trip", "Caf\xe9s", "One\n\n---\n\nTwo")


def test_the_commands_report_each_problem_by_path(tmp_path):
    root = tmp_path / ".agents" / "skills"
    write(root / "good", skill("good", "Fine."))
    write(root / "twin", skill("good", "Again."))
    write(root / "bare", "# Bare\nNo frontmatter.")
    write(root / "latin", PLAIN.encode("cp1252"))
    write(root / "open", "---\nname: open")
    (root / "loop").symlink_to(root)
    listed = quiesce("skills", "list", "--json", cwd=tmp_path)
    assert [row["name"] for row in json.loads(listed.stdout)] == ["bare", "good", "twin/good"]
    assert str(root / "latin" / "SKILL.md") in listed.stderr
    problems = json.loads(quiesce("skills", "check", "--json", cwd=tmp_path, status=1).stdout)
    loaded = {Path(problem["path"]).parent.name: problem["loaded"] for problem in problems}
    assert loaded == {"bare": True, "latin": False, "open": False, "twin": True}
    assert quiesce("skills", "show", "good", cwd=tmp_path).stdout == "good: Fine.\n\nDo it.\n"


async def test_skills_follow_their_files(tmp_path):
    write(tmp_path / "a", skill("a", "Bakes bread"))
    async with kernel_on(tmp_path) as kernel:

        async def finds(query, *names):
            return await found(kernel, query) == [*names]

        skills = kernel.mounts.services(Skills)["skills"]
        assert await finds("bread", "a")
        digest = (await skills.all())["a"].digest
        write(tmp_path / "a", skill("a", "Brews strong coffee"))
        await until(lambda: finds("coffee", "a"))
        assert await finds("bread") and (await skills.all())["a"].digest != digest
        (tmp_path / "a" / "SKILL.md").unlink()
        await until(lambda: finds("coffee"))


async def test_a_hit_pages_in_the_text_and_bundled_files_are_read_on_demand(tmp_path):
    write(tmp_path / "a", skill("a", "Bakes bread", "Knead it."))
    write(tmp_path / "b", skill("b", "Brews coffee", "Grind. " * 5000))
    write(tmp_path / "a", "Rye.", "references/flour.md")
    write(tmp_path / "a", "hidden", ".env")
    (tmp_path / "a" / "link.md").symlink_to(tmp_path / "b" / "SKILL.md")
    async with kernel_on(tmp_path) as kernel:
        assert "Knead it." in (await call(kernel, "contextual_search", query="bread"))["hits"][0]["text"]
        assert "read_skill" in (await call(kernel, "contextual_search", query="coffee"))["hits"][0]["text"]
        assert await call(kernel, "read_skill", name="a") == "Knead it.\n\nFiles of this skill: references/flour.md"
        assert await call(kernel, "read_skill", name="a", file="references/flour.md") == "Rye."
        for outside in ("../b/SKILL.md", str(tmp_path / "b" / "SKILL.md"), "link.md", ".env"):
            assert "is not one of the files" in await call(kernel, "read_skill", name="a", file=outside)


async def test_a_compiled_skill_is_found_as_its_tool_by_those_who_have_that(tmp_path):
    @tool(meta={"skill": "a"})
    def bake() -> None:
        """Bakes bread"""

    write(tmp_path / "a", skill("a", "Bakes bread"))
    async with searching_kernel(bake, config={"skills": {"paths": [str(tmp_path)]}}) as kernel:
        assert await found(kernel, "bread") == ["bake"]
        assert await found(kernel, "bread", tools=["contextual_search"]) == ["a"]
        assert await call(kernel, "read_skill", name="a") == "Do it."
