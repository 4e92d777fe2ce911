"""What the file tools keep from a model inside their root: secrets, the ledger, and the code that a worker runs."""

import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from quiesce import Config
from quiesce.lowlevel import secrets_in
from quiesce.shared.sections import texts_of

CLOSED_FOLDERS = {".git", ".quiesce", ".ssh", ".aws", ".azure", ".docker", ".gnupg", ".kube"}
_SECRET_FILES = (
    *(".env", ".env.*", "*.env", ".envrc", ".mcp.json", ".git-credentials", ".netrc", ".npmrc", ".pgpass", ".pypirc"),
    *("*.creds", "*.key", "*.p12", "*.pem", "*.pfx", "id_ecdsa", "id_ed25519", "id_rsa"),
    *("credentials.json", "client_secret*.json", "service?account*.json", "*.tfstate"),
    *("secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml"),
)
_SAMPLES = (".example", ".sample", ".template")
_CODE_SUFFIXES = {".py", ".pyc", ".pth", ".so", ".js", ".cjs", ".mjs", ".ts", ".sh"}
_CODE_NAMES = {"makefile", "node_modules", "package.json", "pyproject.toml", "quiesce.toml", "skill.md"}
_LEDGER_SUFFIXES = [bus + part for bus in ("", "-bus") for part in ("", "-wal", "-shm", "-journal")]


class Protection:
    def __init__(self, root: Path, config: Config) -> None:
        self._root = root
        self._project = _real(config.root)
        self._closed = {_real(config.root / ".env")}  # it may be a link
        self._plugins: list[Path] = []
        self._named = {_real(config.path)} if config.path else set()
        if config.url.startswith("sqlite:///"):
            ledger = config.root / os.path.expanduser(config.url.removeprefix("sqlite:///"))
            self._closed |= {_real(f"{file}{end}") for file in (ledger, _real(ledger)) for end in _LEDGER_SUFFIXES}
        for variable, file in os.environ.items():
            if variable.endswith("_FILE") and (variable.endswith("URL_FILE") or secrets_in(variable, "any")):
                self._closed.add(_real(file))
        for keys, text in texts_of(config):
            if "\0" in text:
                continue
            path = _real(config.root / os.path.expanduser(text))
            if keys[-1].endswith("_env") and os.environ.get(f"{text}_FILE"):
                self._closed.add(_real(os.environ[f"{text}_FILE"]))
            elif keys[-1].endswith("_file") or (keys[0], keys[-1]) == ("secrets", "file"):
                self._closed.add(path)
            elif keys == ("plugins",):
                self._plugins.append(path)
            elif os.path.isfile(path):  # such as the script of an MCP server
                self._named.add(path)

    def why_closed(self, real: Path) -> str | None:
        """Why a file may be neither read nor written."""
        names = [part.lower() for part in real.relative_to(self._root).parts]
        folders = CLOSED_FOLDERS.intersection(names)
        if folders:
            return f"is in {min(folders)}, which is closed to these tools"
        name = real.name.lower()
        is_secret = any(fnmatchcase(name, pattern) for pattern in _SECRET_FILES) and not name.endswith(_SAMPLES)
        if real in self._closed or (is_secret and not real.is_dir()):
            return "may hold secrets or other users' data, so it is closed to these tools"
        return None

    def why_read_only(self, real: Path) -> str | None:
        if real in self._named:
            return "is the config, or a file that it names, so it is read-only"
        if any(real.is_relative_to(plugin) for plugin in self._plugins) or self._is_code(real):
            return "is part of the code that runs this agent, so it is read-only"
        return None

    def _is_code(self, real: Path) -> bool:
        """Code in a folder of its own, such as ./workspace, is the model's to write, unless this process imports it."""
        if real.suffix == ".py":
            files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
            if any(isinstance(file, str) and file.endswith(real.name) and _real(file) == real for file in files):
                return True
        for folder in (self._project, *map(_real, sys.path)):
            if folder.is_relative_to(self._root) and real.is_relative_to(folder):
                names = [part.lower() for part in real.relative_to(folder).parts]
                is_hidden = any(name.startswith(".") for name in names)  # as are other tools' settings and hooks
                if is_hidden or real.suffix.lower() in _CODE_SUFFIXES or _CODE_NAMES.intersection(names):
                    return True
        return False


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))
