"""One attempt at a turn of a hosted agent. Each of its model calls and tool calls becomes a call of that turn."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Container, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

import msgspec

from quiesce import CallError, Denied, OutcomeUnknown, QuiesceError, Tool, Turn, convert
from quiesce.contracts import outputs
from quiesce.contracts.agent import Answer
from quiesce.contracts.compaction import Compaction
from quiesce.contracts.control import Approvals
from quiesce.contracts.messages import Block, Message, ToolCall
from quiesce.contracts.model import SAFETY, Listener, Meters, Reply, Request, Stop
from quiesce.contracts.names import MODEL_KIND, READ_RESULT, STEP_KIND, model_call
from quiesce.contracts.tools import Lenience, Offer, Pager
from quiesce.lowlevel import copy_json, dump_json
from quiesce.shared.backends import counted_request, estimate_usage, is_counted
from quiesce.shared.calling import beside, call_for_model
from quiesce.shared.refusals import Conversation, LeftOut, Send, after_a_stop, log_left_out, reply_despite_refusals

from ._asking import Asking, Billed, CountingListener, Response, characters_in, reply_in
from ._dependencies import Dependencies
from ._dialect import Dialect, M, Translator, from_ours
from ._failures import REFUSED, Failures, describe, is_told_by, of_model
from ._history import History
from ._outcome import Outcome, pack, unpack
from ._overhearing import Hearing, overhearing
from ._setup import Setup, service
from ._transcript import Transcript

H = TypeVar("H")  # a message of a helping model, whose framework may be another
Sender = Callable[[Asking[H], Listener], Awaitable[Response[H]]]


@dataclass
class _Place:
    """The turn, or the call of it, that code runs in."""

    run: "Run[Any]"
    turn: Turn
    has_ended: bool = False  # by itself. The tasks of one that was cancelled, or that waits, are stopped with it.


_current: ContextVar[_Place | None] = ContextVar("quiesce.adapters", default=None)
_aside: ContextVar["Run[Any] | None"] = ContextVar("quiesce.adapters.aside", default=None)


def current_turn() -> Turn:
    """In a hosted agent's tool, that call's turn, with its `idempotency_key`, `scope`, `context` and `state`."""
    current = _current.get()
    if current is None:
        raise QuiesceError("there is no turn: this agent is not running through durable()")
    return current.turn


class _Replied(Reply, frozen=True):
    native: list[Any] | None = None
    more: Any = None


class _Read(dict[str, Any]):
    """Arguments as the tool will get them, which is how a rule must see them."""

    sent: dict[str, Any]


class Run(Generic[M]):
    """`history` and `state` are as the last turn left them. `mounted` are the tools of ours that go in the prompt."""

    def __init__(
        self,
        setup: Setup,
        dialect: Dialect[M],
        turn: Turn,
        prompt: list[Message],
        history: History[M],
        dependencies: Dependencies,
        offers: Mapping[str, Offer],
        transcript: Transcript,
        failures: Failures,
    ) -> None:
        self.dialect = dialect
        self.prompt = prompt
        self.history = [*history.messages]
        self.state = dict(history.state)
        self.dependencies = dependencies.value
        self.mounted = [offer.spec for offer in offers.values()]
        self._setup = setup
        self._root = turn
        self._offers = offers
        self._stored = history
        self._watched = dependencies
        self._transcript = transcript
        self._failures = failures
        self._translator = Translator(dialect)
        self.loop = asyncio.get_running_loop()  # the turn's
        self._thread = threading.current_thread()
        self._left_out: list[tuple[LeftOut, int]] = []  # in this turn, each with the number of messages at the time
        self.stop: Stop = "end"  # why the last reply ended. A safety error counts as a refusal.

    @staticmethod
    def current(dialect: Dialect[M]) -> "Run[M] | None":
        """None where the agent is used in the framework's own way."""
        current = _current.get()
        return current.run if current and current.run.dialect is dialect else None

    @staticmethod
    def helped() -> "Run[Any] | None":
        """The run, of any framework, that must count a request which is made here. None if it is counted already."""
        current = _current.get()
        return current.run if current and not (current.has_ended or is_counted()) else None

    @staticmethod
    def is_outlived() -> bool:
        """Whether this is a task that a call or a turn has left running. Its requests can be no calls of the turn."""
        current = _current.get()
        return current is not None and current.has_ended

    @contextmanager
    def entered(self, turn: Turn | None, hearing: Hearing | None = None) -> Iterator[None]:
        if turn and hearing is None:
            hearing = Hearing(partial(self._count, turn))
        place = _Place(self, turn) if turn else None
        token = _current.set(place)
        is_stopped = False
        try:
            with overhearing(hearing):
                yield
        except BaseException as error:
            is_stopped = not isinstance(error, Exception)
            raise
        finally:
            _current.reset(token)
            if place:
                place.has_ended = not is_stopped

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For a model or an agent that helps the hosted one, as a summariser does. It is counted, and not shown."""
        token = _aside.set(self)
        try:
            yield
        finally:
            _aside.reset(token)

    @property
    def is_nested(self) -> bool:
        """Whether this is inside a call or an `aside`. That is no part of the conversation."""
        return current_turn() is not self._root or _aside.get() is self

    @property
    def streams(self) -> bool:
        return self._setup.streams and not (self.is_nested or self._setup.holds_back)

    # Models

    async def ask(self, asking: Asking[M], send: Sender[M]) -> Response[M]:
        """`send` makes the request, as the hooks have left it, and gives its listener the text as it comes."""
        return await self._ask(self.dialect, asking, send)

    async def ask_aside(self, dialect: Dialect[H], asking: Asking[H], send: Sender[H]) -> Response[H]:
        """As `ask`, for a model of any framework that helps the agent. Its text is not shown."""
        with self.aside():
            return await self._ask(dialect, asking, send)

    def count(self, billed: Billed) -> None:
        """Count and price a request that can be no call of the turn, as one for embeddings. Any thread may call it."""
        self._count(current_turn(), billed)

    def _count(self, turn: Turn, billed: Billed) -> None:
        def record() -> None:
            meters = service(turn, Meters)
            if meters:
                meters.record(turn, self._setup.name, billed.provider, billed.model, self._setup.price, billed.usage)
            else:
                turn.record_usage(**billed.usage)

        if threading.current_thread() is self._thread:
            record()
        else:
            self.loop.call_soon_threadsafe(record)

    async def _ask(self, dialect: Dialect[H], asking: Asking[H], send: Sender[H]) -> Response[H]:
        if asyncio.get_running_loop() is not self.loop:
            return await self._ask_from_a_thread(dialect, asking, send)
        turn = current_turn()
        is_nested = self.is_nested
        translator: Translator[Any] = Translator(dialect) if is_nested else self._translator
        request = Request(translator.to_ours(asking.messages), asking.instructions, [*asking.tools], isolated=is_nested)
        if not is_nested:
            self._transcript.end_step(request.messages)
        sent: list[tuple[Response[H], _Replied]] = []
        raised: list[Exception] = []
        listener = CountingListener(turn)
        may_stream = self.streams
        key = "aside" if is_nested and turn is self._root else "step"  # a helper takes no step's place

        async def run(turn: Turn, final: Request) -> _Replied:
            listener.is_muted = final.isolated or self._setup.holds_back
            asked = asking
            if final is not request and final != request:
                messages = translator.rewritten(asking.messages, final.messages)
                asked = Asking(asking.provider, asking.model, messages, final.instructions, final.tools)
            async with self._metered(turn, final, asking) as listener.meter:
                listener.written = 0
                hearing = Hearing(partial(self._count, turn), keeps_reported=True)
                try:
                    with self.entered(turn, hearing), counted_request():
                        response = await send(asked, listener)
                except BaseException as error:
                    # The framework tells of whole replies at most. HTTP also shows one that broke off.
                    billed = max(asking.billed_in(error), hearing.take_reported(), key=len)
                    # A reply that is not streamed gives no sign of having begun.
                    may_have_begun = isinstance(error, asyncio.CancelledError) and not may_stream
                    if (listener.written or may_have_begun) and not billed:
                        listener.record_usage(**estimate_usage(final, listener.written))
                    await listener.record(billed)
                    if isinstance(error, QuiesceError) or not isinstance(error, Exception):
                        raise
                    raised.append(error)
                    raise of_model(error) from error
                message = reply_in(dialect, response.messages)
                usage = response.usage
                if not any(usage.values()):
                    usage = estimate_usage(final, characters_in(message))
                provider, model = response.answered_by or (asking.provider, asking.model)
                await listener.record([*response.discarded, Billed(provider, model, {"input_tokens": 0, **usage})])
            stop = "tool_calls" if message.calls and response.stop == "end" else response.stop
            sent.append((response, _Replied(message, stop, dialect.dump(response.messages), response.more)))
            return sent[-1][1]

        meta = {"backend": asking.provider, "model": asking.model}
        tool = Tool(
            model_call(self._setup.name),
            run,
            "",
            "none",
            validate=_request,
            kind=MODEL_KIND,
            unpredictable=True,
            meta=meta,
        )

        async def send_ours(messages: list[Message], is_probe: bool) -> _Replied:
            if listener.has_shown and not is_probe:
                turn.output(outputs.RETRACT, "the model is asked again")
                listener.has_shown = False
            final = request
            if messages is not request.messages:
                final = msgspec.structs.replace(request, messages=messages, isolated=is_nested or is_probe)
            # By its place, so that a reply which led to an effect stands even if the prompt has changed since.
            replied: _Replied = await turn.invoke(tool, {"request": final}, key=key, type=_Replied)
            return replied

        try:
            if is_nested:
                replied = await send_ours(request.messages, False)
            else:
                replied = await self._despite_refusals(send_ours, request.messages)
        except CallError as error:
            if listener.has_shown:
                turn.output(outputs.RETRACT, "the model failed")
            failure = error
        else:
            if not is_nested:
                self._show(replied.message, asking.output_tools, streamed=listener.has_shown)
            live = [response for response, ours in sent if ours == replied]
            return live[-1] if live else _response_of(dialect, replied)
        if isinstance(failure, Denied):  # a spent budget is no outage, for another model to stand in for
            raise failure
        cause = next((each for each in raised if is_told_by(each, failure)), raised[0] if raised else None)
        raise await self._failures.for_framework(current_turn(), failure, cause)

    async def _ask_from_a_thread(self, dialect: Dialect[H], asking: Asking[H], send: Sender[H]) -> Response[H]:
        """As under `run_sync` in a tool. The call is made on the turn's loop, and its request on the thread's."""
        own = asyncio.get_running_loop()

        async def send_there(final: Asking[H], listener: Listener) -> Response[H]:
            return await send(final, listener)

        def send_back(final: Asking[H], listener: Listener) -> Awaitable[Response[H]]:
            return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(send_there(final, listener), own))

        asked = asyncio.run_coroutine_threadsafe(self._ask(dialect, asking, send_back), self.loop)
        return await asyncio.wrap_future(asked)

    async def _despite_refusals(self, send: Send, messages: list[Message]) -> _Replied:
        """The prompt stays whole, since the framework may have another model for it."""
        messages = self._without_left_out(messages)

        def keep(change: LeftOut | Compaction) -> None:
            assert isinstance(change, LeftOut)
            log_left_out(self._root, change)
            self._left_out.append((change, len(messages)))

        try:
            conversation = Conversation(
                messages, self._prompt_as_sent, keep, needs_whole_prompt=True, names_the_cause=False
            )
            replied = await reply_despite_refusals(send, conversation)
        except CallError as error:
            self.stop = "refusal" if error.code == SAFETY else "end"
            raise
        assert isinstance(replied, _Replied)
        self.stop = replied.stop
        return replied

    @cached_property
    def _prompt_as_sent(self) -> list[Block]:
        ours = Translator(self.dialect).to_ours(self.translated(self.prompt[-1:]))
        return [block for message in ours for block in message.content]

    def _without_left_out(self, messages: list[Message]) -> list[Message]:
        for left_out, count in self._left_out:
            messages = [*left_out.apply(messages[:count]), *messages[count:]]
        return messages

    @property
    def notices(self) -> list[str]:
        """For the user, of what this turn has left out."""
        return [left_out.notice for left_out, _ in self._left_out]

    def close(self) -> None:
        """However the turn ends."""
        self._transcript.close()
        if self.stop == "refusal":
            stopped = after_a_stop(self._transcript.since_prompt)
            log_left_out(self._root, stopped)
            self._left_out.append((stopped, 0))

    def _metered(self, turn: Turn, request: Request, asking: Asking[Any]) -> Any:
        meters = service(turn, Meters)
        if meters is None:
            return nullcontext(turn)
        return meters.meter(turn, request, self._setup.name, asking.provider, asking.model, self._setup.price)

    def _show(self, message: Message, output_tools: Container[str], *, streamed: bool) -> None:
        shown = [block for block in message.content if not (isinstance(block, ToolCall) and block.name in output_tools)]
        self._transcript.reply(Message("assistant", shown), streamed=streamed)

    # Tools

    async def call(
        self,
        call: ToolCall,
        run: Callable[[dict[str, Any]], Awaitable[Outcome]],
        *,
        schema: Mapping[str, Any],
        read: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
        known_as: str | None = None,
    ) -> Outcome:
        """Call one of the agent's own tools. `run` gets the arguments as the hooks have left them.

        `read` gives the values that the tool will make of them. A denial, or an unknown outcome, is a `failed` outcome
        for the model. Any other exception of the tool is raised, for the framework to deal with. If the framework
        has already made a result of a timeout or an exception, `run` gives that outcome the code `outcome_unknown`.
        """

        def validate(args: dict[str, Any]) -> dict[str, Any]:
            with suppress(ValueError):  # the framework tells the model in its own words
                if read:
                    values = _Read(read(args))
                    values.sent = args
                    return values
            return args

        names = call.name, known_as or call.name
        options = {"input_schema": schema, "validate": validate, "meta": {"name": names[1]}}
        self._begin(call)
        outcome = await self._journalled(call, run, self._setup.effect_of(*names), options)
        return self._shown(call, outcome)

    async def step(
        self, name: str, run: Callable[[], Awaitable[Outcome]], args: dict[str, Any] | None = None
    ) -> Outcome:
        """Journal work that is no tool and has no effect, such as a guardrail. It binds when an effect follows."""
        return await self._journalled(ToolCall("", name, args or {}), lambda _: run(), "none", {"kind": STEP_KIND})

    async def _journalled(
        self, call: ToolCall, run: Callable[[Any], Awaitable[Outcome]], effect: Any, options: dict[str, Any]
    ) -> Outcome:
        ran: list[tuple[Outcome, Any]] = []
        raised: list[Exception] = []

        async def run_tool(turn: Turn, args: dict[str, Any]) -> Any:
            before = self._watched.snapshot()
            try:
                with self.entered(turn):
                    outcome = await run(getattr(args, "sent", args))
            except Exception as error:
                if isinstance(error, CallError) and error.code == CallError.code:
                    error.code = REFUSED
                raised.append(error)
                raise
            if outcome.code == OutcomeUnknown.code:
                if effect != "none":
                    raise OutcomeUnknown(outcome.text, retry=effect == "idempotent")
                outcome = outcome._replace(code=None)
            ran.append((outcome, msgspec.to_builtins(pack(outcome, self._watched.changes_since(before)))))
            return ran[-1][1]

        if effect == "none":  # whether to try it again is the framework's to say
            options["retries"] = 0
        else:
            options["describe_error"] = describe
        try:
            result = await self._turn_for(call).invoke(Tool(call.name, run_tool, "", effect, **options), call.arguments)
        except CallError as error:
            if error.code not in (CallError.code, OutcomeUnknown.code) and call.id:
                return Outcome(str(error), failed=True, code=error.code)
            failure = error
        else:
            if ran and ran[-1][1] == result:
                return ran[-1][0]
            outcome, changes = unpack(result)
            if changes and not ran:
                self._watched.restore(*changes)
            return outcome
        given = await self._failures.for_framework(current_turn(), failure, raised[-1] if raised else None)
        if given is failure and failure.code == OutcomeUnknown.code and call.id:  # it was cut short, and raised nothing
            return Outcome(str(failure), failed=True, code=failure.code)
        raise given

    async def call_mounted(self, call: ToolCall) -> Outcome:
        """Call one of the `mounted` tools. Its failure is a result, as it is for our own agents.

        The outcome's value is text. If the result holds pictures or documents, its blocks are `live`.
        """
        self._begin(call)
        turn = current_turn()
        pager = service(turn, Pager) if READ_RESULT in self._offers else None
        with self.entered(None):
            result = await call_for_model(turn, self._offers[call.name].tool, call, service(turn, Lenience), pager)
        self._transcript.result(result)
        if isinstance(result.content, str):
            return Outcome(result.content, result.is_error)
        return Outcome(msgspec.to_builtins(result.content), live=result.content)

    async def approve(self, call: ToolCall) -> str | None:
        """Have a person approve a call, as the agent's own code demands. Returns a denial's text, or None."""
        self._begin(call)
        approvals = service(self._root, Approvals)
        if approvals is None:
            return f'"{call.name}" needs approval, and the plugin "approvals" is not active'

        async def ask(turn: Turn, args: dict[str, Any]) -> str | None:
            verdict = await approvals.ask(turn, "approval", call.name, args)
            if verdict.outcome == "expired":
                return f'nobody approved "{call.name}" in time'
            reason = f": {verdict.answer}" if verdict.answer else ""
            return None if verdict.outcome == "approved" else f'"{call.name}" was denied by {verdict.by}{reason}'

        tool = Tool(f"approve:{call.name}", ask, effect="none", kind=STEP_KIND)
        denial: str | None = await self._turn_for(call).invoke(tool, call.arguments)
        if denial:
            self._shown(call, Outcome(denial, failed=True))
        return denial

    def _turn_for(self, call: ToolCall) -> Turn:
        """A question from below this call is shown beside it."""
        turn = current_turn()
        return turn if self.is_nested or not call.id else beside(turn, call)

    def _begin(self, call: ToolCall) -> None:
        if not self.is_nested:
            self._transcript.begin(call)

    def _shown(self, call: ToolCall, outcome: Outcome) -> Outcome:
        if outcome.is_final and not self.is_nested:
            self._transcript.result(outcome.shown(call.id))
        return outcome

    # The conversation

    def translated(self, messages: list[Message]) -> list[M]:
        """Ours, such as the `prompt`, as the framework's."""
        return from_ours(self.dialect, messages)

    @property
    def last_words(self) -> str | None:
        """The text of the last reply, if it made no call."""
        return self._transcript.last_words

    def typed_answer(self, output: Any, *, agent: str = "") -> Answer:
        """The answer for a typed output, which is refused if it would not come back the same."""
        copied = copy_json(output, "the agent's output")
        text = self.last_words or dump_json(copied).decode()
        return Answer(text, agent=agent).with_output(copied)

    def hand_off(self, agent: str) -> None:
        """Show that another of the framework's agents answers from the next step on."""
        self._transcript.hand_off(agent)

    def retract(self, reason: str) -> None:
        """Take back the last reply, if it made no call."""
        if not self.is_nested:
            self._transcript.retract(reason)

    async def save(self, messages: list[M], state: dict[str, Any] | None = None) -> None:
        """Store the whole conversation as it now stands, and JSON that the next turn needs.

        A turn that ends without this is remembered by what it has shown.
        """
        if self.stop != "refusal":  # or it is remembered by what it has shown, and `close` leaves that out
            kept = messages
            if self._left_out:
                ours = self._without_left_out(Translator(self.dialect).to_ours(messages))
                kept = self._translator.rewritten(messages, ours)
            await self._stored.save(kept, state or {})
        if self._transcript.last_words is None:
            self._transcript.end_step(self._translator.to_ours(messages))

    def conclude(self, text: str) -> None:
        self._transcript.conclude(text)


def _response_of(dialect: Dialect[H], replied: _Replied) -> Response[H]:
    messages = dialect.load(replied.native or [])
    native, ours = msgspec.to_builtins([reply_in(dialect, messages), replied.message])
    if replied.native is None or native != ours:  # a hook has changed it
        return Response(dialect.from_ours(replied.message, {}), stop=replied.stop)
    return Response(messages, more=replied.more, stop=replied.stop)


def _request(args: dict[str, Any]) -> Any:
    return request if isinstance(request := args.get("request"), Request) else convert(request, Request)
