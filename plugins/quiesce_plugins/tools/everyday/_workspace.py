"""A folder that paths cannot leave."""

import fcntl
import os
import re
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from quiesce import CallError, Config

from ._protection import CLOSED_FOLDERS, Protection

_LARGEST = 20_000_000
_NOT_WALKED = {*CLOSED_FOLDERS, "node_modules", ".venv", "__pycache__"}


def refusal(message: str, code: str | None = None) -> CallError:
    return CallError(message, code=code, retry=False)


class Workspace:
    def __init__(self, root: Path, config: Config) -> None:
        self.root = root.resolve()
        self._protection = Protection(self.root, config)

    def resolve(self, path: str) -> Path:
        if "\0" in path:
            raise refusal("a path cannot hold a null character")
        real = Path(os.path.realpath(self.root / path))
        # At a loop of links realpath gives up, and leaves the rest of the path unresolved.
        if not real.is_relative_to(self.root) or real != Path(os.path.realpath(real)):
            raise refusal(f'"{path}" is outside the workspace', "denied")
        why = self._protection.why_closed(real)
        if why:
            raise refusal(f'"{path}" {why}', "denied")
        return real

    def read(self, path: str) -> str:
        with _explained(path):
            return self.read_bytes(path).decode()

    def read_bytes(self, path: str) -> bytes:
        with _explained(path):
            status = (real := self.resolve(path)).stat()
            if not stat.S_ISREG(status.st_mode):  # opening a pipe would block for ever
                raise refusal(f'"{path}" is not a file')
            if status.st_size > _LARGEST:
                raise refusal(f'"{path}" is larger than {_LARGEST:,} bytes')
            return real.read_bytes()

    def write(self, path: str, text: str) -> None:
        """All or nothing, keeping the file's mode."""
        with _explained(path):
            real = self.resolve(path)
            why = self._protection.why_read_only(real)
            if why:
                raise refusal(f'"{path}" {why}', "denied")
            if real.exists() and not real.is_file():
                raise refusal(f'"{path}" is not a file')
            real.parent.mkdir(parents=True, exist_ok=True)
            draft = real.with_name(f".draft-{secrets.token_hex(8)}")
            try:
                with draft.open("xb") as file:
                    if real.exists():
                        draft.chmod(stat.S_IMODE(real.stat().st_mode))
                    file.write(text.encode())
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(real)
            finally:
                draft.unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One change at a time, among threads and among the workers of one machine."""
        folder = os.open(self.root, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    def find(self, pattern: str) -> Iterator[str]:
        parts = Path(pattern.removeprefix(f"{self.root}/")).parts
        if ".." in parts or parts[:1] == ("/",):
            raise refusal(f'"{pattern}" is outside the workspace', "denied")
        matches = _matcher("/".join(parts))
        named = re.split(r"[/{},]", pattern)
        for folder, folders, files in os.walk(self.root):
            folders[:] = sorted(name for name in folders if name not in _NOT_WALKED or name in named)
            for path in (Path(folder, name).relative_to(self.root) for name in sorted(files)):
                if matches(path.as_posix()):
                    try:
                        self.resolve(str(path).encode().decode())
                    except (CallError, UnicodeError):
                        continue
                    yield str(path)


def _matcher(pattern: str) -> Callable[[str], bool]:
    from wcmatch import glob

    try:
        return glob.compile(pattern, flags=glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE).match
    except Exception as error:  # its error for too many alternatives is not public
        raise refusal(f'"{pattern}" cannot be used as a pattern: {error}') from None


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise refusal(f'"{path}": {error.strerror}') from None
    except UnicodeError:
        raise refusal(f'"{path}" is not UTF-8 text') from None
