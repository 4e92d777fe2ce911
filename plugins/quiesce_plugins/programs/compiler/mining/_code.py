"""A plan as Python, and a run as a case for it."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from .._folder import Case, Recorded
from ._plan import EACH, VALUES, Given, Item, Path, Plan, Step, Taken, canonical, reach
from ._runs import Run


def summary(plan: Plan) -> str:
    def said(step: Step) -> str:
        lists = [*([plan.looped(step)] if step.over else []), *([step.listed] if step.listed else [])]
        return f"{step.tool} for each of {', or if given of '.join(lists)}" if lists else step.tool

    return f"Call {', then '.join(map(said, plan.steps))}."


def write(plan: Plan, name: str, examples: Sequence[dict[str, Any]], *, typed: bool = True) -> str:
    """`examples` of the inputs give the parameters their types."""
    names = _result_names(plan)
    lines = [f"async def {name}({', '.join(_parameters(plan, examples, typed))}) -> Any:", f"    {_docstring(plan)}"]
    for step, result in zip(plan.steps, names, strict=True):
        lines += [f"    {line}" for line in _statements(step, result, names, _free("item", plan))]
    kept = [result for step, result in zip(plan.steps, names, strict=True) if step.returned]
    labelled = ", ".join(f"{json.dumps(label)}: {result}" for label, result in zip(_labels(plan), kept, strict=True))
    lines.append(f"    return {kept[0] if len(kept) == 1 else '{' + labelled + '}'}")
    return "\n".join(["from typing import Any", "", "", *lines, ""])


def _docstring(plan: Plan) -> str:
    return f'"""{json.dumps(summary(plan), ensure_ascii=False)[1:-1]}"""'


def _parameter_names(plan: Plan) -> list[str]:
    given = [source.name for step in plan.steps for source in step.arguments.values() if isinstance(source, Given)]
    return [*dict.fromkeys(given), *(step.listed for step in plan.steps if step.listed)]


def _parameters(plan: Plan, examples: Sequence[dict[str, Any]], typed: bool) -> list[str]:
    optional = {step.listed: None for step in plan.steps if step.listed and step.over}
    optional |= {name: plan.constants[name] for name in plan.defaults}
    written = []
    for name in sorted(_parameter_names(plan), key=optional.__contains__):
        values = [each[name] for each in examples if name in each] + ([optional[name]] if name in optional else [])
        default = f" = {optional[name]!r}" if name in optional else ""
        written.append(f"{name}: {_type_of(values) if typed else 'Any'}{default}")
    return written


def _type_of(values: list[Any]) -> str:
    kinds = {type(value).__name__.removesuffix("Type") for value in values}
    kinds -= {"int"} if "float" in kinds else set()
    items = [item for value in values if isinstance(value, list) for item in value]
    spelt = {"list": f"list[{_type_of(items)}]" if items else "list[Any]", "dict": "dict[str, Any]"}
    return " | ".join(spelt.get(kind, kind) for kind in sorted(kinds, key=lambda k: (k == "None", k))) or "Any"


def _labels(plan: Plan) -> list[str]:
    tools = [step.tool for step in plan.steps if step.returned]
    return [tool if tools.count(tool) == 1 else f"{tool}_{at}" for at, tool in enumerate(tools, 1)]


def _result_names(plan: Plan) -> list[str]:
    return [_free(f"step_{number}", plan) for number in range(1, len(plan.steps) + 1)]


def _free(name: str, plan: Plan) -> str:
    taken = [*plan.tools, *_parameter_names(plan)]
    while any(each.startswith(name) and each[len(name) :].strip("_0123456789s") == "" for each in taken):
        name = f"_{name}"
    return name


def _statements(step: Step, result: str, results: list[str], item: str) -> Iterator[str]:
    """With `listed`, the items are first brought into the form in which that parameter gives them."""
    is_plain = len(step.varying) == 1

    def argument(key: str, source: Given | Taken | Item) -> str:
        if isinstance(source, Given):
            return source.name
        if isinstance(source, Taken):
            return _indexed(results[source.step], source.path)
        return _indexed(item, source.path if not step.listed else () if is_plain else (key,))

    call = f"await {step.tool}({', '.join(f'{key}={argument(key, each)}' for key, each in step.arguments.items())})"
    clauses = _clauses(results[step.over.step], step.over.path, item) if step.over else ""
    if step.first and step.over:
        simple = clauses.count(" in ") == 1 and step.over.path[-1] is EACH
        clauses = f"{clauses}[:{step.first}]" if simple else f"for {item} in [{item} {clauses}][:{step.first}]"
    if step.over and step.listed:
        parts = {key: _indexed(item, source.path) for key, source in step.varying.items()}
        labelled = ", ".join(f"{json.dumps(key)}: {part}" for key, part in parts.items())
        yield f"if {step.listed} is None:"
        yield f"    {step.listed} = [{next(iter(parts.values())) if is_plain else '{' + labelled + '}'} {clauses}]"
    clauses = f"for {item} in {step.listed}" if step.listed else clauses
    yield f"{result}: Any = " + (f"[{call} {clauses}]" if clauses else call)


def _clauses(value: str, path: Path, item: str) -> str:
    clauses = []
    left = path.count(EACH) + path.count(VALUES)
    for part in path:
        if part in (EACH, VALUES):
            left -= 1
            clauses.append(f"for {item}{left or ''} in {value}" + (".values()" if part is VALUES else ""))
            value = f"{item}{left or ''}"
        else:
            value = _indexed(value, (part,))
    return " ".join(clauses)


def _indexed(value: str, path: Path) -> str:
    return value + "".join(f"[{json.dumps(part, ensure_ascii=False)}]" for part in path)


def case_of(plan: Plan, run: Run, inputs: dict[str, Any]) -> Case:
    """The calls of a loop may come in any order, so they are put in the program's."""
    steps = list(run.steps)
    for at, step in enumerate(plan.steps):
        if step.over and step.listed not in inputs:
            items = plan.items(step, run._replace(steps=steps))
            order = [
                canonical([next(reach(item, each.path), None) for each in step.varying.values()]) for item in items
            ]
            places = [order.index(canonical([plan.argument(call, key) for key in step.varying])) for call in steps[at]]
            steps[at] = [steps[at][index] for index in sorted(range(len(places)), key=places.__getitem__)]
    kept = [plan.result(run._replace(steps=steps), at) for at, step in enumerate(plan.steps) if step.returned]
    return Case(
        {name: value for name, value in inputs.items() if name not in plan.defaults or value != plan.constants[name]},
        [msgspec.structs.replace(call, step=at) for at, calls in enumerate(steps) for call in calls],
        kept[0] if len(kept) == 1 else dict(zip(_labels(plan), kept, strict=True)),
        plan.usual,
    )


