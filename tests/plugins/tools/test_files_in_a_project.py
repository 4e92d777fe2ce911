"""With `root = "."`, secrets and the ledger are closed, and the project's code is read-only."""

import pytest

from quiesce import Config, Kernel
from tests.plugins.tools.rig import call, failure

CONFIG = """
url = "sqlite:///data/state.db"
plugins = ["./shop_plugins"]
secrets.db.file = "conf/db"
mcp.files = ["servers.json"]
tools.files.root = "{}"
"""
FILES = {
    ".env": "PASSWORD=private",
    "web/.env.local": "PASSWORD=private",
    "credentials.json": "private",
    ".env.example": "PASSWORD=",
    "conf/db": "private",
    "tls/server.pem": "private",
    ".mcp.json": '{"mcpServers": {}}',
    "servers.json": '{"mcpServers": {}}',
    "shop_plugins/files_shop.py": "RATE = 1",
    "rates.py": "RATE = 1",
    "workspace/notes.md": "A note",
}


@pytest.fixture
def project(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "innocent.txt").symlink_to(".env")

    def open_with(root):
        (tmp_path / "quiesce.toml").write_text(CONFIG.format(root))
        return Kernel(Config.load(tmp_path / "quiesce.toml"))

    return open_with


async def test_secrets_and_the_ledger_are_closed(project):
    secret = [
        ".env",
        ".ENV",
        "credentials.json",
        "web/.env.local",
        "innocent.txt",
        "conf/db",
        "tls/server.pem",
        ".mcp.json",
    ]
    async with project(".") as kernel:
        for path in [*secret, "data/state.db", "data/state.db-wal", "data/state.db-bus"]:
            assert "closed" in await failure(kernel, "read_file", path=path)
            assert "closed" in await failure(kernel, "write_file", path=path, text="")
        assert (await call(kernel, "grep", pattern="private"))["matches"] == []
        assert await call(kernel, "read_file", path=".env.example") == "PASSWORD="


async def test_code_is_read_only_and_other_files_are_not(project, tmp_path):
    code = ["shop_plugins/files_shop.py", "shop_plugins/new.py", "rates.py", "json.py", ".venv/lib/start.pth"]
    async with project(".") as kernel:
        for path in [*code, "quiesce.toml", "servers.json", ".agents/skills/pay/SKILL.md"]:
            assert "read-only" in await failure(kernel, "write_file", path=path, text="")
        assert "read-only" in await failure(kernel, "edit_file", path="rates.py", old="1", new="2")
        assert await call(kernel, "read_file", path="rates.py") == "RATE = 1"
        await call(kernel, "write_file", path="reports/today.md", text="Done")
    assert (tmp_path / "reports/today.md").read_text() == "Done"


async def test_in_a_folder_of_its_own_a_model_writes_code(project):
    async with project("workspace") as kernel:
        await call(kernel, "write_file", path="src/main.py", text="print(1)")
        assert await call(kernel, "read_file", path="src/main.py") == "print(1)"
