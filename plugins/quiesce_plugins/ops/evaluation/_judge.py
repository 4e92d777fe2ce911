"""A model as judge."""

import re

import msgspec

from quiesce import Event, Turn, handler
from quiesce.contracts.evaluation import Score
from quiesce.contracts.marking import NOTICE, mark
from quiesce.contracts.messages import Message, Text
from quiesce.contracts.model import Reply, Request
from quiesce.contracts.names import model_call
from quiesce.shared.transcripts import performed

JUDGE = "evaluation.judge"
_LONGEST_RESULT = 4000
_INSTRUCTIONS = """You grade what an assistant did in a conversation, by one requirement and nothing else.
Give your reason in a sentence or two. Then end with a line that holds only PASS or FAIL."""
_VERDICT = re.compile(r"(?:\b(PASS|FAIL)|(?i:(?:^|\n|:)\W*(pass|fail)))\W*\Z")


class Question(msgspec.Struct):
    model: str
    requirement: str
    messages: list[Message]


@handler(name=JUDGE)
async def judge(turn: Turn, event: Event) -> Score:
    question = event.data_as(Question)
    prompt = f"{mark(_as_text(question.messages))}{NOTICE}\n\nThe requirement: {question.requirement}"
    request = Request([Message("user", [Text(prompt)])], _INSTRUCTIONS, isolated=True)
    text = (await turn.call(model_call(question.model), {"request": request}, key="judge", type=Reply)).message.text
    verdict = _VERDICT.search(text)
    if not verdict:
        return Score(False, f"it ended with neither PASS nor FAIL: {text[-200:]!r}")
    return Score((verdict[1] or verdict[2]).upper() == "PASS", " ".join(text[: verdict.start()].split()))


def _as_text(messages: list[Message]) -> str:
    calls = performed(messages)
    lines = []
    for at, message in enumerate(messages):
        lines += [f"{message.role}: {message.text}"] if message.text else []
        for call in (call for call in calls if call.at == at):
            lines.append(f"assistant calls {call.name}: {msgspec.json.encode(call.arguments).decode()}")
            lines.append(f"{'error' if call.failed else 'result'}: {call.text[:_LONGEST_RESULT]}")
    return "\n".join(lines)
