"""Searching a project's stories, and saying what none of them reached."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from quiesce import InvalidInput

from ._inside import IN_PROCESS
from ._invariants import Violation
from ._plans import Outcome, Plan
from ._project import Project, SimulatedProject
from ._reach import untaken_branches
from ._search import search, shrink, told


class Unreached(UserWarning):
    """No story reached some of the code, so nothing is known of it."""


@dataclass
class Report:
    """What a search that found no violation has covered. `handlers`, `tools` and `branches` are what it has not."""

    stories: int = 0
    turns: int = 0
    handlers: list[str] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    branches: list[str] = field(default_factory=list)
    stood_in: list[str] = field(default_factory=list)  # tools that did not run, and gave a made-up result
    left_out: list[str] = field(default_factory=list)  # plugins that the config uses, and that were not loaded
    in_process: list[str] = field(default_factory=list)  # isolated plugins, which had no process of their own
    unguessed: dict[str, str] = field(default_factory=dict)  # subjects, each with the error that the guesses met
    unheard: list[str] = field(default_factory=list)  # subjects of `[[sources]]` that no trigger hears
    slips: dict[str, str] = field(default_factory=dict)  # tools that raised a `KeyError` or its like

    @property
    def gaps(self) -> list[str]:
        """A line for each thing that was not tested."""
        return [
            *(f"the handler {name} never ran" for name in self.handlers),
            *(f"the tool {name} was never called" for name in self.tools),
            *self.branches,
            *(f"the tool {name} did not run: its results were made up" for name in self.stood_in),
            *(f"the plugin {name} was left out, since it reaches outside" for name in self.left_out),
            *(f"the plugin {name} is isolated, but {IN_PROCESS}" for name in self.in_process),
            *(f'no event on "{subject}" could be guessed: {error}' for subject, error in self.unguessed.items()),
            *(f'no trigger hears the source of "{subject}"' for subject in self.unheard),
        ]

    def __str__(self) -> str:
        summary = f"{self.stories:,} stories, {self.turns:,} turns, no violation."
        if self.gaps:
            summary = "\n  ".join([f"{summary} Not tested:", *self.gaps])
        else:
            summary += " Every handler, tool and branch was reached."
        if not self.slips:
            return summary
        slips = [f"{tool}: {error}" for tool, error in self.slips.items()]
        return "\n  ".join([f"{summary}\nThese tools may have a bug, though their callers went on:", *slips])


def check_project(
    project: Project,
    *,
    seed: int,
    go_on: Callable[[Report], bool],
    rerun: str | None,
    how_to_rerun: Callable[[str], str],
) -> Report:
    """Raises `Violation` with a short story. `go_on` is asked after each one."""
    simulated = SimulatedProject(project)
    report = Report(left_out=simulated.left_out, in_process=simulated.isolated)
    reached: set[Any] = set()

    def count(outcome: Outcome) -> bool:
        report.stories += 1
        report.turns += outcome.turns
        report.slips = outcome.slips | report.slips
        reached.update(outcome.reached)
        return go_on(report)

    with simulated.importable():
        loading = simulated.prepare()
        if loading.failure:
            raise Violation(loading.failure.message)
        report.unguessed = simulated.unguessed
        report.unheard = simulated.unheard
        if not simulated.has_something_to_do:
            raise InvalidInput("; ".join(["there is nothing to simulate: give it events", *report.gaps]))
        untraced = simulated.stories(traced=False)  # so that a debugger can stop in a rerun
        if rerun is not None:
            outcome = untraced.play(Plan.from_text(rerun))
            if outcome.failure:
                raise Violation(told(outcome, how_to_rerun(rerun)))
            return Report(1, outcome.turns, in_process=simulated.isolated)
        found = search(simulated.stories(traced=True), seed, count)
        if found:
            plan, outcome = shrink(untraced, *found)
            raise Violation(told(outcome, how_to_rerun(plan.as_text())))

    report.handlers = [name for name in simulated.survey.handlers if ("handler", name) not in reached]
    report.tools = [name for name in simulated.survey.tools if ("tool", name) not in reached]
    report.branches = untaken_branches(reached)
    report.stood_in = sorted(what[1] for what in reached if what[0] == "stood in")
    never = [f'"{name}"' for name in project.sometimes if ("sometimes", name) not in reached]
    if never:
        raise Violation(f"{' and '.join(never)} never happened. {report}")
    if not report.turns:
        raise Violation(f"no event reached a handler. {report}")
    return report
