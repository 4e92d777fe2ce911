"""Stands in for a model, so that the example needs no key."""

import json

from quiesce.contracts.model import Request

REPLIES = {
    "Plan": {"steps": ["lower the case", "join the words with hyphens"]},
    "Write Python": {"source": "def slug(title): return '-'.join(title.lower().split())"},
    "Write a test": {"source": "assert slug('Hello World') == 'hello-world'"},
    "Review": {"approved": True},
}


def reply(request: Request) -> str:
    return next(json.dumps(value) for start, value in REPLIES.items() if request.instructions.startswith(start))
