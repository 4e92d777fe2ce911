import subprocess
import sys

import pytest

from tests.promises.surface import SNAPSHOT
from tests.support import ROOT

BROKEN = "These promises are gone or changed, which breaks programs written against a release. Restore them:"
NEW = "These are new, and a release makes them permanent. Hide them, or run `python -m tests.promises.surface`:"


def difference(promised, found):
    parts = [(BROKEN, "-", set(promised) - set(found)), (NEW, "+", set(found) - set(promised))]
    return "\n\n".join(
        "\n".join([why, *(f"{sign} {line}" for line in sorted(lines))]) for why, sign, lines in parts if lines
    )


def test_the_public_surface_is_the_recorded_one():
    # In a process of its own, since other tests reload plugins and plant bugs in the kernel.
    code = "from tests.promises.surface import surface; print(*surface(), sep='\\n')"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    if changes := difference(SNAPSHOT.read_text().splitlines(), done.stdout.splitlines()):
        pytest.fail(changes, pytrace=False)


def test_a_removal_is_told_from_an_addition():
    assert difference(["kept", "gone"], ["kept"]) == f"{BROKEN}\n- gone"
    assert difference(["kept"], ["kept", "new"]) == f"{NEW}\n+ new"
