"""What a session has said and spent."""

from quiesce import Kernel, TurnRecord, Update
from quiesce.contracts.marking import unmark
from quiesce.contracts.names import agent_of
from quiesce.contracts.usage import COST, INPUT_TOKENS, TOKENS
from quiesce.shared.conversation import logged_message
from quiesce.shared.terminal import Screen

_SHOWN = 20  # turns, on attaching


class Conversation:
    def __init__(self, kernel: Kernel, session: str, screen: Screen) -> None:
        self.session = session
        self.agent = "default"
        self.said: list[str] = []
        self._kernel = kernel
        self._screen = screen
        self._position = 0
        self._watched: set[str] = set()
        self._context = self._tokens = self._cost = 0.0
        self._unpriced = False

    def watch(self, update: Update) -> None:
        self._watched.add(update.turn)
        self._screen(update)

    async def catch_up(self) -> None:
        """Count the turns that have ended since the last look, and show those that were not watched."""
        turns = await self._kernel.history(self.session, after=self._position)
        if len(turns) > _SHOWN:
            self._screen.line(f"{len(turns) - _SHOWN} earlier turns: quiesce log {self.session}", "dim")
        for turn in turns:
            self._count(turn)
        for turn in turns[-_SHOWN:]:
            if turn.id not in self._watched:
                self._show(turn)

    def totals(self) -> str:
        cost = f"${self._cost:.4f}"
        if self._unpriced:
            cost = f"at least {cost}" if self._cost else "no price known"
        return f" context {self._context:,.0f} tokens | used {self._tokens:,.0f} | {cost}"

    def _count(self, turn: TurnRecord) -> None:
        self._position = turn.position
        agent = agent_of(turn.handler)
        if agent:
            self.agent = agent
        if turn.event.subject == "message" and isinstance(turn.event.data, str):
            self.said.append(turn.event.data)
        for usage in turn.usage:
            self._cost += usage.amounts.get(COST, 0)
            if INPUT_TOKENS in usage.amounts:
                self._context = sum(usage.amounts.get(name, 0) for name in TOKENS)
                self._tokens += self._context
                self._unpriced |= COST not in usage.amounts

    def _show(self, turn: TurnRecord) -> None:
        for entry in turn.log:
            message = logged_message(entry)
            if message and message.text and message.role == "user":
                self._screen.line(f"> {unmark(message.text)}", "bold")
            elif message and message.text:
                self._screen.markdown(message.text)
            for call in message.calls if message else ():
                self._screen.brief(f"[{call.name}]", "cyan")
        self._screen.line(turn.error or "", "red")
