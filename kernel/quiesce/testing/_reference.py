"""What the ledger is compared with: a dict, to which whole jobs are applied one after another."""

from typing import Any

from ._workload import Job, other_than

_BINDING = {"once", "idempotent", "wait", "timeout", "child", "mixed", "shared", "limited", "undo", "sleep"}


def has_effects(job: Job) -> bool:
    return any(operation in _BINDING for operation, _ in job.operations)


def apply(state: dict[str, int], job: Job, reported: list[Any]) -> list[Any]:
    """Run a job alone, and return what it reads. One with effects may have read old values of keys it did not write."""
    results: list[Any] = []
    for (operation, key), said in zip(job.operations, reported, strict=True):
        value = state.get(key, 0)
        result: Any = None
        if operation in ("increment", "mixed"):
            result, state[key] = value, value + 1
        elif operation == "copy":
            result = said if has_effects(job) else value
            state[other_than(key)] = result + 1
        elif operation == "add":
            state[key] = value + 1
        elif operation == "sum":
            result = said if has_effects(job) else sum(state.values())
        elif operation == "parallel":
            result, state[key] = [value, value + 1], value + 2
        results.append(result)
    return results


def may_fail(job: Job, error: str) -> bool:
    operations = {operation for operation, _ in job.operations}
    if "has changed since this turn read it" in error:
        return has_effects(job) and bool({"parallel", "mixed"} & operations)  # only a call's reads are journalled
    if "odd/sum" in error:
        return "overflow" in operations
    return "fail" in operations and "this job always fails" in error
