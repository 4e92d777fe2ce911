"""Tools for the files of one workspace. They are plain functions, so each runs in a thread."""

import io
import time
from itertools import islice
from typing import Annotated, Any, cast

import msgspec

from quiesce import CallError, Config, Turn, tool
from quiesce.shared.documents import document, document_type

from ._documents import for_a_model
from ._settings import Files
from ._workspace import Workspace, refusal

Count = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
_LOCAL = {"local": True}
_GREP_SECONDS = 20.0
_LONGEST_LINE = 500


class Paths(msgspec.Struct):
    paths: list[str]
    more: bool


class Match(msgspec.Struct):
    path: str
    line: int
    text: str


class Matches(msgspec.Struct):
    matches: list[Match]
    more: bool


def file_tools(settings: Files, config: Config) -> list[Any]:
    workspace = Workspace(settings.root, config)

    @tool(effect="none", meta=_LOCAL)
    def read_file(turn: Turn, path: str, start: Count = 1, lines: Count | None = None) -> str:
        """Read a text file in the workspace, or some lines of it from the line `start`. It also shows you a PDF."""
        media_type = document_type(path)
        if media_type:
            return cast(str, for_a_model(turn, document(workspace.read_bytes(path), media_type, path)))
        return "".join(islice(_lines(workspace.read(path)), start - 1, lines and start - 1 + lines))

    @tool(effect="idempotent", meta=_LOCAL)
    def write_file(path: str, text: str) -> str:
        """Create or replace a text file in the workspace, and its folders."""
        with workspace.locked():
            workspace.write(path, text)
        return f"wrote {path}"

    @tool(effect="once", meta=_LOCAL)
    def edit_file(path: str, old: Annotated[str, msgspec.Meta(min_length=1)], new: str, every: bool = False) -> str:
        """Replace exact text in a file. `old` must occur once, unless `every` is set."""
        with workspace.locked():
            text = workspace.read(path)
            if old not in text and "\r\n" in text:
                old, new = (each.replace("\r\n", "\n").replace("\n", "\r\n") for each in (old, new))
            count = text.count(old)
            if not count:
                raise refusal(f'"{path}" does not hold that text. It may have changed: read it again.', "conflict")
            if count > 1 and not every:
                raise refusal(f'"{path}" holds that text {count} times: give more of it, or set every')
            workspace.write(path, text.replace(old, new))
        return f"replaced {count} in {path}"

    @tool(effect="none", meta=_LOCAL)
    def glob(pattern: str = "**", limit: Count = 500) -> Paths:
        """List the workspace's files that match a pattern, such as src/**/*.{py,md}."""
        found = list(islice(workspace.find(pattern), limit + 1))
        return Paths(found[:limit], len(found) > limit)

    @tool(effect="none", meta=_LOCAL)
    def grep(pattern: str, files: str = "**", limit: Count = 100) -> Matches:
        """Find the lines that match a regular expression, in the text files that match the pattern `files`."""
        import regex  # unlike re, it can be given a time limit

        found = list[Match]()
        deadline = time.monotonic() + _GREP_SECONDS
        try:
            search = regex.compile(pattern).search
            for path in workspace.find(files):
                for number, line in enumerate(_lines(_text_or_nothing(workspace, path)), 1):
                    left = deadline - time.monotonic()
                    if left <= 0:
                        raise TimeoutError
                    line = line.rstrip("\r\n")
                    if search(line, timeout=left, concurrent=True):
                        if len(found) == limit:
                            return Matches(found, True)
                        found.append(Match(path, number, line[:_LONGEST_LINE]))
        except regex.error as error:
            raise refusal(f"the pattern is not a regular expression: {error}") from None
        except TimeoutError:
            raise refusal(f"the search took over {_GREP_SECONDS:g} s: narrow the pattern or the files") from None
        return Matches(found, False)

    return [read_file, glob, grep, *([write_file, edit_file] if settings.write else [])]


def _lines(text: str) -> io.StringIO:
    return io.StringIO(text, newline="")


def _text_or_nothing(workspace: Workspace, path: str) -> str:
    try:
        return "" if "\0" in (text := workspace.read(path)) else text
    except CallError:
        return ""
