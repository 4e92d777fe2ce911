"""Parameters' descriptions, from a docstring in the Google, NumPy, Sphinx or Epydoc style."""

import re
from typing import Any

# Most descriptions have no such section, and need not pay for importing the parser.
_SECTION = re.compile(r"^\s*((Args|Arguments|Parameters|Params):?\s*$|[:@](param|arg))", re.MULTILINE)
_GOOGLE = r"^(?:Args|Arguments|Parameters|Params):[ \t]*(?:\n+[ \t].*)+"
_NUMPY = r"^(?:Args|Arguments|Parameters|Params)\n-{3,}(?:\n+(?!.*\n-{3,})\S.*(?:\n+[ \t].*)+)+"
_FIELD = r"^[:@](?:param|arg|type)\b.*(?:\n[ \t].*)*"
_ENTRIES = re.compile(rf"(?:{_GOOGLE}|{_NUMPY}|{_FIELD})\n*", re.MULTILINE)
_MARKUP = {"Args", "Arguments", "Parameters", "Params", "param", "arg", "type", "optional"}


def move_descriptions(docstring: str, schema: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Give each property that has no description the docstring's, and cut from that what is now said twice."""
    if not _SECTION.search(docstring):
        return docstring, schema
    import docstring_parser

    try:  # the parser dedents all lines but the first, which would flatten a section that starts there
        found = docstring_parser.parse("\n" + docstring).params
    except docstring_parser.ParseError:
        return docstring, schema
    properties = dict(schema["properties"])
    moved = set(_MARKUP)
    for parameter in found:
        text = " ".join((parameter.description or "").split())
        for name in map(str.strip, parameter.arg_name.split(",")):
            if text and isinstance(properties.get(name), dict):
                properties[name] = {"description": text} | properties[name]
                if properties[name]["description"] == text:
                    moved |= _words(f"{name} {parameter.type_name} {text}")
    # A section that says anything more, such as of a parameter that has an alias, stays whole.
    rest = _ENTRIES.sub(lambda section: "" if _words(section[0]) <= moved else section[0], docstring)
    return rest.strip(), schema | {"properties": properties}


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))
