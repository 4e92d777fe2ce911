"""Tools over a real git history, which is made on first use."""

import subprocess
from pathlib import Path
from typing import TypedDict

from quiesce import Config, provide, tool

RELEASES = {
    "v1.0": ["feat: first release"],
    "v1.1": [
        "feat: export to CSV",
        "fix: keep empty rows",
        "chore: bump the linter",
        "docs: explain filters",
        "fix: round totals",
    ],
    "v1.2": [
        "feat: dark mode",
        "feat: rename --out\n\nBREAKING: it was --output.",
        "chore: tidy",
        "fix: sort dates",
        "perf: cache fonts",
    ],
    "v1.3": [
        "fix: quote commas",
        "feat: import from ODS",
        "chore: sort imports",
        "docs: add a tutorial",
        "fix: close files",
    ],
}


class Commit(TypedDict):
    subject: str
    body: str


class Repository:
    def __init__(self, path: Path) -> None:
        self.path = path

    def git(self, *arguments: str, input: str | None = None) -> str:
        return subprocess.run(
            ["git", "-C", self.path, *arguments], input=input, capture_output=True, text=True, check=True
        ).stdout


@provide
def repository(config: Config) -> Repository:
    made = Repository(config.root / ".quiesce" / "history.git")
    if not made.path.exists():
        made.path.mkdir(parents=True)
        made.git("init", "--bare")
        commit = "commit refs/heads/main\ncommitter Example <example@example.invalid> 0 +0000\ndata {}\n{}\n".format
        releases = [
            "".join(commit(len(message), message) for message in messages)
            + f"reset refs/tags/{tag}\nfrom refs/heads/main\n"
            for tag, messages in RELEASES.items()
        ]
        made.git("fast-import", input="".join(releases))
    return made


@tool(effect="none")
def list_commits(since: str, until: str, repository: Repository) -> list[str]:
    """The hashes of the commits after one tag and up to another, oldest first."""
    return repository.git("rev-list", "--reverse", "--end-of-options", f"{since}..{until}").split()


@tool(effect="none")
def read_commit(hash: str, repository: Repository) -> Commit:
    """A commit's message."""
    subject, _, body = repository.git("log", "-1", "--format=%B", "--end-of-options", hash).partition("\n")
    return Commit(subject=subject, body=body.strip())


@tool
def publish(version: str, notes: str, config: Config) -> None:
    """Publish the notes of a release."""
    with (config.root / "RELEASES.md").open("a") as releases:
        releases.write(notes + "\n\n")
