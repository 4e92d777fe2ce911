"""Which branches of a program no case reaches."""

import ast

from quiesce.contracts.programs import Programs

from ._folder import Case
from ._replay import replay


class _Marker(ast.NodeTransformer):
    def __init__(self) -> None:
        self.branches: list[tuple[int, str]] = []

    def _mark(self, node: ast.stmt | ast.expr | ast.ExceptHandler, what: str) -> ast.expr:
        self.branches.append((node.lineno, what))
        return ast.parse(f"_reached.add({len(self.branches) - 1})", mode="eval").body

    def generic_visit(self, node: ast.AST) -> ast.AST:
        test = f"`{ast.unparse(node.test)}`" if isinstance(node, (ast.If, ast.IfExp)) else ""
        super().generic_visit(node)
        if isinstance(node, ast.If):
            node.body.insert(0, ast.Expr(self._mark(node, f"{test} is true")))
            node.orelse.insert(0, ast.Expr(self._mark(node, f"{test} is false")))
        elif isinstance(node, ast.IfExp):
            node.body = ast.BoolOp(ast.Or(), [self._mark(node, f"{test} is true"), node.body])
            node.orelse = ast.BoolOp(ast.Or(), [self._mark(node, f"{test} is false"), node.orelse])
        elif isinstance(node, (ast.For, ast.While, ast.ExceptHandler)):
            node.body.insert(
                0,
                ast.Expr(self._mark(node, "the handler" if isinstance(node, ast.ExceptHandler) else "the loop's body")),
            )
        elif isinstance(node, ast.match_case):
            node.body.insert(0, ast.Expr(self._mark(node.body[0], f"case {ast.unparse(node.pattern)}")))
        return node


async def unreached(programs: Programs, code: str, function: str, cases: list[Case], tools: list[str]) -> list[str]:
    marker = _Marker()
    marked = "_reached = set()\n" + ast.unparse(marker.visit(ast.parse(code)))
    reached = {at for case in cases for at in await replay(programs, marked, function, case, tools, "list(_reached)")}
    return [
        f"line {line}: {what}" for line, what in sorted(b for at, b in enumerate(marker.branches) if at not in reached)
    ]
