"""A user's project as the simulator runs it: with no network, no real model and no real ledger."""

import inspect
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

from quiesce import Config, Event, InvalidInput, PluginError, Tool, Trigger
from quiesce.contracts.names import agent_handler, agents_among
from quiesce.lowlevel import dump_json, is_quiesce_file
from quiesce.shared.sections import agent_sections, filled_in

from ._application import Application, Feature, action
from ._calls import Calls
from ._guessing import Clues, Trial, clues_for, guess_events, own_functions, samples_for, subject_heard
from ._inside import brought_in, installed_plugins, provided_contracts, sections_of
from ._isolated import refuse_what_cannot_cross
from ._mishaps import Mishaps
from ._outsiders import Check, Deploys, Events, Expectations, Keys, own_sources
from ._people import Approvers, Schedules, Talkers, may_be_cancelled
from ._plans import Outcome, Plan, Step
from ._reach import Tracer
from ._samples import Samples
from ._seal import sealed, unopened_service
from ._simulated_models import Answerer, Models
from ._stories import Stories
from ._story import LEASE
from ._trouble import Crashes, Time

# They listen, connect, watch files, run programs or download. The simulator rings the schedules itself.
_LEFT_OUT = (
    "ag-ui", "ai-sdk", "anthropic", "audit", "brokers", "chat-http", "cluster", "compiler", "compose", "health",
    "inspector", "knowledge", "mcp", "memory", "openai", "otel", "providers", "schedules", "search", "watch",
    "watchdog", "webhooks",
)  # fmt: skip
_NEVER_RUN = "everyday"  # the plugin of the tools for files, the shell and the web
_BUNDLED = "quiesce_plugins."


@dataclass
class Project:
    """With `runs_effects` off, the project's own services are not opened, and no tool with an effect runs."""

    config: Config
    plugins: Sequence[Any] = ()
    events: Sequence[Event] | None = None  # None has them guessed
    workers: int = 1
    invariant: Check | None = None
    sometimes: Mapping[str, Check] = field(default_factory=dict)
    allow: Collection[str] = ()
    answers: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    fakes: Mapping[type, Callable[[], Any]] = field(default_factory=dict)
    stand_in: Collection[str] = ()
    model: Answerer | None = None
    upgrade: tuple[Config, Sequence[Any]] | None = None
    runs_effects: bool = True


class _Survey(Feature):
    """Looks at what a worker has mounted."""

    def __init__(self, isolated: Sequence[str]) -> None:
        self.refusals: list[PluginError] = []
        self._isolated = isolated

    async def begin(self) -> None:
        kernel = next(iter(self.story.workers.values())).kernel
        for name in self._isolated:
            try:
                refuse_what_cannot_cross(kernel, name)
            except PluginError as error:
                self.refusals.append(error)
        bundled = {name for name, module in installed_plugins().items() if module.startswith(_BUNDLED)}
        application = self.story.application
        own = {source.name for source in own_sources(application.config, application.plugins)} - bundled
        mounts = kernel.mounts
        self.functions = own_functions(kernel, own.__contains__)
        self.tools = [each.name for each in mounts.all if each.plugin in own and isinstance(each.service, Tool)]
        self.handlers = [each.name for each in mounts.all if each.plugin in own and each.name in mounts.handlers]
        self.handlers = [*dict.fromkeys([*self.handlers, *map(agent_handler, agent_sections(application.config))])]
        self.agents = agents_among(mounts.handlers)
        self.all_triggers = [each.service for each in mounts.all if isinstance(each.service, Trigger)]
        self.triggers: list[Trigger] = [
            each.service
            for each in mounts.all
            if isinstance(each.service, Trigger) and (each.plugin in own or each.plugin == "triggers")
        ]


