"""Two tools over the Python reference that every install has."""

import re
from pydoc_data.topics import topics
from typing import TypedDict

from quiesce import CallError, tool


class Hit(TypedDict):
    page: str
    matches: int


@tool(effect="none")
async def search(query: str, limit: int = 5) -> list[Hit]:
    """Find the pages of the Python reference that mention the query's words most."""
    words = re.findall(r"\w+", query.lower())
    hits = [Hit(page=page, matches=sum(map(text.lower().count, words))) for page, text in topics.items()]
    return sorted(hits, key=lambda hit: -hit["matches"])[:limit]


@tool(effect="none")
async def read(page: str) -> str:
    """Read one page of the Python reference."""
    if page not in topics:
        raise CallError(f'there is no page "{page}"')
    return topics[page]
