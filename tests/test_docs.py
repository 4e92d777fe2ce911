import re
import subprocess
import sys
import tomllib

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S), 1)
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_code_in_the_docs_runs_and_loads_as_a_plugin(code, tmp_path):
    (tmp_path / "shown.py").write_text(code)
    (tmp_path / "quiesce.toml").write_text('plugins = ["shown.py"]')
    is_plugin = re.search(r"^@(tool|on|handler|hookimpl|provide|lifespan)", code, re.M) and "Kernel(" not in code
    arguments = ["-m", "quiesce", "serve", "--until-idle"] if is_plugin else ["shown.py"]
    done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("text", blocks("toml"))
def test_config_in_the_docs_parses(text):
    assert tomllib.loads(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]
