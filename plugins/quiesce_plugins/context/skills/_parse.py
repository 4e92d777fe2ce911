"""Reading a SKILL.md. Much frontmatter is not valid YAML, so each field is read by itself, and as text if need be."""

import hashlib
import re
from pathlib import Path

from quiesce import InvalidInput
from quiesce.contracts.skills import Skill
from quiesce.lowlevel import well_formed

_OPENING = re.compile(r"(?:\s|<!--.*?-->)*-{3,}[^\S\n]*\n", re.DOTALL)
_CLOSING = re.compile(r"^(?:-{3,}|\.\.\.)[^\S\n]*$", re.MULTILINE)
_FIELD = re.compile(r"""([ \t]*)["']?([\w-]+)["']?[^\S\n]*[:\uff1a](?!//)(.*)""")
_LONGEST_NAME = 200


def parse(text: str, path: Path) -> tuple[Skill, list[str]]:
    """The skill, and what its author should mend."""
    fields = dict[str, str]()
    body = text
    warnings = []
    opening = _OPENING.match(text)
    if opening:
        closing = _CLOSING.search(text, opening.end())
        if not closing:
            raise InvalidInput("its frontmatter never ends: add a line of --- after it")
        fields = _fields(text[opening.end() : closing.start()])
        body = text[closing.end() :]
    body = body.strip("\n").rstrip()
    name = " ".join(_value(fields.get("name", ""), comments=True).split())
    if not name or len(name) > _LONGEST_NAME:
        name = path.parent.name
        warnings.append("it has no usable name, so it takes its folder's")
    description = _value(fields.get("description", ""), comments=False)
    if not description:
        if not body:
            raise InvalidInput("it is empty")
        description = _opening_words(body)
        warnings.append("it has no description, so it is searched by its first lines")
    digest = hashlib.sha256(f"{name}\0{description}\0{body}".encode(errors="replace")).hexdigest()
    return Skill(name, description, body, path, digest), warnings


def _fields(frontmatter: str) -> dict[str, str]:
    """The source of each top-level field's value, with the lines that continue it."""
    fields: dict[str, str] = {}
    margin: int | None = None
    key = ""
    for line in frontmatter.replace("\xa0", " ").split("\n"):
        field = _FIELD.fullmatch(line)
        if field and (margin is None or len(field[1]) <= margin):
            margin = len(field[1])
            key = field[2].lower()
            fields[key] = field[3]
        elif key and not line[margin:].startswith("#"):
            fields[key] += "\n " + line.expandtabs(2)
    return fields


def _value(source: str, *, comments: bool) -> str:
    """In a description that has no quotes, " #" is far more often text than the start of a comment."""
    source = source.strip()
    if source.startswith(("'", '"', "|", ">", "- ")):
        import yaml

        try:
            value = yaml.load(f"value: {source}" if source[0] != "-" else f"value:\n {source}", yaml.BaseLoader)[
                "value"
            ]
        except (yaml.YAMLError, RecursionError):
            value = None
        if isinstance(value, str):
            return well_formed(value).strip()  # "\ud83d\ude00" is one
        quoted = source[0] in "'\"" and source.endswith(source[0])
        source = source[1:-1] if quoted else re.sub(r"\A[|>][-+\d]*", "", source)
    elif comments:
        source = re.sub(r"\s#.*", "", source)
    return " ".join(source.split())


def _opening_words(body: str) -> str:
    return " ".join(re.sub(r"^#+", "", body[:2000], flags=re.MULTILINE).split()[:50])
