"""Writes `docs/reference/api/` from the source: `make api`. It reads the files, and imports none of them."""

import ast
import textwrap
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "docs/reference/api"
CONTRACTS = sorted(f"quiesce.contracts.{file.stem}" for file in ROOT.glob("plugins/quiesce/contracts/[!_]*.py"))
PAGES = {
    "quiesce": ("The kernel, turns, the decorators and the errors", ["quiesce"]),
    "hooks": ("What each hook is given, and may return", []),
    "contracts": ("The types and names that plugins share", CONTRACTS),
    "chat": ("Conversations, approvals and the ASGI app", ["quiesce.chat", "quiesce.chat.protocols"]),
    "console": ("The console, to mount in an app", ["quiesce.console"]),
    "postgres": ("Tools whose SQL commits with their result", ["quiesce.postgres"]),
    "sync": ("The client for code that is not async", ["quiesce.sync"]),
    "admin": ("Operating on a ledger", ["quiesce.admin"]),
    "testing": ("The test kit", ["quiesce.testing"]),
    "cli": ("Writing a command", ["quiesce.cli"]),
    "adapters": ("Adapting another framework", ["quiesce.adapters"]),
    "drivers": ("Writing a driver", ["quiesce.drivers"]),
    "lowlevel": ("Extending the machine itself", ["quiesce.lowlevel"]),
}
NOT_CONSTRUCTED_BY_USERS = {
    "Blocking", "Generation", "LowLevel", "Plugin", "Run", "State", "Stream", "Transaction", "Turn", "Visit", "World",
}  # fmt: skip
SHOWN_DUNDERS = {"__init__", "__call__", "__getitem__"}
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
NOTE = "`make api` writes this page from the source."


class Module:
    def __init__(self, name):
        path = name.replace(".", "/")
        candidates = [
            ROOT / root / file for root in ("kernel", "plugins") for file in (f"{path}.py", f"{path}/__init__.py")
        ]
        self.file = next(file for file in candidates if file.exists())
        self.package = name if self.file.name == "__init__.py" else name.rpartition(".")[0]
        self.lines = self.file.read_text().splitlines()
        self.tree = ast.parse(self.file.read_text())

    def exports(self):
        return ast.literal_eval(self.find("__all__")[1].value)

    def find(self, name):
        """The module and the statement that define a name, through any imports."""
        for node in reversed(self.tree.body):  # the last of some overloads is the function itself
            if name_of(node) == name:
                return self, node
        for node in ast.walk(self.tree):
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        source = resolve_name("." * node.level + (node.module or ""), self.package)
                        return module_named(source).find(alias.name)
        raise LookupError(f"{self.file} does not define {name}")

    def stub(self, node):
        """The lines of a definition, with its docstring and its fields' comments, and without its code."""
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            return self.lines[node.lineno - 1 : node.end_lineno]
        start = min(each.lineno for each in [node, *node.decorator_list])
        first = node.body[0]
        if ast.get_docstring(node) or (isinstance(first, ast.Expr) and ast.unparse(first) == "..."):
            lines = self.lines[start - 1 : first.end_lineno]
        else:
            code_starts = min(each.lineno for each in [first, *getattr(first, "decorator_list", ())])
            lines = self.lines[start - 1 : code_starts - 1]
            while not lines[-1].strip() or lines[-1].lstrip().startswith("#"):
                lines.pop()
            if isinstance(node, FUNCTIONS):
                lines.append(" " * first.col_offset + "...")
        if isinstance(node, ast.ClassDef):
            lines += self.members(node)
        return lines

    def members(self, kind):
        fields = []
        methods = []
        for node in kind.body:
            name = name_of(node)
            if name == "__init__":
                declared = [name_of(each) for each in kind.body]
                fields += [f"    {each}: ..." for each in attributes_set_in(node) if each not in declared]
                if kind.name in NOT_CONSTRUCTED_BY_USERS:
                    continue
            if not name or (name.startswith(("_", "test_")) and name not in SHOWN_DUNDERS):
                continue
            if isinstance(node, FUNCTIONS):
                methods += ["", *self.stub(node)]
            else:
                fields += self.stub(node)
        if fields and ast.get_docstring(kind):
            fields.insert(0, "")
        return fields + methods


@cache
def module_named(name):
    return Module(name)


def name_of(node):
    if isinstance(node, ast.Assign):
        return getattr(node.targets[0], "id", None)
    if isinstance(node, ast.AnnAssign):
        return getattr(node.target, "id", None)
    return getattr(node, "name", None)


def attributes_set_in(function):
    stored = [
        node for node in ast.walk(function) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    ]
    names = [node.attr for node in stored if ast.unparse(node.value) == "self" and not node.attr.startswith("_")]
    return list(dict.fromkeys(names))


def listing(lines):
    text = "\n".join(line for line in lines if line.strip() != "@abstractmethod")
    text = text.replace("(StagingState):", "(State):")  # the class between them is private
    return "```pyi\n" + textwrap.dedent(text) + "\n```"


def section(name, exports=None):
    module = module_named(name)
    constants = []
    parts = []
    for export in exports or module.exports():
        home, node = module.find(export)
        lines = "\n".join(home.stub(node)).replace(name_of(node), export, 1).split("\n")  # an import may rename it
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            parts += [f"### `{export}`", listing(lines)]
        else:
            constants += lines
    if constants:
        parts.insert(0, listing(constants))
    if exports:
        return parts
    return [f"## `{name}`", ast.get_docstring(module.tree), *parts]


def pages():
    """The text of each page, by its file's name."""
    found = {}
    rows = ["| Page | Covers |", "|---|---|"]
    for page, (covers, modules) in PAGES.items():
        parts = [part for module in modules for part in section(module)]
        if page == "hooks":
            parts = section("quiesce._mounts._hook_specs", ["EverydaySpecs", "LowLevelSpecs"])
        if page == "lowlevel":
            parts += ["## The base class of `Turn`", *section("quiesce._edge._low_level", ["LowLevel"])]
        found[f"{page}.md"] = "\n\n".join([f"# API: {page}", f"{covers}. {NOTE}", *parts]) + "\n"
        rows.append(f"| [{page}]({page}.md) | {covers} |")
    introduction = f"Every [public](../commands-and-config.md#what-is-public) name, with its signature. {NOTE}"
    found["README.md"] = "\n\n".join(["# API reference", introduction, "\n".join(rows)]) + "\n"
    return found


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file, text in pages().items():
        (FOLDER / file).write_text(text)
