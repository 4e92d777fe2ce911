"""Puts a checked nats-server in a folder, unless a recent one is there or on PATH. It needs no root."""

import argparse
import hashlib
import http.client
import io
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path

OLDEST = "2.14.4"
RELEASE = "v2.15.1"
RELEASES = "https://github.com/nats-io/nats-server/releases/download"
DEBIAN_KEYS = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
DEBIAN_SOURCE = "http://deb.debian.org/debian forky main"  # the stable releases' own packages are too old
PROCESSORS = {"x86_64": "amd64", "aarch64": "arm64"}


class Unavailable(Exception):
    """A route did not give a usable server."""


def run(*command, cwd=None):
    try:
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(str(error)) from None
    if done.returncode:
        raise Unavailable(f"{Path(command[0]).name} failed: {done.stderr.strip()}")
    return done.stdout


def checked_version(program):
    if not (found := re.search(r"\d+\.\d+\.\d+", run(program, "--version"))):
        raise Unavailable(f"{program} does not say its version")
    if [*map(int, found[0].split("."))] < [*map(int, OLDEST.split("."))]:
        raise Unavailable(f"{program} is version {found[0]}")
    return found[0]


def from_debian(scratch, _flags):
    """apt checks Debian's signature. It keeps its lists in `scratch`, and installs nothing."""
    if not (shutil.which("apt-get") and DEBIAN_KEYS.exists()):
        raise Unavailable("this machine lacks apt or Debian's keys")
    (scratch / "lists/partial").mkdir(parents=True)
    (scratch / "sources.list").write_text(f"deb [signed-by={DEBIAN_KEYS}] {DEBIAN_SOURCE}\n")
    options = {
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": scratch / "lists",
        "Dir::Cache": scratch,
        "Acquire::Languages": "none",
        "APT::Update::Error-Mode": "any",
    }
    apt = ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in options.items())]
    run(*apt, "update")
    run(*apt, "download", "nats-server", cwd=scratch)
    run("dpkg-deb", "--extract", next(scratch.glob("*.deb")), scratch / "unpacked")
    return next(scratch.glob("unpacked/usr/*bin/nats-server")).read_bytes()


def from_makers(_scratch, flags):
    """The archive must match the checksum that is published beside it."""
    processor = PROCESSORS.get(platform.machine(), platform.machine())
    name = f"nats-server-{RELEASE}-{platform.system().lower()}-{processor}"
    sums = download(f"{flags.releases}/{RELEASE}/SHA256SUMS").decode(errors="replace")
    if not (listed := re.search(rf"^([0-9a-f]{{64}}) +{re.escape(name)}\.tar\.gz$", sums, re.MULTILINE)):
        raise Unavailable(f"SHA256SUMS does not list {name}.tar.gz")
    archive = download(f"{flags.releases}/{RELEASE}/{name}.tar.gz")
    if hashlib.sha256(archive).hexdigest() != listed[1]:
        raise Unavailable(f"{name}.tar.gz does not match its checksum")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        return files.extractfile(f"{name}/nats-server").read()


def download(url):
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            return response.read()
    except (OSError, http.client.HTTPException) as error:
        raise Unavailable(f"cannot download {url}: {error}") from None


ROUTES = {"debian": from_debian, "makers": from_makers}


def install(content, target):
    """Only a program that runs here takes the target's name."""
    candidate = target.with_suffix(".new")
    try:
        candidate.write_bytes(content)
        candidate.chmod(0o755)
        version = checked_version(candidate)
        candidate.replace(target)
    finally:
        candidate.unlink(missing_ok=True)
    return version


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--route", choices=ROUTES, help="try only this one")
    parser.add_argument("--releases", default=RELEASES, metavar="URL", help="a mirror of the makers' releases")
    flags = parser.parse_args(arguments)
    target = flags.folder.absolute() / "nats-server"
    if present := shutil.which("nats-server", path=os.pathsep.join([str(target.parent), *os.get_exec_path()])):
        try:
            checked_version(present)
            return
        except Unavailable as problem:
            print(f"{problem}, and {OLDEST} or later is needed.")
    target.parent.mkdir(parents=True, exist_ok=True)
    problems = []
    for route in [flags.route] if flags.route else ROUTES:
        print(f"Getting nats-server by the route '{route}'...", flush=True)
        try:
            with tempfile.TemporaryDirectory() as scratch:
                version = install(ROUTES[route](Path(scratch), flags), target)
        except Unavailable as problem:
            problems.append(f"  {route}: {problem}\n")
        else:
            print(f"nats-server {version} is at {target}")
            return
    sys.exit(
        f"Could not get nats-server, so nothing can run on NATS.\n{''.join(problems)}"
        f"Put version {OLDEST} or later on PATH: https://docs.nats.io/running-a-nats-service/introduction/installation"
    )


if __name__ == "__main__":
    main()
