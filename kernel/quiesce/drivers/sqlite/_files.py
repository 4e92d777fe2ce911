"""Where a ledger's files may lie, and who may read them."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from ..._values._errors import LedgerError

MOUNTS = Path("/proc/self/mounts")  # only Linux has it
_NETWORK_FILE_SYSTEMS = {
    *("afs", "beegfs", "ceph", "cifs", "gfs2", "gpfs", "lustre", "nfs", "nfs4", "ocfs2", "smb3", "smbfs"),
    *("fuse.ceph-fuse", "fuse.gcsfuse", "fuse.glusterfs", "fuse.juicefs", "fuse.rclone", "fuse.s3fs", "fuse.sshfs"),
}


def create_private(path: Path) -> None:
    """Make a missing file for its owner alone. SQLite gives the files that it adds beside it the same mode."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):  # it must not be opened: closing it would drop this process's locks on it
        path.resolve().touch(mode=0o600, exist_ok=False)


def create_beside(path: Path, ledger: Path) -> None:
    """Make a missing file with the ledger's mode, so that whoever may use the one may use the other."""
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
        shutil.copymode(ledger, path)


def refuse_network_file_system(path: Path) -> None:
    """Processes agree on the write-ahead log through shared memory, which two machines do not share."""
    kind = _file_system_of(path.resolve())
    if kind in _NETWORK_FILE_SYSTEMS:
        raise LedgerError(
            f"{path} is on a network file system ({kind}), where SQLite can lose commits. Set url to a file on a "
            "local disk, and move any files of the ledger there. For several machines, use a server."
        )


def _file_system_of(path: Path) -> str | None:
    try:
        lines = os.fsdecode(MOUNTS.read_bytes()).splitlines()
    except OSError:
        return None
    kinds = {}
    for line in lines:
        _, escaped, kind, *_ = line.split(" ")
        folder = re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), escaped)
        kinds[Path(folder)] = kind  # a later mount hides an earlier one
    return next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), None)
