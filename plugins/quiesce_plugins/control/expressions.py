"""Predicates in the Common Expression Language, which has no loops and no way out."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from quiesce import InvalidInput, provide
from quiesce.contracts.control import Expressions, MissingField

_LONGEST = 2000
_STRING = re.compile(r""" "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*' """, re.VERBOSE)
_EXISTS = re.compile(r"\.exists\(\s*(\w+)\s*,")
_PATH = re.compile(r"(?<![\w.])[A-Za-z_]\w*(?:\.\w+\b(?!\s*\())+")  # such as data.issue.title, but no method


class _Cel:
    def predicate(self, source: str) -> Callable[[Mapping[str, Any]], bool]:
        import cel

        if len(source) > _LONGEST:
            raise InvalidInput(f"an expression may have at most {_LONGEST} characters")
        try:
            program = cel.compile(source)
        except ValueError as error:
            raise InvalidInput(f"not a CEL expression: {str(error).splitlines()[0][:300]}") from None

        def holds(variables: Mapping[str, Any]) -> bool:
            try:
                value = program.execute(dict(variables))
            except Exception as error:
                fault = _fault(source, error, variables)
                raise type(fault)(f"`{source}` cannot be evaluated: {fault}") from None
            if not isinstance(value, bool):
                raise InvalidInput(f"`{source}` gives neither true nor false")
            return value

        return holds


def _fault(source: str, error: Exception, variables: Mapping[str, Any]) -> InvalidInput:
    """Why an expression failed. Of several operands that fail CEL names one, so a missing field can hide a mistake."""
    import cel

    faults = []
    for operand in _operands(source):
        try:
            cel.compile(operand).execute(dict(variables))
        except Exception as inner:
            faults.append(_fault(operand, inner, variables))
    if faults:
        return next((fault for fault in faults if not isinstance(fault, MissingField)), faults[0])
    if isinstance(error, KeyError) and (field := _field_of_an_item(source, str(error.args[0]))):
        return InvalidInput(f"an item lacks '{field}', and a later one may match: begin with `has({field}) &&`")
    if isinstance(error, KeyError):
        return MissingField(f"there is no field {error}")
    if isinstance(error, IndexError):
        return MissingField(str(error))
    if isinstance(error, TypeError) and (field := _field_of_no_object(source, variables)):
        return MissingField(f"there is no field '{field}'")
    return InvalidInput(str(error).partition(". ")[0])


def _field_of_an_item(source: str, name: str) -> str | None:
    """The library's `exists` stops at the first item that lacks a field, where CEL would go on to the others."""
    source = _without_strings(source)
    for item in _EXISTS.findall(source):
        found = re.search(rf"(?<![\w.]){item}(?:\.\w+)*\.{re.escape(name)}\b", source)
        if found:
            return found[0]
    return None


def _field_of_no_object(source: str, variables: Mapping[str, Any]) -> str | None:
    """A field that is read from null, a text or a list. CEL takes that for a mistake of types."""
    for path in _PATH.findall(_without_strings(source)):
        name, *fields = path.split(".")
        value = variables.get(name, {})
        for field in fields:
            if not isinstance(value, Mapping):
                return str(field)
            value = value.get(field, {})
    return None


def _operands(source: str) -> list[str]:
    """What its outermost `||` or `&&` joins, or what its outermost brackets hold. Otherwise nothing."""
    source = source.strip()
    outer = ""  # the source, with all that is inside brackets or strings blanked out
    depth = 0
    for character in _without_strings(source):
        depth -= character in ")]}"
        outer += " " if depth else character
        depth += character in "([{"
    if re.fullmatch(r"!?\s*\( *\)", outer):
        return [source[outer.index("(") + 1 : -1]]
    if "?" in outer:
        return []
    for operator in ("||", "&&"):
        cuts = [found.start() for found in re.finditer(re.escape(operator), outer)]
        if cuts:
            starts = [0, *(cut + len(operator) for cut in cuts)]
            return [source[start:end] for start, end in zip(starts, [*cuts, len(source)], strict=True)]
    return []


def _without_strings(source: str) -> str:
    return _STRING.sub(lambda found: " " * len(found[0]), source)


@provide
def expressions() -> Expressions:
    return _Cel()
