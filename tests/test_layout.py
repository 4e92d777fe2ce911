"""The rules between `kernel/` and `plugins/`. The package `quiesce` lies in both, which import-linter cannot follow."""

import ast
import re
import sys
from importlib.util import resolve_name

import pytest

import quiesce.contracts
import quiesce_plugins
from quiesce.lowlevel import is_quiesce_file
from tests.support import ROOT

KERNEL = ROOT / "kernel"
PLUGINS = ROOT / "plugins"


def module_of(file, folder):
    return ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")


def imports(file, folder):
    """Each name that a file imports, in full."""
    package = ".".join(file.parent.relative_to(folder).parts)
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports_under(folder, pattern="**/*.py"):
    return [(module_of(file, folder), name) for file in folder.glob(pattern) for name in imports(file, folder)]


def test_nothing_under_kernel_imports_what_is_under_plugins():
    theirs = {module_of(file, PLUGINS) for file in PLUGINS.rglob("*.py")} - {"quiesce.testing"}  # it is in both
    found = imports_under(KERNEL)
    assert found and not [(module, name) for module, name in found if {name, name.rpartition(".")[0]} & theirs]


def test_the_kernel_imports_only_its_three_libraries():
    found = imports_under(KERNEL, "quiesce/*.py") + imports_under(KERNEL, "quiesce/_*/*.py")
    libraries = {name.split(".")[0] for _, name in found} - sys.stdlib_module_names
    assert libraries - {"pydantic", "quiesce", "typing_extensions"} == {"anyio", "msgspec", "pluggy"}
    # Only for type checkers, which bring their own copy of it.
    assert {module for module, name in found if name.startswith("typing_extensions")} == {"quiesce._values._event"}
    assert "typing_extensions" not in vars(sys.modules["quiesce._values._event"])
    # Only for a user's own Pydantic types, and only once one is used.
    assert {module for module, name in found if name.startswith("pydantic")} == {"quiesce._values._types"}


def test_what_is_under_plugins_uses_only_public_names():
    def is_own(module, name):
        return name.split(".")[:2] == module.split(".")[:2]

    found = [(module, name) for module, name in imports_under(PLUGINS) if name.startswith("quiesce.")]
    assert found and not [(module, name) for module, name in found if "._" in name and not is_own(module, name)]


def test_contracts_import_no_shared_code_but_for_those_that_only_name_some():
    above = ("quiesce.shared", "quiesce.chat", "quiesce.adapters", "quiesce.cli", "quiesce.testing")
    found = {module for module, name in imports_under(PLUGINS, "quiesce/contracts/*.py") if name.startswith(above)}
    assert found == {"quiesce.contracts.backends", "quiesce.contracts.documents", "quiesce.contracts.effects"}


def test_nothing_in_quiesce_imports_a_plugin():
    found = imports_under(PLUGINS, "quiesce/**/*.py")
    assert found and not [(module, name) for module, name in found if name.startswith("quiesce_plugins")]


# Pydantic has models of its own.
PYDANTIC = re.compile(r"Pydantic model|model_(fields|dump|config|validate)")
ABOUT_PYDANTIC = {"quiesce/_values/_identity.py", "quiesce/_values/_types.py", "quiesce/_values/_round_trip.py"}
AGENT_WORDS = {"agent", "assistant", "chat", "conversation", "llm", "model", "prompt", "skill"}


def agent_words_in(line):
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", PYDANTIC.sub("", line.replace("LLM", "llm ")))
    return {word.lower().removesuffix("s") for word in words} & AGENT_WORDS


@pytest.mark.parametrize(
    "line", ['if tool.kind == "model":', 'RESERVED = ("for_model",)', "class ChatDesk:", "MODEL_KIND", "# LLMs, too"]
)
def test_the_search_for_agent_words_finds_them(line):
    assert agent_words_in(line)


def test_nothing_under_kernel_speaks_of_models_agents_or_chats():
    found = []
    files = [file for file in KERNEL.rglob("*") if file.is_file() and "__pycache__" not in file.parts]
    for file in files:
        name = str(file.relative_to(KERNEL))
        allowed = {"model"} if name in ABOUT_PYDANTIC else set()
        for number, line in enumerate([name, *file.read_text().splitlines()]):
            if agent_words_in(line) - allowed:
                found.append(f"{name}:{number}: {line.strip()}")
    assert files and not found


def test_both_folders_of_quiesce_are_left_out_of_a_plugins_traceback():
    assert is_quiesce_file(quiesce.__file__) and is_quiesce_file(quiesce.contracts.__file__)
    assert not is_quiesce_file(quiesce_plugins.__file__)
