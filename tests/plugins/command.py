"""Running a command in this process, which saves the second that a new one takes to start."""

import logging
import sys
from types import SimpleNamespace

import pytest

from quiesce import QuiesceError
from quiesce.cli._app import _build


@pytest.fixture
def command(tmp_path, monkeypatch, capsys, caplog):
    """Runs `quiesce ARGUMENTS` in the test's folder. It checks the exit status, and gives what was printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        caplog.clear()
        words, code = [*map(str, arguments)], 0
        try:
            with caplog.at_level(logging.WARNING, "quiesce"):
                _build(words)(words, prog_name="quiesce")
        except QuiesceError as error:
            print(error, file=sys.stderr)
            code = 2
        except SystemExit as stop:
            code = stop.code
        printed = capsys.readouterr()
        assert code == status, printed.out + printed.err
        return SimpleNamespace(stdout=printed.out, stderr=printed.err + "\n".join(caplog.messages))

    return run
