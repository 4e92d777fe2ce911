"""From an adapter to a plugin that mounts its agent."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, Protocol, TypedDict, get_args

import msgspec

from quiesce import Event, Handler, InvalidInput, Permanent, Plugin, Turn, convert, provide, suggest
from quiesce.contracts.agent import Answer, Hosted
from quiesce.contracts.context import AGENT, HANDED, LINEAGE, TOOLS
from quiesce.contracts.forks import FORK_OPTION
from quiesce.contracts.model import Meters
from quiesce.contracts.names import agent_handler, agent_of
from quiesce.contracts.tools import Catalogue, Curator, Offer
from quiesce.shared.prompts import delivered, prompt_of
from quiesce.shared.recent import Readings
from quiesce.shared.steps import cannot_fork_hosted

from . import _dependencies
from ._dialect import Dialect, M
from ._failures import Failures
from ._history import History, Stored
from ._overhearing import overhear_http_clients
from ._run import Run
from ._setup import Effect, Setup, service
from ._transcript import HeldTranscript, Transcript
from ._wrapping import count_imported_frameworks


class Options(TypedDict, total=False):
    """What every `durable` takes."""

    stream: bool | Literal["always"]
    effects: Mapping[str, Effect]  # by a tool's name or a pattern. Any other tool is "once".
    tools: Sequence[str]  # names or patterns of mounted tools, which the agent gets beside its own
    price: Mapping[str, float]  # as in `[models.NAME]`, for a model that has no listed price
    may_stay_silent: bool  # or else an empty answer fails the turn
    deadline: float
    retries: int


class Adapter(Protocol[M]):
    @property
    def dialect(self) -> Dialect[M]: ...

    def survey(self) -> Hosted:
        """What the agent has, as far as loading can tell. Raises `InvalidInput` for what cannot be run."""

    async def run(self, run: Run[M]) -> Any:
        """Run the agent on the prompt, `save` its conversation, and return text, or an `Answer` with JSON output."""


def host(adapter: Adapter[Any], name: str, options: Options, dependencies: tuple[str, Any]) -> Callable[..., Hosted]:
    """A provider that mounts the handlers `NAME` and `agent:NAME`, in the plugin whose module it is assigned in.

    `dependencies` are the name of the option that gives them, and its value: a type to build from the message's
    context, a function of the turn, or the thing itself.
    """
    _check(name, options)
    _dependencies.check(dependencies[1], dependencies[0])
    agent = agent_of(name) or name

    @provide
    def mount(plugin: Plugin) -> Hosted:
        count_imported_frameworks()
        overhear_http_clients()
        hosted = adapter.survey()
        effects = options.get("effects", {})
        tools = [*options.get("tools", ())]
        for problem in (*hosted.not_durable, *_unused(effects, hosted)):
            logging.getLogger("quiesce").warning('agent "%s": %s', agent, problem)
        stream = options.get("stream", True)
        holds_back = hosted.checks_output and stream != "always"
        setup = Setup(
            name=agent,
            streams=bool(stream),
            effects=effects,
            tools=tools,
            own_tools=hosted.tools,
            price=options.get("price"),
            holds_back=holds_back,
            may_stay_silent=options.get("may_stay_silent", False),
        )
        histories = Readings[Stored]()
        is_new = True

        async def run(turn: Turn, event: Event) -> Answer:
            nonlocal is_new
            if is_new and (meters := service(turn, Meters)):
                meters.forget(agent)  # it may now have a price, or another model
            is_new = False
            return await _run_turn(adapter, setup, histories, dependencies[1], turn, event)

        for handler in {name, agent_handler(agent)}:
            plugin.mount(Handler(handler, run, deadline=options.get("deadline"), retries=options.get("retries")))
        return msgspec.structs.replace(hosted, name=agent)

    made: Any = mount
    made.__name__ = f"durable-{agent}"
    made.__module__ = None
    made.start = made  # so that it is a plugin by itself too, as in Kernel(plugins=[...])
    return mount


def _check(name: str, options: Options) -> None:
    if not (isinstance(name, str) and name.strip()):
        raise InvalidInput('durable() needs a name for the agent, as in durable(agent, name="support")')
    for key in options.keys() - Options.__annotations__:
        raise InvalidInput(f'durable() has no option "{key}".{suggest(key, Options.__annotations__)}')
    if options.get("stream", True) not in (True, False, "always"):
        raise InvalidInput('stream= takes True, False or "always"')
    tools = options.get("tools", ())
    if isinstance(tools, str) or not all(isinstance(each, str) for each in tools):
        raise InvalidInput('tools= takes a list of the names of mounted tools, such as ["compose"]')
    effects = options.get("effects", {})
    if not isinstance(effects, Mapping):
        raise InvalidInput('effects= takes a mapping, such as {"find_*": "none"}')
    for pattern, effect in effects.items():
        if not isinstance(pattern, str) or effect not in get_args(Effect):
            raise InvalidInput(f'effects= has {pattern!r}: {effect!r}. Give a name "none", "idempotent" or "once".')
    if "price" in options:
        try:
            convert(options["price"], _Price)
        except InvalidInput as error:
            raise InvalidInput(f'price= takes dollars for a million "input" and "output" tokens: {error}') from None


class _Price(msgspec.Struct, forbid_unknown_fields=True):
    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None


def _unused(effects: Collection[str], hosted: Hosted) -> list[str]:
    unused = [pattern for pattern in effects if not any(fnmatchcase(name, pattern) for name in hosted.tools)]
    hints = {pattern: suggest(pattern, hosted.tools) for pattern in unused}
    return [
        f'effects= names "{pattern}", which is none of its tools.{hint}'
        for pattern, hint in hints.items()
        if hint or not hosted.has_more_tools
    ]


async def _run_turn(
    adapter: Adapter[M], setup: Setup, histories: Readings[Stored], source: Any, turn: Turn, event: Event
) -> Answer:
    if FORK_OPTION in turn.options:
        raise Permanent(cannot_fork_hosted(turn.handler))
    prompt, revision = prompt_of(turn, event)
    transcript = HeldTranscript(turn) if setup.holds_back else Transcript(turn)
    failures = Failures()
    history = History(adapter.dialect, turn)
    await history.load(revision, histories)
    asks = prompt[-1].role == "user"  # or else it is a history, which is only stored
    dependencies = await _dependencies.build(source if asks else None, turn)
    transcript.open(prompt)
    if not asks:
        return Answer(prompt[-1].text)
    lineage = list(dict.fromkeys([*turn.context.get(LINEAGE, ()), setup.name]))
    turn = turn.with_context(**{AGENT: setup.name, LINEAGE: lineage, TOOLS: setup.tools})
    if not agent_of(turn.handler):  # so that budgets charge the agent, which this handler's name does not give
        turn = turn.with_context(**{HANDED: turn.id})
    offers = await _offers(setup, turn)
    run = Run(setup, adapter.dialect, turn, prompt, history, dependencies, offers, transcript, failures)
    failure = None
    turn.park_with_calls()
    try:
        # A framework's time-out for a tool is no deadline for that tool's approval.
        with run.entered(turn), turn.awake_time():
            answer = await adapter.run(run)
        answer = answer if isinstance(answer, Answer) else Answer(answer)
        run.conclude(answer.text)
    except Exception as error:
        failure = failures.behind(error)
        if not failure:
            if isinstance(error, Permanent):  # the framework's own words say it all, as of a key that is missing
                raise error from None
            if run.stop == "refusal":  # which is final, whatever the framework raises for it
                raise Permanent(f"{type(error).__name__}: {error}") from error
            raise
    finally:
        run.close()
    if failure:
        raise failure  # the call's own error says whether the turn is worth another attempt
    stop = run.stop if run.stop in ("max_tokens", "refusal") else answer.stop
    if stop == "end" and not (answer.text.strip() or setup.may_stay_silent):
        fix = "If it need not answer, give durable() may_stay_silent=True."
        raise Permanent(f'agent "{setup.name}" gave an empty answer. {fix}')
    return delivered(msgspec.structs.replace(answer, stop=stop, left_out=run.notices), event)


async def _offers(setup: Setup, turn: Turn) -> dict[str, Offer]:
    if not setup.tools:
        return {}
    catalogue = service(turn, Catalogue)
    if catalogue is None:
        raise InvalidInput(f'agent "{setup.name}" is given tools=, which needs the plugin "catalogue"')
    offers = catalogue.offers(turn)
    curator = service(turn, Curator)
    shown = await curator.curate(turn, offers) if curator else offers
    return {name: offer for name, offer in shown.items() if name not in setup.own_tools}
