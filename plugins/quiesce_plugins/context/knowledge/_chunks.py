"""Cutting a text into passages that an embedder can read whole, each with its lines and its headings."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_SIZE = 900  # characters: about the 256 tokens of the default embedder
_HEADING = re.compile(r" {0,3}(#{1,6})\s+(.*)")
_UNDERLINE = re.compile(r" {0,3}(={3,}|-{3,})\s*")
_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})")
_PIECE = re.compile(rf".{{1,{_SIZE}}}(?:\s|$)|.{{{_SIZE}}}")


class Chunk(NamedTuple):
    first: int
    last: int
    headings: str
    text: str


def chunks(text: str, *, markdown: bool) -> list[Chunk]:
    found: list[Chunk] = []
    lines = text.split("\n")
    for headings, start, end in _sections(lines) if markdown else [("", 0, len(lines))]:
        passage: list[tuple[int, str]] = []
        for paragraph in _paragraphs(lines, start, end):
            # A paragraph stays whole if it fits in a passage, and a heading never stands alone.
            for part in [paragraph] if _length(paragraph) <= _SIZE else [[line] for line in paragraph]:
                if _length(passage) + _length(part) > _SIZE and _length(passage) > _SIZE // 8:
                    found.append(_chunk(headings, passage))
                    passage = []
                passage += part
        if passage:
            found.append(_chunk(headings, passage))
    return found


def _length(lines: list[tuple[int, str]]) -> int:
    return sum(len(line) + 1 for _, line in lines)


def _chunk(headings: str, lines: list[tuple[int, str]]) -> Chunk:
    """Blank lines are put back, so that a reader can count its way to any line."""
    before = [lines[0][0], *(number for number, _ in lines)]
    text = "".join("\n" * (number - last) + line for last, (number, line) in zip(before, lines, strict=False))
    return Chunk(lines[0][0], lines[-1][0], headings, text)


def _paragraphs(lines: list[str], start: int, end: int) -> Iterator[list[tuple[int, str]]]:
    paragraph: list[tuple[int, str]] = []
    for number, line in enumerate([*lines[start:end], ""], start + 1):
        if line.strip():
            paragraph += [(number, piece) for piece in _PIECE.findall(line.rstrip())]
        elif paragraph:
            yield paragraph
            paragraph = []


def _sections(lines: list[str]) -> Iterator[tuple[str, int, int]]:
    """Each stretch of lines under one heading, with the headings above it. One with no text joins the next."""
    trail: dict[int, str] = {}
    start = 0
    fence = ""
    has_text = False
    for at, line in enumerate(lines):
        marker = _FENCE.match(line)
        if marker:
            fence = marker[1] if not fence else "" if marker[1].startswith(fence) else fence
        if fence or marker or not (heading := _heading(lines, at)):
            has_text = has_text or bool(line.strip() and not _UNDERLINE.fullmatch(line))
            continue
        if has_text:
            yield " > ".join(trail.values()), start, at
            start = at
            has_text = False
        trail = {level: title for level, title in trail.items() if level < heading[0]} | {heading[0]: heading[1][:100]}
    yield " > ".join(trail.values()), start, len(lines)


def _heading(lines: list[str], at: int) -> tuple[int, str] | None:
    marked = _HEADING.fullmatch(lines[at])
    if marked:
        return len(marked[1]), marked[2].strip().removesuffix(" " + marked[1]).strip()
    alone = lines[at].strip() and (at == 0 or not lines[at - 1].strip())
    if alone and at + 1 < len(lines) and (underline := _UNDERLINE.fullmatch(lines[at + 1])):
        return 1 if underline[1][0] == "=" else 2, lines[at].strip()
    return None
