"""Predicates in the Common Expression Language, which has no loops and no way out."""

from collections.abc import Callable, Mapping
from typing import Any

from quiesce import InvalidInput, provide
from quiesce.contracts.control import Expressions

_LONGEST = 2000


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
                why = f"there is no field {error}" if isinstance(error, KeyError) else str(error).partition(". ")[0]
                raise InvalidInput(f"`{source}` cannot be evaluated: {why}") from None
            if not isinstance(value, bool):
                raise InvalidInput(f"`{source}` gives neither true nor false")
            return value

        return holds


@provide
def expressions() -> Expressions:
    return _Cel()
