"""Parameters' descriptions, from a docstring in the Google, NumPy, Sphinx or Epydoc style."""

import re
from typing import Any

# Most descriptions have no such section, and need not pay for importing the parser.
_SECTION = re.compile(r"^\s*((Args|Arguments|Parameters|Params):?\s*$|[:@](param|arg))", re.MULTILINE)


def with_descriptions(schema: dict[str, Any], docstring: str) -> dict[str, Any]:
    """An object's schema, in which each property that had no description has the docstring's."""
    if not _SECTION.search(docstring):
        return schema
    import docstring_parser

    try:  # the parser dedents all lines but the first, which would flatten a section that starts there
        found = docstring_parser.parse("\n" + docstring).params
    except docstring_parser.ParseError:
        return schema
    properties = dict(schema["properties"])
    for parameter in found:
        for name in map(str.strip, parameter.arg_name.split(",")):
            if parameter.description and isinstance(properties.get(name), dict):
                properties[name] = {"description": " ".join(parameter.description.split())} | properties[name]
    return schema | {"properties": properties}