def masked(plan: Plan, run: Run, inputs: dict[str, Any]) -> Case:
    """A case with the shape of a scope's run and none of its data. Only the program's own keys stay."""
    sources = [each for step in plan.steps for each in (*step.arguments.values(), step.over)]
    keys = {part for each in sources if isinstance(each, Taken | Item) for part in each.path}
    keys |= {key for step in plan.steps for key in step.varying}
    stand_ins: dict[bytes, int] = {}

    def mask(value: Any) -> Any:
        if isinstance(value, dict):
            kept = {key: inner for key, inner in value.items() if key in keys or VALUES in keys}
            return {key if key in keys else mask(key): mask(inner) for key, inner in kept.items()}
        if isinstance(value, list):
            return [mask(item) for item in value]
        if value is None:
            return None
        if isinstance(value, bool):
            return True
        number = stand_ins.setdefault(canonical(value), len(stand_ins) + 1)  # so that equal values stay equal
        return f"text-{number}" if isinstance(value, str) else number

    def masked_call(step: Step, call: Recorded) -> Recorded:
        arguments = {key: mask(plan.argument(call, key)) for key in step.arguments}
        return Recorded(0, call.tool, arguments, mask(call.result), effect=True)

    steps = [[masked_call(step, call) for call in calls] for step, calls in zip(plan.steps, run.steps, strict=True)]
    return case_of(plan, run._replace(steps=steps), {name: mask(value) for name, value in inputs.items()})