class _Trial(Feature):
    """Sends one event, and lets whatever comes of it pass."""

    def __init__(self, event: Event) -> None:
        self.errors: list[str] = []
        self._event = event

    @action(1)
    async def try_out(self, chance: Random, target: str) -> None:
        await self.story.kernel.emit(self._event.subject, self._event.data, headers=self._event.headers)

    def excuses(self, session: str | None, error: str) -> bool:
        self.errors.append(error)
        return True


class SimulatedProject:
    def __init__(self, project: Project) -> None:
        if not (isinstance(project.workers, int) and project.workers >= 1):
            raise InvalidInput(f"workers must be 1 or more, not {project.workers!r}")
        # No other process can follow virtual time.
        config, isolated = brought_in(project.config)
        self.isolated = [source.name for source in isolated]
        project = replace(project, config=config, plugins=[*project.plugins, *isolated])
        if project.upgrade:
            config, isolated = brought_in(project.upgrade[0])
            project.upgrade = config, [*project.upgrade[1], *isolated]
        self.project = project
        self.left_out = [name for name in _LEFT_OUT if name != "schedules" and _is_configured(name, project.config)]
        self.unguessed: dict[str, str] = {}  # subjects, each with the error that the guesses met
        self.unheard: list[str] = []  # the subjects of sources
        self._source_subjects: list[str] = [each.get("subject", "") for each in _entries(project.config, "sources")]
        self._samples = Samples()
        self._events: Sequence[Event] = ()
        self._agents: Sequence[str] = ()
        self._unopened: dict[type, Any] = {}
        self._files: list[Path] = []
        self.survey = _Survey(self.isolated)

    def prepare(self) -> Outcome:
        """Load the project once, to learn what it has. The outcome says if even that has failed."""
        project = self.project
        outcome = self._play_with(self.survey, ())
        if outcome.failure:
            return outcome
        if self.survey.refusals:
            raise self.survey.refusals[0]
        functions = [function for marked in self.survey.functions.values() for function in marked]
        self._files = [file for function in functions for file in _files_of(function)]
        conditions = repr([project.config.data.get(name) for name in ("permissions", "triggers")])
        self._samples = samples_for(functions, conditions)
        for subject in self._source_subjects:
            if not any(subject_heard(trigger, subject) for trigger in self.survey.all_triggers):
                self.unheard.append(subject)
        if project.events is None:
            self._guess()
        else:
            self._events = project.events
        return outcome

    def _guess(self) -> None:
        scheduled = [each.get("subject", "") for each in _entries(self.project.config, "schedules")]
        clues: list[Clues] = [
            clues_for(trigger, self.survey.functions, self._source_subjects)
            for trigger in self.survey.triggers
            if not any(map(trigger.matches, [*scheduled, "jobs.finished", "approvals.requested"]))
        ]
        self._events, self.unguessed = guess_events(clues, self._samples, self._try_out)
        woken = dump_json(self.survey.triggers).decode()
        if agent_sections(self.project.config) or not self.survey.triggers:
            self._agents = [name for name in self.survey.agents if f'"{agent_handler(name)}"' not in woken]

    def _try_out(self, event: Event) -> Trial:
        trial = _Trial(event)
        outcome = self._play_with(trial, (Step("try_out", 0),))
        handlers = {what[1] for what in outcome.reached if what[0] == "handler"}
        return Trial(next(iter(trial.errors), None), handlers)

    def _play_with(self, feature: Feature, steps: tuple[Step, ...]) -> Outcome:
        return Stories(lambda seed: self._build(feature), (0, 0)).play(Plan(0, steps))

    @property
    def has_something_to_do(self) -> bool:
        return bool(self._events or self._agents or self.project.config.data.get("schedules"))

    def stories(self, *, traced: bool) -> Stories:
        if traced:
            return Stories(lambda seed: self._build(), (2, 10), Tracer(self._is_own_file).tracing)
        return Stories(lambda seed: self._build(), (2, 10))

    def _is_own_file(self, name: str) -> bool:
        file = Path(name)
        if any(file == each or file.is_relative_to(each) for each in self._files):
            return True
        config = self.project.config
        is_test = file.name.startswith(("test_", "conftest"))
        is_library = "site-packages" in file.parts or file.is_relative_to(sysconfig.get_path("stdlib"))
        in_project = bool(config.path) and file.is_relative_to(config.root) and file.suffix == ".py"
        return in_project and not (is_test or is_library or is_quiesce_file(name) or _BUNDLED[:-1] in file.parts)

    def _build(self, only: Feature | None = None) -> Application:
        project = self.project
        models = Models(project.model, self._samples)
        upgrade = None
        if project.upgrade:
            upgrade = _offline(project.upgrade[0], models), project.upgrade[1]
        features: list[Feature] = [
            Mishaps({**project.fakes, **self._unopened_services()}),
            Calls(self._stands_in, self._samples, is_lenient=not project.runs_effects),
            Keys(project.answers),
            Approvers(0.7),
            Schedules(_entries(project.config, "schedules")),
            models,
        ]
        if only:
            features.insert(0, only)
        else:
            features += [Events(self._events, may_be_cancelled), Talkers(self._agents), Time(), Crashes()]
            features += [Deploys(upgrade), Expectations(project.invariant, project.sometimes, project.allow)]
        writable = [Path(tempfile.gettempdir())] if project.runs_effects else []
        return Application(
            _offline(project.config, models), project.plugins, features, project.workers, 0, False, writable
        )

    def _unopened_services(self) -> dict[type, Any]:
        """But for those that describe the project to quiesce itself, such as an agent or a collection."""
        if not self.project.runs_effects and not self._unopened:
            with sealed([], lambda tried: None):
                contracts = provided_contracts(own_sources(self.project.config, self.project.plugins))
            self._unopened = dict(unopened_service(each) for each in contracts if not each.startswith("quiesce"))
        return self._unopened

    def _stands_in(self, tool: Tool, plugin: str) -> bool:
        if plugin == _NEVER_RUN or any(fnmatchcase(tool.name, pattern) for pattern in self.project.stand_in):
            return True
        is_bundled = installed_plugins().get(plugin, "").startswith(_BUNDLED)
        return tool.effect != "none" and not (self.project.runs_effects or is_bundled)

    @contextmanager
    def importable(self) -> Iterator[None]:
        """A worker that dies takes its plugins' folders off the path, and the other workers share that path."""
        sources = own_sources(self.project.config, self.project.plugins)
        added = {str(source.path.parent) for source in sources if source.path} - set(sys.path)
        sys.path += sorted(added)
        try:
            yield
        finally:
            sys.path[:] = [folder for folder in sys.path if folder not in added]


def _files_of(function: Any) -> list[Path]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return [Path(code.co_filename)] if code else []


@cache
def _sections(plugin: str) -> list[str]:
    return sections_of(plugin) if plugin in installed_plugins() else []


def _is_configured(plugin: str, config: Config) -> bool:
    return plugin in config.data.get("plugin", {}) or any(name in config.data for name in _sections(plugin))


def _offline(config: Config, models: Models) -> Config:
    dropped = {section for plugin in _LEFT_OUT for section in _sections(plugin)}
    data = {key: value for key, value in config.data.items() if key not in dropped}
    disabled = data.get("disabled", [])
    data["url"] = "memory://"
    data["disabled"] = [*disabled, *_LEFT_OUT]
    # A story may kill more workers on one turn than a deployment would bear, and that is no fault of the project.
    data["worker"] = {"backoff": 0.1, **data.get("worker", {}), "lease": LEASE, "max_deaths": 20}
    if "models" not in disabled and "scripted" not in disabled:
        data["models"] = models.sections(data.get("models", {}))
    return Config(data, path=config.path)


def _entries(config: Config, section: str) -> Any:
    return filled_in(config, config.data.get(section, []))
