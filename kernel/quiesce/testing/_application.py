"""What is simulated: a config, plugins, and the features that act on them and check them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from .. import Config, TurnRecord
from ..admin import SessionStatus
from ..drivers import Driver

if TYPE_CHECKING:
    from ._story import Story

F = TypeVar("F", bound=Callable[..., Any])


def action(weight: float) -> Callable[[F], F]:
    """Mark `async def NAME(self, chance: Random, target: str)` as something that a step can do.

    It draws all that it chooses from `chance`. `target` is empty, or one that was passed to `Story.offer`.
    """

    def mark(function: F) -> F:
        vars(function)["weight"] = weight
        return function

    return mark


class Feature:
    """One kind of thing that happens in a story, with its checks. Each story gets a new one."""

    story: "Story"

    def actions(self) -> dict[str, float]:
        """Those that make sense for this application, with their weights."""
        members = {name: getattr(type(self), name) for name in dir(type(self))}
        return {name: member.weight for name, member in members.items() if hasattr(member, "weight")}

    def plugins(self, worker: str) -> list[Any]:
        """To load in a worker that is starting, beside the application's own."""
        return []

    def services(self) -> Mapping[type, Any]:
        """To inject in place of those that plugins provide."""
        return {}

    def open_store(self, opening: AbstractAsyncContextManager[Driver]) -> AbstractAsyncContextManager[Driver]:
        """Change the store that a process opens, beneath its faults and its audit."""
        return opening

    def extend(self, driver: Driver) -> Driver:
        """Give a kernel that is starting what only some drivers have."""
        return driver

    async def begin(self) -> None:
        """The workers have started."""

    def effect_started(self, session: str, turn: str, tool: str) -> None:
        """The journal now says so."""

    def turn_ended(self, session: str, record: TurnRecord) -> None:
        """Its edge has landed."""

    def excuses(self, session: str | None, error: str) -> bool:
        """Whether a dead letter with this error is to be expected."""
        return False

    async def check(self) -> None:
        """After each step. Report with `story.fail`."""

    async def help_along(self, unfinished: list[SessionStatus], *, is_last_chance: bool) -> bool:
        """The steps are over and the workers are idle. Do what the turns wait for, and say whether there was any."""
        return False

    async def finish(self) -> None:
        """No turn is left. Check the outcome, or start more turns."""

    def close(self) -> None:
        """The story is over, however it went."""


@dataclass
class Application:
    config: Config
    plugins: Sequence[Any]
    features: Sequence[Feature]
    workers: int = 1
    lag: float = 0.0  # seconds that a commit takes
    on_disk: bool = False  # the ledger is a SQLite file, in a temporary folder
    writable: Sequence[Path] | None = ()  # folders. With None the code is our own, and is not sealed in.
    is_finite: bool = False  # no timer of it sets itself again, so its story goes on until the last has rung

    def __post_init__(self) -> None:
        if "encryption" in self.config.data:  # the audit must read each commit, and a test needs no project's key
            self.config = Config({**self.config.data, "encryption": {}}, path=self.config.path)
