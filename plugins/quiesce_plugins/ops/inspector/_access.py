"""What one request's member may see. Every route is given one, and asks it about all that it shows or changes."""

import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager, suppress

import msgspec
from starlette.exceptions import HTTPException

from quiesce import Event, InvalidInput, Kernel, Trigger, admin
from quiesce.admin import DeadLetter, SessionStatus
from quiesce.console import Member
from quiesce.contracts.control import Question
from quiesce.contracts.names import agent_handler

from ._actions import Action, recording
from .watching import Deployment, target_of

_FIELD = re.compile(r"\{[^{}]*\}")


class Access:
    def __init__(self, deployment: Deployment, member: Member, headers: Mapping[str, str] | None = None) -> None:
        self.member = member
        self.scopes = None if member.scopes == "all" else frozenset(member.scopes)
        self.headers = headers  # of the request's trace
        self._deployment = deployment
        self._kernel = deployment.kernel

    @property
    def sees_all(self) -> bool:
        return self.scopes is None

    def sees(self, scope: str | None) -> bool:
        return self.scopes is None or scope in self.scopes

    # Workers

    async def worker_count(self) -> int | None:
        """A scoped member learns only that none is running."""
        count = len(await admin.workers(self._kernel))
        return count if self.sees_all or not count else None

    async def handlers(self, *, running: bool = False) -> list[str]:
        """An agent or a handler may be named after another scope, and have its instructions and tools."""
        found = await admin.handlers(self._kernel, running=running)
        if self.scopes is None:
            return found
        await self._deployment.catalogue.keep_up()
        known = self._deployment.activity.handlers_of(self.scopes)
        known.update(map(agent_handler, ("default", *self.member.agents)))
        return [name for name in found if name in known]

    # Sessions

    async def sees_session(self, session: str) -> bool:
        return self.sees_all or self.sees((await admin.session_status(self._kernel, session)).scope)

    async def require_session(self, session: str) -> None:
        """Another scope's session is refused in the same words as one that does not exist."""
        if not await self.sees_session(session):
            raise HTTPException(404, f'there is no session "{session}"')

    async def status(self, session: str) -> SessionStatus:
        """Another scope's message may head the inbox, until a worker refuses it."""
        return await self.own_part(await admin.session_status(self._kernel, session))

    async def own_part(self, status: SessionStatus) -> SessionStatus:
        if self.sees_all or not status.turn or await admin.unfinished_turns(self._kernel, status.name, limit=1):
            return status
        return msgspec.structs.replace(status, event=None, turn=None, handler=None)

    # What waits for a person

    async def questions(self, *, newest: bool = False) -> list[Question]:
        found = await self._deployment.questions.get(newest=newest)
        if self.sees_all:
            return found
        return [await self._with_own_origin(each) for each in found if self.sees(each.scope)]

    async def _with_own_origin(self, question: Question) -> Question:
        """A turn with no scope can send to any scope's session, and its own event may be about them all."""
        if question.origin == question.session or await self.sees_session(question.origin):
            return question
        return msgspec.structs.replace(question, origin=question.session, call=None)

    async def dead_letters(self, *, newest: bool = False) -> list[DeadLetter]:
        found = await self._deployment.dead.get(newest=newest)
        if self.sees_all:
            return found
        scopes = await scopes_of(self._kernel, found)
        return [letter for letter, scope in zip(found, scopes, strict=True) if self.sees(scope)]

    async def scope_of_letter(self, letter: DeadLetter) -> str | None:
        """Another scope's is refused in the same words as one that does not exist."""
        [scope] = await scopes_of(self._kernel, [letter])
        if not self.sees(scope):
            raise InvalidInput(f'there is no dead letter "{letter.id}"')
        return scope

    # Events

    def sees_event(self, event: Event, triggers: Iterable[Trigger]) -> bool:
        """If one of the scopes emitted it or has handled it, or a trigger sends it to one."""
        if self.sees(event.scope) or any(self.sees_route(trigger, event) for trigger in triggers):
            return True
        handled_in = self._deployment.activity.sessions_of(event)
        return any(self._deployment.catalogue.is_within(session, self.scopes) for session in handled_in)

    def sees_route(self, trigger: Trigger, event: Event) -> bool:
        """A trigger's filters may be all that tells one scope's events from another's, unless the event names it."""
        target = target_of(trigger)
        template = target.scope or ""
        is_certain = target is trigger or ("{" in template and event.scope is None)
        if template and is_certain and trigger.matches(event.subject):
            with suppress(InvalidInput):
                return self.sees(event.render(template))
        return self.sees_all

    def sees_trigger(self, trigger: Trigger) -> bool:
        """If it can send an event to one of the scopes. The config of one that cannot may name another."""
        if self.scopes is None:
            return True
        template = target_of(trigger).scope or ""
        for place, token in enumerate(trigger.subject.split(".")):
            if token not in ("*", ">"):
                template = template.replace(f"{{tokens.{place}}}", token)
        pattern = ".*".join(map(re.escape, _FIELD.split(template)))
        return any(re.fullmatch(pattern, scope, re.DOTALL) for scope in self.scopes)

    # Actions

    def acting(
        self, action: str, scope: str | None, session: str | None, target: str | None = None
    ) -> AbstractAsyncContextManager[Action]:
        """Take the action inside this block, which is entered only once it is on record."""
        record = Action(self._kernel.clock(), self.member.name, self.member.role, action, scope, session, target)
        return recording(self._kernel, record)


async def scopes_of(kernel: Kernel, letters: list[DeadLetter]) -> list[str | None]:
    """A message that names no scope has its session's. One that names another than its session's stays its sender's."""
    sessions = {letter.session for letter in letters if letter.session and letter.scope is None}
    known = {status.name: status.scope for status, _ in await admin.glance(kernel, list(sessions))}
    return [letter.scope or (known[letter.session] if letter.session else letter.event.scope) for letter in letters]
