"""The build: judge, demonstrate, generate, verify, install."""

import math
import re
from datetime import UTC, datetime
from statistics import mean
from typing import Any

import msgspec

from quiesce import CallError, InvalidInput, Kernel, Permanent, Turn, convert, json_schema
from quiesce.contracts.context import TOOLS
from quiesce.contracts.control import Children
from quiesce.contracts.names import COMPOSE, CONTEXTUAL_SEARCH, READ_RESULT, SAVE_PROGRAM
from quiesce.contracts.programs import Programs
from quiesce.contracts.skills import Skills
from quiesce.contracts.tools import Catalogue, Offer
from quiesce.contracts.usage import INPUT_TOKENS
from quiesce.shared.transcripts import transcripts_of

from ._branches import unreached
from ._demonstrate import JUDGEMENT, Demonstration, Script, tokens
from ._folder import FORMAT, Case, Compiled, Provenance, contract
from ._installed import install
from ._names import DEMONSTRATE
from ._replay import Differs, replay
from .mining._demonstrations import cases_of
from .mining._miner import Routine, id_of
from .mining._runs import Conversation, recurring, sequences

_NOT_FOR_PROGRAMS = (COMPOSE, SAVE_PROGRAM, "compile_skill", CONTEXTUAL_SEARCH, READ_RESULT)
_MOST_CASES = 5
_JUDGE = """Decide whether this skill is a procedure: fixed steps over tools, from inputs to a result, with at most
narrow judgements. Advice, style guides and open-ended work are not. If it is, name the tools that it needs, and give
three different, realistic example inputs. Each is a string that holds a JSON object, and all have the same keys, as in
"{\\"city\\": \\"Oslo\\"}"."""
_GENERATE = """Write a Python program that does what the specification says, as the demonstrations did it. Reply with
only the code: one `async def {name}(...)` whose parameters are the inputs, with types made of str, int, float, bool,
list, dict and None, a return type, and a docstring. Await tools by name with keyword arguments. Make each effect with
exactly the demonstrated arguments, in the same order. Call single_turn only where a demonstration did, with the same
data and schema. It must work for any inputs: it is also checked against a demonstration that you are not shown."""


class Order(msgspec.Struct):
    skill: str | None = None
    recurrence: str | None = None
    examples: list[dict[str, Any]] = []
    approve: bool = False


class Savings(msgspec.Struct):
    """For one use, on average over the demonstrations."""

    interpreted_tokens: int
    interpreted_model_calls: float
    compiled_tokens: int
    compiled_model_calls: float
    determinism: float
    compiling_tokens: int
    pays_after_uses: int | None


class Report(msgspec.Struct):
    compiled: Compiled
    rejected: list[str]
    savings: Savings | None


class _Judgement(msgspec.Struct, forbid_unknown_fields=True):
    procedure: bool
    reason: str
    tools: list[str]
    examples: list[str]


