"""Conversations with two agents that hand over to each other, and whose tool runs a job."""

import re
from collections.abc import Mapping
from contextlib import suppress
from random import Random
from typing import Any, NamedTuple

import anyio

from quiesce import Tool, Turn, TurnRecord
from quiesce.chat import Conversations, NotFound, UserMessage
from quiesce.contracts.messages import ToolCall
from quiesce.contracts.model import Request

from .._application import action
from .._samples import Samples
from .._simulated_models import Models
from ._jobs import Job, Part, Program
from ._stopping import Stopping, unless_refused

_IDS = ("first", "second")
_SAID = re.compile(r"Please do (j\d+)")
_FRESH = 5.0  # seconds after an answer, in which no retention may remove its conversation


class _Said(NamedTuple):
    job: Job
    conversation: str
    forgotten: set[str]  # the jobs whose turns had been removed from it by then


class Talk(Part):
    needs = ("agent", "models", "scripted", "catalogue", "chat-conversations", "approvals")

    def __init__(self) -> None:
        self._models = Models(self._answer, Samples())
        self.helpers = [self._models]
        self._said: dict[str, _Said] = {}  # by job
        self._answered: dict[str, tuple[str, float]] = {}  # in which session and when, by job
        self._deleted: set[str] = set()  # jobs
        self._edited: _Said | None = None  # the next revision is of the same conversation

    def configure(self, config: dict[str, Any], chance: Random) -> None:
        config.setdefault("models", {}).update(self._models.sections({"default": {"price": {"input": 0, "output": 0}}}))
        agents = config.setdefault("agents", {})
        agents["front"] = {"tools": ["do_job"], "handoffs": ["back"]}
        agents["back"] = {"tools": ["do_job"], "handoffs": ["front"]}

    def mounts(self, program: Program) -> list[Any]:
        async def do_job(turn: Turn, args: Mapping[str, Any]) -> None:
            job = self._said[args["job"]].job
            if self.jobs.by_turn.get(turn.id) is job:  # and not when an answer is made again
                await self.jobs.perform(turn, job)

        schema = {"type": "object", "properties": {"job": {"type": "string"}}}
        return [Tool("do_job", do_job, "Does a job.", "none", input_schema=schema)]

    def _answer(self, request: Request, chance: Random) -> Any:
        asked = [id for message in request.messages for id in _SAID.findall(message.text)]
        if not asked:
            return "Yes?"
        for id in self._said[asked[-1]].forgotten.intersection(asked):
            self.story.fail("forgotten", f"the message of job {id} has been removed, and a model was still sent it")
        since = max(at for at, message in enumerate(request.messages) if _SAID.search(message.text))
        called = [call.name for message in request.messages[since:] for call in message.calls]
        transfers = [tool.name for tool in request.tools if tool.name.startswith("transfer_to")]
        if not called and transfers and chance.random() < 0.3:
            return [ToolCall("", transfers[0], {})]
        if "do_job" not in called:
            return [ToolCall("", "do_job", {"job": asked[-1]})]
        return f"Done, {chance.randrange(100)}"

    def _of(self, scope: str, id: str) -> list[Job]:
        return [said.job for said in self._said.values() if (said.job.scope, said.conversation) == (scope, id)]

    @action(5)
    async def say(self, chance: Random, target: str) -> None:
        job = self.jobs.new_job(chance)
        id = chance.choice(_IDS)
        chats = Conversations(self.story.kernel, job.scope)
        ended = {each.id for each in self._of(job.scope, id) if each.id in self.jobs.endings}
        self._said[job.id] = _Said(job, id, ended - await self._still_there(chats, id))
        self.story.tell(f'{job} is asked for in the conversation "{id}" of {job.scope}')
        turn = await chats.send(id, f"Please do {job.id}, {job.word}", agent="front")
        self.jobs.by_turn[turn] = job

    async def _still_there(self, chats: Conversations, id: str) -> set[str]:
        try:
            session = (await chats.get(id)).session
        except NotFound:
            return {job for job in self._said if job not in self._deleted}  # its session may be about to go
        turns = await self.story.kernel.history(session)
        return set(_SAID.findall(repr([(turn.event.data, turn.log) for turn in turns])))

    @action(1.5)
    async def revise(self, chance: Random, target: str) -> None:
        """Edit the last message, or have it answered again. Whatever is listed can be."""
        if not self._said:
            return
        said = self._edited or chance.choice(list(self._said.values()))
        self._edited = None
        chats = Conversations(self.story.kernel, said.job.scope)
        with suppress(NotFound):
            messages = await chats.messages(said.conversation, live=False)
            asked = [each for each in messages if isinstance(each, UserMessage)]
            if not asked or await chats.in_progress(said.conversation):
                return
            if chance.random() < 0.5:
                self.story.tell(f'the last message in "{said.conversation}" of {said.job.scope} is edited')
                await chats.edit(said.conversation, asked[-1].id, f"Never mind, {chance.randrange(100)}")
                self._edited = said
            else:
                self.story.tell(f'the last answer in "{said.conversation}" of {said.job.scope} is made again')
                await chats.regenerate(said.conversation, asked[-1].id)

    @action(1.5)
    async def delete_a_conversation(self, chance: Random, target: str) -> None:
        if not self._said:
            return
        await anyio.sleep(chance.choice([0, 0.2, 0.5]))  # by then its job may have children
        latest = list(self._said.values())[-3:]
        said = chance.choice([each for each in latest if each.job.id not in self.jobs.endings] or latest)
        self.story.tell(f'the conversation "{said.conversation}" of {said.job.scope} is deleted')
        self._deleted.update(job.id for job in self._of(said.job.scope, said.conversation))
        unfinished = [job for job in self._of(said.job.scope, said.conversation) if job.id not in self.jobs.endings]
        with unless_refused():
            await Conversations(self.story.kernel, said.job.scope).delete(said.conversation)
            stopping = self.story.feature(Stopping)
            for job in unfinished:
                if stopping:
                    stopping.note_deleted(job)

    def turn_ended(self, session: str, record: TurnRecord) -> None:
        job = self.jobs.by_turn.get(record.id)
        if job and record.status == "committed":
            self._answered[job.id] = session, record.time

    async def check(self) -> None:
        answered = self._answered
        self._answered = {}
        stopping = self.story.feature(Stopping)
        for id, (session, time) in answered.items():
            if stopping and session in stopping.deleted_sessions:
                continue
            said = self._said[id]
            is_gone = id in self._deleted or self.jobs.is_erased(said.job) or self.story.audit.removed
            if is_gone or self.story.kernel.clock() > time + _FRESH:
                continue
            try:
                await Conversations(self.story.kernel, said.job.scope).get(said.conversation)
            except NotFound:
                self.story.fail("listed", f'{said.job} has just been answered, and "{said.conversation}" is not listed')
