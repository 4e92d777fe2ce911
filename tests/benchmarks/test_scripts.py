"""Our side of each benchmark still runs, at a tiny size. Nothing here depends on how fast it is."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.nats_servers import server_program
from tests.support import ROOT, long

HERE = Path(__file__).parent


def run(script, arguments):
    return subprocess.run([sys.executable, HERE / script, *arguments.split()], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        ("bench.py", "--quick --peers --only w1", "| floor, with a sync before each tool |"),
        ("bench.py", "--quick --peers --only history crowd", "| 10 sessions at once, peak MiB |"),
        ("bench.py", "--quick --peers --only startup", "| a scripted `quiesce run` |"),
        pytest.param("bench.py", "--quick --peers --only sdk", "| floor: the bare SDK", marks=long),
        ("growth.py", "--steps 5", "| undo calls, registered and then run |"),
        ("contention.py", "--quick", "12 sessions increment on one key"),
        ("streams.py", "--streams 5 --seconds 0.3 --only ai-sdk", "| streams open |"),
        pytest.param("scale.py", "--quick --only crowd idle", "| Idle: waking one, ms |", marks=long),
        ("scale.py", "--quick --only waiting", "| Waiting: waking one, ms |"),
    ],
)
def test_a_script_prints_its_table(script, arguments, expected):
    done = run(script, arguments)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("fairness --events 100 --seconds 0.01 --drivers sqlite", "| sqlite |"),
        ("encryption --drivers sqlite --turns 1 --rounds 1", "| sqlite | 20,000 |"),
        ("isolation --rounds 1 --faults exits", "| exits |"),
        ("wide --quick --drivers sqlite --only /library /HTTP emit/CLI", "| console, HTTP |"),
        pytest.param("wide --quick", "| eval, CLI |", marks=long),
        pytest.param("nats_costs --size 2 --only distance", "32 sessions add", marks=long),
        pytest.param("race.postgres --peers --rounds 1 --share 0.01 --samples 2", "| 100 at once |", marks=long),
        pytest.param("race --peers --share 0.01 --samples 2", "| quiesce |", marks=long),
    ],
)
def test_a_module_that_needs_nats_prints_its_figures(arguments, expected):
    server_program()
    module, *flags = arguments.split()
    command = [sys.executable, "-m", f"tests.benchmarks.{module}", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout


def test_a_short_soak_loses_no_turn():
    done = run("soak.py", "--minutes 0.035 --rate 10 --allow-growth")
    assert done.returncode == 0, done.stderr
    assert "No turn was lost" in done.stdout, done.stderr
    assert "| Open files |" in done.stdout, done.stderr


def test_the_soak_names_what_grows_and_not_what_saws(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    import soak

    flat = dict.fromkeys([*soak.GAUGES, *soak.HISTORY], 100)
    samples = [flat | {"files": 20 + at // 10, "other_rows": 100 + at % 3 * 50, "edges": at} for at in range(40)]
    assert soak.judge(samples) == ["Open files"]


def test_a_target_is_set_against_the_fastest_default_mode(monkeypatch, capsys):
    monkeypatch.syspath_prepend(HERE)
    import plan
    import targets

    rates = {plan.QUIESCE: 300.0, plan.ONCE: 60.0, plan.LANGGRAPH: 20.0, plan.AT_EXIT: 50.0, plan.PYDANTIC_AI: 25.0}
    targets.print_targets({"w1": {runner: [{"turns_per_s": rate}] for runner, rate in rates.items()}}, plan.QUICK)
    printed = capsys.readouterr().out
    assert "Pydantic AI | 12.0 | at least 10 | met |" in printed
    assert "Pydantic AI | 2.40 | at least 3 | **missed** |" in printed