class Build(msgspec.Struct):
    kernel: Kernel
    programs: Programs
    catalogue: Catalogue
    skills: Skills
    children: Children
    model: str
    attempts: int

    async def run(self, turn: Turn, order: Order) -> Report:
        if turn.scope is not None:
            raise Permanent("a compiled skill serves every scope, so it cannot be made from one scope's data")
        offers = {o.alias: o for o in self.catalogue.offers(turn).values() if o.alias not in _NOT_FOR_PROGRAMS}
        shown: list[Demonstration] = []
        code = None
        rejected = list[str]()
        if order.recurrence:
            name = f"sequence_{order.recurrence}"
            digest = ""
            text = "Make the demonstrated calls, and return the last result."
            code, cases = await self._from_audit(turn, order.recurrence, offers)
        elif skill := (await self.skills.all()).get(order.skill or ""):
            name = re.sub(r"\W|^(?=\d)", "_", skill.name)
            digest = skill.digest
            text = f"{skill.description}\n\n{skill.text}"
            shown = await self._demonstrate(turn, order, text, offers)
            cases = [demonstration.case for demonstration in shown]
        else:
            raise InvalidInput(f'there is no skill "{order.skill}"')
        used = {alias: offers[alias] for alias in sorted({call.tool for case in cases for call in case.calls})}
        model = self.model if code is None else ""
        if code is None:
            code, rejected = await self._generate(turn, name, text, cases, used)
        provenance = Provenance(
            FORMAT, name, order.skill, digest, {alias: contract(offer) for alias, offer in used.items()}, model,
            datetime.fromtimestamp(turn.now(), UTC).isoformat(timespec="seconds"),
            await unreached(self.programs, code, name, cases, [*used]),
        )  # fmt: skip
        install(turn, compiled := Compiled(code, provenance, cases))
        return Report(compiled, rejected, _savings(shown, tokens(turn.usage)) if shown else None)

    async def _ask(self, turn: Turn, instructions: str, prompt: str, **more: Any) -> Any:
        return await turn.call(JUDGEMENT, {"prompt": prompt, "instructions": instructions, "model": self.model, **more})

    async def _demonstrate(self, turn: Turn, order: Order, text: str, offers: dict[str, Offer]) -> list[Demonstration]:
        listing = "\n".join(
            f"{alias}: {offer.tool.description.partition(chr(10))[0]}" for alias, offer in offers.items()
        )
        verdict = convert(
            await self._ask(turn, _JUDGE, f"{text}\n\nTools:\n{listing}", schema=json_schema(_Judgement)), _Judgement
        )
        if not verdict.procedure:
            raise Permanent(f'"{order.skill}" is not a procedure: {verdict.reason}')
        try:
            proposed = (
                [] if len(order.examples) > 1 else [msgspec.json.decode(each, type=dict) for each in verdict.examples]
            )
        except msgspec.DecodeError:
            raise Permanent("the model proposed inputs that are not JSON objects: give some with --example") from None
        examples = list(
            {
                msgspec.json.encode(each, order="sorted"): each for each in [*order.examples, *proposed[:_MOST_CASES]]
            }.values()
        )
        if len(examples) < 2:
            raise Permanent("two different examples are needed, since one is kept from the generator: use --example")
        scripts = [
            Script(text, inputs, [name for name in verdict.tools if name in offers], self.model, order.approve)
            for inputs in examples
        ]
        return await self.children.map(turn, DEMONSTRATE, scripts, type=Demonstration)

    async def _from_audit(self, turn: Turn, id: str, usable: dict[str, Offer]) -> tuple[str | None, list[Case]]:
        """The program and its cases or, if the flow of data does not give the program, cases to write it from."""
        offers = self.catalogue.offers(turn)
        conversations = list[Conversation]()
        for session in await self.kernel.sessions():
            history = await self.kernel.history(session)
            conversations += [Conversation(each, offers) for each in transcripts_of(history, session)]
        found = [each for each in recurring(sequences(conversations)).items() if id_of(each[0]) == id]
        if not found:
            raise InvalidInput(f'no sequence "{id}" recurs: see `quiesce audit`')
        tools, runs = found[0]
        unusable = [tool for tool in tools if tool not in usable]
        if unusable:
            raise InvalidInput(f"a program cannot call {unusable[0]}")
        routine = Routine(tools, runs, offers)
        used = {tool: usable[tool] for tool in tools}
        problem = routine.obstacle
        cases = routine.shareable_cases()[-_MOST_CASES:]
        # A parameter's type is that of its values, which a tool that takes only a few texts, say, does not accept.
        for code in () if problem else (routine.code(), routine.code(typed=False)):
            problem = await self._verify(turn, code, routine.name, cases, used)
            if not problem:
                return code, cases
        unscoped = [run.steps for run in runs if run.conversation.scope is None]
        if unscoped and len(cases := cases_of(unscoped, offers)) > 1:
            return None, cases[-_MOST_CASES:]
        raise InvalidInput(
            f'the sequence "{id}" cannot be written without a model, since {problem}. A model is shown only turns '
            "that have no scope, and needs two with different inputs"
        )

    async def _generate(
        self, turn: Turn, name: str, text: str, cases: list[Case], used: dict[str, Offer]
    ) -> tuple[str, list[str]]:
        traces = "\n".join(
            msgspec.json.encode({"inputs": c.inputs, "calls": c.calls, "result": c.answer}).decode() for c in cases[:-1]
        )
        stubs = "\n".join(offer.stub for offer in used.values())
        task = prompt = f"Specification:\n{text}\n\nTools:\n{stubs}\n\nDemonstrations:\n{traces}"
        rejected: list[str] = []
        while len(rejected) < self.attempts:
            reply = await self._ask(turn, _GENERATE.format(name=name), prompt)
            code = (
                found[1] if (found := re.search(r"```(?:python)?\n(.*)```", reply, re.DOTALL)) else reply
            ).strip() + "\n"
            problem = await self._verify(turn, code, name, cases, used)
            if not problem:
                return code, rejected
            rejected.append(problem)
            prompt = f"{task}\n\nYour program (attempt {len(rejected)}):\n{code}\nIt was rejected: {problem}"
        raise Permanent(f"no program passed in {self.attempts} attempts. The last was rejected: {rejected[-1]}")

    async def _verify(self, turn: Turn, code: str, name: str, cases: list[Case], used: dict[str, Offer]) -> str | None:
        try:
            if self.programs.signature(code).name != name:
                return f"the function must be called {name}"
            # Only the demonstrated tools, or a branch that no case reaches could hide any effect.
            await self.programs.check(turn.with_context(**{TOOLS: [offer.tool.name for offer in used.values()]}), code)
        except CallError as error:
            return str(error)
        outputs = []
        for case in cases:
            try:
                outputs.append(await replay(self.programs, code, name, case, [*used]))
            except Differs as difference:  # nothing of the last case may reach the generator
                return (
                    "it fails a demonstration that you were not shown"
                    if case is cases[-1]
                    else f"for {case.inputs}, {difference}"
                )
        if all(output == outputs[0] for output in outputs) and any(case.answer != cases[0].answer for case in cases):
            return "it returns the same for every input, and the demonstrations did not"
        for case, output in zip(cases, outputs, strict=True):
            case.output = output
        return None


def _savings(shown: list[Demonstration], own_tokens: int) -> Savings:
    interpreted = mean(tokens(each.usage) for each in shown)
    compiled = mean(each.judged for each in shown)
    calls = [call for each in shown for call in each.case.calls]
    judgements = sum(call.tool == JUDGEMENT for call in calls)
    compiling = own_tokens + sum(tokens(each.usage) for each in shown)
    return Savings(
        round(interpreted),
        round(mean(sum(INPUT_TOKENS in call.amounts for call in each.usage) for each in shown), 1),
        round(compiled),
        round(judgements / len(shown), 1),
        round(1 - judgements / len(calls), 4) if calls else 1.0,
        compiling,
        math.ceil(compiling / (interpreted - compiled)) if interpreted > compiled else None,
    )
