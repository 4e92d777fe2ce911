"""`check_plugin`."""

import asyncio
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from quiesce import Config, Event, InvalidInput
from quiesce.contracts.model import Request

from ._outsiders import World
from ._project import Project
from ._report import Report, Unreached, check_project

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_DRAWN = 100  # events of a strategy


def check_plugin(
    plugin: Any,
    events: "Sequence[Event] | SearchStrategy[Event] | None" = None,
    invariant: Callable[[World], Any] | None = None,
    *,
    workers: int = 1,
    fakes: Mapping[type, Callable[[], Any]] | None = None,
    sometimes: Mapping[str, Callable[[World], Any]] | None = None,
    allow: Collection[str] = (),
    answers: Mapping[str, Sequence[Any]] | None = None,
    stand_in: Collection[str] = (),
    model: Callable[[Request, Random], Any] | None = None,
    upgrade: Any = None,
    config: Config | Mapping[str, Any] | None = None,
    examples: int = 100,
    seed: int = 0,
    rerun: str | None = None,
) -> Report:
    """Search for a story in which something goes wrong, and raise `Violation` with it. Call it from a plain `def`.

    `plugin` is a plugin, a list of them, or a project: its `quiesce.toml` or the folder that holds that.
    `invariant(world)` asserts, after each step. Each of `sometimes` must be true in some story. Both may be async.
    `fakes` make the services of each story. `allow` has texts by which to know the dead letters that are meant.
    `answers` has values for the keys that turns wait for, by pattern. Tools that `stand_in` names do not run.
    `model(request, random)` answers for every model. `upgrade` is the next version of `plugin`.
    It warns with `Unreached` of what no story reached, and of tools that raised a `KeyError` or its like.
    """
    __tracebackhide__ = True
    _check_arguments(fakes or {}, sometimes or {}, answers or {})
    loaded, plugins = _version(plugin, config)
    project = Project(
        config=loaded,
        plugins=plugins,
        events=_listed(events),
        workers=workers,
        invariant=invariant,
        sometimes=sometimes or {},
        allow=_texts(allow),
        answers=answers or {},
        fakes=fakes or {},
        stand_in=_texts(stand_in),
        model=model,
        upgrade=None if upgrade is None else _version(upgrade, config),
    )
    report = check_project(
        project,
        seed=seed,
        go_on=lambda so_far: so_far.stories < examples,
        rerun=rerun,
        how_to_rerun=lambda story: f'pass rerun="{story}" to check_plugin',
    )
    if report.gaps or report.slips:
        warnings.warn(str(report), Unreached, stacklevel=2)
    return report


def _check_arguments(fakes: Any, sometimes: Any, answers: Any) -> None:
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise InvalidInput("check_plugin runs an event loop of its own: call it from a plain `def` test")
    for name, given, example in (
        ("fakes", fakes, "{Payments: FakePayments}, with what makes a new fake for each story"),
        ("sometimes", sometimes, '{"a refund is made": lambda world: ...}'),
    ):
        if not (isinstance(given, Mapping) and all(map(callable, given.values()))):
            raise InvalidInput(f"{name} must be like {example}")
    if not (isinstance(answers, Mapping) and all(isinstance(each, list | tuple) and each for each in answers.values())):
        raise InvalidInput('answers must be like {"signed/*": [True, False]}, with a list of values for each pattern')


def _texts(given: Collection[str]) -> Collection[str]:
    """A bare text would count as its letters, and allow nearly anything."""
    return [given] if isinstance(given, str) else given


def _version(plugin: Any, config: Config | Mapping[str, Any] | None) -> tuple[Config, list[Any]]:
    """What is in `config` replaces the sections of a project's own."""
    given = config if isinstance(config, Config) else Config(config)
    if isinstance(plugin, list | tuple):
        return given, list(plugin)
    if isinstance(plugin, str | os.PathLike):
        for file in (Path(plugin), Path(plugin) / "quiesce.toml"):
            if file.suffix == ".toml" and (file.is_file() or file == Path(plugin)):
                own = Config.load(file)
                return Config({**own.data, **given.data}, path=own.path), []
    return given, [plugin]


def _listed(events: Any) -> Sequence[Event] | None:
    if events is None:
        return None
    if isinstance(events, Event):
        return [events]
    if isinstance(events, Iterable):
        listed = list(events)
        for each in listed:
            if not isinstance(each, Event):
                raise InvalidInput(f"events must be like [Event(subject, data)], and one is {each!r:.80}")
        return listed
    from hypothesis import HealthCheck, Phase, given, settings

    drawn = []

    @settings(
        max_examples=_DRAWN,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(events)
    def draw(event: Event) -> None:
        drawn.append(event)

    draw()
    return drawn
