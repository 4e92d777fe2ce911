"""The makers' route, against a stand-in for their releases on loopback. CI takes Debian's route for real."""

import hashlib
import io
import platform
import subprocess
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.get_nats_server import RELEASE, main

NAME = f"nats-server-{RELEASE}-darwin-arm64"


def program(version):
    return f"#!/bin/sh\necho nats-server: {version}\n".encode()


def publish(folder, version=RELEASE):
    member = tarfile.TarInfo(f"{NAME}/nats-server")
    member.size = len(program(version))
    archive = folder / f"{NAME}.tar.gz"
    with tarfile.open(archive, "w:gz") as files:
        files.addfile(member, io.BytesIO(program(version)))
    (folder / "SHA256SUMS").write_text(f"{hashlib.sha256(archive.read_bytes()).hexdigest()}  {archive.name}\n")


@pytest.fixture
def release(tmp_path):
    (tmp_path / RELEASE).mkdir()
    publish(tmp_path / RELEASE)
    return tmp_path / RELEASE


@pytest.fixture
def get(tmp_path, release, monkeypatch):
    """Runs the script as on a Mac with no server on its PATH."""
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setenv("PATH", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield partial(main, [str(tmp_path / "bin"), "--releases", f"http://127.0.0.1:{server.server_port}"])
        server.shutdown()


@pytest.mark.parametrize(("on_path", "fetched"), [(None, True), ("v2.14.3", True), ("v2.14.10", False)])
def test_the_release_is_fetched_unless_a_recent_server_is_on_the_path(get, tmp_path, on_path, fetched):
    if on_path:
        (tmp_path / "elsewhere").mkdir()
        (tmp_path / "elsewhere/nats-server").write_bytes(program(on_path))
        (tmp_path / "elsewhere/nats-server").chmod(0o755)
    get()
    assert (tmp_path / "bin/nats-server").exists() == fetched
    if fetched:
        assert RELEASE in subprocess.check_output([tmp_path / "bin/nats-server"], text=True)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda release: (release / f"{NAME}.tar.gz").write_text("other"), "does not match its checksum"),
        (lambda release: (release / "SHA256SUMS").write_text("<html>"), "SHA256SUMS does not list"),
        (lambda release: (release / "SHA256SUMS").unlink(), "cannot download .* 404"),
        (lambda release: publish(release, "v2.12.8"), "is version 2.12.8"),
    ],
)
def test_a_release_that_fails_a_check_is_not_installed_and_each_route_says_why(get, release, tmp_path, spoil, said):
    spoil(release)
    with pytest.raises(SystemExit, match=f"debian: this machine lacks apt.*\n  makers: .*{said}"):
        get()
    assert not list((tmp_path / "bin").iterdir())
